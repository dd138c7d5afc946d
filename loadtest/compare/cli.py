"""The `compare` commands. Each imports its peers only when it runs."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from loadtest import workloads
from loadtest.compare.llama_cpp import LlamaCpp
from loadtest.compare.scoreboard import Scoreboard
from loadtest.errors import LoadTestError
from loadtest.inputs.pictures import read_pictures

app = typer.Typer(
    help="Measure warmserve beside its peers. Run nothing else meanwhile.", no_args_is_help=True
)

VIT, SMOL = "google/vit-base-patch16-224", "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_PICTURES = 500

ModelId = Annotated[str, typer.Argument(help="A hub id or a folder.")]
Rounds = Annotated[int, typer.Option(min=1, max=100, help="How often each contender runs.")]
Json = Annotated[Path | None, typer.Option("--json", help="Also write every figure to this file.")]
Images = Annotated[Path | None, typer.Option(help="A folder of photos. Default: synthetic ones.")]


@app.command()
def vision(
    model: ModelId = VIT, images: Images = None, rounds: Rounds = 7, json: Json = None
) -> None:
    """Our engine and server beside transformers float32 and ONNX Runtime int8."""
    with _scoreboard(rounds, json, "transformers", "onnx", "onnxruntime") as board:
        from loadtest.compare.vision import compare

        compare(board, model, _pictures(images))


@app.command()
def text(
    llama_cpp: Annotated[Path, typer.Option(help="The folder of a native build of llama.cpp.")],
    gguf: Annotated[Path, typer.Option(exists=True, help="The same model as a float GGUF.")],
    model: ModelId = SMOL,
    perplexity_text: Annotated[
        Path | None, typer.Option(exists=True, help="Also measure llama.cpp's loss on this text.")
    ] = None,
    rounds: Rounds = 7,
    json: Json = None,
) -> None:
    """Our server beside llama.cpp and transformers float32."""
    with _scoreboard(rounds, json, "transformers") as board:
        from loadtest.compare.text import compare

        compare(board, model, LlamaCpp(llama_cpp), gguf, perplexity_text)


@app.command()
def traps(model: ModelId = VIT, rounds: Rounds = 5, json: Json = None) -> None:
    """The five traps of stock PyTorch, the stock way beside ours."""
    with _scoreboard(rounds, json, "transformers", "torchao") as board:
        from loadtest.compare.traps import compare

        compare(board, model)


@app.command()
def startup(model: ModelId = VIT, rounds: Rounds = 1, json: Json = None) -> None:
    """Cold and warm starts beside plain torch.compile."""
    with _scoreboard(rounds, json, "transformers") as board:
        from loadtest.compare.startup import compare

        compare(board, model)


@app.command()
def overhead(rounds: Rounds = 5, json: Json = None) -> None:
    """A tiny model beside Ray Serve's gRPC proxy, which listens on every interface."""
    with _scoreboard(rounds, json, "fastapi") as board:
        from loadtest.compare.overhead import compare

        compare(board)


@app.command()
def stress(images: Images = None, rounds: Rounds = 3, json: Json = None) -> None:
    """Overload, 100,000 requests, a second replica, and HTTP beside gRPC."""
    with _scoreboard(rounds, json) as board:
        from loadtest.compare import stress

        pictures = _pictures(images)
        stress.overload(board, VIT, pictures)
        stress.endurance(board)
        stress.replicas(board, VIT, pictures)
        stress.protocols(board, SMOL)


@app.command()
def growth(json: Json = None) -> None:
    """Ten times the streams, context, image size and models."""
    with _scoreboard(1, json) as board:
        from loadtest.compare.growth import measure

        measure(board, VIT, SMOL)


@app.command()
def size(
    shape: Literal["1B", "7B", "MoE"],
    scheme: Literal["w8a8", "w4a8"] = "w8a8",
    rounds: Rounds = 3,
    json: Json = None,
) -> None:
    """A language model of a real size, with random weights. 7B takes 22 GB of disk."""
    with _scoreboard(rounds, json) as board:
        from loadtest.compare.real_size import measure

        measure(board, shape, scheme, SMOL)


@contextmanager
def _scoreboard(rounds: int, json: Path | None, *packages: str) -> Iterator[Scoreboard]:
    """Reports what was measured, also after Ctrl-C or a failure."""
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise LoadTestError(
            f"This comparison needs {', '.join(missing)}. Run `make peers`, or install the "
            "project with its extra `peers`."
        )
    if json and not json.parent.is_dir():
        raise LoadTestError(f"There is no folder {json.parent} for --json.")
    board = Scoreboard(rounds)
    try:
        yield board
    finally:
        if board.figures:
            board.report(json)


def _pictures(folder: Path | None) -> list[bytes]:
    return (
        read_pictures(folder)[:MOST_PICTURES] if folder else workloads.synthetic_pictures(500, 375)
    )
