import shutil

import pytest

from tests import tiny
from tests.deploy.chart import render, run
from tests.deploy.image import Builder
from tests.deploy.pods import UID, Node

TOOLS = ("helm", "kubectl", "etcd", "kube-apiserver", "prometheus", "promtool", "bwrap")


@pytest.fixture(scope="session", autouse=True)
def tools():
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        remedy = "Run scripts/install_deploy_tools.sh, and then make test-deploy"
        pytest.fail(f"Not on PATH: {', '.join(missing)}. {remedy}", pytrace=False)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("volume")
    tiny.vision(folder / "vit")
    tiny.vision(folder / "vit-next", seed=1)
    tiny.decoder(folder / "llama")
    run("chmod", "-R", "a+rX", folder)
    return folder


@pytest.fixture(scope="session")
def image(tmp_path_factory, models):
    """The Dockerfile's `baked` target, with `vit` warm for single images."""
    folder = tmp_path_factory.mktemp("image")
    arguments = {"MODEL": "/models/vit", "RUN_FLAGS": "--threads 1 --max-batch 2 --warm 1"}
    try:
        yield Builder(folder, arguments, {"models": models}).build("baked")
    finally:
        shutil.rmtree(folder)  # It holds all of torch.


@pytest.fixture(scope="session")
def values():
    """A baked model and one from a volume. Only the first has graphs, as compiling is slow."""
    return {
        "models": [
            {"name": "vit", "source": "/app/model", "max_batch": 2, "warm": 1},
            {"source": "/models/llama", "kv_cache": "4MiB", "warm": "none", "on_unwarmed": "eager"},
        ],
        "settings": {"threads": 1},
        "volumes": {"models": {"persistentVolumeClaim": {"claimName": "models"}}},
        "podSecurityContext": {"runAsUser": UID, "runAsGroup": UID, "fsGroup": UID},
        "unlistSeconds": 1,
    }


@pytest.fixture(scope="session")
def standalone(tmp_path_factory, image, models, values):
    """A node with one ready pod. Its third model makes oneDNN create primitives while serving, and
    its fourth compiles when it is first called."""
    unwarmed = {"name": "unwarmed", "source": "/models/vit", "backend": "onednn"}
    unwarmed |= {"warm": "none", "on_unwarmed": "eager"}
    cold = {"name": "cold", "source": "/models/vit", "warm": "none"}
    release = render(values | {"models": [*values["models"], unwarmed, cold]})
    with Node(tmp_path_factory.mktemp("standalone"), image, {"models": models}) as node:
        pod = node.start_pod(release, "server")
        pod.wait_for_probe("liveness")
        assert not pod.probe("readiness"), "it is ready before its models are warm"
        pod.wait_until_ready()
        yield node, pod
        assert pod.delete() == 0, pod.log()
