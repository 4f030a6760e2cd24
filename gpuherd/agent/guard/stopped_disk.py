"""When a stopped node is terminated, so that its disk does not take the bill past the cap.

Only a node's own guard orders that, as it stops, and only if the store has all that the user wrote. Others may move the
time, since a node that goes on running spends the money that the disk was to last on. They never order it anew: a node
calls its deletion off when it starts, and nobody can tell for sure that it is not starting.
"""

from __future__ import annotations

from pathlib import Path
from typing import Iterable, NamedTuple

from ..jobs import job_folder, results
from ..protocol import budget, store_keys
from ..protocol.advice import fab
from ..protocol.budget import DAY, FOREVER, Ledger, Limits, StoredLedger
from ..store.objects import Store
from . import home_folder

UNKNOWN = "it stopped before its guard could tell whether the store has everything"
HOME_FILES = "its home folder has files that are not in the store, such as"
_HOURS_A_MONTH = 730
LATE_SECONDS = 600
"""A schedule fires up to a minute late, and the disk is charged for until the node has been terminated."""
_LEAST_SECONDS = 900
"""A node that reboots must have time to call its deletion off."""
_TIME_TO_FETCH = 7 * DAY
"""For which the store must keep the results after their node is gone, unless the user has chosen the time."""


class Contents(NamedTuple):
    """What the user has written on a node's disk, beside what the store has."""

    unstored: str = ""
    """What the store lacks, in words."""
    stored_since: float | None = None
    """When the oldest of the rest went to the store."""


def contents(root: Path, home: Path, store: Store, ledger: Ledger, limits: Limits) -> Contents:
    """Of a node whose last mirror was complete."""
    records, times = store.listing(store_keys.RECORDS), []
    for name in job_folder.stamps(root):
        job = job_folder.JobFolder(root, name)
        if not job.has_begun() or job.saved_state().get("cleaned"):
            continue
        began = max(ledger.first, job.request["about"]["submitted"])
        if store_keys.record(name, ledger.node) in records:
            times.append(began)
        elif limits.keep_results or store.now() < began + (limits.keep_fetched or FOREVER):
            # Otherwise it has expired, which with no `keep_results` a job does only once it has been fetched.
            return Contents(f"the store no longer has job {name}")
    if results.workspace(root):
        times.append(ledger.first)
    if path := home_folder.first_own_file(home, root, ledger.first):
        return Contents(f"{HOME_FILES} {path!r}")
    return Contents("", min(times, default=None))


def planned(limits: Limits, ledger: Ledger, entries: Iterable[StoredLedger], now: float) -> Ledger:
    """The ledger of a node whose files are all stored, with how long its disk is kept, or why it is kept for good."""
    seconds = limits.delete_after or FOREVER
    if limits.capped and limits.delete_at_cap:
        seconds = min(seconds, _affordable(limits, entries, leases=4))
    if seconds == FOREVER:
        return ledger._replace(kept_for=None, kept_because="deleteAfter is none")
    expiry = FOREVER if ledger.stored_since is None else ledger.stored_since + (limits.keep_results or FOREVER)
    if expiry < now + seconds + (0 if limits.delete_after else _TIME_TO_FETCH):
        return ledger._replace(
            kept_for=None, kept_because="its results would expire from the store too soon (keepResults)"
        )
    return ledger._replace(kept_for=seconds, kept_because="")


def moment_of(ledger: Ledger, now: float) -> float | None:
    """The time for the schedule of a ledger that is written now."""
    return None if ledger.kept_for is None else now + ledger.kept_for


def overdue(limits: Limits, found: dict[str, StoredLedger]) -> list[str]:
    """The keys of the stopped machines whose deletion would come too late, now that others have run for longer."""
    if not (limits.capped and limits.delete_at_cap):
        return []
    latest = _affordable(limits, found.values(), leases=2) + 60
    return [key for key, entry in found.items() if (entry.settled(limits).kept_for or 0) > latest]


def kept_warning(node: str, hourly_usd: float, because: str) -> str:
    return (
        f"The disk of {node} is kept, since {because or UNKNOWN}. It costs ${hourly_usd * _HOURS_A_MONTH:.2f} a month, "
        f"also past the budget. To save what is on it: {fab('start')}. To end the charges: {fab('down')}"
    )


def _affordable(limits: Limits, entries: Iterable[StoredLedger], leases: int) -> float:
    """For how long the disks can be paid for, if the nodes that run go on for so many leases."""
    seconds = budget.disks_last(limits, list(entries), leases * limits.platform.silence)
    return max(_LEAST_SECONDS, seconds - LATE_SECONDS)
