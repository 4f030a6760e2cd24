"""A workload's environment as a recipe for the node. Equal recipes share one build, so this is also the cache key."""

import fnmatch
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.errors import WorkloadError
from gpuherd.agent.protocol.manifest import Entry, Manifest
from gpuherd.agent.protocol.records import Recipe
from gpuherd.core.errors import suggest

from .definition import Workload
from .requirements import Requirements
from .yaml_file import Document, read_text, read_yaml

_FOUND_BY_NAME = ("environment.yml", "environment.yaml", "requirements.txt", "pyproject.toml")
# What an editable install reads or compiles. Python sources are used in place, so editing them rebuilds nothing.
_BUILD_FILES = re.compile(r"(^|/)(setup\.(py|cfg)|pyproject\.toml|CMakeLists\.txt)$|\.(c|cc|cpp|cu|cuh|h|hpp|pyx|rs)$")
_FOREIGN = re.compile(r"(libcxx|appnope|python\.app|pywin32|vs20\d\d_runtime|ucrt|vc|win_inet_pton)=[^=]+=")
_EXPORT_ADVICE = "Builds differ between systems. Export with `conda env export --from-history`, or with --no-builds."


def recipe_for(workload: Workload, entries: Manifest) -> Recipe:
    """`entries` is what the node gets of the workload's folder."""
    choice = workload.environment or _detect(workload.folder)
    if isinstance(choice, dict):
        ((kind, detail),) = choice.items()
        return {"kind": kind, "name": f"{kind} {detail}", **_KINDS[kind](detail, workload, entries)}
    if choice == "host":
        return {"kind": "host", "name": "host", "torch": "torch" in workload.run}
    file = _file(workload, choice)
    if file.suffix == ".toml":
        recipe = _project(file, workload, entries)
    elif file.suffix in (".yml", ".yaml"):
        recipe = _conda(read_yaml(file), workload, entries)
    else:
        requirements = Requirements(workload.folder, workload.folder)
        requirements.read(file)
        recipe = {"kind": "pip", "python": _pinned_python(workload.folder), **_pip(requirements, entries)}
    return {"name": choice, **recipe}


def _detect(folder: Path) -> str:
    present = {path.name.lower(): path.name for path in folder.iterdir()}
    for name in (present[name] for name in _FOUND_BY_NAME if name in present):
        # Many a pyproject.toml holds only a linter's settings.
        if not name.endswith(".toml") or {"project", "build-system"} & _toml(folder / name).keys():
            return name
    return "host"


def _file(workload: Workload, name: str) -> Path:
    if not (file := workload.folder / name).is_file():
        nearby = [path.name for path in workload.folder.iterdir() if path.suffix in (".txt", ".yml", ".yaml", ".toml")]
        raise WorkloadError(
            f"The environment {name} is no file in {workload.folder}.", suggest(name, [*nearby, "host"])
        )
    return file


def _relative(path: Path, workload: Path) -> str:
    return path.resolve().relative_to(workload).as_posix() if path.resolve().is_relative_to(workload) else "."


def _fingerprint(entries: Iterable[Entry]) -> str:
    return manifest.digest(repr(sorted((entry.path, entry.content) for entry in entries if entry.content)).encode())


def _below(entries: Manifest, top: str) -> list[Entry]:
    return [entry for entry in entries if top == "." or f"{entry.path}/".startswith(f"{top}/")]


def _pinned_python(folder: Path) -> str:
    file = folder / ".python-version"
    found = re.match(r"\s*(3\.\d+)", read_text(file)) if file.is_file() else None
    return found[1] if found else ""


def _pip(requirements: Requirements, entries: Manifest) -> Recipe:
    local = []
    for path in (*requirements.copied, *requirements.editable):
        top = _relative(path, requirements.workload)
        if not (found := _below(entries, top)):
            raise WorkloadError(f"The environment installs {top}, which git ignores.", "Take it out of .gitignore.")
        local += [entry for entry in found if path in requirements.copied or _BUILD_FILES.search(entry.path)]
    return {
        "lines": requirements.lines,
        "constraints": requirements.constraints,
        "links": requirements.links,
        "editable": bool(requirements.editable),
        "local": _fingerprint(local),
        "folder": _relative(requirements.base, requirements.workload),
    }


def _toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(file))
    except tomllib.TOMLDecodeError as error:
        raise WorkloadError(f"{file}: {error}.", "Correct that line.") from None


def _project(file: Path, workload: Workload, entries: Manifest) -> Recipe:
    top, content = _relative(file.parent, workload.folder), _toml(file)
    own = _below(entries, top)
    locks = [entry for entry in own if entry.path.removeprefix(f"{top}/") == "uv.lock"]
    editable = "build-system" in content or "sources" in content.get("tool", {}).get("uv", {})
    return {
        "kind": "project",
        "folder": top,
        "python": _pinned_python(file.parent) or content.get("project", {}).get("requires-python", ""),
        "locked": bool(locks),
        "editable": editable,
        "package": "build-system" in content,
        "local": _fingerprint([*locks, *(entry for entry in own if editable and _BUILD_FILES.search(entry.path))]),
        "project": manifest.digest(repr([content.get("project"), content.get("tool", {}).get("uv")]).encode()),
    }


def _conda(document: Document, workload: Workload, entries: Manifest) -> Recipe:
    sections = document.sections(["name", "channels", "dependencies", "variables", "prefix", "platforms", "category"])
    for key, shape in (("channels", list), ("dependencies", list), ("variables", dict)):
        items = sections.setdefault(key, shape())
        if not isinstance(items, shape) or (key != "dependencies" and not _all_text(items)):
            raise document.error((key,), f"{key} has the wrong shape.", "Compare it with `conda env export`.")
    beside = document.path.parent.resolve()
    packages, requirements = [], Requirements(workload.folder, beside)
    for index, item in enumerate(sections["dependencies"]):
        place = ("dependencies", index)
        if isinstance(item, str):
            if _FOREIGN.match(item):
                raise document.error(place, f"{item} was exported on macOS or Windows.", _EXPORT_ADVICE)
            if item.startswith("-"):
                raise document.error(place, f"{item} is no conda package.", "Options belong in the list under `pip:`.")
            packages.append(item.strip())
        elif isinstance(item, dict) and list(item) == ["pip"] and (not item["pip"] or _is_text_list(item["pip"])):
            for number, line in enumerate(item["pip"]):
                where = f"{document.path}, line {document.lines.get((*place, 'pip', number), '?')}"
                requirements.add(line, where, beside)
        else:
            raise document.error(place, "expected a package, or a list under `pip:`.", "For example: - python=3.12")
    if requirements.lines and not any(re.match(r"(.*::)?python\b(?![-_.])", package) for package in packages):
        packages.append("python")
    if not any(packages):
        raise document.error((), "there are no dependencies.", "List some, or use `environment: host`.")
    channels = [channel for channel in sections["channels"] if channel != "nodefaults"]
    return {
        "kind": "conda",
        "channels": channels or ["conda-forge"],
        "packages": [package for package in packages if package],
        "variables": sections["variables"],
        "advice": _EXPORT_ADVICE if any(re.match(r"[\w.-]+=[^=]+=\w", package) for package in packages) else "",
        **_pip(requirements, entries),
    }


def _all_text(items: Any) -> bool:
    return all(isinstance(item, str) for item in (items.values() if isinstance(items, dict) else items))


def _is_text_list(items: object) -> bool:
    return isinstance(items, list) and _all_text(items)


def _rapids(version: str, *_: object) -> Recipe:
    if not re.fullmatch(r"2\d\.(0[2468]|1[02])|[3-9]\d\.\d\d", version):
        raise WorkloadError(f"RAPIDS has no release {version}.", "Releases are a year and an even month, like 26.10.")
    return {"version": version}


def _docker(image: str, *_: object) -> Recipe:
    if not re.fullmatch(r"\w[\w.:/@-]*", image):
        raise WorkloadError(f"{image!r} is not the name of a Docker image.", "Write one like pytorch/pytorch:latest.")
    return {"image": image}


def _dockerfile(name: str, workload: Workload, entries: Manifest) -> Recipe:
    file = _file(workload, name)
    path, text = _relative(file, workload.folder), read_text(file)
    if not any(entry.path == path for entry in entries):
        raise WorkloadError(
            f"{name} would not reach the node.", "Put it in the workload's folder, and not in .gitignore."
        )
    used = []
    for words in re.findall(r"(?im)^\s*(?:COPY|ADD)\s+(.+)", text.replace("\\\n", " ")):
        for source in re.findall(r"""[^\s\[\],'"]+""", words)[:-1]:
            pattern = Path(source.lstrip("/")).as_posix()
            pattern = "*" if pattern == "." or "$" in pattern else pattern
            used += [entry for entry in entries if fnmatch.fnmatch(f"{entry.path}/", f"{pattern}/*")]
    everything = "type=bind" in text
    return {
        "path": path,
        "text": manifest.digest(text.encode()),
        "local": _fingerprint(entries if everything else used),
    }


_KINDS: dict[str, Callable[[str, Workload, Manifest], Recipe]] = {
    "rapids": _rapids,
    "docker": _docker,
    "dockerfile": _dockerfile,
}
