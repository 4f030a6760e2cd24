"""The records in the results store. `store_keys` says where each lies."""

from __future__ import annotations

from typing import Any, TypedDict

from .records import JobRequest, JobState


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
    seen_open: bool
    partial: StoredFile
    """A later version that looks cut short."""


class FileIndex(TypedDict, total=False):
    files: dict[str, StoredFile]


class MirrorRecord(TypedDict, total=False):
    """What one node has mirrored: a job's `request`, `state` and `code`, or the `newest` notebook of a `node`."""

    complete: bool
    bytes: int
    request: JobRequest
    state: JobState
    code: str
    node: str
    newest: int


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


class BootRecord(TypedDict, total=False):
    version: int
    stage: str
    driver_problem: str
    host_key: str
    admitted: list[str]
