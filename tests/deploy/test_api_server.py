"""A real kube-apiserver, with the restricted Pod Security level enforced. It runs no pod."""

import json
import os
import secrets
from contextlib import suppress
from pathlib import Path

import pytest
import trustme

from tests.deploy.chart import CHART, EVERYTHING, MODES, Refused, Release, render, run
from tests.deploy.pods import Namespace
from tests.servers import wait_for

CUSTOM_KINDS = ("RayCluster", "PodMonitor", "PrometheusRule")
NAMESPACE = "restricted"
CASES = [
    pytest.param(values | {"mode": mode}, id=f"{mode}-{name}")
    for mode in MODES
    for name, values in {"defaults": {}, "everything": EVERYTHING}.items()
]


class ApiServer:
    def __init__(self, network, kubeconfig):
        self._prefix = network.prefix
        home = str(kubeconfig.parent)
        self._environment = {"PATH": os.environ["PATH"], "HOME": home, "KUBECONFIG": kubeconfig}

    def run(self, *command, stdin=""):
        return run(*self._prefix, *command, stdin=stdin, env=self._environment)

    def succeeds(self, *arguments):
        with suppress(Refused):
            return self.run("kubectl", *arguments)

    def create(self, objects, dry_run="server"):
        flags = [f"--dry-run={dry_run}", "--validate=strict", "--warnings-as-errors"]
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        created = self.run("kubectl", "create", "--filename=-", *flags, stdin=listed)
        assert len(created.splitlines()) == len(objects)

    def install(self, name, values):
        command = ["helm", "upgrade", "--install", name, CHART, "--values=-"]
        self.run(*command, stdin=json.dumps(values))
        return Release(self.run("helm", "get", "manifest", name))


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("apiserver")
    token, authority = secrets.token_hex(16), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(key := folder / "key.pem")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": "ca.pem"}
    context = {"cluster": "test", "user": "test", "namespace": NAMESPACE}
    kubeconfig = {
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": context}],
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    flags = [
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.96.0.0/24",
        f"--token-auth-file={folder}/tokens.csv",
        f"--tls-cert-file={folder}/cert.pem",
        f"--tls-private-key-file={key}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=https://localhost",
    ]
    with Namespace() as network:  # So the usual ports are free.
        network.start(["etcd", f"--data-dir={folder}/etcd"], folder / "etcd.log")
        server = network.start(["kube-apiserver", *flags], folder / "log")
        api = ApiServer(network, folder / "kubeconfig")
        ready = ("get", "--raw=/readyz")
        wait_for(lambda: server.poll() is not None or api.succeeds(*ready), "the API server")
        assert server.poll() is None, (folder / "log").read_text()
        labels = {f"pod-security.kubernetes.io/{how}": "restricted" for how in ("enforce", "warn")}
        metadata = {"name": NAMESPACE, "labels": labels}
        api.create([{"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}], "none")
        api.run("kubectl", "create", "serviceaccount", "warmserve")  # Pods need theirs to exist.
        yield api


@pytest.fixture(scope="module")
def crds(api):
    if not os.environ.get("CRDS"):
        pytest.skip(f"{', '.join(CUSTOM_KINDS)} are not checked: name their CRDs' folder in CRDS")
    api.run("kubectl", "apply", "--server-side", "--filename", Path(os.environ["CRDS"]).resolve())
    # `kubectl wait` fails at once on a CRD that has no status yet.
    wait_for(lambda: api.succeeds("wait", "--for=condition=Established", "crd", "--all"), "CRDs")


def pods_of(release):
    """The API server checks volumes and the security level only when it is given a Pod."""
    return [
        {"apiVersion": "v1", "kind": "Pod", **pod, "metadata": pod["metadata"] | {"name": name}}
        for name, pod in release.pods.items()
    ]


@pytest.mark.parametrize("values", CASES)
def test_built_in_kinds_and_all_pods_are_accepted(api, values):
    release = render(values, namespace=NAMESPACE)
    built_in = [item for item in release.objects if item["kind"] not in CUSTOM_KINDS]
    release.one("ServiceAccount")["metadata"]["name"] = "unused"
    api.create(built_in + pods_of(release))


def test_the_restricted_level_is_enforced(api):
    release = render({"podSecurityContext": {"runAsUser": 0}}, namespace=NAMESPACE)
    with pytest.raises(Refused, match=r"forbidden: violates PodSecurity \"restricted"):
        api.create(pods_of(release))


def test_an_upgrade_keeps_the_generated_secrets(api):
    before = api.install("plain", {}).all("Secret")[0]["data"]
    assert len(set(before.values())) == 3
    assert api.install("plain", {"drainSeconds": 5}).all("Secret")[0]["data"] == before


@pytest.mark.parametrize("values", CASES)
def test_custom_kinds_are_accepted(api, crds, values):
    release = render(values, namespace=NAMESPACE)
    custom = [item for item in release.objects if item["kind"] in CUSTOM_KINDS]
    assert len(custom) == (3 if values["mode"] == "cluster" else 2)
    api.create(custom)


def test_a_misspelt_field_of_a_custom_kind_is_noticed(api, crds):
    cluster = render({"mode": "cluster"}, namespace=NAMESPACE).one("RayCluster")
    cluster["spec"]["workerGroupSpecs"][0]["replica"] = 1
    with pytest.raises(Refused, match="unknown field"):
        api.create([cluster])


def test_an_upgrade_of_the_models_raises_the_revision_and_leaves_ray_alone(api, crds):
    before = api.install("warmserve-ray", {"mode": "cluster"})
    after = api.install("warmserve-ray", {"mode": "cluster", "models": [{"source": "org/other"}]})
    assert (before.config["revision"], after.config["revision"]) == (1, 2)
    assert after.all("RayCluster") == before.all("RayCluster")
    assert after.all("PodMonitor"), "the Prometheus operator's kinds were not noticed"
