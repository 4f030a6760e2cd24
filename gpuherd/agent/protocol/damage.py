"""Tell a damaged record from a whole one, and stand in for a job whose record cannot be read.

A shape lists only the keys that readers rely on, so that records of earlier and later releases fit it too.
"""

from __future__ import annotations

import contextlib
import json
import math
import time
from typing import Any

from .budget import PLATFORMS
from .errors import HerdError
from .frames import Message
from .records import JobDescription, JobState

NUMBER, MAYBE_NUMBER = (int, float), (int, float, type(None))
AMOUNT = range(1 << 40)
"""A number that is not negative."""
ATTEMPT = {"began": NUMBER, "ended": MAYBE_NUMBER, "hourly_usd": NUMBER}
STATE = {"state": str, "ended": MAYBE_NUMBER, "attempts": [ATTEMPT]}
ABOUT = {"id": str, "workload": str, "nodes": [str], "submitted": NUMBER, "cluster": str}
REQUEST = {"about": ABOUT, "rank": int, "checkout": str, "code": str}
BATCH = {"request": REQUEST, "jobs": [{"id": str, "vars": dict}]}
STORED_BATCH = {**BATCH, "code": str}
STOP = {"state": str, "reason": str, "grace": NUMBER}
MIRRORED_JOB = {"request": REQUEST, "state": STATE, "complete": bool}
MIRRORED_WORKSPACE = {"node": str, "newest": NUMBER, "complete": bool}
INDEX = {"files": dict}
LEDGER = {"node": str, "boot": str, "running": bool, "quiet": MAYBE_NUMBER, "first": NUMBER}
LEDGER.update(dict.fromkeys(("clock", "seconds", "usd", "hourly_usd"), AMOUNT))
LEDGER.update(dict.fromkeys(("stopped_hourly_usd?", "disk_usd?", "saved_usd?", "spot_saved_usd?", "priced?"), AMOUNT))
LEDGER.update(dict.fromkeys(("kept_for?", "stored_since?"), MAYBE_NUMBER))
LIMITS = {"backend": set(PLATFORMS), "nodes": range(1, 1 << 20), "hourly_usd": AMOUNT, "disk_hourly_usd?": AMOUNT}
LIMITS.update(dict.fromkeys(("budget", "idle_timeout", "delete_after?", "keep_results?"), MAYBE_NUMBER))


class Damaged(HerdError):
    code = "damaged"

    @classmethod
    def at(cls, place: object, what: str = "damaged") -> Damaged:
        return cls(f"{place} is {what}.", "Put a good copy there if you have one.")


def fits(value: Any, shape: Any) -> bool:
    """A shape is one or more types, a range, a set of words, a list of one shape, or a dict of the keys needed.

    A key that ends in `?` may be missing.
    """
    if isinstance(shape, range):
        return isinstance(value, NUMBER) and shape.start <= value < shape.stop
    if isinstance(shape, set):
        return isinstance(value, str) and value in shape
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(_key_fits(value, key, each) for key, each in shape.items())
    if isinstance(shape, list):
        return isinstance(value, list) and all(fits(item, shape[0]) for item in value)
    return isinstance(value, shape) and (not isinstance(value, float) or math.isfinite(value))


def _key_fits(record: Message, key: str, shape: Any) -> bool:
    name = key.rstrip("?")
    return fits(record[name], shape) if name in record else name != key


def parse(data: bytes, place: object, shape: Any = dict) -> Message:
    with contextlib.suppress(ValueError, RecursionError):
        found = json.loads(data)
        if fits(found, shape):
            return dict(found)
    raise Damaged.at(place)


def unknown_description(job: str) -> JobDescription:
    """All that a job's id tells. It has no `nodes` and no `cluster`, which the client knows better."""
    import calendar  # Slow to load, and rarely needed.

    submitted = 0.0
    with contextlib.suppress(ValueError):
        submitted = calendar.timegm(time.strptime(job[:15], "%Y%m%d-%H%M%S"))
    texts = dict.fromkeys(("source", "command", "environment", "cluster", "backend"), "")
    rest = {"vars": {}, "inputs": {}, "secrets": [], "nodes": [], "gpus_asked": 0, "retries": 0}
    limits = dict.fromkeys(("timeout", "hang_timeout"))
    found: Any = {"id": job, "workload": "unknown", "submitted": submitted, "hourly_usd": 0, **texts, **rest, **limits}
    return found  # type: ignore[no-any-return]


def unknown_state(why: HerdError, ended: float | None) -> JobState:
    """`ended` is None for a job that is known to be alive."""
    return {
        "state": "unknown" if ended else "running",
        "phase": "ended" if ended else "running",
        "exit_code": None,
        "cause": Damaged.code,
        "reason": why.cause,
        "remedy": "",
        "node": "",
        "ended": ended,
        "attempts": [],
    }
