"""The arithmetic of the cap, shared by the guard and the client. Nothing here reads a clock or a file.

No node is in charge. Each one reads every ledger, overestimates what has been spent, and works out when the budget
would end if all nodes ran from now on. It is off by then, unless a later look has moved that moment. Whatever the
others do meanwhile, they cannot spend faster than that, so the last node is off before the money is gone.

A stopped node's disk goes on costing. That counts too, and a few days of it are set aside.

A spot node is charged at the on-demand price, which is the most that it can cost, and gets the difference back once
the price that held is known. The time ahead always counts at the most, so no rise can take the bill past the cap.
"""

from __future__ import annotations

from typing import Iterable, NamedTuple

from .records import GRACE

FOREVER = float("inf")
DAY = 86400.0


class Platform(NamedTuple):
    """How a backend's machines behave, as far as the guard and the cap depend on it. Times are in seconds.

    No field has a default, so that a new backend has to decide each.
    """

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
    rented: bool
    """A cloud charges for a node until it is stopped. So by default an idle one stops, and stored results expire."""
    borrowed: bool
    """The machines were there before the stack, and stay after it."""
    shared_budget: bool
    """The nodes read each other's ledgers in one store. Otherwise each has its part, and knows of no other node."""
    guard_always_on: bool
    """The guard runs for as long as its node does. Otherwise it runs only while the node has a job."""
    store_at_client: bool
    """The store is a folder on the client's machine, which the nodes of other backends cannot read."""


_OWN_HOSTS = Platform(
    boot=0,
    off=1,
    poll=3,
    mirror=FOREVER,
    silence=10,
    leased=False,
    rented=False,
    borrowed=True,
    shared_budget=False,
    guard_always_on=False,
    store_at_client=False,
)
PLATFORMS = {
    "aws": Platform(
        boot=120,
        off=30,
        poll=30,
        mirror=30,
        silence=1800,
        leased=True,
        rented=True,
        borrowed=False,
        shared_budget=True,
        guard_always_on=True,
        store_at_client=False,
    ),
    "local": Platform(
        boot=1,
        off=2,
        poll=3,
        mirror=3,
        silence=10,
        leased=False,
        rented=False,
        borrowed=False,
        shared_budget=True,
        guard_always_on=True,
        store_at_client=True,
    ),
    "ssh": _OWN_HOSTS,
    "slurm": _OWN_HOSTS,
}


class Limits(NamedTuple):
    """What the owner asked for. None is no limit."""

    backend: str
    nodes: int
    hourly_usd: float
    """For one running node, with its disk and address. A spot node can cost that much, and no more."""
    budget: float | None = None
    idle_timeout: float | None = None
    delete_after: float | None = None
    keep_results: float | None = None
    spot: bool = False
    disk_hourly_usd: float = 0
    """The part of the price that goes on while a node is stopped."""
    delete_at_cap: bool = False
    """A stopped node whose files are all stored is terminated before its disk would pass the budget."""
    keep_fetched: float | None = None
    """With no `keep_results`, the life of the results that have been fetched, and of uploaded inputs."""

    @property
    def platform(self) -> Platform:
        return PLATFORMS[self.backend]

    @property
    def capped(self) -> bool:
        return self.budget is not None and self.hourly_usd > 0

    @property
    def leased(self) -> bool:
        return self.platform.leased and (self.spot or self.capped or self.idle_timeout is not None)

    @property
    def replaces_nodes(self) -> bool:
        """Whether the cloud rents another machine for a node that goes, until it is told not to or the lease ends."""
        return self.spot and self.platform.leased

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
    def stopped_hourly_usd(self) -> float:
        """For one stopped node. A spot node is terminated instead, and its disk with it."""
        return 0 if self.spot else self.disk_hourly_usd

    @property
    def set_aside(self) -> float:
        """The dollars that keep the disks once the cap has stopped the nodes: three days, or a tenth of the budget."""
        return min(72 * self.stopped_hourly_usd * self.nodes, 0.1 * (self.budget or 0))

    @property
    def worth(self) -> float:
        """The seconds for which the budget lets the whole cluster run."""
        return self.buys((self.budget or 0) - self.set_aside) if self.capped else FOREVER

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
    """Of the last stop: `budget`, `idle`, `held`, `spot`, `cut-off`, `shutdown` or `lost`."""
    reason: str = ""
    stopped_hourly_usd: float = 0
    disk_usd: float = 0
    """The part of `usd` that its disk has cost while it was stopped."""
    kept_for: float | None = None
    """Seconds until a stopped machine is terminated: 0 once it is gone, and None if nothing will end it."""
    kept_because: str = ""
    """Why nothing will, if its guard could tell."""
    stored_since: float | None = None
    """When the oldest of the results on a stopped machine's disk went to the store. None if it has none."""
    saved_usd: float = 0
    """What has been taken off `usd`, since the spot price was below `hourly_usd`."""
    spot_saved_usd: float = 0
    """The part of `saved_usd` that is owed to spot, and not to the machine being of a cheaper type than it might."""
    priced: float = 0
    """How many seconds of this boot have had their spot price."""
    awaits_successor: bool = False
    """The machine has gone, and others may be rented in its place. They count here until one of them has a guard."""
    follows: str = ""
    """The `cause` for which the machine went that this one has replaced. Empty if its owner asked for it."""

    @property
    def is_open(self) -> bool:
        """Whether a machine may be running on this account."""
        return self.running or self.awaits_successor

    @property
    def list_usd(self) -> float:
        """What it would have cost at `hourly_usd`. Unlike `usd`, that never falls."""
        return self.usd + self.saved_usd

    @property
    def has_disk(self) -> bool:
        """Whether the machine is still there, with a disk that costs while it is stopped."""
        return self.stopped_hourly_usd > 0 and self.kept_for != 0

    def started(self, limits: Limits, boot: str) -> Ledger:
        return self._replace(
            hourly_usd=limits.hourly_usd,
            stopped_hourly_usd=limits.stopped_hourly_usd,
            priced=self.priced if limits.hourly_usd == self.hourly_usd else self.clock,
            boot=boot,
            running=True,
            awaits_successor=False,
            cause="",
            reason="",
            kept_for=None,
            kept_because="",
        )

    def at_price(self, hourly_usd: float, until: float, on_demand_usd: float = FOREVER) -> Ledger:
        """The ledger of a machine that has cost no more than this from `priced` to that second of its boot."""
        if until <= self.priced:
            return self
        hours = (until - self.priced) / 3600
        saved = hours * max(0, self.hourly_usd - hourly_usd)
        by_spot = hours * max(0, min(on_demand_usd, self.hourly_usd) - hourly_usd)
        return self._replace(
            usd=self.usd - saved,
            saved_usd=self.saved_usd + saved,
            spot_saved_usd=self.spot_saved_usd + by_spot,
            priced=until,
        )

    def after_rest(self, seconds: float) -> Ledger:
        """The ledger after so long a stop."""
        if seconds <= 0 or not self.stopped_hourly_usd:
            return self
        kept_for = None
        if self.kept_for is not None:
            seconds = max(0, min(seconds, self.kept_for))
            kept_for = self.kept_for - seconds
        usd = seconds * self.stopped_hourly_usd / 3600
        return self._replace(usd=self.usd + usd, disk_usd=self.disk_usd + usd, kept_for=kept_for)

    def after(self, seconds: float) -> Ledger:
        seconds = max(0, seconds)
        return self._replace(
            clock=self.clock + seconds, seconds=self.seconds + seconds, usd=self.usd + seconds * self.hourly_usd / 3600
        )


class StoredLedger(NamedTuple):
    """A ledger as it was found in the store."""

    ledger: Ledger
    age: float

    def settled(self, limits: Limits) -> Ledger:
        """The ledger with the time since it was written: running for as long as the node can have, then stopped."""
        ran = min(self.age, limits.platform.silence) if self.ledger.is_open else 0
        return (self.ledger.after(ran) if ran else self.ledger).after_rest(self.age - ran)

    def without_disk(self) -> StoredLedger:
        """For a machine of which we do not know when it went. Its disk counts until the ledger was written."""
        return StoredLedger(self.ledger._replace(kept_for=0), self.age)

    def heard(self, limits: Limits) -> bool:
        return self.ledger.running and self.age <= 3 * limits.platform.poll


def spent(limits: Limits, entries: Iterable[StoredLedger]) -> float:
    return sum(entry.settled(limits).usd for entry in entries)


def seconds_left(limits: Limits, entries: list[StoredLedger]) -> float:
    """The least time in which the rest of the budget can go. A node that is not heard from may be booting."""
    if not limits.capped:
        return FOREVER
    unheard = max(0, limits.nodes - len({entry.ledger.node for entry in entries if entry.heard(limits)}))
    return limits.worth - limits.buys(spent(limits, entries)) - limits.platform.boot * unheard / limits.nodes


def disks_last(limits: Limits, entries: list[StoredLedger], running_for: float) -> float:
    """The seconds in which the disks use up the budget, if every node that may be running goes on for so long.

    However long those run, they stop with the set-aside left.
    """
    ledgers = [entry.settled(limits) for entry in entries]
    disks = [ledger for ledger in ledgers if ledger.has_disk]
    hourly = max(sum(ledger.stopped_hourly_usd for ledger in disks), limits.stopped_hourly_usd * limits.nodes)
    if limits.budget is None or not hourly:
        return FOREVER
    running = max(0, limits.nodes - len({ledger.node for ledger in disks if not ledger.running}))
    left = limits.budget - sum(ledger.usd for ledger in ledgers)
    left = max(left - running * running_for * limits.hourly_usd / 3600, min(left, limits.set_aside))
    return max(0, left) / hourly * 3600


def worth_starting(limits: Limits, entries: list[StoredLedger]) -> bool:
    """Whether a node that is started now gets to do anything before it has to stop."""
    needed = limits.platform.boot + limits.reserve + 1
    return not limits.capped or limits.worth - limits.buys(spent(limits, entries)) > needed


def idle_for(quiet: float, has_job: bool, peers: Iterable[StoredLedger]) -> float:
    """Seconds for which a node counts as idle.

    A rank may do nothing but wait for the others, so the nodes of a job are idle only together.
    """
    working = [entry for entry in peers if has_job and entry.ledger.running]
    return min([quiet, *(entry.ledger.quiet + entry.age for entry in working if entry.ledger.quiet is not None)])
