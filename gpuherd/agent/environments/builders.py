"""Build one kind of environment into an empty prefix, from the recipe that the client made."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from ..protocol.records import Recipe
from ..system.gpus import Gpu
from . import cuda
from .installers import Failed, Installers

_WITHOUT_RAPIDS = ["pandas", "pyarrow", "networkx", "scipy", "dask[distributed,dataframe]", "jupyterlab"]


class Site(NamedTuple):
    tools: Installers
    prefix: Path
    folder: Path
    """What relative paths in the recipe start from."""
    torch_backend: str | None


def resolve(recipe: Recipe, cards: list[Gpu]) -> Recipe:
    """RAPIDS as the conda recipe that suits these cards; without one, the libraries that it mirrors."""
    if recipe["kind"] != "rapids":
        return recipe
    if not cards:
        print("The node has no GPU, so pandas, NetworkX and Dask stand in for RAPIDS.", flush=True)
        return {"kind": "pip", "name": "pandas, NetworkX and Dask", "lines": _WITHOUT_RAPIDS}
    packages = [f"rapids={recipe['version']}", cuda.rapids_cuda(recipe["version"], cards), "jupyterlab"]
    return {**recipe, "kind": "conda", "channels": ["rapidsai", "conda-forge"], "packages": packages}


def build(site: Site, recipe: Recipe) -> None:
    {"pip": _pip, "project": _project, "conda": _conda, "host": _over_host}[recipe["kind"]](site, recipe)
    if recipe.get("extra"):
        _install(site._replace(torch_backend=None), recipe["extra"])


def _over_host(site: Site, recipe: Recipe) -> None:
    """An empty environment that sees the node's own packages, so that more can be added without touching those."""
    where = "import sys, site; print(sys.executable, *site.getsitepackages(), site.getusersitepackages(), sep='\\n')"
    python, *folders = site.tools.run(recipe["python"], "-c", where, quiet=True).splitlines()
    _venv(site, {"python": python})
    lines = "".join(f"import site; site.addsitedir({folder!r})\n" for folder in folders)
    (next(site.prefix.glob("lib/*/site-packages")) / "host.pth").write_text(lines)
    _add_pip(site)


def _pip(site: Site, recipe: Recipe) -> None:
    _venv(site, recipe)
    _requirements(site, recipe)
    _add_pip(site)


def _project(site: Site, recipe: Recipe) -> None:
    _venv(site, recipe)
    if recipe["locked"]:
        sync = [site.tools.uv(), "sync", "--frozen", "--no-dev"]
        site.tools.run(*sync, folder=site.folder, UV_PROJECT_ENVIRONMENT=str(site.prefix))
    else:
        _install(site, ["--editable", "."] if recipe["package"] else ["-r", "pyproject.toml"])
    _add_pip(site)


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


def _venv(site: Site, recipe: Recipe) -> None:
    python = recipe.get("python") or ">=3.10"
    site.tools.run(site.tools.uv(), "venv", "--quiet", "--no-project", "--python", python, site.prefix)


def _add_pip(site: Site) -> None:
    """Or `pip install` in a script or a notebook would reach for the system's."""
    try:
        site.tools.run(site.tools.uv(), "pip", "install", "--python", site.prefix, "pip", quiet=True)
    except Failed:
        print("Warning: pip itself could not be added to the environment.", flush=True)


def _requirements(site: Site, recipe: Recipe) -> None:
    words = [word for link in recipe.get("links", ()) for word in ("--find-links", link)]
    for flag, key, lines in (
        ("--requirements", "lines", recipe["lines"]),
        ("--constraints", "constraints", recipe.get("constraints")),
    ):
        if lines:
            (site.prefix / f"{key}.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
            words += [flag, f"{key}.txt"]
    if recipe["lines"]:
        own_choice = any("pytorch" in line and "://" in line for line in recipe["lines"])
        # As a URL, since uv splits these arguments at spaces.
        words = [(site.prefix / word).as_uri() if word in ("lines.txt", "constraints.txt") else word for word in words]
        _install(site._replace(torch_backend=None) if own_choice else site, words)


def _install(site: Site, words: list[str]) -> None:
    command = [site.tools.uv(), "pip", "install", "--python", site.prefix / "bin" / "python", *words]
    if site.torch_backend and not site.tools.has_wheel(f"torch-*+{site.torch_backend}-*.whl"):
        fitted = [*command, "--torch-backend", site.torch_backend]
        try:
            site.tools.run(*fitted, "--dry-run", folder=site.folder, quiet=True, UV_HTTP_RETRIES="1")
            command = fitted
        except Failed as failure:
            if "torch" in str(failure):
                print(
                    f"PyTorch's own index has no {site.torch_backend} build in reach; trying the usual one.",
                    flush=True,
                )
    site.tools.run(*command, folder=site.folder)
