"""Attention within each image or text, and the online softmax that paging shares."""

import math

import triton
import triton.language as tl
from torch import Tensor

from quant.backends.triton.launch import Launch, await_inputs, block_for
from quant.backends.triton.tuning import Tile, run_tuned

LOG2_E = math.log2(math.e)  # Scores are kept in base 2, whose power is one instruction.
# Lower than any score, yet finite: a query that has seen no key must not compute inf - inf.
_NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def start_softmax(QUERIES: tl.constexpr, DIM: tl.constexpr):
    """For each query: its highest score, and the sums of its weights and its weighted values."""
    peak = tl.full((QUERIES,), _NO_SCORE, tl.float32)
    return peak, tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, DIM), tl.float32)


@triton.jit
def add_keys(peak, total, mixed, q, k, v, visible, scale, CAP: tl.constexpr = 0.0, bias=None):
    """`CAP` is the soft cap of the scores, or 0. It and `bias` apply before their scale."""
    scores = tl.dot(q, k.T)
    if CAP != 0:
        scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # CAP * tanh(scores / CAP)
    if bias is not None:
        scores += bias
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None])
    return new_peak, total * decay + tl.sum(weights, 1), mixed


@triton.jit
def _attend_densely(
    qkv, out, scale,
    TOKENS: tl.constexpr, QUERIES: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, LAST_KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    TILES: tl.constexpr = (QUERIES + ROWS - 1) // ROWS
    WHOLE: tl.constexpr = TOKENS // KEYS * KEYS
    program = tl.program_id(0)
    image, head = (program // (TILES * HEADS)).to(tl.int64), program // TILES % HEADS
    query, dim = program % TILES * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, DIM)[None, :]
    qkv += image * (TOKENS * 3 * WIDTH) + head * HEAD_DIM
    asked = (query < QUERIES) & (dim < HEAD_DIM)
    await_inputs(OVERLAP)

    q = tl.load(qkv + query * (3 * WIDTH) + dim, asked, 0.0)
    peak, total, mixed = start_softmax(ROWS, DIM)
    for at in range(0, WHOLE, KEYS):
        places = qkv + (at + tl.arange(0, KEYS))[:, None] * (3 * WIDTH) + dim
        k = tl.load(places + WIDTH, dim < HEAD_DIM, 0.0)
        v = tl.load(places + 2 * WIDTH, dim < HEAD_DIM, 0.0)
        peak, total, mixed = add_keys(peak, total, mixed, q, k, v, None, scale)
    if WHOLE < TOKENS:  # Often a class token and little else, so it gets a narrow tile.
        key = WHOLE + tl.arange(0, LAST_KEYS)
        last = qkv + key[:, None] * (3 * WIDTH) + dim
        inside = (key[:, None] < TOKENS) & (dim < HEAD_DIM)
        last_k, last_v = tl.load(last + WIDTH, inside, 0.0), tl.load(last + 2 * WIDTH, inside, 0.0)
        visible = key[None, :] < TOKENS
        peak, total, mixed = add_keys(peak, total, mixed, q, last_k, last_v, visible, scale)
    out += image * (QUERIES * WIDTH) + head * HEAD_DIM
    tl.store(out + query * WIDTH + dim, mixed * (1 / total)[:, None], asked)


def attend(qkv: Tensor, heads: int, queries: int) -> Tensor:
    images, tokens, width = len(qkv), qkv.shape[1], qkv.shape[2] // 3
    head_dim = width // heads
    out = qkv.new_empty(images, queries, width)

    def launch(tile: Tile) -> Launch:
        return Launch(
            _attend_densely, (images * heads * triton.cdiv(queries, tile.rows),),
            qkv, out, LOG2_E * head_dim**-0.5, tokens, queries, heads, head_dim,
            block_for(head_dim), tile.rows, tile.columns, block_for(tokens % tile.columns),
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    run_tuned(("attention", qkv.shape, qkv.dtype, heads, queries), attention_tiles(queries), launch)
    return out


@triton.jit
def _attend_packed(
    qkv, spans, bias, out, scale,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, DIM: tl.constexpr,
    CAUSAL: tl.constexpr, REACH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A tile of queries may hold several texts, so the grid does not depend on their lengths."""
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    head, dim = tl.program_id(1), tl.arange(0, DIM)[None, :]
    query = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    qkv += head * HEAD_DIM
    asked = (query[:, None] < TOKENS) & (dim < HEAD_DIM)
    await_inputs(OVERLAP)

    begin = tl.load(spans + 2 * query, query < TOKENS, 0)
    end = tl.load(spans + 2 * query + 1, query < TOKENS, 0)
    if CAUSAL:
        end = tl.minimum(end, query + 1)
    first, last = tl.min(tl.where(begin < end, begin, TOKENS)), tl.max(end)
    q = tl.load(qkv + query[:, None].to(tl.int64) * (3 * WIDTH) + dim, asked, 0.0)
    peak, total, mixed = start_softmax(ROWS, DIM)
    for at in range(first, last, KEYS):
        key = at + tl.arange(0, KEYS)
        places = qkv + key[:, None].to(tl.int64) * (3 * WIDTH) + dim
        inside = (key[:, None] < last) & (dim < HEAD_DIM)
        k, v = tl.load(places + WIDTH, inside, 0.0), tl.load(places + 2 * WIDTH, inside, 0.0)
        visible = (key[None, :] >= begin[:, None]) & (key[None, :] < end[:, None])
        added = None
        if bias is not None:
            ahead = key[None, :] - query[:, None]
            added = tl.load(bias + head * (2 * REACH + 1) + REACH + ahead, visible, 0.0)
            added = added.to(tl.float32) * HEAD_DIM**0.5
        peak, total, mixed = add_keys(peak, total, mixed, q, k, v, visible, scale, 0.0, added)
    mixed *= (1 / tl.where(begin < end, total, 1.0))[:, None]
    tl.store(out + query[:, None].to(tl.int64) * WIDTH + head * HEAD_DIM + dim, mixed, asked)


def attend_packed(
    qkv: Tensor, spans: Tensor, bias: Tensor | None, heads: int, causal: bool
) -> Tensor:
    """Its tile is not tuned, since a warm-up does not know how long texts will be."""
    tokens, head_dim = len(qkv), qkv.shape[1] // (3 * heads)
    out, tile = qkv.new_empty(tokens, heads * head_dim), attention_tiles(tokens)[0]
    Launch(
        _attend_packed, (triton.cdiv(tokens, tile.rows), heads),
        qkv, spans, bias, out, LOG2_E * head_dim**-0.5, tokens, heads, head_dim,
        block_for(head_dim), causal, 0 if bias is None else bias.shape[1] // 2,
        tile.rows, tile.columns, num_warps=tile.warps, num_stages=tile.stages,
    )()  # fmt: skip
    return out


def attention_tiles(queries: int) -> list[Tile]:
    if queries <= 16:
        return [Tile(16, 64, stages=2)]
    shapes = [(64, 32, 4, 2), (64, 64, 4, 2), (64, 64, 4, 3), (128, 64, 4, 3), (128, 64, 8, 3)]
    return [Tile(rows, keys, warps=warps, stages=stages) for rows, keys, warps, stages in shapes]
