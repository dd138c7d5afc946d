"""Texts into an encoder's tokens, against transformers' own tokenizing and truncation."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from quant.errors import InputError
from quant.inputs.texts import Pair, TextEncoding, TextFormat
from quant.inputs.tokenizer import Tokenizer, TokenizerFiles
from tests import tiny_encoders

words = st.sampled_from([*tiny_encoders.WORDS, "Zebra!", "é", "<s>", "[SEP]", "\n", " " * 900])
texts = st.lists(words, min_size=1, max_size=30).map(" ".join)


@pytest.fixture(scope="module", params=["bert", "roberta"])
def tokenizers(request, tmp_path_factory):
    folder = tiny_encoders.encoder(tmp_path_factory.mktemp("model"), request.param)
    return Tokenizer(TokenizerFiles.read(folder)), AutoTokenizer.from_pretrained(folder)


@settings(max_examples=60)
@given(texts, texts, st.integers(6, 40), st.sampled_from(["left", "right"]))
def test_a_text_or_a_pair_is_cut_between_its_special_tokens(tokenizers, first, second, limit, side):
    ours, theirs = tokenizers
    theirs.truncation_side = side
    encoding = TextEncoding(ours, TextFormat(has_segments=True), limit, "", side)
    bare, marked = ours.encode(first, False), ours.encode(first)
    single, pair, from_marked = encoding.encode([first, Pair(first, second), marked])
    expected = theirs(first, truncation=True, max_length=limit).input_ids
    assert single.tokens.ids.tolist() == from_marked.tokens.ids.tolist() == expected
    assert single.was_cut == (len(marked) > limit)
    if bare and not ours.special_ids & set(bare):
        assert encoding.encode([bare])[0].tokens.ids.tolist() == expected
    if max(len(first), len(second)) < 900:  # Of two huge texts, the odd token may go to either.
        expected = theirs(first, second, truncation=True, max_length=limit)
        assert pair.tokens.ids.tolist() == expected.input_ids
        if "token_type_ids" in expected:
            segments = np.arange(pair.length) >= pair.tokens.marks[0]
            assert segments.tolist() == expected.token_type_ids


def test_only_the_start_of_a_long_text_is_tokenized(tokenizers, monkeypatch):
    ours, seen = tokenizers[0], []
    encode_all = ours.encode_all
    monkeypatch.setattr(ours, "encode_all", lambda batch: seen.extend(batch) or encode_all(batch))
    [result] = TextEncoding(ours, TextFormat(), 16, "", "right").encode(["the cat " * 250_000])
    assert (result.length, result.was_cut) == (16, True)
    assert sum(map(len, seen)) < 2000


def test_a_limit_that_holds_only_special_tokens_is_refused(tokenizers):
    with pytest.raises(InputError, match="2 tokens leave no room"):
        TextEncoding(tokenizers[0], TextFormat(), 2, "", "right").encode(["the cat"])


@pytest.mark.real
def test_siglip_drops_punctuation_as_its_sentencepiece_class_does():
    from huggingface_hub import snapshot_download

    small = ["*.json", "*.model"]
    folder = Path(snapshot_download("google/siglip-base-patch16-224", allow_patterns=small))
    ours, theirs = Tokenizer(TokenizerFiles.read(folder)), AutoTokenizer.from_pretrained(folder)
    for text in "This is a photo of a CAT.", " a/b <c> x_y\tdon't ", "ﬁ ＡＢＣ 東京 🙂 ΟΔΟΣ", "...":
        assert ours.encode(text) == theirs(text).input_ids
