"""Poetry's and Pipenv's files as pip's requirement lines, so that a node needs neither tool."""

import json
import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpuherd.agent.protocol.errors import WorkloadError
from gpuherd.agent.protocol.package_names import canonical, name_in

from .requirements import Requirements
from .yaml_file import read_text

Table = Mapping[str, Any]
_BOUND = re.compile(r"(\^|~=|~|===?|[<>!]=|[<>=])?\s*v?(\d[\w.*+!-]*|\*)")


def read_toml(file: Path, simplify: Callable[[str], str] = str) -> dict[str, Any]:
    try:
        return tomllib.loads(simplify(read_text(file)))
    except tomllib.TOMLDecodeError as error:
        raise WorkloadError(f"{file}: {error}.", "Correct that line.") from None


def specifier(constraint: str) -> str:
    """`>=1.2,<2` for `^1.2`. pip has no `||`, so alternatives become the range from the first to the last."""
    choices = [[part for bound in _BOUND.findall(each) for part in _bounds(*bound)] for each in constraint.split("|")]
    choices = [each for each in choices if each]
    if len(choices) < 2:
        return ",".join(choices[0] if choices else ())
    lower = [re.sub(r"^==|\.\*$", lambda m: ">=" * (m[0] == "=="), p) for p in choices[0] if p.startswith((">", "=="))]
    upper = [p.replace("==", "<=") for p in choices[-1] if p.startswith(("<", "==")) and "*" not in p]
    return ",".join([*lower, *upper])


def _bounds(sign: str, version: str) -> list[str]:
    if version == "*":
        return []
    if sign not in ("^", "~"):
        return [f"{sign if sign not in ('', '=') else '=='}{version}"]
    numbers = [int(part) for part in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]
    first = next((at for at, number in enumerate(numbers) if number), len(numbers) - 1)
    at = first if sign == "^" else min(1, len(numbers) - 1)
    return [f">={version.removesuffix('.*')}", "<" + ".".join(map(str, [*numbers[:at], numbers[at] + 1]))]


def _python_marker(constraint: str) -> str:
    def clause(sign: str, version: str) -> str:
        short = version.count(".") < 2 and "*" not in version
        return f'{"python_version" if short else "python_full_version"} {sign} "{version}"'

    choices = [_BOUND.findall(specifier(each)) for each in constraint.split("|")]
    return " or ".join(" and ".join(clause(*bound) for bound in each) for each in choices if each)


def _lines(name: str, wanted: Any, locked: Table) -> Iterator[str]:
    """`locked` is the package's source in the lock file."""
    for each in wanted if isinstance(wanted, list) else [wanted]:
        each = {"version": each} if isinstance(each, str) else each
        extras = f"[{','.join(each['extras'])}]" if each.get("extras") else ""
        conditions = [each.get("markers"), _python_marker(each.get("python", ""))]
        conditions += [f'sys_platform == "{each["platform"]}"'] if "platform" in each else []
        conditions += [f"{key} {each[key]}" for key in ("sys_platform", "platform_machine", "os_name") if key in each]
        marker = " and ".join(f"({condition})" for condition in conditions if condition)
        editable = "-e " if each.get("develop") or each.get("editable") else ""
        place = each.get("path") or each.get("file") or each.get("url")
        if "git" in each:
            named = (each[key] for key in ("rev", "tag", "branch", "ref") if key in each)
            revision = locked.get("resolved_reference") or next(named, "")
            address = re.sub(r"^([\w.-]+@[\w.-]+):", r"ssh://\1/", each["git"].removeprefix("git+"))
            below = f"#subdirectory={each['subdirectory']}" if "subdirectory" in each else ""
            line = f"{editable}{name}{extras} @ git+{address}{revision and '@'}{revision}{below}"
        elif place and "://" in place:
            line = f"{name}{extras} @ {place}"
        elif place:
            line = f"{editable}{os.path.join('.', os.path.normpath(place)).removesuffix('/.')}{extras}"
        else:
            line = f"{name}{extras}{specifier(each.get('version', ''))}"
        yield f"{line} ; {marker}" if marker else line


def poetry_groups(content: Table) -> dict[str, Table]:
    poetry = content.get("tool", {}).get("poetry", {})
    groups = {name: group.get("dependencies", {}) for name, group in poetry.get("group", {}).items()}
    return ({"dev": poetry["dev-dependencies"]} if "dev-dependencies" in poetry else {}) | groups


def read_poetry(file: Path, content: Table, extras: Sequence[str], groups: Sequence[str], into: Requirements) -> None:
    """What pyproject.toml asks for, held to the versions in poetry.lock."""
    poetry, project = content.get("tool", {}).get("poetry", {}), content.get("project", {})
    lock = file.with_name("poetry.lock")
    locked = defaultdict(list)
    written = read_toml(lock, _with_joined_hashes) if lock.is_file() else {"package": []}
    if "package" not in written:
        raise WorkloadError(f"{lock} is empty or cut short.", "Make it again with: poetry lock")
    for package in written["package"]:
        older_format = written.get("metadata", {}).get("files", {}).get(package["name"], [])
        locked[canonical(package["name"])].append({"files": older_format, **package})

    def source(name: str) -> Table:
        return next((each.get("source", {}) for each in locked.get(canonical(name), ())), {})

    chosen = {name_in(n) for extra in extras for n in poetry.get("extras", {}).get(extra, ())}
    lines = [f"--extra-index-url {each['url']}" for each in poetry.get("source", ()) if "url" in each]
    for table in (poetry.get("dependencies", {}), *(poetry_groups(content).get(name, {}) for name in groups)):
        for name, wanted in table.items():
            optional = any(
                isinstance(e, dict) and e.get("optional") for e in (wanted if isinstance(wanted, list) else [wanted])
            )
            if name != "python" and (not optional or canonical(name) in chosen):
                lines += _lines(name, wanted, source(name))
    standard = [*project.get("dependencies", ())]
    standard += [line for name in extras for line in project.get("optional-dependencies", {}).get(name, ())]
    for line in (*standard, *(line for name in groups for line in group_lines(content, name))):
        commit = source(name_in(line)).get("resolved_reference")
        lines.append(re.sub(r"(git\+\w+://[^/]*/[^@#\s]+)(@[^#\s]+)?", rf"\1@{commit}", line) if commit else line)
    for line in lines:
        into.add(line, str(file), file.parent)
    for name, packages in locked.items():
        if packages[0].get("source", {}).get("type") in (None, "legacy"):
            into.constraints += _pins(name, packages)


def group_lines(content: Table, name: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    for item in content.get("dependency-groups", {}).get(name, ()) if name not in above else ():
        yield from [item] if isinstance(item, str) else group_lines(content, item["include-group"], (*above, name))


def _pins(name: str, packages: Sequence[Table]) -> list[str]:
    """A package can be locked at several versions, each for other systems. Poetry 1 does not write down which."""
    if len(packages) == 1:
        return [f"{name}=={packages[0]['version']}{_hashes_of(packages[0])}"]
    markers = [each.get("markers") for each in packages]
    if all(markers) and "extra " not in str(markers):
        joined = [
            each if isinstance(each, str) else " or ".join(map("({})".format, each.values()))
            for each in markers
            if each
        ]
        return [
            f"{name}=={each['version']} ; {marker}{_hashes_of(each)}"
            for each, marker in zip(packages, joined, strict=True)
        ]
    versions = [each["version"].partition("+")[0] for each in packages]
    versions.sort(key=lambda version: [int(number) for number in re.findall(r"\d+", version)])
    return [f"{name}>={versions[0]},<={versions[-1]}"]


def _with_joined_hashes(lock: str) -> str:
    """poetry.lock with each package's table of files as one string. The tables take long to parse, at every deploy."""

    def joined(files: re.Match[str]) -> str:
        return "hashes = ['{}']".format(" ".join(re.findall('hash = "([^"]+)"', files[0])))

    return re.sub(r"(?m)^files = \[\n(?: +\{file = .*\n)+\]", joined, lock)


def _hashes_of(package: Table) -> str:
    """As words for a requirement line, from its entry in either lock file."""
    hashes = package.get("hashes") or [file["hash"] for file in package.get("files", ()) if "hash" in file]
    return "".join(f" --hash={each}" for each in " ".join(hashes).split())


def read_pipfile(file: Path, into: Requirements) -> str:
    """What it asks for, held to the versions in Pipfile.lock. Returns the Python that it names."""
    content, lock = read_toml(file), file.with_name("Pipfile.lock")
    try:
        locked = json.loads(read_text(lock))["default"] if lock.is_file() else {}
    except ValueError as error:
        raise WorkloadError(f"{lock}: {error}.", "Make it again with: pipenv lock") from None
    for index in content.get("source", ()):
        # As the default index, it gives way to a node's own mirror.
        option = "--index-url" if index.get("name", "").lower() == "pypi" else "--extra-index-url"
        into.add(f"{option} {index['url']}", str(file), file.parent)
    for name, wanted in content.get("packages", {}).items():
        for line in _lines(name, wanted, {"resolved_reference": locked.get(name, {}).get("ref")}):
            into.add(line, str(file), file.parent)
    into.constraints += [
        f"{name}{each['version']}{_hashes_of(each)}" for name, each in locked.items() if "version" in each
    ]
    return str(content.get("requires", {}).get("python_version", ""))
