"""Optimisers that keep all weights in one fp32 tensor, so that an update or an all-reduce is one operation."""

from itertools import accumulate

import torch
from torch import Tensor, nn

ROW = 1024


class FlatOptimizer(nn.Module):
    """The base class. Each trainable parameter fills whole rows of `weights`, padded with zeros.

    The model's matrices become views of a copy in the precision of training. Its vectors (biases and
    norms) stay in fp32.
    """

    weights: Tensor

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.rows = [-(-parameter.numel() // ROW) for parameter in self.named.values()]
        self.starts = list(accumulate(self.rows[:-1], initial=0))
        device = next(model.parameters()).device
        self.register_buffer("weights", torch.zeros(sum(self.rows), ROW, device=device))
        self.gradient = torch.zeros_like(self.weights)
        self.working = self.weights.to(dtype)
        self.is_matrix = torch.tensor([p.dim() > 1 for p in self.named.values()], device=device)
        self.owner = torch.repeat_interleave(torch.tensor(self.rows, device=device))  # of each row
        for parameter, exact, rounded in zip(
            self.named.values(), self.views(self.weights), self.views(self.working), strict=True
        ):
            exact.copy_(parameter.data)
            parameter.data = rounded if parameter.dim() > 1 else exact
        self.publish()

    def views(self, flat: Tensor) -> list[Tensor]:
        """The part of `flat` that belongs to each parameter, in the parameter's shape and layout."""
        return [
            flat.as_strided(parameter.shape, parameter.stride(), start * ROW)
            for parameter, start in zip(self.named.values(), self.starts, strict=True)
        ]

    def exact_weights(self) -> dict[str, Tensor]:
        """The trainable parameters in fp32, not copied."""
        return dict(zip(self.named, self.views(self.weights), strict=True))

    def publish(self) -> None:
        """Bring the model's matrices up to date with `weights`."""
        if self.working.dtype != self.weights.dtype:
            self.working.copy_(self.weights)

    def forward(self, factor: Tensor, lr: Tensor) -> None:
        """Update `weights` from `gradient * factor`, then publish them."""
        raise NotImplementedError


class AdamW(FlatOptimizer):
    """AdamW (Loshchilov and Hutter, 2019). Biases and norms are not decayed."""

    mean: Tensor
    variance: Tensor
    updates: Tensor

    def __init__(self, model: nn.Module, dtype: torch.dtype, betas: tuple[float, float], weight_decay: float) -> None:
        super().__init__(model, dtype)
        self.register_buffer("mean", torch.zeros_like(self.weights))
        self.register_buffer("variance", torch.zeros_like(self.weights))
        self.register_buffer("updates", self.weights.new_zeros(()))
        self.betas, self.decay = betas, weight_decay * self.is_matrix[self.owner, None]

    def forward(self, factor: Tensor, lr: Tensor) -> None:
        beta1, beta2 = self.betas
        gradient = self.gradient * factor
        self.updates.add_(1)
        self.mean.lerp_(gradient, 1 - beta1)
        self.variance.lerp_(gradient.square_(), 1 - beta2)
        spread = (self.variance / (1 - beta2**self.updates)).sqrt_().add_(1e-8)
        self.weights.mul_(1 - lr * self.decay).addcdiv_(self.mean, spread.mul_((beta1**self.updates - 1) / lr))
        self.publish()
