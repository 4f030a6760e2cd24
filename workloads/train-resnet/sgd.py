"""SGD with Nesterov momentum, on flat weights. Biases and norms are not decayed."""

import torch
from harness.optimizers import FlatOptimizer
from torch import Tensor, nn

MOMENTUM = 0.9


class Sgd(FlatOptimizer):
    velocity: Tensor

    def __init__(self, model: nn.Module, dtype: torch.dtype, weight_decay: float) -> None:
        super().__init__(model, dtype)
        self.register_buffer("velocity", torch.zeros_like(self.weights))
        self.decay = weight_decay * self.is_matrix[self.owner, None]

    def forward(self, factor: Tensor, lr: Tensor) -> None:
        gradient = self.gradient * factor + self.weights * self.decay
        self.velocity.mul_(MOMENTUM).add_(gradient)
        self.weights.sub_(lr * (gradient + MOMENTUM * self.velocity))
        self.publish()
