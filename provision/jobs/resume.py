"""Run another attempt of a job that has ended, with the outputs that it left on the nodes or in the store."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.errors import JobError
from gpuherd.agent.protocol.records import FINAL, InputSource, JobDescription, JobRecord, JobRequest, JobState, decode
from gpuherd.agent.protocol.store_records import StoredFile
from gpuherd.agent.store import file_set
from gpuherd.core.ssh.link import Link

from ..cluster.nodes import Cluster
from ..progress import Meter
from ..results import kept_inputs, stored
from ..results.stored import StoredCopy
from ..workload import inputs, provenance
from ..workload.definition import Workload, for_one_run, load, override
from ..workload.package import pack
from . import pipeline, submit
from .upload import send_package, send_tree


def resume(
    cluster: Cluster, job: JobRecord, settings: Sequence[str] = (), code: str = "", timeout: str = ""
) -> JobDescription:
    """Queue another attempt.

    The job keeps its id, outputs and inputs. `settings` change its variables, and the folder `code` its code.
    """
    names = job["nodes"]
    if job["state"] not in FINAL:
        raise JobError(f"Job {job['id']} is {job['state']}.", f"Follow it with: fab wait{cluster.stack.flag}")
    if job["state"] == "succeeded" and not (settings or code):
        raise JobError(f"Job {job['id']} succeeded.", "To take it further, change a value: fab resume --set NAME=VALUE")
    for name in sorted({word.partition("=")[0] for word in settings} & job["inputs"].keys()):
        raise JobError(f"{name} is an input, and a job keeps its inputs.", "Start a new job with: fab deploy")
    if len(names) > len(cluster.names):
        raise JobError(
            f"Job {job['id']} ran on {len(names)} nodes; the cluster has {len(cluster.names)}.",
            f"Run: pulumi config set nodes {len(names)} && pulumi up",
        )
    before = Workload(
        job["workload"], Path(job["source"]), job["command"], vars=job["vars"], secrets=tuple(job["secrets"])
    )
    if code:
        before = _with_new_code(cluster, job, code)
    limit = for_one_run(replace(before, timeout=before.timeout or job["timeout"]), (), timeout, "").timeout
    values = override(before, settings, (), sink=cluster.sink).vars
    secrets = submit.secrets_from_environment(before.secrets)
    cluster.wake(names)
    held = cluster.each(lambda link: link.agent().holds(job["id"]), names)
    if lacking := [name for name, holds in zip(names, held, strict=True) if not holds]:
        _restore(cluster, job, lacking)
    request = cluster.link(names[0]).agent().request(job["id"])
    addresses = download_addresses(cluster, job, request)
    pipeline.stage(cluster, names[0], request["inputs"])
    request["about"].update({"vars": values, "timeout": limit})
    if code:
        request = _send_new_code(cluster, before, request)
    else:
        cluster.sink.say("Resuming with the code as it was deployed. For edited code, add --code FOLDER.")
    for name in (name for name, value in job["vars"].items() if values[name] != value):
        cluster.sink.say(f"{name} was {job['vars'][name]!r}. It is now {values[name]!r}, for later resumes too.")
    return submit.enqueue(cluster, request, {"secrets": secrets, "addresses": addresses})


def download_addresses(cluster: Cluster, job: JobRecord, request: JobRequest) -> dict[str, dict[str, str]]:
    """The addresses of a job's downloads, signed anew, since they are never stored."""
    names = [name for name, source in request["inputs"].items() if source["kind"] == "download"]
    return {
        name: inputs.resolve(
            name, job["inputs"][name], Path(job["source"]), cluster.sink, cluster.stack.aws_profile
        ).addresses
        for name in names
    }


def _with_new_code(cluster: Cluster, job: JobRecord, code: str) -> Workload:
    """The workload as the folder has it now, with the job's own values, inputs and `--command`."""
    own_file = cluster.stack.base / Path(code).expanduser() / job.get("workload_file", "")
    word, command = (
        str(own_file) if own_file.is_file() else code,
        "" if job.get("own_command", True) else job["command"],
    )
    new = load(word, command=command, to_run=False, base=cluster.stack.base, sink=cluster.sink)
    for name in sorted(new.inputs.keys() - job["inputs"].keys() - job["vars"].keys()):
        raise JobError(
            f"The new code has an input {name}, and a job keeps its inputs.", "Start a new job with: fab deploy"
        )
    values = {name: value for name, value in {**new.vars, **job["vars"]}.items() if name not in job["inputs"]}
    for name in (name for name, value in new.vars.items() if values.get(name, value) != value):
        cluster.sink.say(f"{name} stays {values[name]!r}, as the job had it. To change it: --set {name}=VALUE")
    return replace(new, run=new.run or job["command"], vars=values, inputs=job["inputs"])


def _send_new_code(cluster: Cluster, workload: Workload, request: JobRequest) -> JobRequest:
    package = pack(workload, with_inputs=False, sink=cluster.sink)
    send_package(package, cluster, request["about"]["nodes"])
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


def _restore(cluster: Cluster, job: JobRecord, lacking: list[str]) -> None:
    """Put a job on the nodes that lack it.

    The nodes download from the store themselves, so checkpoints never pass through this machine.
    """
    copies = stored.copies(cluster, job["id"]).get(job["id"], {})
    first = copies.get(job["nodes"][0])
    if first is None or "code" not in first.record:
        raise JobError(f"Job {job['id']} is neither on {lacking[0]} nor in a store.", "Start anew with: fab deploy")
    if first.inventory.backend == "local" != cluster.inventory.backend:
        raise JobError(
            f"Job {job['id']} ran on the local backend, whose store these nodes cannot reach.",
            "Run fab fetch, and give its outputs to a new job: fab deploy WORKLOAD --input NAME=runs/...",
        )
    request, code = first.record["request"], _code(first)
    if job["nodes"][0] in lacking:
        request["inputs"] |= _send_inputs(cluster, job, request["inputs"])
    state = decode(JobState, {key: value for key, value in job.items() if key in first.record["state"]})

    def restore(link: Link) -> None:
        files, addresses = dict(code[0]), dict(code[1])
        if copy := copies.get(link.name):
            files |= {f"jobs/{job['id']}/{path}": entry for path, entry in copy.files.items()}
            addresses |= _addresses(copy, copy.prefix, copy.files)
        stale = f"as mirrored {copy.age} ago" if copy else "with nothing: it was lost before its first mirror"
        cluster.sink.say(
            f"Restoring the job on {link.name}" + ("" if copy and copy.record["complete"] else f", {stale}")
        )
        own: JobRequest = {**request, "rank": job["nodes"].index(link.name)}
        link.agent().restore(job["id"], own, state, files, addresses)

    cluster.each(restore, lacking)


def _addresses(copy: StoredCopy, prefix: str, files: dict[str, StoredFile]) -> dict[str, str]:
    digests = {digest for entry in files.values() for digest, _ in entry["parts"]}
    return {digest: copy.store.address(file_set.part_key(prefix, digest)) for digest in digests}


def _code(copy: StoredCopy) -> tuple[dict[str, StoredFile], dict[str, str]]:
    """The job's blobs by their paths on a node, and where their parts are."""
    prefix, top = copy.record["code"], copy.record["request"]["code"]
    stored = file_set.contents(copy.store, prefix)
    try:
        entries = manifest.Manifest(b"".join(copy.part(digest, prefix) for digest, _ in stored[top]["parts"]))
        needed = {top, *(entry.content for entry in entries if entry.is_file)}
        files = {f"blobs/{digest}": stored[digest] for digest in needed}
    except KeyError:
        raise JobError(f"The code of job {copy.job} is no longer in the store.", "Start anew: fab deploy") from None
    return files, _addresses(copy, prefix, files)


def _send_inputs(cluster: Cluster, job: JobRecord, sources: dict[str, InputSource]) -> dict[str, InputSource]:
    """Give the first node the job's inputs, from the store, or else from this machine again."""
    sent, meter = {}, Meter("Sent", cluster.sink)
    for name, source in sources.items():
        if source["kind"] == "upload" and not kept_inputs.give_whole(
            cluster, cluster.link(job["nodes"][0]), source["key"]
        ):
            found = inputs.resolve(
                name, job["inputs"][name], Path(job["source"]), cluster.sink, cluster.stack.aws_profile
            )
            if found.source["key"] != source["key"]:
                cluster.sink.warn(
                    f"Input {name} has changed since the job began, and the job goes on with it as it is now."
                )
            assert found.tree
            send_tree(cluster.link(job["nodes"][0]), found.tree, meter, cluster)
            sent[name] = found.source
    return sent
