"""`job:` inputs: find the job that is meant, and see that its outputs will be on the first node."""

from dataclasses import replace

from gpuherd.agent.protocol.errors import JobError
from gpuherd.agent.protocol.records import FINAL, InputSource

from ..cluster.nodes import Cluster
from ..results import stored
from ..workload.definition import Workload
from . import find


def with_full_ids(cluster: Cluster, workload: Workload) -> Workload:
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


def stage(cluster: Cluster, node: str, sources: dict[str, InputSource], concurrent: bool = False) -> None:
    """Put the outputs of earlier jobs on a node.

    The node downloads from the store the outputs of those jobs that it does not hold. A `concurrent` job can wait
    for another of its kind, and go to the node that has its outputs.
    """
    for name, source in sources.items():
        if source["kind"] != "job" or cluster.link(node).agent().holds(source["job"]):
            continue
        first = next(iter(find.records(cluster, ids=[source["job"]])), None)
        if first is None:
            raise JobError(
                f"Input {name} comes from job {source['job']}, which this stack does not know.",
                f"Give a copy of those outputs: --input {name}=PATH",
                "dependency",
            )
        here = "needs" in first and first["cluster"] == cluster.inventory.cluster
        if concurrent and here and first["state"] not in FINAL:
            continue
        if first["state"] != "succeeded":
            remedy = f"Finish it first: fab resume --job {first['id']}{cluster.stack.flag}"
            if first["state"] not in FINAL:
                remedy = "Wait for it, or make this job concurrent too, so that it can wait in the same queue."
            raise JobError(
                f"Input {name} comes from job {first['id']}, which is {first['state']}.", remedy, "dependency"
            )
        copy = stored.copy_of(cluster, first["id"], first["nodes"][0])
        if concurrent and here and not (copy and copy.record["complete"]) and not first.get("cleaned"):
            continue
        if not copy or not copy.record["complete"] or copy.inventory.backend == "local" != cluster.inventory.backend:
            raise JobError(
                f"Input {name}: the outputs of job {first['id']} are not on {node} or in a store that it reaches.",
                f"If you have fetched them: --input {name}=runs/{first['id']}/{first['nodes'][0]}/outputs",
            )
        files = {path: entry for path, entry in copy.files.items() if path.startswith(("outputs/", "files/"))}
        cluster.link(node).agent().stage(first["id"], files, stored.addresses(copy.store, copy.prefix, files))
