"""Text encoders and dual encoders, from their files to their outputs, against sentence-transformers
and transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from quant.errors import ModelError
from quant.events import Padded, Recompiled, Unwarmed
from quant.inputs.texts import Pair, TextEncoding
from quant.inputs.tokenizer import Tokenizer
from quant.sources.source import Source
from quant.tools.quantize import write_checkpoint
from serve.engines.cards import Classify, Embed, EncoderInput, Rerank
from serve.tasks.classify import class_scores
from serve.tasks.embed import shaped
from tests import tiny, tiny_encoders
from tests.serve.engines.helpers import of_type, warmed

FAMILIES = ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet"]
TEXTS = ["The cat sat on a mat.", "a", "  Dog, é 猫? ", "a <pad> [PAD] cat", "the dog sat. " * 60]
EAGER = {"scheme": "none", "backend": "native", "warm": "none", "on_unwarmed": "eager"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_encoders.encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def copy(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "copy")


@pytest.fixture(scope="module")
def load(cache_dir):
    return lambda folder, **settings: warmed(cache_dir, source=str(folder), **EAGER | settings)[0]


def rows_of(engine, texts, prompt=None):
    model = engine.card[EncoderInput]
    tokenizer, prompt = Tokenizer(model.tokenizer), prompt or model.format.default_prompt
    side = tokenizer.truncation_side
    encoding = TextEncoding(tokenizer, model.format, model.max_context, prompt, side)
    return [each.tokens for each in encoding.encode(texts)]


def outputs(engine, texts, prompt=None):
    return np.stack([row[0] for row in engine.run(rows_of(engine, texts, prompt))])


def assert_embeds_alike(engine, folder, prompt=None, atol=2e-5):
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, prompt=prompt)
    assert engine.card[Embed].width == expected.shape[1]
    np.testing.assert_allclose(outputs(engine, TEXTS, prompt), expected, atol=atol)


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings(family, tmp_path, load):
    folder = tiny_encoders.encoder(tmp_path, family)
    engine = load(folder)
    assert (engine.card.task_names, engine.card.max_context) == (("embed",), 128)
    assert_embeds_alike(engine, folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_pairs_are_scored_with_their_segments_and_cut_longest_first(family, tmp_path, load):
    folder = tiny_encoders.encoder(tmp_path, family, labels=1)
    pairs = [Pair(TEXTS[a], TEXTS[b]) for a, b in [(0, 1), (0, 4), (4, 2), (4, 4)]]
    pairs += [Pair("cat " * 70, "dog " * 60), Pair("cat " * 70, "dog " * 80)]
    engine = load(folder)
    scores = class_scores(outputs(engine, pairs)[:, 0], engine.card[Rerank].scores)
    expected = CrossEncoder(str(folder), device="cpu").predict([tuple(pair) for pair in pairs])
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_a_reranker_saved_by_sentence_transformers_keeps_its_activation(tmp_path, load):
    folder = tiny_encoders.encoder(tmp_path / "a", labels=1)
    CrossEncoder(str(folder), activation_fn=torch.nn.Identity()).save(str(tmp_path / "b"))
    assert load(tmp_path / "b").card[Rerank].scores == "none"
    tiny.edit(folder, sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    assert load(folder).card[Rerank].scores == "none"


def test_a_classifier(tmp_path, load):
    folder = tiny_encoders.encoder(tmp_path, "distilbert", labels=3)
    engine = load(folder)
    assert engine.card.task_names == ("classify",)
    task, [logits] = engine.card[Classify], outputs(engine, TEXTS[:1])
    [expected] = transformers.pipeline("text-classification", str(folder), top_k=None)(TEXTS[:1])
    scores = dict(zip(task.labels, class_scores(logits, task.scores), strict=True))
    assert scores == pytest.approx({each["label"]: each["score"] for each in expected}, abs=1e-5)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_and_dense_modules(bert, tmp_path, load, include_prompt):
    torch.manual_seed(0)
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    chain = [
        modules.Transformer(str(bert), max_seq_length=20),
        modules.Pooling(48, modes, include_prompt=include_prompt),
        modules.Dense(6 * 48, 40),
        modules.Dropout(),
        modules.Dense(40, 24, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
    ]
    settings = {"prompts": {"q": "a query: "}, "default_prompt_name": "q", "truncate_dim": 16}
    SentenceTransformer(modules=chain, **settings).save(str(tmp_path / "float"))
    engine = load(tmp_path / "float")
    assert engine.card.max_context == 20
    assert_embeds_alike(engine, tmp_path / "float")
    write_checkpoint(Source.open(tmp_path / "float"), tmp_path / "checkpoint", "none")
    assert np.array_equal(outputs(load(tmp_path / "checkpoint"), TEXTS), outputs(engine, TEXTS))


def test_files_as_early_releases_wrote_them(copy, load):
    vocabulary = json.loads((copy / "tokenizer.json").read_text())["model"]["vocab"]
    (copy / "vocab.txt").write_text("\r\n".join(sorted(vocabulary, key=vocabulary.get)) + "\r\n")
    (copy / "tokenizer.json").unlink()
    tiny.edit(copy, "tokenizer_config.json", do_lower_case=False, truncation_side="left")
    tiny.edit(copy, "sentence_bert_config.json", max_seq_length=9, do_lower_case=True)
    old = {"word_embedding_dimension": 48, "pooling_mode_cls_token": True}
    (copy / "1_Pooling/config.json").write_text(json.dumps(old | {"pooling_mode_max_tokens": True}))
    assert_embeds_alike(load(copy), copy)


@pytest.mark.parametrize("pooling", ["lasttoken", "mean"])
def test_a_decoder_embeds_a_long_text_in_several_passes(tmp_path, load, pooling):
    folder = tiny_encoders.add_modules(tiny.decoder(tmp_path, "qwen3"), pooling)
    tiny.edit(folder, architectures=["Qwen3Model"])
    tiny.edit(folder, "tokenizer_config.json", pad_token="<|end|>", chat_template=...)
    engine, passes = load(folder, max_batch_tokens=100), []
    engine.on_pass = lambda: passes.append(1)
    assert_embeds_alike(engine, folder, "query: ", atol=2e-3)  # Keys and values are in float16.
    assert len(passes) == 1 + 6
    assert np.array_equal(outputs(engine, TEXTS), outputs(load(folder), TEXTS))


def test_a_bare_encoder_needs_its_pooling_named(copy, bert, load):
    (copy / "modules.json").unlink()
    with pytest.raises(ModelError, match=r"no modules.json.*--pooling"):
        load(copy)
    assert_embeds_alike(load(copy, pooling="mean"), copy)
    with pytest.raises(ModelError, match=r"pools by mean.*setting is cls"):
        load(bert, pooling="cls")


def _module(kind, path="3_More"):
    def add(folder):
        listed = json.loads((folder / "modules.json").read_text())
        (folder / "modules.json").write_text(json.dumps([*listed, {"type": kind, "path": path}]))

    return add


def _setting(file, **changes):
    return lambda folder: tiny.edit(folder, file, **changes)


REFUSED = {
    "Normalize, LayerNorm": _module("sentence_transformers.models.LayerNorm"),
    "theirs.Normalize": _module("theirs.Normalize"),
    "the path '../up'": _module("sentence_transformers.models.Dense", "../up"),
    "1_Pooling/config.json is missing": lambda folder: shutil.rmtree(folder / "1_Pooling"),
    "pooling_mode='median'": _setting("1_Pooling/config.json", pooling_mode="median"),
    "attention=True": _setting("1_Pooling/config.json", attention=True),
    "max_seq_length='long'": _setting("sentence_bert_config.json", max_seq_length="long"),
    "query_length=8": _setting("sentence_bert_config.json", query_length=8),
    "model_args=": _setting("sentence_bert_config.json", model_args={"is_causal": True}),
    "default_prompt_name='x'": _setting(
        "config_sentence_transformers.json", default_prompt_name="x"
    ),
    "'SparseEncoder'": _setting("config_sentence_transformers.json", model_type="SparseEncoder"),
    "is_decoder=True": _setting("config.json", is_decoder=True),
    "position_embedding_type=": _setting("config.json", position_embedding_type="relative_key"),
    "tokenizer_class='BertJapanese": _setting(
        "tokenizer_config.json", tokenizer_class="BertJapaneseTokenizer"
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_unknown_is_refused(copy, load, message):
    REFUSED[message](copy)
    with pytest.raises(ModelError, match=message):
        load(copy)


def dual_outputs(folder, texts, pixels):
    model = transformers.AutoModel.from_pretrained(folder)
    padding = "max_length" if model.config.model_type == "siglip" else True
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(texts, padding=padding, truncation=True, return_tensors="pt").input_ids
    with torch.no_grad():
        return model(input_ids=ids, pixel_values=torch.from_numpy(pixels))


@pytest.mark.parametrize(
    ("family", "text"), [("clip", {}), ("clip", {"eos_token_id": 2}), ("siglip", {})]
)
def test_both_towers_of_a_dual_encoder_in_one_batch(family, text, tmp_path, load):
    folder = tiny_encoders.dual(tmp_path, family, **text)
    texts = [*TEXTS, "a cat <|endoftext|> a dog"]
    pixels = np.random.default_rng(0).standard_normal((2, 3, 32, 32), np.float32)
    engine = load(folder)
    first, *vectors, last = np.array(
        engine.run([(pixels[0],), *rows_of(engine, texts), (pixels[1],)])
    )[:, 0]
    expected = dual_outputs(folder, texts, pixels)
    np.testing.assert_allclose(vectors, expected.text_embeds, atol=2e-5)
    np.testing.assert_allclose([first, last], expected.image_embeds, atol=2e-5)
    task = engine.card[Classify]
    logits = task.zero_shot.scale * np.array(vectors) @ first + task.zero_shot.bias
    np.testing.assert_allclose(logits, expected.logits_per_image[0], atol=1e-3)
    assert task.scores == ("softmax" if family == "clip" else "sigmoid")


@pytest.mark.parametrize("backend", ["native", "onednn", "triton"])
def test_once_warm_any_batch_runs_with_no_compile(backend, tmp_path, cache_dir, load):
    short = {"max_context": 16} if backend != "native" else {}
    folder = tiny_encoders.encoder(tmp_path, "mpnet", labels=3)
    sizes = {"max_batch": 4, "max_batch_tokens": 16 if short else 256, **short}
    engine, events = warmed(cache_dir, source=str(folder), backend=backend, **sizes)
    events.clear()
    texts = TEXTS + ["the", "dog", "cat", "mat"] * 2
    together = outputs(engine, texts)
    assert not of_type(events, Recompiled, Unwarmed)
    np.testing.assert_allclose(together, outputs(load(folder, **short), texts), atol=0.06)
    if backend == "native":
        assert not of_type(events, Padded)
        alone = np.concatenate([outputs(engine, [text]) for text in texts])
        assert np.array_equal(alone, together)


SENTENCES = [
    "A man is playing a guitar.",
    "Someone plays an instrument!",
    "Die Börse schloss am Freitag im Minus; 東京 too (a/b <c>).",
    "The cat sat on the mat. " * 120,
]


@pytest.mark.real
def test_minilm(cache_dir):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    engine, _ = warmed(cache_dir, source=name)
    assert engine.card.max_context == 256
    expected = SentenceTransformer(name, device="cpu").encode(SENTENCES)
    assert (outputs(engine, SENTENCES) * expected).sum(1).min() > 0.995


def test_a_siglip_that_masks_its_padding_is_refused(tmp_path, load):
    folder = tiny_encoders.dual(tmp_path, "siglip")
    with pytest.raises(ModelError, match="masks its padding"):
        load(tiny.edit(folder, "tokenizer_config.json", model_input_names=...))


def test_normalize_applies_after_a_models_own_cut(copy, load):
    engine = load(tiny.edit(copy, "config_sentence_transformers.json", truncate_dim=16))
    for normalize, dimensions, is_unit in (
        (False, None, False),
        (True, None, True),
        (False, 16, True),
    ):
        vectors = shaped(engine.card[Embed], outputs(engine, TEXTS), normalize, dimensions)
        assert np.allclose(np.linalg.norm(vectors, axis=1), 1) == is_unit
