"""pip requirements, with the files that they include folded in."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from gpuherd.agent.protocol.errors import WorkloadError

from .yaml_file import read_text

_OPTION = re.compile(r"(-[rcef]|--(?:requirement|constraint|editable|find-links)\b)[=\s]*(.+)")
_BOUND = r" ?(===?|[!~<>]=|[<>]) ?v?\d[\w.*+!-]* ?"
_NAMED = re.compile(rf"[A-Za-z0-9][\w.-]* ?(\[[\w ,.-]*\])? ?(\(?{_BOUND}(,{_BOUND})*,?\)?)? ?($|[;@]|--)")
_ARCHIVES = (".whl", ".tar.gz", ".zip")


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
        line = " ".join(line.split())
        option, value = match.groups() if (match := _OPTION.fullmatch(line)) else ("", line)
        letter, value = option.lstrip("-")[:1], value.strip("'\"")
        remote = bool(re.search(r"^[\w+]+://|^git\+", value))
        if letter in ("r", "c") and not remote:
            if not (file := beside / value).is_file():
                raise WorkloadError(f"{where}: there is no {value}.", "Correct the path, which starts from that file.")
            if file.resolve() in self._open:
                raise WorkloadError(f"{where}: {value} includes itself.", "Remove the line.")
            self.read(file, constraining or letter == "c")
        elif letter == "f" and not remote and (beside / value).exists():
            self.copied.append(self._inside(beside / value, where))
            self.links.append(os.path.relpath(self.copied[-1], self.base))
        elif line:
            if letter == "e" and remote:  # uv has no editable checkouts, and a job has no use for one.
                line = value
            elif letter == "e" or (not letter and not remote):
                self._check(value, where, self.editable if letter else self.copied)
            (self.constraints if constraining else self.lines).append(line)

    def _check(self, value: str, where: str, local: list[Path]) -> None:
        if re.search(r"@ ?file:///", value) and not re.search(r"\$\{\w+\}", value):
            raise WorkloadError(
                f"{where}: {value.split()[0]} is a file on the machine where this list was frozen.",
                "Make the list with: pip list --format=freeze",
            )
        path = re.sub(r"^[\w.-]+ ?@ ?(file:)?(?=\.)|^file:|(\[[\w\s,.-]*\])?\s*(;.*)?$", "", value)
        if "://" in path or value.startswith("-"):
            return
        if local is self.editable or path.startswith((".", "/")) or "/" in path or path.endswith(_ARCHIVES):
            local.append(self._inside(self.base / path, where))
        elif not _NAMED.match(value):
            remedy = "Write a name and, if you like, a version: numpy==2.3.1"
            if re.match(r"[\w.-]+=[^=]+=", value):
                remedy = "This looks like conda's list. Use: conda env export --from-history > environment.yml"
            raise WorkloadError(f"{where}: pip cannot read {value!r}.", remedy)

    def _inside(self, path: Path, where: str) -> Path:
        path = path.resolve()
        if not path.exists() or not path.is_relative_to(self.workload):
            raise WorkloadError(
                f"{where}: {path} is not in the workload's folder.", "Only that folder reaches the node."
            )
        return path
