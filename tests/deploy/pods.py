"""Runs rendered pods as a kubelet would, on a network that leads nowhere.

Each pod has its own address, processes and mounts, a read-only root and a user that the image does
not know. Resource limits, seccomp and NetworkPolicies are not applied.
"""

import base64
import ctypes
import http.client
import os
import re
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.deploy.chart import run
from tests.servers import wait_for

UID = 1_000_680_000  # As OpenShift would pick one.
PATIENCE_SECONDS = 500

_CLONE_NEWNET = 0x40000000


class Namespace(ExitStack):
    """A network namespace with loopback only, which ends with the block."""

    def __init__(self):
        super().__init__()
        holder = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"]
        self._holder = self.enter_context(
            subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert self._holder.stdout.readline(), "making a network namespace needs root"
        self.path = f"/proc/{self._holder.pid}/ns/net"
        self.pid = self._holder.pid
        self.prefix = ["nsenter", f"--net={self.path}"]
        self._thread = self.enter_context(ThreadPoolExecutor(1, initializer=self._enter))

    def ip(self, *commands):
        return run(*self.prefix, "ip", "-batch", "-", stdin="\n".join(commands) + "\n")

    def start(self, command, log):
        """Starts a process here, and kills it at the end of the block."""
        with log.open("ab") as output:
            process = subprocess.Popen(
                [*self.prefix, *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def connect(self, host, port, timeout=60):
        return self._thread.submit(socket.create_connection, (host, port), timeout).result()

    def get(self, host, port, path, *, tls=None, name=None, headers=None, timeout=60):
        """Returns the status and the body."""
        with ExitStack() as stack:
            connection = http.client.HTTPConnection(host, port)
            stack.callback(connection.close)
            connection.sock = self.connect(host, port, timeout)
            if tls is not None:
                connection.sock = tls.wrap_socket(connection.sock, server_hostname=name)
            connection.request("GET", path, headers=headers or {})
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def _enter(self):
        with Path(self.path).open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Node(Namespace):
    """A bridge with no route out, and the pods on it.

    `claims` are the folders of PersistentVolumeClaims, and `secrets` those that the chart expects.
    """

    def __init__(self, folder, image, claims, secrets=None):
        super().__init__()
        self.folder, self.image, self.claims, self.secrets = folder, image, claims, secrets or {}
        self.pods = []
        self._hosts = folder / "hosts"
        self._hosts.write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
        self.ip(
            "link add name pods type bridge",
            "addr add 10.7.0.1/24 dev pods",
            "link set dev pods up",
        )

    def start_pod(self, release, component):
        number = len(self.pods) + 2
        pod = self.enter_context(Pod(self, release, component, f"10.7.0.{number}"))
        self.pods.append(pod)
        self.ip(
            f"link add name pod{number} type veth peer name eth0 netns {pod.pid}",
            f"link set dev pod{number} master pods up",
        )
        pod.ip(f"addr add {pod.address}/24 dev eth0", "link set dev eth0 up")
        if component == "head":  # KubeRay's Service.
            name = release.one("RayCluster")["metadata"]["name"]
            with self._hosts.open("a") as hosts:
                hosts.write(f"{pod.address} {name}-head-svc\n")
        pod.launch([(self._hosts, "/etc/hosts", False)])
        return pod


class Pod(Namespace):
    def __init__(self, node, release, component, address):
        super().__init__()
        self.address = address
        self.spec = release.pods[component]["spec"]
        (self.container,) = self.spec["containers"]
        self._node, self._release = node, release
        self._folder = node.folder / f"{component}-{address}"
        self._folder.mkdir()
        self._log = self._folder / "log"
        self.volumes = {volume["name"]: self._volume(volume) for volume in self.spec["volumes"]}

    def launch(self, mounts):
        for container in self.spec.get("initContainers", ()):
            run(*self.prefix, *self._command(container, mounts))
        self._sandbox = self.start(self._command(self.container, mounts), self._log)
        self.callback(self._kill)

    @property
    def process(self):
        """Process 1 of the container."""
        return psutil.Process(self._sandbox.pid).children()[0]

    def log(self):
        return self._log.read_text(errors="replace")

    def port(self, name):
        return next(p["containerPort"] for p in self.container["ports"] if p["name"] == name)

    def probe(self, kind):
        probe = self.container[f"{kind}Probe"]
        timeout = probe.get("timeoutSeconds", 1)
        with suppress(OSError):
            if tcp := probe.get("tcpSocket"):
                self._node.connect(self.address, self.port(tcp["port"]), timeout).close()
                return True
            get, tls = probe["httpGet"], None
            if get["scheme"] == "HTTPS":  # A kubelet checks no certificate, and shows none.
                tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
            port = self.port(get["port"])
            return (
                self._node.get(self.address, port, get["path"], tls=tls, timeout=timeout)[0] < 400
            )
        return False

    def wait_for_probe(self, kind):
        def passes():
            assert self._sandbox.poll() is None, f"the container has exited:\n{self.log()}"
            return self.probe(kind)

        try:
            wait_for(passes, f"the {kind} probe", PATIENCE_SECONDS)
        except TimeoutError as error:
            raise TimeoutError(f"{error}:\n{self.log()}") from None

    def wait_until_ready(self):
        for kind in ("startup", "readiness", "liveness"):
            self.wait_for_probe(kind)
        self.ready_at = time.time()

    def delete(self):
        """Returns the exit status. Raises if the grace period does not suffice."""
        process = self.process
        if hook := self.container.get("lifecycle", {}).get("preStop"):
            run("nsenter", f"--target={process.pid}", "--mount", *hook["exec"]["command"])
        process.terminate()
        return self._sandbox.wait(self.spec["terminationGracePeriodSeconds"])

    def secret(self, reference):
        return self._secret_data(reference["name"])[reference["key"]].decode()

    def _kill(self):
        """The end of process 1 ends all the others. The end of bwrap does not reach them."""
        if self._sandbox.poll() is None:
            with suppress(psutil.NoSuchProcess, IndexError):
                self.process.kill()
                self._sandbox.wait()

    def _secret_data(self, name):
        if name in self._node.secrets:
            return self._node.secrets[name]
        data = self._release.one("Secret", name)["data"]
        return {key: base64.b64decode(value) for key, value in data.items()}

    def _volume(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            return self._node.claims[claim["claimName"]]
        folder = self._folder / volume["name"]
        folder.mkdir()
        if "emptyDir" in volume:
            folder.chmod(0o777)
        elif config := volume.get("configMap"):
            for name, text in self._release.one("ConfigMap", config["name"])["data"].items():
                (folder / name).write_text(text)
        else:
            for name, content in self._secret_data(volume["secret"]["secretName"]).items():
                (folder / name).write_bytes(content)
        return folder

    def _command(self, container, mounts):
        environment = {}

        def expand(text):
            return re.sub(r"\$\((\w+)\)", lambda match: environment.get(match[1], match[0]), text)

        for variable in container.get("env", ()):
            match variable:
                case {"value": value}:
                    value = expand(value)
                case {"valueFrom": {"secretKeyRef": reference}}:
                    value = self.secret(reference)
                case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                    value = self.address
                case {"valueFrom": {"resourceFieldRef": {"resource": "limits.cpu"}}}:
                    value = str(container["resources"]["limits"]["cpu"])
                case _:
                    raise NotImplementedError(variable)
            environment[variable["name"]] = value
        mounts = mounts + [
            (self.volumes[mount["name"]], mount["mountPath"], not mount.get("readOnly"))
            for mount in container["volumeMounts"]
        ]
        user = self.spec["securityContext"]
        return self._node.image.command(
            map(expand, container["command"] + container.get("args", [])),
            environment=environment,
            mounts=mounts,
            user=f"{user['runAsUser']}:{user['runAsGroup']}",
            read_only=container["securityContext"]["readOnlyRootFilesystem"],
        )
