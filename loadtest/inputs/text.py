"""Text files, in the encodings that editors and spreadsheets save."""

import codecs
import re
from pathlib import Path

from loadtest.errors import LoadTestError

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class LineError(LoadTestError):
    def __init__(self, path: Path, line: int, cause: str) -> None:
        super().__init__(f"{path}, line {line}: {cause}")


def read_text(path: Path, *, fallback: str | None = None) -> str:
    """The file's text with plain line ends. `fallback` decodes a file that is not Unicode."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise LoadTestError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if fallback is None:
            line = data.count(b"\n", 0, error.start) + 1
            raise LineError(path, line, "this is not UTF-8. Save the file as UTF-8.") from None
        text = data.decode(fallback, errors="replace")
    return re.sub(r"\r\n?", "\n", text)


def plain_name(name: str) -> str:
    """A header or key without case, spaces or punctuation: `Max Tokens` is `maxtokens`."""
    return re.sub(r"[\W_]", "", name.casefold())
