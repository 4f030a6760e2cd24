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
from ..protocol.errors import SetupError
from ..protocol.manifest import Entry
from ..protocol.records import LaunchPlan, Recipe
from ..system import gpus, process_runner
from ..system.gpus import Gpu
from . import containers, host_layer
from .variables import host_path as host_path
from .variables import inside, wrapper

_OPEN_FILES = 1 << 19
"""A DataLoader passes each batch as an open file, and soon has more than the usual 1,024."""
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
    if recipe["kind"] in ("docker", "dockerfile"):
        return {**plan, "image": containers.image_for(checkout.root, recipe, checkout.folder)}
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


def _variables(plan: LaunchPlan, extra: dict[str, str]) -> dict[str, str]:
    merged = {**os.environ, **plan["variables"], **extra}
    return {name: value for name, value in merged.items() if value is not None}


def enter(plan: LaunchPlan, command: list[str], variables: dict[str, str]) -> NoReturn:
    command = [*plan["wrapper"], *command]
    # Looked up before `variables` apply, since a workload may set a PATH of its own.
    command[0] = shutil.which(command[0], path=_variables(plan, {}).get("PATH")) or command[0]
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    process_runner.become(command, _variables(plan, variables), plan["folder"])


def _imports_torch(checkout: Checkout, entries: list[Entry]) -> bool:
    """Whether the workload imports torch. The node's own PyTorch matters only to a job that uses it."""
    sources = (checkout.folder / entry.path for entry in entries if entry.is_file and entry.path.endswith(".py"))
    return any(re.search(rb"(import|from) torch", path.read_bytes()) for path in sources)


def _check_torch(root: Path, plan: LaunchPlan, cards: list[Gpu]) -> None:
    """Refuse a PyTorch that cannot use the GPU. Or the job would quietly train on the CPU at the price of a GPU."""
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
