"""A virtual environment over the node's own Python. It sees the node's packages, and takes what a job installs.

It is written by hand, in a few milliseconds, since a job under `host` needs neither uv nor a network.
"""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import TypedDict

from ..files import sharing
from ..files.checkout import Checkout
from ..system import disk
from . import copies
from .variables import write_program

_ASK = """
import glob, json, os, re, site, sys
folders = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
programs = ["torchrun", "accelerate", "deepspeed", "pip", "pip3", "pip%d.%d" % sys.version_info[:2]]
for folder in folders:
    for name in glob.glob(glob.escape(folder) + "/*-info/entry_points.txt"):
        with open(name, errors="replace") as file:
            for section in re.findall(r"(?s)\\[console_scripts\\]([^[]*)", file.read()):
                programs += re.findall(r"(?m)^\\s*([\\w.+-]+)\\s*=", section)
print(json.dumps({
    "executable": sys.executable,
    "base": os.path.realpath(sys.executable),
    "version": "%d.%d" % sys.version_info[:2],
    "folders": folders,
    "user_site": bool(site.ENABLE_USER_SITE),
    "has_pip": any(os.path.isdir(folder + "/pip") for folder in folders),
    "programs": programs,
    "program_folders": [os.path.dirname(sys.executable), site.getuserbase() + "/bin", "/usr/local/bin"],
}))
"""


class HostPython(TypedDict):
    """What the node's Python says of itself."""

    executable: str
    base: str
    version: str
    folders: list[str]
    user_site: bool
    has_pip: bool
    programs: list[str]
    """The commands of its packages."""
    program_folders: list[str]


class Layer(TypedDict, total=False):
    """The record beside a checkout's layer."""

    watched: list[str]
    host: str
    fingerprint: str


def provide(checkout: Checkout, path: str) -> Path | None:
    """The checkout's layer, empty. None if `path` leads to no Python 3 that works."""
    prefix = copies.place_for(checkout)
    record = prefix.with_suffix(".layer")
    layer = disk.read_record(record, Layer)
    if layer.get("host") == _state_of(layer.get("watched", []), path) and layer["fingerprint"] == _fingerprint(prefix):
        return prefix
    disk.remove(prefix.with_suffix(".copy"))
    host = ask(path, checkout.folder)
    if host is None:
        return None
    make(prefix, host, path)
    # pyenv's `python` chooses by the last two.
    pyenv = os.environ.get("PYENV_ROOT", os.path.expanduser("~/.pyenv"))
    watched = [host["executable"], *host["folders"], f"{checkout.folder}/.python-version", f"{pyenv}/version"]
    disk.write_json(record, Layer(watched=watched, host=_state_of(watched, path), fingerprint=_fingerprint(prefix)))
    return prefix


def _state_of(watched: list[str], path: str) -> str:
    """Changes when `python` may mean another one, or that has gained or lost a package."""
    times = [os.path.exists(each) and os.stat(each).st_mtime_ns for each in watched]
    return repr([shutil.which("python", path=path), *map(os.environ.get, ("CONDA_PREFIX", "PYENV_VERSION")), times])


def _fingerprint(prefix: Path) -> str:
    return sharing.fingerprint(disk.walk(prefix), own=True)


def ask(path: str, folder: Path) -> HostPython | None:
    python = shutil.which("python", path=path) or "python"
    try:
        said = subprocess.run([python, "-c", _ASK], cwd=folder, env={**os.environ, "PATH": path}, capture_output=True)
        host: HostPython = json.loads(said.stdout.splitlines()[-1])
    except (OSError, ValueError, IndexError):
        return None
    return host


def make(prefix: Path, host: HostPython, path: str) -> None:
    disk.remove(prefix)
    packages = prefix / "lib" / f"python{host['version']}" / "site-packages"
    packages.mkdir(parents=True)
    (prefix / "lib64").symlink_to("lib")
    (prefix / "pyvenv.cfg").write_text(
        f"home = {os.path.dirname(host['base'])}\nversion = {host['version']}\n"
        f"include-system-site-packages = {str(host['user_site']).lower()}\n"
    )
    # `pip install --user` comes to the layer too.
    lines = ["import os, sys; os.environ['PYTHONUSERBASE'] = sys.prefix"] if host["user_site"] else []
    lines += [f"import site; site.addsitedir({folder!a})" for folder in host["folders"]]
    (packages / "host.pth").write_text("".join(f"{line}\n" for line in lines))

    # `conda activate` puts its folder where the last one stood in PATH, behind ours, so ours has to give way.
    conda = os.environ.get("CONDA_PREFIX")
    interpreter = "../interpreter/python" if conda else "python"

    def forward(name: str, *arguments: str) -> None:
        script = "#!/bin/sh\n"
        if conda:
            script += f'[ "$CONDA_PREFIX" = {shlex.quote(conda)} ] || '
            script += f'{{ PATH=${{PATH#*"${{0%/*}}":}}; exec {name} "$@"; }}\n'
        write_program(prefix / "bin" / name, f'{script}exec "${{0%/*}}/{interpreter}" {shlex.join(arguments)} "$@"\n')

    (prefix / "bin").mkdir()
    (prefix / "bin" / interpreter).parent.mkdir(exist_ok=True)
    (prefix / "bin" / interpreter).symlink_to(host["base"])
    for name in ("python", "python3", f"python{host['version']}"):
        if conda:
            forward(name)
        elif name != interpreter:
            (prefix / "bin" / name).symlink_to(interpreter)
    searched = [folder for folder in path.split(os.pathsep) if not folder.endswith("/shims")]
    for name in set(host["programs"]):  # The node's own would start a Python that sees nothing of the layer.
        program = shutil.which(name, path=os.pathsep.join([*searched, *host["program_folders"][:2]]))
        if name.rstrip("0123456789.") == "pip" and host["has_pip"]:
            forward(name, "-m", "pip")
        elif program and os.path.dirname(program) in host["program_folders"] and _is_python_script(program):
            forward(name, program)


def _is_python_script(program: str) -> bool:
    """pip starts one with two lines for the shell where the interpreter's path is long or has a space."""
    with open(program, "rb") as file:
        start = file.read(4096)
    return start.startswith(b"#!") and (b"python" in start.partition(b"\n")[0] or b"\n'''exec' " in start)
