"""Keeps one machine's ledger in the store, and knows by when the machine must be off."""

from __future__ import annotations

import contextlib
from typing import Callable, Iterable, NamedTuple, Protocol

from ..protocol import budget, damage, store_keys
from ..protocol.advice import fab, pulumi
from ..protocol.budget import FOREVER, Ledger, Limits, StoredLedger
from ..protocol.errors import StoreError
from ..protocol.records import decode
from ..store import objects
from ..store.objects import Store
from . import stopped_disk
from .ledger_copies import LedgerCopies

SCHEDULER_PRECISION = 60
LOST = "It went down without warning."
PRICE_DELAY = 300
"""Seconds after which a change of the spot price is taken to be in AWS's history."""
_BILLING_HOUR = 3600
"""AWS may keep to the price at which an instance's hour began, so a fall counts only an hour later."""

SpotPrice = Callable[[float], "float | None"]
"""The most that the machine has cost an hour since that time of the store's clock. None if that is not known."""


class StopSchedule(Protocol):
    def stop_at(self, moment: float | None) -> None:
        """Have the machine stopped from outside at this time of the store's clock, or never."""

    def delete_at(self, moment: float | None) -> None:
        """Have the machine terminated at this time, or never."""

    def move_deletion(self, machine: str, moment: float | None) -> bool:
        """Move the deletion of any machine of the cluster, or call it off. False if it has none."""


class OwnStops(StopSchedule, Protocol):
    """What a guard can do about its own machine."""

    def stop_replacing(self) -> None:
        """End the machine of a spot node, and have no other rented in its place."""


class Forecast(NamedTuple):
    """What is spent, and by when the machine must be off. Times are on the boot's clock, which never jumps."""

    limits: Limits
    seen: float
    spent: float
    peers: list[StoredLedger]
    cap: float
    """The earliest end of the budget."""
    deadline: float
    """That, or the end of the lease."""

    @property
    def wind_down(self) -> float:
        return self.deadline - self.limits.reserve

    def time_to_stop(self, now: float, wanted: float) -> float:
        """How long a wind-down may take. A budget that was lowered too far still lets the job save."""
        limits = self.limits
        return min(wanted, max(self.deadline - limits.platform.off - now, limits.grace + limits.saving))

    @property
    def pause(self) -> float:
        """Seconds until the next look, which has to come in time to move the wind-down."""
        soon = min((self.wind_down - self.seen) / 2, (self.limits.idle_timeout or FOREVER) / 6)
        return min(self.limits.platform.poll, max(0.5, soon))


def read_limits(store: Store, copies: LedgerCopies | None = None) -> Limits:
    """If the store has lost them, the last that were seen hold."""
    copies = copies or LedgerCopies()
    with contextlib.suppress(damage.Damaged):
        copies.limits = objects.read_intact(store, store_keys.LIMITS, damage.LIMITS) or copies.limits
    if not copies.limits:
        raise StoreError(
            "The cluster's limits are missing from the store, or damaged.", f"Run: {pulumi('up', refresh=True)}"
        )
    return decode(Limits, copies.limits)


def read_ledgers(
    store: Store, only: str = "", copies: LedgerCopies | None = None, strict: bool = True
) -> dict[str, StoredLedger]:
    """By key. With `strict`, a damaged ledger of which there is no copy is an error, and never a sum of nothing."""
    items = store.listing(store_keys.LEDGERS)
    now, found, damaged = store.now(), {}, []
    for key in (key for key in items if only in ("", key)):
        try:
            if one := objects.read_intact(store, key, damage.LEDGER):
                found[key] = StoredLedger(decode(Ledger, one), max(0, now - items[key].modified))
        except damage.Damaged:
            damaged.append(key)
    found = copies.merge(found, now) if copies else found
    for key in (key for key in damaged if strict and key not in found):
        raise damage.Damaged(
            f"{key} in the store is damaged, and there is no copy here, so the spend is unknown.",
            "If its node runs, try again in a minute. "
            f"Otherwise delete it, which forgets that spend, or run: {fab('down')}",
        )
    return found


def close_ledgers(
    store: Store, limits: Limits, keys: Iterable[str], cause: str, reason: str
) -> dict[str, StoredLedger]:
    """Stop counting machines that are known to be off, though their guards never said so. Returns the new entries."""
    closed = {
        key: StoredLedger(_closed(entry, limits, cause, reason), 0)
        for wanted in keys
        for key, entry in read_ledgers(store, wanted).items()
        if entry.ledger.is_open
    }
    for key, entry in closed.items():
        objects.write(store, key, entry.ledger._asdict())
    return closed


def _closed(entry: StoredLedger, limits: Limits, cause: str, reason: str) -> Ledger:
    """If its guard has said why it went, that stands."""
    ledger = entry.settled(limits)._replace(running=False, awaits_successor=False)
    return ledger._replace(cause=cause, reason=reason) if entry.ledger.running else ledger


def _as_successor(new: Ledger, entries: Iterable[StoredLedger]) -> Ledger:
    """The ledger of a spot machine that no client has announced. It comes after all of its node's others."""
    earlier = [entry.ledger for entry in entries if entry.ledger.node == new.node]
    last = max(earlier, key=lambda ledger: ledger.first, default=None)
    if last is None:
        return new
    return new._replace(first=max(new.first, last.first + 1), follows=_cause_of_replacement(last))


def _cause_of_replacement(last: Ledger) -> str:
    """Why a machine went, if it was lost or was not the last to be rented."""
    if last.running:
        return "lost" if last.boot else last.follows
    return last.cause if last.awaits_successor or last.cause in ("spot", "lost") else ""


def _margin(limits: Limits) -> float:
    """How long before the deadline the stop from outside is due. A group takes a moment to end its machine."""
    return SCHEDULER_PRECISION + (limits.platform.off if limits.replaces_nodes else 0)


def close_disks(store: Store, limits: Limits, keys: Iterable[str]) -> dict[str, StoredLedger]:
    """Stop counting machines that are known to have been terminated. Returns the new entries."""
    closed = {}
    for wanted in keys:
        for key, entry in read_ledgers(store, wanted).items():
            ledger = entry.settled(limits)._replace(kept_for=0)
            if ledger.running:
                ledger = ledger._replace(running=False, cause="lost", reason=LOST)
            objects.write(store, key, ledger._asdict())
            closed[key] = StoredLedger(ledger, 0)
    return closed


def plan_deletion_anew(
    store: Store, limits: Limits, key: str, found: dict[str, StoredLedger], schedule: StopSchedule
) -> None:
    """Move a stopped machine's deletion to when the limits and the ledgers now put it, or call it off."""
    entry = read_ledgers(store, key).get(key)  # It may have started since `found` was read.
    if entry is None or entry.ledger.running or not entry.settled(limits).kept_for:
        return
    before, now = entry.settled(limits), store.now()
    ledger = stopped_disk.planned(limits, before, found.values(), now)
    if limits.delete_after and ledger.kept_for:  # That runs from the stop, and not from now.
        ledger = ledger._replace(kept_for=min(before.kept_for or 0, ledger.kept_for))
    if not schedule.move_deletion(store_keys.machine_of(key), stopped_disk.moment_of(ledger, now)):
        ledger = ledger._replace(kept_for=None, kept_because=ledger.kept_because or "its deletion was called off")
    objects.write(store, key, ledger._asdict())


def open_ledgers(store: Store, limits: Limits, machines: dict[str, str], started: bool) -> float:
    """Count machines, given by node, that may never get as far as their guards. Returns when to stop them then.

    Unless they have just been `started`, those that have a ledger are left to it.
    """
    found = read_ledgers(store)
    for node, machine in machines.items():
        before = found.get(store_keys.ledger(machine))
        if before is None:
            replaced = [key for key, (ledger, _) in found.items() if ledger.node == node and ledger.has_disk]
            found.update(close_disks(store, limits, replaced))
        if before is None or started:
            ledger = before.settled(limits) if before else Ledger(node, store.now())
            ledger = ledger.started(limits, boot="")
            objects.write(store, store_keys.ledger(machine), ledger._asdict())
            found[store_keys.ledger(machine)] = StoredLedger(ledger, 0)
    left = min(budget.seconds_left(limits, list(found.values())), limits.platform.silence)
    return store.now() + max(left - _margin(limits), 5)


class LedgerWriter:
    outlook: Forecast

    def __init__(
        self,
        store: Store,
        node: str,
        machine: str,
        boot: str,
        clock: Callable[[], float],
        backstop: OwnStops | None = None,
        copies: LedgerCopies | None = None,
        spot_price: SpotPrice | None = None,
        on_demand_usd: float = FOREVER,
    ) -> None:
        """`machine` lasts as long as the node's disk. `clock` gives the seconds charged for this `boot`.

        `on_demand_usd` is an hour of a spot machine's own type, where the limits count a dearer one.
        """
        self.store, self.key, self.clock, self.backstop = store, store_keys.ledger(machine), clock, backstop
        self.copies = copies or LedgerCopies()
        self.spot_price, self.on_demand_usd = spot_price, on_demand_usd
        self.price: tuple[float, float] | None = None
        """The last spot price that was read, and up to which second of the boot it is sure."""
        self.limits = read_limits(store, self.copies)
        self._armed: float | None = None
        self._armed_for = self.limits
        before = read_ledgers(store, self.key, self.copies, self.limits.capped).get(self.key)
        if before is None:
            ledger = Ledger(node, store.now() - clock())
            if self.limits.spot:
                ledger = _as_successor(ledger, read_ledgers(store, "", self.copies, strict=False).values())
        elif before.ledger.boot == boot:  # Only the guard was restarted.
            ledger = before.ledger
        else:
            ledger = StoredLedger(before.ledger, before.age - clock()).settled(self.limits)
            ledger = ledger._replace(clock=0, priced=0)
        self.ledger = ledger.started(self.limits, boot)
        self._found: dict[str, StoredLedger] = {}
        self.disk = self.ledger
        """The ledger in which `order_deletion` has settled what becomes of the disk."""

    def look(self, quiet: float | None = None) -> None:
        """Publish the ledger and renew the outlook. If the store fails, the last outlook stands."""
        now = self.clock()
        self.ledger = self.ledger.after(now - self.ledger.clock)._replace(quiet=quiet)
        if self.price:
            self.ledger = self.ledger.at_price(*self.price, self.on_demand_usd)
        try:
            limits = self.limits = read_limits(self.store, self.copies)
            self.ledger = self.ledger.started(limits, self.ledger.boot)
            objects.write(self.store, self.key, self.ledger._asdict())
            needed = limits.capped or limits.spot or (limits.idle_timeout and quiet is not None)
            found = read_ledgers(self.store, "", self.copies, limits.capped) if needed else {}
            if limits.replaces_nodes:
                found.update(self._close_predecessors(found))
        finally:
            self._copy(self.ledger)
        self._found = found
        peers = [entry for key, entry in found.items() if key != self.key]
        entries = [StoredLedger(self.ledger, 0), *peers]
        cap = now + budget.seconds_left(limits, entries)
        deadline = min(cap, now + limits.platform.silence) if limits.leased else cap
        self.outlook = Forecast(limits, now, budget.spent(limits, entries), peers, cap, deadline)

    def _close_predecessors(self, found: dict[str, StoredLedger]) -> dict[str, StoredLedger]:
        """A node has one machine at a time, so the accounts of its earlier ones end where this one's begins.

        They pay for the wait, since machines that never got as far as a guard may have been rented in it.
        """
        closed, own = {}, self.ledger
        for key, (ledger, age) in found.items():
            if ledger.is_open and ledger.node == own.node and ledger.first < own.first and key != self.key:
                gap = max(0, age - (self.store.now() - own.first)) + self.limits.platform.off
                closed[key] = StoredLedger(_closed(StoredLedger(ledger, gap), self.limits, "lost", LOST), 0)
                objects.write(self.store, key, closed[key].ledger._asdict())
                self.copies.merge(closed, self.store.now())
        return closed

    def read_price(self) -> None:
        """Ask what the machine has cost of late. The next look gives back what it was charged above that."""
        assert self.spot_price
        now = self.clock()
        since = self.store.now() - now + max(0, self.ledger.priced - _BILLING_HOUR)
        if (price := self.spot_price(since)) is not None:
            self.price = price, now - PRICE_DELAY

    def _copy(self, ledger: Ledger) -> None:
        self.copies.merge({self.key: StoredLedger(ledger, 0)}, self.store.now())
        self.copies.save()

    def arm(self) -> None:
        """Move the stop from outside to the deadline, once it is worth a call."""
        outlook, now = self.outlook, self.clock()
        changed, late = outlook.limits != self._armed_for, now >= outlook.wind_down
        if self.backstop is None or (late and not changed):
            return
        target = max(outlook.deadline - _margin(outlook.limits), outlook.wind_down + 10)
        if late:  # The budget was lowered too far.
            target = min(self._armed or FOREVER, now + outlook.limits.grace)
        if changed or self._armed is None or FOREVER in (self._armed, target):
            due = target != self._armed
        else:
            due = target < self._armed - SCHEDULER_PRECISION or target - self._armed > min(300, (self._armed - now) / 2)
        if due:
            self.backstop.stop_at(None if target == FOREVER else self.store.now() + target - now)
            self._armed = target
        self._armed_for = outlook.limits

    def bring_deletions_forward(self) -> None:
        """While this node runs, it spends the money on which the disks of stopped ones were to last."""
        limits, found = self.outlook.limits, self._found
        for key in stopped_disk.overdue(limits, found):
            assert self.backstop
            plan_deletion_anew(self.store, limits, key, found, self.backstop)
            self._found = {}  # Until the next look, which sees the new times.

    def order_deletion(self, contents: stopped_disk.Contents) -> None:
        """As the node stops, settle what becomes of its disk."""
        assert self.backstop
        limits, now = self.limits, self.store.now()
        ledger = self._closed_ledger()._replace(kept_because=contents.unstored, stored_since=contents.stored_since)
        if not contents.unstored:
            peers = [entry for key, entry in read_ledgers(self.store, "", self.copies).items() if key != self.key]
            ledger = stopped_disk.planned(limits, ledger, [StoredLedger(ledger, 0), *peers], now)
        self.backstop.delete_at(stopped_disk.moment_of(ledger, now))
        self.disk = ledger

    def _closed_ledger(self) -> Ledger:
        """It pays for the time that it takes to go off."""
        disk = self.disk
        ledger = self.ledger.after(self.clock() + self.limits.platform.off - self.ledger.clock)
        if self.price:
            ledger = ledger.at_price(*self.price, self.on_demand_usd)
        return ledger._replace(
            running=False, kept_for=disk.kept_for, kept_because=disk.kept_because, stored_since=disk.stored_since
        )

    def close(self, cause: str, reason: str) -> None:
        """The last entry of this boot."""
        awaits_successor = self.limits.replaces_nodes
        self._publish(self._closed_ledger()._replace(cause=cause, reason=reason, awaits_successor=awaits_successor))

    def give_back(self, cause: str, reason: str) -> None:
        """After `close`, end a spot node for good. Only then is it sure that nothing more is rented on its account."""
        assert self.backstop
        self.backstop.stop_replacing()
        self._publish(self._closed_ledger()._replace(cause=cause, reason=reason))

    def _publish(self, ledger: Ledger) -> None:
        self._copy(ledger)
        objects.write(self.store, self.key, ledger._asdict())
