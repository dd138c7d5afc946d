import math
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.distributions import Bernoulli

from quant.errors import InputError
from quant.runners.vision import VisionRunner
from quant.sources.source import Source
from quant.tools.evaluation import evaluate_pictures, evaluate_text, kl_divergence
from quant.tools.samples import read_pictures, read_text, text_windows
from tests import tiny
from tests.quant.helpers import eager_runtime

TEXT = "Crème brûlée, “twice” a day.\nAnd a second line.\n"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT * 4)
    return tmp_path / "text"


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.inference_mode()
def test_float_perplexity_is_that_of_transformers(family, text, tmp_path):
    source = Source.open(tiny.decoder(tmp_path / "model", family, tie_word_embeddings=True))
    windows = text_windows(source, text, 1000, window=150)
    assert [len(each) for each in windows] == [150, 70]
    oracle = transformers.AutoModelForCausalLM.from_pretrained(source.folder)
    logits = torch.cat([oracle(each[None].long()).logits[0, :-1] for each in windows])
    targets = torch.cat([each[1:] for each in windows]).long()
    expected = float(F.cross_entropy(logits, targets).exp())

    results = [
        evaluate_text(source, eager_runtime(source, scheme=scheme), windows)
        for scheme in ("none", "w8", "w8a8", "w4a8")
    ]
    exact = results[0]
    assert [exact.perplexity, exact.float_perplexity] == pytest.approx([expected] * 2, rel=1e-3)
    assert exact.samples == 218
    assert exact.float_weight_bytes == 4 * oracle.num_parameters()
    assert exact.kl < 1e-5 < results[1].kl < results[2].kl < results[3].kl
    assert exact.agreement > results[3].agreement


def test_pictures_are_scored_as_the_server_answers_them(tiny_vit):
    source = Source.open(tiny_vit)
    pixels = torch.randn(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    (float_logits, float_embedding), (logits, embedding) = (
        VisionRunner(source, eager_runtime(source, scheme=scheme), [6])(pixels)
        for scheme in ("none", "w4a8")
    )
    result = evaluate_pictures(source, eager_runtime(source, scheme="w4a8"), pixels)
    kl = F.kl_div(logits.log_softmax(1), float_logits.softmax(1), reduction="batchmean")
    assert result.kl == pytest.approx(float(kl), rel=0.01)
    assert result.cosine == pytest.approx(F.cosine_similarity(embedding, float_embedding).mean())
    assert (result.samples, result.perplexity) == (6, None)


def test_labels_that_are_no_one_choice_get_no_softmax(tiny_vit, tmp_path):
    folder = shutil.copytree(tiny_vit, tmp_path / "model")
    pixels = torch.randn(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))

    def evaluate(problem_type):
        source = Source.open(tiny.edit(folder, problem_type=problem_type))
        return evaluate_pictures(source, eager_runtime(source, scheme="w4a8"), pixels)

    source = Source.open(tiny_vit)
    exact, ours = (
        VisionRunner(source, eager_runtime(source, scheme=scheme), [6])(pixels)[0]
        for scheme in ("none", "w4a8")
    )
    labels = evaluate("multi_label_classification")
    kl = torch.distributions.kl_divergence(Bernoulli(logits=exact), Bernoulli(logits=ours))
    assert labels.kl == pytest.approx(float(kl.sum(1).mean()), rel=0.01)
    same = [torch.equal(a > 0, b > 0) for a, b in zip(exact, ours, strict=True)]
    assert labels.agreement == pytest.approx(sum(same) / 6)

    values = evaluate("regression")
    assert values.score_error == pytest.approx(float(F.l1_loss(ours, exact)), rel=0.01)
    assert (values.kl, values.agreement) == (None, None)


def test_the_layer_that_loses_most_comes_first(tiny_llama, text, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    # Two hidden units that are equal, and large weights that cancel between them.
    for name in ("gate", "up"):
        weight = tensors[f"model.layers.1.mlp.{name}_proj.weight"]
        weight[1] = weight[0]
    tensors["model.layers.1.mlp.down_proj.weight"][:, :2] = torch.tensor([300.0, -300.0])
    save_file(tensors, folder / "model.safetensors")
    source = Source.open(folder)
    runtime = eager_runtime(source, skip=("blocks.0.qkv",))
    layers = evaluate_text(source, runtime, text_windows(source, text, 64)).layers
    assert layers[0].name == "blocks.1.down"
    assert {each.name: each.error for each in layers}.get("blocks.0.qkv", 0) < 1e-3


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_as_people_save_it(encoding, line_end, text):
    text.write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert read_text(text, 1000) == TEXT


def test_a_long_text_may_be_cut_inside_a_character(text):
    text.write_text("Crème brûlée")
    assert read_text(text, 10) == "Crème br"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "next to no text"),
        (b" \n\n ", "next to no text"),
        (b"%PDF-1.7 and so on", "Save it as plain text"),
        (b"\x89PNG\r\n\x1a\n\0\0\0", "Save it as plain text"),
    ],
)
def test_what_is_no_text_is_refused(content, message, text, tiny_llama):
    text.write_bytes(content)
    with pytest.raises(InputError, match=message):
        text_windows(Source.open(tiny_llama), text, 100)


def test_windows_come_from_the_start_or_from_all_over(text, tiny_llama):
    text.write_text("aaaabbbbccccdddd")
    source = Source.open(tiny_llama)
    a, b, c, _ = (each.tolist() for each in text_windows(source, text, 16, 4))
    assert [each.tolist() for each in text_windows(source, text, 8, 4)] == [a, b]
    assert [each.tolist() for each in text_windows(source, text, 8, 4, spread=True)] == [a, c]


def test_a_folder_of_photos_may_hold_other_things(tiny_vit, tmp_path, caplog):
    source = Source.open(tiny_vit)
    preprocessing = source.family.read_config(source).preprocessing
    for name in ("notes.txt", "._a.JPG", "broken.png"):
        (tmp_path / name).write_text("no picture")
    with pytest.raises(InputError, match="holds no readable picture"):
        read_pictures(tmp_path, preprocessing, 9)
    (tmp_path / "trip").mkdir()
    for name in ("a.JPG", "trip/b.webp"):
        Image.new("RGB", (50, 40), "red").save(tmp_path / name)
    assert read_pictures(tmp_path, preprocessing, 9).shape == (2, 3, 32, 32)
    assert "broken.png' is left out" in caplog.text
    assert "._a" not in caplog.text


def test_kl_is_that_of_the_softmaxes():
    truth, other = torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.25, 0.75]]).log() + 7
    assert float(kl_divergence(truth, other)) == pytest.approx(0.5 * math.log(4 / 3), abs=1e-6)
