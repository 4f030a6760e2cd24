"""The guard of one of the user's own hosts. It lives only while there are jobs, and ends nothing but those."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from ..jobs.queue import unfinished
from ..protocol import store_keys
from ..protocol.frames import Message
from ..store import objects
from ..system import disk, process_runner, processes
from .ledger_copies import COPIES_FILE, LedgerCopies
from .ledgers import LedgerWriter, read_ledgers


def _store(root: Path) -> objects.Folder:
    return objects.Folder(root / "guard")


def ledgers(root: Path) -> list[tuple[Message, float]]:
    found = read_ledgers(_store(root), copies=LedgerCopies(root / COPIES_FILE))
    return [(entry.ledger._asdict(), entry.age) for entry in found.values()]


def start(root: Path, node: str, limits: Message) -> None:
    """Call once a job is queued. If a guard is on duty it takes the new limits, and this one waits its turn."""
    set_limits(root, limits)
    _start_if_needed(root, node)


def ensure(root: Path, node: str) -> None:
    """Start a guard, unless one is on duty."""
    if lock := disk.try_lock(root / "guard.lock"):
        lock.close()
        _start_if_needed(root, node)


def notify(root: Path) -> None:
    """Tell the hook what it has not heard yet."""
    from .notifications import Notifier

    Notifier(_store(root), root, "node0").finish()


def set_limits(root: Path, limits: Message) -> None:
    limits, store = dict(limits), _store(root)
    hook = limits.pop("notify", None)
    if hook:
        store.path.mkdir(exist_ok=True)
        store.path.chmod(0o700)
        objects.write(store, store_keys.NOTIFY, hook)
    else:
        store.delete(store_keys.NOTIFY)
    objects.write(store, store_keys.LIMITS, limits)


def _start_if_needed(root: Path, node: str) -> None:
    limits = objects.read(_store(root), store_keys.LIMITS)
    if limits.get("idle_timeout") or limits.get("hourly_usd") or _store(root).get(store_keys.NOTIFY):
        process_runner.detach(lambda: _serve(root, node), [], os.devnull)


def _serve(root: Path, node: str) -> None:
    """The guard is a child of this process, which starts another if it dies."""
    while os.waitpid(process_runner.fork(lambda: _guard(root, node)), 0)[1] and any(unfinished(root)):
        time.sleep(1)


def _guard(root: Path, node: str) -> None:
    from .activity import Activity  # Here, so that a deploy does not wait for them.
    from .loop import Guard
    from .notifications import Notifier

    def own() -> list[int]:
        running = (job for job in unfinished(root) if job.saved_state().get("state") == "running")
        return [process.pid for job in running for process in processes.family(job.marker)]

    notifier = Notifier(_store(root), root, node)
    with contextlib.ExitStack() as at_last, disk.locked(root / "guard.lock"):
        at_last.callback(notifier.finish)
        if not any(unfinished(root)):
            return
        began, copies = time.monotonic(), LedgerCopies(root / COPIES_FILE)
        accountant = LedgerWriter(_store(root), node, node, str(began), lambda: time.monotonic() - began, None, copies)
        guard = Guard(root, accountant, Activity(root, own), notifier=notifier)
        stop = guard.run(finished=lambda: not any(unfinished(root)))
        if stop:
            guard.wind_down(stop)
        else:
            guard.close("", "")
