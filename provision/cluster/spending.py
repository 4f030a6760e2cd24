"""What a cluster has spent and how long its budget lasts, from the ledgers that its guards keep."""

import time
from dataclasses import dataclass

from gpuherd.agent.guard.ledger_copies import LedgerCopies
from gpuherd.agent.guard.ledgers import LOST, close_disks, close_ledgers, read_ledgers
from gpuherd.agent.guard.stopped_disk import LATE_SECONDS, kept_warning
from gpuherd.agent.protocol import budget, store_keys
from gpuherd.agent.protocol.advice import fab, pulumi, reconfigure
from gpuherd.agent.protocol.budget import Ledger, Limits, StoredLedger
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.records import JobDescription, decode
from gpuherd.agent.store.objects import Store
from gpuherd.core.home import home_folder
from gpuherd.core.units import format_duration, format_hours, format_usd

from .connections import Connections

_GUARD_SECONDS = 20
"""For which a guard is waited for, or as long as a boot can take."""


@dataclass(frozen=True)
class Spending:
    limits: Limits
    entries: list[StoredLedger]

    @property
    def spent(self) -> float:
        return budget.spent(self.limits, self.entries)

    @property
    def saved(self) -> float:
        """How much less the spot nodes have cost than the same machines would have on demand."""
        return sum(entry.ledger.spot_saved_usd for entry in self.entries)

    def seconds_until_stop(self, running: int) -> float | None:
        """Seconds until the cap. With so many nodes running. None if there is no cap."""
        limits = self.limits
        if not limits.capped:
            return None
        if not limits.platform.shared_budget:  # Each host has its share, and the first is in every job.
            most = max((entry.settled(limits).usd for entry in self.entries), default=0)
            return max(0, limits.worth - limits.buys(most * limits.nodes) - limits.reserve)
        left = budget.seconds_left(limits, self.entries) - limits.reserve
        return max(0, left * limits.nodes / (running or limits.nodes))

    def latest(self, node: str) -> StoredLedger | None:
        """The entry of the machine that is, or last was, this node."""
        entries = [entry for entry in self.entries if entry.ledger.node == node]
        return max(entries, key=lambda entry: (entry.ledger.first, -entry.age), default=None)

    def deletion(self, node: str) -> float | None:
        """Seconds until a stopped node is terminated. None if nothing will end it."""
        entry = self.latest(node)
        return entry.settled(self.limits).kept_for if entry else None

    def is_silent(self, node: str) -> bool:
        """Whether the guard of a running node has not written of late. Only one that is always on can be."""
        entry = self.latest(node)
        return self.limits.platform.guard_always_on and not (entry and entry.ledger.boot and entry.heard(self.limits))


def read(cluster: Connections, just_stopped: bool = False) -> Spending:
    limits, store = cluster.inventory.guarded, cluster.backend.store()
    if store is None:
        answers = cluster.attempt(lambda link: link.agent().ledgers(), cluster.running if limits.hourly_usd else [])
        found = [each for answer in answers if not isinstance(answer, HerdError) for each in answer]
        return Spending(limits, [StoredLedger(decode(Ledger, ledger), age) for ledger, age in found])
    copies, now = LedgerCopies(home_folder("ledgers") / f"{cluster.inventory.cluster}.json"), store.now()
    for path in cluster.backend.ledger_copies():
        copies.merge(LedgerCopies(path).merge({}, now), now)
    entries = read_ledgers(store, copies=copies, strict=limits.hourly_usd > 0)
    copies.save()
    if limits.platform.leased:
        # The guards must assume that a silent machine runs until its lease ends. We can see that it does not.
        off = _open_though_off(cluster, entries)
        if just_stopped:
            entries |= close_ledgers(store, limits, off, "shutdown", "The node was shut down.")
        else:
            entries |= close_ledgers(
                store, limits, (key for key in off if not entries[key].heard(limits)), "lost", LOST
            )
        entries |= _disks_as_they_are(cluster, store, entries)
    return Spending(limits, list(entries.values()))


def _open_though_off(cluster: Connections, entries: dict[str, StoredLedger]) -> list[str]:
    """While a spot node is wanted, the ledger of its last machine pays for those that come and never boot."""
    on = [live.node for live in cluster.live.values() if live.state not in ("stopped", "gone")]
    running = {store_keys.ledger(node.id) for node in on}
    wanted = {node.name for node in on if cluster.inventory.guarded.replaces_nodes}
    return [
        key
        for key, (ledger, _) in entries.items()
        if ledger.is_open and key not in running and ledger.node not in wanted
    ]


def _disks_as_they_are(cluster: Connections, store: Store, entries: dict[str, StoredLedger]) -> dict[str, StoredLedger]:
    """The entries of machines that are off, where the backend knows better than the ledger whether the disk exists."""
    if cluster.destroyed:
        return {key: entry.without_disk() for key, entry in entries.items()}
    limits = cluster.inventory.guarded
    there = {store_keys.ledger(live.node.id) for live in cluster.live.values() if live.state != "gone"}
    off = {key: entry for key, entry in entries.items() if not entry.ledger.running}
    found = close_disks(store, limits, (key for key in off.keys() - there if off[key].ledger.has_disk))
    for key in off.keys() & there:
        ledger, age = off[key]
        if not ledger.stopped_hourly_usd:  # A release wrote it, which counted no disks.
            found[key] = StoredLedger(ledger._replace(stopped_hourly_usd=limits.stopped_hourly_usd), age)
        elif ledger.kept_for is not None and age > ledger.kept_for + LATE_SECONDS:
            found[key] = StoredLedger(ledger._replace(kept_for=None, kept_because="its deletion did not happen"), age)
    return found


def warn_of_kept_disks(cluster: Connections, stopped: list[str]) -> None:
    """Warn of the stopped nodes whose disks will take the bill past the cap, since nothing will delete them."""
    limits = cluster.inventory.guarded
    if not (limits.capped and limits.stopped_hourly_usd):
        return
    try:
        books = read(cluster)
    except HerdError:  # The command's own work comes first, and says so if it needs the store.
        return
    if not limits.delete_at_cap and books.spent < (limits.budget or 0):  # The user asked for them to be kept.
        return
    for name in (name for name in stopped if books.deletion(name) is None):
        entry = books.latest(name)
        cluster.warn_once(kept_warning(name, limits.stopped_hourly_usd, entry.ledger.kept_because if entry else ""))


def deletion_notice(seconds: float) -> str:
    when = time.strftime("%b %d %Y at %H:%M", time.localtime(time.time() + seconds))
    return f"will be terminated by {when} unless it is started, and the store has its results"


def raise_it(cluster: Connections) -> str:
    return reconfigure("budget", "DOLLARS")


def check_start(cluster: Connections) -> None:
    """Refuse a start when the budget is used up.

    A node that is started with no money left would only pay for its boot.
    """
    limits = cluster.inventory.guarded
    if (
        limits.capped
        and limits.platform.shared_budget
        and not budget.worth_starting(limits, (found := read(cluster)).entries)
    ):
        raise HerdError(
            f"The cluster cannot start: its ${limits.budget:g} budget is used up. {format_usd(found.spent)} is spent, "
            "and the rest would not pay for a start and a stop.",
            f"Raise it with: {raise_it(cluster)}\nThe results need no running node: {fab('fetch')}",
            "budget",
        )


def check_guarded(cluster: Connections, names: list[str]) -> None:
    """No job starts on a priced node whose guard is not keeping the books. One that has just started is waited for."""
    limits = cluster.inventory.guarded
    if not limits.hourly_usd or not limits.platform.guard_always_on:
        return
    deadline, pause = time.monotonic() + max(_GUARD_SECONDS, limits.platform.boot), limits.platform.poll / 20
    while silent := list(filter(read(cluster).is_silent, names)):
        off = [each.node.name for each in cluster.backend.live_nodes() if each.state != "running"]
        if time.monotonic() > deadline or set(off) & set(silent):
            log = cluster.backend.guard_log(cluster.live[silent[0]].node)
            raise HerdError(
                f"No job was started: the guard of {', '.join(silent)} is silent, so nothing would cap the bill.",
                f"Its log is {log}. If the store has lost the limits: {pulumi('up', refresh=True)}",
                "unguarded",
            )
        time.sleep(pause)


def announce(cluster: Connections, job: JobDescription) -> None:
    """Say how long the budget lasts. On a free cluster this reads nothing."""
    limits = cluster.inventory.guarded
    if not limits.capped:
        return
    try:
        found = read(cluster)
    except HerdError as error:
        cluster.sink.warn(f"Cannot tell how much of the budget is left. {error.cause}")
        return
    left = found.seconds_until_stop(len(cluster.running)) or 0
    lasts = f"{left / 3600:.1f} GPU-hours" if cluster.backend.allots() else format_hours(left)
    cluster.sink.say(f"Budget: {format_usd(found.spent)} of ${limits.budget:g} is spent; {lasts} left")
    if job["timeout"] and job["timeout"] > left:
        cluster.sink.warn(
            f"The job's timeout of {format_duration(job['timeout'])} is longer than the budget lasts, so the cap may "
            f"stop it first. For more time: {raise_it(cluster)}"
        )
