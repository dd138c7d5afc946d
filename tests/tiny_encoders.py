"""Tiny random text encoders, written by transformers, with sentence-transformers' files."""

import json
import string
from pathlib import Path

from tests.tiny import _save, edit

WORDS = ("the", "cat", "dog", "sat", "on", "a", "mat", "query", "photo", "of", "this", "is")
MAX_TOKENS = 128

_SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}
_SIZES |= {"intermediate_size": 100}
_DISTIL_SIZES = {"dim": 48, "n_layers": 2, "n_heads": 3, "hidden_dim": 100}
_CHARACTERS = string.ascii_lowercase + string.digits + ".,:?!'"


def encoder(folder, family="bert", *, labels=0, pooling="mean", normalize=True, **config):
    """It reads 128 tokens, and embeds in 48 dimensions. With one label it reranks instead, and
    with more it classifies. Returns the folder."""
    import transformers

    tokenizer = _tokenizer(family)
    settings = (_DISTIL_SIZES if family == "distilbert" else _SIZES) | {
        "vocab_size": len(tokenizer),
        "pad_token_id": tokenizer.pad_token_id,
        "max_position_embeddings": MAX_TOKENS + 2 * ("bert" not in family or "ro" in family),
    }
    if labels:
        settings["id2label"] = {i: f"class {i}" for i in range(labels)}
    made = transformers.AutoConfig.for_model(family, **settings | config)
    auto = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    _save(auto.from_config, made, folder, 0)
    tokenizer.model_max_length = MAX_TOKENS
    tokenizer.save_pretrained(folder)
    return Path(folder) if labels or not pooling else add_modules(folder, pooling, normalize)


def add_modules(folder, pooling="mean", normalize=True, **settings):
    """Makes a model one of sentence-transformers, with the prompt `query`."""
    folder = Path(folder)
    kinds = ["Transformer", "Pooling", *["Normalize"] * normalize]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else ""}
        | {"type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    edit(folder, "1_Pooling/config.json", embedding_dimension=48, pooling_mode=pooling, **settings)
    return edit(folder, "config_sentence_transformers.json", prompts={"query": "query: "})


def dual(folder, family="clip", **text):
    """CLIP or SigLIP, for pictures of 32x32 and texts of 32 tokens, in 48 dimensions."""
    import transformers

    tokenizer = _tokenizer(family)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    ids |= {"bos_token_id": tokenizer.bos_token_id, "pad_token_id": tokenizer.pad_token_id}
    made = transformers.AutoConfig.for_model(
        family,
        text_config=_SIZES | ids | {"max_position_embeddings": 32} | text,
        vision_config=_SIZES | {"image_size": 32, "patch_size": 8},
        **{"projection_dim": 48} if family == "clip" else {},
    )
    _save(transformers.AutoModel.from_config, made, folder, 0)
    tokenizer.model_max_length = 32
    tokenizer.save_pretrained(folder)
    edit(folder, "tokenizer_config.json", model_input_names=["input_ids"])
    square = {"height": 32, "width": 32}
    sizes = (
        {"size": {"shortest_edge": 32}, "crop_size": square}
        if family == "clip"
        else {"size": square}
    )
    processor = {"clip": "CLIPImageProcessor", "siglip": "SiglipImageProcessor"}[family]
    return edit(folder, "preprocessor_config.json", image_processor_type=processor, **sizes)


def _tokenizer(family):
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    def numbered(*pieces):
        return {piece: id for id, piece in enumerate(dict.fromkeys(pieces))}

    pieces = (*WORDS, *_CHARACTERS, *(f"##{letter}" for letter in _CHARACTERS))
    special, alphabet = ("<s>", "<pad>", "</s>", "<unk>", "<mask>"), sorted(ByteLevel.alphabet())
    if family in ("bert", "distilbert"):
        vocabulary = numbered("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces)
        name = "BertTokenizer" if family == "bert" else "DistilBertTokenizer"
        return getattr(transformers, name)(vocabulary)
    if family == "mpnet":
        return transformers.MPNetTokenizer(numbered(*special, "[UNK]", *pieces))
    if family == "roberta":
        return transformers.RobertaTokenizer(numbered(*special, *alphabet, "at"), [("a", "t")])
    if family == "clip":
        last = (f"{letter}</w>" for letter in alphabet)
        vocabulary = numbered(*alphabet, *last, "at</w>", "<|startoftext|>", "<|endoftext|>")
        return transformers.CLIPTokenizer(vocabulary, [("a", "t</w>")])
    # transformers' SigLIP tokenizer takes only a trained SentencePiece model, so this stands in.
    pieces = (*special, "▁", *(f"▁{word}" for word in WORDS), *_CHARACTERS)
    return transformers.XLMRobertaTokenizer([(piece, -1.0) for piece in pieces])
