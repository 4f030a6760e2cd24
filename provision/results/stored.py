"""Jobs as the store has them: those of stopped and lost nodes, and of the stack's earlier clusters."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

from gpuherd.agent.jobs.results import only_grows
from gpuherd.agent.protocol import manifest, store_keys
from gpuherd.agent.protocol.errors import HerdError, StoreError
from gpuherd.agent.protocol.records import FINAL, Attempt, JobDescription, JobRecord, JobState, record_of
from gpuherd.agent.protocol.replies import FileFrame, Stamps
from gpuherd.agent.protocol.store_records import MirrorRecord, StoredFile
from gpuherd.agent.store import objects
from gpuherd.core import history
from gpuherd.core.backends.interface import ReadableStore, backend_for
from gpuherd.core.inventory import Inventory
from gpuherd.core.ssh.link import Unreachable
from gpuherd.core.units import format_duration

from ..cluster.destroyed import remember
from ..cluster.nodes import Cluster

_THREADS = 8


@dataclass(frozen=True)
class StoredCopy:
    """What one node has mirrored of one job."""

    inventory: Inventory
    store: ReadableStore
    job: str
    node: str
    modified: float

    @cached_property
    def record(self) -> MirrorRecord:
        return objects.read_record(self.store, store_keys.record(self.job, self.node), MirrorRecord)

    @property
    def prefix(self) -> str:
        return store_keys.file_set(self.job, self.node)

    @cached_property
    def files(self) -> dict[str, StoredFile]:
        from gpuherd.agent.store.file_set import contents

        return contents(self.store, self.prefix)

    @property
    def age(self) -> str:
        return format_duration(max(0, self.store.now() - self.modified))

    def expires(self, submitted: float) -> float | None:
        """At the earliest. No part is older than the job, or than half the lifetime when it was last mirrored."""
        keep = self.inventory.guarded.keep_results
        return max(submitted, self.modified - keep / 2) + keep if keep else None

    def part(self, digest: str, prefix: str = "") -> bytes:
        from gpuherd.agent.store.file_set import part_key

        data = self.store.get(part_key(prefix or self.prefix, digest))
        if data is None or manifest.digest(data) != digest:
            raise StoreError(
                f"A part of {self.job} on {self.node} is {'missing from' if data is None else 'damaged in'} the store.",
                "If the job is running, try again. Otherwise its results have begun to expire.",
            )
        return data

    def read(self, path: str, offset: int = 0) -> Iterator[bytes]:
        """A file's content from `offset` on."""
        parts = self.files.get(path, {}).get("parts", [])
        ends = itertools.accumulate(size for _, size in parts)
        wanted = [
            (digest, max(0, offset - end + size))
            for (digest, size), end in zip(parts, ends, strict=True)
            if end > offset
        ]
        with ThreadPoolExecutor(_THREADS) as pool:
            for start in range(0, len(wanted), _THREADS):
                yield from pool.map(lambda one: self.part(one[0])[one[1] :], wanted[start : start + _THREADS])

    def send(self, put: Callable[[FileFrame, bytes], object], have: Stamps, begun: Stamps) -> None:
        """A `Source` for `results.receive`. What came from the node since the last mirror is newer, and stays."""
        offsets = {}
        for path, entry in sorted(self.files.items()):
            size, modified = entry["stamp"]
            if only_grows(path):
                if path not in have or have[path][0] < size:
                    offsets[path] = have.get(path, [0])[0]
            elif path not in have or (
                have[path] != entry["stamp"] and (self.record["complete"] or have[path][1] < modified)
            ):
                offsets[path] = begun[path][2] if begun.get(path, [])[:2] == entry["stamp"] else 0
        put({"bytes": sum(self.files[path]["stamp"][0] - offset for path, offset in offsets.items())}, b"")
        paths = list(offsets)

        def head_start(path: str) -> Iterator[bytes]:
            """Small files are asked for side by side."""
            content = self.read(path, offsets[path])
            return itertools.chain([next(content, b"")], content)

        with ThreadPoolExecutor(_THREADS) as pool:
            for batch in _batches(paths, lambda path: self.files[path]["stamp"][0]):
                for path, content in zip(batch, pool.map(head_start, batch), strict=True):
                    entry = self.files[path]
                    header = FileFrame(path=path, stamp=entry["stamp"], mode=entry["mode"], offset=offsets[path])
                    if "target" in entry:
                        put({**header, "target": entry["target"]}, b"")
                    else:
                        put(header, b"")
                        for data in filter(None, content):
                            put({}, data)
                        put({"whole": True}, b"")


def _batches(paths: list[str], size: Callable[[str], int]) -> Iterator[list[str]]:
    """Groups that fit in memory."""
    batch, total = [], 0
    for path in paths:
        batch.append(path)
        total += size(path)
        if total > 1 << 25:
            yield batch
            batch, total = [], 0
    yield batch


def _each_store(cluster: Cluster, prefix: str) -> Iterator[StoredCopy]:
    """Of the stack's clusters, oldest first."""
    known = remember(cluster)
    earlier = [each.inventory for each in history.of_stack(known.project, known.stack)]
    earlier = [inventory for inventory in earlier if inventory.cluster != cluster.inventory.cluster]

    def look(inventory: Inventory) -> list[StoredCopy]:
        own = inventory is cluster.inventory
        try:
            store = (cluster.backend if own else backend_for(inventory)).store()
            items = store.listing(store_keys.RECORDS + prefix) if store else {}
        except HerdError as error:
            if own:
                raise
            cluster.sink.warn(f"The jobs of the earlier cluster {inventory.cluster} are left out. {error.cause}")
            return []
        names = {key: key.removeprefix(store_keys.RECORDS).removesuffix(".json").split("/") for key in items}
        return [
            StoredCopy(inventory, store, job, node, items[key].modified) for key, (job, node) in names.items() if store
        ]

    with ThreadPoolExecutor(_THREADS) as pool:
        yield from itertools.chain.from_iterable(pool.map(look, [*earlier, cluster.inventory]))


def copies(cluster: Cluster, job: str = "") -> dict[str, dict[str, StoredCopy]]:
    """Job -> node -> copy. A job that was resumed on a later cluster is taken from there."""
    found: dict[str, dict[str, StoredCopy]] = {}
    for copy in _each_store(cluster, job and f"{job}/"):
        before = found.setdefault(copy.job, {}).get(copy.node)
        if before is None or "bytes" in copy.record:  # Or the node was lost before its first mirror.
            found[copy.job][copy.node] = copy
    found.pop(store_keys.WORKSPACE, None)
    return found


def copy_of(cluster: Cluster, job: str, node: str) -> StoredCopy | None:
    return copies(cluster, job).get(job, {}).get(node)


def workspaces(cluster: Cluster) -> dict[str, StoredCopy]:
    """By folder below runs/. That of a replaced machine is named after the machine."""
    found: dict[str, StoredCopy] = {}
    for copy in sorted(_each_store(cluster, f"{store_keys.WORKSPACE}/"), key=lambda copy: -copy.modified):
        folder = f"workspace-{copy.inventory.cluster}"
        usual = f"{folder}/{copy.record['node']}"
        found[f"{folder}/{copy.node}" if usual in found else usual] = copy
    return found


def _record(copy: StoredCopy, may_be_running: bool) -> JobRecord:
    job = record_of(copy.record["request"]["about"], copy.record["state"])
    if job["state"] in FINAL or may_be_running:
        return job
    attempts: list[Attempt] = [
        {**each, "ended": each["ended"] or max(copy.modified, each["began"])} for each in job["attempts"]
    ]
    reason = f"{copy.node} went down before the job had ended."
    ending: JobState = {
        "state": "interrupted",
        "phase": "ended",
        "behind": None,
        "ended": copy.modified,
        "reason": reason,
    }
    return {**job, **ending, "cause": "lost", "attempts": attempts}


def records(cluster: Cluster, skip: set[str], silent: set[str]) -> list[JobRecord]:
    """The stored jobs not in `skip`. On a `silent` node, which runs but does not answer, a job may well go on."""

    def record(by_node: dict[str, StoredCopy]) -> JobRecord:
        latest = max(by_node.values(), key=lambda copy: copy.modified).inventory
        copy = min((each for each in by_node.values() if each.inventory == latest), key=lambda each: each.node)
        return _record(copy, latest is cluster.inventory and copy.node in silent)

    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(record, [by_node for job, by_node in copies(cluster).items() if job not in skip]))


def check_here(cluster: Cluster, job: JobDescription) -> None:
    if job["cluster"] != cluster.inventory.cluster:
        raise StoreError(f"Job {job['id']} ran on an earlier cluster, and left nothing in the store.", "See: fab jobs")


def node_runs(cluster: Cluster, node: str) -> bool:
    """Asked afresh, since a guard may have stopped it a moment ago."""
    return any(found.node.name == node and found.state == "running" for found in cluster.backend.live_nodes())


def replay(
    cluster: Cluster,
    job: JobDescription,
    node: str,
    offsets: dict[str, int],
    show: Callable[[str, bytes], object],
    why: HerdError,
) -> JobRecord:
    """The rest of the logs and the record of a node that cannot be asked for them; `why` says why not."""
    copy = None
    with contextlib.suppress(HerdError):
        if not (isinstance(why, Unreachable) and node_runs(cluster, node)):
            copy = copy_of(cluster, job["id"], node)
    if copy is None:
        raise why
    for log, offset in offsets.items():
        for data in copy.read(log, offset):
            show(log, data)
    return _record(copy, may_be_running=False)
