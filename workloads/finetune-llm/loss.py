"""Cross-entropy from the final hidden states, for a few tokens at a time, since their logits are large."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

# From some hidden states and their labels: the summed loss, and its gradient if one is asked for.
Scorer = Callable[[Tensor, Tensor, bool], tuple[Tensor, Tensor | None]]


def logits_of(model: Any, states: Tensor) -> Tensor:
    """With the scale or the soft cap that some models put after their last layer."""
    config = model.config.get_text_config()
    logits: Tensor = model.get_output_embeddings()(states)
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        logits = logits * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


def summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.float(), labels, reduction="sum")


def plain_score(model: Any, states: Tensor, labels: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
    with torch.set_grad_enabled(with_gradient):
        states = states.detach().requires_grad_(with_gradient)
        loss = summed_loss(logits_of(model, states), labels)
    return loss.detach(), torch.autograd.grad(loss, states)[0] if with_gradient else None


def fused_score(
    kernels: ModuleType, weight: Tensor, states: Tensor, labels: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    logits = states @ weight.T
    loss = kernels.cross_entropy(logits, labels)
    return loss, logits @ weight if with_gradient else None


class ChunkedLoss(torch.autograd.Function):
    """The gradient of each chunk is taken at once, so that its logits need not be kept."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, labels: Tensor, score: Scorer, chunk_tokens: int) -> Tensor:
        count, with_gradient = math.ceil(len(states) / chunk_tokens), ctx.needs_input_grad[0]
        chunks = zip(states.chunk(count), labels.chunk(count), strict=True)
        losses, gradients = zip(*(score(*chunk, with_gradient) for chunk in chunks), strict=True)
        if with_gradient:
            ctx.save_for_backward(torch.cat(gradients))
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return (gradient.float() * d_loss).to(gradient.dtype), None, None, None
