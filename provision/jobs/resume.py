"""Run another attempt of a job that has ended, with the outputs that it left on the nodes or in the store."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpuherd.agent.protocol.advice import fab, reconfigure
from gpuherd.agent.protocol.batches import Member, is_stalled
from gpuherd.agent.protocol.damage import Damaged
from gpuherd.agent.protocol.errors import JobError
from gpuherd.agent.protocol.records import (
    FINAL,
    JobDescription,
    JobRecord,
    JobRequest,
    JobState,
    Outcome,
    Secrets,
    has_started,
    record_of,
    upgraded,
)

from ..cluster.nodes import Nodes
from ..results import download, stored_queue
from ..results.stored_trees import StoredBlobs
from ..workload import provenance
from ..workload.definition import Workload, arguments_of, for_one_run, load, of_job, override, with_args
from ..workload.package import pack
from . import find, other_stacks, pipeline, queue, restore, secret_values, submit
from .restore import START_ANEW
from .upload import send_package

_MENDED_BY_QUEUEING = ("held", "files", "dependency", "too-large")
"""The causes of a waiting job that goes on only if it is queued anew, in the place that it has."""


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


def resume(cluster: Nodes, known: list[JobRecord], word: str, changes: Amendments = UNCHANGED) -> JobDescription:
    """Queue another attempt of the job that `word` names, or have it go on if it has stalled.

    `known` are this stack's jobs. A job of another stack is moved here.
    """
    with other_stacks.opened(cluster, other_stacks.locate(cluster, known, word)) as (origin, job):
        if origin is not cluster:
            return _move(cluster, origin, job, changes)
    cluster.wake(cluster.names)
    job = find.pick(find.records(cluster, ids=[job["id"]]), job["id"])  # The nodes know better than the store.
    if job["state"] not in FINAL and not is_stalled(job):
        raise JobError(f"Job {job['id']} is {job['state']}.", f"Follow it with: {fab('wait', job=job['id'])}")
    return _only(job, resume_all(cluster, [job], changes))


def _move(cluster: Nodes, origin: Nodes, job: JobRecord, changes: Amendments) -> JobDescription:
    """Resume here a job of the stack of `origin`. Its record in runs/ then tells that stack so."""
    stack = origin.stack.given
    if job["state"] not in FINAL:
        cause = f"Job {job['id']} is {job['state']} in the stack {stack}."
        raise JobError(cause, f"To move it here, first end it there: {fab('cancel', job=job['id'], stack=stack)}")
    if not job["attempts"]:
        raise JobError(f"Job {job['id']} never ran in the stack {stack}, so it has nothing to move.", START_ANEW)
    cluster.sink.say(f"Moving job {job['id']} here from the stack {stack}")
    moved = _only(job, queue.add(cluster, [_batch_of(cluster, origin, [job], changes, set())], go_on=True))
    state: JobState = {**Outcome("queued").as_state(), "attempts": job["attempts"]}
    download.write_record(record_of(moved, state), cluster.stack.runs)
    return moved


def _only(job: JobRecord, resumed: list[JobDescription]) -> JobDescription:
    if not resumed:
        cause = f"Job {job['id']} has just been resumed by another command."
        raise JobError(cause, f"Follow it with: {fab('wait', job=job['id'])}")
    return resumed[0]


def resume_all(cluster: Nodes, jobs: Sequence[JobRecord], changes: Amendments) -> list[JobDescription]:
    """Resume those of these jobs that have ended, and have those that wait go on, with the same changes.

    Returns those that are under way by this call. The queue refuses any that another client has resumed meanwhile.
    """
    groups: dict[object, list[JobRecord]] = {}
    waiting: list[JobDescription] = []
    for job in jobs:
        if stack := other_stacks.moved_to(cluster, job):
            cluster.sink.say(f"Job {job['id']} has gone on in the stack {stack}, and is left there.")
        elif job["state"] in FINAL or any(changes) or job.get("cause") in _MENDED_BY_QUEUEING:
            groups.setdefault(job["id"] if _has_files(job) else job["queued"], []).append(job)
        else:
            waiting.append(job)
    ids = {job["id"] for job in jobs}
    new = [_batch_of(cluster, cluster, group, changes, ids) for group in groups.values()]
    taken = queue.add(cluster, new, go_on=True)
    if refused := sum(map(len, groups.values())) - len(taken):
        cluster.sink.say(f"{refused:,} of the jobs had just been resumed or started, and are left as they are.")
    return [*taken, *waiting]


def _has_files(job: JobRecord) -> bool:
    """Whether it goes back to its nodes. Releases kept a job that wanted the cluster to itself nowhere else."""
    return bool(job["attempts"]) or not job.get("queued")


def _batch_of(
    cluster: Nodes, origin: Nodes, jobs: list[JobRecord], changes: Amendments, resumed: set[str]
) -> queue.NewBatch:
    """For one job, or for several that were queued together and have never run.

    `origin` is the cluster of the stack that has them.
    """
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
    if origin is not cluster:
        restore.to_nodes(cluster, origin, job, names, names, with_code=not changes.code)
        request = cluster.link(names[0]).agent().request(job["id"])
    elif names:
        request = _on_its_nodes(cluster, job, names, changes)
    else:
        request = _never_run(cluster, job, changes)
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
        raise JobError(f"{min(fixed)} is an input, and a job keeps its inputs.", START_ANEW)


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
        restore.to_nodes(cluster, cluster, job, names, lacking, with_code=not changes.code)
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
            request = batch.journal.request_to_resume(job["id"])
            return restore.never_run(cluster, job, request, StoredBlobs(batch.store, batch.code), not changes.code)
    raise JobError(f"Job {job['id']} is neither in the queue nor in a store.", START_ANEW)


def _with_new_code(cluster: Nodes, job: JobRecord, code: str) -> Workload:
    """The workload as the folder has it now, with the job's own values, secrets, inputs and `--command`."""
    script = job.get("batch_script")
    name = script["file"] if script else job.get("workload_file", "")
    own_file = cluster.stack.base / Path(code).expanduser() / name
    word = str(own_file) if own_file.is_file() else code
    command = "" if job.get("own_command", True) else job["command"]
    new = load(word, command=command, to_run=False, base=cluster.stack.base, sink=cluster.sink)
    if script and not new.batch_script:
        raise JobError(f"{code} has no batch script {script['file']}.", "Give the folder that holds it.")
    if script and new.batch_script and new.batch_script["options"] != script["options"]:
        anew = fab("deploy", word)
        cluster.warn_once(f"The job asks for what it did before. To follow the header as it is now: {anew}")
    new = submit.with_software_of(cluster, replace(new, batch_script=script))
    if added := new.inputs.keys() - job["inputs"].keys() - job["vars"].keys():
        raise JobError(f"The new code has an input {min(added)}, and a job keeps its inputs.", START_ANEW)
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
