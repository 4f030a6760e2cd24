"""Products with frozen 4-bit weights in 8-bit integers, which an H100 takes at twice the rate of 16 bits.

Both operands are first rotated by one Hadamard matrix, 64 features at a time. That leaves their product as it is, and
spreads out the few large values that would use up the integers' range. FP8 would need no rotation, but its error is
larger, and it trains measurably worse.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from weights import BLOCK, dense_weight

LARGEST = torch.iinfo(torch.int8).max


def hadamard(size: int) -> Tensor:
    """Symmetric and orthogonal. `size` is a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.div_(size**0.5)


def row_scales(matrix: Tensor, rotation: Tensor) -> Tensor:
    """For each row, what one integer stands for once it is rotated."""
    rotated = matrix.reshape(-1, len(rotation)) @ rotation.to(matrix.dtype)
    return rotated.view(matrix.shape).abs_().amax(1).float().clamp(min=1e-30) / LARGEST


class Int8Products:
    """For these quantised `layers`, which compute in `dtype`."""

    def __init__(self, layers: list[Any], dtype: torch.dtype) -> None:
        self.kernels = import_module("fused_int8")  # which needs Triton
        self.rotation = hadamard(BLOCK).to(layers[0].weight.device, dtype)
        self.scales, self.transposed_scales = {}, {}
        for layer in layers:
            weight = dense_weight(layer)
            self.scales[layer] = row_scales(weight, self.rotation)
            self.transposed_scales[layer] = row_scales(weight.T, self.rotation)

    def outputs(self, x: Tensor, layers: list[Any], lows: Sequence[Tensor], ups: Sequence[Tensor]) -> list[Tensor]:
        """Of each layer, with its adapter's `low @ up.T`."""
        rounded, outputs = self.kernels.rounded_rows(x, self.rotation), []
        for layer, low, up in zip(layers, lows, ups, strict=True):
            weight = self.kernels.rounded_weight(layer, self.rotation, self.scales[layer], transposed=False)
            output = self.kernels.product(rounded, weight, low, up)
            outputs.append(output if layer.bias is None else output.add_(layer.bias))
        return outputs

    def input_gradient(
        self, d_outputs: Sequence[Tensor], layers: list[Any], d_lows: Sequence[Tensor], downs: Sequence[Tensor]
    ) -> Tensor | None:
        """Summed over the layers, each with its adapter's `d_low @ down`."""
        d_x = None
        for d_output, layer, d_low, down in zip(d_outputs, layers, d_lows, downs, strict=True):
            rounded = self.kernels.rounded_rows(d_output, self.rotation)
            weight = self.kernels.rounded_weight(layer, self.rotation, self.transposed_scales[layer], transposed=True)
            d_x = self.kernels.product(rounded, weight, d_low, down.T, onto=d_x)
        return d_x
