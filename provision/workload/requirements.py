"""pip requirements, with the files that they include folded in."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.errors import WorkloadError
from gpuherd.agent.protocol.manifest import Entry
from gpuherd.agent.protocol.records import Recipe
from gpuherd.core.home import home_folder

from .yaml_file import read_text

_OPTION = re.compile(r"(-[rcef]|--(?:requirement|constraint|editable|find-links)\b)[=\s]*(.+)")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
DECIDING = re.compile(r"(^|/)(setup\.(py|cfg)|pyproject\.toml|requirements[^/]*(/[^/]+)?\.txt)$")
"""The files of a package that can name its dependencies. A node sees to edits of the others by itself."""
_PIP_ONLY = ("--prefer-binary", "--use-feature", "--use-deprecated", "--no-cache-dir")


def relative(path: Path, workload: Path) -> str:
    return path.resolve().relative_to(workload).as_posix() if path.resolve().is_relative_to(workload) else "."


def fingerprint(entries: Iterable[Entry]) -> str:
    return manifest.digest(repr(sorted((entry.path, entry.content) for entry in entries if entry.content)).encode())


def below(entries: Iterable[Entry], top: str) -> list[Entry]:
    return [entry for entry in entries if top == "." or f"{entry.path}/".startswith(f"{top}/")]


def _check_syntax(named: dict[str, str]) -> None:
    """Refuse a requirement that pip cannot read. A yes is remembered, since `packaging` is slow to import."""
    known = home_folder("cache", "readable-requirements") / manifest.digest(repr(list(named)).encode())
    if not named or known.exists():
        return
    from packaging.requirements import Requirement
    from packaging.version import Version

    for text, where in named.items():
        try:
            for bound in Requirement(text).specifier:
                Version(bound.version.removesuffix(".*"))  # After `===` packaging takes any text, and uv does not.
        except ValueError as error:
            remedy = "Write a name and, if you like, a version: numpy==2.3.1"
            if re.match(r"[\w.-]+=[^=]+=", text):
                remedy = "This looks like conda's list. Use: conda env export --from-history > environment.yml"
            raise WorkloadError(f"{where}: pip cannot read {text!r}. {str(error).splitlines()[0]}.", remedy) from None
    known.touch()


@dataclass
class Requirements:
    workload: Path
    base: Path
    """The folder that pip would be run in."""
    lines: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    copied: list[Path] = field(default_factory=list)
    """Files and folders of the workload that are installed, and `editable` those that are only pointed to."""
    editable: list[Path] = field(default_factory=list)
    _open: list[Path] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    """What uv takes only on its command line."""
    _named: dict[str, str] = field(default_factory=dict)
    """The requirements that name a package of an index, each with where it is written."""

    def recipe(self, entries: Iterable[Entry]) -> Recipe:
        """`entries` is what the node gets of the workload's folder."""
        _check_syntax(self._named)
        local = []
        for path in (*self.copied, *self.editable):
            top = relative(path, self.workload)
            if not (found := below(entries, top)):
                raise WorkloadError(f"The environment installs {top}, which git ignores.", "Take it out of .gitignore.")
            archives = path in self.copied and (path.is_file() or os.path.relpath(path, self.base) in self.links)
            local += [entry for entry in found if archives or DECIDING.search(entry.path)]
        return {
            "lines": self.lines,
            "constraints": self.constraints,
            "links": self.links,
            "options": self.options,
            "editable": bool(self.editable),
            "local": fingerprint(local),
            "folder": relative(self.base, self.workload),
        }

    def read(self, file: Path, constraining: bool = False) -> None:
        self._open.append(file.resolve())
        pending = ""
        for number, text in enumerate([*read_text(file).split("\n"), ""], 1):
            pending += re.sub(r"(^|\s)#.*", "", text).strip()
            if pending.endswith("\\"):
                pending = pending[:-1] + " "
            else:
                self.add(pending, f"{file}, line {number}", file.parent, constraining)
                pending = ""
        self._open.pop()

    def add(self, line: str, where: str, beside: Path, constraining: bool = False) -> None:
        """As pip reads it. After a requirement, pip heeds --hash and --config-settings and passes over the rest."""
        first, *rest = re.split(r" (?=--[a-z][a-z-]+\b|-[ifC] ?\S)", " ".join(line.split()))
        if first.startswith("-") and not re.match("-e|--editable", first):
            for option in (first, *rest):
                self._add(option, where, beside, constraining)
            return
        named = re.match(r"([A-Za-z0-9][\w.-]*)(?![\w./:+-])", first)
        for setting in re.findall(r"(?m)^(?:-C|--config-settings)[= ]?(.+)", "\n".join(rest)):
            with contextlib.suppress(ValueError):
                setting = " ".join(shlex.split(setting))
            self.options.append(
                f"--config-settings-package={named[1]}:{setting}" if named else f"--config-setting={setting}"
            )
        self._add(" ".join([first, *(each for each in rest if each.startswith("--hash"))]), where, beside, constraining)

    def _add(self, line: str, where: str, beside: Path, constraining: bool) -> None:
        option, value = match.groups() if (match := _OPTION.fullmatch(line)) else ("", line)
        letter = option.lstrip("-")[:1]
        if value.startswith(("'", '"')):  # A marker may end in a quote of its own.
            value = value.strip("'\"")
        remote = bool(re.search(r"^[\w+]+://|^git\+", value))
        if letter in ("r", "c") and not remote:
            if not (file := beside / value).is_file():
                raise WorkloadError(f"{where}: there is no {value}.", "Correct the path, which starts from that file.")
            if file.resolve() in self._open:
                raise WorkloadError(f"{where}: {value} includes itself.", "Remove the line.")
            self.read(file, constraining or letter == "c")
        elif letter == "f" and not remote and (beside / value).exists():
            self.copied.append(self.inside(beside / value, where))
            self.links.append(os.path.relpath(self.copied[-1], self.base))
        elif line == "--pre":
            self.options.append("--prerelease=allow")
        elif line.startswith("--trusted-host"):
            self.options.append(re.sub(r"--trusted-host[= ]*", "--allow-insecure-host=", line))
        elif line and not line.startswith(_PIP_ONLY):
            if letter in ("e", "") and not remote:
                self._check(value, where, self.editable if letter else self.copied)
            (self.constraints if constraining else self.lines).append(line)

    def _check(self, value: str, where: str, local: list[Path]) -> None:
        value = re.sub(r"file://(/)?\$\{PROJECT_ROOT\}", "file:.", value)
        if re.search(r"@ ?file:///", value) and not re.search(r"\$\{\w+\}", value):
            raise WorkloadError(
                f"{where}: {value.split()[0]} is a file on the machine where this list was frozen.",
                "Make the list with: pip list --format=freeze",
            )
        path = re.sub(r"^[\w.-]+ ?@ ?(file:)?(?=\.)|^file:|(\[[\w\s,.-]*\])?\s*(;.*)?$", "", value)
        if "://" in path or value.startswith("-"):
            return
        if local is self.editable or path.startswith((".", "/")) or "/" in path or path.endswith(_ARCHIVES):
            local.append(self.inside(self.base / path, where))
        else:
            self._named.setdefault(value.partition(" --hash")[0], where)

    def inside(self, path: Path, where: str) -> Path:
        path = path.resolve()
        if not path.exists() or not path.is_relative_to(self.workload):
            raise WorkloadError(
                f"{where}: {path} is not in the workload's folder.", "Only that folder reaches the node."
            )
        return path
