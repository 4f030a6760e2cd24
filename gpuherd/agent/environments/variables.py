"""The variables that put a process into an environment, and the commands that scripts use to get into one."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from pathlib import Path

from ..system import gpus

IMAGE_PROGRAMS = ("/opt/pytorch/bin", "/usr/local/cuda/bin")
ACTIVATE = 'for hook in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do [ -e "$hook" ] && . "$hook"; done; exec "$@"'

# A script written for a laptop enters its environment by name. Here it is in it already.
_CONDA = """#!/bin/sh
prefix=${0%/bin/*}
case $1 in
activate) echo "gpuherd: ${2:-base} is the environment that was built for this job." >&2 ;;
deactivate | init | shell*) ;;
info) echo "$prefix" ;;
run)
    shift
    while case $1 in -n | --name | -p | --prefix) shift ;; -*) ;; *) false ;; esac; do shift; done
    exec "$@" ;;
install | remove | list) HOME=$prefix exec MICROMAMBA "$@" --yes --prefix "$prefix" ;;
*) echo "gpuherd: the environment is built already. Take '${0##*/} $1' out of the script." >&2; exit 2 ;;
esac
"""
_NO_CONDA = """sh -c 'echo "gpuherd: conda packages need an environment.yml." >&2; exit 2'"""
_POETRY = """#!/bin/sh
case $1 in
run) shift; exec "$@" ;;
install | sync | shell) echo "gpuherd: the environment is built already." >&2 ;;
env) [ "$2" = activate ] || echo "${0%/bin/*}" ;;
*) echo "gpuherd: the environment is built already. Take '${0##*/} $1' out of the script." >&2; exit 2 ;;
esac
"""


def host_path(root: Path) -> str:
    """PATH with the image's PyTorch and CUDA, and with a `python` where the system has only `python3`."""
    own = os.environ.get("PATH", os.defpath)
    path = os.pathsep.join([*filter(os.path.isdir, IMAGE_PROGRAMS), own, *filter(os.path.isdir, [gpus.WSL_FOLDER])])
    if shutil.which("python", path=path):
        return path
    alias = root / "tools" / "alias" / "python"
    if not os.access(alias, os.X_OK):
        write_program(alias, '#!/bin/sh\nexec python3 "$@"\n')
    return f"{path}{os.pathsep}{alias.parent}"


def inside(root: Path, prefix: Path, folder: Path, over_host: bool) -> dict[str, str | None]:
    """For a script that runs in `folder`. None unsets a variable."""
    path = [each for each in host_path(root).split(os.pathsep) if over_host or each != IMAGE_PROGRAMS[0]]
    # The image's CUDA libraries would shadow those in the wheels, and break cuDNN. EFA's have to stay.
    libraries = [
        each
        for each in os.environ.get("LD_LIBRARY_PATH", "").split(":")
        if each and not re.match(r"/usr/local/cuda|/opt/pytorch|(/usr(/local)?)?/lib/?$", each)
    ]
    found: dict[str, str | None] = {
        **dict.fromkeys(["PYTHONHOME", "VIRTUAL_ENV", "CONDA_PREFIX"]),
        **dict.fromkeys(f"BASH_FUNC_{name}%%" for name in ("conda", "mamba", "micromamba")),
        "PATH": os.pathsep.join([str(prefix / "bin"), *path]),
        "LD_LIBRARY_PATH": ":".join(libraries) or None,
        "PYTHONNOUSERSITE": "1",
        "UV_LINK_MODE": "copy",  # Or an edit to what the script has installed would reach uv's cache.
    }
    if (prefix / "conda-meta").exists():
        return {**found, "CONDA_PREFIX": str(prefix)}
    if not over_host and (folder / "pyproject.toml").exists():  # Or `uv run` would make a second environment.
        found.update(UV_PROJECT_ENVIRONMENT=str(prefix), UV_NO_SYNC="1")
    return {**found, "VIRTUAL_ENV": str(prefix)}


def wrapper(prefix: Path) -> list[str]:
    """What goes before a command, so that conda's packages set their variables."""
    return ["bash", "-c", ACTIVATE, "bash"] if (prefix / "conda-meta").exists() else []


def add_commands(prefix: Path, uv: str | None, micromamba: str | None) -> None:
    """Those of them that the environment does not bring."""
    conda = _CONDA.replace("MICROMAMBA", shlex.quote(micromamba) if micromamba else _NO_CONDA)
    programs = {"conda": conda, "mamba": conda, "micromamba": conda, "poetry": _POETRY, "pipenv": _POETRY}
    programs.update({"activate": "", "../etc/profile.d/conda.sh": ""})
    if uv:
        programs["uv"] = f'#!/bin/sh\nexec {shlex.quote(uv)} "$@"\n'
    (prefix / "bin").mkdir(exist_ok=True)
    for name, text in programs.items():
        if not os.path.lexists(prefix / "bin" / name):
            write_program(prefix / "bin" / name, text)


def write_program(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    path.chmod(0o755)
