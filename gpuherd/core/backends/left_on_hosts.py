"""This machine's notes on a destroyed cluster of the user's own hosts: the records of its jobs, and its ledgers.

They have the form of a results store, so they are read like one. The jobs' files stay on the hosts.
"""

from dataclasses import replace
from pathlib import Path, PurePosixPath

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.store_records import Remains
from gpuherd.agent.store import objects
from gpuherd.core.home import home
from gpuherd.core.inventory import Inventory


def _folder(cluster: str) -> Path:
    return home() / "left" / cluster


def note(work_dir: str, remains: Remains) -> None:
    """`work_dir` is a node's, which ends in the names of the cluster and the node."""
    cluster, node = PurePosixPath(work_dir).parts[-2:]
    store = objects.Folder(_folder(cluster))
    for record in remains["jobs"]:
        about = record["request"]["about"]
        objects.write(store, store_keys.record(about["id"], about["nodes"][record["request"]["rank"]]), record)
    for number, ledger in enumerate(remains["ledgers"]):
        objects.write(store, store_keys.ledger(f"{node}-{number}"), {**ledger, "running": False})
    store.put(f"{store_keys.NODES}{node}", b"")


def as_left(inventory: Inventory) -> Inventory:
    """A destroyed cluster's inventory, with these notes as its store if it has any."""
    folder = _folder(inventory.cluster)
    return replace(inventory, store=str(folder)) if inventory.is_borrowed and folder.exists() else inventory
