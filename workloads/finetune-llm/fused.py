"""Triton kernels for all that a Llama layer and the loss do between their matrix products.

That work is bound by memory, so each kernel reads its tensors once. None depends on the number of tokens, so each
is compiled once, in a fraction of a second. Tensors are [token, feature].
"""

# Triton reads annotations as the types of its own language, and its functions have none for Python.
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from typing import Any

import torch
import triton
import triton.language as tl
from fused_attention import Attention
from torch import Tensor

GATE_BLOCK, LOGITS_BLOCK, ROTATED_HEADS = 2048, 8192, 8  # for each program


@triton.jit
def row_cells(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    return columns, tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH


@triton.jit
def norm_forward(stream, update, gain, total, normed, scales, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns, cells, inside = row_cells(WIDTH, BLOCK)
    x = tl.load(stream + cells, inside, 0.0) + tl.load(update + cells, inside, 0.0)
    tl.store(total + cells, x, inside)
    x = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
    tl.store(scales + tl.program_id(0), scale)
    tl.store(normed + cells, x * scale * tl.load(gain + columns, inside, 0.0).to(tl.float32), inside)


@triton.jit
def norm_backward(d_total, d_normed, total, gain, scales, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns, cells, inside = row_cells(WIDTH, BLOCK)
    scale = tl.load(scales + tl.program_id(0))
    unit = tl.load(total + cells, inside, 0.0).to(tl.float32) * scale
    d_unit = tl.load(d_normed + cells, inside, 0.0).to(tl.float32) * tl.load(gain + columns, inside, 0.0).to(tl.float32)
    d_x = (d_unit - unit * (tl.sum(d_unit * unit) / WIDTH)) * scale
    tl.store(out + cells, d_x + tl.load(d_total + cells, inside, 0.0).to(tl.float32), inside)


def row_shape(x: Tensor) -> dict[str, int]:
    block = triton.next_power_of_2(x.size(1))
    return {"WIDTH": x.size(1), "BLOCK": block, "num_warps": min(16, max(1, block // 512))}


class AddAndNorm(torch.autograd.Function):
    """The residual stream with an update added, and the RMS norm of that sum. The gain is frozen."""

    @staticmethod
    def forward(ctx: Any, stream: Tensor, update: Tensor, gain: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        total, normed = torch.empty_like(stream), torch.empty_like(stream)
        scales = stream.new_empty(len(stream), dtype=torch.float32)
        norm_forward[(len(stream),)](stream, update, gain, total, normed, scales, epsilon, **row_shape(stream))
        ctx.save_for_backward(total, gain, scales)
        return total, normed

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        total, gain, scales = ctx.saved_tensors
        out = torch.empty_like(total)
        gradients = d_total.contiguous(), d_normed.contiguous()
        norm_backward[(len(total),)](*gradients, total, gain, scales, out, **row_shape(total))
        return out, out, None, None


@triton.jit(do_not_specialize=["heads"])
def rotation(x, cosines, sines, out, direction, heads, HALF: tl.constexpr, HEADS: tl.constexpr):
    token, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, HALF)[None, :]
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    cells, inside = (token * heads + head) * 2 * HALF + pairs, head < heads
    cosine = tl.load(cosines + token * 2 * HALF + pairs).to(tl.float32)
    sine = tl.load(sines + token * 2 * HALF + pairs).to(tl.float32) * direction
    first, second = tl.load(x + cells, inside).to(tl.float32), tl.load(x + cells + HALF, inside).to(tl.float32)
    tl.store(out + cells, first * cosine - second * sine, inside)
    tl.store(out + cells + HALF, second * cosine + first * sine, inside)


def rotated(x: Tensor, cosines: Tensor, sines: Tensor, direction: float) -> Tensor:
    x = x.contiguous()
    out, (tokens, heads, size) = torch.empty_like(x), x.shape
    grid = tokens, triton.cdiv(heads, ROTATED_HEADS)
    rotation[grid](x, cosines, sines, out, direction, heads, size // 2, ROTATED_HEADS, num_warps=1)
    return out


class Rotate(torch.autograd.Function):
    """Rotary position embedding of [token, head, feature]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        ctx.angles = cosines, sines
        return rotated(x, cosines, sines, 1.0)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        cosines, sines = ctx.angles
        return rotated(d_out, cosines, sines, -1.0), None, None


@triton.jit
def gate_forward(gates, ups, out, count, BLOCK: tl.constexpr):
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = cells < count
    gate, up = tl.load(gates + cells, inside).to(tl.float32), tl.load(ups + cells, inside).to(tl.float32)
    tl.store(out + cells, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def gate_backward(gates, ups, d_outs, count, BLOCK: tl.constexpr):
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = cells < count
    gate, up = tl.load(gates + cells, inside).to(tl.float32), tl.load(ups + cells, inside).to(tl.float32)
    d_out, opening = tl.load(d_outs + cells, inside).to(tl.float32), tl.sigmoid(gate)
    tl.store(gates + cells, d_out * up * opening * (1 + gate * (1 - opening)), inside)
    tl.store(ups + cells, d_out * gate * opening, inside)


class Gate(torch.autograd.Function):
    """silu(gate) * up. The backward pass writes their gradients over them."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        out = torch.empty_like(gate)
        gate_forward[(triton.cdiv(out.numel(), GATE_BLOCK),)](gate, up, out, out.numel(), GATE_BLOCK, num_warps=8)
        ctx.save_for_backward(gate, up)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grid = (triton.cdiv(gate.numel(), GATE_BLOCK),)
        gate_backward[grid](gate, up, d_out.contiguous(), gate.numel(), GATE_BLOCK, num_warps=8)
        return gate.detach(), up.detach()


@triton.jit(do_not_specialize_on_alignment=["labels"])
def softmax_loss(logits, labels, losses, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, label = logits + tl.program_id(0).to(tl.int64) * WIDTH, tl.load(labels + tl.program_id(0))
    highest, total = float("-inf"), 0.0
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(row + columns, columns < WIDTH, float("-inf")).to(tl.float32)
        higher = tl.maximum(highest, tl.max(x))
        highest, total = higher, total * tl.exp(highest - higher) + tl.sum(tl.exp(x - higher))
    log_total = highest + tl.log(total)
    weight = tl.where(label >= 0, 1.0, 0.0)
    tl.store(losses + tl.program_id(0), weight * (log_total - tl.load(row + tl.maximum(label, 0)).to(tl.float32)))
    tl.debug_barrier()  # the label's logit is about to be overwritten
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(row + columns, columns < WIDTH).to(tl.float32)
        gradient = weight * tl.exp(x - log_total) - tl.where(columns == label, 1.0, 0.0)
        tl.store(row + columns, gradient, columns < WIDTH)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The summed loss of the rows whose label is not negative. The logits are replaced by its gradient."""
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    softmax_loss[(len(logits),)](logits, labels, losses, logits.size(1), LOGITS_BLOCK, num_warps=32)
    return losses.sum()


add_and_norm, rotate, attention, gate = AddAndNorm.apply, Rotate.apply, Attention.apply, Gate.apply
