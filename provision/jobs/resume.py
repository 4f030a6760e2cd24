"""Run another attempt of a job that has ended, with the outputs that it left on the nodes or in the store."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.batches import Member, request_of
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
)
from gpuherd.agent.protocol.store_records import StoredFile
from gpuherd.agent.store import file_set
from gpuherd.core.backends.interface import ReadableStore
from gpuherd.core.ssh.link import Link

from ..cluster.nodes import Cluster
from ..progress import Meter
from ..results import kept_inputs, stored, stored_queue
from ..workload import inputs, provenance
from ..workload.definition import Workload, for_one_run, load, of_job, override
from ..workload.package import pack
from . import find, pipeline, queue, submit
from .upload import send_package, send_tree


def resume(
    cluster: Cluster, job: JobRecord, settings: Sequence[str] = (), code: str = "", timeout: str = ""
) -> JobDescription:
    """Queue another attempt.

    The job keeps its id, outputs and inputs. `settings` change its variables, and the folder `code` its code.
    """
    if job["state"] not in FINAL:
        raise JobError(f"Job {job['id']} is {job['state']}.", f"Follow it with: fab wait{cluster.stack.flag}")
    return _resume_alike(cluster, [job], settings, code, timeout)[0]


def resume_all(
    cluster: Cluster, jobs: Sequence[JobRecord], settings: Sequence[str] = (), code: str = "", timeout: str = ""
) -> list[JobDescription]:
    """Resume those of these jobs that have ended, and have those that wait go on, with the same changes."""
    waiting = [job for job in jobs if job["state"] == "queued" and "needs" in job]
    changed = bool(settings or code or timeout)
    groups: dict[object, list[JobRecord]] = {}
    for job in [*(job for job in jobs if job["state"] in FINAL), *(waiting if changed else ())]:
        groups.setdefault(job["id"] if job["attempts"] or "needs" not in job else job["queued"], []).append(job)
    resumed = [each for group in groups.values() for each in _resume_alike(cluster, group, settings, code, timeout)]
    queue.go_on(cluster, release={job.get("sweep", "") for job in waiting})
    return [*resumed, *(() if changed else waiting)]


def _resume_alike(
    cluster: Cluster, jobs: list[JobRecord], settings: Sequence[str], code: str, timeout: str
) -> list[JobDescription]:
    """One job, or several that were queued together and have never run."""
    job, concurrent = jobs[0], "needs" in jobs[0]
    names = job["nodes"] if job["attempts"] or not concurrent else []
    if job["state"] == "succeeded" and not (settings or code):
        raise JobError(f"Job {job['id']} succeeded.", "To take it further, change a value: fab resume --set NAME=VALUE")
    for name in sorted({word.partition("=")[0] for word in settings} & job["inputs"].keys()):
        raise JobError(f"{name} is an input, and a job keeps its inputs.", "Start a new job with: fab deploy")
    if len(names) > len(room := cluster.first(len(names))):
        raise JobError(
            f"Job {job['id']} ran on {len(names)} nodes; the cluster has {len(cluster.names)}.",
            f"Run: pulumi config set nodes {len(names)} && pulumi up",
        )
    before = _with_new_code(cluster, job, code) if code else of_job(job)
    limit = for_one_run(replace(before, timeout=before.timeout or job["timeout"]), (), timeout, "").timeout
    values = override(before, settings, (), sink=cluster.sink).vars
    secrets = submit.secrets_from_environment(before.secrets)
    if not set(names) <= {*cluster.names, *room}:  # It ran on a larger cluster.
        names = room
    cluster.wake(cluster.names if concurrent else names)
    if concurrent:
        queue.check_fit(cluster, job["needs"], pinned=names)
    request = _on_its_nodes(cluster, job, names) if names else _never_run(cluster, job)
    private = Secrets(secrets=secrets, addresses=queue.addresses(cluster, job, request))
    pipeline.stage(cluster, cluster.names[0], request["inputs"], concurrent)
    request["about"].update({"vars": values, "timeout": limit, "nodes": names})
    if code:
        request = _send_new_code(cluster, before, request)
    else:
        cluster.say_once("Resuming with the code as it was deployed. For edited code, add --code FOLDER.")
    for name in (name for name, value in job["vars"].items() if values[name] != value):
        cluster.say_once(f"{name} was {job['vars'][name]!r}. It is now {values[name]!r}, for later resumes too.")
    if not concurrent:
        return [submit.enqueue(cluster, request, private)]
    if names:
        request["about"].pop("stop_early", None)  # Or a run that was stopped early would be again.
    if waiting := [each["id"] for each in jobs if each["state"] == "queued"]:
        taken = set(cluster.link(cluster.names[0]).agent().withdraw(waiting, "cancelled", ""))
        jobs = [each for each in jobs if each["state"] != "queued" or each["id"] in taken]
    fixed = {word.partition("=")[0] for word in settings}
    swept = [name for name in find.differing([job, *jobs]) if name not in fixed]
    members = [Member(id=each["id"], vars={name: each["vars"][name] for name in swept}) for each in jobs]
    return submit.enqueue_batch(cluster, request, private, members, job["attempts"]) if members else []


def _on_its_nodes(cluster: Cluster, job: JobRecord, names: list[str]) -> JobRequest:
    held = cluster.each(lambda link: link.agent().holds(job["id"]), names)
    if lacking := [name for name, holds in zip(names, held, strict=True) if not holds]:
        _restore(cluster, job, names, lacking)
    return cluster.link(names[0]).agent().request(job["id"])


def _never_run(cluster: Cluster, job: JobRecord) -> JobRequest:
    """The request of a job that has only been in a queue. If that was another's, its files come from the store."""
    first = cluster.link(cluster.names[0])
    if request := first.agent().queued_request(job["id"]):
        return request
    for batch in reversed(list(stored_queue.batches(cluster, {}))):
        if member := batch.journal.members.get(job["id"]):
            _check_reachable(cluster, job)
            request = request_of(batch.journal.batch, member)
            files, addresses = _code(batch.store, batch.code, request)
            first.agent().take_inputs({path.removeprefix("blobs/"): each for path, each in files.items()}, addresses)
            return {**request, "inputs": request["inputs"] | _send_inputs(cluster, job, first, request["inputs"])}
    raise JobError(f"Job {job['id']} is neither in the queue nor in a store.", "Start anew with: fab deploy")


def _with_new_code(cluster: Cluster, job: JobRecord, code: str) -> Workload:
    """The workload as the folder has it now, with the job's own values, inputs and `--command`."""
    own_file = cluster.stack.base / Path(code).expanduser() / job.get("workload_file", "")
    word = str(own_file) if own_file.is_file() else code
    command = "" if job.get("own_command", True) else job["command"]
    new = load(word, command=command, to_run=False, base=cluster.stack.base, sink=cluster.sink)
    for name in sorted(new.inputs.keys() - job["inputs"].keys() - job["vars"].keys()):
        raise JobError(
            f"The new code has an input {name}, and a job keeps its inputs.", "Start a new job with: fab deploy"
        )
    values = {name: value for name, value in {**new.vars, **job["vars"]}.items() if name not in job["inputs"]}
    for name in (name for name, value in new.vars.items() if values.get(name, value) != value):
        cluster.say_once(f"{name} stays {values[name]!r}, as the job had it. To change it: --set {name}=VALUE")
    return replace(new, run=new.run or job["command"], vars=values, inputs=job["inputs"])


def _send_new_code(cluster: Cluster, workload: Workload, request: JobRequest) -> JobRequest:
    package = pack(workload, with_inputs=False, sink=cluster.sink)
    send_package(package, cluster, cluster.names[:1] if "needs" in request["about"] else request["about"]["nodes"])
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


def _check_reachable(cluster: Cluster, job: JobRecord) -> None:
    if job["backend"] == "local" != cluster.inventory.backend:
        raise JobError(
            f"Job {job['id']} ran on the local backend, whose store these nodes cannot reach.",
            "Run fab fetch, and give its outputs to a new job: fab deploy WORKLOAD --input NAME=runs/...",
        )


def _restore(cluster: Cluster, job: JobRecord, names: list[str], lacking: list[str]) -> None:
    """Put a job on those of its nodes that lack it. They are `names` from now on.

    The nodes download from the store themselves, so checkpoints never pass through this machine.
    """
    mirrored = stored.copies(cluster, job["id"]).get(job["id"], {})
    copies = {name: mirrored.get(before) for name, before in zip(names, job["nodes"], strict=True)}
    first = copies[names[0]]
    if first is None or "code" not in first.record:
        raise JobError(f"Job {job['id']} is neither on {lacking[0]} nor in a store.", "Start anew with: fab deploy")
    _check_reachable(cluster, job)
    request = first.record["request"]
    request["about"]["nodes"], code = names, _code(first.store, first.record["code"], request)
    if names[0] in lacking:
        request["inputs"] |= _send_inputs(cluster, job, cluster.link(cluster.names[0]), request["inputs"])
    state = decode(JobState, {key: value for key, value in job.items() if key in first.record["state"]})

    def restore(link: Link) -> None:
        files, addresses = dict(code[0]), dict(code[1])
        if copy := copies.get(link.name):
            files |= {f"jobs/{job['id']}/{path}": entry for path, entry in copy.files.items()}
            addresses |= stored.addresses(copy.store, copy.prefix, copy.files)
        stale = f"as mirrored {copy.age} ago" if copy else "with nothing: it was lost before its first mirror"
        cluster.sink.say(
            f"Restoring the job on {link.name}" + ("" if copy and copy.record["complete"] else f", {stale}")
        )
        own: JobRequest = {**request, "rank": names.index(link.name)}
        link.agent().restore(job["id"], own, state, files, addresses)

    cluster.each(restore, lacking)


def _code(store: ReadableStore, prefix: str, request: JobRequest) -> tuple[dict[str, StoredFile], dict[str, str]]:
    """The job's blobs by their paths on a node, and where their parts are."""
    top, job, kept = request["code"], request["about"]["id"], file_set.contents(store, prefix)
    try:
        entries = manifest.Manifest(
            b"".join(stored.read_part(store, prefix, digest, job) for digest, _ in kept[top]["parts"])
        )
        needed = {top, *(entry.content for entry in entries if entry.is_file)}
        files = {f"blobs/{digest}": kept[digest] for digest in needed}
    except KeyError:
        raise JobError(f"The code of job {job} is no longer in the store.", "Start anew: fab deploy") from None
    return files, stored.addresses(store, prefix, files)


def _send_inputs(
    cluster: Cluster, job: JobRecord, first: Link, sources: dict[str, InputSource]
) -> dict[str, InputSource]:
    """Give the first node the job's inputs, from the store, or else from this machine again."""
    sent, meter = {}, Meter("Sent", cluster.sink)
    for name, source in sources.items():
        if source["kind"] == "upload" and not kept_inputs.give_whole(cluster, first, source["key"]):
            found = inputs.resolve(
                name, job["inputs"][name], Path(job["source"]), cluster.sink, cluster.stack.aws_profile
            )
            if found.source["key"] != source["key"]:
                cluster.sink.warn(
                    f"Input {name} has changed since the job began, and the job goes on with it as it is now."
                )
            assert found.tree
            send_tree(first, found.tree, meter, cluster)
            sent[name] = found.source
    return sent
