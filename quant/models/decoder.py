"""The decoder. It sees a flat run of tokens, whichever sequences they belong to."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from quant.backends.base import Step
from quant.models.decoder_config import DecoderConfig
from quant.models.parts import Parts

# Blocks in one graph, at most, where no one operator runs them all. Longer runs start more slowly,
# and shorter ones enter more graphs in each step.
RUN_BLOCKS = 10


class Block(nn.Module):
    def __init__(self, config: DecoderConfig, parts: Parts, index: int, num_blocks: int) -> None:
        super().__init__()
        at = f"blocks.{index}"
        qk_norm = parts.tensor(f"{at}.qk_norm") if f"{at}.qk_norm" in parts else None
        self.qkv, self.out, self.up, self.down = (
            parts.linear(f"{at}.{name}") for name in ("qkv", "out", "up", "down")
        )
        self.attend = parts.backend.paged_attention(config.attention[index], num_blocks, qk_norm)

    def forward(self, x: Tensor, step: Step, rope: Tensor | None) -> Tensor:
        x = self.out(self.attend(self.qkv(x), step, rope), x)
        return self.down(self.up(x), x)


class Run(nn.Module):
    """Consecutive blocks, compiled as one: [tokens, width] -> [tokens, width]"""

    rope: Tensor | None

    def __init__(self, blocks: Iterable[Block], rope: Tensor | None) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.register_buffer("rope", rope)

    def forward(self, x: Tensor, positions: Tensor, starts: Tensor, block_tables: Tensor) -> Tensor:
        step = Step(positions, starts, block_tables)
        for block in self.blocks:
            x = block(x, step, self.rope)
        return x


def in_runs(blocks: Sequence[Block], rope: Tensor | None) -> list[nn.Module]:
    """Runs of equal length share their graphs, so a divisor is best unless it is very short."""
    divisors = (n for n in range(RUN_BLOCKS, RUN_BLOCKS // 3, -1) if len(blocks) % n == 0)
    length = next(divisors, RUN_BLOCKS)
    return [Run(blocks[at : at + length], rope) for at in range(0, len(blocks), length)]


class Embedding(nn.Module):
    """int32 [tokens] -> [tokens, width]. It can be the first link of a chain of runs."""

    positions: Tensor | None

    def __init__(self, config: DecoderConfig, parts: Parts) -> None:
        super().__init__()
        self.table = parts.linear("head" if config.tied else "embedding")
        self.register_buffer("positions", None if config.rope else parts.tensor("positions"))

    def forward(self, tokens: Tensor, positions: Tensor | None = None, *rest: Tensor) -> Tensor:
        """Without `positions`, the tokens are one sequence from its start."""
        x = self.table.lookup(tokens)
        if self.positions is None:
            return x
        return x + (self.positions[: len(x)] if positions is None else self.positions[positions])


class Head(nn.Module):
    """[rows, width] -> logits, float32 [rows, vocab]"""

    def __init__(self, config: DecoderConfig, parts: Parts, embedding: Embedding) -> None:
        super().__init__()
        self.project = embedding.table if config.tied else parts.linear("head")

    def forward(self, hidden: Tensor) -> Tensor:
        return self.project(hidden).float()
