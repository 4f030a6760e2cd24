"""Give a workload its software: built once for each recipe, then entered by absolute path."""

from __future__ import annotations

import json
import os
import re
import shutil
import stat
import subprocess
import time
from pathlib import Path
from typing import NoReturn, TypedDict

from ..files.blobs import Blobs
from ..files.checkout import Checkout, is_cache
from ..protocol import manifest
from ..protocol.errors import DISK_FULL, SetupError
from ..protocol.manifest import Entry
from ..protocol.records import LaunchPlan, Recipe
from ..system import disk, process_runner
from ..system.gpus import Gpu
from . import containers, cuda

_IMAGE_PROGRAMS = ("/opt/pytorch/bin", "/usr/local/cuda/bin")
_ACTIVATE = 'for hook in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do [ -e "$hook" ] && . "$hook"; done; exec "$@"'
_TORCH_CHECK = """
import importlib.util, os, sys
found = importlib.util.find_spec("torch")
if found and found.origin:
    passed, seen = sys.argv[1], "%s %s %s" % (found.origin, os.stat(found.origin).st_mtime, sys.argv[2])
    if not os.path.exists(passed) or open(passed).read() != seen:
        import torch
        print("PyTorch", torch.__version__, "built for CUDA", torch.version.cuda, flush=True)
        ones = torch.ones(1, 1, 4, 4, device="cuda")
        torch.nn.functional.conv2d(ones, ones).item()
        open(passed, "w").write(seen)
"""


class Built(TypedDict, total=False):
    """The record beside a finished environment."""

    name: str
    python: bool
    added: list[Entry]


def provide(recipe: Recipe, checkout: Checkout, entries: list[Entry], cards: list[Gpu]) -> LaunchPlan:
    """Lay out the workload, see to its environment, and return the plan for `enter`."""
    checkout.update(entries)
    plan: LaunchPlan = {"folder": str(checkout.folder), "variables": {}, "wrapper": []}
    if recipe["kind"] in ("docker", "dockerfile"):
        return {**plan, "image": containers.image_for(checkout.root, recipe, checkout.folder)}
    path = host_path(checkout.root).split(os.pathsep)
    if recipe["kind"] != "host" or recipe.get("extra"):
        if recipe["kind"] == "host":
            recipe = {**recipe, "python": shutil.which("python", path=os.pathsep.join(path))}
        prefix = _built(recipe, checkout, entries, cards)
        hidden = "" if recipe["kind"] == "host" else _IMAGE_PROGRAMS[0]
        path = [str(prefix / "bin"), *(folder for folder in path if folder != hidden)]
        plan["variables"] = {**recipe.get("variables", {}), **_isolation(prefix)}
        if "CONDA_PREFIX" in plan["variables"]:
            plan["wrapper"] = ["bash", "-c", _ACTIVATE, "bash"]
    plan["variables"]["PATH"] = os.pathsep.join(path)
    if "MIG-" not in os.environ.get("CUDA_VISIBLE_DEVICES", "") or not cards:
        numbers = ",".join(str(card.number) for card in cards)
        plan["variables"].update(CUDA_VISIBLE_DEVICES=numbers, CUDA_DEVICE_ORDER="PCI_BUS_ID")
    if cards and (recipe.get("torch", True) or _imports_torch(checkout, entries)):
        _check_torch(checkout.root, plan, cards)
    return plan


def _variables(plan: LaunchPlan, extra: dict[str, str]) -> dict[str, str]:
    merged = {**os.environ, **plan["variables"], **extra}
    return {name: value for name, value in merged.items() if value is not None}


def enter(plan: LaunchPlan, command: list[str], variables: dict[str, str]) -> NoReturn:
    command = [*plan["wrapper"], *command]
    # Looked up before `variables` apply, since a workload may set a PATH of its own.
    command[0] = shutil.which(command[0], path=_variables(plan, {}).get("PATH")) or command[0]
    process_runner.become(command, _variables(plan, variables), plan["folder"])


def _isolation(prefix: Path) -> dict[str, str | None]:
    """The image's CUDA libraries would shadow those in the wheels, and break cuDNN. EFA's have to stay."""
    libraries = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    kept = [
        each
        for each in libraries
        if each and not re.match(r"/usr/local/cuda|/opt/pytorch|(/usr(/local)?)?/lib/?$", each)
    ]
    is_conda = (prefix / "conda-meta").exists()
    return {
        "LD_LIBRARY_PATH": ":".join(kept) or None,
        "PYTHONHOME": None,
        "PYTHONNOUSERSITE": "1",
        "CONDA_PREFIX" if is_conda else "VIRTUAL_ENV": str(prefix),
    }


def host_path(root: Path) -> str:
    """PATH with the image's PyTorch and CUDA, and with a `python` where the system has only `python3`."""
    path = os.pathsep.join([*filter(os.path.isdir, _IMAGE_PROGRAMS), os.environ.get("PATH", os.defpath)])
    if shutil.which("python", path=path):
        return path
    alias = root / "tools" / "alias" / "python"
    if not os.access(alias, os.X_OK):
        alias.parent.mkdir(parents=True, exist_ok=True)
        alias.write_text('#!/bin/sh\nexec python3 "$@"\n')
        alias.chmod(0o755)
    return f"{path}{os.pathsep}{alias.parent}"


def _built(recipe: Recipe, checkout: Checkout, entries: list[Entry], cards: list[Gpu]) -> Path:
    from . import builders

    recipe = builders.resolve(recipe, cards)
    # An editable install points into the checkout, so it serves only that one.
    identity = [
        {**recipe, "name": "", "torch": ""},
        cuda.torch_backend(cards),
        recipe.get("editable") and checkout.folder.name,
    ]
    prefix = checkout.root / "envs" / manifest.digest(json.dumps(identity, sort_keys=True).encode())[:16]
    with disk.locked(prefix.with_suffix(".lock"), lambda: print("Waiting for another build of it", flush=True)):
        ready = disk.read_record(prefix.with_suffix(".json"), Built)
        if not ready or (ready["python"] and not (prefix / "bin" / "python").exists()):
            ready = _build(recipe, prefix, checkout, cards)
            ready["added"] = _added(checkout, entries) if recipe.get("editable") else []
            disk.write_json(prefix.with_suffix(".json"), ready)
            checkout.update(entries)
    if ready["added"]:
        checkout.update(list({fields[0]: Entry(*fields) for fields in [*ready["added"], *entries]}.values()))
    return prefix


def _build(recipe: Recipe, prefix: Path, checkout: Checkout, cards: list[Gpu]) -> Built:
    from . import builders
    from .installers import Failed, Installers

    print(f"Building the environment from {recipe['name']}", flush=True)
    began = time.monotonic()
    disk.remove(prefix.with_suffix(".json"))
    disk.remove(prefix)  # What an interrupted build left.
    site = builders.Site(
        Installers(checkout.root), prefix, checkout.folder / recipe.get("folder", ""), cuda.torch_backend(cards)
    )
    try:
        builders.build(site, recipe)
    except Failed as failure:
        disk.remove(prefix)
        if "No space left" in str(failure):
            raise DISK_FULL from None
        remedy = (
            recipe.get("advice") or f"The cause is above, and in setup.txt. Correct {recipe['name']} and deploy again."
        )
        raise SetupError(f"The environment from {recipe['name']} could not be built.", remedy) from None
    print(f"Built it in {time.monotonic() - began:.0f} s", flush=True)
    return {"name": recipe["name"], "python": (prefix / "bin" / "python").exists()}


def _added(checkout: Checkout, entries: list[Entry]) -> list[Entry]:
    """What an editable install put among the sources, such as compiled extensions. Later jobs need it too."""
    blobs, known, added = Blobs(checkout.root), {entry.path for entry in entries}, []
    for path, status in disk.walk(checkout.folder, lambda path: not is_cache(f"{checkout.folder}/{path}")):
        if path not in known and stat.S_ISREG(status.st_mode):
            digest = blobs.add((checkout.folder / path).read_bytes())
            added.append(Entry(path, digest, status.st_size, status.st_mode, int(status.st_mtime)))
        elif path not in known and stat.S_ISDIR(status.st_mode):
            added.append(Entry(path, "", 0, status.st_mode, 0))
    return added


def _imports_torch(checkout: Checkout, entries: list[Entry]) -> bool:
    """The node's own PyTorch matters only to a job that uses it."""
    sources = (checkout.folder / entry.path for entry in entries if entry.is_file and entry.path.endswith(".py"))
    return any(re.search(rb"(import|from) torch", path.read_bytes()) for path in sources)


def _check_torch(root: Path, plan: LaunchPlan, cards: list[Gpu]) -> None:
    """Or the job would quietly train on the CPU at the price of a GPU."""
    variables = _variables(plan, {})
    python = shutil.which("python", path=variables["PATH"])
    if not python:
        return
    passed = root / "envs" / f"{manifest.digest(os.fsencode(python))[:16]}.checked"
    passed.parent.mkdir(exist_ok=True)
    hardware = f"{cards[0].driver} {cards[0].name}"
    command = [*plan["wrapper"], python, "-c", _TORCH_CHECK, str(passed), hardware]
    done = subprocess.run(command, cwd="/", env=variables, capture_output=True, text=True, errors="replace")
    print(done.stdout + done.stderr if done.returncode else done.stdout, end="", flush=True)
    if done.returncode:
        raise SetupError(
            f"PyTorch cannot use the node's {cards[0].name} (driver {cards[0].driver}), so the job was not started.",
            "Pin a torch built for this driver and card, or put `gpus: 0` in workload.yaml to run on the CPU.",
        )
