"""Notice a built environment that was written to through a copy's hard links, and keep that from spreading.

The same files are linked into the installers' caches, and from there into other environments. A site's purge of its
scratch folder is noticed in the same way.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Iterator

from ..files import sharing
from ..system import disk


def files_of(prefix: Path) -> Iterator[tuple[str, os.stat_result]]:
    """What a copy has of an environment. Bytecode comes and goes, and checkouts in `src` stay where they are."""
    found = disk.walk(prefix, lambda path: path != "src" and not path.endswith("__pycache__"))
    return (item for item in found if not item[0].endswith("__pycache__"))


def fingerprint(prefix: Path) -> str:
    return sharing.fingerprint(files_of(prefix), own=False)


def last_spoiling(prefix: Path) -> str:
    """Changes each time that `check` finds the environment written to."""
    return str(disk.read_json(prefix.with_suffix(".spoiled")).get("mark", ""))


def check(root: Path, prefix: Path) -> None:
    """Have a changed environment built again, from clean caches. The caller holds its lock."""
    built = disk.read_json(prefix.with_suffix(".json")).get("fingerprint")
    if built is None or not prefix.exists() or built == fingerprint(prefix):
        return
    from .installers import Failed, Installers

    print("Files of an environment have been changed or deleted, so it is built again", flush=True)
    disk.write_json(prefix.with_suffix(".spoiled"), {"mark": os.urandom(8).hex()})
    names = {path.name.partition("-")[0] for path in prefix.glob("lib/*/site-packages/*.dist-info")}
    if (prefix / "conda-meta").exists():
        disk.remove(prefix.parents[1] / "downloads" / "conda" / "pkgs")
    if names:
        tools = Installers(root)
        with contextlib.suppress(Failed):
            tools.run(tools.uv(), "cache", "clean", "--force", *sorted(names), quiet=True)
    disk.remove(prefix.with_suffix(".json"))


def check_others(root: Path, prefix: Path) -> None:
    """Before a build, which would take up what has been written into the caches. Only shared files can have been."""
    for mark in prefix.parent.glob("*.shared"):
        other = mark.with_suffix("")
        if other != prefix:
            with contextlib.suppress(_Busy), disk.locked(other.with_suffix(".lock"), _give_up):
                check(root, other)


class _Busy(Exception):
    """Whoever holds an environment's lock checks it anyway, and may be waiting for ours."""


def _give_up() -> None:
    raise _Busy
