"""Real server processes for tests."""

import urllib.request
from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families

from loadtest.processes import ServerProcess, wait_for

__all__ = ["Metrics", "Server", "scrape", "start_server", "wait_for"]


class Metrics:
    """One scrape. Names are given without the prefix `warmserve_`."""

    def __init__(self, text):
        self.text = text
        self.samples = [s for f in text_string_to_metric_families(text) for s in f.samples]

    def select(self, name, **labels):
        name = "warmserve_" + name.removeprefix("warmserve_")
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def total(self, name, **labels):
        """The sum of the series that have these labels. There must be at least one."""
        samples = self.select(name, **labels)
        assert samples, f"no series {name} with {labels}"
        return sum(sample.value for sample in samples)


def scrape(server):
    with urllib.request.urlopen(f"{server.http_url}/metrics", timeout=60) as reply:
        return Metrics(reply.read().decode())


class Server(ServerProcess):
    metrics = scrape


@contextmanager
def start_server(*args, env=None, ready=True):
    """Runs `warmserve run ARGS` on free ports. With `ready`, waits until its models are warm."""
    with Server(*args, environment=env) as server:
        if ready:
            server.wait_until_ready()
        try:
            yield server
        except BaseException:
            print(server.log())
            raise
