"""Matmuls of prepared rows and a weight. No sum reaches memory before its epilogue.

A weight is [columns, depth], where a gated layer's gates and values alternate. An int4 weight is
held as int32 words of eight nibbles, and a grid, step | low << 8, for each group of four words.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from quant.backends.triton.epilogue import column_terms, finish
from quant.backends.triton.launch import INTERPRETED, Launch, await_inputs, block_for, gpu
from quant.backends.triton.tuning import Tile, run_tuned

_BAND = tl.constexpr(8)  # Row tiles that run side by side, and so share weights in the L2 cache.


class Weight(NamedTuple):
    values: Tensor  # float, int8, or int32 words
    grids: Tensor | None  # int16 [columns, depth / 32]
    scale: Tensor | None  # float32 [columns]
    bias: Tensor | None  # float32 [columns]
    activation: str
    gated: bool

    @property
    def needs(self) -> dict[str, bool]:
        """What it asks of `prologue.prepare`."""
        return {"rotates": self.scale is not None, "planes": self.grids is not None}


@triton.jit
def _widen(words, grids):
    """Nibbles [columns, groups, 4] -> the int8 codes of the even channels and of the odd ones.

    The four bytes of a word are computed at once. Raised by 128, none carries into the next.
    """
    grids = grids.to(tl.int32)[:, :, None]
    step, low = grids & 0xFF, ((grids >> 8) + 128) * 0x01010101
    even = (words & 0x0F0F0F0F) * step + low
    odd = (words >> 4 & 0x0F0F0F0F) * step + low
    return even ^ -0x7F7F7F80, odd ^ -0x7F7F7F80  # 0x80808080


@triton.jit
def _bytes(words):
    """int32 [columns, groups, 4] -> int8 [columns, groups * 16]"""
    first = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    second = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.join(first, second).reshape(words.shape[0], words.shape[1] * 16)


@triton.jit
def _dot4(a, b, sums):
    """Adds the four products of two words' bytes."""
    if INTERPRETED:
        for byte in tl.static_range(4):
            sums += (a << 8 * byte >> 24) * (b << 8 * byte >> 24)
        return sums
    else:
        return tl.inline_asm_elementwise(
            "dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, sums], tl.int32, True, 1
        )


@triton.jit
def tile_sums(
    x, weight, grids, first_row, first_column,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    HEIGHT: tl.constexpr = x.block_shape[0]
    WIDTH: tl.constexpr = weight.block_shape[0]
    SUM: tl.constexpr = tl.int32 if x.dtype == tl.int8 else tl.float32
    if weight.dtype == x.dtype and HEIGHT >= 64:
        sums = tl.zeros((HEIGHT, WIDTH), SUM)
        for at in range(0, DEPTH, BLOCK_K):
            values = weight.load([first_column, at])
            sums = tl.dot(x.load([first_row, at]), values.T, sums, out_dtype=SUM)
    else:
        # Only a tensor core's left operand can come from registers, and only its right be narrow.
        transposed = tl.zeros((WIDTH, HEIGHT), SUM)
        for at in range(0, DEPTH, BLOCK_K):
            if grids is None:
                values = weight.load([first_column, at]).to(x.dtype)
                transposed = tl.dot(values, x.load([first_row, at]).T, transposed, out_dtype=SUM)
            else:
                column = first_column + tl.arange(0, WIDTH)[:, None]
                group = at // 32 + tl.arange(0, BLOCK_K // 32)[None, :]
                inside = (column < COLUMNS) & (group < DEPTH // 32)
                even, odd = _widen(
                    weight.load([first_column, at // 8]).reshape(WIDTH, BLOCK_K // 32, 4),
                    tl.load(grids + column * (DEPTH // 32) + group, inside, 0),
                )
                x_even, x_odd = x.load([first_row, at // 2]), x.load([first_row, (DEPTH + at) // 2])
                transposed = tl.dot(_bytes(even), x_even.T, transposed, out_dtype=SUM)
                transposed = tl.dot(_bytes(odd), x_odd.T, transposed, out_dtype=SUM)
        sums = transposed.T
    return sums


@triton.jit
def _one_tile(
    tile, x, weight, grids, x_scale, scale, bias, residual, out, rows,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_K: tl.constexpr,
):  # fmt: skip
    HEIGHT: tl.constexpr = x.block_shape[0]
    WIDTH: tl.constexpr = weight.block_shape[0]
    in_band = _BAND * ((COLUMNS + WIDTH - 1) // WIDTH)
    top = tile // in_band * _BAND
    height = tl.minimum(tl.cdiv(rows, HEIGHT) - top, _BAND)
    row, column = (top + tile % in_band % height) * HEIGHT, tile % in_band // height * WIDTH
    sums = tile_sums(x, weight, grids, row, column, COLUMNS, DEPTH, BLOCK_K)
    scales, biases = column_terms(scale, bias, column, WIDTH, COLUMNS)
    finish(
        sums, row, column, x_scale, scales, biases, residual, out, rows, COLUMNS, ACTIVATION, GATED
    )


@triton.jit(do_not_specialize=["rows"])
def _many_rows(
    x, weight, grids, x_scale, scale, bias, residual, out, rows,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_K: tl.constexpr, PERSISTENT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    if PERSISTENT:
        tiles = tl.cdiv(rows, x.block_shape[0]) * tl.cdiv(COLUMNS, weight.block_shape[0])
        # Flattened, the loop fetches the next tile's operands during this one's epilogue.
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _one_tile(
                tile, x, weight, grids, x_scale, scale, bias, residual, out, rows,
                COLUMNS, DEPTH, ACTIVATION, GATED, BLOCK_K,
            )  # fmt: skip
    else:
        _one_tile(
            tl.program_id(0), x, weight, grids, x_scale, scale, bias, residual, out, rows,
            COLUMNS, DEPTH, ACTIVATION, GATED, BLOCK_K,
        )  # fmt: skip


@triton.jit
def _vectors(lines, at, COUNT: tl.constexpr, END: tl.constexpr, POLICY: tl.constexpr):
    """[lines, COUNT, 4]: vectors of four words from `at` on, and zeros from END on."""
    word = at * 4 + tl.arange(0, COUNT * 4)[None, :]
    words = tl.load(lines + word, word < END * 4, 0, eviction_policy=POLICY)
    return words.reshape(words.shape[0], COUNT, 4)


@triton.jit(do_not_specialize=["rows"])
def _few_rows(
    x, weight, grids, x_scale, scale, bias, residual, out, rows,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One row and a few whole columns. Memory sets the pace, so it needs no tensor cores."""
    CHANNELS: tl.constexpr = 16 if grids is None else 32  # In a vector of 16 bytes.
    VECTORS: tl.constexpr = DEPTH // CHANNELS
    STRIDE: tl.constexpr = BLOCK_K // CHANNELS
    row, first_column = tl.program_id(0) % rows, tl.program_id(0) // rows * WIDTH
    column = tl.minimum(first_column + tl.arange(0, WIDTH), COLUMNS - 1).to(tl.int64)
    vector = tl.arange(0, STRIDE)
    x += row * (DEPTH // 4)
    weight += column[:, None] * (VECTORS * 4)
    next_words = _vectors(weight, 0, STRIDE, VECTORS, "evict_first")
    if grids is not None:
        grids += column[:, None] * VECTORS + vector[None, :]
        next_grids = tl.load(grids, vector[None, :] < VECTORS, 0)
    scales, biases = column_terms(scale, bias, first_column, WIDTH, COLUMNS)
    await_inputs(OVERLAP)

    sums = tl.zeros((WIDTH, STRIDE), tl.int32)
    for at in tl.static_range(0, VECTORS, STRIDE):
        words, ahead = next_words, at + STRIDE + vector
        if at + STRIDE < VECTORS:
            next_words = _vectors(weight, at + STRIDE, STRIDE, VECTORS, "evict_first")
        codes = _vectors(x, at, STRIDE, VECTORS, "")
        if grids is None:
            products = _dot4(words, codes, tl.zeros_like(words))
        else:
            even, odd = _widen(words, next_grids)
            if at + STRIDE < VECTORS:
                next_grids = tl.load(grids + at + STRIDE, ahead[None, :] < VECTORS, 0)
            odd_codes = _vectors(x + DEPTH // 8, at, STRIDE, VECTORS, "")
            products = _dot4(odd, odd_codes, _dot4(even, codes, tl.zeros_like(words)))
        sums += tl.sum(products, 2)
    finish(
        tl.sum(sums, 1)[None, :], row, first_column, x_scale, scales, biases, residual, out, rows,
        COLUMNS, ACTIVATION, GATED,
    )  # fmt: skip


def multiply(
    x: Tensor, x_scale: Tensor | None, weight: Weight, residual: Tensor | None, out: Tensor
) -> None:
    """Fills `out` from the rows and scales that `prepare` made."""
    (rows, depth), columns = x.shape, len(weight.values)
    int4 = weight.grids is not None
    rest = (weight.grids, x_scale, weight.scale, weight.bias, residual, out, rows)
    layer = (columns, depth, weight.activation, weight.gated)

    def launch(tile: Tile) -> Launch:
        programs = triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns)
        block_k = min(tile.depth // x.itemsize, max(64, triton.next_power_of_2(depth)))
        if tile.rows == 1:
            words = (x.view(torch.int32), weight.values.view(torch.int32))
            return Launch(
                _few_rows, (programs,), *words, *rest, *layer, tile.columns, block_k,
                num_warps=tile.warps,
            )  # fmt: skip
        if tile.persistent:
            programs = min(programs, gpu().multiprocessors)
        x_block_k, weight_block_k = (block_k // 2, block_k // 8) if int4 else (block_k, block_k)
        return Launch(
            _many_rows, (programs,),
            TensorDescriptor.from_tensor(x, [tile.rows, x_block_k]),
            TensorDescriptor.from_tensor(weight.values, [tile.columns, weight_block_k]),
            *rest, *layer, block_k, tile.persistent, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    problem = ("matmul", rows, *layer, x.dtype, weight.values.dtype, out.dtype, residual is None)
    run_tuned(problem, matmul_tiles(rows, x.dtype == torch.int8, int4), launch, cold=rows < depth)


def matmul_tiles(rows: int, integer: bool, int4: bool) -> list[Tile]:
    """The candidates. Their depth is in bytes of a prepared row."""
    if rows <= 2 and integer:
        shapes = [(8, 4096, 4), (4, 4096, 4), (4, 4096, 2), (8, 2048, 4), (16, 2048, 4)]
        return [Tile(1, *shape) for shape in shapes]
    if rows <= 32:
        # Narrow tiles and deep pipelines keep enough loads in flight without splitting a sum.
        shapes = [(64, 256, 4), (64, 512, 4), (32, 512, 2), (32, 1024, 4), (128, 256, 4)]
        return [Tile(block_for(rows), *shape, stages=4) for shape in shapes]
    if rows < 512:
        return [
            Tile(64, 64, 256, 4, 3),
            Tile(64, 64, 256, 4, 6),
            Tile(64, 32, 256, 4, 6),
            Tile(64, 128, 128, 4, 4),
            Tile(128, 128, 128, 8, 4),
        ]
    tiles = [
        Tile(128, 128, 128, 8, 3),
        Tile(128, 128, 128, 4, 3),
        Tile(64, 128, 128, 4, 3),
        Tile(128, 256, 128, 8, 4),
        Tile(256, 128, 128, 8, 4),
    ]
    if not int4:
        tiles += [Tile(128, 128, 128, 8, 4, True), Tile(128, 256, 128, 8, 3, True)]
    return tiles
