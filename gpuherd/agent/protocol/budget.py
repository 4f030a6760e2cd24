"""The arithmetic of the cap, shared by the guard and the client. Nothing here reads a clock or a file.

No node is in charge. Each one reads every ledger, overestimates what has been spent, and works out when the budget
would end if all nodes ran from now on. It is off by then, unless a later look has moved that moment. Whatever the
others do meanwhile, they cannot spend faster than that, so the last node is off before the money is gone.
"""

from __future__ import annotations

from typing import Iterable, NamedTuple

from .records import GRACE

FOREVER = float("inf")


class Platform(NamedTuple):
    """Seconds that differ between kinds of machine."""

    boot: float
    """At most, from the start of the charges to the guard's first ledger."""
    off: float
    """At most, from the guard's last act to the end of the charges."""
    poll: float
    mirror: float
    silence: float
    """The most that a node is charged for after its last ledger."""
    leased: bool
    """A node is stopped, from outside if need be, when it has been silent for that long."""


PLATFORMS = {
    "aws": Platform(boot=120, off=30, poll=30, mirror=30, silence=1800, leased=True),
    "local": Platform(boot=1, off=2, poll=3, mirror=3, silence=10, leased=False),
    "ssh": Platform(boot=0, off=1, poll=3, mirror=FOREVER, silence=10, leased=False),
}


class Limits(NamedTuple):
    """What the owner asked for. None is no limit."""

    backend: str
    nodes: int
    hourly_usd: float
    """For one running node, with its disk and address."""
    budget: float | None = None
    idle_timeout: float | None = None
    delete_after: float | None = None
    keep_results: float | None = None
    spot: bool = False
    disk_hourly_usd: float = 0
    """The part of the price that goes on while a node is stopped."""

    @property
    def platform(self) -> Platform:
        return PLATFORMS[self.backend]

    @property
    def capped(self) -> bool:
        return self.budget is not None and self.hourly_usd > 0

    @property
    def leased(self) -> bool:
        return self.platform.leased and (self.capped or self.idle_timeout is not None)

    def of_host(self, rank: int) -> Limits:
        """The limits of one host.

        `ssh` hosts share no store. Each has an equal part of the budget, and the first judges idleness for all.
        """
        share = self.budget and self.budget / self.nodes
        return self._replace(nodes=1, budget=share, idle_timeout=None if rank else self.idle_timeout)

    def buys(self, usd: float) -> float:
        """What this money buys, in seconds of the whole cluster."""
        return usd * 3600 / (self.hourly_usd * self.nodes)

    @property
    def worth(self) -> float:
        return self.buys(self.budget or 0) if self.capped else FOREVER

    @property
    def grace(self) -> float:
        """Seconds from SIGTERM to SIGKILL at the cap. Only a budget worth less than 150 seconds shortens it."""
        return min(GRACE, 0.4 * self.worth)

    @property
    def saving(self) -> float:
        """Seconds set aside for the last mirror."""
        return min(600, max(0.025 * self.worth, min(10, 0.1 * self.worth)))

    @property
    def reserve(self) -> float:
        """How long before the end of the budget a node begins to stop."""
        return self.grace + self.saving + self.platform.off

    @property
    def is_small(self) -> bool:
        """Whether the budget is small.

        Stopping takes so much of it that a warning at 80% of the whole would come too late.
        """
        return self.reserve > 0.15 * self.worth

    def nearly_spent(self, usd: float) -> bool:
        return self.capped and self.buys(usd) >= 0.8 * (self.worth - self.reserve * self.is_small)


class Ledger(NamedTuple):
    """One machine's account. It outlives the machine, so what a replaced node spent still counts."""

    node: str
    first: float
    """When the charges began, by the store's clock."""
    boot: str = ""
    clock: float = 0
    """How many seconds of that boot are counted."""
    seconds: float = 0
    usd: float = 0
    hourly_usd: float = 0
    running: bool = True
    quiet: float | None = None
    """Seconds since anything happened on the node, while it has a job."""
    cause: str = ""
    """Of the last stop: `budget`, `idle`, `spot`, `cut-off`, `shutdown` or `lost`."""
    reason: str = ""

    def after(self, seconds: float) -> Ledger:
        seconds = max(0, seconds)
        return self._replace(
            clock=self.clock + seconds, seconds=self.seconds + seconds, usd=self.usd + seconds * self.hourly_usd / 3600
        )


class Entry(NamedTuple):
    """A ledger as it was found in the store."""

    ledger: Ledger
    age: float

    def settled(self, limits: Limits) -> Ledger:
        """The ledger with the time since it was written, for as long as the node can have run."""
        return self.ledger.after(min(self.age, limits.platform.silence)) if self.ledger.running else self.ledger

    def heard(self, limits: Limits) -> bool:
        return self.ledger.running and self.age <= 3 * limits.platform.poll


def spent(limits: Limits, entries: Iterable[Entry]) -> float:
    return sum(entry.settled(limits).usd for entry in entries)


def seconds_left(limits: Limits, entries: list[Entry]) -> float:
    """The least time in which the rest of the budget can go. A node that is not heard from may be booting."""
    if not limits.capped:
        return FOREVER
    unheard = max(0, limits.nodes - len({entry.ledger.node for entry in entries if entry.heard(limits)}))
    return limits.worth - limits.buys(spent(limits, entries)) - limits.platform.boot * unheard / limits.nodes


def worth_starting(limits: Limits, entries: list[Entry]) -> bool:
    """Whether a node that is started now gets to do anything before it has to stop."""
    needed = limits.platform.boot + limits.reserve + 1
    return not limits.capped or limits.worth - limits.buys(spent(limits, entries)) > needed


def idle_for(quiet: float, has_job: bool, peers: Iterable[Entry]) -> float:
    """Seconds for which a node counts as idle.

    A rank may do nothing but wait for the others, so the nodes of a job are idle only together.
    """
    working = [entry for entry in peers if has_job and entry.ledger.running]
    return min([quiet, *(entry.ledger.quiet + entry.age for entry in working if entry.ledger.quiet is not None)])
