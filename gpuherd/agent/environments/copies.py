"""A workload's own copy of a built environment, so that what one job installs reaches no other.

The copy is made of hard links, which is safe since installers replace files and never write into them. It serves the
next job too, unless a package has come or gone.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from pathlib import Path
from typing import TypedDict

from ..files.checkout import Checkout
from ..protocol import manifest
from ..system import disk

_WRITTEN_IN_PLACE = (".pth", "/history", "pyvenv.cfg")


class Copy(TypedDict, total=False):
    original: str
    edition: str
    packages: str


def place_for(checkout: Checkout) -> Path:
    """Beside the original and with a name as long, so that no first line of a script grows past the kernel's limit."""
    return checkout.root / "envs" / manifest.digest(os.fsencode(f"copy for {checkout.folder.name}"))[:16]


def provide(original: Path, edition: str, checkout: Checkout) -> Path:
    """The caller holds the locks of both."""
    copy = place_for(checkout)
    record = copy.with_suffix(".copy")

    def unchanged(other: Path) -> bool:
        noted = disk.read_record(other.with_suffix(".copy"), Copy)
        return noted == Copy(original=original.name, edition=edition, packages=_packages(other))

    if unchanged(copy):
        return copy
    used = next(filter(unchanged, (each.with_suffix("") for each in copy.parent.glob("*.copy"))), original)
    disk.remove(record)
    draft = copy.with_suffix(".draft")
    disk.remove(draft)
    _link_tree(original, draft, copy, used)
    disk.remove(copy)
    draft.rename(copy)
    disk.write_json(record, Copy(original=original.name, edition=edition, packages=_packages(copy)))
    return copy


def _packages(prefix: Path) -> str:
    """Changes with every install or removal, and takes a millisecond to tell."""
    seen = []
    for folder in (prefix / "bin", prefix / "conda-meta", *prefix.glob("lib/python*/site-packages")):
        with contextlib.suppress(OSError), os.scandir(folder) as items:
            for item in items:
                # A package's folder changes as Python caches its bytecode.
                settled = not item.is_dir(follow_symlinks=False) or item.name.endswith("-info")
                if item.name != "__pycache__":
                    seen.append(f"{item.name} {settled and item.stat(follow_symlinks=False).st_mtime_ns}")
    return manifest.digest(os.fsencode(repr(sorted(seen))))


def _link_tree(original: Path, draft: Path, copy: Path, used: Path) -> None:
    """`used`, which has the same files, lends its bytecode. PyTorch's takes seconds to make."""
    draft.mkdir()
    old, new = os.fsencode(original), os.fsencode(copy)
    for path, status in disk.walk(original, lambda path: path != "src" and not path.endswith("__pycache__")):
        source, target = f"{original}/{path}", f"{draft}/{path}"
        if stat.S_ISDIR(status.st_mode):
            os.makedirs(target, exist_ok=True)
            for lender in dict.fromkeys((original, used)):
                _borrow(f"{lender}/{path}/__pycache__", f"{target}/__pycache__")
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(source).replace(str(original), str(copy)), target)
        elif path.startswith("bin/") and status.st_size < 1 << 20 and old in (text := Path(source).read_bytes()):
            Path(target).write_bytes(text.replace(old, new))
            shutil.copymode(source, target)
        elif stat.S_ISREG(status.st_mode) and (path.endswith(_WRITTEN_IN_PLACE) or not disk.link(source, target)):
            shutil.copy2(source, target)


def _borrow(source: str, target: str) -> None:
    with contextlib.suppress(OSError):
        for name in os.listdir(source):
            os.makedirs(target, exist_ok=True)
            disk.link(f"{source}/{name}", f"{target}/{name}")
