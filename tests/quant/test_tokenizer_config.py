"""Token ids and texts are AutoTokenizer's, whatever the files beside tokenizer.json say."""

import json
import shutil

import pytest
import tokenizers
import transformers
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from quant.errors import ModelError
from quant.inputs.tokenizer import Tokenizer, TokenizerFiles
from quant.inputs.tokenizer_classes import IN_TRANSFORMERS
from quant.sources.source import Source
from quant.tools.quantize import write_checkpoint
from tests import tiny

TEXTS = [
    "a lo",
    " a  12 lo's aB\n\n",
    "<s>a</s>a </s> a<unk>",
    "a <new> lo<tool>a <image>a<pad><plain> a<|endoftext|>",
    "a <PRE> a <EOT>a▁<MID>",
    "cafe\u0301 日本 ./\n",
]
TEMPLATE = (
    "{{ bos_token }}{{ image_token }}{{ mask_token }}{{ messages[0].content }}{{ eos_token }}"
)
CHAT = [{"role": "user", "content": "a lo"}]


def bpe(pieces, merges, **options):
    pieces = [*pieces, *map("".join, merges)]
    return tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges, **options))


def sentencepiece():
    """As old converters wrote Llama 2's: a normalizer puts ▁ before each stretch of text."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁alo"]
    backend = bpe(pieces, [("▁", "a"), ("l", "o")], byte_fallback=True, unk_token="<unk>")
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.add_special_tokens(pieces[:3])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend


def byte_level(padding=0):
    """As SmolLM2's, with digits apart. Its merges show where a text was cut into words."""
    merges = [("Ġ", "a"), ("l", "o"), ("1", "2"), ("Ġ", "Ġ"), ("a", "B"), ("Ċ", "Ċ"), ("'", "s")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"#{i}" for i in range(padding))]
    backend = bpe([*pieces, "Ġlo"], merges, ignore_merges=True)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens([AddedToken("<plain>", special=False)])
    return backend


def token(content, **options):
    return {"content": content, "normalized": False, "special": True, **options}


def save(folder, backend, family="llama", *, older=None, added=None, **config):
    backend.save(str(folder / "tokenizer.json"))
    tiny.edit(folder, model_type=family)
    tiny.edit(folder, "tokenizer_config.json", chat_template=TEMPLATE, **config)
    if older:
        tiny.edit(folder, "special_tokens_map.json", **older)
    if added:
        tiny.edit(folder, "added_tokens.json", **added)
    return folder


def assert_like_transformers(folder, decoded=True):
    files, theirs = TokenizerFiles.read(folder), AutoTokenizer.from_pretrained(folder)
    tokenizer = Tokenizer(files)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert tokenizer.encode(text) == ids, text
        if decoded:
            assert tokenizer.decode(ids) == theirs.decode(ids, skip_special_tokens=True), text
    chat = theirs.apply_chat_template(CHAT, return_dict=False)
    assert tokenizer.encode(tokenizer.render_chat(CHAT), add_special_tokens=False) == chat
    assert files.end_token == theirs.eos_token_id


LLAMA = {"tokenizer_class": "LlamaTokenizer"}
GPT2 = {"tokenizer_class": "GPT2Tokenizer"}
LISTED = {
    "added_tokens_decoder": {
        "901": token("<tool>", special=False),
        "900": token("<new>", lstrip=True, rstrip=True),
        "2": token("</s>", rstrip=True),
    }
}
CASES = {
    "legacy off": (sentencepiece, LLAMA | {"legacy": False}),
    "legacy on": (sentencepiece, LLAMA | {"legacy": True}),
    "no prefix space": (sentencepiece, LLAMA | {"add_prefix_space": False}),
    "mistral keeps its file": (sentencepiece, LLAMA | {"family": "mistral", "legacy": False}),
    "tokenizer.json decides on BOS": (sentencepiece, LLAMA | {"add_bos_token": False}),
    "code llama's class": (
        sentencepiece,
        {"tokenizer_class": "CodeLlamaTokenizer", "legacy": True},
    ),
    "neox's class": (byte_level, {"tokenizer_class": "GPTNeoXTokenizer"}),
    "bytes that are called Llama's": (byte_level, LLAMA),
    "gpt2's class": (byte_level, {"tokenizer_class": "GPT2TokenizerFast"}),
    "gpt2 with a prefix space": (byte_level, {"family": "gpt2", "add_prefix_space": True}),
    "qwen2 overrules its class": (byte_level, LLAMA | {"family": "qwen2"}),
    "qwen3": (byte_level, {"family": "qwen3", "eos_token": "</s>", "unk_token": None, **LISTED}),
    "qwen3_moe": (byte_level, {"family": "qwen3_moe"}),
    "gemma 2": (sentencepiece, {"family": "gemma2", "tokenizer_class": "GemmaTokenizerFast"}),
    "gemma 3": (sentencepiece, {"family": "gemma3", "eos_token": "</s>", **LISTED}),
    "gemma 3's text model": (sentencepiece, {"family": "gemma3_text"}),
    **{
        f"{family} keeps its file": (sentencepiece, LLAMA | {"family": family, "legacy": False})
        for family in ("mixtral", "mistral3", "phi3")
    },
    **{
        f"{family} keeps its bytes": (byte_level, GPT2 | {"family": family})
        for family in ("granite", "olmo2", "phi3")
    },
    "phi3 with code of its own": (
        byte_level,
        GPT2 | {"family": "phi3", "auto_map": {"AutoTokenizer": ["theirs.Tokenizer", None]}},
    ),
    "smollm3": (byte_level, {"family": "smollm3", "clean_up_tokenization_spaces": True}),
    "added_tokens_decoder": (byte_level, LISTED),
    "added_tokens_decoder, in Llama's class": (sentencepiece, LLAMA | LISTED),
    "added_tokens.json": (byte_level, {"added": {"<tool>": 901, "<new>": 900}}),
    "extra tokens": (byte_level, {"extra_special_tokens": ["<tool>", "<new>"]}),
    "extra tokens by name": (byte_level, {"extra_special_tokens": {"image_token": "<image>"}}),
    "additional tokens": (byte_level, {"additional_special_tokens": ["<new>"]}),
    "new tokens with roles": (byte_level, {"pad_token": "<pad>", "mask_token": "<new>"}),
    "special_tokens_map.json": (
        byte_level,
        {
            "eos_token": "</s>",
            "older": {
                "eos_token": token("<new>", lstrip=True),
                "additional_special_tokens": ["<tool>"],
            },
        },
    ),
    "special_tokens_map.json, outdated": (byte_level, {"older": {"eos_token": "<pad>"}, **LISTED}),
    "special tokens as text": (byte_level, {"split_special_tokens": True, "eos_token": "</s>"}),
}


@pytest.mark.parametrize("case", CASES)
def test_ids_are_autotokenizers(case, tmp_path):
    backend, config = CASES[case]
    assert_like_transformers(save(tmp_path, backend(), **config))


words = st.sampled_from(["<s>", "</s>", "<new>", "<tool>", "<image>", "<pad>", "<plain>", "lo"])
flags = dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word"], st.booleans())
objects = st.fixed_dictionaries({"content": words}, optional=flags)
typed = objects.map(lambda each: each | {"__type": "AddedToken"})
lists = st.lists(words, max_size=2)
extras = lists | st.fixed_dictionaries({}, optional={"image_token": words})
roles = ["bos_token", "eos_token", "pad_token", "unk_token", "mask_token"]
CONFIGS = st.fixed_dictionaries(
    {
        "family": st.sampled_from(
            ["llama", "llama", "mistral", "qwen2", "qwen3", "gpt2", "gemma2", "phi3"]
        )
    },
    optional={
        "tokenizer_class": st.sampled_from(
            [f"{name}TokenizerFast" for name in ("Llama", "GPT2", "Qwen2", "Gemma", "PreTrained")]
        ),
        **dict.fromkeys(["legacy", "add_prefix_space", "add_bos_token"], st.booleans()),
        **dict.fromkeys(["add_eos_token", "split_special_tokens"], st.booleans()),
        **dict.fromkeys(roles, st.none() | words | typed),
        "image_token": words,
        "extra_special_tokens": extras,
        "additional_special_tokens": lists,
        "added_tokens_decoder": st.dictionaries(
            st.integers(900, 905).map(str),
            st.fixed_dictionaries({"content": words, "special": st.booleans(), **flags}),
            max_size=3,
        ),
        "added": st.dictionaries(words, st.integers(900, 905), max_size=2),
        "older": st.fixed_dictionaries(
            {},
            optional={
                **dict.fromkeys(roles, words | objects),
                "extra_special_tokens": extras,
                "additional_special_tokens": lists,
            },
        ),
    },
)


@settings(max_examples=60)
@given(backend=st.sampled_from([sentencepiece, byte_level]), config=CONFIGS)
def test_any_mix_of_settings_gives_autotokenizers_ids(tmp_path_factory, backend, config):
    # Gemma's class cannot encode with a vocabulary that has neither its bytes nor its <unk>.
    assume(backend is sentencepiece or "gemma" not in str(config).lower())
    folder = save(tmp_path_factory.mktemp("mix"), backend(), **config)
    # `tokenizers` fails to leave out a special token that its normalizer changes.
    assert_like_transformers(folder, decoded=False)


@pytest.mark.parametrize("family", ["mistral", "mistral3"])
def test_mistrals_regex_is_fixed_where_the_config_asks(tmp_path, family):
    assert_like_transformers(save(tmp_path, byte_level(100_000), family, fix_mistral_regex=True))


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_chat_template_is_found_and_kept_in_a_checkpoint(tiny_llama, tmp_path, file):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    tiny.edit(folder, file, chat_template=TEMPLATE)
    assert TokenizerFiles.read(folder).chat_template == tiny.CHAT_TEMPLATE
    tiny.edit(folder, "tokenizer_config.json", chat_template=...)
    write_checkpoint(Source.open(folder), tmp_path / "out")
    assert TokenizerFiles.read(tmp_path / "out").chat_template == TEMPLATE


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
        "{{ '' + m.content[0]['text'] }}",
        "{{ m.content[0].text if m.role == 'assistant' else '' + m.content }}",
        "{% generation %}{{ m.content if m.content is string else '?' }}{% endgeneration %}",
    ],
)
def test_a_template_gets_strings_or_typed_parts_as_it_expects(tiny_llama, content):
    template = "{{ strftime_now('%%') }}{% for m in messages %}" + content + ";{% endfor %}"
    tokenizer = Tokenizer(TokenizerFiles.read(tiny_llama, template))
    chat = [{"role": role, "content": role[:2]} for role in ("system", "user", "assistant", "user")]
    assert tokenizer.render_chat(chat) == "%sy;us;as;us;"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("tokenizer_class", "BertTokenizer"),
        ("sanitize_control_tokens", True),
        ("fast_tokenizer_files", ["tokenizer.4.0.0.json"]),
        ("clean_up_tokenization_spaces", True),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, key, value):
    words = tokenizers.Tokenizer(models.WordLevel({"a": 0}, "a"))
    with pytest.raises(ModelError, match=f"has {key}=.*tokenizer_config.json"):
        TokenizerFiles.read(save(tmp_path, words, **{key: value}))


def test_a_class_that_transformers_lacks_takes_tokenizer_json_as_it_is(tiny_llama, tmp_path):
    known = {name for name in dir(transformers) if name.endswith("Tokenizer")}
    assert known - IN_TRANSFORMERS == {"AutoTokenizer", "PreTrainedTokenizer"}
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    tiny.edit(folder, "tokenizer_config.json", tokenizer_class="YiTokenizer")
    expected = transformers.AutoTokenizer.from_pretrained(folder)("Hi <|end|>").input_ids
    assert Tokenizer(TokenizerFiles.read(folder)).encode("Hi <|end|>") == expected


def test_a_checkpoint_has_its_originals_tokens_and_is_never_refused(tiny_llama, tmp_path, caplog):
    folder, out = shutil.copytree(tiny_llama, tmp_path / "model"), tmp_path / "out"
    (folder / "added_tokens.json").write_text(json.dumps({"<new>": 258}))
    write_checkpoint(Source.open(folder), out)
    assert TokenizerFiles.read(out) == TokenizerFiles.read(folder)
    assert Tokenizer(TokenizerFiles.read(out)).encode("<new>") == [258]

    TokenizerFiles.read(tiny.edit(out, "tokenizer_config.json", tokenizer_class="BertTokenizer"))
    assert "tokenizer_class='BertTokenizer'" in caplog.text
