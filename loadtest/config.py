"""Settings from a YAML file and from flags, with errors that say where a value came from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic

from loadtest.errors import LoadTestError
from loadtest.settings import RunSettings
from serve.config import flag_name
from serve.config_file import ConfigFile, Given
from serve.errors import InvalidArgument

_FIELDS = {field.alias or name: field for name, field in RunSettings.model_fields.items()}


def load_settings(config: Path | None, flags: Mapping[str, Any]) -> RunSettings:
    """Flags win over the file."""
    try:
        given = _read(ConfigFile(config)) if config else {}
    except InvalidArgument as error:
        raise LoadTestError(str(error)) from None
    given |= {key: Given(value, flag_name(key)) for key, value in flags.items()}
    try:
        return RunSettings.model_validate({key: value for key, (value, _) in given.items()})
    except pydantic.ValidationError as error:
        first = error.errors()[0]
    cause = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not first["loc"]:
        raise LoadTestError(f"{cause}.")
    key = str(first["loc"][0])
    shown = "" if key == "key" else f" {first['input']!r}"
    raise LoadTestError(f"{given[key].origin}{shown}: {cause}.")


def _read(file: ConfigFile) -> dict[str, Given]:
    for name, node in file.section(file.root, None).items():
        if node.tag.endswith(":null"):  # An empty threshold must not pass for no threshold.
            raise LoadTestError(f"{file.where(node)}: {name} has no value.")
    given = {}
    for key, node in file.section(file.root, _FIELDS).items():
        value = file.value(node)
        if _FIELDS[key].annotation == Path | None and isinstance(value, str) and value != "-":
            value = file.path.parent / Path(value).expanduser()
        given[key] = Given(value, f"{file.where(node)}: {key}")
    return given
