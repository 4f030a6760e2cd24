"""Run a job in a Docker container that behaves as the node itself would."""

from __future__ import annotations

import contextlib
import functools
import os
import pwd
import re
import shutil
import subprocess
from pathlib import Path
from typing import Iterable

from ..protocol import manifest
from ..protocol.errors import SetupError
from ..protocol.records import LaunchPlan, Recipe
from ..system import scratch
from ..system.gpus import Gpu

# The container ends with its first process. With a trap, bash waits for the commands that are saving.
_SCRIPT = 'trap "wait; exit 143" TERM; . "$0"'


@functools.lru_cache(maxsize=None)
def _engine() -> str:
    """What Docker, or Podman under its name, says of itself."""
    info = subprocess.run(["docker", "info"], capture_output=True, text=True, errors="replace")
    if info.returncode:
        raise SetupError(
            f"Docker cannot be used on the node: {' '.join(info.stderr.split())}",
            "Start the Docker engine and put the user in the group `docker`.",
        )
    return info.stdout


def _as_user() -> list[str]:
    """A rootless engine maps the container's root to the user, and any other id to one that can read nothing."""
    with contextlib.suppress(KeyError):  # An account from LDAP is not in /etc/passwd, so programs ask these.
        os.environ.setdefault("USER", pwd.getpwuid(os.getuid()).pw_name)
    names = [word for name in ("USER", "LOGNAME") for word in ("--env", f"{name}={os.environ.get('USER', 'user')}")]
    if re.search(r"(?m)^\s*rootless(: true)?$", _engine()):
        return names
    groups = [word for group in os.getgroups() for word in ("--group-add", str(group))]
    return ["--user", f"{os.getuid()}:{os.getgid()}", *groups, *names, "--ulimit", "memlock=-1"]


def image_for(root: Path, recipe: Recipe, folder: Path) -> str:
    """Pull or build the image unless the node has it."""
    if not shutil.which("docker"):
        raise SetupError("The node has no Docker.", "Install it there, or use a requirements.txt or environment.yml.")
    if recipe["kind"] == "docker":
        image, obtain = recipe["image"], ["pull", recipe["image"]]
    else:
        image = f"gpuherd:{manifest.digest(repr(sorted(recipe.items())).encode())}"
        obtain = ["build", "--tag", image, "--file", recipe["path"], "."]
        (root / "envs").mkdir(exist_ok=True)
        (root / "envs" / image).touch()
    _engine()
    known = subprocess.run(["docker", "image", "inspect", image], capture_output=True)
    if known.returncode and subprocess.run(["docker", *obtain], cwd=folder).returncode:
        raise SetupError(f"docker {obtain[0]} failed.", "Its output is above, and in setup.txt.")
    return str(image)


def remove_images(root: Path) -> None:
    """Remove images: those that we built. Pulled ones may be someone else's too."""
    built = [path.name for path in root.glob("envs/gpuherd:*")]
    if built and shutil.which("docker"):
        subprocess.run(["docker", "image", "rm", *built], capture_output=True)


def plan(root: Path, job: str, image: str, cards: list[Gpu], inputs: Iterable[str]) -> LaunchPlan:
    name = f"gpuherd-{job}-{manifest.digest(os.fsencode(root))[:6]}"
    options = ["--name", name, *_as_user(), "--network", "host", "--ipc", "host"]
    if cards:
        options += ["--gpus", f'"device={",".join(card.uuid for card in cards)}"']
    if os.path.isdir("/dev/infiniband"):
        options += ["--device", "/dev/infiniband"]
    # At their own paths, so that variables and links hold inside. The user list lets programs look up the user.
    for path in dict.fromkeys(
        [*map(str, scratch.both(root, "")), *(path for path in inputs if not path.startswith(f"{root}/"))]
    ):
        quoted = path.replace('"', '""')
        options += ["--mount", f'type=bind,"source={quoted}","target={quoted}"']
    options += ["--volume", "/etc/passwd:/etc/passwd:ro", "--env", f"HOME={root}/cache"]
    return {"options": options, "cleanup": ["docker", "rm", "--force", name]}


def command(plan: LaunchPlan, variables: Iterable[str], script: Path) -> list[str]:
    """The `docker run` command. Variables are only named here, and Docker takes their values from its environment."""
    names = [word for name in variables for word in ("--env", name)]
    run = [
        "docker",
        "run",
        "--rm",
        "--init",
        "--env",
        "TINI_KILL_PROCESS_GROUP=1",
        "--workdir",
        plan["folder"],
    ]
    shell = ["-e", "-o", "pipefail", "-c", _SCRIPT, str(script)]
    return [*run, *plan["options"], *names, "--entrypoint", "bash", plan["image"], *shell]
