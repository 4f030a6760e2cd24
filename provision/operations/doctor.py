"""Everything that has to be in order, as a checklist: this machine, the stack, the account and each node."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from gpuherd.agent.protocol.advice import fab, pulumi
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.replies import NodeFacts
from gpuherd.core.backends.interface import backend_named
from gpuherd.core.checks import Check
from gpuherd.core.notify import send_test
from gpuherd.core.programs import find_program
from gpuherd.core.units import format_size

from .. import project_file
from ..cluster.nodes import Nodes
from ..cluster.stack import NoCluster, Stack

_CORES = 4
# A little under 16 GB and 6 GB, since a machine reports less than it is sold with.
_MEMORY_BYTES, _GPU_MIB = 15e9, 5600
_DISK_BYTES = 10e9


def examine(stack: Stack, notify: bool = False) -> Iterator[Check]:
    """With `notify`, a test message is sent."""
    try:
        for program in ("pulumi", "ssh"):
            yield Check(program, "ok", find_program(program), "")
        yield from _project(stack.folder)
        spec = stack.spec(secrets=notify)
    except HerdError as error:
        yield Check("set-up", "fail", error.cause, error.remedy)
        return
    yield Check("config", "ok", f"stack {stack.name}, backend {spec.backend}", "")
    if notify:
        yield _test_message(stack, spec.notify.get_secret_value() if spec.notify else "")
    try:
        cluster = Nodes(stack)
    except NoCluster:
        cluster = None
    yield from backend_named(spec.backend).preflight(stack, spec, cluster.inventory if cluster else None)
    if cluster is None:
        yield Check("nodes", "ok", f"none yet; they come with: {pulumi('up')}", "")
        return
    with cluster:
        yield from _nodes(cluster)


def _project(folder: Path) -> Iterator[Check]:
    """Mends a Pulumi.yaml that an earlier release wrote."""
    try:
        if mended := project_file.mend(folder):
            yield Check("Pulumi.yaml", "ok", mended, "")
    except OSError as error:
        yield Check("Pulumi.yaml", "warn", f"It cannot be mended: {error.strerror}.", "Make it writable.")
    for instruction in project_file.needed_by_hand(folder):
        yield Check("Pulumi.yaml", "warn", "It needs a change by hand.", instruction)
    python = os.environ.get("PULUMI_PYTHON_CMD") or "python3"
    if not (shutil.which(python) and _has_gpuherd(python)):
        detail = f"Pulumi's own commands would use {shutil.which(python) or python}, which lacks gpuherd."
        yield Check("python", "warn", detail, f"Activate the environment in {sys.prefix}.")


def _has_gpuherd(python: str) -> bool:
    return subprocess.run([python, "-c", "import gpuherd"], cwd="/", capture_output=True).returncode == 0


def _test_message(stack: Stack, url: str) -> Check:
    if not url:
        return Check("notify", "fail", "No hook is set.", f"Run: {pulumi('config', 'set', '--secret', 'notify')}")
    try:
        send_test(url, f"{stack.project}/{stack.name}")
    except HerdError as error:
        return Check("notify", "fail", error.cause, error.remedy)
    return Check("notify", "ok", "a test message was sent from this machine", "")


def _nodes(cluster: Nodes) -> Iterator[Check]:
    try:
        answers = cluster.attempt(lambda link: link.agent().facts(), cluster.names)
    except HerdError as error:
        yield Check("nodes", "fail", error.cause, error.remedy)
        return
    for name, answer in zip(cluster.names, answers, strict=True):
        if isinstance(answer, HerdError):
            yield Check(name, "fail" if name in cluster.running else "warn", answer.cause, answer.remedy)
            continue
        if "older_release" in answer and name == cluster.names[0]:  # It has the queue.
            yield Check("upgrade", "fail", *answer["older_release"])
        yield from judge(name, answer)


def judge(node: str, facts: NodeFacts) -> Iterator[Check]:
    def check(subject: str, enough: object, detail: str, remedy: str) -> Check:
        return Check(f"{node} {subject}", "ok" if enough else "warn", detail, "" if enough else remedy)

    if "checks" in facts:
        yield from (Check(*fields) for fields in facts["checks"])
        return
    if fault := facts.get("driver_fault"):
        yield Check(f"{node} driver", "fail", *fault)
    elif not facts["gpus"]:
        yield check("GPUs", False, "none", "Jobs run on the CPU there.")
    else:
        yield check("driver", True, f"{facts['gpus'][0]['driver']}, for CUDA up to {facts['cuda'] or 'unknown'}", "")
    for card in facts["gpus"]:
        memory = card["memory_mib"]
        detail = f"{card['name']}, " + (f"{memory / 1024:.1f} GiB" if memory else "memory unknown")
        yield check(f"GPU {card['number']}", not memory or memory >= _GPU_MIB, detail, "Below 6 GB, use small batches.")
    for line in facts.get("faults", ()):
        yield check("GPU health", False, line, "Jobs go on without a dead card. A restart often brings it back.")
    if facts.get("ends_jobs"):
        remedy = "Ask for your name under KillExcludeUsers in logind.conf. Until then, do not detach."
        yield check("logout", False, "systemd ends a job when its deploy disconnects", remedy)
    for line in facts.get("occupants", ()):
        yield check("GPU use", False, line, "Unless that is your job, choose other cards with `gpus` in workload.yaml.")
    yield check("CUDA toolkit", True, facts["nvcc"] or "none; only your own CUDA code needs one", "")
    yield check("cores", facts["cores"] >= _CORES, str(facts["cores"]), "Below 4 cores a GPU may wait for its data.")
    memory = facts["memory_bytes"]
    yield check("memory", memory >= _MEMORY_BYTES, format_size(memory), "Below 16 GB, larger data sets may not fit.")
    free = facts["disk_free_bytes"]
    yield check(
        "disk", free >= _DISK_BYTES, f"{format_size(free)} free", f"PyTorch alone takes 7 GB. Run: {fab('clean')}"
    )
