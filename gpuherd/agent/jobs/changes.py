"""Whether any job or journal on a node has changed, so that an idle guard need not look at each of thousands."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from pathlib import Path
from typing import Any, Callable, NamedTuple, TypeVar

Answer = TypeVar("Answer")
_PATIENCE = 1000
"""An answer is worked out anew after so many times as long as it took, since files can also change behind our back."""


class _Kept(NamedTuple):
    token: bytes
    until: float
    answer: Any


class Changes:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._path = root / "changed"
        self._kept: dict[object, _Kept] = {}

    def note(self) -> None:
        """Call after a change. The file is written in place, which works on a full disk."""
        with contextlib.suppress(OSError), open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            file.write(os.urandom(8))

    def kept(self, look: Callable[[Path], Answer]) -> Answer:
        """What `look` says of the node's folder, or said when it was last asked. The caller must not change it."""
        token, before = b"", self._kept.get(look)
        with contextlib.suppress(OSError):
            token = self._path.read_bytes()
        if before is None or token != before.token or time.monotonic() > before.until:
            began = time.thread_time()
            answer = look(self._root)
            before = _Kept(token, time.monotonic() + _PATIENCE * (time.thread_time() - began), answer)
            self._kept[look] = before
        result: Answer = before.answer
        return result


@functools.lru_cache(maxsize=None)
def changes_of(root: Path) -> Changes:
    return Changes(root)
