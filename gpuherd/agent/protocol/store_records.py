"""The records in the results store. `store_keys` says where each lies."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, TypedDict

from .records import JobRequest, JobState, Outcome

STORING = "storing"
"""The phase of a spot job whose script has succeeded, until the store has the last files of all its nodes."""


class Item(NamedTuple):
    """An object, as a listing of the store gives it."""

    size: int
    modified: float
    """By the store's clock."""


class StoredFile(TypedDict, total=False):
    """An entry in the index of a file set."""

    stamp: list[int]
    mode: int
    inode: int
    target: str
    parts: list[list[Any]]
    """A digest and a size for each."""
    whole: bool
    came: float
    partial: StoredFile
    """Only in what earlier releases stored: a later version that looked cut short."""


class MirrorRecord(TypedDict, total=False):
    """What one node has mirrored: a job's `request`, `state` and `code`, or the `newest` notebook of a `node`."""

    complete: bool
    has_last_files: bool
    """The store has all that can be read of what a spot job's script left when it succeeded."""
    bytes: int
    files: int
    left: dict[str, str]
    """Some of the paths that could not be stored, each with the reason."""
    request: JobRequest
    state: JobState
    code: str
    node: str
    newest: int


def state_of(record: MirrorRecord, by_node: Mapping[str, MirrorRecord]) -> JobState:
    """A job's state on one node, given the records of all its nodes.

    It has succeeded as soon as the store has all their last files, even if they were lost before they could say so.
    """
    about, state = record["request"]["about"], record["state"]
    if state.get("phase") != STORING:
        return state
    for node in about["nodes"]:
        other = by_node.get(node, {})
        if not (other.get("has_last_files") and other["request"]["about"]["queued"] == about["queued"]):
            return state
    return {**state, **Outcome("succeeded", 0).as_state(state["attempts"][-1]["ended"]), "phase": "ended"}


class LeftBehind(TypedDict):
    """The results that `leave` has kept in the store, or on the host."""

    files: int
    bytes: int


class Remains(TypedDict):
    """What a host that a cluster has left still has."""

    folders: list[str]
    jobs: list[MirrorRecord]
    ledgers: list[dict[str, Any]]


class Roster(TypedDict, total=False):
    """The jobs on a node's disk, so that one whose record is missing from the store is not taken for absent."""

    jobs: list[str]


class StoreAddress(TypedDict, total=False):
    """How a node opens the store: its `folder`, or its `region` and `address`. `prefix` is a job's file set."""

    folder: str
    region: str
    address: str
    prefix: str


class ClusterSettings(TypedDict):
    cluster: str
    stack: str
    owner: str
    user: str
    gpus: int
    spot: bool
    schedule_group: str
    scheduler_role: str
    state: str
    """Stands for where the stack's state is kept. The first release has none."""
    groups: dict[str, str]
    """The Auto Scaling group of each spot node, by the node's name. Absent on demand, and in the releases."""
    extras_hourly_usd: float
    """What a spot node's disk and address cost. It is there when `groups` is."""
    list_prices: dict[str, float]
    """The on-demand price of each type that a spot node may be. Absent if it can be of only one."""


class Hook(TypedDict):
    """Where the guards send their messages. The address is a secret."""

    url: str
    stack: str


class BootRecord(TypedDict, total=False):
    version: int
    stage: str
    driver_problem: str
    host_key: str
    admitted: list[str]
