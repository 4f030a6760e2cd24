"""Bring results home to `runs/JOB_ID/`. Only what changed travels, and a broken transfer goes on where it stopped."""

import contextlib
import json
import os
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from gpuherd.agent.jobs.results import only_grows
from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.errors import HerdError, StoreError
from gpuherd.agent.protocol.records import JobRecord, JobSummary
from gpuherd.agent.protocol.replies import FileFrame, Stamps
from gpuherd.agent.system import disk
from gpuherd.core.ssh.link import Frames, Link, Unreachable

from ..cluster.nodes import Cluster
from ..cluster.parallel import all_or_raise, side_by_side
from ..progress import Meter
from . import stored

JOB_JSON_VERSION = 1
Source = Callable[[Frames, Stamps, Stamps], object]
"""Given a receiver, `have` and `begun`, it produces the frames of the agent's `results.send`."""


def run_folder(job: str, runs: Path = Path("runs")) -> Path:
    return runs / job


def summary(job: JobRecord) -> JobSummary:
    """A job's record with its cost, as `job.json` and `fab jobs --json` have it. Set-up counts too."""
    now = time.time()
    spells = [((each["ended"] or now) - each["began"], each["hourly_usd"]) for each in job["attempts"]]
    seconds, usd = float(sum(length for length, _ in spells)), sum(length * price for length, price in spells) / 3600
    return {**job, "version": JOB_JSON_VERSION, "seconds": seconds, "cost_usd": usd}


def fetch(cluster: Cluster, job: JobRecord) -> Path:
    """What the reachable nodes hold arrives even if another is down, which is then the error."""
    folder, meter = cluster.stack.runs / job["id"], Meter("Fetched", cluster.sink)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".job.json").write_text(json.dumps(summary(job), indent=2) + "\n")
    with contextlib.suppress(FileNotFoundError):  # Another fab, fetching the same job, has just done so.
        os.replace(folder / ".job.json", folder / "job.json")

    def from_node(name: str) -> bool:
        """Whether nothing is left to fetch."""
        (folder / name / "outputs").mkdir(parents=True, exist_ok=True)
        try:
            stored.check_here(cluster, job)
            receive(folder / name, over(cluster.link(name), job["id"]), meter)
        except HerdError as error:
            return _from_store(cluster, job["id"], folder / name, meter, error)
        if job.get("cleaned") and (copy := stored.copy_of(cluster, job["id"], name)):
            receive(folder / name, copy.send, meter)
        return True

    _ = cluster.live
    if all(all_or_raise(side_by_side(from_node, job["nodes"]))) and job["ended"]:
        (folder / ".fetched").mkdir(exist_ok=True)
        (folder / ".fetched" / "attempts").write_text(str(len(job["attempts"])))
    return folder


def is_fetched(job: JobRecord, runs: Path = Path("runs")) -> bool:
    """Whether the job has ended and all of it has been brought to `runs`."""
    with contextlib.suppress(OSError):
        folder = run_folder(job["id"], runs)
        arrived = (folder / ".fetched" / "attempts").read_text() == str(len(job["attempts"]))
        return bool(job["ended"]) and arrived and all((folder / name / "outputs").is_dir() for name in job["nodes"])
    return False


def _from_store(cluster: Cluster, job: str, folder: Path, meter: Meter, why: HerdError) -> bool:
    name, copy = folder.name, stored.copy_of(cluster, job, folder.name)
    if copy:
        receive(folder, copy.send, meter)
        if copy.record["complete"]:
            return True
    here = copy is None or copy.inventory is cluster.inventory
    state = next((found.state for found in cluster.backend.live_nodes() if here and found.node.name == name), "gone")
    if state == "running" and (isinstance(why, Unreachable) or not cluster.inventory.store):
        raise why
    kept = f"these are its files as mirrored {copy.age} ago" if copy else "none of its files had been mirrored"
    on_disk = state in ("stopped", "stopping", "pending")
    rest = f" The rest is on its disk: fab start{cluster.stack.flag}, then fetch again." if on_disk else ""
    cluster.sink.warn(f"{name} went down before job {job} was mirrored in full, so {kept}.{rest}")
    return not on_disk


def fetch_workspace(cluster: Cluster) -> list[Path]:
    """The notebooks of each running node that has any, and from the store those of all others."""
    folder, meter = cluster.stack.runs / f"workspace-{cluster.inventory.cluster}", Meter("Fetched", cluster.sink)

    def from_node(link: Link) -> bool:
        if used := link.agent().has_workspace():
            receive(folder / link.name, over(link, ""), meter)
        return bool(used)

    answers = cluster.attempt(from_node, cluster.running)
    for answer in answers:
        if isinstance(answer, HerdError):
            cluster.sink.warn(f"Any notebooks there were not fetched: {answer.cause}")
    found = [folder / name for name, answer in zip(cluster.running, answers, strict=True) if answer is True]
    for name, copy in stored.workspaces(cluster).items():
        if cluster.stack.runs / name not in found:
            receive(cluster.stack.runs / name, copy.send, meter)
            found.append(cluster.stack.runs / name)
    return found


def over(link: Link, job: str) -> Source:
    return lambda frames, have, begun: link.agent(frames).fetch(job, have, begun)


def received(folder: Path) -> Stamps:
    """The stamps of the files that have arrived whole in a node's folder, and are still there."""
    notes = folder.parent / ".fetched" / folder.name
    lines = (notes / "ledger").read_text().splitlines() if (notes / "ledger").exists() else []
    return _Receiver(folder, notes, Meter(""), lambda _: None).recall(lines)[0]


def receive(folder: Path, source: Source, meter: Meter) -> None:
    notes = folder.parent / ".fetched" / folder.name
    with disk.locked(notes / "lock"), (notes / "ledger").open("a+", buffering=1) as ledger:
        receiver = _Receiver(folder, notes, meter, lambda entry: ledger.write(json.dumps(entry) + "\n"))
        ledger.seek(0)
        try:
            source(receiver.take, *receiver.recall(ledger.readlines()))
        finally:
            receiver.close()


class _Receiver:
    """The ledger has a line for each file begun or received, so a file that the user edits is not sent over it."""

    def __init__(self, folder: Path, notes: Path, meter: Meter, note: Callable[[object], object]) -> None:
        self.folder, self.notes, self.meter, self.note = folder, notes, meter, note
        self.header: FileFrame = {}
        self.file: BinaryIO | None = None

    def _part(self, path: str) -> Path:
        return self.folder / path if only_grows(path) else self.notes / manifest.digest(os.fsencode(path))

    def recall(self, lines: list[str]) -> tuple[Stamps, Stamps]:
        have, begun = {}, {}
        for line in lines:
            with contextlib.suppress(ValueError, OSError):
                path, stamp, whole = json.loads(line)
                if only_grows(path):
                    size = (self.folder / path).stat().st_size
                    have[path] = stamp if whole and size == stamp[0] else [size, 0]
                elif whole and os.path.lexists(self.folder / path):
                    have[path] = stamp
                elif not whole:
                    begun[path] = [*stamp, self._part(path).stat().st_size]
        return have, begun

    def take(self, message: FileFrame, data: bytes) -> None:
        if data:
            assert self.file
            self.file.write(data)
            self.meter.advance(len(data))
        elif "path" in message:
            self._begin(message)
        elif "whole" in message:
            self._end(message["whole"])
        elif "warning" in message:
            self.meter.sink.warn(f"{self.folder.name}: {message['warning']}")
        elif "unreadable" in message:
            self.meter.sink.warn(
                f"{self.folder / message['unreadable']} cannot be read on the node, and is left there."
            )
        else:
            self.meter.expect(message["bytes"])

    def _begin(self, header: FileFrame) -> None:
        path, self.header = header["path"], header
        target = self.folder / path
        if path.startswith("/") or ".." in path.split("/"):
            raise StoreError(f"The node sent a file named {path!r}, outside the results.", "Check that node.")
        self._make_way(target)
        if "target" in header:
            self._link(target, header["target"])
            return
        self.file = open(os.open(self._part(path), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb")  # noqa: SIM115
        self.file.truncate(self.file.seek(header["offset"]))
        self.note([path, header["stamp"], False])

    def _make_way(self, target: Path) -> None:
        """Nothing is written through a link. A file or folder that has become the other on the node is set aside."""
        parents = [parent for parent in reversed(target.parents) if parent.is_relative_to(self.folder)][1:]
        for path in (*parents, target):
            is_folder = path.is_dir() and not path.is_symlink()
            if os.path.lexists(path) and is_folder == (path == target):
                os.replace(path, f"{path}.{time.time_ns()}.old")
        target.parent.mkdir(parents=True, exist_ok=True)

    def _link(self, link: Path, target: str) -> None:
        inside = Path(os.path.abspath(link.parent / target)).is_relative_to(os.path.abspath(self.folder))
        if inside:
            link.unlink(missing_ok=True)
            link.symlink_to(target)
        else:
            self.meter.sink.warn(f"{link} is a link to {target}, outside the results, and is left on the node.")
        self.note([self.header["path"], self.header["stamp"], True])

    def _end(self, whole: bool) -> None:
        self.close()
        path, stamp = self.header["path"], self.header["stamp"]
        part, target = self._part(path), self.folder / path
        if not whole and part != target and target.exists():
            self.meter.sink.warn(f"{target} is being written just now, so the copy that you have was kept.")
            part.unlink()
            return
        if self.header["mode"] & stat.S_IXUSR:
            part.chmod(part.stat().st_mode | stat.S_IXUSR)
        os.utime(part, ns=(stamp[1], stamp[1]))
        os.replace(part, target)
        if whole:
            self.note([path, stamp, True])

    def close(self) -> None:
        if self.file:
            self.file.close()
            self.file = None
