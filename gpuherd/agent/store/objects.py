"""The store as both sides see it: named objects that are replaced whole. Here also its form on `local`, a folder."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import threading
import time
from pathlib import Path
from typing import Any, Mapping, Protocol

from ..protocol import damage, store_keys
from ..protocol.errors import StoreError, VersionError
from ..protocol.frames import Message
from ..protocol.records import Record, decode
from ..protocol.store_records import Item, StoreAddress
from ..system import disk

VERSION = 1
"""Of the limits, ledgers, records and indexes."""


class Store(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, content: bytes) -> None: ...

    def delete(self, key: str) -> None: ...

    def listing(self, prefix: str) -> dict[str, Item]:
        """The objects below a prefix. `prefix` ends with a slash."""

    def now(self) -> float:
        """The store's own time, as of its last answer. A node's clock may be wrong."""


def read(store: Store, key: str) -> Message:
    """A JSON object of the store. Empty if there is no such object, or it is damaged. For what can be done without."""
    with contextlib.suppress(damage.Damaged):
        return read_intact(store, key)
    return {}


def read_intact(store: Store, key: str, shape: Any = dict) -> Message:
    """A JSON object of the store. Empty only if there is no such object."""
    data, place = store.get(key), f"{key} in the store"
    if data is None:
        return {}
    found = damage.parse(data, place)
    version = found.pop("version", VERSION)
    if isinstance(version, int) and version > VERSION:
        raise VersionError(f"A newer gpuherd wrote {place}.", "Upgrade gpuherd.")
    if not damage.fits(found, shape):
        raise damage.Damaged.at(place)
    return found


def set_aside(store: Store, key: str) -> None:
    """Keep a damaged object that its writer is about to replace."""
    store.put(store_keys.set_aside(key), store.get(key) or b"")


def read_record(store: Store, key: str, kind: type[Record]) -> Record:
    return decode(kind, read(store, key))


def write(store: Store, key: str, value: Mapping[str, object]) -> None:
    store.put(key, json.dumps({"version": VERSION, **value}).encode())


def note_for_node(root: Path, address: StoreAddress) -> None:
    """Tell the node's other processes where its guard keeps things."""
    if root.exists() and disk.read_json(root / "store.json") != address:
        with contextlib.suppress(OSError):
            disk.write_json(root / "store.json", address)


def of_node(root: Path) -> Store | None:
    address = disk.read_record(root / "store.json", StoreAddress)
    if "folder" in address:
        return Folder(Path(address["folder"]))
    if "region" in address:
        from . import aws_client

        return aws_client.S3Store(aws_client.Client(address["region"]), address["address"])
    return None


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._unsynced: dict[Path, list[Path]] = {}

    def get(self, key: str) -> bytes | None:
        try:
            with open(f"{self.path}/{key}", "rb", buffering=0) as file:
                return file.read()
        except FileNotFoundError:
            return None

    def put(self, key: str, content: bytes) -> None:
        """Write an object.

        A record is on the disk when this returns. The parts of files are synced together, before their index.
        """
        target = self.path / key
        target.parent.mkdir(parents=True, exist_ok=True)
        draft, is_part = target.with_name(f".{os.getpid()}.{threading.get_ident()}"), target.parent.name == "parts"
        try:
            draft.write_bytes(content)
            if is_part:
                self._unsynced.setdefault(target.parent, []).append(target)
            else:
                parts = self._unsynced.pop(target.parent / "parts", [])
                disk.sync([draft, *parts, *([target.parent / "parts"] if parts else [])])
            os.replace(draft, target)
        except OSError:
            disk.remove(draft)
            raise
        if not is_part:
            disk.sync([target.parent])

    def delete(self, key: str) -> None:
        (self.path / key).unlink(missing_ok=True)

    def listing(self, prefix: str) -> dict[str, Item]:
        def failed(path: str, why: str) -> None:
            raise StoreError(f"{self.path / prefix / path} cannot be read: {why}.", "Put that right and try again.")

        return {
            prefix + path: Item(status.st_size, status.st_mtime)
            for path, status in disk.walk(self.path / prefix, failed=failed)
            if stat.S_ISREG(status.st_mode) and not os.path.basename(path).startswith(".")
        }

    def now(self) -> float:
        return time.time()

    def address(self, key: str) -> str:
        """Where a node can download the object."""
        return (self.path / key).as_uri()
