"""Files of texts, as people save them."""

import pytest

from serve.cli.texts import read_texts
from serve.errors import InvalidArgument

TEXTS = ["café, s'il vous plaît", "a dog"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "{0} \r\n\r\n{1}\r\n"),
        ("a.JSON", '[\n"{0}",\n{{"text": "{1}"}}\n]'),
        ("a.jsonl", '{{"id": 1, "text": "{0}"}}\n\n"{1}"\n'),
        ("a.csv", 'id,Text\r\n1,"{0}"\r\n,\r\n2,{1}\r\n'),
        ("a.csv", "text;id\n{0};1\n{1};2\n"),
        ("a.tsv", "text\n{0}\n{1}"),
    ],
)
def test_each_form_gives_the_same_texts(tmp_path, name, content, encoding):
    (file := tmp_path / name).write_bytes(content.format(*TEXTS).encode(encoding))
    assert read_texts(file) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n \n", "holds no text"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file"),
        ("a.jsonl", b'"a"\n{"text": "b"\n', "line 2 is not JSON"),
        ("a.json", b'["a", {"body": "b"}]', "item 2 must be a string"),
        ("a.json", b'["a", ""]', "item 2 .* not blank"),
        ("a.csv", b"id,body\n1,a\n", "no column text"),
        ("a.csv", b"id,text\n1,a, b\n", "line 2 has more cells"),
        ("a.csv", b"id,text\n1,a\n2,\n", "line 3 has a blank text"),
        ("absent.txt", None, "No such file"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidArgument, match=f"{name}.*{message}"):
        read_texts(tmp_path / name)
