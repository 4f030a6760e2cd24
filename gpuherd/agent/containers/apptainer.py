"""Apptainer, or Singularity: containers that need no root, and whose processes stay the job's own.

Every image is unpacked once, into a folder that all jobs share. A SIF file is mounted by a FUSE program, which not
every node allows, and which Slurm's SIGTERM would end while the script is saving.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import Mapping

from ..environments import originals
from ..protocol import manifest
from ..protocol.errors import SetupError
from ..protocol.records import LaunchPlan, Recipe
from ..system import disk
from ..system.gpus import Gpu

GPU_REMEDY = "Ask the node's administrator why `apptainer exec --nv IMAGE nvidia-smi` does not list it."
_NAMES = ("apptainer", "singularity")
_LOAD_MODULE = 'for name; do module load "$name" >&2 && command -v "$name" && break; done'


def find() -> str | None:
    """The program's path. At many sites it is on PATH only once its module is loaded."""
    for name in _NAMES:
        if found := shutil.which(name):
            return found
    command = ["bash", "-c", _LOAD_MODULE, "bash", *_NAMES]
    loaded = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout.strip()
    return shutil.which(os.fsdecode(loaded)) if loaded else None


def search_path(program: str) -> str:
    """A PATH on which it finds the helpers that were installed with it."""
    return os.pathsep.join([*os.get_exec_path(), os.path.dirname(program)])


def obtain(program: str, root: Path, recipe: Recipe, folder: Path) -> str:
    """Make the image unless it is there and whole, and return its folder. `folder` is the workload's."""
    source, version = _source(recipe, folder)
    if os.path.isdir(source):
        return source
    image = root / "envs" / f"image-{manifest.digest(os.fsencode(version))[:16]}"
    with disk.locked(image.with_suffix(".lock"), lambda: print("Waiting for another build of it", flush=True)):
        record = image.with_suffix(".built")
        if image.exists() and disk.read_json(record).get("fingerprint") != originals.fingerprint(image):
            print("Files of the image have been changed or deleted, so it is built again", flush=True)
            image.rename(image.with_suffix(f".{os.urandom(4).hex()}"))  # A job may still be running in it.
        if not image.exists():
            print(f"Building the environment from {recipe['name']}, with {os.path.basename(program)}", flush=True)
            began = time.monotonic()
            _build(program, source, recipe.get("lines", []), image, folder)
            disk.write_json(record, {"version": 1, "fingerprint": originals.fingerprint(image)})
            print(f"Built it in {time.monotonic() - began:.0f} s", flush=True)
    return str(image)


def _source(recipe: Recipe, folder: Path) -> tuple[str, str]:
    """What to build from, and a text that changes whenever the image has to. A definition is in the recipe itself."""
    if recipe["kind"] == "docker":
        address = "docker://" + re.sub(r":[\w.-]+@", "@", recipe["image"])  # It refuses a tag beside a digest.
        return address, address
    if "image" in recipe:
        return recipe["image"], recipe["image"]
    if "lines" in recipe:
        return "", repr([recipe["lines"], recipe["local"]])
    path = folder / os.path.expanduser(recipe["path"])
    if digest := recipe.get("local"):
        return str(path), f"{recipe['path']} {digest}"
    if not path.exists():
        raise SetupError(
            f"The image {path} is not on the node.",
            "Correct the path. For a file on your own machine, put it in the workload's folder and give its name.",
        )
    status = path.stat()
    return str(path), f"{path} {status.st_size} {status.st_mtime_ns}"


def _build(program: str, source: str, definition: list[str], image: Path, folder: Path) -> None:
    draft = image.with_suffix(".draft")
    disk.remove(draft)
    draft.mkdir()
    # Apptainer's own places are the home folder and /tmp, which are small on a cluster.
    variables = {f"{_prefix(program)}_TMPDIR": str(draft), **os.environ, "PATH": search_path(program)}

    def run(action: str, *words: str) -> None:
        command = [program, action, "--disable-cache", *words]
        if subprocess.run(command, cwd=folder, env=variables, stdin=subprocess.DEVNULL).returncode:
            raise SetupError(f"{os.path.basename(program)} {action} failed.", "Its output is above, and in setup.txt.")

    try:
        if definition:
            source = str(draft / "image.def")
            Path(source).write_text("\n".join(definition), encoding="utf-8")
        elif source.startswith(("http://", "https://")):  # The one kind of address that `build` does not take.
            run("pull", str(draft / "image.sif"), source)
            source = str(draft / "image.sif")
        run("build", "--sandbox", "--fix-perms", str(draft / "image"), source)
        (draft / "image").rename(image)
    finally:
        disk.remove(draft)


def image_id(image: str) -> str:
    """When the image was built, which tells one download of a tag from another."""
    labels = disk.read_json(Path(image, ".singularity.d", "labels.json"))
    return str(labels.get("org.label-schema.build-date", ""))


def wrapper(program: str, cards: list[Gpu]) -> list[str]:
    """The start of the command that runs a container.

    By default the host's variables and home folder would come in, with its Python's packages, and a shell would
    evaluate each value.
    """
    return [program, "--quiet", "exec", "--cleanenv", "--no-eval", "--no-home", *(["--nv"] if cards else [])]


def bash(plan: LaunchPlan, home: str) -> list[str]:
    """What follows the wrapper. HOME is the one variable that cannot be handed in."""
    return [f"--pwd={plan['folder']}", plan["image"], "env", f"HOME={home}", "bash"]


def handed_in(plan: LaunchPlan, variables: Mapping[str, str]) -> dict[str, str]:
    """The variables of the program from which a container gets `variables`."""
    prefix = _prefix(plan["wrapper"][0])
    return {f"{prefix}ENV_{name}": value for name, value in variables.items()}


def _prefix(program: str) -> str:
    return os.path.basename(program).upper()
