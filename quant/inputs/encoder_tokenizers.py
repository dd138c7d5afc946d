"""The encoders' values of `tokenizer_class`. As in transformers, each keeps the vocabulary of the
files, and sets the steps around it by tokenizer_config.json."""

import re
import string
from collections.abc import Callable
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE, Model, Unigram, WordPiece

Settings = dict[str, Any]

_CLIP_WORDS = (
    r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
)


class EncoderClass(NamedTuple):
    vocabulary: type[Model]
    prepare: Callable[[Tokenizer, Tokenizer, Settings], None]  # The new one, and the stored one.
    defaults: Settings
    # Templates of a text and of a pair, with the special tokens by their roles.
    single: str
    pair: str


def _bert(backend: Tokenizer, stored: Tokenizer, settings: Settings) -> None:
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()


def _roberta(backend: Tokenizer, stored: Tokenizer, settings: Settings) -> None:
    backend.model.dropout = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()


def _xlm_roberta(backend: Tokenizer, stored: Tokenizer, settings: Settings) -> None:
    prepend = "always" if settings.get("add_prefix_space", True) else "never"
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=prepend)]
    backend.normalizer = normalizers.Sequence(_character_maps(stored))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.Metaspace(prepend_scheme=prepend)


def _clip(backend: Tokenizer, stored: Tokenizer, settings: Settings) -> None:
    spaces = normalizers.Replace(Regex(r"\s+"), " ")
    words = pre_tokenizers.Split(Regex(_CLIP_WORDS), "removed", invert=True)
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), spaces, normalizers.Lowercase()])
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False)])
    backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Replace("</w>", " ")])


def _siglip(backend: Tokenizer, stored: Tokenizer, settings: Settings) -> None:
    """It drops all ASCII punctuation. The published tokenizer.json keeps some."""
    final_sigma = normalizers.Replace(Regex(r"(?<=\p{Cased})Σ(?!\p{Cased})"), "ς")  # As Python's.
    lower = [final_sigma, normalizers.Lowercase()] if settings.get("do_lower_case", True) else []
    punctuation = normalizers.Replace(Regex(f"[{re.escape(string.punctuation)}]"), "")
    spaces = normalizers.Replace(Regex(r"\s+"), " ")
    steps = [*lower, punctuation, spaces, *_character_maps(stored), spaces, normalizers.Strip()]
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()


def _character_maps(stored: Tokenizer) -> list[normalizers.Normalizer]:
    """SentencePiece's own normalization."""
    steps: Any = stored.normalizer
    steps = steps if isinstance(steps, normalizers.Sequence) else [steps]
    return [step for step in steps if isinstance(step, normalizers.Precompiled)]


def _tokens(**by_role: str) -> Settings:
    return {f"{role}_token": token for role, token in by_role.items()}


_BERT_TOKENS = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_ROBERTA_TOKENS = _tokens(bos="<s>", eos="</s>", sep="</s>", cls="<s>")
_ROBERTA_TOKENS |= _tokens(unk="<unk>", pad="<pad>", mask="<mask>")
_END = "<|endoftext|>"
_CLIP_TOKENS = _tokens(bos="<|startoftext|>", eos=_END, unk=_END, pad=_END)
_BERT = EncoderClass(WordPiece, _bert, _BERT_TOKENS, "cls $A sep", "cls $A sep $B:1 sep:1")
_ROBERTA = EncoderClass(BPE, _roberta, _ROBERTA_TOKENS, "cls $A sep", "cls $A sep sep $B sep")
_BETWEEN_ENDS = "bos $A eos", "bos $A eos eos $B eos"

ENCODER_CLASSES = {
    "BertTokenizer": _BERT._replace(
        defaults=_BERT_TOKENS | {"model_input_names": ["token_type_ids"]}
    ),
    "DistilBertTokenizer": _BERT,
    "RobertaTokenizer": _ROBERTA,
    "MPNetTokenizer": _ROBERTA._replace(
        vocabulary=WordPiece, prepare=_bert, defaults=_ROBERTA_TOKENS | _tokens(unk="[UNK]")
    ),
    "XLMRobertaTokenizer": EncoderClass(Unigram, _xlm_roberta, _ROBERTA_TOKENS, *_BETWEEN_ENDS),
    "CLIPTokenizer": EncoderClass(BPE, _clip, _CLIP_TOKENS, *_BETWEEN_ENDS),
    "SiglipTokenizer": EncoderClass(
        Unigram, _siglip, _tokens(eos="</s>", unk="<unk>", pad="</s>"), "$A eos", "$A eos $B eos"
    ),
}
# By model_type, the class if the files name none.
USUAL_ENCODER_CLASS = {
    "bert": "BertTokenizer",
    "distilbert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "mpnet": "MPNetTokenizer",
    "clip": "CLIPTokenizer",
    "siglip": "SiglipTokenizer",
}
