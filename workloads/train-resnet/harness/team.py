"""The processes that train one model, their hardware, and how they agree. They share no disk."""

import multiprocessing
import os
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Card:
    name: str = "CPU"
    uuid: str = ""
    generation: int = 0  # the major compute capability: 7 for a T4, 8 for an A10G, 9 for an H100


def pick_device() -> torch.device:
    if torch.cuda.is_available():
        index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if index >= count:
            sys.exit(f"This node has more processes than its {count} GPU(s). Use --nproc-per-node={count}.")
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    if os.environ.get("GPUS_PER_NODE", "") not in ("", "0"):
        sys.exit(
            f"This node has a GPU, but torch {torch.__version__} cannot use it and would train on the CPU. "
            "Check nvidia-smi, then put a torch build that suits the driver in requirements.txt."
        )
    return torch.device("cpu")


def pick_precision(cards: list[Card]) -> str:
    """One for the whole team. Not is_bf16_supported(): that says yes on a T4, which only emulates bf16."""
    oldest = min(card.generation for card in cards)
    return "bf16" if oldest >= 8 else "fp16" if oldest else "fp32"


class Team:
    def __init__(self) -> None:
        self.device, card = pick_device(), Card()
        if self.device.type == "cuda":
            found = torch.cuda.get_device_properties(self.device)
            card = Card(found.name, str(found.uuid), found.major)
        self.rank, self.world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.leads, self.leads_node = self.rank == 0, os.environ.get("LOCAL_RANK", "0") == "0"
        if self.world > 1:
            dist.init_process_group("gloo", timeout=timedelta(hours=2))  # a peer may be preparing data
        self.cards = self.gather(card)
        self.on_gpus = all(card.uuid for card in self.cards)
        # NCCL needs a GPU for each process, which local nodes that share a card do not have.
        use_nccl = self.on_gpus and 1 < len({card.uuid for card in self.cards}) == self.world
        self.tensors = dist.new_group(backend="nccl") if use_nccl else None

    def gather(self, mine: T) -> list[T]:
        everyone: list[Any] = [mine] * self.world
        if self.world > 1:
            dist.all_gather_object(everyone, mine)
        return everyone

    def sum(self, *values: float) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        if self.world > 1:
            dist.all_reduce(totals)
        return totals.tolist()

    def add_up(self, tensor: torch.Tensor) -> None:
        if self.world > 1:
            dist.all_reduce(tensor, group=self.tensors)
            if tensor.is_cuda:
                torch.cuda.synchronize()

    def copy_from_leader(self, *tensors: torch.Tensor) -> None:
        if self.world > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0, group=self.tensors)

    def say(self, message: str) -> None:
        if self.leads_node:
            print(message, flush=True)

    def leave(self, status: int) -> NoReturn:
        """Exit together: a node that exits early would get its peers stopped while they write."""
        self.sum(0)
        dist.destroy_process_group()
        for loader in multiprocessing.active_children():
            loader.terminate()
        sys.stdout.flush()
        # Gloo's threads may still be freeing tensors, and abort the process if Python shuts down under them.
        os._exit(status)
