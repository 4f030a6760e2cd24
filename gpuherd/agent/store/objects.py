"""The store as both sides see it: named objects that are replaced whole. Here also its form on `local`, a folder."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import threading
import time
from pathlib import Path
from typing import Mapping, NamedTuple, Protocol

from ..protocol.errors import VersionError
from ..protocol.frames import Message
from ..protocol.records import Record, decode
from ..system import disk

VERSION = 1
"""Of the limits, ledgers, records and indexes."""


class Item(NamedTuple):
    size: int
    modified: float
    """By the store's clock."""


class Store(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, content: bytes) -> None: ...

    def delete(self, key: str) -> None: ...

    def listing(self, prefix: str) -> dict[str, Item]:
        """`prefix` ends with a slash."""

    def now(self) -> float:
        """The store's own time, as of its last answer. A node's clock may be wrong."""


def read(store: Store, key: str) -> Message:
    """Empty if there is no such object, or a power cut has torn it."""
    try:
        found = dict(json.loads(store.get(key) or b"{}"))
    except ValueError:
        return {}
    if found.pop("version", VERSION) > VERSION:
        raise VersionError(f"A newer gpuherd wrote {key} in the store.", "Upgrade gpuherd.")
    return found


def read_record(store: Store, key: str, kind: type[Record]) -> Record:
    return decode(kind, read(store, key))


def write(store: Store, key: str, value: Mapping[str, object]) -> None:
    store.put(key, json.dumps({"version": VERSION, **value}).encode())


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def get(self, key: str) -> bytes | None:
        try:
            return (self.path / key).read_bytes()
        except FileNotFoundError:
            return None

    def put(self, key: str, content: bytes) -> None:
        target = self.path / key
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{os.getpid()}.{threading.get_ident()}")
        try:
            draft.write_bytes(content)
            os.replace(draft, target)
        except OSError:
            disk.remove(draft)
            raise

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            (self.path / key).unlink()

    def listing(self, prefix: str) -> dict[str, Item]:
        return {
            prefix + path: Item(status.st_size, status.st_mtime)
            for path, status in disk.walk(self.path / prefix)
            if stat.S_ISREG(status.st_mode) and not os.path.basename(path).startswith(".")
        }

    def now(self) -> float:
        return time.time()

    def address(self, key: str) -> str:
        """Where a node can download the object."""
        return (self.path / key).as_uri()
