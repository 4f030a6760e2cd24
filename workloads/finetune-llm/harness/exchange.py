"""The ways in which ranks keep one model: all-reduce, PowerSGD, or local steps with averaging."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

from .distributed import World
from .link import Plan
from .optimizers import FlatOptimizer

POWERSGD_RANK = 4


class Exchange:
    """The base class, which sends nothing: all that a lone process needs."""

    def __init__(self, world: World, optimizer: FlatOptimizer) -> None:
        self.world, self.optimizer = world, optimizer

    def send(self, bucket: Tensor, ready: torch.cuda.Event | None) -> None:
        """Start on a part of the gradient. On a GPU it is complete only once `ready` has passed."""

    def receive(self) -> int:
        """Finish the gradient, and return the number of ranks whose sum it now holds."""
        return 1

    def average_weights(self) -> None:
        """Make the ranks' weights equal, if this method lets them differ."""

    def forget(self) -> None:
        """Drop whatever an overflowed gradient has left behind."""


class AllReduce(Exchange):
    """Sums each bucket while the backward pass goes on.

    The collectives stay outside the CUDA graph and follow its events on a stream of their own, so one
    path serves NCCL and Gloo, compiled or not.
    """

    def __init__(self, world: World, optimizer: FlatOptimizer, dtype: torch.dtype) -> None:
        super().__init__(world, optimizer)
        self.dtype = dtype
        self.stream = torch.cuda.Stream() if world.device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self.under_way: list[tuple[Tensor, Tensor, Any]] = []

    def send(self, bucket: Tensor, ready: torch.cuda.Event | None) -> None:
        with torch.cuda.stream(self.stream):
            if ready:
                ready.wait()
            sent = bucket.to(self.dtype)
            self.under_way.append((bucket, sent, dist.all_reduce(sent, group=self.world.group, async_op=True)))

    def receive(self) -> int:
        for bucket, sent, work in self.under_way:
            work.wait()
            if sent is not bucket:
                bucket.copy_(sent)
        self.under_way.clear()
        return self.world.size


@dataclass
class WholeGradient:
    """The flat gradient, with the methods of DDP's GradBucket that PyTorch's hooks call."""

    optimizer: FlatOptimizer

    def buffer(self) -> Tensor:
        return self.optimizer.gradient.view(-1)

    def gradients(self) -> list[Tensor]:
        views = self.optimizer.views(self.optimizer.gradient)
        return [view.as_strided((len(view), view[0].numel()), (view[0].numel(), 1)) for view in views]

    def index(self) -> int:
        return 0

    def is_last(self) -> bool:
        return True


class PowerSgd(Exchange):
    """PyTorch's PowerSGD hook (Vogels et al., 2019): two thin factors of each matrix, with error feedback."""

    def __init__(self, world: World, optimizer: FlatOptimizer) -> None:
        super().__init__(world, optimizer)
        self.forget()

    @staticmethod
    def share_sent(optimizer: FlatOptimizer) -> float:
        matrices = WholeGradient(optimizer).gradients()
        return sum(min(m.numel(), POWERSGD_RANK * sum(m.shape)) for m in matrices) / optimizer.gradient.numel()

    def receive(self) -> int:
        bucket: Any = WholeGradient(self.optimizer)
        powerSGD_hook(self.state, bucket).wait()
        return 1  # the hook gives the mean

    def forget(self) -> None:
        self.state = PowerSGDState(
            self.world.group,
            POWERSGD_RANK,
            start_powerSGD_iter=2,
            orthogonalization_epsilon=1e-8,
            batch_tensors_with_same_shape=True,
        )


class LocalSteps(Exchange):
    """Each rank trains its own copy, and now and then all move by the mean of their changes (Stich, 2019)."""

    def __init__(self, world: World, optimizer: FlatOptimizer) -> None:
        super().__init__(world, optimizer)
        self.agreed = optimizer.weights.clone()

    def average_weights(self) -> None:
        weights = self.optimizer.weights
        change = weights.sub_(self.agreed).bfloat16()  # 16 bits would blur the weights, but suit their change
        dist.all_reduce(change, group=self.world.group)
        weights.copy_(self.agreed.add_(change, alpha=1 / self.world.size))
        self.optimizer.publish()


def make_exchange(plan: Plan, world: World, optimizer: FlatOptimizer) -> Exchange:
    if plan.method == "powersgd":
        return PowerSgd(world, optimizer)
    if plan.method == "local":
        return LocalSteps(world, optimizer)
    return AllReduce(world, optimizer, torch.float32 if plan.method == "fp32" else torch.bfloat16)
