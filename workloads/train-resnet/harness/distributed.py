"""The processes that train one model, and how they agree. They share no disk."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from .errors import UserError
from .hardware import describe, pick_device
from .options import Options

T = TypeVar("T")


class World:
    """All ranks, as this one sees them. Decisions travel over Gloo, and tensors over NCCL where they can."""

    def __init__(self, options: Options) -> None:
        torch.set_flush_denormal(True)  # they slow a CPU down many times over
        self.device = pick_device()
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.rank, self.size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.is_main, self.is_node_main = self.rank == 0, os.environ.get("LOCAL_RANK", "0") == "0"
        # With EXCHANGE set, one process takes the path of several, which shows what that path costs.
        self.distributed = self.size > 1 or options.exchange != "auto"
        if self.size > 1:
            dist.init_process_group("gloo", timeout=timedelta(hours=2))  # a peer may be preparing data
        elif self.distributed:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
        self.hardware = self.gather(describe(self.device))
        self.on_gpus = all(hardware.gpu_id for hardware in self.hardware)
        # NCCL needs a GPU for each process, which local nodes that share a card do not have.
        own_gpus = self.on_gpus and len({hardware.gpu_id for hardware in self.hardware}) == self.size
        self.backend = "nccl" if own_gpus else "gloo"
        self.group = dist.new_group(backend=self.backend, timeout=timedelta(minutes=30)) if self.distributed else None

    def gather(self, mine: T) -> list[T]:
        everyone: list[Any] = [mine] * self.size
        if self.size > 1:
            dist.all_gather_object(everyone, mine)
        return everyone

    def from_main(self, produce: Callable[[], T]) -> T:
        """Run `produce` on rank 0 alone. Every rank gets its result, or its complaint."""
        box: list[Any] = [None]
        if self.is_main:
            try:
                box[0] = produce()
            except UserError as error:
                box[0] = error
        if self.size > 1:
            dist.broadcast_object_list(box)
        if isinstance(box[0], UserError):
            raise box[0]
        return cast(T, box[0])

    def sum(self, *values: float) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        if self.distributed:
            dist.all_reduce(totals)
        return totals.tolist()

    def barrier(self) -> None:
        self.sum(0)

    def broadcast(self, *tensors: torch.Tensor) -> None:
        if self.distributed:
            for tensor in tensors:
                dist.broadcast(tensor, 0, group=self.group)

    def print(self, message: str) -> None:
        """Once in each node's log."""
        if self.is_node_main:
            print(message, flush=True)

    def exit(self, status: int) -> None:
        """End together: a node that exits early would get its peers stopped while they write."""
        if self.distributed:
            self.barrier()
            dist.destroy_process_group()
            for loader in multiprocessing.active_children():
                loader.terminate()
            sys.stdout.flush()
            # Gloo's threads may still be freeing tensors, and abort the process if Python shuts down under them.
            os._exit(status)
        if status:
            sys.exit(status)
