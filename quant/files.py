"""The files that users bring: text as editors save it, and folders of pictures."""

import json
import logging
import re
from pathlib import Path

import charset_normalizer

log = logging.getLogger(__name__)

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_CODE_PAGES = ("cp1252", "cp850")  # Windows' leaves five bytes undefined, and that of DOS none.


def decode_text(data: bytes, path: Path, *, cut: bool = False) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or a Western code page, with plain line ends.

    `cut` says that the data may stop inside a character, which is then left out.
    """
    readings = [_reading(data[: len(data) - spare]) for spare in range(4 if cut else 1)]
    reading = max(readings, key=lambda each: each.encoding.startswith("utf"))
    if not reading.encoding.startswith("utf"):
        log.warning("%s is not UTF-8, so it is read as %s", path, reading.encoding)
    return re.sub(r"\r\n?", "\n", str(reading))


def _reading(data: bytes) -> charset_normalizer.CharsetMatch:
    # The first encoding that fits is taken, and no sample is scored: by its scores, valid UTF-8
    # with many symbols, such as "Price: 5 €", would pass for Windows-1252 or UTF-16.
    encodings = [json.detect_encoding(data).removesuffix("-sig"), *_CODE_PAGES]
    return charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=encodings, preemptive_behaviour=False
    )[0]


def find_pictures(path: Path) -> list[Path]:
    """The pictures under a folder, in the order of their names. A file stands for itself."""
    if not path.is_dir():
        return [path]
    files = (file for file in path.rglob("*") if _is_picture(file.relative_to(path)))
    return sorted(file for file in files if not file.is_dir())


def _is_picture(file: Path) -> bool:
    # macOS leaves a hidden `._photo.jpg` beside each photo that it copies.
    hidden = any(part.startswith(".") for part in file.parts)
    return file.suffix.lower() in PICTURE_SUFFIXES and not hidden
