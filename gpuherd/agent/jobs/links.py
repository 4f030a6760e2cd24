"""Links among a job's results. One that leads out of them is followed to what the job wrote there."""

from __future__ import annotations

import itertools
import os
import re
import stat
from pathlib import Path
from typing import Dict, Iterator, Tuple

from ..files.checkout import Checkout, name_of, relative_path
from ..system import disk, scratch

Listing = Dict[str, Tuple[str, os.stat_result]]
"""Path among the results -> (path on the node, status)."""
Left = Dict[str, str]
"""Path among the results -> why it cannot be brought home."""
_SYSTEM = re.compile("/(proc|sys|dev(?!/shm/))(/|$)")
MOST_SEARCHED = 100_000
"""Entries behind a link that are looked through. A larger folder with nothing new in it is taken for a data set."""


def link_target(path: str, source: str) -> str:
    """Where a link leads, for the copy at home.

    Scripts link by absolute path, which means nothing at home. A link among the results becomes relative.
    """
    target = os.readlink(source)
    root = next((parent for parent in Path(source).parents if (parent / "node.json").exists()), None)
    if not root:
        return target
    area, name = Path(source).relative_to(root).parts[:2]
    job = re.escape(name) if area == "jobs" else "[^/]+"
    result = None
    if found := re.fullmatch(f"{re.escape(str(root))}/jobs/{job}/(outputs/.+)", target):
        result = found[1]
    elif found := re.fullmatch(f"{re.escape(str(root))}/work/([^/]+)/.+", target):
        result = _among_files(os.path.relpath(target, Checkout(root, found[1]).folder))
    elif path.startswith("files/") and target.startswith("../"):
        result = _among_files(os.path.normpath(os.path.join(os.path.dirname(relative_path(path[6:])), target)))
    return os.path.relpath(result, os.path.dirname(path)) if result else target


def _among_files(relative: str) -> str | None:
    name = name_of(relative)
    return name and f"files/{name}"


def _within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def follow(found: Listing, left: Left, root: Path, began: float) -> None:
    """Replace links in `found` by the files behind them that have changed since the job `began`.

    What `outputs/` links to in the cache counts whatever its age. Inputs and other jobs' results never do.
    """
    homes = [os.path.realpath(folder) for folder in scratch.both(root, "")]
    links: list[tuple[str, str, tuple[str, ...]]]
    links = [(path, source, ()) for path, (source, status) in found.items() if stat.S_ISLNK(status.st_mode)]
    for path, source, through in links:
        real = _destination(path, source, root)
        cached = any(_within(real, f"{home}/cache") for home in homes)
        ours = any(_within(home, real) or (_within(real, home) and not cached) for home in homes)
        if ours or any(_within(each, real) for each in through) or _SYSTEM.match(real):
            continue
        since = 0 if cached and path.startswith("outputs/") else began
        for inner, item in _behind(path, real, since, left):
            found.pop(path, None)
            if stat.S_ISLNK(item[1].st_mode):
                links.append((inner, item[0], (*through, real)))
            else:
                found[inner] = item


def _destination(path: str, source: str, root: Path) -> str:
    try:
        if path.startswith("files/") and not os.path.exists(source):  # It was made in a checkout, and moved since.
            # The second is as deep as the checkouts of earlier releases.
            checkouts = (Checkout(root, "any").folder, root / "work" / "any")
            folders = (os.path.dirname(f"{each}/{relative_path(path[6:])}") for each in checkouts)
            places = [os.path.normpath(os.path.join(folder, os.readlink(source))) for folder in folders]
            source = next(filter(os.path.exists, places), places[0])
        return os.path.realpath(source)
    except (OSError, RecursionError):
        return "/"


def _behind(path: str, real: str, since: float, left: Left) -> Iterator[tuple[str, tuple[str, os.stat_result]]]:
    try:
        status = os.stat(real)
    except OSError as error:
        if isinstance(error, PermissionError):
            left[path] = f"it is a link to {real}, which cannot be read"
        return
    if stat.S_ISREG(status.st_mode) and status.st_ctime >= since:
        yield path, (real, status)
    if not stat.S_ISDIR(status.st_mode):
        return
    troubles: Left = {}
    entries, written = disk.walk(real, failed=troubles.__setitem__), status.st_ctime >= since
    for inner, each in itertools.islice(entries, MOST_SEARCHED if since else None):
        written = written or each.st_ctime >= since
        if (stat.S_ISREG(each.st_mode) or stat.S_ISLNK(each.st_mode)) and each.st_ctime >= since:
            yield f"{path}/{inner}", (f"{real}/{inner}", each)
    if next(entries, None):
        troubles[""] = f"it is a link to {real}, which holds more than {MOST_SEARCHED:,} files"
    left.update({f"{path}/{inner}".rstrip("/"): why for inner, why in troubles.items() if written})
