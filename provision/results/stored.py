"""Jobs as the store has them: those of stopped and lost nodes, and of the stack's earlier clusters."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from gpuherd.agent import selection
from gpuherd.agent.jobs import log_tail
from gpuherd.agent.jobs.result_frames import Put
from gpuherd.agent.jobs.results import PREVIOUS, Left, only_grows
from gpuherd.agent.protocol import damage, manifest, store_keys
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import HerdError, StoreError
from gpuherd.agent.protocol.records import JobDescription, JobRecord, decode, record_of
from gpuherd.agent.protocol.replies import FileFrame, Stamps
from gpuherd.agent.protocol.store_records import STORING, MirrorRecord, StoredFile, state_of
from gpuherd.agent.queue.observations import ClusterView, Observation, Source, resolve
from gpuherd.agent.selection import Selection
from gpuherd.agent.store import objects
from gpuherd.agent.system.pools import in_order
from gpuherd.core.backends.interface import ReadableStore, backend_for
from gpuherd.core.inventory import Inventory
from gpuherd.core.ssh.link import Unreachable
from gpuherd.core.units import format_duration

from ..cluster.destroyed import earlier_clusters
from ..cluster.nodes import Nodes

if TYPE_CHECKING:
    from gpuherd.agent.store.file_set import Index

_THREADS = 8
_BATCH_BYTES, _BATCH_PARTS = 1 << 20, 8


@dataclass(frozen=True)
class StoredCopy:
    """What one node has mirrored of one job."""

    inventory: Inventory
    store: ReadableStore
    job: str
    node: str
    modified: float

    @cached_property
    def _read(self) -> MirrorRecord | damage.Damaged:
        key = store_keys.record(self.job, self.node)
        shape = damage.MIRRORED_WORKSPACE if self.job == store_keys.WORKSPACE else damage.MIRRORED_JOB
        try:
            found = decode(MirrorRecord, objects.read_intact(self.store, key, shape))
        except damage.Damaged as error:
            return error
        return found or damage.Damaged.at(f"{key} in the store", "missing")

    @property
    def damage(self) -> HerdError | None:
        return self._read if isinstance(self._read, HerdError) else None

    @property
    def record(self) -> MirrorRecord:
        """One that is damaged says no more than that the copy is not known to be complete."""
        if isinstance(self._read, HerdError):
            return {"complete": False, "node": self.node, "newest": 1 << 63}
        return self._read

    def observation(self, others: Iterable["StoredCopy"] = ()) -> Observation:
        """`others` are the job's copies from all of its nodes."""
        if self.damage:
            about: JobDescription = {**damage.unknown_description(self.job), "cluster": self.inventory.cluster}
            about["nodes"] = [node.name for node in self.inventory.nodes]
            job = record_of(about, damage.unknown_state(self.damage, self.modified))
        else:
            state = self.record["state"]
            if state.get("phase") == STORING:
                state = state_of(self.record, {each.node: each.record for each in (self, *others)})
            job = record_of(self.record["request"]["about"], state)
        return Observation(job, Source.STORED_FOLDER, self.node, self.modified)

    def is_complete(self, job: JobRecord) -> bool:
        """Whether the node has nothing more. Not so if the job has been resumed since, or worked on by hand."""
        if not self.record["complete"] or self.record["state"].get("by_hand", 0) < job.get("by_hand", 0):
            return False
        return len(self.record["state"]["attempts"]) >= len(job["attempts"])

    @property
    def is_cut_short(self) -> bool:
        """Whether the job was cleaned off its node before the mirror had it all. Then only runs/ has the rest."""
        return bool(self.record.get("state", {}).get("unmirrored"))

    def has_all_files(self, job: JobRecord) -> bool:
        return self.is_complete(job) and not self.is_cut_short

    @property
    def prefix(self) -> str:
        return store_keys.file_set(self.job, self.node)

    @cached_property
    def _index(self) -> "Index":
        from gpuherd.agent.store.file_set import index_key, read_index

        record, found = self.record, read_index(self.store, self.prefix)  # The index is written before the record.
        if not found.files and (record.get("bytes") or record.get("files")):
            raise damage.Damaged.at(f"{index_key(self.prefix)} in the store", "missing")
        return found

    @property
    def files(self) -> dict[str, StoredFile]:
        return self._index.files

    @cached_property
    def previous(self) -> dict[str, StoredFile]:
        """The versions that the job has since replaced or deleted, by the paths that they get at home."""
        return {f"{PREVIOUS}/{path}": entry for path, entry in self._index.previous.items()}

    @property
    def age(self) -> str:
        return format_duration(max(0, self.store.now() - self.modified))

    def expires(self, submitted: float, fetched: bool = False) -> float | None:
        """When the copy expires.

        At the earliest. No part is older than the job, or than half the lifetime when it was last mirrored.
        """
        limits = self.inventory.guarded
        keep = limits.keep_results or (limits.keep_fetched if fetched else None)
        return max(submitted, self.modified - keep / 2) + keep if keep else None

    def part(self, digest: str) -> bytes:
        return read_part(self.store, self.prefix, digest, f"{self.job} on {self.node}")

    def _parts_from(self, path: str, offset: int) -> Iterator[tuple[str, int, int]]:
        """The digest of each part, the bytes to skip in it, and its size."""
        for digest, size in (self.files.get(path) or self.previous.get(path, {})).get("parts", []):
            if offset < size:
                yield digest, max(0, offset), size
            offset -= size

    def read(self, path: str, offset: int = 0) -> Iterator[bytes]:
        """A file's content from `offset` on."""
        with ThreadPoolExecutor(_THREADS) as pool:
            yield from in_order(pool, lambda one: self.part(one[0])[one[1] :], self._parts_from(path, offset), _THREADS)

    def tail(self, lines: int) -> int:
        """The offset of the last lines of the log."""
        size = self.files["log.txt"]["stamp"][0] if "log.txt" in self.files else 0
        start = max(0, size - (lines << 16))
        end = b"".join(self.read("log.txt", start))
        return log_tail.offset(size, lines, lambda at, length: end[at - start : at - start + length])

    def send(self, put: Put, have: Stamps, begun: Stamps, wanted: Selection | None = None) -> None:
        """A `Source` for `results.receive`. What came from the node since the last mirror is newer, and stays."""
        files, offsets = self.files, {}
        is_final = self.record["complete"] and not self.is_cut_short
        last: FileFrame = {}
        if wanted:
            files = files | self.previous if asks_for_previous(wanted) else files
            chosen, last = selection.choose(wanted, {path: entry["stamp"] for path, entry in files.items()}, have)
            files = {path: files[path] for path in chosen}
        for path, entry in files.items():
            size, modified = entry["stamp"]
            if only_grows(path):
                if path not in have or have[path][0] < size:
                    offsets[path] = have.get(path, [0])[0]
            elif path not in have or (have[path] != entry["stamp"] and (is_final or have[path][1] < modified)):
                offsets[path] = begun[path][2] if begun.get(path, [])[:2] == entry["stamp"] else 0
        put({"bytes": sum(files[path]["stamp"][0] - offset for path, offset in offsets.items())}, b"")
        left: Left = dict(self.record.get("left", {}))
        parts = (part for path, offset in offsets.items() for part in self._parts_from(path, offset))
        with ThreadPoolExecutor(_THREADS) as pool:
            arriving = itertools.chain.from_iterable(in_order(pool, self._download, _batches(parts), _THREADS))
            for path, offset in offsets.items():
                pieces = itertools.islice(arriving, sum(1 for _ in self._parts_from(path, offset)))
                if problem := _frame(put, path, files[path], offset, pieces):
                    left[path] = problem.cause
        put({**last, "left": left}, manifest.pack([path] for path in files))

    def _download(self, batch: list[tuple[str, int, int]]) -> list[bytes | StoreError]:
        found: list[bytes | StoreError] = []
        for digest, skipped, _ in batch:
            try:
                found.append(self.part(digest)[skipped:])
            except StoreError as error:
                found.append(error)
        return found


def asks_for_previous(wanted: Selection) -> bool:
    return any(glob.partition("/")[0] == PREVIOUS for glob in wanted.get("only", ()))


def read_part(store: ReadableStore, prefix: str, digest: str, whose: str) -> bytes:
    from gpuherd.agent.store.file_set import part_key

    data = store.get(part_key(prefix, digest))
    if data is None or manifest.digest(data) != digest:
        raise StoreError(
            f"A part of {whose} is {'missing from' if data is None else 'damaged in'} the store.",
            "If the job is running, try again. Otherwise its results have begun to expire.",
        )
    return data


def addresses(store: ReadableStore, prefix: str, files: dict[str, StoredFile]) -> dict[str, str]:
    """Where a node can download each part of these files, by digest."""
    from gpuherd.agent.store.file_set import part_key

    digests = {digest for entry in files.values() for digest, _ in entry["parts"]}
    return {digest: store.address(part_key(prefix, digest)) for digest in digests}


def _frame(
    put: Put, path: str, entry: StoredFile, offset: int, pieces: Iterator[bytes | StoreError]
) -> StoreError | None:
    """Takes all of `pieces`, also after one that could not be had, and returns that one."""
    header = FileFrame(path=path, stamp=entry["stamp"], mode=entry["mode"], offset=offset)
    if not entry["whole"]:
        header["open"] = True
    if "target" in entry:
        put({**header, "target": entry["target"]}, b"")
        return None
    single, problem = not offset and len(entry["parts"]) == 1, None
    if not single:
        put(header, b"")
    for piece in pieces:
        if isinstance(piece, StoreError):
            problem = piece
        elif not problem:
            put({**header, "whole": True} if single else {}, piece)
    if not (single or problem):
        put({"whole": True}, b"")
    return problem


def _batches(parts: Iterable[tuple[str, int, int]]) -> Iterator[list[tuple[str, int, int]]]:
    """Small parts are handed to a thread a few at a time."""
    batch, total = [], 0
    for part in parts:
        batch.append(part)
        total += part[2]
        if total >= _BATCH_BYTES or len(batch) >= _BATCH_PARTS:
            yield batch
            batch, total = [], 0
    yield batch


Copies = dict[str, dict[str, StoredCopy]]
"""By job and by node."""


def _each_store(cluster: Nodes, prefix: str) -> Iterator[StoredCopy]:
    """Of the stack's clusters, oldest first."""
    earlier = earlier_clusters(cluster)

    def look(inventory: Inventory) -> list[StoredCopy]:
        own = inventory is cluster.inventory
        try:
            store = (cluster.backend if own else backend_for(inventory)).store()
            items = store.listing(store_keys.RECORDS + prefix) if store else {}
        except HerdError as error:
            if own and cluster.running != cluster.names:
                raise
            whose = "that only the store has" if own else f"of the earlier cluster {inventory.cluster}"
            cluster.sink.warn(f"The jobs {whose} are left out. {error.cause}")
            return []
        names = {key: key.removeprefix(store_keys.RECORDS).removesuffix(".json").split("/") for key in items}
        return [
            StoredCopy(inventory, store, name[0], name[1], items[key].modified)
            for key, name in names.items()
            if store and len(name) == 2
        ]

    with ThreadPoolExecutor(_THREADS) as pool:
        yield from itertools.chain.from_iterable(pool.map(look, [*earlier, cluster.inventory]))


def copies(cluster: Nodes, job: str = "") -> Copies:
    """A job that was resumed on a later cluster is taken from there."""
    found: Copies = {}
    for copy in _each_store(cluster, job and f"{job}/"):
        before = found.setdefault(copy.job, {}).get(copy.node)
        if before is None or "bytes" in copy.record:  # Or the node was lost before its first mirror.
            found[copy.job][copy.node] = copy
    found.pop(store_keys.WORKSPACE, None)
    return found


def list_meanwhile(cluster: Nodes) -> Future[Copies]:
    """All `copies`, which are listed while the caller asks the nodes."""
    _ = cluster.live  # Once, not in both threads.
    pool = ThreadPoolExecutor(1)
    listing = pool.submit(copies, cluster)
    pool.shutdown(wait=False)
    return listing


def copy_of(cluster: Nodes, job: str, node: str) -> StoredCopy | None:
    return copies(cluster, job).get(job, {}).get(node)


def workspaces(cluster: Nodes) -> dict[str, StoredCopy]:
    """By folder below runs/. That of a replaced machine is named after the machine."""
    found: dict[str, StoredCopy] = {}
    for copy in sorted(_each_store(cluster, f"{store_keys.WORKSPACE}/"), key=lambda copy: -copy.modified):
        folder = f"workspace-{copy.inventory.cluster}"
        usual = f"{folder}/{copy.record['node']}"
        found[f"{folder}/{copy.node}" if usual in found else usual] = copy
    return found


def observations(found: Copies, skip: set[str], only: Collection[str] | None = None) -> list[Observation]:
    """What the stored records say of the jobs that are not in `skip`."""
    wanted = [
        copy
        for job, by_node in found.items()
        if job not in skip and (only is None or job in only)
        for copy in by_node.values()
    ]
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(in_order(pool, lambda copy: copy.observation(found[copy.job].values()), wanted))


def check_here(cluster: Nodes, job: JobDescription) -> None:
    if job["cluster"] != cluster.inventory.cluster:
        raise StoreError(
            f"Job {job['id']} ran on an earlier cluster, and left nothing in the store.", f"See: {fab('jobs')}"
        )


def node_runs(cluster: Nodes, node: str) -> bool:
    """Whether a node runs. Asked afresh, since a guard may have stopped it a moment ago."""
    return any(found.node.name == node and found.state == "running" for found in cluster.backend.live_nodes())


def replay(
    cluster: Nodes,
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
    return resolve([copy.observation()], ClusterView(cluster.inventory.cluster, nodes={}, most_nodes=0))
