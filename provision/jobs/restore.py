"""Put a job's code, inputs and results back on nodes that lack them, so that it can be resumed there.

Nodes download from the store themselves. What no store has is sent from this machine.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpuherd.agent.jobs.results import Listing
from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import HerdError, JobError
from gpuherd.agent.protocol.records import InputSource, JobRecord, JobRequest, JobState, decode
from gpuherd.core.ssh.link import Link

from ..cluster.nodes import Nodes
from ..progress import Meter
from ..results import code, download, stored, stored_trees
from ..results.stored_trees import StoredBlobs
from ..workload import inputs, secret_files
from ..workload.scan import Tree
from . import find, from_home, pipeline
from .upload import send_tree

START_ANEW = f"Start a new job with: {fab('deploy', 'WORKLOAD')}"


class _Code(NamedTuple):
    tree: Tree
    stored: StoredBlobs | None
    """What has the tree's files, but for the secret ones. With None, they all lie in the tree's folder."""


def to_nodes(
    cluster: Nodes, origin: Nodes, job: JobRecord, names: list[str], lacking: list[str], with_code: bool
) -> None:
    """Put a job on those of its nodes that lack it. They are `names` from now on.

    `origin` is the cluster of the stack that has the job, which can be another one. Without `with_code`, the job is
    about to get new code. All is found before anything is sent.
    """
    is_in_reach = origin is cluster and pipeline.can_read(cluster, job)
    if not is_in_reach:
        from_home.bring_all(origin, job)
    mirrored = stored.copies(origin, job["id"]).get(job["id"], {})
    earlier_name = dict(zip(names, job["nodes"], strict=True))
    first = mirrored.get(job["nodes"][0])
    kept = StoredBlobs(first.store, first.record["code"]) if is_in_reach and first and "code" in first.record else None
    at_home: dict[str, Listing] = {}
    for name in lacking:
        copy = mirrored.get(earlier_name[name])
        if is_in_reach and copy and copy.has_all_files(job):
            continue
        if listing := from_home.results(origin, job, earlier_name[name], copy):
            at_home[name] = listing
        elif kept is None:
            raise JobError(f"Job {job['id']} is neither on {name} nor in a store.", START_ANEW)
    request = first.record["request"] if first else origin.link(job["nodes"][0]).agent().request(job["id"])
    old_code = _find_code(origin, job, request["code"], kept, with_code)
    request["about"]["nodes"] = names
    if old_code:
        request["code"] = old_code.tree.entries.digest
    if names[0] in lacking:
        request["inputs"] |= _send_inputs(cluster, job, request["inputs"])
    state = decode(JobState, {key: value for key, value in job.items() if key in JobState.__annotations__})
    meter = Meter("Sent", cluster.sink)

    def restore(link: Link) -> None:
        if old_code:
            _send_code(link, old_code, meter)
        own: JobRequest = {**request, "rank": names.index(link.name)}
        copy = mirrored.get(earlier_name[link.name])
        if link.name in at_home:
            cluster.sink.say(f"Restoring the job on {link.name} from {cluster.stack.runs / job['id']}")
            opening = {"do": "put_results", "job": job["id"], "queued": job.get("queued", 0)}
            from_home.send(link, opening, at_home[link.name], meter)
            link.agent().restore(job["id"], own, state, {}, {})
        elif copy:
            stale = "" if copy.record["complete"] else f", as mirrored {copy.age} ago"
            cluster.sink.say(f"Restoring the job on {link.name}{stale}")
            files = {f"jobs/{job['id']}/{path}": entry for path, entry in copy.files.items()}
            link.agent().restore(job["id"], own, state, files, stored.addresses(copy.store, copy.prefix, copy.files))
        else:
            cluster.sink.say(f"Restoring the job on {link.name}, with nothing: it was lost before its first mirror")
            link.agent().restore(job["id"], own, state, {}, {})

    # What is sent from here shares one line anyway, and a login node has one connection for all of a job's nodes.
    for together in ([name] for name in lacking) if at_home else [lacking]:
        cluster.each(restore, together)


def never_run(cluster: Nodes, job: JobRecord, request: JobRequest, kept: StoredBlobs, with_code: bool) -> JobRequest:
    """Give the first node the files of a job that has only been in an earlier cluster's queue."""
    if not pipeline.can_read(cluster, job):
        raise JobError(f"Job {job['id']} has never run, and these nodes cannot reach its store.", START_ANEW)
    if old_code := _find_code(cluster, job, request["code"], kept, with_code):
        _send_code(cluster.link(cluster.names[0]), old_code, Meter("Sent", cluster.sink))
        request["code"] = old_code.tree.entries.digest
    return {**request, "inputs": request["inputs"] | _send_inputs(cluster, job, request["inputs"])}


def _find_code(cluster: Nodes, job: JobRecord, key: str, kept: StoredBlobs | None, is_needed: bool) -> _Code | None:
    """The job's code, with the secret files that were kept nowhere.

    Even before new code it is of use: by it the node tells which files have been edited at home.
    """
    remedy = f"Take the code from a folder that has it: {fab('resume', job=job['id'], code='FOLDER')}"
    source, entries = Path(job["source"]), kept.whole_tree(key) if kept else None
    found = _Code(Tree(source, entries), kept) if entries else _code_at_home(cluster, job, key)
    if found is None:
        if is_needed:
            raise JobError(f"The code of job {job['id']} is on no node, in no store and not in runs/.", remedy)
        return None
    try:
        return found._replace(tree=secret_files.renewed(found.tree, [source] if find.is_own(job) else [], remedy))
    except JobError:
        if is_needed:
            raise
    others = manifest.pack(entry for entry in found.tree.entries if not entry.is_secret)
    return found._replace(tree=replace(found.tree, entries=manifest.Manifest(others)))


def _code_at_home(cluster: Nodes, job: JobRecord, key: str) -> _Code | None:
    folder = download.run_folder(job["id"], cluster.stack.runs)
    with suppress(HerdError):
        code.fetch_code(cluster, job)
    with suppress(HerdError):
        request, entries = code.read_code(folder)
        if request["code"] == key:
            return _Code(Tree(folder / "code", entries), None)
    return None


def _send_code(link: Link, old_code: _Code, meter: Meter) -> None:
    if old_code.stored:
        old_code.stored.give(link, link.agent(payload=old_code.tree.entries.packed).offer().keys())
    send_tree(link, old_code.tree, meter)


def _send_inputs(cluster: Nodes, job: JobRecord, sources: dict[str, InputSource]) -> dict[str, InputSource]:
    """Give the first node the job's inputs, from the store, or else from this machine again."""
    first, sent, meter = cluster.link(cluster.names[0]), {}, Meter("Sent", cluster.sink)
    for name, source in sources.items():
        if source["kind"] == "upload" and not stored_trees.give_whole_input(cluster, first, source["key"]):
            found = inputs.resolve(
                name, job["inputs"][name], Path(job["source"]), cluster.sink, cluster.stack.aws_profile
            )
            if found.source["key"] != source["key"]:
                cause = f"Input {name} has changed since the job began, and no store has it as it was."
                raise JobError(cause, f"Put {job['inputs'][name]} back as it was. {START_ANEW}", "input-changed")
            assert found.tree
            send_tree(first, found.tree, meter, cluster)
            sent[name] = found.source
    return sent
