"""Start the scheduler and a node's worker, each under a parent that starts it again if it is killed."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Callable, Iterable

from ..guard import on_host
from ..jobs import batches
from ..protocol.errors import HerdError, NodeError
from ..protocol.frames import Message
from ..protocol.records import Contact, Secrets
from ..runner import peers
from ..system import disk, process_runner
from .messages import Report
from .scheduler import Scheduler
from .worker import Place, Worker

_QUICK_DEATHS = 5


def _keep_alive(root: Path, lock: str, body: Callable[[], None], keep: Iterable[int] = ()) -> None:
    def parent() -> None:
        with disk.locked(batches.folder(root) / lock) as held:
            deaths: list[float] = []
            while os.waitpid(process_runner.fork(body, [held.fileno(), *keep]), 0)[1]:
                deaths = [*(each for each in deaths if each > time.monotonic() - 2), time.monotonic()]
                if len(deaths) >= _QUICK_DEATHS:
                    return
                time.sleep(0.1)

    process_runner.detach(parent, keep, str(batches.folder(root) / "dispatch.txt"))


def _save_contact(path: Path, contact: Contact) -> None:
    path.parent.chmod(0o700)
    disk.write_json(path, contact)


def wake_scheduler(root: Path, address: str, expected: list[str], private: dict[str, Secrets]) -> Contact:
    """Have the queue go on, with these batches' secrets. Returns what the workers need to join."""
    batches.unpause(root)
    path, news = batches.folder(root) / "scheduler.contact", Report(expected=expected, private=private)

    def told(contact: Contact) -> bool:
        with contextlib.suppress(HerdError, OSError), peers.dial(contact, news)[0] as connection:
            return peers.listen_to(connection, Report) is not None
        return False

    with disk.locked(batches.folder(root) / "wake.lock"):
        if batches.status(root) is not None and told(contact := disk.read_record(path, Contact)):
            return contact
        listener, contact = peers.listen(address)
        with listener:
            _save_contact(path, contact)
            _keep_alive(root, "scheduler.lock", lambda: Scheduler(root, listener, contact).run(), [listener.fileno()])
        if not told(contact):
            raise NodeError("The queue's scheduler did not start.", f"See {path.parent}/dispatch.txt on the node.")
    return contact


def attend(root: Path, place: Place, contact: Contact, limits: Message | None) -> None:
    """Have this node take jobs from that scheduler."""
    batches.unpause(root)
    path = batches.contact_file(root)
    if limits:
        on_host.set_limits(root, limits)
    if lock := disk.try_lock(batches.folder(root) / "worker.lock"):
        lock.close()
    if lock or disk.read_json(path) != contact:  # Another scheduler's worker sees the change, and makes way.
        _save_contact(path, contact)
        _keep_alive(root, "worker.lock", lambda: Worker(root, place, contact, bool(limits)).run())
