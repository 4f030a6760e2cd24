"""Start the scheduler and a node's worker, each under a parent that starts it again if it is killed."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from pathlib import Path
from typing import Callable, Iterator, Sequence, TypedDict

from ..guard import on_host
from ..jobs import batches
from ..protocol import kinds
from ..protocol.batches import Seat, Vacancy
from ..protocol.errors import HerdError, NodeError
from ..protocol.records import Contact
from ..runner import peers
from ..system import disk, process_runner
from . import messages
from .messages import PROTOCOL, Retired, Wake, Woken
from .worker import Worker

_QUICK_DEATHS = 5


class Contacts(TypedDict):
    """scheduler.contact: how the scheduler is reached."""

    protocol: int
    here: Contact
    """From its own node."""
    public: Contact


def read_contacts(root: Path) -> Contacts:
    return disk.read_record(batches.folder(root) / "scheduler.contact", Contacts)


def _keep_alive(root: Path, lock: str, body: Callable[[], None], keep: Sequence[int] = ()) -> None:
    """The lock is held from before this returns, by the new daemon or by the one that has yet to make way for it."""

    def parent() -> None:
        fcntl.flock(held, fcntl.LOCK_EX)
        deaths: list[float] = []
        while os.waitpid(process_runner.fork(body, [held.fileno(), *keep]), 0)[1]:
            deaths = [*(each for each in deaths if each > time.monotonic() - 2), time.monotonic()]
            if len(deaths) >= _QUICK_DEATHS:
                return
            time.sleep(0.1)

    path = batches.folder(root) / lock
    with disk.try_lock(path) or path.open("ab") as held:
        process_runner.detach(parent, [held.fileno(), *keep], str(batches.folder(root) / "dispatch.txt"))


def _save_privately(path: Path, contact: Contact | Contacts) -> None:
    path.parent.chmod(0o700)
    disk.write_json(path, contact, lasting=False)


def _call(contact: Contact, wake: Wake) -> messages.Answer | None:
    with contextlib.suppress(HerdError, OSError), peers.dial(contact, kinds.encode(wake))[0] as connection:
        answer: messages.Answer | None = messages.hear(connection, messages.Answer)
        return answer
    return None


def _start_scheduler(root: Path, seat: Seat, early_client: int | None = None) -> Contacts:
    from .scheduler import Scheduler  # Only the first node pays for loading it.

    listener, public = peers.listen(seat["address"], root)
    contacts = Contacts(protocol=PROTOCOL, here=peers.from_own_node(listener, public), public=public)

    def schedule() -> None:
        Scheduler(root, listener, public, is_public=bool(seat["address"])).run(early_client)

    keep = [listener.fileno()] if early_client is None else [listener.fileno(), early_client]
    with listener:
        _save_privately(batches.folder(root) / "scheduler.contact", contacts)
        _keep_alive(root, "scheduler.lock", schedule, keep)
    return contacts


@contextlib.contextmanager
def started_early(root: Path, seat: Seat) -> Iterator[None]:
    """Start a scheduler and this node's worker ahead of `wake_scheduler`. Without that, they end with the context."""
    reading, writing = os.pipe()
    with open(writing, "wb"):
        with open(reading, "rb"), disk.locked(batches.folder(root) / "wake.lock"):
            if not disk.is_locked(batches.folder(root) / "scheduler.lock"):
                _start_worker(root, seat, _start_scheduler(root, seat, reading)["here"])
        yield


def wake_scheduler(root: Path, seat: Seat, wake: Wake) -> tuple[Contact, list[str]]:
    """Have the queue go on, with this node's worker. Returns how others reach the scheduler, and whom it wants."""
    batches.unpause(root)
    with disk.locked(batches.folder(root) / "wake.lock"):
        contacts, answer = read_contacts(root), None
        if contacts.get("protocol") == PROTOCOL and disk.is_locked(batches.folder(root) / "scheduler.lock"):
            answer = _call(contacts["here"], wake)
        if isinstance(answer, Retired):
            wake.secrets = {**answer.secrets, **wake.secrets}
        if not isinstance(answer, Woken):
            contacts = _start_scheduler(root, seat)
            answer = _call(contacts["here"], wake)
        if not isinstance(answer, Woken):
            remedy = f"See {batches.folder(root)}/dispatch.txt on the node."
            raise NodeError("The queue's scheduler did not start.", remedy)
        _start_worker(root, seat, contacts["here"])
    return contacts["public"], answer.wanted


def attend(root: Path, seat: Seat, scheduler: Contact) -> None:
    """Have this node take jobs from that scheduler. Raises if it cannot be reached."""
    if seat["limits"]:
        on_host.set_limits(root, seat["limits"])
    with disk.locked(batches.folder(root) / "attend.lock"):  # So that a slow client cannot name one that has gone.
        peers.dial(scheduler, {})[0].close()
        batches.unpause(root)
        _start_worker(root, seat, scheduler)


def volunteer(work_dir: str, seat: Seat, vacancy: Vacancy) -> None:
    """As `attend`, when the node's guard has found a vacancy."""
    root = disk.open_root(work_dir)
    if vacancy["protocol"] == PROTOCOL:
        with disk.locked(batches.folder(root) / "attend.lock"), contextlib.suppress(peers.PeerUnreachable):
            peers.dial(vacancy["scheduler"], {})[0].close()
            peers.obtain_key(root, vacancy["scheduler"])
            _start_worker(root, seat, vacancy["scheduler"])


def _start_worker(root: Path, seat: Seat, scheduler: Contact) -> None:
    """Unless that scheduler has one here. Another scheduler's worker sees the change, and makes way."""
    path = batches.contact_file(root)
    if not disk.is_locked(batches.folder(root) / "worker.lock") or disk.read_json(path) != scheduler:
        _save_privately(path, scheduler)
        _keep_alive(root, "worker.lock", lambda: Worker(root, seat, scheduler).run())
