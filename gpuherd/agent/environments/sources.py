"""Which of a workload's files went into its environment, so that an edit to one builds that part again."""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
import re
from pathlib import Path
from typing import Iterable, TypedDict
from urllib.parse import unquote, urlsplit

from ..protocol import manifest
from ..protocol.manifest import Entry

PACKAGING = re.compile(r"(^|/)(setup\.(py|cfg)|pyproject\.toml)$")
_COMPILED = re.compile(
    r"(^|/)(setup\.(py|cfg)|pyproject\.toml|(\w+_)?build\.py|CMakeLists\.txt|meson\.\w+|Cargo\.\w+|[Mm]akefile"
    r"|VERSION(\.txt)?|(_*version|__about)_*\.py)$"
    r"|\.([ch](c|h|pp|xx|\+\+)?|cuh?|hip|inl|inc|[it]pp|pyx|px[di]|rs|go|[fF](90|95)?|[sS]|i|proto|cmake|mk|in|j2|jinja)$"
)
"""What an editable install reads or compiles. Python sources are used in place, so editing them rebuilds nothing."""
_VERSION_FROM_GIT = re.compile(rb"setuptools.scm|hatch.vcs|version(eer|ingit)|dynamic.versioning|.scm.|git\W+describe")


class OwnPackage(TypedDict):
    """An installed package whose source lies in the workload."""

    name: str
    folder: str
    editable: bool
    copied: list[str]
    """The names of the files that even an editable install copies or compiles."""
    from_git: bool
    digest: str


def own_packages(prefix: Path, checkout: Path, entries: list[Entry]) -> list[OwnPackage]:
    """Asked of the environment, which knows also those that came through another package or through `setup`."""
    found: list[OwnPackage] = []
    for origin in sorted({path.resolve() for path in prefix.glob("lib/*/site-packages/*.dist-info/direct_url.json")}):
        told = json.loads(origin.read_bytes())
        source = Path(unquote(urlsplit(told["url"]).path)).resolve()
        if "dir_info" not in told or checkout.resolve() not in (source, *source.parents):
            continue
        installed = [line.rsplit(",", 2)[0] for line in origin.with_name("RECORD").read_text("utf-8").splitlines()]
        names = {posixpath.basename(path) for path in installed if ".dist-info/" not in path} - {"__init__.py"}
        names.update(f"{path.name.partition('.')[0]}.py" for path in source.rglob("*.so"))
        packaging = b"".join(path.read_bytes() for path in source.iterdir() if PACKAGING.search(path.name))
        package = OwnPackage(
            name=origin.parent.name.partition("-")[0],
            folder=source.relative_to(checkout.resolve()).as_posix(),
            editable=bool(told["dir_info"].get("editable")),
            copied=sorted(names) if told["dir_info"].get("editable") else [],
            from_git=bool(_VERSION_FROM_GIT.search(packaging)),
            digest="",
        )
        found.append({**package, "digest": digest_of(package, entries)})
    return found


def digest_of(package: OwnPackage, entries: list[Entry]) -> str:
    top, copied = "" if package["folder"] == "." else f"{package['folder']}/", set(package["copied"])
    parts = []
    for entry in entries:
        path = entry.path[len(top) :]
        if ".git/" in entry.path:
            parts += [entry.content] if package["from_git"] else []
        elif not entry.path.startswith(top):
            # An extension may include headers from beside its package.
            parts += [entry.content] if entry.path.endswith((".h", ".hpp", ".cuh")) else []
        elif not package["editable"] or _COMPILED.search(path) or posixpath.basename(path) in copied:
            parts.append(f"{path} {entry.content}")
        elif path.endswith("/__init__.py") and path.count("/") <= 2:  # An editable install lists the top packages.
            parts.append(path)
    return _digest(parts)


def setup_digest(script: str, entries: list[Entry]) -> str:
    """Of what a `setup` script may have used: the files that it names, and any that can be compiled."""
    words = {posixpath.basename(word) for word in re.findall(r"[^\s'\"=;&|<>()]+", script)}
    used = (entry for entry in entries if posixpath.basename(entry.path) in words or _COMPILED.search(entry.path))
    return _digest(f"{entry.path} {entry.content}" for entry in used if ".git/" not in entry.path) if script else ""


def _digest(parts: Iterable[str]) -> str:
    return manifest.digest(os.fsencode("\0".join(sorted(parts))))


def outdate_cached_builds(checkout: Path, entries: list[Entry]) -> None:
    """uv reuses its build of a folder until the packaging file there has a new change time."""
    for entry in entries:
        if entry.is_file and PACKAGING.search(entry.path):
            with contextlib.suppress(OSError):
                os.chmod(checkout / entry.path, entry.mode & 0o777)
