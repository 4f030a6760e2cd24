"""Install requirement lines with uv as pip would, with the PyTorch that fits and after what a package builds with."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple, Sequence

from ..protocol import manifest
from ..protocol.errors import SetupError
from ..protocol.package_names import canonical, name_in
from ..system import disk
from .installers import Failed, Installers

_BUILD_FAILED = re.compile(r"Failed to (?:download and )?build `([\w.-]+)[=\s`]|The build backend returned an error")
_BLAMED = re.compile(r"(?:build|because) `([\w.-]+)")
"""uv names the package that failed, and each that led to it."""
_NAMELESS = re.compile(r"((-e|--editable)[= ]*)?(\.|/|[\w+]+://|[\w.-]+/)|(-e|--editable)[= ]+\w+$")
_LACKS_MODULE = re.compile(r"No\s+module\s+named\s+'(\w+)|ImportError|[Tt]orch\b.{0,40}\b(?:required|installed)")
_BUILD_TOOLS = {
    **{name: name for name in ("torch", "numpy", "Cython", "packaging", "psutil", "ninja", "cmake", "pybind11")},
    **{name: name for name in ("wheel", "hatchling", "editables", "setuptools_scm", "scikit_build_core", "flit_core")},
    **dict.fromkeys(("setuptools", "pkg_resources"), "setuptools<81"),
}
"""What a README has people install first. No other module is taken for the package of its name."""
_LAST_TORCH = {"cu128": "2.11", "cu118": "2.7"}
_CUDA_13 = re.compile(r"\+ (nvidia-cudnn-cu13==|cuda-toolkit==13)")


class Site(NamedTuple):
    tools: Installers
    prefix: Path
    folder: Path
    """What relative paths in the recipe start from."""
    torch_backend: str | None


def install(site: Site, lines: Sequence[str], words: Sequence[str] = (), declared: Sequence[str] | None = None) -> None:
    """`words` go to uv as they are. If they name a project, `declared` are its dependencies.

    A package that imports another while it builds, as flash-attn does torch, is built after the rest and beside it.
    """
    lines = [_editable_checkout(site, line) for line in lines]
    first = list(lines if declared is None else declared)
    exposed: list[str] = []
    tried: set[tuple[str, str, int]] = set()
    while True:
        try:
            if tried:
                _run(site, first, _general(words))
            beside = _beside(site, exposed)
            _run(site, lines, [*words, *beside])
            if beside != _beside(site, exposed):  # The package asked for another PyTorch than it was built beside.
                _run(site, lines, [*words, *_beside(site, exposed)])
            return
        except Failed as failure:
            said = str(failure)
            package, lack = _BUILD_FAILED.search(said), _LACKS_MODULE.search(said)
            if not package or not lack or (package[1], lack[1], len(first)) in tried:
                raise
        tried.add((package[1], lack[1], len(first)))
        print(f"{package[1] or 'A package'} imports {lack[1] or 'another'} as it builds, so it goes last.", flush=True)
        nameless = [line for line in lines if _NAMELESS.match(line)]
        if not package[1] and len(nameless) > 1:  # uv does not say which it was, and the others may need isolation.
            for last in nameless:
                install(site, [line for line in lines if line == last or line not in nameless], words)
            return
        exposed.append(package[1] or "")
        blamed = {canonical(name) for name in _BLAMED.findall(said)} - {canonical(lack[1] or "")}
        first = [line for line in first if not _NAMELESS.match(line) and name_in(line) not in blamed]
        if "--hash" not in str(first):
            first += {"wheel", _BUILD_TOOLS.get(lack[1], "wheel")} - {*first}


def _general(words: Sequence[str]) -> list[str]:
    """Without those that name something to install."""
    naming = ("--editable=", "--requirements=", "--extra=", "--group=", "--no-deps")
    return [word for word in words if not word.startswith(naming)]


def _beside(site: Site, packages: list[str]) -> list[str]:
    """Words that build these in the environment itself. With an unnamed one among them, all are.

    uv caches a build by its settings, so one setting names the PyTorch that it is compiled against.
    """
    setting = f"built-against={_installed_torch(site) or 'none'}"
    if "" in packages:
        return ["--no-build-isolation", f"--config-setting={setting}"]
    flags = ("--no-build-isolation-package={0}", "--config-settings-package={0}:{1}")
    return [flag.format(name, setting) for name in dict.fromkeys(packages) for flag in flags]


def _installed_torch(site: Site) -> str:
    return min((path.stem for path in site.prefix.glob("lib/*/site-packages/torch-*-info")), default="")


def listed(site: Site, lines: Sequence[str]) -> str:
    """A file of these lines, as a URL, since uv splits such arguments at spaces."""
    text = "".join(f"{line}\n" for line in lines).encode()
    file = site.prefix / "lists" / f"{manifest.digest(text)[:8]}.txt"
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(text)
    return file.as_uri()


def _run(site: Site, lines: Sequence[str], words: Sequence[str]) -> None:
    command = [site.tools.uv(), "pip", "install", "--python", str(site.prefix / "bin" / "python"), *words]
    command += [f"--requirements={listed(site, lines)}"] if lines or not words else []
    site.tools.run(*command, *_fitting_torch(site, command, lines), folder=site.folder)


def pinned_build(lines: Sequence[str]) -> str:
    """`cu121` for `torch==2.1.0+cu121`, which only PyTorch's own index has."""
    found = re.search(r"(?mi)^torch\w* ?===? ?[\w.]+\+(cpu|xpu|cu\d+|rocm[\d.]+)", "\n".join(lines))
    return found[1] if found else ""


def _fitting_torch(site: Site, command: list[str], lines: Sequence[str]) -> list[str]:
    """Words that make uv take the build for this node: from a folder of wheels, else from PyTorch's index."""
    build = pinned_build(lines) or site.torch_backend
    if not build or "--no-deps" in command or any(re.match(r"-.*://\S*pytorch", line) for line in lines):
        return []

    def plan(*words: str) -> str | None:
        try:
            return site.tools.run(*command, *words, "--dry-run", folder=site.folder, quiet=True, UV_HTTP_RETRIES="1")
        except Failed as failure:
            if _BUILD_FAILED.search(str(failure)):
                print(failure, end="", flush=True)
                raise
            return None

    keep = _installed_torch(site) and not pinned_build(lines)  # Such as conda's.
    for version in () if keep else site.tools.wheel_versions(f"torch-*+{build}-*.whl"):
        words = [f"--constraints={listed(site, [f'torch=={version}'])}"]
        planned = plan(*words)
        # The default torchvision is compiled against the default torch, and does not load beside another.
        if planned is not None and not re.search(r"(?m)\+ torch(vision|audio)==[^+\s]+$", planned):
            return words
    planned = plan("--torch-backend", build)
    if planned is not None and (pinned_build(lines) or not _CUDA_13.search(planned)):
        return ["--torch-backend", build]
    usual = plan() or ""
    torch = re.search(r"\+ torch==([^+\s]+)\s", usual)
    if torch and build.startswith("cu") and _CUDA_13.search(usual):
        older = f"Allow torch {_LAST_TORCH[build]}, the last that has one, or" if build in _LAST_TORCH else "Or"
        raise SetupError(
            f"This node's GPU and driver need PyTorch's {build} build, and none of {torch[1]} is in reach.",
            f"The node has to reach PyTorch's own index. {older} use driver 580 and a card newer than the V100.",
        )
    if torch:
        print(f"PyTorch's own index has no {build} build of {torch[1]} in reach; taking the usual one.", flush=True)
    return []


def _editable_checkout(site: Site, line: str) -> str:
    """uv refuses `-e git+URL`. As pip does, check it out inside the environment and install that folder."""
    found = re.fullmatch(r"(?:-e|--editable)[= ]*(?:[\w.-]+(\[.*?\])? ?@ ?)?git\+(\S+?)(?:#(\S*))?( ;.*)?", line)
    if not found:
        return line
    scheme, _, rest = os.path.expandvars(found[2]).partition("://")
    host, _, path = rest.partition("/")
    path, _, revision = path.partition("@")
    settings = dict(pair.partition("=")[::2] for pair in (found[3] or "").split("&"))
    egg, bracket, extras = settings.get("egg", "").partition("[")
    folder = site.prefix / "src" / canonical(re.sub(r"\W", "-", egg or Path(path).stem))
    print(f"Checking out {folder.name}", flush=True)
    disk.remove(folder)
    folder.mkdir(parents=True)

    def git(*words: str) -> str:
        # With no log and no remote, a token in the address is not written to the disk.
        return site.tools.run("git", "-c", "core.logAllRefUpdates=false", *words, folder=folder, quiet=True)

    try:
        git("init")
        wanted = revision if revision.startswith("refs/") else "HEAD"
        git("fetch", "--tags", f"{scheme}://{host}/{path}", "+refs/heads/*:refs/remotes/*", f"+{wanted}:refs/wanted")
        git("checkout", "--detach", revision if revision and wanted == "HEAD" else "refs/wanted")
        git("config", "remote.origin.url", f"{scheme}://{re.sub('.*@', '', host) if 'http' in scheme else host}/{path}")
        git("submodule", "update", "--init", "--recursive")
    except Failed as failure:
        print(failure, end="", flush=True)
        raise
    target = (folder / settings.get("subdirectory", "")).as_uri()
    return f"-e {target}{found[1] or bracket + extras}{found[4] or ''}"
