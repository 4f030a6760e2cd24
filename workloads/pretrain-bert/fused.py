"""Triton kernels for all that an encoder layer does between its matrix products.

That work is bound by memory, so each kernel reads its tensors once. It draws its dropout again in the backward
pass instead of storing it, and sums the gradients of biases and gains on the way. model.Layer is the plain form.
"""

# Triton reads annotations as the types of its own language, and its functions have none for Python.
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

LENGTH, HEAD = 128, 64  # the attention kernels hold a whole head of one sequence
NORM_ROWS, GELU_ROWS, GELU_COLUMNS = 16, 32, 512  # for each program of a backward kernel


def new_seeds(count: int, device: torch.device) -> Tensor:
    return torch.randint(2**31, (count, 4), dtype=torch.int32, device=device)


@triton.jit
def last_first():
    """This program's place along the tokens. The end of a matrix product's output is still in the cache."""
    return tl.num_programs(1) - 1 - tl.program_id(1)


@triton.jit
def add_rows(parts, out, rows, WIDTH: tl.constexpr):
    columns, total = tl.program_id(0) * 16 + tl.arange(0, 16), tl.zeros([512, 16], tl.float32)
    for start in range(0, rows, 512):
        chosen = start + tl.arange(0, 512)[:, None]
        total += tl.load(parts + chosen * WIDTH + columns[None, :], chosen < rows, 0.0)
    tl.store(out + columns, tl.sum(total, 0))


def summed(parts: Tensor) -> Tensor:
    """parts.sum(0), which at these sizes takes PyTorch several times as long."""
    out = torch.empty_like(parts[0])
    add_rows[(out.numel() // 16,)](parts, out, len(parts), out.numel(), num_warps=8)
    return out


@triton.jit
def dropout_factor(seed, index, P: tl.constexpr):
    """0 or 1 / (1 - P), from a keyed integer hash of each index. Philox would take longer than the memory does."""
    x = index.to(tl.uint32) + tl.load(seed).to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x21F0AAAD + tl.load(seed + 1).to(tl.uint32)
    x = (x ^ (x >> 15)) * 0x735A2D97
    return tl.where((x >> 8).to(tl.int32) >= P * 16777216 // 1, 1 / (1 - P), 0.0)


class Branch(torch.autograd.Function):
    """x and linear(x). The backward pass adds their two gradients inside its matrix product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        return x.view_as(x), torch.nn.functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        (x, weight), grad = ctx.saved_tensors, upstream[1].flatten(0, 1)
        upstream[0].view(-1, x.size(-1)).addmm_(grad, weight)  # it comes from ProjectAddNorm, for this use alone
        bias_grad = grad.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        return upstream[0], grad.T @ x.flatten(0, 1), bias_grad


@triton.jit
def attention_weights(qkv, seed, row, HEADS: tl.constexpr, L: tl.constexpr, D: tl.constexpr, P: tl.constexpr):
    """Where this program's head lies in `qkv` and in the output; its q, k and v; its softmax and its dropout."""
    head, width = tl.program_id(0), HEADS * D
    positions, channels = tl.arange(0, L), head * D + tl.arange(0, D)[None, :]
    tokens = row * L + positions[:, None]
    inside, outside = tokens * 3 * width + channels, tokens * width + channels
    q, k, v = tl.load(qkv + inside), tl.load(qkv + inside + width), tl.load(qkv + inside + 2 * width)
    scores = tl.dot(q, tl.trans(k)) * (1.4426950408889634 * D**-0.5)
    weights = tl.exp2(scores - tl.max(scores, 1)[:, None])
    weights *= (1 / tl.sum(weights, 1))[:, None]
    factor = dropout_factor(seed, (tokens * HEADS + head) * L + positions[None, :], P)
    return inside, outside, q, k, v, weights, factor


@triton.jit
def attention_forward(qkv, seed, out, HEADS: tl.constexpr, L: tl.constexpr, D: tl.constexpr, P: tl.constexpr):
    _, outside, _, _, v, weights, factor = attention_weights(qkv, seed, last_first(), HEADS, L, D, P)
    tl.store(out + outside, tl.dot((weights * factor).to(v.dtype), v))


@triton.jit
def attention_backward(
    qkv, seed, out_grad, qkv_grad, sums, rows, HEADS: tl.constexpr, L: tl.constexpr, D: tl.constexpr, P: tl.constexpr
):
    for row in range(tl.program_id(1), rows, tl.num_programs(1)):
        inside, outside, q, k, v, weights, factor = attention_weights(qkv, seed, row, HEADS, L, D, P)
        mine = sums + (row * 3 * HEADS + tl.program_id(0)) * D + tl.arange(0, D)
        upstream, kept = tl.load(out_grad + outside), weights * factor
        v_grad = tl.dot(tl.trans(kept.to(v.dtype)), upstream)
        tl.store(qkv_grad + inside + 2 * HEADS * D, v_grad)
        tl.store(mine + 2 * HEADS * D, tl.sum(v_grad, 0))
        product = kept * tl.dot(upstream, tl.trans(v))
        scores_grad = ((product - weights * tl.sum(product, 1)[:, None]) * D**-0.5).to(q.dtype)
        q_grad = tl.dot(scores_grad, k)
        tl.store(qkv_grad + inside, q_grad)
        tl.store(mine, tl.sum(q_grad, 0))
        tl.store(qkv_grad + inside + HEADS * D, tl.dot(tl.trans(scores_grad), q))
        tl.store(mine + HEADS * D, 0.0)  # a bias of the keys shifts all of a query's scores alike


class Attention(torch.autograd.Function):
    """From queries, keys and values side by side, [rows, LENGTH, 3 * width], to [rows, LENGTH, width].

    `bias` has already been added to them. It is here to get its gradient.
    """

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, bias: Tensor | None, seed: Tensor, p: float) -> Tensor:
        rows, heads = len(qkv), qkv.size(2) // (3 * HEAD)
        out = qkv.new_empty(rows, LENGTH, heads * HEAD)
        attention_forward[heads, rows](qkv, seed, out, heads, LENGTH, HEAD, p, num_warps=8)
        ctx.save_for_backward(qkv, seed)
        ctx.p = p
        return out

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        qkv, seed = ctx.saved_tensors
        rows, heads, grad = len(qkv), qkv.size(2) // (3 * HEAD), torch.empty_like(qkv)
        sums = qkv.new_empty(rows, qkv.size(2), dtype=torch.float32)
        # Hopper has the shared memory to fetch the next sequence while it works on one.
        card = torch.cuda.get_device_properties()
        stages, groups = (2, max(1, card.multi_processor_count // heads)) if card.major == 9 else (1, rows)
        arguments = qkv, seed, upstream[0].contiguous(), grad, sums, rows, heads, LENGTH, HEAD, ctx.p
        attention_backward[heads, min(rows, groups)](*arguments, num_warps=8, num_stages=stages)
        return grad, summed(sums) if ctx.needs_input_grad[1] else None, None, None


@triton.jit
def normalise(total, inside, WIDTH: tl.constexpr, EPSILON: tl.constexpr):
    centred = tl.where(inside, total - tl.sum(total) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / WIDTH + EPSILON)
    return centred * scale, scale


@triton.jit
def add_norm_forward(
    x, change, bias, gain, shift, seed, out,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, P: tl.constexpr, EPSILON: tl.constexpr,
):  # fmt: skip
    """`change` is overwritten with the sum, which the backward pass needs."""
    columns = tl.arange(0, BLOCK)
    cells, inside = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    added = tl.load(change + cells, inside, 0.0) + tl.load(bias + columns, inside, 0.0)
    total = tl.load(x + cells, inside, 0.0) + added * dropout_factor(seed, cells, P)
    tl.store(change + cells, total, inside)
    normed, _ = normalise(total, inside, WIDTH, EPSILON)
    tl.store(out + cells, normed * tl.load(gain + columns, inside) + tl.load(shift + columns, inside), inside)


@triton.jit
def add_norm_backward(
    total, gain, seed, out_grad, x_grad, change_grad, sums,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, P: tl.constexpr, EPSILON: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gains = tl.load(gain + columns, inside, 0.0)
    bias_grad = tl.zeros([BLOCK], tl.float32)
    gain_grad, shift_grad = bias_grad, bias_grad
    for row in tl.range(ROWS, num_stages=3):
        cells = (tl.program_id(0) * ROWS + row) * WIDTH + columns
        upstream = tl.load(out_grad + cells, inside, 0.0).to(tl.float32)
        normed, scale = normalise(tl.load(total + cells, inside, 0.0).to(tl.float32), inside, WIDTH, EPSILON)
        scaled = upstream * gains
        grad = scale * (scaled - (tl.sum(scaled) + normed * tl.sum(scaled * normed)) / WIDTH)
        tl.store(x_grad + cells, grad, inside)
        grad *= dropout_factor(seed, cells, P)
        tl.store(change_grad + cells, grad, inside)
        bias_grad, gain_grad, shift_grad = bias_grad + grad, gain_grad + upstream * normed, shift_grad + upstream
    mine = sums + tl.program_id(0) * 3 * WIDTH + columns
    tl.store(mine, bias_grad, inside)
    tl.store(mine + WIDTH, gain_grad, inside)
    tl.store(mine + 2 * WIDTH, shift_grad, inside)


class ProjectAddNorm(torch.autograd.Function):
    """layer_norm(x + dropout(linear(inputs)))."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, inputs: Tensor, seed: Tensor, p: float, epsilon: float, *parameters: Tensor
    ) -> Tensor:
        weight, bias, gain, shift = parameters
        total, out, width = inputs @ weight.T, torch.empty_like(x), x.size(-1)
        ctx.constants = width, triton.next_power_of_2(width), p, epsilon
        add_norm_forward[(x.numel() // width,)](x, total, bias, gain, shift, seed, out, *ctx.constants, num_warps=2)
        ctx.save_for_backward(inputs, weight, total, gain, seed)
        return out

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, total, gain, seed = ctx.saved_tensors
        x_grad, change_grad = torch.empty_like(total), torch.empty_like(total)
        sums = gain.new_empty(total.numel() // len(gain) // NORM_ROWS, 3, len(gain))
        add_norm_backward[(len(sums),)](
            total, gain, seed, upstream[0].contiguous(), x_grad, change_grad, sums, NORM_ROWS, *ctx.constants
        )
        weight_grad = change_grad.flatten(0, 1).T @ inputs.flatten(0, 1)
        return x_grad, change_grad @ weight, None, None, None, weight_grad, *summed(sums)


@triton.jit
def normal_distribution(x):
    """Its CDF and density, from one exponential (Abramowitz and Stegun, 26.2.17; the error is under 1e-7)."""
    density, t = 0.3989422804 * tl.exp2(-0.7213475204 * x * x), tl.fdiv(1.0, 1 + 0.2316419 * tl.abs(x))
    tail = density * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return tl.where(x < 0, tail, 1 - tail), density


@triton.jit
def gelu_forward(x, bias, out, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cells = (last_first() * 8 + tl.arange(0, 8)[:, None]) * WIDTH + columns
    value = tl.load(x + cells) + tl.load(bias + columns)
    below, _ = normal_distribution(value)
    tl.store(out + cells, value * below)


@triton.jit
def gelu_backward(x, bias, out_grad, x_grad, sums, ROWS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    biases, bias_grad = tl.load(bias + columns)[None, :], tl.zeros([4, COLUMNS], tl.float32)
    for row in tl.range(0, ROWS, 4, num_stages=3):
        cells = (last_first() * ROWS + row + tl.arange(0, 4)[:, None]) * WIDTH + columns[None, :]
        value = tl.load(x + cells) + biases
        below, density = normal_distribution(value)
        grad = tl.load(out_grad + cells) * (below + value * density)
        tl.store(x_grad + cells, grad)
        bias_grad += grad
    tl.store(sums + tl.program_id(1) * WIDTH + columns, tl.sum(bias_grad, 0))


class BiasGelu(torch.autograd.Function):
    """gelu(x + bias)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        out, width = torch.empty_like(x), len(bias)
        gelu_forward[width // GELU_COLUMNS, x.numel() // width // 8](x, bias, out, width, GELU_COLUMNS)
        ctx.save_for_backward(x, bias)
        return out

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor]:
        x, bias = ctx.saved_tensors
        grad, width = torch.empty_like(x), len(bias)
        sums = bias.new_empty(x.numel() // width // GELU_ROWS, width)
        gelu_backward[width // GELU_COLUMNS, len(sums)](
            x, bias, upstream[0].contiguous(), grad, sums, GELU_ROWS, width, GELU_COLUMNS
        )
        return grad, summed(sums)


def run_layer(layer: Any, x: Tensor) -> Tensor:
    """model.Layer in training, for 16-bit weights, a width that 128 divides, and a length that 64 does."""
    p, seeds, projection = layer.dropout.p, iter(new_seeds(3, x.device)), layer.query_key_value

    def add_norm(x: Tensor, inputs: Tensor, linear: Any, norm: Any) -> Any:
        parameters = linear.weight, linear.bias, norm.weight, norm.bias
        return ProjectAddNorm.apply(x, inputs, next(seeds), p, norm.eps, *parameters)

    if x.shape[1:] == (LENGTH, layer.heads * HEAD):
        x, qkv = Branch.apply(x, projection.weight, projection.bias.detach())
        attended = Attention.apply(qkv, projection.bias, next(seeds), p)
    else:
        x, qkv = Branch.apply(x, projection.weight, projection.bias)
        attended = layer.attend(qkv)
    x, wide = Branch.apply(add_norm(x, attended, layer.merge, layer.norm1), layer.expand.weight, None)
    normed: Tensor = add_norm(x, BiasGelu.apply(wide, layer.expand.bias), layer.contract, layer.norm2)
    return normed
