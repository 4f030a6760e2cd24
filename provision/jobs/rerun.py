"""Start a new job with an earlier one's code, values, inputs and package versions."""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpuherd.agent.containers import engines
from gpuherd.agent.protocol import arguments, manifest
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.batches import Member
from gpuherd.agent.protocol.errors import HerdError, JobError
from gpuherd.agent.protocol.records import JobDescription, JobRecord, JobRequest, Recipe, Secrets, Stage, record_of
from gpuherd.core.home import home_folder

from ..cluster.nodes import Nodes
from ..results.code import read_code
from ..workload import inputs, secret_files
from ..workload.definition import arguments_of, of_job, override, with_args
from ..workload.package import Package
from ..workload.scan import Tree
from . import find, pipeline, queue, secret_values, submit
from .upload import send_package


def rerun(
    cluster: Nodes,
    folder: Path,
    job: JobRecord,
    settings: Sequence[str] = (),
    places: Sequence[str] = (),
    args: Sequence[str] = (),
) -> JobDescription:
    """Queue the new job.

    `folder` is the job's in runs/, with its code. `places` say where its inputs lie now, if they have moved.
    """
    request, entries = read_code(folder)
    job = record_of(job, job)
    before = replace(of_job(job), inputs=job["inputs"], nodes=len(job["nodes"]), base=cluster.stack.base)
    now = override(with_args(before, args), settings, places, sink=cluster.sink)
    if now.inputs.keys() != before.inputs.keys():
        raise JobError(
            "A rerun has the same inputs, and only their paths can be given.",
            f"For others, use: {fab('deploy', 'WORKLOAD')}",
        )
    submit.nodes_for(now, cluster)  # Refuses a cluster that is too small.
    now, secrets = secret_values.separated(now)
    own = [Path(job["source"])] if find.is_own(job) else []  # One's own secrets are not for a colleague's job.
    remedy = f"Put your own in {folder / 'code'}, or an empty one if the job needs none."
    code = secret_files.renewed(Tree(folder / "code", entries), [folder / "code", *own], remedy)
    changed = {name: now.vars[name] for name in (word.partition("=")[0] for word in settings) if name in now.vars}
    stages = [_with_changes(stage, changed, args) for stage in _stages(cluster, job)]
    for stage in stages:
        stage["vars"] = {name: value for name, value in stage["vars"].items() if name not in secrets}
    found = {name: _same_input(cluster, folder, job, request, name, place) for name, place in now.inputs.items()}
    listed = folder / "node0" / "packages.txt"
    if not listed.exists() or request["environment"]["kind"] in ("host", "rapids", *engines.KINDS):
        cluster.sink.warn(
            "The job's package versions cannot be pinned. `fab compare` tells whether the rerun's differ."
        )
    recipe = pinned(request["environment"], listed.read_text().splitlines() if listed.exists() else [])
    package = Package(request["checkout"], code, recipe, found)
    cluster.wake(cluster.names)
    sources = package.build_request()["inputs"]
    pipeline.stage(cluster, sources)
    queue.check_fit(cluster, job["needs"], manifest=code.entries.packed)
    send_package(package, cluster, cluster.names[:1])
    about: JobDescription = {
        **request["about"],
        "id": submit.new_id(moment := time.time()),
        "owner": find.owner(),
        "submitted": moment,
        "rerun_of": job["id"],
        "nodes": [],
        "needs": job["needs"],
        "vars": now.vars,
        "args": arguments_of(now),
        "secrets": list(secrets),
        "stages": stages,
        "inputs": {name: inputs.public(place) for name, place in now.inputs.items()},
    }
    if "sweep" in about:  # Under the sweep's name it would be ranked among its runs.
        about["name"] = f"{about['name']}-rerun"
    for key in ("instance_type", "spot", "region", "link_gbps", "sweep", "sample_seed", "stop_early", "losses"):
        about.pop(key, None)  # type: ignore[misc]
    request.update({"about": about, "code": code.entries.digest, "environment": recipe, "inputs": sources})
    batch = queue.batch_of(cluster, request, [Member(id=about["id"], vars={})])
    return queue.add(cluster, [queue.NewBatch(batch, Secrets(secrets=secrets, addresses=package.addresses))])[0]


def _with_changes(stage: Stage, values: dict[str, str], args: Sequence[str]) -> Stage:
    changed = arguments.with_overrides(arguments.changed(stage["args"], args), values)
    return Stage(vars={**stage["vars"], **values}, args=changed)


def _stages(cluster: Nodes, job: JobRecord) -> list[Stage]:
    """The values of the attempts that succeeded before the job was taken further, which a rerun repeats first.

    An attempt that failed or was cut short cannot be repeated to the same point. The next one went on with its work.
    """
    stages, attempts = [], job["attempts"]
    followers = [Stage(vars=each["vars"], args=each["args"]) for each in attempts[1:]]
    if _has_unstarted_changes(job):
        followers.append(Stage(vars=job["vars"], args=job.get("args", [])))
    for number, (attempt, following) in enumerate(zip(attempts, followers, strict=False), 1):
        if attempt["succeeded"]:
            stages.append(Stage(vars=attempt["vars"], args=attempt["args"]))
            if attempt.get("code_digest") != job.get("code_digest"):
                cluster.sink.warn(f"Attempt {number} ran other code. It is repeated with the job's latest.")
        elif (attempt["vars"], attempt["args"]) != (following["vars"], following["args"]) and attempt["started"]:
            cluster.sink.warn(
                f"Attempt {number} had other values, and did not run to its end. Its part is done with the next one's."
            )
    successes = sum(each["succeeded"] for each in attempts)
    stages += job.get("stages", [])[successes:]  # A job that is itself a rerun may not have got through its own.
    if stages:
        cluster.sink.say(
            f"The job was taken further after it had succeeded, so the rerun makes {len(stages) + 1} attempts."
        )
    return stages


def _has_unstarted_changes(job: JobRecord) -> bool:
    """Whether it has been resumed with other values or code, and no attempt has begun with those."""
    if job["state"] == "succeeded" or not job["attempts"]:
        return False
    last, code = job["attempts"][-1], job.get("code_digest")
    return (last["vars"], last["args"], last.get("code_digest", code)) != (job["vars"], job.get("args", []), code)


def _same_input(
    cluster: Nodes, folder: Path, job: JobRecord, request: JobRequest, name: str, place: str
) -> inputs.Input:
    old = request["inputs"][name]
    remedy = f"Say where the original is: {fab('rerun', job=folder, input=f'{name}=PATH')}"
    path, member = place, old.get("member") or os.path.basename(old.get("path", ""))
    if member and os.path.isfile(place) and os.path.basename(place) != member:  # A file's name is part of its digest.
        path = str(home_folder("cache", "renamed", manifest.digest(os.fsencode(place))) / os.path.basename(member))
        if not os.path.lexists(path):
            os.symlink(place, path)
    try:
        found = inputs.resolve(name, path, Path(job["source"]), cluster.sink, cluster.stack.aws_profile)
    except HerdError as error:
        raise JobError(f"{error.cause} The job was not run again.", remedy, "input-changed") from None
    digest = job.get("input_digests", {}).get(name) or (old["key"] if old["kind"] == "upload" else None)
    if digest is None:
        cluster.sink.warn(
            f"Input {name} has no digest, so it cannot be told whether {inputs.public(place)} has changed."
        )
    elif found.source["kind"] == "job":
        found.source["key"] = digest  # The node compares them.
    elif found.source["kind"] == "download" and digest != old["key"]:  # It is of the content, which the node sees.
        found.source["version"] = digest
    elif found.source.get("key") != digest:
        raise JobError(
            f"Input {name} has changed since job {job['id']}: {inputs.public(place)}.", remedy, "input-changed"
        )
    found.source["inside"] = old.get("inside", "")
    return found


def pinned(recipe: Recipe, packages: list[str]) -> Recipe:
    """The recipe, held to the lines of a packages.txt. A build such as +cpu is left to suit the node."""
    conda = [line.removeprefix("# conda ").rpartition("=")[0] for line in packages if line.startswith("# conda ")]
    python = [line.removeprefix("# python ").rpartition(".")[0] for line in packages if line.startswith("# python ")]
    versions = [line.partition("+")[0] for line in packages if re.fullmatch(r"[\w.-]+==\S+", line)]
    commits = [line for line in packages if re.match(r"[\w.-]+ @ ", line)]
    if not python or recipe["kind"] not in ("pip", "conda", "project") or recipe.get("locked"):
        return recipe
    recipe = {**recipe, "bare": [*recipe.get("bare", ()), *commits]}
    if recipe["kind"] == "project":
        return {**recipe, "python": python[0], "bare": [*recipe["bare"], *versions]}
    recipe["constraints"] = list(dict.fromkeys([*recipe.get("constraints", ()), *versions]))
    if recipe["kind"] == "conda":
        return {**recipe, "packages": [*recipe["packages"], *conda]}
    return {**recipe, "python": python[0]}
