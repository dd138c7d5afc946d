"""A client, as a process of its own so that it can be put on the pods' network."""

import io
import json
import sys
import threading
import time
import uuid
from contextlib import contextmanager

from PIL import Image

from serve.client import Client, Tls
from serve.errors import ServeError
from tests.servers import wait_for


class Traffic:
    def __init__(self, process, log):
        self._process, self._log = process, log

    def results(self, model):
        """In order, each with an `answer` or an `error`."""
        text = self._log.read_text()
        assert self._process.poll() is None, text
        lines = (json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{"))
        return [line for line in lines if line["model"] == model]

    def answers(self, model, at_least=1):
        """Waits for that many, and holds that no request has failed."""
        wait_for(lambda: len(self.results(model)) >= at_least, f"replies from {model}")
        results = self.results(model)
        assert [result["error"] for result in results if "error" in result] == []
        return [result["answer"] for result in results]


@contextmanager
def traffic(node, pod, models, *, images=1, key=None, tls=None):
    """One closed loop for each name in `models`. Only `llama` is a text model."""
    address = f"{pod.address}:{pod.port('grpc')}"
    plan = {"address": address, "models": models, "images": images, "key": key, "tls": tls}
    log = node.folder / f"traffic-{uuid.uuid4().hex}"
    process = node.start([sys.executable, "-m", __name__, json.dumps(plan)], log)
    try:
        yield Traffic(process, log)
    finally:
        process.kill()


def _main(address, models, images, key, tls):
    client = Client(address, key=key, tls=Tls(*tls) if tls else None, timeout=300)
    picture = io.BytesIO()
    Image.radial_gradient("L").save(picture, "PNG")

    def ask(model):
        if model == "llama":
            reply = client.generate("Hello", model=model, max_tokens=8, ignore_eos=True)
            return len(reply.tokens)
        reply = client.classify([picture.getvalue()] * images, model=model)
        return [prediction.index for prediction in reply.results[0].predictions]

    def loop(model):
        while True:
            try:
                result = {"answer": ask(model)}
            except ServeError as error:
                result = {"error": error.code}
            sys.stdout.buffer.write(json.dumps({"model": model, **result}).encode() + b"\n")
            sys.stdout.buffer.flush()
            time.sleep(0.05)

    for model in models:
        threading.Thread(target=loop, args=[model]).start()


if __name__ == "__main__":
    _main(**json.loads(sys.argv[1]))
