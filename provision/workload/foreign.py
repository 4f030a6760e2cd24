"""Poetry's and Pipenv's files as pip's requirement lines, so that a node needs neither tool.

A lock file is exported by its own tool, which uv fetches. Without a lock, Poetry's library reads the dependencies.
Both are slow, so each answer is remembered.
"""

import itertools
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.errors import WorkloadError
from gpuherd.agent.protocol.package_names import CUDA_PARTS, canonical, name_in
from gpuherd.agent.system import disk
from gpuherd.core.home import home_folder

from .requirements import Requirements
from .yaml_file import read_text

Table = Mapping[str, Any]


class Tool(NamedTuple):
    name: str
    packages: tuple[str, ...]


POETRY = Tool("poetry", ("poetry>=2.2,<3", "poetry-plugin-export"))
PIPENV = Tool("pipenv", ("pipenv>=2025",))
_SETTINGS = {
    "POETRY_VIRTUALENVS_CREATE": "false",
    "PIPENV_DONT_LOAD_ENV": "1",
    "PIPENV_VERBOSITY": "-1",
    "PYTHONUTF8": "1",
}
_PIN = re.compile(r"(?P<name>[\w.-]+)(?P<extras>\[.*?\])?(?P<version>===?[^\s;]+)(?P<marker>.*?)(?P<hashes> --hash.*)?")
_LOCAL = re.compile(r"(?P<editable>-e )?(?:[\w.-]+(?P<extras>\[.*?\])? @ )?file://(?P<path>/[^\s#]+)(?P<rest>.*)")


def read_toml(file: Path) -> dict[str, Any]:
    import tomllib  # Slow to load, and many workloads have no such file.

    try:
        return tomllib.loads(read_text(file))
    except tomllib.TOMLDecodeError as error:
        raise WorkloadError(f"{file}: {error}.", "Correct that line.") from None


def _remembered(question: object, answer: Callable[[], list[str]]) -> list[str]:
    note = home_folder("cache", "exports") / f"{manifest.digest(os.fsencode(repr(question)))}.json"
    lines: list[str] | None = disk.read_json(note).get("lines")
    if lines is None:
        disk.write_json(note, {"lines": (lines := answer())}, lasting=False)
    return lines


def run(tool: Tool, folder: Path, *words: str) -> subprocess.CompletedProcess[str]:
    from uv import find_uv_bin

    packages = [f"--from={tool.packages[0]}", *(f"--with={package}" for package in tool.packages[1:])]
    return subprocess.run(
        [find_uv_bin(), "tool", "run", "--quiet", f"--python={sys.executable}", *packages, tool.name, *words],
        cwd=folder,
        env={**os.environ, **_SETTINGS},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )


def _read_lock(tool: Tool, file: Path, lock: Path, commands: list[list[str]], into: Requirements) -> None:
    """Add what the last of the tool's `commands` prints. The tool refuses a lock that is behind its `file`."""
    declared = read_text(file)

    def export() -> list[str]:
        for words in commands:
            done = run(tool, file.parent, *words)
            if done.returncode:
                said = " ".join((done.stderr or done.stdout).strip().splitlines()[-3:])
                raise WorkloadError(
                    f"`{tool.name} {words[0]}` failed on {lock}: {said}",
                    f"If the lock is damaged or behind {file.name}, run `{tool.name} lock`. "
                    f"The first deploy of a lock also has to download {tool.name}.",
                )
        return re.sub(r"\s*\\\n\s*", " ", done.stdout).splitlines()

    question = commands, str(file), declared, manifest.digest(lock.read_bytes())
    named = {canonical(word) for word in re.findall(r"[\w.-]+", declared)}
    for line in _remembered(question, export):
        if pin := _PIN.fullmatch(line):
            # As constraints, from which a node that needs another build of PyTorch can drop that build's CUDA.
            into.constraints.append(f"{pin['name']}{pin['version']}{pin['marker']}{pin['hashes'] or ''}")
            if not CUDA_PARTS.match(line) or name_in(line) in named:
                into.add(f"{pin['name']}{pin['extras'] or ''}{pin['marker']}", str(lock), file.parent)
        elif line.startswith("-e") or not line.startswith(("-", "#")):  # The indexes are taken from `file`.
            into.add(_with_relative_path(line, file.parent), str(lock), file.parent)


def _with_relative_path(line: str, folder: Path) -> str:
    if not (local := _LOCAL.fullmatch(line)):
        return line
    path = os.path.join(".", os.path.relpath(unquote(local["path"]), folder.resolve())).removesuffix("/.")
    return f"{local['editable'] or ''}{path}{local['extras'] or ''}{local['rest'].partition(' --hash')[0]}"


def _read_declared(file: Path, dependencies: list[tuple[str, Any]], into: Requirements) -> None:
    """Add dependencies that are written as Poetry has them."""

    for line in _remembered((str(file), dependencies), lambda: [_as_line(file, *each) for each in dependencies]):
        into.add(line, str(file), file.parent)


def _as_line(file: Path, name: str, wanted: Any) -> str:
    from poetry.core.constraints.version import VersionRange
    from poetry.core.factory import Factory

    try:
        dependency = Factory.create_dependency(name, wanted, root_dir=file.parent)
    except ValueError as error:
        raise WorkloadError(f"{file}: {name}: {error}.", "Correct that line.") from None
    if "||" in dependency.base_pep_508_name:  # pip has no alternatives, but those that adjoin are one range.
        ranges = dependency.constraint.flatten()
        pairs = itertools.pairwise(ranges)
        if not all(low.max and low.max.stable == high.min and high.include_min for low, high in pairs):
            cause = f"{file}: {name} has a gap between its versions, which only Poetry can resolve."
            raise WorkloadError(cause, "Run: poetry lock")
        first, last = ranges[0], ranges[-1]
        dependency = dependency.with_constraint(VersionRange(first.min, last.max, first.include_min, last.include_max))
    editable = "-e " if isinstance(wanted, dict) and wanted.get("develop") else ""
    return _with_relative_path(editable + dependency.to_pep_508(), file.parent)


def python_range(constraint: str) -> str:
    """`>=3.10,<4.0` for `^3.10`. Any Python that fits will do, so of alternatives the newest range is taken."""

    def newest() -> list[str]:
        from poetry.core.constraints.version import Version, parse_constraint

        try:
            last = parse_constraint(constraint or "*").flatten()[-1]
        except (ValueError, IndexError):
            raise WorkloadError(f"No Python fits {constraint!r}.", "Correct it in pyproject.toml.") from None
        return ["" if last.is_any() else f"=={last}" if isinstance(last, Version) else str(last)]

    return _remembered(("python", constraint), newest)[0]


def poetry_groups(content: Table) -> dict[str, Table]:
    poetry = content.get("tool", {}).get("poetry", {})
    groups = {name: group.get("dependencies", {}) for name, group in poetry.get("group", {}).items()}
    return ({"dev": poetry["dev-dependencies"]} if "dev-dependencies" in poetry else {}) | groups


def read_poetry(file: Path, content: Table, extras: Sequence[str], groups: Sequence[str], into: Requirements) -> None:
    """What poetry.lock has, or with no lock, what pyproject.toml asks for."""
    poetry, project = content.get("tool", {}).get("poetry", {}), content.get("project", {})
    for source in poetry.get("source", ()):
        if "url" in source:
            into.add(f"--extra-index-url {source['url']}", str(file), file.parent)
    lock = file.with_name("poetry.lock")
    if lock.is_file():
        choice = [*(f"--extras={name}" for name in extras), *(f"--with={name}" for name in groups)]
        _read_lock(POETRY, file, lock, [["export", "--without-urls", "--no-ansi", *choice]], into)
        return
    chosen = {name_in(line) for extra in extras for line in poetry.get("extras", {}).get(extra, ())}
    dependencies = []
    for table in (poetry.get("dependencies", {}), *(poetry_groups(content).get(name, {}) for name in groups)):
        for name, wanted in table.items():
            for each in wanted if isinstance(wanted, list) else [wanted]:
                is_optional = isinstance(each, dict) and each.get("optional")
                if name != "python" and (not is_optional or canonical(name) in chosen):
                    dependencies.append((name, each))
    _read_declared(file, dependencies, into)
    standard = [*project.get("dependencies", ())]
    standard += [line for name in extras for line in project.get("optional-dependencies", {}).get(name, ())]
    for line in (*standard, *(line for name in groups for line in group_lines(content, name))):
        into.add(line, str(file), file.parent)


def group_lines(content: Table, name: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    for item in content.get("dependency-groups", {}).get(name, ()) if name not in above else ():
        yield from [item] if isinstance(item, str) else group_lines(content, item["include-group"], (*above, name))


def read_pipfile(file: Path, into: Requirements) -> str:
    """What Pipfile.lock has, or with no lock, what the Pipfile asks for. Returns the Python that it names."""
    content, lock = read_toml(file), file.with_name("Pipfile.lock")
    for index in content.get("source", ()):
        # As the default index, it gives way to a node's own mirror.
        option = "--index-url" if index.get("name", "").lower() == "pypi" else "--extra-index-url"
        into.add(f"{option} {index['url']}", str(file), file.parent)
    if lock.is_file():
        _read_lock(PIPENV, file, lock, [["verify"], ["requirements", "--hash"]], into)
    else:
        packages = content.get("packages", {}).items()
        _read_declared(file, [(name, _in_poetrys_words(wanted)) for name, wanted in packages], into)
    return str(content.get("requires", {}).get("python_version", ""))


def _in_poetrys_words(wanted: Any) -> Any:
    """A Pipfile's entry, which differs from Poetry's only in some keys."""
    if isinstance(wanted, str):
        return wanted
    entry = {**wanted, "rev": wanted.get("ref"), "develop": wanted.get("editable", False)}
    if "git" in entry:
        entry["git"] = entry["git"].removeprefix("git+")
    if "://" in entry.get("file", ""):
        entry["url"] = entry.pop("file")
    markers = [f"{key} {entry[key]}" for key in ("sys_platform", "platform_machine", "os_name") if key in entry]
    entry["markers"] = " and ".join(f"({marker})" for marker in [entry.get("markers"), *markers] if marker)
    return entry
