"""A vision tower that is to be loaded beside its language model: its size, and its checks."""

from dataclasses import dataclass

import torch

from quant.errors import ModelError
from quant.formats.schemes import SCHEMES, outside_blocks
from quant.inputs.tokenizer import Tokenizer, TokenizerFiles
from quant.models.tower import TowerConfig
from quant.runners.tower import TowerRunner
from serve.engines.cards import ChatImageInput
from serve.engines.generate.decoder import Decoder
from serve.engines.generate.encoder import TileEncoder

# For features that no running request needs.
KEPT_FEATURE_BYTES = 64 << 20


@dataclass(frozen=True)
class Tower:
    model: Decoder
    config: TowerConfig

    @property
    def chat_template(self) -> str | None:
        """The processor's, which shows pictures where the tokenizer's may not."""
        source = self.model.source
        if (source.folder / "chat_template.jinja").is_file():
            return None
        files = (source.json(name) for name in ("chat_template.json", "processor_config.json"))
        templates = (file.get("chat_template") for file in files if file)
        return next((each for each in templates if isinstance(each, str)), None)

    @property
    def num_kept_tiles(self) -> int:
        values = self.config.format.tokens_per_tile * self.config.out_width
        fit = KEPT_FEATURE_BYTES // (values * self.model.runtime.backend.dtype.itemsize)
        return max(fit, 1) if self.model.settings.prefix_cache else 0

    @property
    def memory_bytes(self) -> int:
        """An estimate."""
        runtime = self.model.runtime
        bits = SCHEMES[outside_blocks(runtime.scheme)].weight.bits
        bits = min(bits, torch.finfo(runtime.backend.dtype).bits)
        return int(self.config.num_weights * bits) // 8 + KEPT_FEATURE_BYTES * bool(
            self.num_kept_tiles
        )

    def input(self, files: TokenizerFiles) -> ChatImageInput:
        """Raises ModelError unless a prompt can hold its pictures."""
        name, text, token = self.model.source.name, self.model.config, self.config.format.token
        scales = text.embedding_scale, text.logit_scale
        if text.learned_positions or scales != (1, 1):
            raise ModelError(
                f"{name} has a {self.model.source.config['model_type']} language model, which is "
                "not supported with pictures. Use a model with one like Llama, Mistral or Qwen."
            )
        tokenizer = Tokenizer(files)
        twice = tokenizer.encode(2 * tokenizer.token_name(token), add_special_tokens=False)
        if (
            twice != [token, token]
            or token not in tokenizer.special_ids
            or token >= text.vocab_size
        ):
            raise ModelError(
                f"{name} has the image token {token} in its config.json, which its tokenizer or "
                "its vocabulary lacks as a special token. Check that they belong together."
            )
        return ChatImageInput(self.config.vision.preprocessing, self.config.format)

    def load(self) -> TileEncoder:
        return TileEncoder(TowerRunner(self.model.source, self.model.runtime, self.config))
