"""The two steps of an attempt, each run in a process of its own: make the node ready, then start the script."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import time
from pathlib import Path
from typing import Callable, NoReturn, Sequence, cast

from ..containers import engines
from ..environments import accelerate, activation, branches, copies, login, packages
from ..files.blobs import Blobs
from ..files.checkout import Checkout
from ..files.choices import Choices
from ..jobs import batches, results, torn, uploads
from ..jobs.job_folder import MARKER, JobFolder
from ..protocol import arguments, credentials
from ..protocol.advice import fab
from ..protocol.errors import HerdError, SetupError, explain
from ..protocol.records import (
    GRACE,
    BuildRequest,
    Contact,
    GpuShare,
    InputSource,
    JobRequest,
    LaunchPlan,
    Secrets,
    Stage,
    attempts_of,
    is_concurrent,
)
from ..sbatch import batch_script, stand_ins
from ..system import disk, gpus, scratch
from . import borrowing, exchange, handover, inputs, peers, same_inputs, spanning

_IN_ARGUMENTS = ("JOB_ID", "ATTEMPT", "OUTPUT_DIR", "CACHE_DIR", "NODE_RANK", "NUM_NODES", "GPUS_PER_NODE")
"""Besides a job's values, inputs and secrets, the variables that an argument can name in braces."""
_SCHEDULER_PATIENCE = 120.0
"""Seconds for which a set-up waits for a scheduler, while its node is paid for."""


def prepare(job: JobFolder, private: Secrets, attempt: int) -> int:
    """The set-up step. Leaves in launch.json what `start` needs, or why the job cannot start."""

    def ready() -> LaunchPlan:
        with uploads.in_use(job.root):  # Or `fab clean` would take what is arriving for litter.
            plan = _outlast_schedulers(job, private)
        same_inputs.check(job, plan)
        if torn.are_noted(job.folder):
            from ..store.restore import mend

            for warning in mend(job):
                print(f"Warning: {warning}", flush=True)
        if attempt > 1:
            results.keep_earlier(job, attempt - 1)
            same_inputs.give_way_to_new_code(job)
        results.note_code(job, job.request["code"])
        Checkout(job.root, job.request["checkout"]).hand_to(job.folder)
        listed = (_without_secrets(line, private["secrets"]) for line in _installed(job, plan))
        (job.folder / results.PACKAGES).write_text("".join(f"{line}\n" for line in listed))
        stage = _stage(job)
        names = {*arguments.variables(stage["vars"]), *plan["inputs"], *job.request["about"]["secrets"], *_IN_ARGUMENTS}
        own = job.request["about"].get("batch_script")
        script = batch_script.starter(job, own) if own else job.request["about"]["command"]
        script = stand_ins.with_stand_ins(job, arguments.script_with(script, stage["args"], names))
        if len(job.request["about"]["nodes"]) > 1:
            # In the script, since a container has a PATH of its own. On its first line, so that none changes number.
            launchers = job.root / "tools" / "launchers"
            accelerate.write(launchers)
            unless_absent = "" if "accelerate launch" in script else "! command -v accelerate >/dev/null || "
            script = f"{unless_absent}PATH={shlex.quote(str(launchers))}:$PATH; {script}"
        (job.folder / "run.sh").write_bytes(os.fsencode(script + "\n"))
        return plan

    os.environ[MARKER] = str(job.folder)
    return report_to(job.folder / "launch.json", ready)


def _installed(job: JobFolder, plan: LaunchPlan) -> list[str]:
    """The lines of packages.txt. There is no telling what software a batch script will load."""
    if "image" in plan:
        return [engines.describe(plan)]
    return [] if batch_script.finds_own_software(job.request) else packages.installed(job.root, plan)


def _without_secrets(requirement: str, secrets: dict[str, str]) -> str:
    """An installer may note a package's address with the token that it was fetched with."""
    for name, value in secrets.items():
        requirement = requirement.replace(f"{value}@", f"${{{name}}}@")
    return requirement


def credentials_in(plan: LaunchPlan) -> list[str]:
    """Those that a job gets apart from its secrets: from its secret files, and from the user's login."""
    variables = plan.get("variables", {})
    found = [value for name, value in variables.items() if value and credentials.is_credential(name, value)]
    for path in plan.get("secret_files", ()):
        with contextlib.suppress(OSError):
            text = Path(plan["folder"], path).read_text("utf-8", "surrogateescape")
            found += [value for _, value in credentials.found_in(text)]
            if "PRIVATE KEY" in text:
                found.append(text)
    return found


def _stage(job: JobFolder) -> Stage:
    """The values and arguments of the attempt that is under way, or of the last."""
    about = job.request["about"]
    for attempt in attempts_of(about, job.saved_state())[-1:]:
        return Stage(vars=attempt["vars"], args=attempt["args"])
    return Stage(vars=about["vars"], args=about.get("args", []))


def _outlast_schedulers(job: JobFolder, private: Secrets) -> LaunchPlan:
    """`make_ready`. Other nodes get their files through the scheduler, which can be killed and replaced."""
    for _ in range(3 if private.get("head") else 0):
        with contextlib.suppress(peers.PeerUnreachable):
            return make_ready(job.root, job.request, private, job.id)
        print("Waiting for the queue's scheduler. `fab start` brings it back, if need be.", flush=True)
        private = {**private, "head": _await_scheduler(job.root)}
    return make_ready(job.root, job.request, private, job.id)


def _await_scheduler(root: Path) -> Contact:
    deadline = time.monotonic() + _SCHEDULER_PATIENCE
    while time.monotonic() < deadline:
        contact = disk.read_record(batches.contact_file(root), Contact)
        with contextlib.suppress(peers.PeerUnreachable, OSError, KeyError), peers.dial(contact, {})[0]:
            return contact
        time.sleep(0.2)
    raise peers.PeerUnreachable(
        "The queue's scheduler went away before the job had its files.", f"Run: {fab('resume', all=True)}"
    )


def spoiled(job: JobFolder) -> HerdError | None:
    """After the script: why it must not succeed. Bytes that it shared have changed, or its srun was refused."""
    checkout = Checkout(job.root, job.request["checkout"])
    found = [inputs.spoiled(job.root, name, job.request["checkout"]) for name in job.request["inputs"]]
    return next(filter(None, [*found, copies.spoiled(checkout), stand_ins.refusal(job)]), None)


def borrow(job: JobFolder, leader: Contact) -> int:
    def done() -> LaunchPlan:
        borrowing.borrow(job, leader)
        return job.launch_plan()

    return report_to(job.folder / "launch.json", done)


def report_to(answer: Path, work: Callable[[], LaunchPlan]) -> int:
    """How a step's process hands back its result or its refusal. Returns the status to exit with."""
    try:
        disk.write_json(answer, work())
    except (HerdError, OSError) as error:
        refusal = explain(error)
        with contextlib.suppress(OSError):
            disk.write_json(answer, LaunchPlan(cause=refusal.cause, remedy=refusal.remedy, code=refusal.code))
        return 1
    return 0


def make_ready(
    root: Path, request: BuildRequest, private: Secrets, label: str, share: GpuShare | None = None
) -> LaunchPlan:
    """Make ready the GPUs, inputs, code and environment. `label` goes into a container's name."""
    logged_in = login.variables(root) if request.get("login") else {}
    os.environ.update({**logged_in, **private["secrets"]})  # A private package may need a secret.
    booked = [gpus.Gpu(*card) for card in request.get("cards", ())]
    cards = booked if "cards" in request else gpus.choose(*(share or GpuShare("all")))
    exchange.pull_missing(root, "the code", request["code"], private.get("head"))
    sources = {name: _as_upload(root, name, source, private) for name, source in request["inputs"].items()}
    request = {**request, "inputs": sources}
    checkout = Checkout(root, request["checkout"])
    checkout.harvest()  # A job that died may have left files in its inputs.
    entries, paths, versions = list(Blobs(root).entries(request["code"])), {}, {}
    choices = _choices(root, request, private)
    for name, source in request["inputs"].items():
        paths[name], version = inputs.obtain(root, name, source, private, request["checkout"], choices)
        if version:
            versions[name] = version
        entries += inputs.links(name, source, paths[name])
    recipe = branches.pin(request["environment"], choices)
    venvs, cards_are_here = request.get("venvs", ()), not request.get("elsewhere")
    if recipe["kind"] in engines.KINDS:
        checkout.update(entries)
        plan = engines.provide(recipe, checkout, cards, paths.values(), label, elsewhere=not cards_are_here)
    elif batch_script.finds_own_software(request):
        checkout.update(entries)
        plan = LaunchPlan(folder=str(checkout.folder), variables={}, wrapper=[])
    else:
        plan = activation.provide(recipe, checkout, entries, cards, venvs, cards_are_here)
    plan["variables"] = {**logged_in, **plan["variables"]}
    (root / "cache").mkdir(exist_ok=True)
    return {
        **plan,
        "inputs": paths,
        "secret_files": [entry.path for entry in entries if entry.is_secret],
        "handed": versions,
        "gpus": [card.record for card in cards],
    }


def _choices(root: Path, request: BuildRequest, private: Secrets) -> Choices:
    if "about" not in request:
        return Choices(root)
    about = cast(JobRequest, request)["about"]
    deploy, is_alone = str(about["submitted"]), "sweep" not in about and len(about["nodes"]) == 1
    if private.get("head"):
        return exchange.SharedChoices(root, deploy, private["head"], is_alone)
    return Choices(root, deploy)


def _as_upload(root: Path, name: str, source: InputSource, private: Secrets) -> InputSource:
    """The queue has made an upload of a `job:` input. For a shell in an ended job, that may have to be done again."""
    if source["kind"] != "job":
        return source
    if "member" not in source or not (private.get("head") or handover.is_at_hand(root, source)):
        given = handover.give(root, name, source, None, None)
        if not given:
            raise SetupError(f"Input {name}: the outputs of job {source['job']} are no longer on the node.")
        source = given
    return {**source, "kind": "upload"}


def start(
    job: JobFolder,
    plan: LaunchPlan,
    secrets: dict[str, str],
    attempt: int,
    master: tuple[str, int],
    script: Path | None = None,
    own_address: str = "",
    workers: Sequence[str] = (),
) -> NoReturn:
    request = job.request
    about = request["about"]
    if attempt > 1 and not script:
        print(f"gpuherd: attempt {attempt}", flush=True)
    defaults = {"PYTHONUNBUFFERED": 1, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": int(GRACE), **request["defaults"]}
    is_allocated, own = "allotted_cores" in request, about.get("batch_script")
    if own:
        defaults.update(batch_script.variables(request, own, plan))
    if own and is_allocated and "image" not in plan:  # srun would hand this node's cards to the others.
        defaults.pop("CUDA_VISIBLE_DEVICES", None)
        plan["variables"]["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES")
    if own or is_allocated:
        defaults["SLURM_SUBMIT_DIR"] = plan["folder"]
    if is_concurrent(about) and not (own and is_allocated):
        cores = request.get("allotted_cores") or int(about["needs"]["cpus"])
        threads = max(1, cores // (len(plan["gpus"]) or 1))
        defaults.update(dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads))
    if len(about["nodes"]) > 1:
        spanned = spanning.launcher_variables(len(about["nodes"]), len(plan["gpus"]), own_address)
        if workers:
            task = {"type": "worker", "index": request["rank"]}
            spanned["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
        defaults.update({name: value for name, value in spanned.items() if name not in {*defaults, *plan["variables"]}})
    place = {
        "JOB_ID": about["id"],
        "ATTEMPT": attempt,
        "OUTPUT_DIR": job.folder / "outputs",
        "CACHE_DIR": scratch.cache(job.root, request["environment"].get("setup")),
        MARKER: job.folder,
    }
    layout = {
        "NODE_RANK": request["rank"],
        "NUM_NODES": len(about["nodes"]),
        "GPUS_PER_NODE": len(plan["gpus"]),
        "MASTER_ADDR": master[0],
        "MASTER_PORT": master[1],
        "PET_NNODES": len(about["nodes"]),
        "PET_NODE_RANK": request["rank"],
        "PET_NPROC_PER_NODE": len(plan["gpus"]) or 1,
        "PET_MASTER_ADDR": master[0],
        "PET_MASTER_PORT": master[1],
    }
    if not (own and is_allocated):  # srun would hand the first node's place to the tasks on all.
        place.update(layout)
    values = arguments.variables(_stage(job)["vars"])
    given = {**defaults, **place, **values, **plan["inputs"], **secrets}
    variables = {name: str(value) for name, value in given.items()}
    script = script or job.folder / "run.sh"
    if "image" in plan:
        engines.enter(plan, script, variables)
    activation.enter(plan, ["bash", "-e", "-o", "pipefail", str(script)], variables)
