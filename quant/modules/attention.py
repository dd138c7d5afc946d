"""torch's attention and transformer modules, as one graph whose projections are plain layers.

The stock ones hand their weights to fused float kernels, and look at the values of masks.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quant.errors import InputError
from quant.modules.lazy import lazy_weight
from quant.modules.mixin import Mixin


class SplitAttention(Mixin):
    """`nn.MultiheadAttention`, with the layers q_proj, k_proj, v_proj and out_proj."""

    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear
    out_proj: nn.Linear
    bias_k: Tensor | None
    bias_v: Tensor | None
    embed_dim: int
    kdim: int
    vdim: int
    num_heads: int
    head_dim: int
    dropout: float
    batch_first: bool
    add_zero_attn: bool

    @classmethod
    def convert(cls, module: Any) -> None:
        merged, bias = module.in_proj_weight, module.in_proj_bias
        for index, name in enumerate(("q_proj", "k_proj", "v_proj")):
            weight = getattr(module, f"{name}_weight") if merged is None else merged.chunk(3)[index]
            linear = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
            linear.weight = nn.Parameter(weight)
            if bias is not None:
                linear.bias = nn.Parameter(bias.chunk(3)[index].clone())
            module.add_module(name, linear)
            delattr(module, f"{name}_weight")
        del module.in_proj_weight
        cls.mix_into(module, nn.MultiheadAttention)

    @property
    def in_proj_weight(self) -> Tensor | None:
        if not self.embed_dim == self.kdim == self.vdim:
            return None
        return lazy_weight(
            next(self.q_proj.parameters()),
            (3 * self.embed_dim, self.embed_dim),
            lambda: torch.cat([self.q_proj.weight, self.k_proj.weight, self.v_proj.weight]),
        )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.dim() not in (2, 3) or not query.dim() == key.dim() == value.dim():
            raise InputError("The query, key and value must all have 3 dimensions, or all 2.")
        if is_causal and attn_mask is None:
            raise InputError("is_causal is only a hint about attn_mask. Give that mask too.")
        q = self._heads(self.q_proj(query))  # [batch, heads, tokens, head_dim]
        k, v = self._heads(self.k_proj(key)), self._heads(self.v_proj(value))
        causal = is_causal and key_padding_mask is None and not need_weights
        mask = None if causal else _merge_masks(attn_mask, key_padding_mask, q, k)

        if self.bias_k is not None and self.bias_v is not None:
            k, v = _append(k, self.bias_k), _append(v, self.bias_v)
        if self.add_zero_attn:
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        if mask is not None and mask.shape[-1] < k.shape[2]:
            mask = F.pad(mask, (0, k.shape[2] - mask.shape[-1]))

        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = q * self.head_dim**-0.5 @ k.mT
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            attended = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            attended = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal)

        tokens = attended.transpose(1, 2) if self.batch_first else attended.permute(2, 0, 1, 3)
        output = self.out_proj(tokens.flatten(2))
        if query.dim() == 3:
            return output, weights
        return output.flatten(0, 1), None if weights is None else weights[0]

    def _heads(self, x: Tensor) -> Tensor:
        x = x[None] if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)


def _append(x: Tensor, token: Tensor) -> Tensor:
    token = token.to(x.dtype).view(x.shape[1], 1, x.shape[3])
    return torch.cat([x, token.expand(len(x), -1, -1, -1)], 2)


def _merge_masks(
    mask: Tensor | None, padding: Tensor | None, q: Tensor, k: Tensor
) -> Tensor | None:
    """What to add to the scores [batch, heads, queries, keys]."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if mask is not None:
        mask = _additive("attn_mask", mask, q, (queries, keys), (batch * heads, queries, keys))
        mask = mask.unflatten(0, (batch, heads)) if mask.dim() == 3 else mask
    if padding is None:
        return mask
    padding = padding[None] if padding.dim() == 1 else padding
    padding = _additive("key_padding_mask", padding, q, (batch, keys))[:, None, None]
    return padding if mask is None else mask + padding


def _additive(name: str, mask: Tensor, like: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    if not any(mask.shape == shape for shape in shapes):
        raise InputError(f"{name} has the shape {list(mask.shape)}, not one of {shapes}.")
    if mask.dtype == torch.bool:
        return like.new_zeros(mask.shape).masked_fill(mask, -torch.inf)
    if not mask.is_floating_point():
        raise InputError(f"{name} is {mask.dtype}. Make it bool or float.")
    return mask.to(like.dtype)


class WholeEncoder(Mixin):
    """`nn.TransformerEncoder`, which applies its mask without testing whether it is causal."""

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        return super().forward(src, mask, src_key_padding_mask, bool(is_causal))


class WholeDecoder(Mixin):
    """The same for `nn.TransformerDecoder`."""

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
        return super().forward(tgt, memory, *masks, bool(tgt_is_causal), memory_is_causal)


def leave_fast_paths(module: nn.Module) -> None:
    """Keeps one transformer module off the fused kernels, whatever torch's global switch says."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0  # Only the fused kernel reads it.
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False
        WholeEncoder.mix_into(module, nn.TransformerEncoder)
    elif isinstance(module, nn.TransformerDecoder):
        WholeDecoder.mix_into(module, nn.TransformerDecoder)
