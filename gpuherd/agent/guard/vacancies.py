"""Let a node that is added to the cluster, or that replaces a lost one, find the queue with no client attached.

While jobs wait for room, the first node's guard keeps in the store how the scheduler is reached. Another node's guard
that finds this has its node start a worker. A new spot machine first takes over what the node's last one had.
"""

from __future__ import annotations

import contextlib
import subprocess
import sys
import threading
import time
from pathlib import Path

from ..jobs import batches, queue
from ..protocol import store_keys
from ..protocol.batches import Seat, Vacancy
from ..protocol.errors import HerdError
from ..protocol.records import decode
from ..store import objects
from ..system import disk
from . import takeover
from .ledgers import LedgerWriter
from .loop import is_for_good
from .own_login import OwnLogin

_FIRST = "node0"


class Vacancies:
    def __init__(self, books: LedgerWriter, root: Path, machine: str, address: str, login: OwnLogin) -> None:
        """`address` is where other nodes reach this one."""
        self.books, self.root, self.machine, self.address, self.login = books, root, machine, address, login
        self.store, self.node = books.store, books.ledger.node
        self._last: object = None
        """The vacancy that was last published or answered."""

    def watch(self, seconds: float) -> None:
        """Look every so many seconds, for as long as the guard lives."""
        if is_for_good(self.books.ledger.follows):
            return
        step = self._publish if self.node == _FIRST else self._answer

        def loop() -> None:
            last_complaint = ""
            while True:
                try:
                    if self.books.limits.spot and not takeover.is_done(self.root):
                        self._take_over()
                    step()
                except (HerdError, OSError, subprocess.SubprocessError) as error:
                    if repr(error) != last_complaint:
                        last_complaint = repr(error)
                        with contextlib.suppress(OSError):
                            print(f"gpuherd guard, {time.ctime()}: {error!r}", file=sys.stderr, flush=True)
                time.sleep(seconds)

        threading.Thread(target=loop, daemon=True).start()

    def _seat(self, cluster: str) -> Seat:
        return Seat(cluster=cluster, node=self.node, machine=self.machine, address=self.address, limits=None)

    def _take_over(self) -> None:
        """If the owner asked for this machine, the queue waits for their word, as on a node that was stopped."""
        after_loss = bool(self.books.ledger.follows)
        cluster = takeover.Takeover(self.store, self.root, self.node).run()
        if cluster and after_loss and self.node == _FIRST and not batches.is_paused(self.root):
            self.login.call(self.root, "dispatch.losses.go_on", self._seat(cluster), self.books.limits.nodes)
        takeover.note_done(self.root)

    def _publish(self) -> None:
        vacancy = disk.read_json(batches.vacancy_file(self.root))
        if vacancy != self._last:
            if vacancy:
                objects.write(self.store, store_keys.VACANCY, vacancy)
            else:
                self.store.delete(store_keys.VACANCY)
            self._last = vacancy

    def _answer(self) -> None:
        if batches.is_paused(self.root) or disk.is_locked(batches.folder(self.root) / "worker.lock"):
            return
        if any(_FIRST in each["about"]["nodes"] for each in queue.requests(self.root)):
            return  # If that node has been lost, the job has to end here before it can start again.
        vacancy = decode(Vacancy, objects.read(self.store, store_keys.VACANCY))
        if vacancy and vacancy != self._last:
            self.login.call(self.root, "dispatch.daemons.volunteer", self._seat(vacancy["cluster"]), vacancy)
            self._last = vacancy
