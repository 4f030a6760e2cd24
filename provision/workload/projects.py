"""The recipe for a Python project: pyproject.toml as uv, pip or Poetry reads it, or setup.py."""

import contextlib
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.errors import WorkloadError
from gpuherd.agent.protocol.manifest import Entry
from gpuherd.agent.protocol.package_names import canonical, name_in
from gpuherd.agent.protocol.records import Recipe
from gpuherd.core.errors import suggest
from gpuherd.core.home import home_folder

from ..progress import Sink
from . import foreign
from .definition import Workload
from .foreign import Table
from .requirements import DECIDING, Requirements, below, fingerprint, relative
from .yaml_file import read_text


def pinned_python(folder: Path) -> str:
    file = folder / ".python-version"
    found = re.search(r"(?m)^\s*(?:cpython-)?(3\.\d+)", read_text(file)) if file.is_file() else None
    return found[1] if found else ""


def is_poetry(file: Path, content: Table) -> bool:
    own = content.get("tool", {}).get("poetry")
    if "project" not in content:
        return own is not None
    return not file.with_name("uv.lock").exists() and (own is not None or file.with_name("poetry.lock").exists())


def recipe(file: Path, workload: Workload, entries: list[Entry], sink: Sink) -> Recipe:
    toml = file.with_name("pyproject.toml") if file.suffix != ".toml" else file
    content = foreign.read_toml(toml) if toml.is_file() else {}
    extras, groups = _choice(toml, content, workload)
    if is_poetry(toml, content):
        return _poetry(toml, content, extras, groups, workload, entries)
    project, settings = content.get("project", {}), content.get("tool", {}).get("uv", {})
    top = relative(file.parent, workload.folder)
    own = below(entries, top)
    locks = [entry for entry in own if entry.path.removeprefix(f"{top}/") == "uv.lock"]
    declared = "build-system" in content or settings.get("package") or not project
    # These work after `pip install -e .`, which falls back on setuptools.
    implied = any(file.with_name(name).exists() for name in ("setup.py", "src")) or "scripts" in project
    package = bool(declared or implied) and settings.get("package") is not False
    editable = package or "sources" in settings
    for name, source in settings.get("sources", {}).items():
        for each in source if isinstance(source, list) else [source]:
            if "path" in each and not each.get("marker"):
                Requirements(workload.folder, file.parent).inside(file.parent / each["path"], f"{toml}: {name}")
    wheels = [entry for entry in own if entry.path.endswith(".whl")]
    deciding = [entry for entry in entries if editable and DECIDING.search(entry.path)]
    lines = [*project.get("dependencies", ())]
    lines += [line for name in extras for line in project.get("optional-dependencies", {}).get(name, ())]
    sourced = {canonical(name) for name in (*settings.get("sources", ()), project.get("name", ""))}
    found: Recipe = {
        "kind": "project",
        "folder": top,
        "python": pinned_python(file.parent) or project.get("requires-python", ""),
        "locked": bool(locks),
        "editable": editable,
        "package": package,
        "bare": ["-e ."] if locks and package and not declared else [],
        "extras": extras,
        "groups": groups,
        "lines": [line for line in lines if name_in(line) not in sourced] + _from_git(lines, settings),
        "local": fingerprint([*locks, *wheels, *deciding]),
        "project": manifest.digest(repr([project, settings, groups and content["dependency-groups"]]).encode()),
    }
    if locks and not _lock_is_current(file.parent, [*locks, *(e for e in entries if DECIDING.search(e.path))]):
        sink.warn("uv.lock may be behind pyproject.toml, so the node brings its copy up to date. Run: uv lock")
        found["relock"] = True
    return found


def _from_git(lines: list[str], settings: Table) -> list[str]:
    """The dependencies that `tool.uv.sources` takes from a branch, as lines, so that the node notices a push."""
    needed = set(map(name_in, lines))
    return [
        f"{name} @ git+{source['git'].removeprefix('git+')}@{source.get('branch') or source.get('rev') or 'HEAD'}"
        + (f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else "")
        for name, source in settings.get("sources", {}).items()
        if canonical(name) in needed and "git" in source and "tag" not in source
    ]


def _choice(file: Path, content: Table, workload: Workload) -> tuple[list[str], list[str]]:
    """The extras and groups from workload.yaml, and those that `uv run` or `poetry install` in the script implies."""
    project, poetry = content.get("project", {}), content.get("tool", {}).get("poetry", {})
    known_extras = [*project.get("optional-dependencies", ()), *poetry.get("extras", ())]
    known_groups = [*content.get("dependency-groups", ()), *foreign.poetry_groups(content)]
    extras, groups = [*workload.extras], [*workload.groups]
    for tool, options in re.findall(r"\b(uv|poetry) (?:run|sync|install)\b((?: +-\S+(?: +[^-\s]\S*)?)*)", workload.run):
        extras += known_extras if "--all-extras" in options else re.findall(r"(?:--extras?|-E)[= ]([\w.-]+)", options)
        groups += known_groups if "--all-groups" in options else []
        groups += re.findall(rf"--{'group' if tool == 'uv' else 'with'}[= ]([\w.-]+)", options)
        if not re.search("--no-dev|--no-default-groups|--without|--only", options):
            optional = [name for name, group in poetry.get("group", {}).items() if group.get("optional")]
            groups += [name for name in known_groups if name not in optional and (tool == "poetry" or name == "dev")]

    def resolve(kind: str, names: list[str], known: list[str]) -> list[str]:
        spelt = {canonical(name): name for name in known}
        for name in names:
            if canonical(name) not in spelt:
                raise WorkloadError(
                    f"{file} has no {kind} {name!r}.", suggest(name, known) if known else "It has none."
                )
        return sorted({spelt[canonical(name)] for name in names})

    static = poetry or (project and "optional-dependencies" not in project.get("dynamic", ()))
    return resolve("extra", extras, known_extras if static else extras), resolve("group", groups, known_groups)


def _poetry(
    file: Path, content: Table, extras: list[str], groups: list[str], workload: Workload, entries: list[Entry]
) -> Recipe:
    poetry, project = content.get("tool", {}).get("poetry", {}), content.get("project", {})
    requirements = Requirements(workload.folder, file.parent)
    foreign.read_poetry(file, content, extras, groups, requirements)
    module = canonical(project.get("name") or poetry.get("name", "")).replace("-", "_")
    places = (file.parent / top / f"{module}{suffix}" for top in ("", "src") for suffix in ("", ".py"))
    # Without its package, a project is one that its authors install with --no-root.
    package = poetry.get("package-mode", True) and ("packages" in poetry or (module and any(map(Path.exists, places))))
    if package:
        requirements.editable.append(file.parent.resolve())
    python = project.get("requires-python") or foreign.python_range(poetry.get("dependencies", {}).get("python", ""))
    locked = file.with_name("poetry.lock").is_file()
    return {
        "kind": "pip",
        "python": pinned_python(file.parent) or re.sub(r"^==(3\.\d+)$", r"\1", python),
        "locked": locked,
        "bare": ["-e ."] if package else [],
        **requirements.recipe(entries),
    }


def _lock_is_current(folder: Path, deciding: Iterable[Entry]) -> bool:
    """uv is asked here, where it has the user's settings. A yes is remembered."""
    from uv import find_uv_bin

    known = home_folder("cache", "current-locks") / fingerprint(deciding)
    if not known.exists():
        command = [find_uv_bin(), "lock", "--check", "--offline", "--no-python-downloads"]
        with contextlib.suppress(subprocess.SubprocessError):
            subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=60)
            known.touch()
    return known.exists()
