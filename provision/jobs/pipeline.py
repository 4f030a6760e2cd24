"""`job:` inputs: find the job that is meant, and see that the queue can reach its outputs."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.budget import PLATFORMS
from gpuherd.agent.protocol.errors import JobError
from gpuherd.agent.protocol.records import FINAL, InputSource, JobRecord

from ..cluster.nodes import Nodes
from ..progress import Meter
from ..results import stored
from ..workload.definition import Workload
from . import find, from_home, other_stacks
from .other_stacks import Located

_OUTPUTS = ("outputs/", "files/")


def with_full_ids(cluster: Nodes, workload: Workload) -> tuple[Workload, dict[str, Located]]:
    """The workload with whole ids in its `job:` inputs, and by id those of these jobs that other stacks have.

    The user may give the end of an id, or a job's name, which stands for its latest job.
    """
    known, full = find.records(cluster), dict(workload.inputs)
    elsewhere = {}
    for name, place in workload.inputs.items():
        if place.startswith("job:"):
            word, slash, path = place.removeprefix("job:").partition("/")
            if not word or ".." in path.split("/") or path.startswith("/"):
                raise JobError(f"Input {name}: cannot use {place}.", "Write job:ID, or job:ID/PATH in its outputs.")
            parent, stack = located = other_stacks.locate(cluster, known, word)
            if "sweep" in parent and word == parent.get("name"):
                raise JobError(
                    f"Input {name}: {word} is a sweep, and job: takes one of its runs.",
                    f"Write that run's id or number in its place. To see which won: {fab('compare', name=word)}",
                )
            full[name] = f"job:{parent['id']}{slash}{path}"
            if stack:
                elsewhere[parent["id"]] = located
    return replace(workload, inputs=full), elsewhere


def can_read(cluster: Nodes, job: JobRecord) -> bool:
    """Whether the cluster's nodes can reach the store in which a job's files are."""
    is_at_client = job["backend"] in PLATFORMS and PLATFORMS[job["backend"]].store_at_client
    return not is_at_client or cluster.inventory.guarded.platform.store_at_client


def stage(
    cluster: Nodes,
    sources: dict[str, InputSource],
    resumed: Collection[str] = (),
    elsewhere: Mapping[str, Located] | None = None,
) -> None:
    """Give the first node the outputs that no node of the cluster has, from the store or from runs/.

    Whether to wait for a parent of this cluster is for the queue to decide. `resumed` are about to become such.
    `elsewhere` are those that have been found in other stacks already.
    """
    wanted = {name: source for name, source in sources.items() if source["kind"] == "job"}
    if not wanted:
        return
    known = find.records(cluster, ids=[source["job"] for source in wanted.values()])
    for name, source in wanted.items():
        if source["job"] in resumed:
            continue
        try:
            _stage(cluster, name, source["job"], known, (elsewhere or {}).get(source["job"]))
        except JobError:
            if "member" not in source:  # Or an earlier attempt has read it, and the node may still have those bytes.
                raise


def _stage(cluster: Nodes, name: str, job: str, known: list[JobRecord], located: Located | None) -> None:
    with ExitStack() as closing:
        try:
            located = located or other_stacks.locate(cluster, known, job)
            origin, parent = closing.enter_context(other_stacks.opened(cluster, located))
        except JobError:
            raise JobError(
                f"Input {name} comes from job {job}, which no stack of this project knows.",
                f"Give a copy of those outputs: --input {name}=PATH",
                "dependency",
            ) from None
        is_here = parent["cluster"] == cluster.inventory.cluster
        if parent["state"] != "succeeded":
            if is_here:
                return
            finish = fab("resume" if parent["state"] in FINAL else "wait", job=job, stack=origin.stack.given)
            cause = f"Input {name} comes from job {job}, which is {parent['state']}."
            raise JobError(cause, f"Let it finish first: {finish}", "dependency")
        holder = parent["nodes"][0]
        if not (is_here and holder in cluster.running and cluster.link(holder).agent().hold(job, parent["queued"])):
            _give_outputs(cluster, origin, name, parent)


def _give_outputs(cluster: Nodes, origin: Nodes, name: str, parent: JobRecord) -> None:
    """`origin` is the cluster of the stack that has the parent."""
    job, holder, first = parent["id"], parent["nodes"][0], cluster.link(cluster.names[0])
    if first.agent().has_outputs(job, parent["queued"]):
        return
    copy = stored.copy_of(origin, job, holder)
    is_in_reach = origin is cluster and can_read(cluster, parent)
    if is_in_reach and copy and copy.has_all_files(parent):
        files = {path: entry for path, entry in copy.files.items() if path.startswith(_OUTPUTS)}
        first.agent().stage(parent, files, stored.addresses(copy.store, copy.prefix, files))
        return
    if not is_in_reach:
        from_home.bring_all(origin, parent)
    if not (listing := from_home.results(origin, parent, holder, copy)):
        raise JobError(
            f"Input {name}: the outputs of job {job} are on no node, and in no store.",
            f"If you have fetched them: --input {name}=runs/{job}/node0/outputs",
        )
    cluster.sink.say(f"Sending the outputs of job {job} from {cluster.stack.runs / job}, for the input {name}")
    outputs = {path: entry for path, entry in listing.items() if path.startswith(_OUTPUTS)}
    from_home.send(first, {"do": "put_outputs", "job": parent}, outputs, Meter("Sent", cluster.sink))
