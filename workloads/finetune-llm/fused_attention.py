"""Triton kernels for causal attention within examples that lie end to end (Dao, 2023).

Blocks of tokens cross the examples' boundaries, so short examples leave no block half empty. Tensors are
[token, head, feature], and the number of tokens is a multiple of BLOCK.
"""

# Triton reads annotations as the types of its own language, and its functions have none for Python.
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, STEP = 64, 32  # tokens: those that a program owns, and those that it meets at a time
LOG_2 = tl.constexpr(math.log(2))


@triton.jit
def cells_of(tokens, head, HEADS: tl.constexpr, SIZE: tl.constexpr):
    return (tokens.to(tl.int64)[:, None] * HEADS + head) * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def attend(
    queries, keys, values, firsts, outs, log_sums, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    head, start = tl.program_id(0), tl.program_id(1) * BLOCK
    rows = start + tl.arange(0, BLOCK)
    query, first = tl.load(queries + cells_of(rows, head, HEADS, SIZE)), tl.load(firsts + rows)
    highest, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    out = tl.zeros([BLOCK, SIZE], tl.float32)
    for at in range(tl.load(firsts + start) // STEP * STEP, start + BLOCK, STEP):
        columns = at + tl.arange(0, STEP)
        cells = cells_of(columns, head // GROUP, HEADS // GROUP, SIZE)
        seen = (first[:, None] <= columns[None, :]) & (columns[None, :] <= rows[:, None])
        scores = tl.where(seen, tl.dot(query, tl.trans(tl.load(keys + cells))) * scale, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        out = tl.dot(weights.to(query.dtype), tl.load(values + cells), out * shrink[:, None])
        highest, total = higher, total * shrink + tl.sum(weights, 1)
    tl.store(outs + cells_of(rows, head, HEADS, SIZE), out / total[:, None])
    tl.store(log_sums + head * tl.num_programs(1) * BLOCK + rows, highest + tl.log2(total))


@triton.jit
def query_gradients(
    queries, keys, values, firsts, outs, log_sums, d_outs, means, d_queries, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also fills `means`: for each query, the weighted mean of its weights' gradients."""
    head, start = tl.program_id(0), tl.program_id(1) * BLOCK
    rows = start + tl.arange(0, BLOCK)
    own, figures = cells_of(rows, head, HEADS, SIZE), head * tl.num_programs(1) * BLOCK + rows
    query, d_out, first = tl.load(queries + own), tl.load(d_outs + own), tl.load(firsts + rows)
    mean, log_sum = tl.sum(d_out.to(tl.float32) * tl.load(outs + own).to(tl.float32), 1), tl.load(log_sums + figures)
    tl.store(means + figures, mean)
    d_query = tl.zeros([BLOCK, SIZE], tl.float32)
    for at in range(tl.load(firsts + start) // STEP * STEP, start + BLOCK, STEP):
        columns = at + tl.arange(0, STEP)
        cells = cells_of(columns, head // GROUP, HEADS // GROUP, SIZE)
        key = tl.load(keys + cells)
        seen = (first[:, None] <= columns[None, :]) & (columns[None, :] <= rows[:, None])
        weights = tl.where(seen, tl.exp2(tl.dot(query, tl.trans(key)) * scale - log_sum[:, None]), 0.0)
        d_scores = weights * (tl.dot(d_out, tl.trans(tl.load(values + cells))) - mean[:, None])
        d_query = tl.dot(d_scores.to(key.dtype), key, d_query)
    tl.store(d_queries + own, d_query * (scale * LOG_2))


@triton.jit
def key_gradients(
    queries, keys, values, ends, log_sums, d_outs, means, d_keys, d_values, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Summed over the heads of queries that share these keys."""
    key_head, start = tl.program_id(0), tl.program_id(1) * BLOCK
    columns = start + tl.arange(0, BLOCK)
    own = cells_of(columns, key_head, HEADS // GROUP, SIZE)
    key, value, end = tl.load(keys + own), tl.load(values + own), tl.load(ends + columns)
    d_key, d_value = tl.zeros([BLOCK, SIZE], tl.float32), tl.zeros([BLOCK, SIZE], tl.float32)
    for step in range(tl.cdiv(tl.load(ends + start + BLOCK - 1) - start, STEP) * GROUP):
        head, rows = key_head * GROUP + step % GROUP, start + step // GROUP * STEP + tl.arange(0, STEP)
        cells, figures = cells_of(rows, head, HEADS, SIZE), head * tl.num_programs(1) * BLOCK + rows
        query, d_out = tl.load(queries + cells), tl.load(d_outs + cells)
        seen = (columns[:, None] <= rows[None, :]) & (rows[None, :] < end[:, None])
        scores = tl.dot(key, tl.trans(query)) * scale
        weights = tl.where(seen, tl.exp2(scores - tl.load(log_sums + figures)[None, :]), 0.0)
        d_value = tl.dot(weights.to(key.dtype), d_out, d_value)
        d_scores = weights * (tl.dot(value, tl.trans(d_out)) - tl.load(means + figures)[None, :])
        d_key = tl.dot(d_scores.to(key.dtype), query, d_key)
    tl.store(d_keys + own, d_key * (scale * LOG_2))
    tl.store(d_values + own, d_value)


def constants(query: Tensor, key: Tensor) -> dict[str, int]:
    _, heads, size = query.shape
    shape = {"HEADS": heads, "GROUP": heads // key.size(1), "SIZE": size, "BLOCK": BLOCK, "STEP": STEP}
    return shape | {"num_warps": 4, "num_stages": 3}


def gradient_of_queries(query: Tensor, key: Tensor, *others: Tensor, scale: float) -> Tensor:
    """`others` are the kernel's further inputs."""
    d_query, grid = torch.empty_like(query), (query.size(1), len(query) // BLOCK)
    query_gradients[grid](query, key, *others, d_query, scale, **constants(query, key))
    return d_query


def gradients_of_keys(query: Tensor, key: Tensor, *others: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """And of the values."""
    d_key, d_value, grid = torch.empty_like(key), torch.empty_like(key), (key.size(1), len(key) // BLOCK)
    key_gradients[grid](query, key, *others, d_key, d_value, scale, **constants(query, key))
    return d_key, d_value


class Attention(torch.autograd.Function):
    """`firsts` and `ends` have, for each token, where its example begins and where the next does."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, firsts: Tensor, ends: Tensor, scale: float
    ) -> Tensor:
        (tokens, heads, _), ctx.scale = query.shape, scale / math.log(2)  # the kernels take powers of two
        out, log_sums = torch.empty_like(query), query.new_empty(heads, tokens, dtype=torch.float32)
        inputs = query, key, value, firsts, out, log_sums
        attend[heads, tokens // BLOCK](*inputs, ctx.scale, **constants(query, key))
        ctx.save_for_backward(*inputs, ends)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, firsts, out, log_sums, ends = ctx.saved_tensors
        known = log_sums, d_out.contiguous(), torch.empty_like(log_sums)
        d_query = gradient_of_queries(query, key, value, firsts, out, *known, scale=ctx.scale)
        d_key, d_value = gradients_of_keys(query, key, value, ends, *known, scale=ctx.scale)
        return d_query, d_key, d_value, None, None, None
