"""Decide which of a job's processes get SIGTERM, and when, so that a script can save.

A signal to all of them would kill a DataLoader's workers, a `tee` or a container under the script that is saving.
So the topmost programs that handle SIGTERM get it first. What they have started gets it as an orphan, and what they
run under gets it once they have ended.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
from typing import Callable, Iterable, List

from . import processes
from .processes import Process

Killing = Callable[[List[Process]], object]
"""Is told the processes that a signal is about to end on the spot."""
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}
_WRAPPERS = {"docker", "podman", "docker-init", "tini", "catatonit", "timeout", "uv", "conda", "make"}
_WRAPPERS |= {"starter", "starter-suid", "squashfuse_ll", "squashfuse", "fuse-overlayfs"}  # Apptainer's.
"""These handle SIGTERM only to pass it on, some of them to a whole group, or to take a container's files away."""
_PTRACE_DETACH, _PTRACE_SEIZE, _PTRACE_INTERRUPT = 17, 0x4206, 0x4207


def _name(process: Process) -> str:
    return os.fsdecode(processes.read(process.pid, "comm").strip())


def _is_shell(process: Process) -> bool:
    """Whether a process is a shell, by its program, since a script with a `#!` line has its own name."""
    with contextlib.suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{process.pid}/exe")) in _SHELLS
    return False


def _handles_sigterm(process: Process) -> bool:
    caught = re.search(rb"SigCgt:\s*(\w+)", processes.read(process.pid, "status"))
    return bool(caught and int(caught[1], 16) >> (signal.SIGTERM - 1) & 1) and _name(process) != "pt_data_worker"


def _dies_of_sigterm(process: Process) -> bool:
    masks = re.findall(rb"Sig(?:Cgt|Ign):\s*(\w+)", processes.read(process.pid, "status"))
    return not any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks)


def _under_torchrun(process: Process) -> bool:
    return b"\0TORCHELASTIC_RUN_ID=" in b"\0" + processes.read(process.pid, "environ")


def _reads_a_pipe(process: Process) -> bool:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{process.pid}/fd/0").startswith("pipe:")
    return False


def _ptrace(request: int, process: Process) -> bool:
    return bool(ctypes.CDLL(None).ptrace(request, process.pid, None, None) == 0)


class GracefulStop:
    def __init__(self, family: list[Process], killing: Killing = lambda doomed: None) -> None:
        """Sends the first signals. `family` is the job's processes, a container's included."""
        self._killing = killing
        self._table = {process.pid: process for process in family}
        self._children: dict[int, list[Process]] = {}
        for process in family:
            self._children.setdefault(process.parent, []).append(process)
        self._ranks = {
            process
            for process in filter(_under_torchrun, family)
            if process.parent in self._table and not _under_torchrun(self._table[process.parent])
        }
        self._launchers = {self._table[rank.parent] for rank in self._ranks}
        self._above_ranks = {above for rank in self._ranks for above in self._above(rank)}
        self._savers: list[Process] = []
        others = self._sort([process for process in family if process.parent not in self._table])
        above_savers = {above for saver in self._savers for above in self._above(saver)}
        self._waiting = {
            process
            for process in others
            if process in above_savers | self._launchers or _name(process) in _WRAPPERS or _reads_a_pipe(process)
        }
        self._seen = {process[:2] for process in (*self._savers, *others)}
        # A shell must not go on to its next command, and torchrun must not end the other ranks when the first exits.
        processes.send(filter(_is_shell, self._waiting), signal.SIGSTOP)
        # Tracing halts only its main thread. Another one serves the store that the ranks may need in order to save.
        self._traced = {
            each for each in self._launchers if _ptrace(_PTRACE_SEIZE, each) and _ptrace(_PTRACE_INTERRUPT, each)
        }
        self._unheld = self._launchers - self._traced
        first = [*self._savers, *(process for process in others if process not in self._waiting)]
        self._terminate(sorted(first, key=lambda process: not _is_shell(process)))

    def _terminate(self, chosen: list[Process]) -> None:
        if doomed := list(filter(_dies_of_sigterm, chosen)):
            self._killing(doomed)
        processes.send(chosen, signal.SIGTERM)

    def _above(self, process: Process) -> Iterable[Process]:
        while process.parent in self._table:
            process = self._table[process.parent]
            yield process

    def _sort(self, pending: list[Process]) -> list[Process]:
        """Notes the savers, and returns all that is neither one of them nor started by one."""
        others: list[Process] = []
        for process in pending:
            shell = _is_shell(process)
            passes_on = _name(process) in _WRAPPERS or (process in self._above_ranks and not shell)
            saves = _handles_sigterm(process) and not passes_on
            (self._savers if saves else others).append(process)
            if shell or not saves:  # A trap runs only once the shell's command has ended.
                pending += self._children.get(process.pid, [])
        return others

    @property
    def urgent(self) -> bool:
        """Whether `advance` is in a race with a torchrun that could not be traced, as one in a container."""
        return bool(self._unheld & self._waiting)

    def advance(self, orphans: Iterable[Process] = ()) -> None:
        """Call often, until the job's processes are gone."""
        if self._unheld and not all(map(processes.is_alive, self._ranks)):
            processes.send(self._unheld & self._waiting, signal.SIGSTOP)
            self._unheld = set()
        self._savers = list(filter(processes.is_alive, self._savers))
        done = [process for process in self._waiting if set(self._savers) <= set(self._above(process))]
        self._waiting.difference_update(done)
        fresh = [process for process in orphans if process[:2] not in self._seen]
        self._seen.update(process[:2] for process in fresh)
        self._terminate([*done, *fresh])
        processes.send(done, signal.SIGCONT)
        for process in self._traced - self._waiting:
            if _ptrace(_PTRACE_DETACH, process):  # It fails until the process has come to a halt.
                self._traced.remove(process)
