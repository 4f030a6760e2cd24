"""The processes that train one model: their hardware, and how they agree. They share no disk."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist
from settings import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Hardware:
    name: str
    gpu_id: str  # empty on a CPU
    native_bf16: bool


def pick_device() -> torch.device:
    if torch.cuda.is_available():
        index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if index >= count:
            raise UserError(f"This node has more processes than its {count} GPU(s). Use --nproc-per-node={count}.")
        return torch.device("cuda", index)
    if os.environ.get("GPUS_PER_NODE", "") not in ("", "0"):
        cause = (
            f"needs a working driver for CUDA {torch.version.cuda}. Check nvidia-smi, then update the driver "
            "or put a torch build that suits it in requirements.txt"
            if torch.version.cuda
            else "is a CPU build. Put a CUDA build in requirements.txt"
        )
        raise UserError(f"This node has a GPU but would train on its CPU: torch {torch.__version__} {cause}.")
    return torch.device("cpu")


def describe(device: torch.device) -> Hardware:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        # Not is_bf16_supported(): it says yes on a T4, which only emulates bf16.
        return Hardware(card.name, str(card.uuid), native_bf16=card.major >= 8)
    info = Path("/proc/cpuinfo")
    return Hardware("CPU", "", native_bf16=info.exists() and "avx512_bf16" in info.read_text())


def pick_precision(asked: str, everyone: list[Hardware]) -> str:
    """One precision for all processes, since gradients with and without loss scaling cannot be averaged."""
    if asked != "auto":
        return asked
    if all(hardware.native_bf16 for hardware in everyone):
        return "bf16"
    return "fp16" if all(hardware.gpu_id for hardware in everyone) else "fp32"


class Team:
    def __init__(self) -> None:
        self.device = pick_device()
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        # Decisions travel over Gloo, off the GPU. The wait is long because a peer may be encoding a corpus.
        if "RANK" in os.environ:
            dist.init_process_group("gloo", timeout=timedelta(hours=2))
        else:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.leads = self.rank == 0
        self.leads_node = os.environ.get("LOCAL_RANK", "0") == "0"
        self.hardware = self.gather(describe(self.device))
        self.on_gpus = all(hardware.gpu_id for hardware in self.hardware)
        # NCCL needs a GPU for each process, which local nodes that share a card do not have.
        own_gpus = self.on_gpus and len({hardware.gpu_id for hardware in self.hardware}) == self.world
        self.backend = "nccl" if own_gpus else "gloo"
        self.gradient_group = dist.new_group(backend=self.backend, timeout=timedelta(minutes=10))

    def gather(self, mine: T) -> list[T]:
        everyone: list[Any] = [None] * self.world
        dist.all_gather_object(everyone, mine)
        return everyone

    def from_leader(self, produce: Callable[[], T]) -> T:
        """Run `produce` on rank 0 alone. Everyone gets its result, or its complaint."""
        box: list[Any] = [None]
        if self.leads:
            try:
                box[0] = produce()
            except UserError as error:
                box[0] = error
        if self.world > 1:
            dist.broadcast_object_list(box)
        if isinstance(box[0], UserError):
            raise box[0]
        return cast(T, box[0])

    def sum(self, *values: float) -> list[float]:
        if self.world == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals)
        return totals.tolist()

    def say(self, message: str) -> None:
        if self.leads:
            print(message, flush=True)

    def leave(self, status: int) -> NoReturn:
        """Exit together: a node that exits early would get its peers stopped while they write."""
        self.sum(0)
        dist.destroy_process_group()
        sys.stdout.flush()
        # Gloo's threads may still be freeing tensors, and abort the process if Python shuts down under them.
        os._exit(status)
