"""Bring results home to `runs/JOB_ID/`. Only what changed travels, and a broken transfer goes on where it stopped."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from gpuherd.agent.jobs.results import PREVIOUS, Left
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.damage import Damaged
from gpuherd.agent.protocol.errors import HerdError, JobError
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.records import JobDescription, JobRecord, JobSummary, time_and_cost
from gpuherd.agent.protocol.store_records import LeftBehind
from gpuherd.agent.selection import Selection, is_partial, matcher
from gpuherd.agent.system import disk
from gpuherd.core.ssh.link import Link

from ..cluster.destroyed import holder_of
from ..cluster.nodes import Nodes
from ..cluster.parallel import all_or_raise, side_by_side
from ..progress import Meter
from . import receiver, stored
from .receiver import Source as Source
from .receiver import receive as receive
from .receiver import received as received
from .runs_folder import link_if_newest, private_folder

JOB_JSON_VERSION = 1
_NAMED = 10


class Incomplete(HerdError):
    """Some files are not home. All others are."""

    code = "incomplete"


def run_folder(job: str, runs: Path = Path("runs")) -> Path:
    return runs / job


def node_folder(job: JobDescription, node: str, runs: Path) -> Path:
    """Folders go by rank, so that node0/ is a job's first node wherever it ran."""
    return Path(_node_path(job, node, runs))


def _node_path(job: JobDescription, node: str, runs: Path) -> str:
    """As text, which is much faster for a listing of thousands of jobs."""
    return f"{runs}/{job['id']}/node{job['nodes'].index(node)}"


def summary(job: JobRecord) -> JobSummary:
    """A job's record with its cost, as `job.json` and `fab jobs --json` have it. Set-up counts too."""
    seconds, usd = time_and_cost(job["attempts"], time.time())
    return {**job, "version": JOB_JSON_VERSION, "seconds": seconds, "cost_usd": usd}


def write_record(job: JobRecord, runs: Path) -> None:
    folder = private_folder(runs, job["id"])
    draft = folder / f".job.{os.urandom(8).hex()}"  # Another thread or fab may be fetching the same job.
    draft.write_text(json.dumps(summary(job), indent=2) + "\n")
    os.replace(draft, folder / "job.json")


def later_cluster(job: JobRecord, runs: Path) -> str:
    """Another cluster on which the job has gone on since this record, by the one in runs/. Empty if there is none."""
    at_home = disk.read_record(run_folder(job["id"], runs) / "job.json", JobSummary)
    is_later = at_home.get("queued", 0) > job.get("queued", 0) and at_home.get("cluster") != job["cluster"]
    return at_home.get("cluster", "") if is_later else ""


def fetch(cluster: Nodes, job: JobRecord, only: Sequence[str] = (), metrics: bool = False) -> Path:
    """Bring a job's results home: all but what it is to `leave`, or `only` some, or those that hold its `metrics`.

    Whatever can be had arrives, even if a file or a node cannot, which is then the error.
    """
    if later := later_cluster(job, cluster.stack.runs):
        cluster.sink.say(f"Job {job['id']} has gone on in the cluster {later}. Its results come from there now.")
        return run_folder(job["id"], cluster.stack.runs)
    with holder_of(cluster, job) as holder:
        return _fetch(holder, job, _selection(job, only, metrics))


def _selection(job: JobDescription, only: Sequence[str] = (), metrics: bool = False) -> Selection:
    """Empty if everything is wanted."""
    if not (only or metrics or job.get("leave")):
        return {}
    return Selection(only=list(only), metrics=metrics, leave=job.get("leave", []))


def _fetch(cluster: Nodes, job: JobRecord, wanted: Selection) -> Path:
    folder, meter = private_folder(cluster.stack.runs, job["id"]), Meter("Fetched", cluster.sink)
    mark = folder / ".fetched" / "attempts"
    if job.get("cause") != Damaged.code or not (folder / "job.json").exists():
        write_record(job, cluster.stack.runs)
    link_if_newest(cluster.stack.runs, job["id"])

    def take(name: str, source: Source) -> Left:
        target = node_folder(job, name, cluster.stack.runs)
        (target / "outputs").mkdir(parents=True, exist_ok=True)
        return receive(target, source, meter, keep_previous=job["state"] != "succeeded")

    def from_store(copy: stored.StoredCopy) -> Left:
        if copy.is_cut_short:
            cluster.sink.warn(
                f"Job {job['id']} was cleaned off {copy.node} before the store had all of it, so a file that was "
                "not fetched before that may be missing or out of date."
            )
        return take(copy.node, partial(copy.send, wanted=wanted))

    def from_node(name: str) -> bool:
        """Whether nothing is left to fetch."""
        try:
            stored.check_here(cluster, job)
            source = over(cluster.link(name), job["id"], wanted)
            left = take(name, source)
            if job["ended"] and {receiver.CHANGING, receiver.MISSING} & set(left.values()):  # It may have been moved.
                left = take(name, source)
        except HerdError as error:
            (node_folder(job, name, cluster.stack.runs) / "outputs").mkdir(parents=True, exist_ok=True)
            return _from_store(cluster, job, name, from_store, error)
        store_has_more = job.get("cleaned") or stored.asks_for_previous(wanted)
        if store_has_more and (copy := stored.copy_of(cluster, job["id"], name)):
            left |= from_store(copy)
        if left:
            mark.unlink(missing_ok=True)
        _account_for(left, f"job {job['id']} on {name}", cluster, settled=bool(job["ended"]))
        return True

    _ = cluster.live
    if all(all_or_raise(side_by_side(from_node, job["nodes"]))) and job["ended"] and not is_partial(wanted):
        mark.parent.mkdir(exist_ok=True)
        mark.write_text(_stage_of(job))
        if job["state"] == "succeeded":
            for name in job["nodes"]:
                disk.remove(node_folder(job, name, cluster.stack.runs) / PREVIOUS)
        elif job["state"] == "failed" and job["attempts"][1:]:
            _name_previous_versions(cluster, job)
    return folder


def _stage_of(job: JobRecord) -> str:
    """Changes whenever an ended job may have new results."""
    return f"{len(job['attempts'])} {job.get('by_hand', '')}".strip()


def _name_previous_versions(cluster: Nodes, job: JobRecord) -> None:
    """A resume that fails may have loaded a file that was torn with nobody looking. The largest are named."""
    folder = node_folder(job, job["nodes"][0], cluster.stack.runs)
    sizes = {f"{PREVIOUS}/{path}": size for path, size in receiver.previous_versions(folder).items()}
    at_home = set(sizes)
    with contextlib.suppress(HerdError):
        if copy := stored.copy_of(cluster, job["id"], job["nodes"][0]):
            sizes |= {path: entry["stamp"][0] for path, entry in copy.previous.items()}
    for path in sorted(sizes, key=lambda path: -sizes[path])[:3]:
        where = (
            f"is {folder / path}" if path in at_home else f"is in the store: {fab('fetch', job=job['id'], only=path)}"
        )
        cluster.sink.say(f"In case {_short(path.partition('/')[2])} is damaged or lost, an earlier version {where}")


def check_matched(jobs: Sequence[JobRecord], only: Sequence[str], runs: Path) -> None:
    """After a fetch of `only` some files: raise for a glob that fits no file of any of these jobs."""
    at_home = [path for job in jobs for name in job["nodes"] for path, _ in disk.walk(node_folder(job, name, runs))]
    for glob in only:
        if not any(map(matcher([glob]), at_home)):
            raise JobError(f"No result fits {glob!r}.", "Give a name or a path, like '*.pt' or outputs/checkpoints.")


def left_behind(job: JobRecord, runs: Path) -> LeftBehind:
    """What `leave` has kept from coming home."""
    each = [receiver.left_behind(node_folder(job, name, runs)) for name in job["nodes"] if job.get("leave")]
    return LeftBehind(files=sum(left["files"] for left in each), bytes=sum(left["bytes"] for left in each))


def _account_for(left: Left, whose: str, cluster: Nodes, settled: bool) -> None:
    """Until things have `settled`, files come and go, and what is left is only worth a warning."""
    if not settled:
        left = {path: why for path, why in left.items() if why not in (receiver.CHANGING, receiver.MISSING)}
    if not left:
        return
    lines = [f"  {_short(path)}: {why}" for path, why in sorted(left.items())[:_NAMED]]
    lines += [f"  ... and {len(left) - _NAMED:,} more"] * (len(left) > _NAMED)
    cause = "\n".join([f"Of {whose}, all is home but:", *lines])
    if not settled:
        cluster.sink.warn(cause)
        return
    raise Incomplete(cause, f"To put that right on the node: {fab('ssh')}. Then run: {fab('fetch', all=True)}")


def _short(path: str) -> str:
    shown = path if path.isprintable() else ascii(path)
    return shown if len(shown) < 200 else f"{shown[:120]}...{shown[-60:]}"


def is_fetched(job: JobRecord, runs: Path = Path("runs")) -> bool:
    """Whether the job has ended, and all that it is not to `leave` has been brought to `runs` and is still there.

    A job that has moved to another stack came home on its way.
    """
    if not job["nodes"]:  # It has never started, so it has nothing.
        return bool(job["ended"])
    with contextlib.suppress(OSError):
        arrived = disk.read_small(f"{runs}/{job['id']}/.fetched/attempts") == _stage_of(job).encode()
        if job["ended"] and arrived and all(_is_whole(_node_path(job, name, runs)) for name in job["nodes"]):
            return True
    return bool(job["ended"] and later_cluster(job, runs))


def _is_whole(node_folder: str) -> bool:
    listed = receiver.all_there(node_folder)
    return os.path.isdir(f"{node_folder}/outputs") if listed is None else listed


def is_up_to_date(job: JobRecord, runs: Path) -> bool:
    """Whether a fetch would change nothing, not even the job's record."""
    at_home = disk.read_json(run_folder(job["id"], runs) / "job.json")
    return all(at_home.get(key) == job.get(key) for key in ("state", "ended", "cleaned")) and is_fetched(job, runs)


def _from_store(
    cluster: Nodes, job: JobRecord, name: str, take: Callable[[stored.StoredCopy], Left], why: HerdError
) -> bool:
    copy = stored.copy_of(cluster, job["id"], name)
    here = job["cluster"] == cluster.inventory.cluster
    with_disks = {found.node.name: found.state for found in cluster.backend.live_nodes() if found.has_disk}
    state = with_disks.get(name, "gone") if here else "gone"
    if why.code == "not-on-node":  # It was replaced, or the deploy never reached it.
        state = "gone"
    on_disk, start = state != "gone", fab("start")
    if copy:
        try:
            left = take(copy)
            _account_for(left, f"job {job['id']} on {name}", cluster, settled=True)
        except (Damaged, Incomplete) as error:
            remedy = f"The node's disk has it all: {start}, then fetch again." if on_disk else error.remedy
            raise Incomplete(error.cause, remedy) from None
        if copy.is_complete(job):
            return True
    if state == "running":
        raise why
    if job.get("cause") == Damaged.code and not (copy or on_disk):
        return True
    if why.code == "not-on-node" and not (copy or any(attempt["started"] for attempt in job["attempts"])):
        return True  # It ended before it had reached that node.
    kept = f"these are its files as mirrored {copy.age} ago" if copy else "none of its files had been mirrored"
    rest = f" The rest is on its disk: {start}, then fetch again." if on_disk else ""
    cluster.sink.warn(f"{name} went down before job {job['id']} was mirrored in full, so {kept}.{rest}")
    return not on_disk


def fetch_workspace(cluster: Nodes, strict: bool = False) -> list[Path]:
    """The notebooks of each running node that has any, and from the store those of all others.

    With `strict` it raises, once the rest is home, if a file of this cluster's is not. Otherwise it warns.
    """
    folder, meter = cluster.stack.runs / f"workspace-{cluster.inventory.cluster}", Meter("Fetched", cluster.sink)
    left: Left = {}

    def take(target: Path, source: Source) -> None:
        private_folder(cluster.stack.runs, target.relative_to(cluster.stack.runs).parts[0])
        missed = receive(target, source, meter)
        left.update({f"{target.name}/{path}": why for path, why in missed.items() if target.parent == folder})

    def from_node(link: Link) -> bool:
        if used := link.agent().has_workspace():
            take(folder / link.name, over(link, ""))
        return bool(used)

    answers = dict(zip(cluster.running, cluster.attempt(from_node, cluster.running), strict=True))
    for name, answer in answers.items():
        if isinstance(answer, HerdError):
            cluster.sink.warn(f"Any notebooks there were not fetched: {answer.cause}")
            if strict and not cluster.inventory.store:
                left[name] = answer.cause
    found = [folder / name for name, answer in answers.items() if answer is True]
    for name, copy in stored.workspaces(cluster).items():
        if (target := cluster.stack.runs / name) not in found:
            try:
                take(target, copy.send)
                found.append(target)
            except Damaged as error:
                cluster.sink.warn(f"The notebooks of {name} were not fetched: {error.cause}")
                if target.parent == folder:
                    left[target.name] = error.cause
    _account_for(left, "the notebooks", cluster, settled=strict)
    return found


def first_request(job: JobDescription, runs: Path) -> Message | None:
    """What `fetch` will ask of each node, if nothing of the job is home yet."""
    if run_folder(job["id"], runs).exists():
        return None
    return {"do": "fetch", "arguments": (job["id"], {}, {}, _selection(job))}


def over(link: Link, job: str, wanted: Selection | None = None) -> Source:
    return lambda frames, have, begun: link.agent(frames).fetch(job, have, begun, wanted or {})
