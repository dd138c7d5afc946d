"""A folder of pictures, sent as they are on disk."""

from pathlib import Path

from loadtest.errors import LoadTestError
from quant.inputs.files import PICTURE_SUFFIXES, find_pictures

# Pictures are held in memory, so that the disk takes no part in a measurement.
MAX_BYTES = 512 << 20


def read_pictures(path: Path) -> list[bytes]:
    """One file, or those under a folder in the order of their names, up to `MAX_BYTES`."""
    pictures, size = [], 0
    for file in find_pictures(path):
        try:
            pictures.append(file.read_bytes())
        except OSError as error:
            raise LoadTestError(f"Cannot read {file}: {error.strerror}.") from None
        size += len(pictures[-1])
        if size >= MAX_BYTES:
            break
    if not pictures:
        raise LoadTestError(f"{path} holds no file that ends in {', '.join(PICTURE_SUFFIXES)}.")
    return pictures
