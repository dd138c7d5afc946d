"""The commands that talk to a running server."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from quant.inputs.files import PICTURE_SUFFIXES, find_pictures
from serve.cli import output
from serve.cli.flags import Command, setting_flags, with_parameters
from serve.client import DEFAULT_ADDRESS, Client, Tls
from serve.errors import InvalidArgument, NotFound, ResourceExhausted
from serve.settings import ModelOptions
from serve.tasks.validation import json_object

Reply = TypeVar("Reply")

# Enough requests at once for the server to fill its batches.
_FILES_AT_ONCE = 8

Model = Annotated[str, typer.Option(help="The model's name, if several fit.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Files = Annotated[list[Path], typer.Argument(metavar="FILE...", help="Pictures, or folders.")]


def _connection(help: str, envvar: str | None = None, **settings: Any) -> Any:
    return typer.Option(help=help, envvar=envvar, rich_help_panel="Connection", **settings)


def _pem(help: str, envvar: str) -> Any:
    return _connection(help, envvar, exists=True, dir_okay=False)


def _connect(
    *,
    server: Annotated[str, _connection("HOST:PORT.", "WARMSERVE_SERVER")] = DEFAULT_ADDRESS,
    key: Annotated[str | None, _connection("A bearer key.", "WARMSERVE_KEY")] = None,
    tls: Annotated[bool, _connection("Use TLS with the public roots.", "WARMSERVE_TLS")] = False,
    ca: Annotated[Path | None, _pem("Use TLS, and trust this CA.", "WARMSERVE_CA")] = None,
    client_cert: Annotated[Path | None, _pem("For mutual TLS.", "WARMSERVE_CLIENT_CERT")] = None,
    client_key: Annotated[Path | None, _pem("Its private key.", "WARMSERVE_CLIENT_KEY")] = None,
    timeout: Annotated[float | None, _connection("Seconds for each call.", min=0)] = None,
) -> Client:
    secure = Tls(ca, client_cert, client_key) if tls or ca or client_cert or client_key else None
    return Client(server, key=key, tls=secure, timeout=timeout)


def _connected(command: Command) -> Command:
    """Gives a command the flags of `_connect`, and the client as its first argument."""
    shared = inspect.signature(_connect).parameters

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        with _connect(**{name: arguments.pop(name) for name in shared}) as client:
            command(client, **arguments)

    own = list(inspect.signature(command).parameters.values())[1:]
    return with_parameters(run, [*own, *shared.values()])


@_connected
def classify(
    client: Client,
    files: Files,
    model: Model = "",
    top_k: Annotated[int, typer.Option(min=1, max=2**31, help="Classes for each image.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Print the likeliest classes of pictures."""
    files, results = _pictures(files), []
    for file, reply in _each(files, lambda file: client.classify(file, model=model, top_k=top_k)):
        results.append(_result(file, reply.results[0], reply.info))
        if not as_json:
            output.show_classes(file, reply.results[0])
    _finish(files, results, as_json)


@_connected
def embed(
    client: Client,
    files: Files,
    model: Model = "",
    normalize: Annotated[bool, typer.Option("--normalize", help="Scale to length 1.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the embeddings of pictures, one on each line."""
    files, results = _pictures(files), []
    ask = functools.partial(client.embed, model=model, normalize=normalize)
    for file, reply in _each(files, ask):
        results.append(_result(file, reply.embeddings[0], reply.info))
        if not as_json:
            output.show_embedding(file, reply.embeddings[0])
    _finish(files, results, as_json)


def _pictures(paths: list[Path]) -> list[Path]:
    files = []
    for path in paths:
        if not (found := find_pictures(path)):
            endings = ", ".join(PICTURE_SUFFIXES)
            raise InvalidArgument(f"{output.harmless(path)} holds no file that ends in {endings}")
        files += found
    return files


def _each(files: list[Path], ask: Callable[[Path], Reply]) -> Iterator[tuple[Path, Reply]]:
    """Replies in order. A bad or refused file is reported and left out. Other errors end it."""
    pool = ThreadPoolExecutor(_FILES_AT_ONCE)
    try:
        for file, pending in [(file, pool.submit(ask, file)) for file in files]:
            try:
                yield file, pending.result()
            except OSError as error:
                output.complain(f"{file}: {error.strerror}")
            except ResourceExhausted as error:
                output.complain(f"{file}: {error}")
            except InvalidArgument as error:
                field, _, problem = str(error).partition(": ")
                if field != "images[0]":
                    raise
                output.complain(f"{file}: {problem}")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _result(file: Path, answer: Any, info: Any) -> dict[str, Any]:
    return {"file": str(file), **output.plain(answer), "info": output.plain(info)}


def _finish(files: list[Path], results: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        output.show_json({"results": results})
    if len(results) < len(files):
        raise typer.Exit(1)


@_connected
def generate(
    client: Client,
    prompt: Annotated[str, typer.Argument(help="The text, or - to read it from the input.")],
    model: Model = "",
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    template_arguments: Annotated[str, typer.Option(help="JSON for the chat template.")] = "{}",
    max_tokens: Annotated[int | None, typer.Option(help="Default: 256.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: 0, which is greedy.")] = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="A stop string. Repeatable.")] = None,
    json_schema: Annotated[str | None, typer.Option(help="A schema that the answer fits.")] = None,
    regex: Annotated[str | None, typer.Option(help="A pattern that the answer matches.")] = None,
    choice: Annotated[list[str] | None, typer.Option(help="An allowed answer. Repeatable.")] = None,
    reasoning_effort: Annotated[str | None, typer.Option(help="From none to max.")] = None,
    as_json: AsJson = False,
) -> None:
    """Stream the answer to a prompt: as a chat if the model has a template, else a continuation."""
    text = _read_input() if prompt == "-" else prompt
    if not text:
        raise InvalidArgument("The prompt is empty")
    if raw and system:
        raise InvalidArgument("--system needs a chat, so leave out --raw")
    request: Any = text
    if system or (not raw and _can_chat(client, model)):
        request = [{"role": "system", "content": system}] if system else []
        request.append({"role": "user", "content": text})
    options = {
        "model": model,
        "template_arguments": json_object("--template-arguments", template_arguments),
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
        "stop": stop,
        "json_schema": json_schema,
        "regex": regex,
        "choice": choice,
        "reasoning_effort": reasoning_effort,
    }
    if as_json:
        output.show_json(output.plain(client.generate(request, **options)))
    else:
        output.show_stream(client.stream(request, **options))


def _read_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"The input is not UTF-8 at byte {error.start}") from None


def _can_chat(client: Client, model: str) -> bool:
    return any(
        each.has_chat_template for each in client.status().models if model in ("", each.name)
    )


@_connected
def status(client: Client, model: Model = "", as_json: AsJson = False) -> None:
    """Show the models, their replicas and their latest recompiles."""
    _show_status(client, model, as_json)


@_connected
@setting_flags(ModelOptions.model_fields)
def load(
    client: Client,
    source: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A hub id, a folder, or NAME=either. Leave it out to reload --model.",
            show_default=False,
        ),
    ] = "",
    model: Annotated[str, typer.Option(help="The name to serve it under.")] = "",
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Load a model, or replace one without a pause. Returns when it serves."""
    name, equals, rest = source.partition("=")
    if equals and "/" not in name:
        model, source = model or name, rest
    source = _absolute(source)
    if options["speculate"] not in (None, "off", "ngram"):
        options["speculate"] = _absolute(options["speculate"])
    if not (model := model or Path(source).name):
        raise InvalidArgument("Give a MODEL to load, or --model NAME to reload")
    if template := options["chat_template"]:
        from quant.inputs.tokenizer import (
            read_template_setting,  # Slow to import, and rarely needed.
        )

        options["chat_template"] = read_template_setting(template)
    with output.waiting(f"Loading {model}"):
        client.load(model, source, **{k: v for k, v in options.items() if v is not None})
    _show_status(client, model, as_json)


@_connected
def unload(
    client: Client,
    name: Annotated[str, typer.Argument(help="The model's name.", show_default=False)] = "",
    model: Annotated[str, typer.Option(help="The same as NAME.")] = "",
    as_json: AsJson = False,
) -> None:
    """Stop serving a model. Its running requests finish."""
    if not (name := name or model):
        raise InvalidArgument("Name the model to unload")
    client.unload(name)
    _show_status(client, "", as_json)


@_connected
def scale(
    client: Client,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[NAME] REPLICAS")] = None,
    model: Annotated[str, typer.Option(help="The same as NAME.")] = "",
    replicas: Annotated[int | None, typer.Option(help="The same as REPLICAS.")] = None,
    as_json: AsJson = False,
) -> None:
    """Set how many replicas a model has. Returns when they are warm."""
    words = ([model] if model else []) + (arguments or [])
    words += [] if replicas is None else [str(replicas)]
    if len(words) == 1 and len(served := client.status().models) == 1:
        words.insert(0, served[0].name)
    if len(words) != 2 or not words[1].isdecimal() or int(words[1]) >= 2**32:
        raise InvalidArgument("Give a model and a number of replicas: warmserve scale NAME 2")
    with output.waiting(f"Scaling {words[0]}"):
        client.scale(words[0], int(words[1]))
    _show_status(client, words[0], as_json)


def _show_status(client: Client, model: str, as_json: bool) -> None:
    every = client.status().models
    models = [each for each in every if model in ("", each.name)]
    if model and not models:
        names = ", ".join(each.name for each in every) or "none"
        raise NotFound(f"There is no model {model!r}. Models: {names}")
    if as_json:
        output.show_json({"models": [output.plain(each) for each in models]})
    else:
        output.show_models(models)


def _absolute(model: str) -> str:
    """The server has another working directory. A hub id stays as it is."""
    folder = Path(model).expanduser()
    return str(folder.resolve()) if model and folder.is_dir() else model
