"""Keep `fab clean` from deleting uploads that no queued job names yet."""

from __future__ import annotations

import contextlib
import fcntl
from pathlib import Path
from typing import Iterator

_LOCK = "uploads.use"


@contextlib.contextmanager
def in_use(root: Path) -> Iterator[None]:
    """Held from the first byte of an upload until the queue has its job. It waits for a clean that is under way."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # The disk is full, or is a shared one that has no such locks.
            fcntl.flock(held.enter_context((root / _LOCK).open("a+b")), fcntl.LOCK_SH)
        yield


@contextlib.contextmanager
def unused(root: Path) -> Iterator[bool]:
    """Whether no upload is under way. If so, none begins meanwhile."""
    with contextlib.ExitStack() as held:
        is_unused = True
        try:
            fcntl.flock(held.enter_context((root / _LOCK).open("a+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_unused = not isinstance(error, BlockingIOError)
        yield is_unused
