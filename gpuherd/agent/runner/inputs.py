"""A job's inputs: uploaded to the first node and passed on from there, downloaded, or already on the node."""

from __future__ import annotations

import os
import shutil
import stat
from pathlib import Path
from typing import NamedTuple, TypedDict

from ..files import blobs, sharing
from ..files.blobs import Blobs
from ..files.checkout import LINKED_INPUTS
from ..files.choices import Choices
from ..protocol import manifest
from ..protocol.advice import fab
from ..protocol.errors import HerdError, SetupError
from ..protocol.manifest import Entry, Manifest
from ..protocol.records import InputSource, Secrets
from ..system import disk
from . import exchange

_COPIED_BYTES_INSIDE = 10 << 30
"""For all of a node's copies of an input that lies in the workload, which is the likelier to be written to."""
_LAYOUTS = 5


class Obtained(NamedTuple):
    path: str
    version: str = ""
    """The digest of its manifest."""


class Layout(TypedDict, total=False):
    """The note beside a checkout's folder for an input."""

    version: str
    fingerprint: str
    cache: str
    """Where the blobs are, if the folder shares its files with them."""
    spoilings: list[str]
    """Those that the cache had when the present job got the folder."""


def obtain(
    root: Path, name: str, source: InputSource, private: Secrets, checkout: str = "", choices: Choices | None = None
) -> Obtained:
    """Each checkout has a folder of its own for an input, since jobs write into inputs."""
    if source["kind"] == "node":
        path = os.path.expanduser(source["path"])
        if not os.path.exists(path):
            raise SetupError(f"Input {name}: the node has no {path}.", "Correct the path, or upload it as a local one.")
        return Obtained(path)
    key, user = source["key"], _user(checkout, name)
    folder = root / "inputs" / f"{key}.{user}"
    with disk.locked(exchange.input_lock(root, key)):
        for earlier in set(folder.parent.glob(f"*.{user}*")) - {folder, _note_of(folder)}:
            disk.remove(earlier)
        if source["kind"] == "upload":
            cache = Blobs(root)
            exchange.pull_missing(root, name, key, private.get("head"))
            entries = cache.entries(key)
        else:
            from ..files.downloads import Download

            cache = exchange.download_cache(root, key)
            download = Download(cache, name, key, private["addresses"][name])
            entries = download.obtain(choices or Choices(root), source.get("version", ""))
        spoilings = sorted(_make_ready(folder, cache, name, entries, bool(source.get("inside"))))
        layout = disk.read_record(_note_of(folder), Layout)
        if layout["cache"] and layout["spoilings"] != spoilings:
            disk.write_json(_note_of(folder), {**layout, "spoilings": spoilings})
    return Obtained(str(folder / source["member"]), entries.digest)


def _user(checkout: str, name: str) -> str:
    return manifest.digest(f"{checkout} {name}".encode())[:8]


def _note_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}-layout")


def spoiled(root: Path, name: str, checkout: str) -> HerdError | None:
    """Whether a shared file of the checkout's input has been written to since `obtain`."""
    for note in (root / "inputs").glob(f"*.{_user(checkout, name)}-layout"):
        layout = disk.read_record(note, Layout)
        if not layout.get("cache") or not os.path.exists(layout["cache"]):
            continue
        cache = Blobs(Path(layout["cache"]))
        if found := _spoiled_since(set(layout["spoilings"]), cache, cache.entries(layout["version"])):
            entry, spoiling = found
            return HerdError(
                f"Input {name} is too large to copy for each job, and this job or another wrote to its shared "
                f"file {entry.path}. What was written is on the node, in {cache.spoiled}/{spoiling}.",
                f"Have the script save to $OUTPUT_DIR, or delete the file first. Then run: {fab('deploy')}",
                "spoiled",
            )
    return None


def links(name: str, source: InputSource, path: str) -> list[Entry]:
    """For the job's folder. What the job writes behind one of them comes home, and a script finds it where it was."""
    targets = {source["inside"]: path} if source.get("inside") else {}
    if source["kind"] != "node" and (source["member"] or not targets):
        targets[f"{LINKED_INPUTS}/{name}"] = os.path.dirname(path) if source["member"] else path
    above = {str(folder) for place in targets for folder in list(Path(place).parents)[:-1]}
    folders = [Entry(folder, "", 0, stat.S_IFDIR | 0o755, 0) for folder in above]
    return [*folders, *(Entry(place, target, 0, stat.S_IFLNK, 0) for place, target in targets.items())]


def _make_ready(folder: Path, cache: Blobs, name: str, entries: Manifest, inside: bool) -> set[str]:
    """Returns the spoilings that are known not to concern the folder. A running job may write to a blob meanwhile."""
    spoilings = cache.spoilings()
    if _is_as_laid_out(folder, cache, entries):
        return spoilings
    for _ in range(_LAYOUTS):
        _require(cache, name, entries)
        spoilings = cache.spoilings()
        try:
            layout = _lay_out(folder, cache, entries, inside)
        except FileNotFoundError:
            if not _spoiled_since(spoilings, cache, entries):
                raise
            continue
        if not _spoiled_since(spoilings, cache, entries):
            disk.write_json(_note_of(folder), layout)
            return spoilings
    raise SetupError(f"Other jobs keep writing to input {name} while it is being laid out.", f"Run: {fab('resume')}")


def _spoiled_since(known: set[str], cache: Blobs, entries: Manifest) -> tuple[Entry, str] | None:
    """A file that has been written to since those spoilings were noted, with the name of its own."""
    cache.lacking(entries)
    new = {each.partition(".")[0]: each for each in cache.spoilings() - known}
    return next(((entry, new[entry.content]) for entry in entries if entry.content in new), None) if new else None


def _require(cache: Blobs, name: str, entries: Manifest) -> None:
    if lacking := cache.lacking(entries):
        exchange.take_back(cache, {entry.content for entry in lacking})
    if lacking := cache.lacking(lacking):
        raise SetupError(
            f"Input {name}: an earlier job changed {lacking[0].path} on the node, and no store has the original.",
            f"To send it again, run: {fab('deploy')}",
        )


def _is_as_laid_out(folder: Path, cache: Blobs, entries: Manifest) -> bool:
    layout = disk.read_record(_note_of(folder), Layout)
    if layout.get("version") != entries.digest or not folder.exists():
        return False
    if layout["cache"] and cache.root != folder.parents[1] and cache.lacking(entries):  # Links to another disk.
        return False
    return layout["fingerprint"] == sharing.fingerprint(disk.walk(folder), own=not layout["cache"])


def _lay_out(folder: Path, cache: Blobs, entries: Manifest, inside: bool) -> Layout:
    for path in (_note_of(folder), folder):
        disk.remove(path)
    folder.mkdir()
    count = size = 0
    for entry in entries:
        count, size = count + 1, size + entry.size
    copies = sum(each.is_dir() for each in folder.parent.glob(f"{folder.stem}.*"))
    cloned = sharing.can_clone(cache.path(entries.digest), folder)
    own = cloned or sharing.is_cheap(folder, count, size, _COPIED_BYTES_INSIDE // copies if inside else 0)
    same_disk = cache.root.stat().st_dev == folder.stat().st_dev
    for entry in entries:
        original, target = cache.path(entry.content), f"{folder}/{entry.path}"
        if not entry.is_file:
            os.makedirs(target, exist_ok=True)
        elif not (own or same_disk):  # The NVMe disk. What a job writes beside the file has to last.
            sharing.protect(original)
            os.symlink(original, target)
            os.utime(target, (blobs.seal_of(entry.content),) * 2, follow_symlinks=False)
        elif own or entry.mode & stat.S_IXUSR or not sharing.link(original, target):
            if not (cloned and sharing.clone(original, target)):
                shutil.copyfile(original, target)
            os.chmod(target, stat.S_IMODE(entry.mode))
            os.utime(target, (blobs.seal_of(entry.content),) * 2)
    fingerprint = sharing.fingerprint(disk.walk(folder), own)
    return Layout(version=entries.digest, fingerprint=fingerprint, cache="" if own else str(cache.root), spoilings=[])
