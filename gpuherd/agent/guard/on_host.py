"""The guard of one of the user's own hosts. It lives only while there are jobs, and ends nothing but those."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from ..jobs.queue import unfinished
from ..protocol import budget, store_keys
from ..protocol.advice import reconfigure
from ..protocol.errors import HerdError
from ..protocol.frames import Message
from ..store import objects
from ..system import disk, process_runner, processes
from .ledger_copies import COPIES_FILE, LedgerCopies
from .ledgers import LedgerWriter, read_ledgers, read_limits


def store_of(root: Path) -> objects.Folder:
    return objects.Folder(root / "guard")


def ledgers(root: Path) -> list[tuple[Message, float]]:
    found = read_ledgers(store_of(root), copies=LedgerCopies(root / COPIES_FILE))
    return [(entry.ledger._asdict(), entry.age) for entry in found.values()]


def limits_in(root: Path) -> budget.Limits | None:
    """Those that came with the last job. None if none have."""
    store = store_of(root)
    return None if store.get(store_keys.LIMITS) is None else read_limits(store)


def can_pay(root: Path) -> bool:
    """Whether the host's part of the budget lets a job that starts now do anything before it has to stop."""
    limits = read_limits(store_of(root))
    if not limits.capped:
        return True
    entries = read_ledgers(store_of(root), copies=LedgerCopies(root / COPIES_FILE))
    return budget.worth_starting(limits, list(entries.values()))


def check_budget(root: Path) -> None:
    if not can_pay(root):
        raise HerdError(
            "No job can start: this host's part of the budget is used up.",
            f"Raise it with: {reconfigure('budget', 'DOLLARS')}",
            "budget",
        )


def has_hook(root: Path) -> bool:
    return store_of(root).get(store_keys.NOTIFY) is not None


def ensure(root: Path, node: str) -> None:
    """Start a guard, unless one is on duty."""
    if lock := disk.try_lock(root / "guard.lock"):
        lock.close()
        _start_if_needed(root, node)


def notify(root: Path) -> None:
    """Tell the hook what it has not heard yet."""
    from .notifications import Notifier

    Notifier(store_of(root), root, "node0").finish()


def set_limits(root: Path, limits: Message) -> None:
    limits, store = dict(limits), store_of(root)
    hook = limits.pop("notify", None)
    if hook:
        store.path.mkdir(exist_ok=True)
        store.path.chmod(0o700)
        objects.write(store, store_keys.NOTIFY, hook)
    else:
        store.delete(store_keys.NOTIFY)
    keep_limits(root, limits)


def keep_limits(root: Path, limits: Message) -> None:
    """As `set_limits`, but the hook stays as it is."""
    if objects.read(store_of(root), store_keys.LIMITS) != limits:
        objects.write(store_of(root), store_keys.LIMITS, limits)


def _start_if_needed(root: Path, node: str) -> None:
    limits = objects.read(store_of(root), store_keys.LIMITS)
    if limits.get("idle_timeout") or limits.get("hourly_usd") or has_hook(root):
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

    notifier = Notifier(store_of(root), root, node)
    with contextlib.ExitStack() as at_last, disk.locked(root / "guard.lock"):
        at_last.callback(notifier.finish)
        if not any(unfinished(root)):
            return
        began, copies = time.monotonic(), LedgerCopies(root / COPIES_FILE)
        accountant = LedgerWriter(
            store_of(root), node, node, str(began), lambda: time.monotonic() - began, None, copies
        )
        guard = Guard(root, accountant, Activity(root, own), notifier=notifier)
        stop = guard.run(finished=lambda: not any(unfinished(root)))
        if stop:
            guard.wind_down(stop)
        else:
            guard.close("", "")
