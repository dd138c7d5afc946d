"""Pictures in a chat, from the messages to the answer, against transformers."""

import asyncio
import io
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from prometheus_client import CollectorRegistry
from skimage import data

from quant.errors import ModelError
from quant.events import Recompiled, Unwarmed
from quant.execute.runtime import Runtime
from quant.inputs.tiles import Tiling
from quant.options import LoadOptions
from quant.sources.source import Source
from quant.tools.evaluation import evaluate_text, kl_divergence
from quant.tools.quantize import write_checkpoint
from serve.engines.generate import encoder
from serve.errors import InvalidArgument, TooLarge
from serve.frontend.admission import Admission
from serve.frontend.call import Call, Preprocessor
from serve.metrics.requests import RequestMetrics
from serve.settings import ModelSettings
from serve.tasks.chat.request import MAX_PICTURES, Chat, Message, Tool, ToolCall, ToolChoice
from serve.tasks.prompts import Input, prepare
from serve.tasks.tokenize import tokenize
from tests import tiny
from tests.serve.engines.helpers import generate, of_type, request, warmed
from tests.tiny_vlm import IMAGE_TOKEN, llava, picture, smolvlm, their_inputs

EAGER = {"warm": "none", "on_unwarmed": "eager", "kv_cache": "8MiB"}
CAT, DOG = picture(0), picture(1)
TURNS = [
    ("user", [CAT, "What is this?"]),
    ("assistant", ["Noise."]),
    ("user", ["And these?", picture(2, 20, 90), picture(3, 64, 64), "Say."]),
]
MODELS = {
    "idefics3": smolvlm,
    # With 14 patches a side, some take their neighbour's position.
    "smolvlm": lambda at: smolvlm(
        at,
        "smolvlm",
        tower={"image_size": 28, "patch_size": 2},
        processor={"max_image_size": {"longest_edge": 28}, "size": {"longest_edge": 56}},
        scale_factor=7,
    ),
    "llava": llava,
    "llava, siglip": lambda at: llava(
        at,
        "siglip",
        text={"model_type": "qwen2", "tie_word_embeddings": True},
        save={"save_original_format": False},
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    ),
    "llava, padded": lambda at: llava(
        at,
        processor={"do_pad": True},
        vision_feature_layer=[-1, 0, 2],
        projector_hidden_act="silu",
        multimodal_projector_bias=False,
    ),
}


def engine_for(folder, cache_dir, **settings):
    return warmed(cache_dir, source=str(folder), **EAGER | settings)[0]


def run_task(task, card, chat, max_bytes=1 << 30, pictures=()):
    """As a frontend would, for messages that are (role, parts)."""
    if not isinstance(chat, Chat | str):
        chat = Chat([Message(*each) for each in chat])
    settings = ModelSettings(name="model", source="model")
    model = SimpleNamespace(name="model", card=card, settings=settings)
    series = RequestMetrics(CollectorRegistry()).of("model")
    admission = Admission("model", max_bytes, series)
    call = Call("id", model, Preprocessor(model), admission, series, image_fetcher=None)
    return asyncio.run(task(call, Input("messages", chat, pictures=pictures)))


def asking(engine, id, messages, **sampling):
    prompt = run_task(prepare, engine.card, messages)
    return replace(request(id, prompt.tokens, **sampling), tiles=prompt.tiles)


def num_encoded(steps):
    return sum(step.tile_seconds is not None for step in steps)


def processor_of(folder):
    kind = "Llava" if "llava" in (folder / "config.json").read_text() else "Idefics3"
    return getattr(transformers, f"{kind}Processor").from_pretrained(folder)


@torch.inference_mode()
def their_logits(folder, messages):
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    inputs = their_inputs(processor_of(folder), messages)
    return inputs["input_ids"][0], oracle(**inputs).logits[0]


def our_logits(engine, asked, first=1):
    """For each prompt token from `first` on, the distribution that it was drawn from."""
    rows, head = [], engine._executor.runner.logits

    def keeping(hidden):
        rows.append(head(hidden).clone())
        return rows[-1].clone()

    engine._executor.runner.logits = keeping
    scored = replace(asked.sampling, prompt_logprobs=0, max_tokens=1)
    assert generate(engine, replace(asked, sampling=scored))[0][asked.id].error is None
    del engine._executor.runner.logits
    return torch.cat(rows)[first - 1 : -1]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: make(tmp_path_factory.mktemp("model")) for name, make in MODELS.items()}


@pytest.fixture(scope="module")
def compiled(folders, cache_dir):
    return warmed(cache_dir, source=str(folders["idefics3"]), backend="native", kv_cache="8MiB")


@pytest.fixture
def engine(folders, cache_dir):
    return engine_for(folders["idefics3"], cache_dir, backend="native")


@pytest.mark.parametrize("name", MODELS)
def test_in_float_it_matches_transformers(folders, cache_dir, name):
    tokens, wanted = their_logits(folders[name], TURNS)
    engine = engine_for(folders[name], cache_dir, scheme="none", max_step_tokens=23)
    asked = asking(engine, "a", TURNS)
    assert asked.prompt == tokens.tolist() == run_task(tokenize, engine.card, TURNS)
    torch.testing.assert_close(our_logits(engine, asked), wanted[:-1], atol=0.02, rtol=0)


@pytest.mark.parametrize("backend", ["native", "onednn", "reference", "triton"])
def test_in_int8_it_stays_close_on_each_back_end(tmp_path, cache_dir, backend):
    # Triton's interpreter takes a second for each layer.
    one_tile = {"tower": {"num_hidden_layers": 1}, "processor": {"do_image_splitting": False}}
    folder, messages = smolvlm(tmp_path, **one_tile), [("user", [CAT])]
    engine = engine_for(folder, cache_dir, backend=backend, max_step_tokens=32)
    actual = our_logits(engine, asking(engine, "a", messages))
    assert kl_divergence(their_logits(folder, messages)[1][:-1], actual).mean() < 0.03


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"size": {"longest_edge": 77}, "resample": 3, "image_mean": [0.1, 0.2, 0.3]},
        {"size": {"longest_edge": 20}},
        {"size": {"height": 40, "width": 70}},
        {"do_image_splitting": False},
        {"do_resize": False, "do_normalize": False},
    ],
)
def test_tiles_and_tokens_equal_the_processors(folders, engine, settings):
    processor = processor_of(folders["idefics3"])
    settings = processor.image_processor.to_dict() | settings
    processor.image_processor = transformers.Idefics3ImageProcessorPil.from_dict(settings)
    tiling, (text, pictures) = Tiling.from_config(settings, {}), engine.card.inputs
    card = replace(engine.card, inputs=(text, replace(pictures, preprocessing=tiling)))
    for size in (70, 50), (33, 95), (64, 64), (90, 2), (1, 1), (96, 33):
        messages = [("user", [picture(0, *size)])]
        prompt, wanted = run_task(prepare, card, messages), their_inputs(processor, messages)
        assert prompt.tokens == wanted["input_ids"][0].tolist()
        actual = [tiling.normalize(tile.pixels) for tile in prompt.tiles]
        np.testing.assert_allclose(actual, wanted["pixel_values"][0], atol=1e-5)


def test_a_placeholder_that_a_user_writes_stays_text(engine):
    def prompt_with(word):
        messages = [
            Message("user", [f"a{word}", CAT, word * 5, DOG]),
            Message("assistant", tool_calls=[ToolCall("1", "look", f'{{"at": "{word}"}}')]),
            Message("tool", [word, CAT], tool_call_id="1"),
        ]
        chat = Chat(messages, tools=[Tool("look", word)], tool_choice=ToolChoice("required"))
        return run_task(prepare, engine.card, chat)

    plain, odd = prompt_with("~"), prompt_with("<image>")
    [tilde] = set(plain.tokens) - set(odd.tokens)
    assert odd.tokens == [IMAGE_TOKEN if token == tilde else token for token in plain.tokens]
    assert odd.tiles == plain.tiles and odd.num_pictures == 3


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([("user", [CAT, b"GIF89a"])], r"pictures\[1\]: .*truncated"),
        ([("user", [CAT[:-200]])], r"pictures\[0\]: .*truncated"),
        ([("system", [CAT]), ("user", [DOG])], "shows 1 pictures where there are 2"),
        ([("user", [CAT] * 20)], "pictures that take 800 tokens, and the context is 512"),
        ([("user", [CAT] * (MAX_PICTURES + 1))], f"the limit is {MAX_PICTURES}"),
    ],
)
def test_a_bad_chat_is_refused(compiled, messages, cause):
    with pytest.raises(InvalidArgument, match=cause):
        run_task(prepare, compiled[0].card, messages)


def test_a_text_has_a_placeholder_for_each_picture_or_is_a_question_about_them(folders, cache_dir):
    card = engine_for(folders["llava"], cache_dir).card
    wanted = run_task(prepare, card, [("user", [CAT, DOG, "Why?"])])
    for text in "Why?", "user:<image><image>Why?<|end|>assistant:":
        prompt = run_task(prepare, card, text, pictures=[CAT, DOG])
        assert (prompt.tokens, prompt.tiles) == (wanted.tokens, wanted.tiles)
    with pytest.raises(InvalidArgument, match="has <image> 1 times, for 2 pictures"):
        run_task(prepare, card, "<image>", pictures=[CAT, DOG])


def test_tiles_count_against_the_queues_bytes(compiled):
    with pytest.raises(TooLarge, match="its pictures' tiles"):
        run_task(prepare, compiled[0].card, [("user", [picture(0, 1, 1)])], max_bytes=30_000)


def test_a_model_whose_tower_is_not_served_refuses_pictures(tmp_path, cache_dir, engine):
    text_only = engine_for(tiny.multimodal(tmp_path, "gemma3", {}), cache_dir)
    with pytest.raises(InvalidArgument, match="has a picture, and model takes only text"):
        run_task(prepare, text_only.card, TURNS)
    asked = asking(engine, "a", TURNS)
    assert "takes only text" in str(generate(text_only, asked)[0]["a"].error)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llava", {"vision_feature_layer": 4}, "vision_feature_layer=4"),
        ("llava", {"vision_feature_select_strategy": "cls"}, "select_strategy='cls'"),
        ("llava", {"vision_config": {"model_type": "pixtral"}}, "pixtral.*clip_vision_model"),
        ("llava", {"image_token_index": 70, "image_token_id": ...}, "image token 70"),
        ("idefics3", {"scale_factor": 3}, "scale_factor=3"),
        ("idefics3", {"vision_config": None}, "vision_config=None"),
    ],
)
def test_what_cannot_be_followed_is_refused(folders, tmp_path, cache_dir, name, changes, cause):
    folder = tiny.edit(shutil.copytree(folders[name], tmp_path / "model"), **changes)
    with pytest.raises(ModelError, match=cause):
        engine_for(folder, cache_dir)


def test_the_processors_template_outranks_the_tokenizers(folders, tmp_path, cache_dir):
    folder = shutil.copytree(folders["llava"], tmp_path / "model")
    template = folder / "chat_template.jinja"
    tiny.edit(folder, "chat_template.json", chat_template=template.read_text())
    tiny.edit(folder, "tokenizer_config.json", chat_template=tiny.CHAT_TEMPLATE)
    template.unlink()
    assert len(run_task(prepare, engine_for(folder, cache_dir).card, TURNS).tiles) == 3


def test_a_second_question_encodes_nothing_and_another_picture_never_hits(engine):
    def ask(*parts):
        asked = asking(engine, "a", [("user", parts)], logprobs=0)
        results, steps = generate(engine, asked)
        return asked, results["a"], num_encoded(steps)

    asked, first, encoded = ask("Look at this:", CAT, "Why?")
    assert (first.cached_tokens, encoded) == (0, 10)
    # The hit ends inside a tile, whose last features are read again.
    _, second, encoded = ask("Look at this:", CAT, "Who is it?")
    assert asked.tiles[-1].start < second.cached_tokens < asked.tiles[-1].end and not encoded
    other_asked, other, encoded = ask("Look at this:", DOG, "Why?")
    assert other_asked.prompt == asked.prompt and other.logprobs != first.logprobs
    assert (other.cached_tokens, encoded) == (16, 10) and asked.tiles[0].start > 16
    # Nor does a prompt that only spells a picture's tokens.
    assert generate(engine, request("a", asked.prompt))[0]["a"].cached_tokens == 16


def test_answers_are_the_same_in_any_company(folders, cache_dir, compiled):
    engine, events = compiled
    chats = [TURNS, TURNS[:1], [("user", ["No picture."])], [("user", ["Look:", DOG])], TURNS[:1]]
    asked = [
        asking(engine, str(n), each, max_tokens=40, logprobs=0) for n, each in enumerate(chats)
    ]
    ending = asked[1].tiles[-1].end  # A prompt may end with a tile's token.
    asked[4] = replace(asked[4], prompt=asked[4].prompt[:ending])
    alone = {each.id: generate(engine, each)[0][each.id] for each in asked}
    assert not of_type(events, Recompiled, Unwarmed)

    block_bytes = engine.info.kv_cache_bytes // engine._scheduler.kv_cache.pool.num_blocks
    for speculate, num_caches in ("ngram", 1), (str(folders["llava"]), 2):
        crowded, _ = warmed(
            cache_dir,
            source=str(folders["idefics3"]),
            backend="native",
            speculate=speculate,
            prefix_cache=False,
            max_step_tokens=7,
            max_context=288,
            kv_cache=19 * num_caches * block_bytes,
        )
        results, steps = generate(crowded, *asked[1:], asked[0])
        assert sum(step.preemptions for step in steps)
        for id, wanted in alone.items():
            assert (results[id].tokens, results[id].logprobs) == (wanted.tokens, wanted.logprobs)
        crowded.step()
        assert not crowded._executor.encoder._features

    resumed = replace(asked[0], generated=alone["0"].tokens[:5])
    assert generate(crowded, resumed)[0]["0"].tokens == alone["0"].tokens[5:]


@pytest.mark.parametrize(("max_step_time", "stages"), [(0.5, 1), (3.5, 3)])
def test_the_tower_keeps_to_a_streams_budget(
    folders, cache_dir, monkeypatch, max_step_time, stages
):
    """By its clock, each of the tower's eight stages takes a second."""
    engine = engine_for(folders["idefics3"], cache_dir, max_step_time=max_step_time)
    runner, clock = engine._executor.encoder.runner, SimpleNamespace(now=0)
    encode = runner.encode

    def slowly(tile):
        for stage in encode(tile):
            clock.now += 1
            yield stage

    monkeypatch.setattr(runner, "encode", slowly)
    monkeypatch.setattr(encoder, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    steady = {"is_measured": True, "seconds": lambda work: 1e-3, "record": lambda *_: None}
    engine._scheduler.timer = SimpleNamespace(**steady)
    _, steps = generate(engine, asking(engine, "alone", [("user", [DOG])], max_tokens=1))
    assert [step.tile_seconds for step in steps] == [8] * 10 + [None]

    engine.add(request("stream", [1], max_tokens=500))
    engine.step()
    engine.add(asking(engine, "picture", [("user", [CAT])], max_tokens=1))
    spent, ids = [], []
    while "picture" not in ids:
        before = clock.now
        ids = [update.id for update in engine.step()[0]]
        spent.append(clock.now - before)
        assert "stream" in ids
    assert (max(spent), sum(spent)) == (stages, 80)


def test_a_short_prompt_passes_a_long_one_which_still_gets_tiles(engine, monkeypatch):
    owners, finish = [], engine._scheduler.tiles.finish
    long = asking(engine, "long", [("user", [CAT, DOG, picture(2)])], max_tokens=1)
    short = asking(engine, "short", [("user", [picture(3, 90, 50)])], max_tokens=1)

    def note(tile):
        owners.append("s" if tile in short.tiles else "L")
        finish(tile)

    monkeypatch.setattr(engine._scheduler.tiles, "finish", note)
    generate(engine, long, short)
    assert "".join(owners) == "sssLsssLs" + "L" * 28


def test_a_cancelled_or_failed_tile_disturbs_no_other(folders, cache_dir, engine):
    cat, dog = (asking(engine, id, [("user", [file])]) for id, file in [("cat", CAT), ("dog", DOG)])
    wanted = generate(engine, dog)[0]["dog"].tokens
    engine = engine_for(folders["idefics3"], cache_dir, backend="native", max_step_time=1e-9)
    engine.add(request("stream", [1], max_tokens=3))
    engine.step()
    engine.add(cat)
    assert engine.step()[1].tile_seconds is None
    engine.cancel("cat")
    broken = replace(cat.tiles[0], digest=b"broken", pixels=np.zeros((3, 3), np.uint8))
    results, _ = generate(engine, dog, replace(cat, id="broken", tiles=(broken,)))
    assert results["broken"].error and "cat" not in results
    assert results["dog"].tokens == wanted


def test_a_checkpoint_serves_pictures_and_is_evaluated(folders, tmp_path, cache_dir):
    def answer(folder, **settings):
        engine = engine_for(folder, cache_dir, **settings)
        return generate(engine, asking(engine, "a", TURNS, logprobs=0))[0]["a"].logprobs

    windows = [torch.arange(40, dtype=torch.int32)]
    write_checkpoint(Source.open(folders["llava"]), tmp_path / "plain", "w4a8")
    assert answer(tmp_path / "plain") == answer(folders["llava"], scheme="w4a8") != []
    write_checkpoint(
        Source.open(folders["idefics3"]), tmp_path / "out", "w4a8", calibration=windows
    )
    assert len(answer(tmp_path / "out")) == 8
    source = Source.open(tmp_path / "out")
    assert 0 < evaluate_text(source, Runtime(LoadOptions(), source=source), windows).kl < 0.4


@pytest.mark.real
@torch.inference_mode()
def test_smolvlm_describes_a_photo_as_transformers_does(cache_dir):
    folder = Source.open("HuggingFaceTB/SmolVLM-256M-Instruct").folder
    Image.fromarray(data.chelsea()).crop((0, 70, 451, 180)).save(file := io.BytesIO(), "PNG")
    messages = [("user", [file.getvalue(), "Describe this picture."])]
    inputs = their_inputs(processor_of(folder), messages)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    options = {"max_new_tokens": 32, "output_logits": True, "return_dict_in_generate": True}
    wanted = oracle.generate(**inputs, do_sample=False, **options)

    engine = engine_for(folder, cache_dir, kv_cache="64MiB")
    asked = asking(engine, "a", messages, max_tokens=32)
    assert asked.prompt == inputs["input_ids"][0].tolist()
    answer = generate(engine, asked)[0]["a"].tokens
    assert "cat" in processor_of(folder).decode(answer)
    whole = replace(asked, prompt=wanted.sequences[0].tolist())
    actual = our_logits(engine, whole, first=len(asked.prompt))
    assert kl_divergence(torch.cat(wanted.logits), actual).mean() < 0.03
