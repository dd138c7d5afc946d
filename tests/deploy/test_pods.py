"""The rendered pods, run from the Dockerfile's own installation with no way to the outside."""

import ssl
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import trustme

from tests.deploy.chart import ROOT, render, run
from tests.deploy.pods import UID, Node
from tests.deploy.traffic import traffic
from tests.servers import Metrics, wait_for

pytestmark = pytest.mark.timeout(1800)  # The first test builds the image.


def assert_confined(pod):
    process = pod.process
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            assert set(each.uids()) == {UID}
    assert "CapEff:\t0000000000000000" in Path(f"/proc/{process.pid}/status").read_text()
    assert [route.split()[0] for route in pod.ip("route").splitlines()] == ["10.7.0.0/24"]

    mounts = [line.split() for line in Path(f"/proc/{process.pid}/mounts").read_text().splitlines()]
    writable = {mount[1] for mount in mounts if mount[3].startswith("rw")}
    kernel = {path for path in writable if path.startswith(("/dev", "/proc"))} - {"/dev/shm"}
    mounted = {m["mountPath"] for m in pod.container["volumeMounts"] if not m.get("readOnly")}
    assert writable - kernel == mounted


def test_the_image_holds_only_pinned_packages_and_is_not_root(image):
    script = "warmserve-loadtest --help > /dev/null && pip freeze --exclude warmserve"
    output = run(*image.command(["sh", "-c", script], environment={}, mounts=[], read_only=True))
    installed = {line.partition("+")[0] for line in output.split()}
    # A CUDA build of torch pins these itself.
    installed = {line for line in installed if not line.startswith(("nvidia", "cuda"))}
    assert installed
    assert installed - set((ROOT / "constraints.txt").read_text().split()) == set()
    assert not image.user.startswith("0:")


def test_a_standalone_pod_answers_while_confined(standalone):
    node, pod = standalone
    with traffic(node, pod, ["vit", "llama"]) as client:
        assert len(client.answers("vit")[0]) == 5
        assert client.answers("llama")[0] == 8
    assert_confined(pod)


def test_a_pod_starts_from_the_baked_cache(standalone, image):
    def compiled(cache):
        """The kernels, and the graphs of the one model that the image has, before any traffic."""
        (model,) = (image.root / "cache/models").iterdir()
        files = [*cache.glob("kernels/**/*.so"), *cache.glob(f"models/{model.name}/**/*.program")]
        files = [file for file in files if file.stat().st_mtime < pod.ready_at]
        return {file.relative_to(cache): file.read_bytes() for file in files}

    _, pod = standalone
    baked = compiled(image.root / "cache")
    assert {path.parts[0] for path in baked} == {"kernels", "models"}
    assert compiled(pod.volumes["cache"]) == baked
    assert "Building the" not in pod.log()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, image, models, values):
    """With mutual TLS and keys. All pods start at once, as they do after `helm install`."""
    folder = tmp_path_factory.mktemp("cluster")
    authority = trustme.CA()
    addresses = [f"10.7.0.{number}" for number in range(2, 10)]
    own = authority.issue_cert("warmserve.default.svc", *addresses)
    secrets = {
        "tls": {
            "ca.crt": authority.cert_pem.bytes(),
            "tls.crt": own.cert_chain_pems[0].bytes(),
            "tls.key": own.private_key_pem.bytes(),
        },
        "ray": {"token": b"a token"},
    }
    ca, identity = str(folder / "ca.pem"), str(folder / "client.pem")
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("client.example").private_key_and_cert_chain_pem.write_to_path(identity)
    values = values | {
        "mode": "cluster",
        "cluster": {"worker": {"replicas": 1}},
        "tls": {"secretName": "tls", "clientAuth": True},
        "monitoring": {"tlsConfig": {"cert": {"secret": {"name": "scraper", "key": "tls.crt"}}}},
        "secrets": {
            "apiKeys": {"value": "first,second"},
            "rayToken": {"from": {"name": "ray", "key": "token"}},
        },
    }
    release = render(values)
    with Node(folder, image, {"models": models}, secrets) as node:
        pods = {name: node.start_pod(release, name) for name in ("server", "head", "worker")}
        for pod in reversed(pods.values()):
            pod.wait_until_ready()
        tls = [ca, identity, identity]
        yield SimpleNamespace(node=node, release=release, values=values, tls=tls, **pods)


def test_the_pods_of_a_cluster_answer_while_confined(cluster):
    models = ["vit", "llama"]
    with traffic(cluster.node, cluster.server, models, key="second", tls=cluster.tls) as client:
        assert len(client.answers("vit")[0]) == 5
        assert client.answers("llama")[0] == 8
    for pod in (cluster.server, cluster.head, cluster.worker):
        assert_confined(pod)
        titles = ["".join(child.cmdline()[:1]) for child in pod.process.children(recursive=True)]
        replicas = sum(title.startswith("ray::Replica") for title in titles)
        assert replicas == (2 if pod is cluster.worker else 0)


def test_the_podmonitor_has_what_a_scrape_needs(cluster):
    (endpoint,) = cluster.release.one("PodMonitor")["spec"]["podMetricsEndpoints"]
    pod, trust = cluster.server, endpoint["tlsConfig"]
    tls = ssl.create_default_context(cadata=pod.secret(trust["ca"]["secret"]))
    tls.load_cert_chain(cluster.tls[1])

    def scrape(key):
        target = (pod.address, pod.port(endpoint["port"]), endpoint["path"])
        headers = {"Authorization": f"Bearer {key}"}
        return cluster.node.get(*target, tls=tls, name=trust["serverName"], headers=headers)

    assert endpoint["scheme"] == "https"
    assert scrape("wrong")[0] == 401
    status, text = scrape(pod.secret(endpoint["authorization"]["credentials"]))
    assert status == 200
    assert Metrics(text).total("replicas_ready") == 2


def test_a_changed_model_rolls_out_with_no_failed_request(cluster):
    vit, llama = cluster.values["models"]
    vit = vit | {"source": "/models/vit-next", "warm": "none", "on_unwarmed": "eager"}
    changes = {"models": [vit, llama], "cluster": cluster.values["cluster"] | {"revision": 2}}
    release = render(cluster.values | changes)
    access = {"key": "first", "tls": cluster.tls}

    with traffic(cluster.node, cluster.server, ["vit", "llama"], **access) as client:
        before = client.answers("vit")[0]
        successor = cluster.node.start_pod(release, "server")
        successor.wait_until_ready()
        wait_for(lambda: client.answers("vit")[-1] != before, "the new model's answer")
        after = client.answers("vit")[-1]
        assert set(client.answers("llama")) == {8}

    with traffic(cluster.node, successor, ["vit"], **access) as client:
        client.answers("vit")
        assert cluster.server.delete() == 0
        so_far = len(client.results("vit"))
        assert all(answer == after for answer in client.answers("vit", so_far + 5))
    cluster.server, cluster.release = successor, release
