"""Tiny random chat models that take pictures, and transformers' view of a chat with some."""

import io

import numpy as np
from PIL import Image

from tests import tiny

IMAGE_TOKEN = tiny.VOCAB_SIZE
_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
_TOWER = {"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 3}
_TOWER |= {"num_attention_heads": 3, "image_size": 32, "patch_size": 8}
_TEXT = tiny._LLAMA_SIZES | {"model_type": "llama", "vocab_size": IMAGE_TOKEN + len(_TOKENS)}
_TEXT |= {"bos_token_id": 256, "eos_token_id": tiny.END_TOKEN, "pad_token_id": None}
_TURNS = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' and m.role != 'system' else part.text }}"
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def smolvlm(folder, family="idefics3", *, processor=None, tower=None, **config):
    """Up to 3 by 3 tiles of 32x32 pixels and 4 tokens, and one of the whole. Returns the folder."""
    import transformers

    config = {"image_token_id": IMAGE_TOKEN, "vision_config": _TOWER | (tower or {})} | config
    made = _save(folder, family, config)
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    pictures = transformers.Idefics3ImageProcessorPil(**sizes | (processor or {}))
    side = pictures.max_image_size["longest_edge"] // made.vision_config.patch_size
    tokens = (side // made.scale_factor) ** 2
    template = "<|start|>" + _TURNS
    processor = transformers.Idefics3Processor(pictures, _tokenizer(folder), tokens, template)
    processor.save_pretrained(folder)
    return folder


def llava(folder, tower="clip", *, processor=None, text=None, save=None, **config):
    """Pictures of 32x32 pixels. As in LLaVA 1.5, the template leaves BOS to the tokenizer."""
    import transformers

    vision = _TOWER | {"model_type": f"{tower}_vision_model"}
    config = {"image_token_index": IMAGE_TOKEN, "vision_config": vision} | config
    made = _save(folder, "llava", config, text, save)
    sizes = {"size": {"shortest_edge": 32}, "crop_size": 32}
    pictures = (
        transformers.LlavaImageProcessorPil(**sizes | (processor or {}))
        if tower == "clip"
        else transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    )
    transformers.LlavaProcessor(
        pictures,
        _tokenizer(folder),
        patch_size=8,
        vision_feature_select_strategy=made.vision_feature_select_strategy,
        chat_template=_TURNS,
        num_additional_image_tokens=int(tower == "clip"),
    ).save_pretrained(folder)
    return folder


def _save(folder, family, config, text=None, save=None):
    import transformers

    made = transformers.AutoConfig.for_model(family, text_config=_TEXT | (text or {}), **config)
    tiny._save(transformers.AutoModelForImageTextToText.from_config, made, folder, 0, **save or {})
    return made


def _tokenizer(folder):
    import transformers
    from tokenizers import Tokenizer, processors

    tiny._write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(_TOKENS)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|start|> $A", special_tokens=[("<|start|>", 256)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|start|>", eos_token="<|end|>"
    )


def picture(seed=0, width=70, height=50):
    """A PNG file of noise."""
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype="u1")
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def their_inputs(processor, messages):
    """`messages` are (role, parts), where a part is a text or a picture's file."""

    def typed(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image", "image": Image.open(io.BytesIO(part))}

    chat = [{"role": role, "content": list(map(typed, parts))} for role, parts in messages]
    return processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
