"""Run another attempt of a job that has ended, with the outputs that it left on the nodes or in the store."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.advice import fab, reconfigure
from gpuherd.agent.protocol.batches import Member, is_stalled
from gpuherd.agent.protocol.damage import Damaged
from gpuherd.agent.protocol.errors import JobError
from gpuherd.agent.protocol.records import (
    FINAL,
    InputSource,
    JobDescription,
    JobRecord,
    JobRequest,
    JobState,
    Secrets,
    decode,
    has_started,
    upgraded,
)
from gpuherd.agent.protocol.store_records import StoredFile
from gpuherd.agent.store import file_set
from gpuherd.core.backends.interface import ReadableStore
from gpuherd.core.ssh.link import Link

from ..cluster.nodes import Nodes
from ..progress import Meter
from ..results import kept_inputs, stored, stored_queue
from ..workload import inputs, provenance, secret_files
from ..workload.definition import Workload, arguments_of, for_one_run, load, of_job, override, with_args
from ..workload.package import pack
from ..workload.scan import Tree
from . import find, pipeline, queue, secret_values
from .upload import send_package, send_tree

_MENDED_BY_QUEUEING = ("held", "dependency", "too-large")
"""The causes of a waiting job that goes on only if it is queued anew, in the place that it has."""
_START_ANEW = f"Start a new job with: {fab('deploy', 'WORKLOAD')}"


class Amendments(NamedTuple):
    """What a resume changes. A job keeps its id, outputs and inputs."""

    settings: Sequence[str] = ()
    """`NAME=VALUE` words for its variables."""
    code: str = ""
    """A folder to take its code from."""
    timeout: str = ""
    env: Sequence[str] = ()
    """Like `settings`, but for any variable."""
    args: Sequence[str] = ()
    """Arguments, which replace those of the job's that they name."""


UNCHANGED = Amendments()


def resume(cluster: Nodes, job: JobRecord, changes: Amendments = UNCHANGED) -> JobDescription:
    """Queue another attempt of one job, or have it go on if it has stalled."""
    follow = f"Follow it with: {fab('wait', job=job['id'])}"
    if job["state"] not in FINAL and not is_stalled(job):
        raise JobError(f"Job {job['id']} is {job['state']}.", follow)
    if not (resumed := resume_all(cluster, [job], changes)):
        raise JobError(f"Job {job['id']} has just been resumed by another command.", follow)
    return resumed[0]


def resume_all(cluster: Nodes, jobs: Sequence[JobRecord], changes: Amendments) -> list[JobDescription]:
    """Resume those of these jobs that have ended, and have those that wait go on, with the same changes.

    Returns those that are under way by this call. The queue refuses any that another client has resumed meanwhile.
    """
    groups: dict[object, list[JobRecord]] = {}
    waiting: list[JobDescription] = []
    for job in jobs:
        if job["state"] in FINAL or any(changes) or job.get("cause") in _MENDED_BY_QUEUEING:
            groups.setdefault(job["id"] if _has_files(job) else job["queued"], []).append(job)
        else:
            waiting.append(job)
    ids = {job["id"] for job in jobs}
    new = [_batch_of(cluster, group, changes, ids) for group in groups.values()]
    taken = queue.add(cluster, new, go_on=True)
    if refused := sum(map(len, groups.values())) - len(taken):
        cluster.sink.say(f"{refused:,} of the jobs had just been resumed or started, and are left as they are.")
    return [*taken, *waiting]


def _has_files(job: JobRecord) -> bool:
    """Whether it goes back to its nodes. Releases kept a job that wanted the cluster to itself nowhere else."""
    return bool(job["attempts"]) or not job.get("queued")


def _batch_of(cluster: Nodes, jobs: list[JobRecord], changes: Amendments, resumed: set[str]) -> queue.NewBatch:
    """For one job, or for several that were queued together and have never run."""
    job = jobs[0]
    names = _nodes_to_return_to(cluster, job)
    _check_changes(job, changes)
    before = _with_new_code(cluster, job, changes.code) if changes.code else of_job(job)
    limit = for_one_run(replace(before, timeout=before.timeout or job["timeout"]), (), changes.timeout, "").timeout
    now = override(with_args(before, changes.args), changes.settings, (), sink=cluster.sink)
    now, secrets = secret_values.separated(for_one_run(now, changes.env, "", ""))
    values, args = now.vars, arguments_of(now)
    cluster.wake(cluster.names)
    queue.check_fit(cluster, job["needs"], pinned=names)
    request = _on_its_nodes(cluster, job, names, changes) if names else _never_run(cluster, job, changes)
    private = Secrets(secrets=secrets, addresses=queue.addresses(cluster, job, request))
    for name, source in request["inputs"].items():
        if source["kind"] == "job" and (digest := job.get("handed", {}).get(name)):
            source["key"] = digest  # All of a job's attempts read the same bytes.
    pipeline.stage(cluster, request["inputs"], resumed)
    request["about"] = {**upgraded(request["about"]), "vars": values, "args": args, "timeout": limit, "nodes": names}
    request["about"]["secrets"] = list(secrets)
    if changes.code:
        request = _send_new_code(cluster, now, request)
    else:
        cluster.say_once("Resuming with the code as it was deployed. For edited code, add --code FOLDER.")
    fixed = {word.partition("=")[0] for word in (*changes.settings, *changes.env)}
    for name, value in job["vars"].items():
        if values.get(name, value) != value:
            cluster.say_once(f"{name} was {value!r}. It is now {values[name]!r}, for later resumes too.")
    if changes.args:
        cluster.say_once(f"The arguments are now, for later resumes too: {shlex.join(args)}")
    if names:
        request["about"].pop("stop_early", None)  # Or a run that was stopped early would be again.
    swept = [name for name in find.differing(jobs) if name in values and name not in fixed]
    members = [
        Member(
            id=each["id"],
            vars={name: each["vars"][name] for name in swept},
            follows={"queued": each["queued"], "waiting": each["state"] == "queued"},
        )
        for each in jobs
    ]
    batch = queue.batch_of(cluster, request, members)
    batch["attempts"] = job["attempts"]
    batch["keeps_place"] = all(each["state"] in ("queued", "interrupted") for each in jobs)
    batch["released"] = job.get("cause") == "held" and not any(changes)
    return queue.NewBatch(batch, private)


def _check_changes(job: JobRecord, changes: Amendments) -> None:
    if job["state"] == "succeeded" and not (changes.settings or changes.code or changes.env or changes.args):
        remedy = f"To take it further, change a value: {fab('resume', job=job['id'], set='NAME=VALUE')}"
        raise JobError(f"Job {job['id']} succeeded.", remedy)
    if fixed := {word.partition("=")[0] for word in (*changes.settings, *changes.env)} & job["inputs"].keys():
        raise JobError(f"{min(fixed)} is an input, and a job keeps its inputs.", _START_ANEW)


def _nodes_to_return_to(cluster: Nodes, job: JobRecord) -> list[str]:
    """Those that have a job's files, or that take their place. None for a job that has never run."""
    if job.get("cause") == Damaged.code:
        raise Damaged(f"Job {job['id']} cannot be resumed: {job['reason']}", "Put a good copy there if you have one.")
    count = job["needs"]["nodes"]
    room = cluster.first(count)
    if count > len(room):
        raise JobError(
            f"Job {job['id']} needs {count} nodes; the cluster has {len(cluster.names)}.",
            f"Run: {reconfigure('nodes', count)}",
        )
    if not _has_files(job):
        return []
    return job["nodes"] if set(job["nodes"]) <= {*cluster.names, *room} else room  # Or it ran on a larger cluster.


def _on_its_nodes(cluster: Nodes, job: JobRecord, names: list[str], changes: Amendments) -> JobRequest:
    held = cluster.each(lambda link: link.agent().hold(job["id"]), names)
    if lacking := [name for name, holds in zip(names, held, strict=True) if not holds]:
        _restore(cluster, job, names, lacking, changes)
    if not has_started(job) and (request := cluster.link(cluster.names[0]).agent().queued_request(job["id"])):
        return request  # It was resumed before, perhaps with newer code, and that turn never came.
    return cluster.link(names[0]).agent().request(job["id"])


def _never_run(cluster: Nodes, job: JobRecord, changes: Amendments) -> JobRequest:
    """The request of a job that has only been in a queue. If that was another's, its files come from the store."""
    first = cluster.link(cluster.names[0])
    if request := first.agent().queued_request(job["id"]):
        return request
    for batch in reversed(stored_queue.batches(cluster)):
        if job["id"] in batch.journal.members:
            _check_reachable(cluster, job)
            request = batch.journal.request_to_resume(job["id"])
            files, addresses, entries = _code(batch.store, batch.code, request)
            first.agent().take_inputs({path.removeprefix("blobs/"): each for path, each in files.items()}, addresses)
            if tree := _with_secret_files(job, entries, changes):
                send_tree(first, tree, Meter("Sent", cluster.sink))
                request["code"] = tree.entries.digest
            return {**request, "inputs": request["inputs"] | _send_inputs(cluster, job, first, request["inputs"])}
    raise JobError(f"Job {job['id']} is neither in the queue nor in a store.", _START_ANEW)


def _with_new_code(cluster: Nodes, job: JobRecord, code: str) -> Workload:
    """The workload as the folder has it now, with the job's own values, secrets, inputs and `--command`."""
    own_file = cluster.stack.base / Path(code).expanduser() / job.get("workload_file", "")
    word = str(own_file) if own_file.is_file() else code
    command = "" if job.get("own_command", True) else job["command"]
    new = load(word, command=command, to_run=False, base=cluster.stack.base, sink=cluster.sink)
    if added := new.inputs.keys() - job["inputs"].keys() - job["vars"].keys():
        raise JobError(f"The new code has an input {min(added)}, and a job keeps its inputs.", _START_ANEW)
    values = {name: value for name, value in {**new.vars, **job["vars"]}.items() if name not in job["inputs"]}
    for name in (name for name, value in new.vars.items() if values.get(name, value) != value):
        cluster.say_once(f"{name} stays {values[name]!r}, as the job had it. To change it: --set {name}=VALUE")
    written = {name for name, value in new.vars.items() if value}
    new = replace(
        new, run=new.run or job["command"], vars=values, args=tuple(job.get("args", ())), inputs=job["inputs"]
    )
    return secret_values.with_secrets(new, [name for name in job["secrets"] if name not in written])


def _send_new_code(cluster: Nodes, workload: Workload, request: JobRequest) -> JobRequest:
    package = pack(workload, with_inputs=False, sink=cluster.sink)
    send_package(package, cluster, cluster.names[:1])
    about: JobDescription = {
        **request["about"],
        **provenance.describe(workload, package),
        "name": request["about"].get("name"),
        "input_digests": request["about"].get("input_digests", {}),
        "source": str(workload.folder),
        "command": workload.run,
        "environment": package.environment["name"],
        "secrets": list(workload.secrets),
        "retries": workload.retries,
    }
    # In the same folder, where what a killed attempt wrote may still lie.
    return {**package.request(about), "checkout": request["checkout"], "inputs": request["inputs"]}


def _check_reachable(cluster: Nodes, job: JobRecord) -> None:
    if not pipeline.can_read(cluster, job):
        outputs = f"NAME=runs/{job['id']}/node0/outputs"
        raise JobError(
            f"Job {job['id']} ran on the {job['backend']} backend, whose store these nodes cannot reach.",
            f"Give its outputs to a new job: {fab('fetch', job=job['id'])} && "
            f"{fab('deploy', 'WORKLOAD', input=outputs)}",
        )


def _restore(cluster: Nodes, job: JobRecord, names: list[str], lacking: list[str], changes: Amendments) -> None:
    """Put a job on those of its nodes that lack it. They are `names` from now on.

    The nodes download from the store themselves, so checkpoints never pass through this machine.
    """
    mirrored = stored.copies(cluster, job["id"]).get(job["id"], {})
    copies = {name: mirrored.get(before) for name, before in zip(names, job["nodes"], strict=True)}
    first = copies[names[0]]
    if first is None or "code" not in first.record:
        raise JobError(f"Job {job['id']} is neither on {lacking[0]} nor in a store.", _START_ANEW)
    _check_reachable(cluster, job)
    request = first.record["request"]
    request["about"]["nodes"], code = names, _code(first.store, first.record["code"], request)
    if tree := _with_secret_files(job, code.entries, changes):
        request["code"] = tree.entries.digest
    if names[0] in lacking:
        request["inputs"] |= _send_inputs(cluster, job, cluster.link(cluster.names[0]), request["inputs"])
    state = decode(JobState, {key: value for key, value in job.items() if key in first.record["state"]})

    def restore(link: Link) -> None:
        files, addresses = dict(code.files), dict(code.addresses)
        if copy := copies.get(link.name):
            files |= {f"jobs/{job['id']}/{path}": entry for path, entry in copy.files.items()}
            addresses |= stored.addresses(copy.store, copy.prefix, copy.files)
        stale = f"as mirrored {copy.age} ago" if copy else "with nothing: it was lost before its first mirror"
        cluster.sink.say(
            f"Restoring the job on {link.name}" + ("" if copy and copy.record["complete"] else f", {stale}")
        )
        own: JobRequest = {**request, "rank": names.index(link.name)}
        link.agent().restore(job["id"], own, state, files, addresses)
        if tree:
            send_tree(link, tree, Meter("Sent", cluster.sink))
            link.agent().holds(job["id"])  # Its answer comes once the files are there.

    cluster.each(restore, lacking)


def _with_secret_files(job: JobRecord, entries: manifest.Manifest, changes: Amendments) -> Tree | None:
    """Stored code with the secret files that the store never had. None if it needs none."""
    if changes.code or not any(entry.is_secret for entry in entries):
        return None
    source = Path(job["source"])
    remedy = f"Take the code from a folder that has it: {fab('resume', job=job['id'], code='FOLDER')}"
    return secret_files.renewed(Tree(source, entries), [source] if find.is_own(job) else [], remedy)


class _StoredCode(NamedTuple):
    files: dict[str, StoredFile]
    """A job's blobs, by their paths on a node."""
    addresses: dict[str, str]
    """Where their parts are."""
    entries: manifest.Manifest


def _code(store: ReadableStore, prefix: str, request: JobRequest) -> _StoredCode:
    top, job, kept = request["code"], request["about"]["id"], file_set.contents(store, prefix)
    try:
        entries = manifest.Manifest(
            b"".join(stored.read_part(store, prefix, digest, job) for digest, _ in kept[top]["parts"])
        )
        files = {f"blobs/{digest}": kept[digest] for digest in entries.keepable()}
    except KeyError:
        raise JobError(f"The code of job {job} is no longer in the store.", _START_ANEW) from None
    return _StoredCode(files, stored.addresses(store, prefix, files), entries)


def _send_inputs(
    cluster: Nodes, job: JobRecord, first: Link, sources: dict[str, InputSource]
) -> dict[str, InputSource]:
    """Give the first node the job's inputs, from the store, or else from this machine again."""
    sent, meter = {}, Meter("Sent", cluster.sink)
    for name, source in sources.items():
        if source["kind"] == "upload" and not kept_inputs.give_whole(cluster, first, source["key"]):
            found = inputs.resolve(
                name, job["inputs"][name], Path(job["source"]), cluster.sink, cluster.stack.aws_profile
            )
            if found.source["key"] != source["key"]:
                cause = f"Input {name} has changed since the job began, and no store has it as it was."
                raise JobError(cause, f"Put {job['inputs'][name]} back as it was. {_START_ANEW}", "input-changed")
            assert found.tree
            send_tree(first, found.tree, meter, cluster)
            sent[name] = found.source
    return sent
