"""Settings from a YAML file and from flags, with errors that say where a value came from."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
import yaml

from loadtest.errors import LoadTestError
from loadtest.inputs.text import LineError, plain_name, read_text
from loadtest.settings import RunSettings

KEYS = {field.alias or name: field for name, field in RunSettings.model_fields.items()}
_BY_PLAIN_NAME = {plain_name(key): key for key in KEYS}


def load_settings(config: Path | None, flags: Mapping[str, Any]) -> RunSettings:
    """Flags win over the file."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for key, (line, value) in _read(config).items() if config else ():
        values[key], origins[key] = value, f"{config}, line {line}: {key}"
    for key, value in flags.items():
        values[key], origins[key] = value, f"--{key.replace('_', '-')}"
    try:
        return RunSettings.model_validate(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:
            raise LoadTestError(f"{cause}.") from None
        key = str(first["loc"][0])
        shown = "" if key == "api_key" else f" {first['input']!r}"
        raise LoadTestError(f"{origins[key]}{shown}: {cause}.") from None


def _read(path: Path) -> dict[str, tuple[int, str | list[str]]]:
    """Each key's line and value. Values stay text, as on a command line."""
    try:
        root = yaml.compose(read_text(path).replace("\xa0", " "), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise LineError(path, line, f"this is not YAML ({error.problem}).") from None
    except yaml.YAMLError:
        raise LoadTestError(f"{path} is not a text file.") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise LineError(path, root.start_mark.line + 1, "expected lines such as `rate: 5`.")

    entries: dict[str, tuple[int, str | list[str]]] = {}
    for name, node in root.value:
        line = name.start_mark.line + 1
        if (key := _BY_PLAIN_NAME.get(plain_name(str(name.value)))) is None:
            close = difflib.get_close_matches(str(name.value).lower(), KEYS, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "The keys are the flags of --help."
            raise LineError(path, line, f"unknown key {name.value!r}. {hint}")
        if key in entries:
            raise LineError(path, line, f"{key} was set on line {entries[key][0]} already.")
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise LineError(path, line, f"{key} takes a value, or a list of values.")
        if node.tag.endswith(":null"):
            raise LineError(path, line, f"{key} has no value.")
        texts = [item.value.strip() for item in items]
        entries[key] = line, texts if isinstance(node, yaml.SequenceNode) else texts[0]
    return entries
