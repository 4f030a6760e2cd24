"""LAMB (You et al., 2020): Adam's direction, with each matrix moved by a set share of its own length."""

import torch
from harness.optimizers import FlatOptimizer
from torch import Tensor, nn

BETA1, BETA2, EPSILON, WEIGHT_DECAY = 0.9, 0.999, 1e-6, 0.01


class Lamb(FlatOptimizer):
    """On flat weights the whole update compiles to a few kernels. Biases and norms get plain Adam."""

    mean: Tensor
    variance: Tensor
    updates: Tensor

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__(model, dtype)
        self.register_buffer("mean", torch.zeros_like(self.weights))
        self.register_buffer("variance", torch.zeros_like(self.weights))
        self.register_buffer("updates", self.weights.new_zeros(()))
        self.decay = WEIGHT_DECAY * self.is_matrix[self.owner, None]
        self.lengths = self.owner.bincount()

    def norms(self, flat: Tensor) -> Tensor:
        """Of each parameter. index_add would sum in any order, and the processes would drift apart."""
        squares = torch.linalg.vector_norm(flat, dim=1).square()
        return torch.segment_reduce(squares, "sum", lengths=self.lengths, unsafe=True).sqrt()

    def forward(self, factor: Tensor, lr: Tensor) -> None:
        self.updates.add_(1)
        self.mean.lerp_(self.gradient * factor, 1 - BETA1)
        self.variance.lerp_((self.gradient * factor).square_(), 1 - BETA2)
        spread = (self.variance / (1 - BETA2**self.updates)).sqrt_().add_(EPSILON)
        direction = spread.reciprocal_().mul_(self.mean).div_(1 - BETA1**self.updates)
        direction.addcmul_(self.weights, self.decay)

        length, stride = self.norms(self.weights), self.norms(direction)
        trust = torch.where(self.is_matrix & (length > 0) & (stride > 0), length / stride, 1)
        self.weights.sub_(direction.mul_(lr * trust[self.owner, None]))
        self.publish()
