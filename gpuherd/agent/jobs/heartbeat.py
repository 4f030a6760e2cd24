"""The guard's sign of life on its node. A supervisor starts no paid job without it, and keeps to its last deadline."""

from __future__ import annotations

import contextlib
import os
import struct
import time
from pathlib import Path
from typing import NamedTuple

from ..system import disk

FRESH = 10.0
"""Seconds for which a beat counts."""
_NAME, _LAYOUT = "guard.v2.beat", struct.Struct("!ddd")
_OLDER_NAME = "guard.v1.beat"
_PRICE = "price.json"


class Beat(NamedTuple):
    """Times are those of `time.monotonic`. The default is that of a guard which is not on duty."""

    at: float = float("-inf")
    stop_at: float = float("inf")
    """When jobs have to begin to stop, for the cap to hold."""
    grace: float = 0

    @property
    def is_fresh(self) -> bool:
        return 0 <= time.monotonic() - self.at < FRESH


def write(root: Path, beat: Beat) -> None:
    """In place, which works on a full disk."""
    with contextlib.suppress(OSError):
        root.mkdir(mode=0o700, exist_ok=True)
        with open(os.open(root / _NAME, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            file.write(_LAYOUT.pack(*beat))


def read(root: Path) -> Beat:
    """The last beat. A node with none that can be read has no guard on duty."""
    return _read(root / _NAME)


class PriceShares(NamedTuple):
    """Two prices of a spot node, each as a part of the one that the limits count."""

    spot: float = 1
    on_demand: float = 1
    """Less than 1 if the node might have been of a dearer type."""


def note_price_shares(root: Path, shares: PriceShares) -> None:
    with contextlib.suppress(OSError):
        disk.write_json(root / _PRICE, shares._asdict(), lasting=False)


def price_shares(root: Path) -> PriceShares:
    """As the node's guard has last found them."""
    return disk.read_record(root / _PRICE, PriceShares)


def has_older_guard(root: Path) -> bool:
    """Whether the guard on duty is that of an older release."""
    return _read(root / _OLDER_NAME).is_fresh and not read(root).is_fresh


def _read(path: Path) -> Beat:
    try:
        return Beat(*_LAYOUT.unpack_from(path.read_bytes()))
    except (OSError, struct.error):
        return Beat()
