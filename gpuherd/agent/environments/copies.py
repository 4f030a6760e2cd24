"""A workload's own copy of a built environment, so that what one job installs reaches no other.

A small one is really copied. A large one is made of read-only hard links, which installers replace and never write
into. The copy serves the next job too, unless anything in it has changed.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import time
from pathlib import Path
from typing import TypedDict

from ..files import sharing
from ..files.checkout import Checkout
from ..protocol import manifest
from ..protocol.advice import fab
from ..protocol.errors import HerdError
from ..system import disk, scratch
from . import originals

_CHECK_LASTS = 600
"""Seconds. What changes meanwhile is still found at the end of the next job."""
_WRITTEN_IN_PLACE = (".pth", "/history", "pyvenv.cfg")


class Copy(TypedDict, total=False):
    original: str
    edition: str
    fingerprint: str
    shared: bool
    spoiling: str
    """The original's last, when the copy was made."""
    checked: float
    """When it was found unchanged after its last job. It has not been used since."""


def place_for(checkout: Checkout) -> Path:
    """Beside the original and with a name as long, so that no first line of a script grows past the kernel's limit."""
    name = manifest.digest(os.fsencode(f"copy for {checkout.folder.name}"))[:16]
    return scratch.for_builds(checkout.root) / "envs" / name


def take_if_current(original: Path, edition: str, copy: Path) -> bool:
    """`is_current`, for a job that is about to use the copy. A look at the end of the last job is not repeated."""
    record = copy.with_suffix(".copy")
    noted = disk.read_record(record, Copy)
    checked = noted.pop("checked", 0)
    if checked:
        disk.write_json(record, noted)
    if time.time() < checked + _CHECK_LASTS and (noted["original"], noted["edition"]) == (original.name, edition):
        return True
    return is_current(original, edition, copy)


def is_current(original: Path, edition: str, copy: Path) -> bool:
    """Whether the copy is of that build and as it was made. Then no file that it shares has been written to."""
    noted = disk.read_record(copy.with_suffix(".copy"), Copy)
    if (noted.get("original"), noted.get("edition")) != (original.name, edition) or "fingerprint" not in noted:
        return False
    return noted["fingerprint"] == sharing.fingerprint(originals.files_of(copy), own=not noted["shared"])


def make(original: Path, edition: str, copy: Path) -> None:
    """The caller holds the locks of the original and of the copy's checkout."""
    record, draft = copy.with_suffix(".copy"), copy.with_suffix(".draft")
    others = (each.with_suffix("") for each in copy.parent.glob("*.copy") if each != record)
    used = next((other for other in others if is_current(original, edition, other)), original)
    for path in (record, draft):
        disk.remove(path)
    shared = _copy_tree(original, draft, copy, used)
    disk.remove(copy)
    draft.rename(copy)
    fingerprint = sharing.fingerprint(originals.files_of(copy), own=not shared)
    spoiling = originals.last_spoiling(original)
    disk.write_json(
        record, Copy(original=original.name, edition=edition, fingerprint=fingerprint, shared=shared, spoiling=spoiling)
    )


def spoiled(checkout: Checkout) -> HerdError | None:
    """Whether a file that the checkout's copy shares has been written to since the copy was made."""
    copy = place_for(checkout)
    noted = disk.read_record(copy.with_suffix(".copy"), Copy)
    if not noted.get("shared"):
        return None
    original = copy.with_name(noted["original"])
    if is_current(original, noted["edition"], copy):
        with contextlib.suppress(OSError):
            disk.write_json(copy.with_suffix(".copy"), {**noted, "checked": time.time()})
        return None
    with disk.locked(original.with_suffix(".lock")):
        originals.check(checkout.root, original)
    if originals.last_spoiling(original) == noted["spoiling"]:  # The job has only replaced files, as pip does.
        return None
    return HerdError(
        "The environment is too large to copy for each job, and this job or another wrote to one of its shared files.",
        f"Patch packages in `setup` in workload.yaml. The next job gets a new environment: {fab('resume')}",
        "spoiled",
    )


def _copy_tree(original: Path, draft: Path, copy: Path, used: Path) -> bool:
    """Returns whether the copy shares files. `used` lends its bytecode, since PyTorch's takes seconds to make."""
    draft.mkdir()
    old, new = os.fsencode(original), os.fsencode(copy)
    found = list(originals.files_of(original))
    cloned = sharing.can_clone(str(original.with_suffix(".json")), draft)
    own = cloned or sharing.is_cheap(draft, len(found), sum(status.st_size for _, status in found))
    if not own:
        original.with_suffix(".shared").touch()
    for path, status in found:
        source, target = f"{original}/{path}", f"{draft}/{path}"
        if stat.S_ISDIR(status.st_mode):
            os.makedirs(target, exist_ok=True)
            for lender in dict.fromkeys((original, used)):
                _borrow(f"{lender}/{path}/__pycache__", f"{target}/__pycache__")
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(source).replace(str(original), str(copy)), target)
        elif path.startswith("bin/") and status.st_size < 1 << 20 and old in (text := Path(source).read_bytes()):
            Path(target).write_bytes(text.replace(old, new))
            os.chmod(target, status.st_mode | stat.S_IWUSR)
        elif stat.S_ISREG(status.st_mode) and (
            own or path.endswith(_WRITTEN_IN_PLACE) or not sharing.link(source, target)
        ):
            if not (cloned and sharing.clone(source, target)):
                shutil.copyfile(source, target)
            os.chmod(target, status.st_mode | stat.S_IWUSR)
            os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    return not own


def _borrow(source: str, target: str) -> None:
    with contextlib.suppress(OSError):
        for name in os.listdir(source):
            os.makedirs(target, exist_ok=True)
            disk.link(f"{source}/{name}", f"{target}/{name}")
