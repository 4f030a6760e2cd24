"""Give a workload its software: built once for each recipe, then entered by absolute path."""

from __future__ import annotations

import os
import re
import resource
import shutil
import stat
import subprocess
from pathlib import Path
from typing import NoReturn, Sequence

from ..files.checkout import Checkout
from ..protocol import manifest
from ..protocol.manifest import Entry
from ..protocol.records import LaunchPlan, Recipe
from ..system import gpus, process_runner
from ..system.gpus import Gpu
from . import host_layer, torch_check
from .variables import host_path as host_path
from .variables import inside, wrapper

_OPEN_FILES = 1 << 19
"""A DataLoader passes each batch as an open file, and soon has more than the usual 1,024."""


def provide(
    recipe: Recipe,
    checkout: Checkout,
    entries: list[Entry],
    cards: list[Gpu],
    venvs: Sequence[str] = (),
    check: bool = True,
) -> LaunchPlan:
    """Lay out the workload, see to its environment, and return the plan for `enter`.

    `venvs` are the folders in which the user has virtual environments. Here they lead to this one.
    With `check`, PyTorch has to be able to use the cards.
    """
    checkout.update(entries)
    plan: LaunchPlan = {"folder": str(checkout.folder), "variables": {}, "wrapper": []}
    plan["variables"]["PATH"] = path = host_path(checkout.root)
    if recipe["kind"] != "host" or recipe.get("extra") or recipe.get("setup"):
        from . import builds

        if recipe["kind"] == "host":
            recipe = {**recipe, "python": shutil.which("python", path=path)}
        elif recipe["kind"] == "rapids":
            from .rapids import resolve

            recipe = resolve(recipe, cards)
        prefix, added = builds.provide(recipe, checkout, entries, cards)
        added += [Entry(name, str(prefix), 0, stat.S_IFLNK, 0) for name in venvs]
        if added:
            checkout.update(list({entry.path: entry for entry in [*added, *entries]}.values()))
        own = inside(checkout.root, prefix, checkout.folder / recipe.get("folder", ""), recipe["kind"] == "host")
        plan.update({"variables": {**recipe.get("variables", {}), **own}, "wrapper": wrapper(prefix)})
    elif layer := host_layer.provide(checkout, path):
        plan["variables"].update(PATH=f"{layer}/bin{os.pathsep}{path}", VIRTUAL_ENV=str(layer), UV_LINK_MODE="copy")
    plan["variables"].update(CUDA_VISIBLE_DEVICES=gpus.as_visible(cards), CUDA_DEVICE_ORDER="PCI_BUS_ID")
    if check and cards and (recipe.get("torch", True) or _imports_torch(checkout, entries)):
        _check_torch(checkout.root, plan, cards)
    return plan


def variables_of(plan: LaunchPlan) -> dict[str, str]:
    merged = {**os.environ, **plan["variables"]}
    return {name: value for name, value in merged.items() if value is not None}


def enter(plan: LaunchPlan, command: list[str], variables: dict[str, str]) -> NoReturn:
    command = [*plan["wrapper"], *command]
    # Looked up before `variables` apply, since a workload may set a PATH of its own.
    command[0] = shutil.which(command[0], path=variables_of(plan).get("PATH")) or command[0]
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    process_runner.become(command, {**variables_of(plan), **variables}, plan["folder"])


def _imports_torch(checkout: Checkout, entries: list[Entry]) -> bool:
    """Whether the workload imports torch. The node's own PyTorch matters only to a job that uses it."""
    sources = (checkout.folder / entry.path for entry in entries if entry.is_file and entry.path.endswith(".py"))
    return any(re.search(rb"(import|from) torch", path.read_bytes()) for path in sources)


def _check_torch(root: Path, plan: LaunchPlan, cards: list[Gpu]) -> None:
    variables = variables_of(plan)
    python = shutil.which("python", path=variables["PATH"])
    if not python:
        return
    command = [*plan["wrapper"], python, *torch_check.arguments(root, manifest.digest(os.fsencode(python))[:16], cards)]
    done = subprocess.run(command, cwd="/", env=variables, capture_output=True, text=True, errors="replace")
    torch_check.judge(done, cards)
