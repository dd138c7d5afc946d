"""`warmserve run`. Its flags are made from the settings, so the two cannot differ."""

import inspect
import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from quant.events import Event, SlowFallback, Warmed
from serve import logs
from serve.cluster.node import LocalNode, client_environment, local_environment
from serve.config import PREFIX, SETTINGS, Config, flag_name, read_config
from serve.errors import InvalidArgument
from serve.progress import WarmupProgress
from serve.settings import ModelOptions, ModelSettings

log = logging.getLogger(__name__)

_METAVARS = {"ByteSize": "SIZE", "Path": "PATH", "tuple": "A,B", "int": "N", "float": "NUMBER"}


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """Every flag is text that defaults to None: the settings themselves read and check it."""
    kinds = [field.annotation, *get_args(field.annotation)]
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    metavar = next((v for k, v in _METAVARS.items() if k in str(field.annotation)), "TEXT")
    flag, help = flag_name(name), field.description or ""
    if isinstance(field.default, str | int | float):
        default = field.default
        help += f" Default: {default.human_readable() if metavar == 'SIZE' else default}."  # type: ignore[union-attr]
    if choices and "tuple" not in str(field.annotation):
        metavar, help = "NAME", f"{', '.join(choices)}. {help}"
    switch = field.annotation is bool
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if switch else flag,
        help=help,
        metavar=None if switch else metavar,
        show_default=False,
        rich_help_panel="Each model" if name in ModelOptions.model_fields else "The server",
    )
    annotation = Annotated[bool | None, option] if switch else Annotated[str | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _with_setting_flags(command: Callable[..., None]) -> Callable[..., None]:
    *own, _ = inspect.signature(command).parameters.values()
    parameters = own + [_flag(name, field) for name, field in SETTINGS.items()]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


@_with_setting_flags
def run(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL", help="A hub id, a folder, or NAME=either."),
    ] = None,
    config_file: Annotated[
        Path | None,
        typer.Option("--config", envvar=f"{PREFIX}CONFIG", help="A YAML file of settings."),
    ] = None,
    warm_only: Annotated[
        bool, typer.Option("--warm-only", help="Fill the disk cache, and exit.")
    ] = False,
    **flags: Any,
) -> None:
    """Serve models. Each flag is also a WARMSERVE_* variable and a key of the config file."""
    given = {name: value for name, value in flags.items() if value is not None}
    config = read_config(models or (), given, config_file)
    settings = config.server
    logs.configure(settings.log_format, settings.log_level)
    for warning in config.warnings:
        log.warning("%s", warning)
    if not config.models and (warm_only or not (settings.ray_address or config_file)):
        raise InvalidArgument("name a model, as in: warmserve run google/vit-base-patch16-224")
    if warm_only:
        for model in config.models:
            _warm(model, config)
        return

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Until the server has its own handler.
    if (address := settings.ray_address) is not None:
        os.environ.update(client_environment())
        _serve(config, lambda: address)
    else:
        os.environ.update(local_environment())
        with LocalNode({}) as node:
            _serve(config, node.address)


def _serve(config: Config, ray_address: Callable[[], str]) -> None:
    # Late, as Ray reads its variables on import. An embedded Ray starts meanwhile.
    from serve.app import serve

    serve(config, ray_address)


def _warm(model: ModelSettings, config: Config) -> None:
    """Load and warm a model in this process, as a replica on this machine would."""
    from serve.cluster.hosting import host_engine

    def show(event: Event) -> None:
        if isinstance(event, Warmed):
            progress.show(model.name, "warming", event.done, event.total)
        elif isinstance(event, SlowFallback):
            log.warning("%s", event.message)

    with WarmupProgress(config.server.log_format) as progress:
        progress.show(model.name, "loading", 0, 0)
        host_engine(model, config.server.cache_dir, max(1, model.replicas), show).warm()
    log.info("warm in %s", config.server.cache_dir, extra={"model": model.name})
