"""Starts a frontend pod: a Ray node with no CPUs, which a driver needs beside it, and the server.

Flags that are not its own go to `ray start`.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time

import ray

WORKERS_SECONDS = 300


def wait_for_head(address: str) -> None:
    host, _, port = address.rpartition(":")
    while True:
        try:
            socket.create_connection((host, int(port)), timeout=5).close()
            return
        except OSError as error:
            print(f"Waiting for Ray's head at {address}: {error}", flush=True)
            time.sleep(3)


def wait_for_workers(wanted: int) -> None:
    """Replicas are never moved, so on a new cluster the first worker to join would get them all."""
    deadline = time.monotonic() + WORKERS_SECONDS
    while not has_controller() and time.monotonic() < deadline:
        joined = sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())
        if joined >= wanted:
            return
        print(f"Waiting for Ray's workers: {joined} of {wanted} have joined", flush=True)
        time.sleep(3)


def has_controller() -> bool:
    try:
        ray.get_actor("controller", namespace="warmserve")
    except ValueError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", required=True)
    parser.add_argument("--address", required=True)
    parser.add_argument("--workers", type=int, required=True)
    options, flags = parser.parse_known_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Process 1 would ignore it.

    wait_for_head(options.address)
    node = [f"--address={options.address}", "--num-cpus=0", "--num-gpus=0", *flags]
    subprocess.run(["ray", "start", *node], check=True)
    with ray.init(options.address, log_to_driver=False, logging_level="error"):
        wait_for_workers(options.workers)
    os.execvp("warmserve", ["warmserve", "run", f"--config={options.config}"])


if __name__ == "__main__":
    main()
