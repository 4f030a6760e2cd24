"""The stack's `budget`, with `hourlyUsd` as the price of a GPU-hour. No guard runs here: allocations keep the books.

They share one record, spending.json. Each adds its own cost to it as it runs, and stops its job while the money still
lasts for all that are running to save.
"""

from __future__ import annotations

import contextlib
import math
import time
from pathlib import Path
from typing import TypedDict

from ..guard import on_host
from ..protocol import damage
from ..protocol.advice import fab, reconfigure
from ..protocol.budget import FOREVER, Ledger, Limits
from ..protocol.errors import HerdError
from ..protocol.records import Needs, Outcome, decode
from ..system import disk
from .submissions import locked

_POLL_SECONDS = 30.0
_SILENT_SECONDS = 300.0
"""An allocation that is this late with its entry has been killed."""
USED_UP = Outcome(
    "interrupted",
    None,
    "The stack's budget is used up.",
    f"Raise it, and go on: {reconfigure('budget', 'DOLLARS')} && {fab('resume', all=True)}",
    cause="budget",
)


class Entry(TypedDict):
    """Of an allocation that is running."""

    hourly_usd: float
    written: float
    due: float
    """When it will next look at the books."""


class Books(TypedDict):
    version: int
    usd: float
    """What allocations have cost up to their last entries."""
    running: dict[str, Entry]


def _read(root: Path, now: float, without: str = "") -> Books:
    """`without` is the reader's own entry. An allocation that was killed is charged until its next entry was due."""
    saved = disk.read_intact(root / "spending.json", {"usd": damage.AMOUNT, "running": dict})
    books = decode(Books, {"version": 1, "usd": 0.0, "running": {}, **saved})
    books["running"].pop(without, None)
    for name, entry in list(books["running"].items()):
        if now > entry["due"] + _SILENT_SECONDS:
            books["usd"] += _cost(books["running"].pop(name), entry["due"])
    return books


def _cost(entry: Entry, until: float) -> float:
    return max(0, until - entry["written"]) * entry["hourly_usd"] / 3600


def _spent(books: Books, now: float) -> float:
    return books["usd"] + sum(_cost(entry, now) for entry in books["running"].values())


def ledger(root: Path) -> Ledger:
    """All that has been spent, as the account of one machine."""
    now = time.time()
    return Ledger("node0", first=0, usd=_spent(_read(root, now), now), running=False)


def _seconds_to_spare(limits: Limits, spent: float) -> float:
    """Until jobs have to stop, if together they cost `limits.hourly_usd`."""
    return limits.worth - limits.buys(spent) - limits.reserve if limits.capped else FOREVER


def check_submission(root: Path, needs: Needs) -> None:
    """Refuse a job if the budget would not let it do anything. Where Slurm decides, one GPU a node is assumed."""
    asked = needs["gpus"]
    gpus = needs["nodes"] * (math.ceil(asked) if isinstance(asked, (int, float)) else 1)
    limits = on_host.limits_in(root)
    if not (limits and limits.capped and gpus):
        return
    spent = ledger(root).usd
    if _seconds_to_spare(limits._replace(hourly_usd=limits.hourly_usd * gpus), spent) <= 0:
        raise HerdError(
            f"Nothing was submitted: the ${limits.budget:g} budget is used up. ${spent:.2f} is spent, and the rest "
            "would not pay for a start and a stop.",
            f"Raise it with: {reconfigure('budget', 'DOLLARS')}",
            "budget",
        )


class Allowance:
    """One allocation's part in the books. With no price, or no GPU, it reads and writes none."""

    def __init__(self, root: Path, name: str, gpus: int) -> None:
        self.root, self.name = root, name
        self.limits = on_host.limits_in(root) or Limits("slurm", nodes=1, hourly_usd=0)
        """As of the last entry, and then with the price of all that are running."""
        self.hourly_usd = self.limits.hourly_usd * gpus
        self.spent = 0.0
        self._charged_until = time.monotonic()
        self._due = self._stop_at = FOREVER

    def open(self) -> bool:
        """Whether the job may start. Those that are running must have time to notice that it does."""
        if not self.hourly_usd:
            return True
        others_due = max((entry["due"] for name, entry in self._enter().items() if name != self.name), default=0)
        return self._stop_at - time.monotonic() > max(0, others_due - time.time())

    def verdict(self) -> tuple[Outcome, float] | None:
        """Why the job has to stop, with the seconds that it has to save."""
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _POLL_SECONDS
            with contextlib.suppress(OSError, HerdError):  # Then the last forecast holds.
                self._enter()
        return (USED_UP, self.limits.grace) if time.monotonic() >= self._stop_at else None

    def close(self) -> None:
        if self._due < FOREVER:
            with contextlib.suppress(OSError, HerdError):  # Then it counts as killed.
                self._enter(is_last=True)

    def _enter(self, is_last: bool = False) -> dict[str, Entry]:
        """Add the cost since the last entry, and forecast anew. Returns the entries of all that are running."""
        with locked(self.root):
            now, clock = time.time(), time.monotonic()
            books = _read(self.root, now, without=self.name)
            books["usd"] += (clock - self._charged_until) * self.hourly_usd / 3600
            together = self.hourly_usd + sum(entry["hourly_usd"] for entry in books["running"].values())
            self.limits = (on_host.limits_in(self.root) or self.limits)._replace(hourly_usd=together)
            self.spent = _spent(books, now)
            spare = _seconds_to_spare(self.limits, self.spent)
            pause = max(0.5, min(_POLL_SECONDS, spare / 10))
            if not is_last:
                books["running"][self.name] = Entry(hourly_usd=self.hourly_usd, written=now, due=now + pause)
            disk.write_json(self.root / "spending.json", books)
        self._charged_until, self._due, self._stop_at = clock, clock + pause, clock + spare
        return books["running"]
