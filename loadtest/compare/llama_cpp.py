"""llama.cpp, through the benchmark programs of a build that the user points to."""

import json
import re
import subprocess
import tempfile
from pathlib import Path

from loadtest.errors import LoadTestError
from quant import system


class LlamaCpp:
    def __init__(self, programs: Path) -> None:
        self._programs = programs / "bin" if (programs / "bin").is_dir() else programs
        self._threads = ("-t", system.usable_cpus())

    def quantize(self, gguf: Path, kind: str, folder: Path) -> Path:
        out = folder / f"{kind}.gguf"
        self._run("llama-quantize", gguf, out, kind)
        return out

    def check_build(self, gguf: Path) -> None:
        """Refuses a build that leaves this CPU's vector instructions unused."""
        with tempfile.NamedTemporaryFile("w") as text:
            print(*range(200), file=text, flush=True)
            options = ("-f", text.name, "-c", 32, "--chunks", 1)
            said = self._run("llama-perplexity", "-m", gguf, *options).stderr
        for feature, flag in [
            ("avx2", "AVX2"),
            ("avx512_vnni", "AVX512_VNNI"),
            ("asimddp", "DOTPROD"),
        ]:
            if feature in system.cpu_features() and f"{flag} = 1" not in said:
                raise LoadTestError(
                    f"The llama.cpp in {self._programs} was built without {flag}, which this CPU "
                    "has. Build it with -DGGML_NATIVE=ON."
                )

    def rate(self, gguf: Path, prompt: int, new_tokens: int, flash_attention: bool) -> float:
        """Tokens a second of one stream: of a prompt, or of new tokens."""
        options = ("-p", prompt, "-n", new_tokens, "-fa", int(flash_attention), "-r", 1)
        said = self._run("llama-bench", "-m", gguf, *self._threads, *options, "-o", "json")
        return json.loads(said.stdout)[0]["avg_ts"]

    def batched_rate(
        self, gguf: Path, streams: int, prompt: int, new_tokens: int, flash_attention: bool
    ) -> float:
        options = ("-npp", prompt, "-ntg", new_tokens, "-npl", streams, "-c", streams * 256)
        more = ("-fa", "on" if flash_attention else "off", "--output-format", "jsonl")
        said = self._run("llama-batched-bench", "-m", gguf, *self._threads, *options, *more)
        return float(_last(r'"speed_tg": ([\d.]+)', said))

    def perplexity(self, gguf: Path, text: Path, windows: int, length: int) -> float:
        """It scores the second half of each window, so compare only its own figures."""
        options = ("-f", text, "-c", length, "--chunks", windows)
        said = self._run("llama-perplexity", "-m", gguf, *self._threads, *options)
        return float(_last(r"PPL = ([\d.]+)", said))

    def _run(self, program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [str(self._programs / program), *map(str, arguments)]
        try:
            result = subprocess.run(
                command, capture_output=True, text=True, errors="replace", check=False
            )
        except OSError as error:
            raise LoadTestError(
                f"Cannot run {command[0]}: {error.strerror}. Build llama.cpp with "
                "-DGGML_NATIVE=ON, and name its build folder in --llama-cpp."
            ) from None
        if result.returncode:
            raise LoadTestError(f"{program} failed: {' '.join(result.stderr.splitlines()[-2:])}")
        return result


def _last(pattern: str, result: subprocess.CompletedProcess[str]) -> str:
    if found := re.findall(pattern, result.stdout + result.stderr):
        return found[-1]
    raise LoadTestError(f"{result.args[0]} printed no figure that this version can read.")
