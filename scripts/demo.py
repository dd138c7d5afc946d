"""Starts a server with a vision and a language model, asks each one a question, and stops it."""

import shlex
import signal
import subprocess
import sys
from pathlib import Path

import skimage

from loadtest.processes import ServerProcess
from serve.errors import ServeError

MODELS = ["google/vit-base-patch16-224", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PHOTO = Path(skimage.__file__).parent / "data" / "chelsea.png"  # A cat.
PROMPT = "Why do cats purr?"


def main() -> None:
    print(f"$ warmserve run {' '.join(MODELS)}", flush=True)
    with ServerProcess(*MODELS) as server:
        server.wait_until_ready(echo=True)
        for command in (["classify", str(PHOTO)], ["generate", PROMPT, "--max-tokens", "80"]):
            print(f"\n$ warmserve {shlex.join(command)}", flush=True)
            subprocess.run(
                [sys.executable, "-m", "serve", *command, "--server", server.address], check=True
            )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except (ServeError, subprocess.CalledProcessError, KeyboardInterrupt):
        sys.exit(1)  # The cause has been printed.
