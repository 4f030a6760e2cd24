"""Build one kind of environment into an empty prefix, from the recipe that the client made."""

from __future__ import annotations

import contextlib
import os
import re
from collections import Counter
from pathlib import Path

from ..protocol.errors import SetupError
from ..protocol.package_names import CUDA_PARTS, name_in
from ..protocol.records import Recipe
from ..system import disk
from . import host_layer
from .install import Site as Site
from .install import install, listed
from .installers import Failed
from .variables import host_path

_TORCH_BUILDS = ("torch", "torchvision", "torchaudio", "torchcodec", "torchao", "xformers")
_SETTLED_PYTHON = "<3.14"
"""Left to itself uv fetches the newest Python, for which PyTorch and TensorFlow have no wheels for months."""


def build(site: Site, recipe: Recipe) -> None:
    {"pip": _pip, "project": _project, "conda": _conda, "host": _over_host}[recipe["kind"]](site, recipe)
    if recipe.get("bare"):
        install(site, recipe["bare"], ["--no-deps"])
    if recipe.get("extra"):
        install(site._replace(torch_backend=None), recipe["extra"])


def _over_host(site: Site, recipe: Recipe) -> None:
    """An empty environment that sees the node's own packages, so that more can be added without touching those."""
    path = host_path(site.tools.root)
    host = host_layer.ask(path, site.folder)
    if host is None:
        raise SetupError("The node's own Python does not work.", "Name the packages in a requirements.txt.")
    host_layer.make(site.prefix, host, path)
    if not host["has_pip"]:
        _seed(site, "pip")


def _pip(site: Site, recipe: Recipe) -> None:
    _venv(site, recipe)
    _requirements(site, recipe)


def _project(site: Site, recipe: Recipe) -> None:
    _venv(site, recipe)
    chosen = [f"--extra={name}" for name in recipe.get("extras", ())]
    groups = [f"--group={name}" for name in recipe.get("groups", ())]
    if recipe["locked"]:
        _locked(site, recipe, [*chosen, *groups, *([] if "--group=dev" in groups else ["--no-dev"])])
    elif recipe["package"]:
        extras = ",".join(recipe.get("extras", ()))
        install(site, [], [f"--editable=.[{extras}]" if extras else "--editable=.", *groups], recipe.get("lines", []))
    else:
        install(site, [], ["--requirements=pyproject.toml", *chosen, *groups], recipe.get("lines", []))


def _locked(site: Site, recipe: Recipe, choice: list[str]) -> None:
    """Exactly the lock's files; or its versions, where those files would not do on this node."""

    def uv(*words: object, quiet: bool = False) -> str:
        place = str(site.prefix)
        return site.tools.run(site.tools.uv(), *words, folder=site.folder, quiet=quiet, UV_PROJECT_ENVIRONMENT=place)

    python = ("--python", site.prefix / "bin" / "python")
    if recipe.get("relock"):
        uv("lock", *python)
    lock = (site.folder / "uv.lock").read_text(encoding="utf-8")
    usual_torch = re.search(r'(?m)^name = "torch"\nversion = "[^+"]+"\nsource = \{ registry', lock)
    refit = site.torch_backend and usual_torch and not re.search(r'registry = "[^"]*pytorch', lock)
    mirrored = {"UV_INDEX_URL", "UV_DEFAULT_INDEX"} & site.tools.variables.keys()
    if not (refit or mirrored):
        try:
            uv("sync", "--frozen", "--inexact", *python, *choice)
            return
        except Failed as failure:
            if "No module named" not in str(failure):
                raise
    exported = site.prefix / "locked.txt"
    uv("export", "--quiet", "--frozen", "--output-file", exported, *python, *choice)
    joined = re.sub(r"\s*\\\n\s*", " ", exported.read_text(encoding="utf-8"))
    lines = [line for line in joined.splitlines() if line.strip()[:1] not in ("#", "")]
    indexes = index_options(lock, (site.folder / "pyproject.toml").read_text(encoding="utf-8"))
    install(site, [*indexes, *(_for_another_torch(lines) if refit else lines)], ["--no-sources"])


def _for_another_torch(pins: list[str]) -> list[str]:
    """A lock's pins, less what holds only for the build of PyTorch that was locked: its CUDA and its hashes."""
    kept = (line for line in pins if not CUDA_PARTS.match(line))
    return [line.partition(" --hash")[0] if name_in(line) in _TORCH_BUILDS else line for line in kept]


def index_options(lock: str, project: str) -> list[str]:
    """Lines that name a lock's indexes.

    Of those that the project does not name, the one with the most packages was the default when it was locked. It
    stays the default, so that a node's own mirror takes its place.
    """
    used = Counter(re.findall(r'(?m)^source = \{ registry = "(\w+://[^"]+)"', lock))
    default = next((index for index, _ in used.most_common() if index.rstrip("/") not in project), None)
    return [f"--index-url {index}" if index == default else f"--extra-index-url {index}" for index in sorted(used)]


def _conda(site: Site, recipe: Recipe) -> None:
    channels = [word for channel in recipe["channels"] for word in ("--channel", channel)]
    create = [site.tools.micromamba(), "create", "--yes", "--prefix", site.prefix, "--override-channels"]
    packages = [*recipe["packages"], *(["python"] if recipe.get("extra") else [])]
    # It writes to ~/.conda and ~/.mamba whatever it is told, so it gets another home, and the user's settings by name.
    settings = os.environ.get("CONDARC", os.path.expanduser("~/.condarc"))
    named = {"CONDARC": settings} if os.path.isfile(settings) else {}
    site.tools.folder.mkdir(exist_ok=True)
    site.tools.run(*create, *channels, *packages, folder=site.folder, quiet=False, HOME=str(site.tools.folder), **named)
    if recipe.get("lines"):
        _requirements(site, recipe)


def python_requests(asked: str) -> list[str]:
    """What to ask uv for, in order. A range is narrowed if it can be."""
    asked = asked or ">=3.10"
    return [f"{asked},{_SETTLED_PYTHON}", asked] if asked[0] in "<>~!" else [asked]


def _venv(site: Site, recipe: Recipe) -> None:
    *better, python = python_requests(recipe.get("python") or "")
    for request in better:
        with contextlib.suppress(Failed):
            _make_venv(site, request, quiet=True)
            python = request
            break
    else:
        _make_venv(site, python)
    if (site.torch_backend != "cpu" or recipe.get("editable") or recipe.get("setup")) and not _has_headers(site):
        try:  # Triton and extensions compile against them. uv's own Pythons have them.
            _make_venv(site, python, "--managed-python", quiet=True)
        except Failed:
            print("Warning: this Python has no Python.h, so nothing can be compiled. Install python3-dev.", flush=True)
            _make_venv(site, python)
    _seed(site, "pip", "setuptools<81")  # The last with pkg_resources. A file that pins another gets that.


def _make_venv(site: Site, python: str, *words: str, quiet: bool = False) -> None:
    disk.remove(site.prefix)
    venv = [site.tools.uv(), "venv", "--quiet", "--no-project", "--python", python, *words, site.prefix]
    site.tools.run(*venv, quiet=quiet)


def _has_headers(site: Site) -> bool:
    where = "import sysconfig; print(sysconfig.get_path('include'))"
    return Path(site.tools.run(site.prefix / "bin" / "python", "-c", where, quiet=True).strip(), "Python.h").exists()


def _seed(site: Site, *packages: str) -> None:
    """Or `pip install` in a script or a notebook would reach for the system's."""
    try:
        site.tools.run(site.tools.uv(), "pip", "install", "--python", site.prefix, *packages, quiet=True)
    except Failed:
        print("Warning: pip itself could not be added to the environment.", flush=True)


def _requirements(site: Site, recipe: Recipe) -> None:
    words = [*(f"--find-links={link}" for link in recipe.get("links", ())), *recipe.get("options", ())]
    # uv knows these by their names alone, and would install the file of that name which it saw first.
    offered = (file for link in recipe.get("links", ()) for file in (site.folder / link).glob("[A-Za-z0-9]*-[0-9]*"))
    words += sorted({f"--refresh-package={name_in(re.split('-[0-9]', file.name)[0])}" for file in offered})
    refit = site.torch_backend and recipe.get("locked")
    constraints = list(recipe.get("constraints", ()))
    if refit:
        constraints = _for_another_torch(constraints)
    if constraints:
        words.append(f"--constraints={listed(site, constraints)}")
    if any(word.startswith("--requirements=") for word in words):  # A pylock.toml, with which uv allows no constraints.
        site.tools.variables.pop("UV_CONSTRAINT", None)
        install(site._replace(torch_backend=None), [], words)
    elif recipe["lines"]:
        install(site, recipe["lines"], words)
