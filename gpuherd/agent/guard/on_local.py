"""The guard of a `local` node. Stopping the node is ending the processes that carry its marker, and no more."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Callable
from urllib.parse import urlsplit

from ..jobs import batches
from ..jobs.queue import unfinished
from ..protocol import manifest
from ..protocol.budget import PLATFORMS
from ..protocol.errors import HerdError
from ..protocol.records import GRACE
from ..store.mirror import Mirror
from ..store.objects import Folder
from ..system import disk, local_node, processes
from ..system.local_node import processes_of, sshd_of
from .activity import Activity
from .ledger_copies import COPIES_FILE, LedgerCopies
from .ledgers import LedgerWriter
from .loop import SHUTDOWN, Guard, NodeStop, end_jobs, within
from .own_login import OwnLogin
from .vacancies import Vacancies

_SILENT_SECONDS = 20
_STANDBY = f"""
until read -rt {_SILENT_SECONDS}; status=$?; [ $status != 0 ]; do :; done
[ $status = 1 ] || kill -9 $PPID
exec "$0" -ISc "$SUCCESSOR" "$@" </dev/null
"""
_SUCCESSOR = """
import sys
sys.path.append(sys.argv[1])
from agent.guard.on_local import take_over
take_over(*sys.argv[2:])
"""
_UNGUARDED = NodeStop("unguarded", "The node's guard could not keep the books, so nothing capped the bill.", GRACE)


def mirror_of(folder: Path, store: Path) -> Mirror:
    key = b""
    with contextlib.suppress(OSError):
        key = (folder / "host_key.pub").read_bytes()
    machine = f"{folder.name}-{manifest.digest(key)[:8]}"
    return Mirror(Folder(store), folder / "home" / ".gpuherd", folder.name, machine, {"folder": str(store)})


def _spot_notice() -> Callable[[], object] | None:
    """A way to ask for a spot notice. Only a pretend metadata service on loopback is ever asked."""
    if urlsplit(os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT", "")).hostname != "127.0.0.1":
        return None
    from ..store.aws_client import metadata

    return lambda: metadata("spot/instance-action")


class _Standby:
    """What systemd is to an EC2 node: a shell that becomes the next guard when this one stops writing to it."""

    def __init__(self, folder: Path, store: str) -> None:
        self._command = ["bash", "-c", _STANDBY, sys.executable, str(Path(__file__).parents[2]), str(folder), store]
        self._lock, self._shell = threading.Lock(), self._start()
        threading.Thread(target=self._reassure, daemon=True).start()

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(self._command, stdin=subprocess.PIPE, env={**os.environ, "SUCCESSOR": _SUCCESSOR})

    def _reassure(self) -> None:
        while True:
            time.sleep(1)
            with self._lock, contextlib.suppress(OSError):
                if self._shell.poll() is not None:
                    self._shell = self._start()
                assert self._shell.stdin
                os.write(self._shell.stdin.fileno(), b"\n")

    def dismiss(self) -> None:
        self._lock.acquire()
        self._shell.kill()
        self._shell.wait()


def take_over(node_folder: str, store: str) -> None:
    """As `main`, unless the client has started a guard meanwhile."""
    folder = Path(node_folder)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    for _ in range(20):  # A guard that has just been killed may still hold the lock.
        if lock := disk.try_lock(folder / "guard.lock"):
            with lock:
                main(node_folder, store)
        time.sleep(0.05)


def main(node_folder: str, store: str) -> None:
    folder = Path(node_folder)
    mirror, copies = mirror_of(folder, Path(store)), LedgerCopies(folder / COPIES_FILE)
    standby = _Standby(folder, store)
    with contextlib.suppress(OSError):
        local_node.record(folder / "guard.json", os.getpid())
    try:
        stop = _guard(folder, mirror, copies)
    except Exception:
        with contextlib.suppress(OSError):
            traceback.print_exc()
        stop = _UNGUARDED if copies.limits.get("hourly_usd", True) else None
        if stop:
            within(GRACE + 2, lambda: end_jobs(mirror.root, _UNGUARDED, GRACE))
    standby.dismiss()
    if stop:
        processes.kill_all(lambda: processes_of(folder))
        if stop.cause == "spot" and copies.limits["spot"]:  # As on AWS, the disk goes with the node.
            disk.remove(folder)
    os._exit(0)  # A late upload must not hold it up.


def _is_abandoned(folder: Path, root: Path) -> bool:
    """Whether the node has neither sshd nor jobs. If so, it gets neither until this process has ended."""
    if sshd_of(folder) or any(unfinished(root)):
        return False
    with contextlib.suppress(OSError):  # The folder is gone, or the disk is full.
        if not (lock := disk.try_lock(folder / local_node.POWER_LOCK)):
            return False
        with lock:
            if sshd_of(folder):
                return False
            batches.pause(root)
            if any(unfinished(root)):
                return False
            os.dup(lock.fileno())  # Never closed, so the lock is held until the guard exits.
    return True


def _guard(folder: Path, mirror: Mirror, copies: LedgerCopies) -> NodeStop | None:
    began = disk.read_json(folder / "sshd.json").get("began") or time.monotonic()

    def open_books() -> LedgerWriter:
        names = mirror.node, mirror.machine, str(began)
        books = LedgerWriter(mirror.store, *names, lambda: time.monotonic() - began, None, copies)
        books.look()
        return books

    try:
        accountant = open_books()
    except (HerdError, OSError):
        time.sleep(PLATFORMS["local"].poll + 1)  # By then the other nodes have written their ledgers anew.
        accountant = open_books()
    activity = Activity(mirror.root, lambda: [process.pid for process in processes_of(folder)])
    login = OwnLogin(
        disk.read_json(folder / "sshd.json").get("port", 0), folder / "host_key.pub", folder / "authorized_keys"
    )
    Vacancies(accountant, mirror.root, "127.0.0.1", "127.0.0.1", login).watch(1)
    guard = Guard(mirror.root, accountant, activity, mirror, _spot_notice())
    stop = guard.run(finished=lambda: _is_abandoned(folder, mirror.root))
    if folder.exists():
        guard.wind_down(stop or SHUTDOWN)
    return stop
