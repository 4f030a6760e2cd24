"""Notice an environment from which a site's purge of its scratch folder has taken files."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import TypedDict

from ..system import disk, leases


class Census(TypedDict, total=False):
    version: int
    files: int
    due: float
    """Counting is slow on a shared disk, so a sweep's runs do not each repeat it."""


def _take(prefix: Path) -> Census:
    began = time.time()
    files = sum(len(names) for folder, _, names in os.walk(prefix) if not folder.endswith("__pycache__"))
    return Census(version=1, files=files, due=began + 50 * (time.time() - began))


def note(prefix: Path) -> None:
    if leases.in_use:
        disk.write_json(prefix.with_suffix(".census"), _take(prefix))


def is_whole(prefix: Path) -> bool:
    before = disk.read_record(prefix.with_suffix(".census"), Census)
    if not leases.in_use or time.time() < before.get("due", 0):
        return True
    if (now := _take(prefix))["files"] < before.get("files", float("inf")):
        print("Files of the environment have been deleted, so it is built again", flush=True)
        return False
    disk.write_json(prefix.with_suffix(".census"), now)
    return True
