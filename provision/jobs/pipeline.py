"""`job:` inputs: find the job that is meant, and see that the queue can reach its outputs."""

from collections.abc import Collection
from dataclasses import replace

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.budget import PLATFORMS
from gpuherd.agent.protocol.errors import JobError
from gpuherd.agent.protocol.records import InputSource, JobRecord

from ..cluster.nodes import Nodes
from ..results import stored
from ..workload.definition import Workload
from . import find


def with_full_ids(cluster: Nodes, workload: Workload) -> Workload:
    """The workload with whole ids in its `job:` inputs.

    The user may give the end of an id, or a job's name, which stands for its latest job.
    """
    known, full = find.records(cluster), dict(workload.inputs)
    for name, place in workload.inputs.items():
        if place.startswith("job:"):
            word, slash, path = place.removeprefix("job:").partition("/")
            if not word or ".." in path.split("/") or path.startswith("/"):
                raise JobError(f"Input {name}: cannot use {place}.", "Write job:ID, or job:ID/PATH in its outputs.")
            full[name] = f"job:{find.pick(known, word)['id']}{slash}{path}"
    return replace(workload, inputs=full)


def can_read(cluster: Nodes, job: JobRecord) -> bool:
    """Whether the cluster's nodes can reach the store in which a job's files are."""
    is_at_client = job["backend"] in PLATFORMS and PLATFORMS[job["backend"]].store_at_client
    return not is_at_client or cluster.inventory.guarded.platform.store_at_client


def stage(cluster: Nodes, sources: dict[str, InputSource], resumed: Collection[str] = ()) -> None:
    """Have the first node download from the store the outputs that no node of the cluster has any more.

    Whether to wait for a parent of this cluster is for the queue to decide. `resumed` are about to become such.
    """
    wanted = {name: source for name, source in sources.items() if source["kind"] == "job"}
    if not wanted:
        return
    parents = {job["id"]: job for job in find.records(cluster, ids=[source["job"] for source in wanted.values()])}
    for name, source in wanted.items():
        if source["job"] in resumed:
            continue
        try:
            _stage(cluster, name, source["job"], parents.get(source["job"]))
        except JobError:
            if "member" not in source:  # Or an earlier attempt has read it, and the node may still have those bytes.
                raise


def _stage(cluster: Nodes, name: str, job: str, parent: JobRecord | None) -> None:
    if parent is None:
        raise JobError(
            f"Input {name} comes from job {job}, which this stack does not know.",
            f"Give a copy of those outputs: --input {name}=PATH",
            "dependency",
        )
    is_here = parent["cluster"] == cluster.inventory.cluster
    if parent["state"] != "succeeded":
        if is_here:
            return
        raise JobError(
            f"Input {name} comes from job {job}, which is {parent['state']}.",
            f"Finish it first: {fab('resume', job=job)}",
            "dependency",
        )
    holder = parent["nodes"][0]
    if is_here and holder in cluster.running and cluster.link(holder).agent().hold(job, parent["queued"]):
        return
    copy = stored.copy_of(cluster, job, holder)
    if not copy or not copy.has_all_files(parent) or not can_read(cluster, parent):
        raise JobError(
            f"Input {name}: the outputs of job {job} are on no node, and in no store that the nodes reach.",
            f"If you have fetched them: --input {name}=runs/{job}/node0/outputs",
        )
    files = {path: entry for path, entry in copy.files.items() if path.startswith(("outputs/", "files/"))}
    cluster.link(cluster.names[0]).agent().stage(parent, files, stored.addresses(copy.store, copy.prefix, files))
