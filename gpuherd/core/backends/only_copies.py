"""Before a node's disk is deleted: whether it holds the only copy of anything, by the store's word."""

import os

from gpuherd.agent.guard.ledgers import read_ledgers
from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.budget import Limits
from gpuherd.agent.protocol.errors import NodeError
from gpuherd.agent.protocol.records import FINAL
from gpuherd.agent.protocol.store_records import MirrorRecord, Roster
from gpuherd.agent.store import objects
from gpuherd.agent.store.objects import Store

CHECKED = "GPUHERD_CHECKED"
"""Set for Pulumi by `fab down`, which has fetched everything or has been told to go on without."""


def are_checked() -> bool:
    return bool(os.environ.get(CHECKED))


def refusal(node: str, why: str) -> NodeError:
    return NodeError(
        f"{node} is kept: {why}",
        f"To fetch its files and then destroy it: {fab('down')}\nTo lose them: {fab('down', force=True)}",
        "only-copy",
    )


def of_node(store: Store, limits: Limits, node: str, machine: str, running: bool) -> str:
    """What the store may lack of a node, in words. Empty if it has everything."""
    entry = read_ledgers(store, store_keys.ledger(machine), strict=False).get(store_keys.ledger(machine))
    roster = store.listing(store_keys.roster(node).rpartition("/")[0] + "/").get(store_keys.roster(node))
    if limits.replaces_nodes and not entry:  # A replacement that has not got as far as its guard.
        return ""
    if not (entry and entry.ledger.boot):  # No job has run since it was last started.
        if not roster or (entry and roster.modified < entry.ledger.first):  # The list is of a machine before it.
            return ""
    elif entry.ledger.cause == "lost" or (entry.ledger.running and not (running and entry.heard(limits))):
        return "its guard went silent, so it may hold what was never mirrored."
    jobs = objects.read_record(store, store_keys.roster(node), Roster).get("jobs")
    if jobs is None:
        return "the store has no list of its jobs."
    for job in jobs:
        record = objects.read_record(store, store_keys.record(job, node), MirrorRecord)
        if why := _lacking(record, f"job {job}"):
            return why
    notebooks = objects.read_record(store, store_keys.record(store_keys.WORKSPACE, machine), MirrorRecord)
    return _lacking(notebooks, "its notebooks") if notebooks else ""


def check_nothing_was_left(store: Store, node: str) -> None:
    """After a last mirror of a stopped node: raise if it had to pass over a file."""
    for key in store.listing(store_keys.RECORDS):
        record = objects.read_record(store, key, MirrorRecord)
        if record.get("left") and (key.endswith(f"/{node}.json") or record.get("node") == node):
            raise refusal(node, _lacking(record, key.split("/")[-2]))


def _lacking(record: MirrorRecord, what: str) -> str:
    for path, why in record.get("left", {}).items():
        return f"{path} of {what} could not be stored: {why}."
    if "state" in record and record["state"]["state"] not in FINAL:
        return f"{what} has not ended."
    return "" if record.get("complete") else f"the store does not have all of {what}."


def growth(store: Store) -> tuple[int, float]:
    """Changes for as long as a mirror gets anywhere."""
    parts = [item for key, item in store.listing(store_keys.FILE_SETS).items() if "/parts/" in key]
    return len(parts), max((item.modified for item in parts), default=0)
