"""Triton kernels for batch norm with its residual sum and ReLU, which take longer than a ResNet's convolutions.

That work is bound by memory. In each direction one kernel sums over the pixels, a small one finishes the sums,
and one applies them. The first goes through the pixels backwards, so that each finds the end of what came
before it still in the cache. model.Block is the plain form.
"""

# Triton reads annotations as the types of its own language, and its functions have none for Python.
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

TILE, WIDEST, PROGRAMS = 2048, 128, 512  # values in a tile; channels in a tile; programs that share a sum


@triton.jit
def tile(number, pixels, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The cells of one tile of [pixels, C], and which of them exist."""
    rows = number.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return rows * C + tl.program_id(0) % (C // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :], rows < pixels


@triton.jit
def place(C: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's number among those with its channels, how many those are, and the channels."""
    across = C // COLUMNS
    channels = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    return tl.program_id(0) // across, tl.num_programs(0) // across, channels


@triton.jit
def add_parts(parts, count, C: tl.constexpr, MOST: tl.constexpr):
    channels, rows = tl.program_id(0) * 8 + tl.arange(0, 8), tl.arange(0, MOST)[:, None]
    cells = parts + rows * 2 * C + channels[None, :]
    return channels, tl.sum(tl.load(cells, rows < count, 0.0), 0), tl.sum(tl.load(cells + C, rows < count, 0.0), 0)


@triton.jit
def sum_forward(x, parts, pixels, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    number, count, channels = place(C, COLUMNS)
    tiles, total = tl.cdiv(pixels, ROWS), tl.zeros([ROWS, COLUMNS], tl.float32)
    squares = total
    for step in tl.range(number, tiles, count, num_stages=3):
        cells, real = tile(tiles - 1 - step, pixels, C, ROWS, COLUMNS)
        value = tl.load(x + cells, real, 0.0).to(tl.float32)
        total, squares = total + value, squares + value * value
    tl.store(parts + number * 2 * C + channels, tl.sum(total, 0))
    tl.store(parts + number * 2 * C + C + channels, tl.sum(squares, 0))


@triton.jit
def finish_forward(
    parts, gain, bias, running_mean, running_variance, batches, stats, count, pixels,
    C: tl.constexpr, MOST: tl.constexpr, MOMENTUM: tl.constexpr, EPSILON: tl.constexpr,
):  # fmt: skip
    """`stats` gets the scale and shift that make the output, the mean, and one over the deviation."""
    channels, total, squares = add_parts(parts, count, C, MOST)
    mean = total / pixels
    variance = tl.maximum(squares / pixels - mean * mean, 0)
    inverse = tl.rsqrt(variance + EPSILON)
    scale = inverse * tl.load(gain + channels)
    tl.store(stats + channels, scale)
    tl.store(stats + C + channels, tl.load(bias + channels) - mean * scale)
    tl.store(stats + 2 * C + channels, mean)
    tl.store(stats + 3 * C + channels, inverse)
    unbiased = variance * pixels / tl.maximum(pixels - 1, 1)
    old_mean, old_variance = tl.load(running_mean + channels), tl.load(running_variance + channels)
    tl.debug_barrier()  # several warps hold each channel, and none may read what another has already stored
    tl.store(running_mean + channels, old_mean + MOMENTUM * (mean - old_mean))
    tl.store(running_variance + channels, old_variance + MOMENTUM * (unbiased - old_variance))
    tl.atomic_add(batches, 1, tl.program_id(0) == 0, sem="relaxed")


@triton.jit
def apply_forward(
    x, skip, stats, out, pixels, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RELU: tl.constexpr
):
    number, _, channels = place(C, COLUMNS)
    cells, real = tile(number, pixels, C, ROWS, COLUMNS)
    value = tl.load(x + cells, real) * tl.load(stats + channels)[None, :] + tl.load(stats + C + channels)[None, :]
    if skip is not None:
        value += tl.load(skip + cells, real)
    tl.store(out + cells, tl.maximum(value, 0) if RELU else value, real)


@triton.jit
def sum_backward(
    x, stats, grad, more_grad, out, skip_grad, parts, pixels,
    C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    """After a residual sum, the gradient that passes the ReLU is also stored, as that of the skip."""
    number, count, channels = place(C, COLUMNS)
    scale, shift = tl.load(stats + channels)[None, :], tl.load(stats + C + channels)[None, :]
    mean = tl.load(stats + 2 * C + channels)[None, :]
    tiles, total = tl.cdiv(pixels, ROWS), tl.zeros([ROWS, COLUMNS], tl.float32)
    products = total
    for step in tl.range(number, tiles, count, num_stages=3):
        cells, real = tile(tiles - 1 - step, pixels, C, ROWS, COLUMNS)
        value, upstream = tl.load(x + cells, real, 0.0), tl.load(grad + cells, real, 0.0).to(tl.float32)
        if more_grad is not None:
            upstream += tl.load(more_grad + cells, real, 0.0)
        if skip_grad is not None:
            upstream = tl.where(tl.load(out + cells, real, 0.0) > 0, upstream, 0.0)
            tl.store(skip_grad + cells, upstream, real)
        elif RELU:
            upstream = tl.where(value * scale + shift > 0, upstream, 0.0)
        total, products = total + upstream, products + upstream * (value - mean)
    tl.store(parts + number * 2 * C + channels, tl.sum(total, 0))
    tl.store(parts + number * 2 * C + C + channels, tl.sum(products, 0))


@triton.jit
def finish_backward(parts, stats, gain_grad, bias_grad, count, C: tl.constexpr, MOST: tl.constexpr):
    channels, total, products = add_parts(parts, count, C, MOST)
    tl.store(gain_grad + channels, products * tl.load(stats + 3 * C + channels))
    tl.store(bias_grad + channels, total)


@triton.jit
def apply_backward(
    x, stats, grad, gain_grad, bias_grad, x_grad, pixels,
    C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    number, _, channels = place(C, COLUMNS)
    cells, real = tile(number, pixels, C, ROWS, COLUMNS)
    scale, share = tl.load(stats + channels)[None, :], 1 / pixels
    slope = tl.load(stats + 3 * C + channels) * tl.load(gain_grad + channels) * share
    offset = tl.load(bias_grad + channels) * share - slope * tl.load(stats + 2 * C + channels)
    value, upstream = tl.load(x + cells, real), tl.load(grad + cells, real).to(tl.float32)
    if RELU:
        upstream = tl.where(value * scale + tl.load(stats + C + channels)[None, :] > 0, upstream, 0.0)
    tl.store(x_grad + cells, scale * (upstream - offset[None, :] - slope[None, :] * value), real)


class Tiling:
    """How the kernels divide a tensor whose channels come last, and are a power of two."""

    def __init__(self, x: Tensor) -> None:
        channels, columns = x.size(1), min(WIDEST, x.size(1))
        self.pixels, across, rows = x.numel() // channels, channels // columns, TILE // columns
        self.shape = channels, rows, columns
        self.sharers = min(PROGRAMS // across, triton.cdiv(self.pixels, 8 * rows))
        self.to_sum, self.to_finish = (self.sharers * across,), (channels // 8,)
        self.to_apply = (triton.cdiv(self.pixels, 2 * rows) * across,)
        self.apply_shape, self.finish_shape = (channels, 2 * rows, columns), (channels, PROGRAMS // across)
        self.parts = x.new_empty(self.sharers, 2, channels, dtype=torch.float32)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


class Norm(torch.autograd.Function):
    """relu(norm(x) + skip), twice: the backward pass adds the gradients of its two uses on the way."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, skip: Tensor | None, gain: Tensor, bias: Tensor, norm: nn.BatchNorm2d, relu: bool
    ) -> tuple[Tensor, Tensor]:
        x, skip, grid = channels_last(x), None if skip is None else channels_last(skip), Tiling(x)
        out, stats = torch.empty_like(x), gain.new_empty(4, len(gain))
        sum_forward[grid.to_sum](x, grid.parts, grid.pixels, *grid.shape)
        finish_forward[grid.to_finish](
            *(grid.parts, gain, bias, norm.running_mean, norm.running_var, norm.num_batches_tracked, stats),
            *(grid.sharers, grid.pixels, *grid.finish_shape, norm.momentum, norm.eps),
            num_warps=8,
        )
        apply_forward[grid.to_apply](x, skip, stats, out, grid.pixels, *grid.apply_shape, relu)
        ctx.save_for_backward(x, stats, None if skip is None else out)
        ctx.set_materialize_grads(False)
        ctx.relu = relu
        return out, out.view_as(out)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        x, stats, out = ctx.saved_tensors
        grad, *more = (channels_last(each) for each in upstream if each is not None)
        grid, x_grad, (gain_grad, bias_grad) = Tiling(x), torch.empty_like(x), map(torch.empty_like, stats[:2])
        skip_grad = None if out is None else torch.empty_like(x)
        sum_backward[grid.to_sum](
            x, stats, grad, more[0] if more else None, out, skip_grad, grid.parts, grid.pixels, *grid.shape, ctx.relu
        )
        finish_backward[grid.to_finish](
            grid.parts, stats, gain_grad, bias_grad, grid.sharers, *grid.finish_shape, num_warps=8
        )
        passed, relu = (grad, ctx.relu) if skip_grad is None else (skip_grad, False)
        apply_backward[grid.to_apply](
            x, stats, passed, gain_grad, bias_grad, x_grad, grid.pixels, *grid.apply_shape, relu
        )
        return x_grad, skip_grad, gain_grad, bias_grad, None, None


def run_blocks(blocks: list[Any], x: Tensor) -> Tensor:
    """Each model.Block in turn, in training."""

    def normed(x: Tensor, convolution: nn.Module, norm: Any, skip: Tensor | None = None, relu: bool = True) -> Any:
        return Norm.apply(convolution(x), skip, norm.weight, norm.bias, norm, relu)

    skip = x
    for block in blocks:
        if len(block.downsample):
            skip, _ = normed(skip, block.downsample[0], block.downsample[1], relu=False)
        x, _ = normed(x, block.conv1, block.bn1)
        if block.bottleneck:
            x, _ = normed(x, block.conv2, block.bn2)
        last = (block.conv3, block.bn3) if block.bottleneck else (block.conv2, block.bn2)
        x, skip = normed(x, *last, skip=skip)
    return x
