"""Causal attention over the paged cache, for any mix of prefill and decoding.

The grids depend on the bucket alone, and programs find their own work in `starts`. So a step can
be replayed as a CUDA graph. The cache is float16 [blocks, kv_heads, 2, BLOCK_SIZE, head_dim].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quant.backends.triton.attention import LOG2_E, add_keys, start_softmax
from quant.backends.triton.launch import Launch, await_inputs, block_for, gpu
from quant.ops import BLOCK_SIZE, AttentionMetadata, AttentionShape

MOST_HEAD_DIM = 256  # Tiles of keys and values must fit in shared memory.

_BLOCK = tl.constexpr(BLOCK_SIZE)
_LARGEST = tl.constexpr(torch.finfo(torch.float16).max)
_MOST_SPLITS = 16


@triton.jit
def _slots(table, position, mask, kv_head, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr):
    """Where the keys of these positions begin. Their values are one block of keys further on."""
    block = tl.load(table + position // _BLOCK, mask, 0).to(tl.int64)
    return ((block * KV_HEADS + kv_head) * (2 * _BLOCK) + position % _BLOCK) * HEAD_DIM


@triton.jit
def _narrow(x):
    return tl.clamp(x, -_LARGEST, _LARGEST, tl.PropagateNan.ALL).to(tl.float16)


@triton.jit
def _store_step(
    qkv, cache, positions, starts, tables, rope, qk_norm, queries, out, sequences, table_width, eps,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    SEQUENCES: tl.constexpr, MEMBERS: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Stores one token's key and the GROUP queries that share it, with their norm and RoPE."""
    HEADS: tl.constexpr = GROUP * KV_HEADS
    HALF: tl.constexpr = ROTARY // 2
    token, kv_head = tl.program_id(0), tl.program_id(1)
    member, dim = tl.arange(0, MEMBERS)[:, None], tl.arange(0, DIM)[None, :]
    is_query, is_key = (member < GROUP) & (dim < HEAD_DIM), (member == GROUP) & (dim < HEAD_DIM)
    head = tl.where(member < GROUP, kv_head * GROUP + member, HEADS + kv_head)
    own = (token.to(tl.int64) * HEADS + head) * HEAD_DIM + dim
    source = qkv + (token.to(tl.int64) * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    partner = tl.where(dim < HALF, dim + HALF, dim - HALF)  # The other channel of RoPE's pair.
    await_inputs(OVERLAP)

    each = tl.arange(0, SEQUENCES)
    ends = tl.load(starts + 1 + each, each < sequences, token + 1)
    position = tl.load(positions + token)
    x = tl.load(source + dim, is_query | is_key, 0.0).to(tl.float32)
    other = tl.load(source + partner, is_query | is_key, 0.0).to(tl.float32)
    value = tl.load(source + KV_HEADS * HEAD_DIM + dim, is_key, 0.0).to(tl.float32)
    sequence = tl.sum((ends <= token).to(tl.int32))
    real = sequence < sequences
    slot = _slots(tables + sequence * table_width, position, real, kv_head, KV_HEADS, HEAD_DIM)
    if qk_norm is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + eps)[:, None]
        weights = qk_norm + tl.where(member < GROUP, 0, HEAD_DIM)
        x *= factor * tl.load(weights + dim, dim < HEAD_DIM, 0.0)
        other *= factor * tl.load(weights + partner, dim < HEAD_DIM, 0.0)
    if rope is not None:
        angles = rope + position * ROTARY + dim % HALF
        cos, sin = tl.load(angles, real, 0.0), tl.load(angles + HALF, real, 0.0)
        x = tl.where(dim < ROTARY, x * cos + tl.where(dim < HALF, -other, other) * sin, x)
    tl.store(queries + own, _narrow(x), is_query)
    target = (cache + slot + dim).broadcast_to(MEMBERS, DIM)
    tl.store(target, _narrow(x), is_key & real)
    tl.store(target + _BLOCK * HEAD_DIM, _narrow(value), is_key & real)
    tl.store(out + own, 0.0, is_query & (sequence >= sequences))


@triton.jit(do_not_specialize=["splits"])
def _attend_to_pages(
    queries, cache, positions, starts, tables, out, shares, sequences, table_width, splits, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WINDOW: tl.constexpr,
    SEQUENCES: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr,
    CAP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One tile of a sequence's queries, all of one key head, over one split of their context."""
    TOKENS: tl.constexpr = ROWS // GROUP
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    await_inputs(OVERLAP)

    each = tl.arange(0, SEQUENCES)
    begins = tl.load(starts + each, each < sequences, 0)
    ends = tl.load(starts + 1 + each, each < sequences, 0)
    tiles = tl.cdiv(ends - begins, TOKENS)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    mine = (within >= 0) & (within < tiles)
    first = tl.sum(tl.where(mine, begins + within * TOKENS, 0))
    end = tl.minimum(tl.sum(tl.where(mine, ends, 0)), first + TOKENS)
    if first == end:
        return
    table = tables + tl.sum(tl.where(mine, each, 0)) * table_width

    row, dim = tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    token = first + row // GROUP
    own = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    asked = (token[:, None] < end) & (dim < HEAD_DIM)
    q = tl.load(queries + own[:, None] * HEAD_DIM + dim, asked, 0.0)
    position = tl.load(positions + token, token < end, 0)
    newest = tl.load(positions + end - 1)
    oldest = tl.maximum(tl.load(positions + first) - WINDOW + 1, 0) if WINDOW else 0
    span = tl.cdiv(tl.cdiv(newest + 1 - oldest, splits), KEYS) * KEYS
    begin = oldest + split * span

    peak, total, mixed = start_softmax(ROWS, DIM)
    for at in range(begin, tl.minimum(begin + span, newest + 1), KEYS):
        key = at + tl.arange(0, KEYS)
        slots = _slots(table, key, key <= newest, kv_head, KV_HEADS, HEAD_DIM)[:, None] + dim
        written = (key[:, None] <= newest) & (dim < HEAD_DIM)
        k = tl.load(cache + slots, written, 0.0)
        v = tl.load(cache + slots + _BLOCK * HEAD_DIM, written, 0.0)
        age = position[:, None] - key[None, :]
        visible = (age >= 0) & (age < WINDOW) if WINDOW else age >= 0
        peak, total, mixed = add_keys(peak, total, mixed, q, k, v, visible, scale, CAP)

    total = tl.where(total == 0, 1.0, total)  # The split held no key that this query sees.
    if shares is not None:
        own = own * splits + split
        tl.store(shares + own, peak + tl.log2(total), token < end)
    tl.store(out + own[:, None] * HEAD_DIM + dim, mixed * (1 / total)[:, None], asked)


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    parts, shares, starts, out, sequences, splits,
    HEAD_DIM: tl.constexpr, SPLITS: tl.constexpr, DIM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Weighs the splits' answers by their shares of the softmax, which are logarithms."""
    token, split, dim = tl.program_id(0), tl.arange(0, SPLITS)[:, None], tl.arange(0, DIM)[None, :]
    own = token * tl.num_programs(1) + tl.program_id(1)
    await_inputs(OVERLAP)
    real = token < tl.load(starts + sequences)
    share = tl.load(shares + own * splits + split, split < splits, -float("inf"))
    inside = (split < splits) & (dim < HEAD_DIM)
    part = tl.load(parts + (own * splits + split) * HEAD_DIM + dim, inside, 0.0)
    weight = tl.exp2(share - tl.max(share))
    joined = tl.sum(part * weight, 0)[None, :] / tl.sum(weight)
    tl.store(out + own * HEAD_DIM + dim, joined, real & (dim < HEAD_DIM))


def attend(
    qkv: Tensor, cache: Tensor, metadata: AttentionMetadata, rope: Tensor | None,
    qk_norm: Tensor | None, shape: AttentionShape,
) -> Tensor:  # fmt: skip
    tokens, (sequences, table_width) = len(qkv), metadata.block_tables.shape
    heads, kv_heads, head_dim = shape.heads, shape.kv_heads, shape.head_dim
    group, dim = heads // kv_heads, block_for(head_dim)
    sizes = {"GROUP": group, "KV_HEADS": kv_heads, "HEAD_DIM": head_dim, "DIM": dim}
    sizes["SEQUENCES"] = block_for(sequences)
    out = qkv.new_empty(tokens, heads * head_dim)
    queries = torch.empty_like(out, dtype=torch.float16)
    Launch(
        _store_step, (tokens, kv_heads),
        qkv, cache, *metadata, rope, qk_norm, queries, out, sequences, table_width, shape.eps,
        ROTARY=head_dim if rope is None else 2 * rope.shape[-1],
        MEMBERS=triton.next_power_of_2(group + 1), num_warps=1 if group < 4 else 4, **sizes,
    )()  # fmt: skip

    # A step that could be all decoding gets small tiles, and splits its contexts to fill the GPU.
    rows = max(block_for(group), 16 if tokens <= sequences else 64)
    tiles = min(tokens, tokens // (rows // group) + sequences)
    keys, stages = (64, 3) if dim <= 128 else (32, 2)
    splits = min(
        _MOST_SPLITS,
        triton.cdiv(2 * gpu().multiprocessors, tiles * kv_heads),
        triton.cdiv(table_width * BLOCK_SIZE, keys),
    )
    parts, shares = out, None
    if splits > 1:
        parts = qkv.new_empty(tokens, heads, splits, head_dim, dtype=torch.float32)
        shares = parts.new_empty(tokens, heads, splits)
    Launch(
        _attend_to_pages, (tiles, kv_heads, splits),
        queries, cache, *metadata, parts, shares, sequences, table_width, splits,
        LOG2_E * shape.scale, WINDOW=shape.window, CAP=shape.soft_cap / shape.scale,
        ROWS=rows, KEYS=keys, num_stages=stages, **sizes,
    )()  # fmt: skip
    if splits > 1:
        Launch(
            _join_splits, (tokens, heads),
            parts, shares, metadata.starts, out, sequences, splits, head_dim, _MOST_SPLITS, dim,
        )()  # fmt: skip
    return out
