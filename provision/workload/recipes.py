"""A workload's environment as a recipe for the node. Equal recipes share one build, so this is also the cache key."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from gpuherd.agent.protocol.errors import WorkloadError
from gpuherd.agent.protocol.manifest import Entry
from gpuherd.agent.protocol.records import Recipe
from gpuherd.core.errors import suggest

from ..progress import QUIET, Sink
from . import foreign, images, projects
from .definition import Workload
from .requirements import Requirements, fingerprint, relative
from .yaml_file import Document, read_text, read_yaml

_FOUND_BY_NAME = (
    "environment.yml",
    "environment.yaml",
    "pylock.toml",
    "requirements.txt",
    "pyproject.toml",
    "pipfile",
    "setup.py",
)
_PIXI = "pixi workspace export conda-environment environment.yml"
_NOT_UNDERSTOOD = {
    "pixi.toml": _PIXI,
    "pdm.lock": "pdm export -o requirements.txt",
    "conda-lock.yml": "conda env export --no-builds > environment.yml",
}
_FOREIGN = re.compile(r"(libcxx|appnope|python\.app|pywin32|vs20\d\d_runtime|ucrt|vc|win_inet_pton)=[^=]+=")
_EXPORT_ADVICE = "Builds differ between systems. Export with `conda env export --from-history`, or with --no-builds."


def recipe_for(workload: Workload, entries: Iterable[Entry], sink: Sink = QUIET) -> Recipe:
    """The recipe of a workload's environment. `entries` is what the node gets of the workload's folder."""
    choice = workload.environment or _detect(workload)
    setup: Recipe = {"setup": workload.setup} if workload.setup.strip() else {}
    if choice == "host":
        return {"kind": "host", "name": "host", "torch": "torch" in workload.run, **setup}
    files = [entry for entry in entries if ".git" not in entry.path.split("/")]
    if isinstance(choice, dict):
        ((kind, detail),) = choice.items()
        if setup and kind != "rapids":
            remedy = "Make its lines RUN steps of a Dockerfile, or the %post section of an Apptainer definition."
            raise WorkloadError("`setup` cannot add to an image.", remedy)
        return {"kind": kind, "name": f"{kind} {detail}", **_KINDS[kind](detail, workload, files), **setup}
    file = _file(workload, choice)
    try:
        return {"name": choice, **_from_file(file, workload, files, sink), **setup}
    except (AttributeError, KeyError, TypeError) as error:  # TOML that parses, with a list where a table belongs.
        raise WorkloadError(f"{file} has a value of the wrong shape: {error}.", "Check it with its own tool.") from None


def describe(workload: Workload, recipe: Recipe) -> str:
    """One line on where the environment comes from."""
    if recipe["kind"] == "host":
        text = "the node's own software" + ("" if workload.environment else ", as the folder names no other")
    else:
        tool = "uv" if recipe["kind"] == "project" else "Pipfile" if "Pipfile" in recipe["name"] else "poetry"
        text = recipe["name"] + (f" with {tool}.lock" if recipe.get("locked") else "")
    if not workload.environment:
        others = [name for name in ("uv.lock", "poetry.lock", *_candidates(workload)) if name not in text]
        if others := [name for name in others if (workload.folder / name).exists() and name != "setup.py"]:
            text += f" (not {', '.join(others)}; `environment` in workload.yaml chooses)"
    return f"Environment: {text}{', then `setup`' if 'setup' in recipe else ''}"


def _from_file(file: Path, workload: Workload, entries: list[Entry], sink: Sink) -> Recipe:
    if file.name in _NOT_UNDERSTOOD:
        raise WorkloadError(f"{file.name} is not understood.", f"Run: {_NOT_UNDERSTOOD[file.name]}")
    if re.fullmatch(r"pylock(\.\w+)?\.toml", file.name):
        return _pylock(file, workload, entries)
    if file.suffix == ".toml" or file.name in ("setup.py", "setup.cfg"):
        return projects.recipe(file, workload, entries, sink)
    if workload.extras or workload.groups:
        raise WorkloadError(f"{file.name} has no extras or groups.", "Name a pyproject.toml or a setup.py.")
    if file.suffix in (".yml", ".yaml"):
        return _conda(read_yaml(file), workload, entries)
    python = projects.pinned_python(workload.folder)
    if file.name.lower() == "pipfile":
        requirements = Requirements(workload.folder, file.parent)
        python = foreign.read_pipfile(file, requirements) or python
        locked = file.with_name("Pipfile.lock").is_file()
        return {"kind": "pip", "python": python, "locked": locked, **requirements.recipe(entries)}
    requirements = Requirements(workload.folder, workload.folder)
    requirements.read(file)
    return {"kind": "pip", "python": python, **requirements.recipe(entries)}


def _pylock(file: Path, workload: Workload, entries: list[Entry]) -> Recipe:
    """uv reads it on the node, and checks its hashes."""
    path, content = relative(file, workload.folder), foreign.read_toml(file)
    return {
        "kind": "pip",
        "python": projects.pinned_python(workload.folder) or content.get("requires-python", ""),
        "lines": [],
        "options": [f"--requirements={path}"],
        "editable": any(each.get("directory", {}).get("editable") for each in content.get("packages", ())),
        "local": fingerprint(entry for entry in entries if entry.path == path or entry.path.endswith(".whl")),
    }


def _candidates(workload: Workload) -> list[str]:
    present = {path.name.lower(): path.name for path in workload.folder.iterdir()}
    found = [present[name] for name in (*_FOUND_BY_NAME, "setup.cfg") if name in present]
    found.sort(
        key=lambda name: not (name.lower() == "pyproject.toml" and re.search(r"\b(uv|poetry) run\b", workload.run))
    )
    return [name for name in found if _names_dependencies(workload.folder / name)]


def _names_dependencies(file: Path) -> bool:
    """Many a pyproject.toml or setup.cfg holds only a linter's settings, and a setup.py can be any script."""
    marks = {
        ".toml": r"(?m)^\s*\[*\s*(project|build-system|tool\.poetry|lock-version)\b",
        ".cfg": r"(?m)^\[options\]",
        ".py": r"setuptools|distutils|skbuild",
    }
    return file.suffix not in marks or bool(re.search(marks[file.suffix], read_text(file)))


def _detect(workload: Workload) -> str:
    choice = next(iter(_candidates(workload)), "host")
    unread = {name: export for name, export in _NOT_UNDERSTOOD.items() if (workload.folder / name).exists()}
    if choice.endswith(".toml") and "[tool.pixi" in read_text(workload.folder / choice):
        unread[f"[tool.pixi] in {choice}"] = _PIXI
    for name, export in unread.items():
        # An environment.yml is what conda-lock starts from. Beside the others, it is taken for their export.
        if name == "conda-lock.yml" or not choice.endswith((".txt", ".yml", ".yaml", "pylock.toml")):
            raise WorkloadError(
                f"{name} is not understood, so the job would not get what it lists.",
                f"Run `{export}`, and name that file as `environment` in workload.yaml.",
            )
    return choice


def _file(workload: Workload, name: str) -> Path:
    if not (file := workload.folder / name).is_file():
        nearby = [path.name for path in workload.folder.iterdir() if path.suffix in (".txt", ".yml", ".yaml", ".toml")]
        raise WorkloadError(
            f"The environment {name} is no file in {workload.folder}.", suggest(name, [*nearby, "host"])
        )
    return file


def _conda(document: Document, workload: Workload, entries: list[Entry]) -> Recipe:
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
    if not {"nodefaults", "defaults", "conda-forge"} & {*sections["channels"]}:
        channels.append("conda-forge")  # conda adds its default channel, and pytorch or nvidia alone has no Python.
    return {
        "kind": "conda",
        "channels": channels or ["conda-forge"],
        "packages": [package for package in packages if package],
        "variables": sections["variables"],
        "advice": _EXPORT_ADVICE if any(re.match(r"[\w.-]+=[^=]+=\w", package) for package in packages) else "",
        **requirements.recipe(entries),
    }


def _all_text(items: Any) -> bool:
    return all(isinstance(item, str) for item in (items.values() if isinstance(items, dict) else items))


def _is_text_list(items: object) -> bool:
    return isinstance(items, list) and _all_text(items)


def _rapids(version: str, *_: object) -> Recipe:
    if not re.fullmatch(r"2\d\.(0[2468]|1[02])|[3-9]\d\.\d\d", version):
        raise WorkloadError(f"RAPIDS has no release {version}.", "Releases are a year and an even month, like 26.10.")
    return {"version": version}


_KINDS: dict[str, Callable[[str, Workload, list[Entry]], Recipe]] = {
    "rapids": _rapids,
    "docker": images.docker,
    "dockerfile": images.dockerfile,
    "apptainer": images.apptainer,
}
