"""Triton kernels for int8.py. They use the tensor memory accelerator, which older cards than the H100 lack."""

# Triton reads annotations as the types of its own language, and its functions have none for Python.
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

LARGEST = tl.constexpr(torch.iinfo(torch.int8).max)
UNPACKED_ROWS = 128  # by each program
TILE = {"ROWS": 128, "COLUMNS": 256, "DEPTH": 128, "num_warps": 8, "num_stages": 3}
BAND = tl.constexpr(16)  # tiles high


class Rounded(NamedTuple):
    """A rotated matrix, as integers and a scale for each row."""

    values: Tensor
    scales: Tensor


@triton.jit
def rotated(blocks, rotation, BLOCK: tl.constexpr):
    features = tl.arange(0, BLOCK)
    return tl.dot(blocks, tl.load(rotation + features[:, None] * BLOCK + features[None, :]))


@triton.jit
def nearest_int8(x):
    """The sum has the rounded number in its last bits, which is faster than converting it."""
    return (tl.clamp(x, -LARGEST, LARGEST) + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def round_row(x, rotation, values, scales, WIDTH: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCKS)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    cells, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = rotated(tl.load(x + cells, inside, 0.0), rotation, BLOCK)
    scale = tl.maximum(tl.max(tl.max(tl.abs(row), 1)), 1e-30) / LARGEST
    tl.store(scales + tl.program_id(0), scale)
    tl.store(values + cells, nearest_int8(row * (1 / scale)), inside)


def rounded_rows(x: Tensor, rotation: Tensor) -> Rounded:
    x, (tokens, width), block = x.contiguous(), x.shape, len(rotation)
    rounded = Rounded(torch.empty_like(x, dtype=torch.int8), x.new_empty(tokens, dtype=torch.float32))
    blocks = max(16, triton.next_power_of_2(width // block))  # a tensor core takes no fewer
    round_row[(tokens,)](x, rotation, *rounded, width, blocks, block, num_warps=min(16, max(4, blocks // 32)))
    return rounded


@triton.jit
def weights_at(
    packed, levels, block_codes, block_levels, group_scales, offset, top, left, height, width,
    BLOCK: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """bitsandbytes keeps two weights in a byte, a scale in 8 bits for each BLOCK of them, and one for GROUP blocks."""
    rows = top + tl.arange(0, ROWS)[:, None]
    blocks = left // BLOCK + tl.arange(0, COLUMNS // BLOCK)[None, :]
    numbers, inside = rows * (width // BLOCK) + blocks, (rows < height) & (blocks < width // BLOCK)
    scales = tl.load(block_levels + tl.load(block_codes + numbers, inside, 0).to(tl.int32))
    scales = scales * tl.load(group_scales + numbers // GROUP, inside, 0.0) + tl.load(offset)

    pairs = left // 2 + tl.arange(0, COLUMNS // 2)[None, :]
    both = tl.load(packed + rows * (width // 2) + pairs, (rows < height) & (pairs < width // 2), 0)
    weights = tl.load(levels + tl.interleave(both >> 4, both & 15).to(tl.int32))
    return (weights.reshape(ROWS, COLUMNS // BLOCK, BLOCK) * scales[:, :, None]).reshape(ROWS, COLUMNS)


@triton.jit
def unpack(
    packed, levels, block_codes, block_levels, group_scales, offset, rotation, values, scales, height, width,
    BLOCK: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """Fills one block in each of ROWS rows of `values`, whose shape is `height` by `width`."""
    top, left = tl.program_id(1) * ROWS, tl.program_id(0) * BLOCK
    if TRANSPOSED:
        weights = weights_at(
            packed, levels, block_codes, block_levels, group_scales, offset, left, top, width, height,
            BLOCK, GROUP, BLOCK, ROWS,
        ).to(rotation.dtype.element_ty).T  # fmt: skip
    else:
        weights = weights_at(
            packed, levels, block_codes, block_levels, group_scales, offset, top, left, height, width,
            BLOCK, GROUP, ROWS, BLOCK,
        ).to(rotation.dtype.element_ty)  # fmt: skip
    rows, columns = top + tl.arange(0, ROWS), left + tl.arange(0, BLOCK)
    scaled = rotated(weights, rotation, BLOCK) * (1 / tl.load(scales + rows, rows < height, 1.0))[:, None]
    tl.store(values + rows[:, None] * width + columns[None, :], nearest_int8(scaled), rows[:, None] < height)


def rounded_weight(layer: Any, rotation: Tensor, scales: Tensor, transposed: bool) -> Rounded:
    """Straight from its 4 bits."""
    state = layer.weight.quant_state
    height, width = reversed(state.shape) if transposed else state.shape
    rounded = Rounded(scales.new_empty(height, width, dtype=torch.int8), scales)
    stored = layer.weight.data, state.code, state.absmax, state.state2.code, state.state2.absmax, state.offset
    sizes = height, width, state.blocksize, state.state2.blocksize, UNPACKED_ROWS
    grid = width // state.blocksize, triton.cdiv(height, UNPACKED_ROWS)
    unpack[grid](*stored, rotation, *rounded, *sizes, transposed)
    return rounded


@triton.jit(do_not_specialize=["tokens"])
def multiply(
    x, x_scales, weight, weight_scales, lows, ups, out, tokens, width, depth, low_stride, up_stride, up_step,
    RANK: tl.constexpr, ADDS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One program stays on each multiprocessor. Together they work on a BAND of tiles, whose operands fit the cache."""
    down, across = tl.cdiv(tokens, ROWS), tl.cdiv(width, COLUMNS)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0)):
        band, place = tile // (BAND * across) * BAND, tile % (BAND * across)
        band_height = tl.minimum(down - band, BAND)
        top, left = (band + place % band_height) * ROWS, place // band_height * COLUMNS

        exact = tl.zeros([ROWS, COLUMNS], tl.int32)
        for step in range(tl.cdiv(depth, DEPTH)):
            exact = tl.dot(x.load([top, step * DEPTH]), weight.load([left, step * DEPTH]).T, exact, out_dtype=tl.int32)
        rows, columns = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
        total = exact.to(tl.float32) * tl.load(x_scales + rows, rows < tokens, 0.0)[:, None]
        total *= tl.load(weight_scales + columns, columns < width, 0.0)[None, :]

        for first in tl.range(0, RANK, 16, num_stages=1):
            ranks = first + tl.arange(0, 16)
            in_low = (rows[:, None] < tokens) & (ranks[None, :] < RANK)
            in_up = (ranks[:, None] < RANK) & (columns[None, :] < width)
            low = tl.load(lows + rows[:, None] * low_stride + ranks[None, :], in_low, 0.0)
            up = tl.load(ups + ranks[:, None] * up_step + columns[None, :] * up_stride, in_up, 0.0)
            total = tl.dot(low, up, total)
        if ADDS:
            total += out.load([top, left]).to(tl.float32)
        out.store([top, left], total.to(out.dtype))


def product(x: Rounded, weight: Rounded, low: Tensor, up: Tensor, onto: Tensor | None = None) -> Tensor:
    """x @ weight.T + low @ up.T, added in place to `onto` if that is given. The second product is in 16 bits."""
    (tokens, depth), width = x.values.shape, len(weight.values)
    out = low.new_empty(tokens, width) if onto is None else onto
    rows, columns, step = TILE["ROWS"], TILE["COLUMNS"], TILE["DEPTH"]
    multiply[(torch.cuda.get_device_properties(out.device).multi_processor_count,)](
        TensorDescriptor.from_tensor(x.values, [rows, step]), x.scales,
        TensorDescriptor.from_tensor(weight.values, [columns, step]), weight.scales,
        low, up, TensorDescriptor.from_tensor(out, [rows, columns]),
        tokens, width, depth, low.stride(0), *up.stride(), low.size(1), onto is not None, **TILE,
    )  # fmt: skip
    return out
