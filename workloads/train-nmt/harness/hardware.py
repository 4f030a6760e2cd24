"""The device that this process trains on, and the precision that suits a set of devices."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

from .errors import UserError

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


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


def pick_precision(asked: str, everyone: list[Hardware], bf16_on_cpu: bool = False) -> str:
    """One precision for all processes, since gradients with and without loss scaling cannot be averaged."""
    if asked != "auto":
        return asked
    on_gpus = all(hardware.gpu_id for hardware in everyone)
    if all(hardware.native_bf16 for hardware in everyone) and (on_gpus or bf16_on_cpu):
        return "bf16"
    return "fp16" if on_gpus else "fp32"


def runs_triton(weight: torch.Tensor) -> bool:
    """Whether a workload's own kernels suit a model with this matrix: 16 bits, on a card from Ampere on."""
    if not weight.is_cuda or weight.element_size() != 2 or torch.cuda.get_device_capability() < (8, 0):
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # this needs a C compiler
    except (ImportError, RuntimeError, subprocess.CalledProcessError):
        return False
    return True


def free_gpu_memory() -> int:
    """Bytes that this process may still allocate."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return min(free, int(total * torch.cuda.get_per_process_memory_fraction()) - torch.cuda.memory_reserved())
