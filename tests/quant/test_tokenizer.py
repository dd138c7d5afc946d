import json
import pickle
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers, processors

from quant.errors import InputError, ModelError
from quant.inputs.tokenizer import Detokenizer, Tokenizer, TokenizerFiles

TEXTS = ["Hello, world!", "  two  spaces\n\tand 12345", "naïve 日本語 😀", "a<|im_end|>b</s>"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo <b>"}]
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}
    {% if loop.index == 5 %}{% break %}{% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ mood | default('calm') }}:{% endif %}"""


def sentencepiece(folder, decoder=None, **config):
    """As Llama 2's and Mistral's: ▁ for a space, bytes for the unknown, and BOS in front."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *"abcdehlo", "▁a", "▁h", "lo", "▁▁"]
    merges = [("▁", "a"), ("▁", "h"), ("l", "o"), ("▁", "▁")]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoder or decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.add_special_tokens(pieces[:3])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.enable_truncation(4)
    backend.save(str(folder / "tokenizer.json"))
    bos = {"__type": "AddedToken", "content": "<s>"}
    config = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": bos, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def load(folder, template=None):
    return Tokenizer(pickle.loads(pickle.dumps(TokenizerFiles.read(folder, template))))


def streamed(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer)
    return [*map(detokenizer.add, ids), detokenizer.finish()]


def assert_like_transformers(folder):
    from transformers import AutoTokenizer

    ours, theirs = load(folder), AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    if theirs.chat_template:
        for arguments in {}, {"mood": "glad"}, {"add_generation_prompt": False}:
            wanted = theirs.apply_chat_template(
                CHAT, return_dict=False, **{"add_generation_prompt": True, **arguments}
            )
            assert (
                ours.encode(ours.render_chat(CHAT, **arguments), add_special_tokens=False) == wanted
            )


@pytest.fixture(scope="module")
def llama2(tmp_path_factory):
    return load(sentencepiece(tmp_path_factory.mktemp("llama2"), chat_template=TEMPLATE))


@pytest.fixture(scope="module")
def byte_level(tiny_llama):
    return load(tiny_llama)


def test_sentencepiece_matches_transformers(tmp_path):
    assert_like_transformers(sentencepiece(tmp_path, chat_template=TEMPLATE))


@pytest.mark.real
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_tokenizers_match_transformers(model):
    from quant.sources.source import Source

    assert_like_transformers(Path(Source.open(model).folder))


def test_a_chat_has_one_bos(llama2):
    assert llama2.encode("hello").count(1) == 1
    assert llama2.encode(llama2.render_chat(CHAT), add_special_tokens=False).count(1) == 1


@settings(derandomize=True, deadline=None)
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁\ufffd")))
def test_a_stream_splits_no_character_and_drops_no_space(llama2, byte_level, text):
    for tokenizer in llama2, byte_level:
        prompt, whole = tokenizer.encode("a"), tokenizer.encode(f"a {text}")
        assert whole[: len(prompt)] == prompt
        assert "".join(streamed(tokenizer, whole[len(prompt) :])) == f" {text}"


@settings(derandomize=True, deadline=None)
@given(ids=st.lists(st.integers(0, 300)))
def test_any_bytes_stream_as_they_decode(byte_level, ids):
    assert "".join(streamed(byte_level, ids)) == byte_level.decode(ids)


def test_a_metaspace_decoder_keeps_spaces(tmp_path):
    tokenizer = load(sentencepiece(tmp_path, decoders.Metaspace()))
    assert "".join(streamed(tokenizer, tokenizer.encode("hello a  cab"))) == " hello a  cab"


def test_where_the_template_comes_from(tmp_path):
    named = [{"name": "tool_use", "template": "{{ 0 }}"}, {"name": "default", "template": "{{1}}"}]
    folder = sentencepiece(tmp_path, chat_template=named)
    assert load(folder).render_chat(CHAT) == "1"
    assert load(folder).render_chat(CHAT, tools=[{}]) == "0"
    assert load(folder, "{{ 3 }}").render_chat(CHAT, tools=[{}]) == "3"
    (folder / "chat_template.jinja").write_text("{{ 2 }}")
    assert load(folder).render_chat(CHAT, tools=[{}]) == "2"
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ 5 }}")
    assert load(folder).render_chat(CHAT, tools=[{}]) == "5"
    assert load(folder).render_chat(CHAT) == "2"
    assert load(folder, "{{ 3 }}").render_chat(CHAT) == "3"
    (folder / "mine.jinja").write_text("\ufeff{{ 4 }}")
    assert load(folder, str(folder / "mine.jinja")).render_chat(CHAT) == "4"


@pytest.mark.parametrize(
    ("template", "named"), [("missing.jinja", "readable file"), ("\n{% if %}", "line 2")]
)
def test_a_bad_template_is_refused_when_read(tmp_path, template, named):
    with pytest.raises(ModelError, match=named):
        load(sentencepiece(tmp_path), template)


@pytest.mark.parametrize(
    "template", ["{{ messages.__class__.__mro__ }}", "{{ messages.clear() }}", "{% include 'x' %}"]
)
def test_templates_are_sandboxed(tmp_path, template):
    with pytest.raises(InputError, match="chat template"):
        load(sentencepiece(tmp_path), template).render_chat(list(CHAT))


def test_bad_input_names_its_cause(tmp_path, llama2):
    with pytest.raises(InputError, match="no chat template"):
        load(sentencepiece(tmp_path)).render_chat(CHAT)
    with pytest.raises(InputError, match="no tools here"):
        llama2.render_chat([{"role": "tool", "content": ""}])
    with pytest.raises(InputError, match="character 1"):
        llama2.encode("a\ud800")


def test_missing_or_damaged_files_say_what_to_do(tmp_path):
    with pytest.raises(ModelError, match="save_pretrained"):
        TokenizerFiles.read(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ModelError, match="Download it again"):
        TokenizerFiles.read(tmp_path)
