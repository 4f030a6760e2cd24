"""Run a job in a container: choose the engine, check what the container sees, and enter it."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import subprocess
from pathlib import Path
from typing import Iterable, NoReturn, Sequence

from ..environments import activation, torch_check
from ..files.checkout import Checkout
from ..protocol import manifest
from ..protocol.errors import GpuError, SetupError
from ..protocol.records import LaunchPlan, Recipe
from ..system import gpus, scratch
from ..system.gpus import Gpu
from . import apptainer, docker

KINDS = ("docker", "dockerfile", "apptainer")
"""Of the recipes that name an image."""
# The container ends with its first process. With a trap, bash waits for the commands that are saving.
_SCRIPT = 'trap "wait; exit 143" TERM; . "$0"'
_ANY_PYTHON = 'cd /; python=$(command -v python || command -v python3) || exit 0; exec "$python" "$@"'
_LET_IN = re.compile(r"USER|LOGNAME|(NCCL|GLOO)_SOCKET_IFNAME|NCCL_IB_\w+")
"""The node's variables that hold in any image."""
_HOME = "GPUHERD_CONTAINER_HOME"
"""HOME inside. Outside it stays the user's, where the engine has its settings."""
_CARDS = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_WITHOUT_GPU = "To run on the CPU, put `gpus: 0` in workload.yaml."


def provide(
    recipe: Recipe, checkout: Checkout, cards: list[Gpu], inputs: Iterable[str], label: str, elsewhere: bool
) -> LaunchPlan:
    """See to the image, and return the plan for `enter`. `label` goes into the container's name.

    `elsewhere` says that this is a login node, and the job is to run on another.
    """
    root, program = checkout.root, _engine(recipe, on_slurm=elsewhere or "SLURM_JOB_ID" in os.environ)
    (root / "cache").mkdir(exist_ok=True)
    plan: LaunchPlan = {"folder": str(checkout.folder), "variables": {"USER": _user(), "LOGNAME": _user()}}
    plan["variables"][_HOME] = str(root / "cache")
    if program == docker.PROGRAM:
        plan["image"] = docker.obtain(root, recipe, checkout.folder)
        plan["wrapper"] = docker.wrapper(cards)
    else:
        plan["image"] = apptainer.obtain(program, root, recipe, checkout.folder)
        plan["wrapper"] = apptainer.wrapper(program, cards)
        plan["variables"].update(
            PATH=apptainer.search_path(program),
            CUDA_VISIBLE_DEVICES=gpus.as_visible(cards),  # It has all of the node's devices.
            CUDA_DEVICE_ORDER="PCI_BUS_ID",
        )
    plan["wrapper"] += _mounts(root, inputs)
    if not elsewhere:
        _check(root, plan, cards)
    if is_docker(plan):
        return docker.named(plan, f"gpuherd-{label}-{manifest.digest(os.fsencode(root))[:6]}")
    return plan


def is_docker(plan: LaunchPlan) -> bool:
    return plan.get("wrapper", [])[:1] == [docker.PROGRAM]


def describe(plan: LaunchPlan) -> str:
    """The image, as a line of packages.txt."""
    if is_docker(plan):
        return f"# image {plan['image']} {docker.image_id(plan['image'])}"
    return f"# image {os.path.basename(plan['image'])} {apptainer.image_id(plan['image'])}"


def enter(plan: LaunchPlan, script: Path, variables: dict[str, str]) -> NoReturn:
    activation.enter(plan, *_bash(plan, script_arguments(script), variables))


def script_arguments(script: Path) -> list[str]:
    """For the bash that is a container's first process."""
    return ["-e", "-o", "pipefail", "-c", _SCRIPT, str(script)]


def _engine(recipe: Recipe, on_slurm: bool) -> str:
    """The program that runs the container. Docker's containers would be outside a Slurm job's allocation."""
    obstacle = None
    if recipe["kind"] != "apptainer" and not on_slurm:
        obstacle = docker.obstacle()
        if not obstacle:
            return docker.PROGRAM
    if recipe["kind"] == "dockerfile":
        cause = obstacle.cause if obstacle else "Docker cannot be used in a Slurm job."
        remedy = "Without Docker, push the image and name it as `environment: {docker: IMAGE}`, to run under Apptainer."
        raise SetupError(cause, f"{obstacle.remedy} {remedy}" if obstacle else remedy)
    if program := apptainer.find():
        return program
    if obstacle:
        raise SetupError(f"{obstacle.cause} It has no Apptainer to run the image instead.", obstacle.remedy)
    raise SetupError(
        "The node has no Apptainer, which is needed to run the image.",
        "Install it there. If your login's profile brings it, put `login: true` in workload.yaml.",
    )


def _user() -> str:
    """An account from LDAP is not in /etc/passwd, so programs in a container ask their variables."""
    with contextlib.suppress(KeyError):
        return os.environ.get("USER") or pwd.getpwuid(os.getuid()).pw_name
    return "user"


def _mounts(root: Path, inputs: Iterable[str]) -> list[str]:
    """Each is at its own path, so that variables and links hold inside."""
    outside = [path for path in inputs if not path.startswith(f"{root}/")]
    paths = dict.fromkeys([*map(str, scratch.both(root, "")), *outside])
    quoted = (path.replace('"', '""') for path in paths)
    return [f'--mount=type=bind,"source={path}","target={path}"' for path in quoted]


def _bash(plan: LaunchPlan, arguments: Sequence[str], variables: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """The words after the wrapper and the engine's variables, with which bash gets `arguments` and `variables`."""
    outside = activation.variables_of(plan)
    inside = {name: value for name, value in outside.items() if _LET_IN.fullmatch(name)}
    inside.update(variables)
    home = inside.pop("HOME", outside[_HOME])
    if is_docker(plan):
        return [*docker.bash(plan, home, inside), *arguments], inside
    cards = {name: outside[name] for name in _CARDS}
    return [*apptainer.bash(plan, home), *arguments], apptainer.handed_in(plan, {**cards, **inside})


def _check(root: Path, plan: LaunchPlan, cards: list[Gpu]) -> None:
    """Refuse a container that does not start or lacks a card. Engines leave GPUs out without a word."""
    script = "echo started; nvidia-smi -L" if cards else "echo started"
    done = _try(plan, script)
    if "rlimit" in done.stderr.lower() and docker.LOCKED_MEMORY in plan["wrapper"]:
        plan["wrapper"].remove(docker.LOCKED_MEMORY)
        done = _try(plan, script)
    said = " ".join(done.stderr.split())
    gpu_remedy = f"{docker.GPU_REMEDY if is_docker(plan) else apptainer.GPU_REMEDY} {_WITHOUT_GPU}"
    if "started" not in done.stdout:
        about_gpus = cards and re.search("gpu]|nvidia", said)
        remedy = "Correct what that names. An image has to have bash, and to be made for the node's kind of processor."
        raise SetupError(f"The container does not start: {said}", gpu_remedy if about_gpus else remedy)
    for card in cards:
        if f"{card.uuid})" not in done.stdout:
            cause = f"The container does not see GPU {card.number} ({card.name}), so the job was not started. {said}"
            raise GpuError(cause.strip(), gpu_remedy)
    if cards:
        name = manifest.digest(os.fsencode(describe(plan)))[:16]
        torch_check.judge(_try(plan, _ANY_PYTHON, *torch_check.arguments(root, name, cards)), cards)


def _try(plan: LaunchPlan, script: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Run a script in a container like the job's."""
    words, variables = _bash(plan, ["-c", script, "bash", *arguments], {})
    return subprocess.run(
        [*plan["wrapper"], *words],
        cwd="/",
        env={**activation.variables_of(plan), **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
