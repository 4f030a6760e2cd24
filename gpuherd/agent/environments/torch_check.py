"""Refuse a PyTorch that cannot use the GPU. Or the job would quietly train on the CPU at the price of a GPU."""

from __future__ import annotations

import subprocess
from pathlib import Path

from ..protocol.errors import SetupError
from ..system.gpus import Gpu

_PROGRAM = """
import importlib.util, os, sys
found = importlib.util.find_spec("torch")
if found and found.origin:
    passed, seen = sys.argv[1], "%s %s %s" % (found.origin, os.stat(found.origin).st_mtime, sys.argv[2])
    if not os.path.exists(passed) or open(passed).read() != seen:
        import torch
        print("PyTorch", torch.__version__, "built for CUDA", torch.version.cuda, flush=True)
        ones = torch.ones(1, 1, 4, 4, device="cuda")
        torch.nn.functional.conv2d(ones, ones).item()
        open(passed, "w").write(seen)
"""


def arguments(root: Path, name: str, cards: list[Gpu]) -> list[str]:
    """For the Python that is to be checked. A pass is noted under `name`, so that PyTorch is imported only once."""
    (root / "envs").mkdir(exist_ok=True)
    return ["-c", _PROGRAM, str(root / "envs" / f"{name}.checked"), f"{cards[0].driver} {cards[0].name}"]


def judge(done: subprocess.CompletedProcess[str], cards: list[Gpu]) -> None:
    print(done.stdout + done.stderr if done.returncode else done.stdout, end="", flush=True)
    if done.returncode:
        raise SetupError(
            f"PyTorch cannot use the node's {cards[0].name} (driver {cards[0].driver}), so the job was not started.",
            "Pin a torch built for this driver and card, or put `gpus: 0` in workload.yaml to run on the CPU.",
        )
