"""Run a Pulumi update so that it leaves no lock behind, and is stopped by none whose process has died."""

import getpass
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuherd.agent.protocol.advice import pulumi
from gpuherd.agent.protocol.manifest import digest
from gpuherd.agent.system import disk, processes
from gpuherd.core.home import home_folder
from gpuherd.core.programs import find_program
from gpuherd.core.pulumi_state import Locked, current_login, pulumi_environment, state_folder

_LOCKED = re.compile(r"the stack is currently locked|Another update is currently in progress")
_HOLDER = re.compile(r"created by (\S+)@(\S+) \(pid (\d+)\)")


def _is_dead(user: str, host: str, pid: int) -> bool:
    """Only of our own processes can that be known."""
    if (user, host) != (getpass.getuser(), socket.gethostname()):
        return False
    try:
        if sys.platform == "linux":  # After a restart, another program may have the number.
            return not (processes.inspect(pid) and b"pulumi" in Path(f"/proc/{pid}/cmdline").read_bytes())
        os.kill(pid, 0)
    except (FileNotFoundError, ProcessLookupError):
        return True
    except OSError:
        pass
    return False


def _locks(state: Path, name: str) -> Iterator[tuple[Path, bool]]:
    """The lock files of the stacks of that name, or with none of all, each with whether its holder is dead."""
    for path in state.glob(".pulumi/locks/**/*.json"):
        if name.rpartition("/")[2] in ("", path.parent.name):
            try:
                lock = json.loads(path.read_bytes())
                yield path, _is_dead(lock["username"], lock["hostname"], lock["pid"])
            except (OSError, ValueError, KeyError, TypeError):
                yield path, False


def may_be_updating(login: str, folder: Path, name: str) -> bool:
    """False only if the state is in local files, where the locks can be seen."""
    state = state_folder(login, folder)
    return not state or not all(dead for _, dead in _locks(state, name))


def clear_dead(folder: Path, name: str) -> None:
    """Where the state is in local files. Each lock is a file of its own, so a live one is never touched."""
    if not (state := state_folder(current_login(folder), folder)):
        return
    for path in [path for path, dead in _locks(state, name) if dead]:
        # Pulumi rewrites these in place, and cannot open a stack if it was killed with one of them empty.
        for sidecar in _folder_of_stacks(state, path).glob(f"{path.parent.name}.json*.attrs"):
            with suppress(OSError):
                if not sidecar.stat().st_size:
                    sidecar.unlink()
        for file in (path, Path(f"{path}.attrs")):
            file.unlink(missing_ok=True)


def _folder_of_stacks(state: Path, lock: Path) -> Path:
    """Where the state of a lock's project is. A lock is in `organization/PROJECT/STACK`, or in old state `STACK`."""
    project = lock.relative_to(state / ".pulumi/locks").parts[1:-2]
    return state.joinpath(".pulumi/stacks", *project)


def _all_dead(complaint: str) -> bool:
    holders = _HOLDER.findall(complaint)
    return bool(holders) and all(_is_dead(user, host, int(pid)) for user, host, pid in holders)


@contextmanager
def _ctrl_c_put_off() -> Iterator[None]:
    """Pulumi gets it from the terminal too, and needs its output read while it finishes the steps under way."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    pressed: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if pressed:
            raise KeyboardInterrupt


def update(folder: Path, name: str, attempt: Callable[[], str]) -> str:
    """`attempt` runs Pulumi on the stack of that name, and returns its complaint or nothing, as this does."""

    def once() -> str:
        clear_dead(folder, name)
        with _ctrl_c_put_off():
            try:
                return attempt()
            finally:
                clear_dead(folder, name)

    complaint = once()
    if _all_dead(complaint):  # In a bucket, where all that Pulumi offers is to delete every lock.
        with disk.locked(home_folder("cache", "pulumi-cancel") / digest(os.fsencode(f"{folder.resolve()} {name}"))):
            if _all_dead(complaint := once()):  # Or another fab has just done so, and holds the lock now.
                cancel = [find_program("pulumi"), "--non-interactive", "cancel", "--yes", f"--stack={name}"]
                subprocess.run(cancel, cwd=folder, env=pulumi_environment(), capture_output=True)
                complaint = once()
    if _LOCKED.search(complaint):
        holders = ", ".join({f"{user}@{host} (pid {pid})" for user, host, pid in _HOLDER.findall(complaint)})
        raise Locked(
            f"The stack is locked by {holders or 'another update'}, which may still be at work.",
            f"Wait for it. If you know that it has ended, run: {pulumi('cancel', stack=name)}",
        )
    return complaint
