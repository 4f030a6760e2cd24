"""What a process has used, and the least load that counts as work."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from . import processes

CORES = 0.1
BYTES_A_SECOND = 50_000
GPU_PERCENT = 5
_TICKS = os.sysconf("SC_CLK_TCK")
_KERNEL_THREAD = 0x00200000
_PSEUDO_TERMINALS = 136


class ProcessLoad(NamedTuple):
    seconds: float = 0
    """Of CPU, with that of the children that it has waited for."""
    moved: int = 0
    """The bytes that it has written, and read from a disk."""
    terminal: int | None = None
    parent: int = 0


def is_agent(pid: int) -> bool:
    return b"\0gpuherd-agent\0" in processes.read(pid, "cmdline")


def usage(pid: int) -> ProcessLoad | None:
    """None for what runs on an idle node too: the kernel's threads, and the agent with its telemetry."""
    fields = processes.read(pid, "stat").rpartition(b")")[2].split()
    if not fields or int(fields[6]) & _KERNEL_THREAD or is_agent(pid):
        return None
    moved = sum(map(int, re.findall(rb"(?m)^(?:wchar|read_bytes): (\d+)", processes.read(pid, "io"))))
    device = int(fields[4])
    terminal = os.minor(device) if os.major(device) == _PSEUDO_TERMINALS else None
    return ProcessLoad(sum(map(int, fields[11:15])) / _TICKS, moved, terminal, int(fields[1]))
