"""A folder of pictures, sent as they are on disk."""

from pathlib import Path

from loadtest.errors import LoadTestError

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
# Pictures are held in memory, so that the disk takes no part in a measurement.
MAX_BYTES = 512 << 20


def read_pictures(path: Path) -> list[bytes]:
    """One file, or those under a folder in the order of their names, up to `MAX_BYTES`."""
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if _is_picture(file.relative_to(path)))
    pictures, size = [], 0
    for file in files:
        try:
            pictures.append(file.read_bytes())
        except IsADirectoryError:
            continue
        except OSError as error:
            raise LoadTestError(f"Cannot read {file}: {error.strerror}.") from None
        size += len(pictures[-1])
        if size >= MAX_BYTES:
            break
    if not pictures:
        raise LoadTestError(f"{path} holds no file that ends in {', '.join(SUFFIXES)}.")
    return pictures


def _is_picture(file: Path) -> bool:
    # macOS leaves a hidden `._photo.jpg` beside each photo that it copies.
    hidden = any(part.startswith(".") for part in file.parts)
    return file.suffix.lower() in SUFFIXES and not hidden
