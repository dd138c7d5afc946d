from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quant.inputs.files import decode_text, find_pictures

PATH = Path("notes.txt")
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
@pytest.mark.parametrize(
    "text", ["", "Un café", "Price: 5 €\n" * 20, "ÅÄÖ åäö\n", "# coding: cp850\nCrème “brûlée”"]
)
def test_text_that_a_guess_by_statistics_would_misread(text, encoding):
    assert decode_text(text.encode(encoding), PATH) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("control", ["\x1a", "\x1b[0m"])
def test_a_control_character_changes_no_other(encoding, control):
    text = f"source: /modèles/a\n{control}"
    assert decode_text(text.encode(encoding), PATH) == text


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_utf8_is_always_utf8(text):
    assert decode_text(text.encode(), PATH) == text


@given(st.binary())
def test_any_bytes_give_text_with_plain_line_ends(data):
    assert "\r" not in decode_text(data, PATH)


@pytest.mark.parametrize("encoding", UNICODE[:-1])  # Files are cut at a multiple of four bytes.
def test_a_cut_loses_only_its_own_character(encoding):
    text = "Un café, 你好 😀😀"
    data = text.encode(encoding)
    for spare in (1, 2, 3):
        assert decode_text(data[:-spare], PATH) == text[:-1] + "\ufffd"


def test_only_a_code_page_is_warned_of(caplog):
    decode_text("Café".encode("utf-16"), PATH)
    decode_text(b"plain", PATH)
    decode_text(b"plain, with a control character: \x7f", PATH)
    assert not caplog.text
    decode_text("Привет, мир".encode("cp1251"), PATH)
    assert "notes.txt is not UTF-8, so it is read as Windows-1252" in caplog.text


def test_pictures_are_found_in_order_and_without_hidden_ones(tmp_path):
    for name in ("b.JPG", "a.png/c.webp", "._b.JPG", ".thumbnails/d.png", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_pictures(tmp_path) == [tmp_path / "a.png/c.webp", tmp_path / "b.JPG"]
    assert find_pictures(tmp_path / "notes.txt") == [tmp_path / "notes.txt"]
