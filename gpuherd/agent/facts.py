"""What a node has, for `fab doctor`."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

from .dispatch import older_release
from .environments import activation
from .protocol.errors import HerdError, VersionError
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
    facts["ends_jobs"] = _kills_at_logout()
    try:
        older_release.check(root)
    except VersionError as refusal:
        facts["older_release"] = [refusal.cause, refusal.remedy]
    nvcc = shutil.which("nvcc", path=activation.host_path(root))
    if nvcc:
        facts["nvcc"] = _find(r"release ([\d.]+)", subprocess.run([nvcc, "-V"], capture_output=True, text=True).stdout)
    try:
        cards, facts["faults"] = gpus.survey()
        if cards:
            facts["gpus"], facts["occupants"] = [card.record for card in cards], gpus.occupants(cards)
            table = gpus.smi()
            facts["cuda"] = _find(r"CUDA (?:UMD )?Version: ([\d.]+)", table)
            facts["faults"] += re.findall(r"infoROM is corrupted.*", table)
    except HerdError as refusal:
        facts["driver_fault"] = [refusal.cause, refusal.remedy]
    return facts


def _kills_at_logout() -> bool:
    """Whether systemd ends all that a session started, which includes a job's supervisor. It spares root."""
    files = [Path("/etc/systemd/logind.conf"), *sorted(Path("/etc/systemd/logind.conf.d").glob("*.conf"))]
    text = "\n".join(file.read_text(errors="replace") for file in files if os.access(file, os.R_OK))
    settings = re.findall(r"(?m)^\s*KillUserProcesses\s*=\s*(\w+)", text)
    return os.getuid() != 0 and settings[-1:] in (["yes"], ["true"], ["on"], ["1"])


def _find(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text)
    return found[1] if found else None
