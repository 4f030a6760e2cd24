"""Well-known causes of a failed script, read from the end of its log."""

from __future__ import annotations

import os
import re
import signal
from typing import Sequence

from ..protocol.errors import DISK_FULL, HerdError


def is_echo(last_words: bytes) -> bool:
    """Whether this is what a rank prints when another one has died."""
    return bool(re.search(rb"Connection (reset|closed) by (remote )?peer|DistNetworkError|ncclRemoteError", last_words))


def diagnose(code: int, last_words: bytes, disk_full: bool, ignored: Sequence[str]) -> HerdError:
    """The cause and the remedy may be empty. `ignored` are the paths that git's rules kept at home."""
    said = os.fsdecode(last_words)
    if disk_full or "No space left on device" in said:
        return DISK_FULL
    if "CUDA out of memory" in said:
        return HerdError("The GPU ran out of memory.", "Lower the batch size, or use a larger GPU.", "gpu-memory")
    if re.search(r"\\r['\u2019]|\^M: bad interpreter|required file not found", said):
        return HerdError("", "A script may have Windows line endings. Save it with LF alone.", "line-endings")
    for line in re.findall(".*(?:No such file|FileNotFound|does not exist).*", said):
        for path in ignored:
            if re.search(rf"(?<![\w.-]){re.escape(path)}(?![\w.-])", line):
                return HerdError(
                    f"{path} was not sent, since git ignores it.", f"Send it with: --input NAME={path}", "ignored-file"
                )
    if code == 128 + signal.SIGKILL:
        return HerdError("", "That is SIGKILL, which most often means that the node ran out of memory.", "killed")
    return HerdError("", "", "script")
