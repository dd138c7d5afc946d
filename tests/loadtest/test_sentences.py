import pytest

from loadtest.errors import LoadTestError
from loadtest.inputs.sentences import Sentences, read_sentences

PAIRS = Sentences(["a, b", "c", "d", "e"], [4.5, 0])


@pytest.mark.parametrize(
    ("name", "content", "wanted"),
    [
        ("a.csv", '"a, b",c,4.5\n\nd,e,0\n', PAIRS),
        ("a.csv", "first;second;score\r\na, b;c;4,5\r\nd;e;0\r\n", PAIRS),
        ("a.tsv", "a, b\tc\t4.5\nd\te\t0", PAIRS),
        ("a.csv", "id,text,max_tokens\nx,a,5\n", Sentences(["a"])),
        ("a.txt", "a,b,1\nc\n", Sentences(["a,b,1", "c"])),
    ],
)
def test_pairs_are_told_from_prompts(tmp_path, name, content, wanted):
    (file := tmp_path / name).write_text(content)
    assert read_sentences(file) == wanted


def test_a_broken_pair_is_named(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,1\nc,d,high\n")
    with pytest.raises(LoadTestError, match="line 2: expected two sentences and a score"):
        read_sentences(tmp_path)


def test_a_sample_keeps_pairs_whole():
    assert PAIRS.first(3) == Sentences(["a, b", "c"], [4.5])
