"""Signals for a script on Slurm, and for the tasks that it has started with srun.

srun answers SIGTERM by killing its tasks on the spot. So Slurm is asked to signal them, and srun is left alone until
they have ended.
"""

from __future__ import annotations

import contextlib
import signal
from typing import Iterator

from ..system import processes
from ..system.processes import Process


def signal_for_shell(option: str) -> int | None:
    """The signal of a `--signal` like `B:USR1@60`. Without the `B`, Slurm sends it to the tasks instead."""
    flags, _, name = option.upper().partition("@")[0].rpartition(":")
    known = {key: int(each) for each in signal.Signals for key in (each.name, each.name[3:], str(each.value))}
    number = known.get(name) if "B" in flags else None
    return None if number in (signal.SIGKILL, signal.SIGSTOP) else number


def running(marker: str) -> list[Process]:
    """The srun processes of a job."""
    return [each for each in processes.family(marker) if processes.read(each.pid, "comm").strip() == b"srun"]


@contextlib.contextmanager
def callers_held(marker: str, sruns: list[Process]) -> Iterator[None]:
    """Keep the script from going on to its next command. It gets SIGTERM afterwards."""
    table = {each.pid: each for each in processes.family(marker)}
    callers: set[Process] = set()
    for process in sruns:
        while process.parent in table:
            process = table[process.parent]
            callers.add(process)
    callers.difference_update(sruns)
    processes.send(callers, signal.SIGSTOP)
    try:
        yield
    finally:
        processes.send(callers, signal.SIGTERM)
        processes.send(callers, signal.SIGCONT)
