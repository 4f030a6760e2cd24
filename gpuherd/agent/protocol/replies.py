"""What the agent answers, and the frames that it streams before an answer."""

from __future__ import annotations

from typing import Dict, List, Literal, Optional, TypedDict

from .records import GpuRecord, JobRecord
from .store_records import LeftBehind

Stamps = Dict[str, List[int]]
"""Each file's size and modification time by path. For a file that has only begun to arrive, an offset follows."""
Reading = Dict[str, Optional[float]]
"""A row of telemetry. None is unknown, which is never the same as zero."""


class LogFrame(TypedDict, total=False):
    """A piece of the `log` up to the offset `to`, or the job's `record` when that has changed."""

    log: str
    to: int
    record: JobRecord


class FileFrame(TypedDict, total=False):
    """A frame of a fetch. See `result_frames.send`."""

    bytes: int
    path: str
    stamp: list[int]
    offset: int
    mode: int
    target: str
    whole: bool
    open: bool
    warning: str
    hole: int
    left: dict[str, str]
    left_behind: LeftBehind
    partial: bool


class NodeFacts(TypedDict, total=False):
    cores: int
    memory_bytes: int
    disk_free_bytes: int
    nvcc: str | None
    cuda: str | None
    gpus: list[GpuRecord]
    occupants: list[str]
    driver_fault: list[str]
    older_release: list[str]
    """The cause and the remedy, if processes of an older release run there."""
    faults: list[str]
    """Of single cards."""
    ends_jobs: bool
    checks: list[tuple[str, Literal["ok", "warn", "fail"], str, str]]
    """From a login node, in place of all else: subject, status, detail and remedy."""


class CleanReport(TypedDict):
    freed: int
    free: int
    unfetched: dict[str, int]
    unmirrored: list[str]
    """The jobs whose results are home, and were kept since the store does not have them yet."""
    in_use: bool
    cache: int


class Snapshot(TypedDict, total=False):
    now: float
    host: Reading | None
    gpus: list[Reading]
    names: dict[str, str]
    scalars: dict[str, float]
    step: int
    steps: int
    stepped: float
    steps_per_s: float


class ServiceRecord(TypedDict, total=False):
    version: int
    host: str
    """Where the node reaches it, if not on its own loopback."""
    port: int
    token: str
    certificate: str
    """That of a server which speaks TLS."""
    cleanup: list[str] | None
