"""The files that users bring: text as editors save it, and folders of pictures."""

import logging
import re
from pathlib import Path

import chardet

log = logging.getLogger(__name__)

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def decode_text(data: bytes, path: Path) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, with plain line ends."""
    # Not charset-normalizer, whose scores take valid UTF-8 such as "Price: 5 €" for a code page.
    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)
    encoding = found["encoding"] or "Windows-1252"  # It names none if there are control characters.
    if not (encoding.lower().startswith("utf") or data.isascii()):
        log.warning("%s is not UTF-8, so it is read as %s", path, encoding)
    return re.sub(r"\r\n?", "\n", data.decode(encoding, errors="replace"))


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
