"""A node's cards as its worker offers them: which there are, who else is using them, and taking some for a job.

Each job holds a shared lock on a file for each of its cards, in a folder that all of a user's stacks on the machine
know. So a card counts as taken from the moment that it is booked, and not only once a script computes on it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from pathlib import Path
from typing import IO, Iterator

from ..protocol.errors import HerdError
from ..queue.booking import NodeSize
from ..runner import services
from ..system import disk, gpus, processes
from ..system.gpus import Gpu

_FRESH_SECONDS = 1.0
"""For which nvidia-smi's word on who uses the cards is good enough to start a job by."""
_LOOK_SECONDS = 3.0


def measure(machine: str, with_cards: bool) -> NodeSize:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    size = NodeSize(machine, [], len(os.sched_getaffinity(0)), memory)
    if not with_cards:
        return size
    found = gpus.stock()
    usable = [card.number for card in found.usable]
    others = [card.number for card in found.working if card.number not in usable]
    return size._replace(cards=usable, by_number=others, fault=found.fault)


class Cards:
    def __init__(self, root: Path, cluster: str, machine: str) -> None:
        self.root, self.cluster = root, cluster
        self._size = measure(machine, with_cards=True)
        self._stock = gpus.stock()
        self._folder = _bookings_folder() if self._stock.working else None
        self._occupants: list[gpus.Occupant] = []
        self._looked = float("-inf")

    def size(self, fresh: bool = False) -> NodeSize:
        """The node's size, with the cards that others are using."""
        patience = _FRESH_SECONDS if fresh or self._occupants else _LOOK_SECONDS
        if self._stock.usable and time.monotonic() > self._looked + patience:
            with contextlib.suppress(HerdError):
                self._occupants = [each for each in gpus.occupying(self._stock.usable) if not self._is_notebook(each)]
            self._looked = time.monotonic()
        busy = {}
        for card in self._stock.usable:
            clusters = set(self._booked_by(card))
            for each in self._occupants:
                if each.card == card.number and (self.cluster not in clusters or each.uid not in (None, os.getuid())):
                    busy[card.number] = each.line
            for other in clusters - {self.cluster}:
                busy[card.number] = f"GPU {card.number} is booked by a job of the cluster {other}"
        return self._size._replace(busy=sorted(busy.items()))

    def look_again(self) -> None:
        """A job has ended, and what was seen on its cards must not be taken for someone else's."""
        if self._occupants:
            self._looked = float("-inf")

    def _is_notebook(self, occupant: gpus.Occupant) -> bool:
        """The node's own notebooks hold on to a card for hours, and the user means to run jobs beside them."""
        marker = os.fsencode(f"{services.MARKER}={self.root}/")
        return occupant.pid.isdigit() and marker in processes.read(int(occupant.pid), "environ")

    def _booking(self, card: Gpu, cluster: str) -> str:
        return f"{card.uuid.replace('/', '_')}@{cluster}"

    def _booked_by(self, card: Gpu) -> Iterator[str]:
        if self._folder:
            for path in self._folder.glob(self._booking(card, "*")):
                if disk.is_locked(path, by_anyone=True):
                    yield path.name.rpartition("@")[2]

    @contextlib.contextmanager
    def booking(self) -> Iterator[None]:
        """Held while the cards are looked at or taken, so that two stacks do not take one at once."""
        with disk.locked(self._folder / "lock") if self._folder else contextlib.nullcontext():
            yield

    def take(self, numbers: list[int], by_number: bool) -> tuple[list[Gpu], list[IO[bytes]]]:
        """The cards, and the locks that book them for as long as they are held."""
        choice = self._stock.named(numbers) if by_number else self._stock.usable
        cards = [card for number in numbers for card in choice if card.number == number]
        if len(cards) < len(numbers):
            raise gpus.lacking(numbers, choice)
        locks: list[IO[bytes]] = []
        if self._folder:
            for card in cards:
                locks.append((self._folder / self._booking(card, self.cluster)).open("ab"))
                fcntl.flock(locks[-1], fcntl.LOCK_SH)
        return cards, locks

    def warnings(self, cards: list[Gpu], asked: object) -> list[str]:
        """What a job that gets these cards should be told in its set-up log."""
        if asked == 0:
            return []
        lines = list(self._stock.warnings)
        if self._stock.usable and not cards:
            lines.append(f"The job's nodes cannot share {len(self._stock.usable)} GPU, so it runs on the CPU.")
        if isinstance(asked, list):
            lines += [f"{each.line}." for each in self._occupants if each.card in asked]
        return lines


def _bookings_folder() -> Path | None:
    """None if it cannot be had, or someone else has made it."""
    folder = Path(os.environ.get("TMPDIR") or "/tmp", f"gpuherd-cards-{os.getuid()}")
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid == os.getuid() and not folder.is_symlink():
            return folder
    return None
