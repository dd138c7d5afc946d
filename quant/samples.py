"""A user's own text and photos, as a model's inputs."""

import codecs
import logging
import re
from pathlib import Path

import torch
from torch import Tensor

from quant.errors import InputError
from quant.images import Preprocessing, decode_image
from quant.models.decoder_config import DecoderConfig
from quant.source import Source
from quant.tokenizer import Tokenizer, TokenizerFiles

log = logging.getLogger(__name__)

WINDOW = 512  # Tokens.
PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
# A long file is read only this far, for each token that is wanted.
_BYTES_PER_TOKEN = 128
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # It begins like UTF-16's.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = re.compile(r"\A(%PDF-|PK\x03\x04|\{\\rtf)|\x00")


def read_text(path: Path, most_bytes: int) -> str:
    """The start of a text file, in any encoding that editors save, with plain line ends."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(most_bytes)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Name a text file.") from None
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and data[:2].count(0) == 1:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    remedy = "Save it as plain text in UTF-8."
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data)  # It may end mid-character.
    except UnicodeDecodeError:
        # Western text has its accents here and there. In other code pages they come in runs.
        if re.search(rb"[\x80-\xff]{4}|\x00", data):
            raise InputError(f"{path} is not Unicode text. {remedy}") from None
        text = data.decode("cp1252", errors="replace")
        log.warning("%s is not UTF-8, so it is read as Windows-1252", path)
    if _NOT_TEXT.search(text):
        raise InputError(f"{path} is a PDF, ZIP or RTF file, or holds NUL characters. {remedy}")
    return re.sub(r"\r\n?", "\n", text)


def text_windows(
    source: Source, path: Path, tokens: int, window: int = WINDOW, *, spread: bool = False
) -> list[Tensor]:
    """About `tokens` of a file's tokens, as int32 windows: the first, or `spread` evenly.

    Each begins with the tokenizer's start token, if it adds one. The last may be short.
    """
    config = DecoderConfig.read(source)
    tokenizer = Tokenizer(TokenizerFiles.read(source.folder))
    text = read_text(path, tokens * _BYTES_PER_TOKEN)
    ids = tokenizer.encode(text, add_special_tokens=False)
    if len(ids) < 2 or text.isspace():
        raise InputError(f"{path} holds next to no text. Name a file with a few pages of it.")
    if max(ids) >= config.vocab_size:
        raise InputError(f"{path} has the token {max(ids)}, which the model lacks. Take it out.")
    marked, plain = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    start = marked[: marked.index(plain[0])] if plain else []
    window = min(window, config.max_positions, tokens)
    step = max(1, window - len(start))
    windows = [start + ids[at : at + step] for at in range(0, len(ids), step)]
    windows = [each for each in windows if len(each) > 1]
    count = min(len(windows), -(-tokens // window))
    chosen = [i * len(windows) // count if spread else i for i in range(count)]
    return [torch.tensor(windows[i], dtype=torch.int32) for i in chosen]


def read_pictures(path: Path, preprocessing: Preprocessing, count: int) -> Tensor:
    """Up to `count` pictures, spread evenly over those under a folder: [pictures, 3, H, W]."""
    path = path.expanduser()
    if not path.exists():
        raise InputError(f"There is no {path}. Name a folder of photos.")
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if _is_picture(file.relative_to(path)))
    count, pictures = min(count, len(files)), []
    for file in (files[i * len(files) // count] for i in range(count)):
        try:
            pixels = decode_image(file.read_bytes(), preprocessing)
        except (InputError, OSError) as error:
            log.warning("%r is left out: %s", str(file), error)
        else:
            pictures.append(torch.from_numpy(preprocessing.normalize(pixels)))
    if not pictures:
        raise InputError(
            f"{path} holds no readable picture. "
            f"Name a folder with files that end in {', '.join(PICTURE_SUFFIXES)}."
        )
    return torch.stack(pictures)


def _is_picture(file: Path) -> bool:
    # macOS leaves a hidden `._photo.jpg` beside each photo that it copies.
    hidden = any(part.startswith(".") for part in file.parts)
    return file.suffix.lower() in PICTURE_SUFFIXES and not hidden
