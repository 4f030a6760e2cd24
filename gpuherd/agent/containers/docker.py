"""Docker, or Podman under its name: get an image, and start a container that behaves as the node itself would."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Iterable

from ..protocol import manifest
from ..protocol.errors import SetupError
from ..protocol.records import LaunchPlan, Recipe
from ..system.gpus import Gpu

PROGRAM = "docker"
LOCKED_MEMORY = "--ulimit=memlock=-1"
"""InfiniBand and EFA need it. An engine that may not raise its own limits refuses it."""
GPU_REMEDY = "Install the NVIDIA Container Toolkit on the node. Podman also needs its `nvidia-ctk cdi generate`."


def _ask(*words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([PROGRAM, *words], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")


@functools.lru_cache(maxsize=None)
def _info() -> subprocess.CompletedProcess[str]:
    return _ask("info")


def obstacle() -> SetupError | None:
    """Why Docker cannot be used here."""
    if not shutil.which(PROGRAM):
        return SetupError("The node has no Docker.", "Install it there, or use a requirements.txt or environment.yml.")
    if _info().returncode:
        return SetupError(
            f"Docker cannot be used on the node: {' '.join(_info().stderr.split())}",
            "Start the Docker engine and put the user in the group `docker`.",
        )
    return None


def obtain(root: Path, recipe: Recipe, folder: Path) -> str:
    """Pull or build the image unless the node has it, and return its name."""
    if recipe["kind"] == "docker":
        image, action = recipe["image"], ["pull", recipe["image"]]
    else:
        image = f"gpuherd:{manifest.digest(repr(sorted(recipe.items())).encode())}"
        action = ["build", "--tag", image, "--file", recipe["path"], "."]
        (root / "envs").mkdir(exist_ok=True)
        (root / "envs" / image).touch()
    if not image_id(image) and subprocess.run([PROGRAM, *action], cwd=folder).returncode:
        raise SetupError(f"docker {action[0]} failed.", "Its output is above, and in setup.txt.")
    return image


def image_id(image: str) -> str:
    """Empty if the node lacks the image."""
    return _ask("image", "inspect", "--format={{.Id}}", image).stdout.strip()


def remove_images(root: Path) -> None:
    """Remove the images that we built. Pulled ones may be someone else's too."""
    built = [path.name for path in root.glob("envs/gpuherd:*")]
    if built and shutil.which(PROGRAM):
        _ask("image", "rm", *built)


def wrapper(cards: list[Gpu]) -> list[str]:
    """The start of the command that runs a container."""
    words = [PROGRAM, "run", "--rm", "--init", "--env=TINI_KILL_PROCESS_GROUP=1", "--network=host", "--ipc=host"]
    words += [*_user_options(), *_gpu_options(cards)]
    if os.path.isdir("/dev/infiniband"):
        words.append("--device=/dev/infiniband")
    return [*words, "--volume=/etc/passwd:/etc/passwd:ro"]  # So that programs can look up the user.


def _user_options() -> list[str]:
    """A rootless engine maps the container's root to the user, and any other id to one that can read nothing."""
    if re.search(r"(?m)^\s*rootless(: true)?$", _info().stdout):
        return []
    groups = [f"--group-add={group}" for group in os.getgroups()]
    return [f"--user={os.getuid()}:{os.getgid()}", *groups, LOCKED_MEMORY]


def _gpu_options(cards: list[Gpu]) -> list[str]:
    if not cards:  # CUDA's images ask for every card, and get them where NVIDIA's runtime is the default one.
        return ["--env=NVIDIA_VISIBLE_DEVICES=void"]
    if "buildahVersion" in _info().stdout:  # Podman. Before version 5 it takes --gpus and does nothing with it.
        return [f"--device=nvidia.com/gpu={card.uuid if card.by_uuid else card.number}" for card in cards]
    return [f'--gpus="device={",".join(card.uuid for card in cards)}"']


def bash(plan: LaunchPlan, home: str, variables: Iterable[str]) -> list[str]:
    """What follows the wrapper. Variables are only named here, and Docker takes their values from its environment."""
    names = [f"--env={name}" for name in variables]
    return [f"--workdir={plan['folder']}", f"--env=HOME={home}", *names, "--entrypoint=bash", plan["image"]]


def named(plan: LaunchPlan, name: str) -> LaunchPlan:
    """A container is no descendant of ours, so it needs a name by which to remove it."""
    words = [word for word in plan["wrapper"] if not word.startswith("--name=")]
    return {**plan, "wrapper": [*words, f"--name={name}"], "cleanup": [PROGRAM, "rm", "--force", name]}


def for_shell(plan: LaunchPlan) -> LaunchPlan:
    """The plan of a second container, which reads what the user types."""
    plan = named(plan, f"{plan['cleanup'][-1]}-shell{os.getpid()}")
    return {**plan, "wrapper": [*plan["wrapper"], "--interactive", *(["--tty"] if os.isatty(0) else [])]}
