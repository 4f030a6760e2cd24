"""What a node has, for `fab doctor`."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

from .environments import activation
from .protocol.errors import HerdError
from .protocol.replies import NodeFacts
from .system import gpus


def gather(root: Path) -> NodeFacts:
    facts: NodeFacts = {
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "disk_free_bytes": shutil.disk_usage(root).free,
        "nvcc": None,
        "gpus": [],
    }
    nvcc = shutil.which("nvcc", path=activation.host_path(root))
    if nvcc:
        facts["nvcc"] = _find(r"release ([\d.]+)", subprocess.run([nvcc, "-V"], capture_output=True, text=True).stdout)
    try:
        cards = gpus.installed()
        if cards:
            facts["gpus"], facts["occupants"] = [card.record for card in cards], gpus.occupants(cards)
            facts["cuda"] = _find(r"CUDA Version: ([\d.]+)", gpus.smi())
    except HerdError as refusal:
        facts["driver_fault"] = [refusal.cause, refusal.remedy]
    return facts


def _find(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text)
    return found[1] if found else None
