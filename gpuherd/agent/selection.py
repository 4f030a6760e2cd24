"""Which of a job's results a fetch brings."""

from __future__ import annotations

import fnmatch
import re
from typing import Callable, Iterable, Mapping, Sequence, TypedDict

from .protocol.replies import FileFrame
from .protocol.store_records import LeftBehind

_SAVED = ("outputs/", "files/", "earlier/", "by-hand/")
"""Where the job's own files are. The rest are gpuherd's small records."""


class Selection(TypedDict, total=False):
    """With neither `only` nor `metrics`, all but what is to `leave`."""

    only: Sequence[str]
    metrics: bool
    """Only what a report or a ranking reads."""
    leave: Sequence[str]


def matcher(globs: Iterable[str]) -> Callable[[str], object]:
    """Whether a path fits one of these, by its name, its end or any folder on its way."""
    cleaned = [re.sub(r"^(\./|\*\*/|\$OUTPUT_DIR/)+|/+$", "", glob) for glob in globs]
    forms = [
        fnmatch.translate(f"{above}{glob}{below}") for glob in cleaned for above in ("", "*/") for below in ("", "/*")
    ]
    patterns = [re.compile(form) for form in forms]
    return lambda path: any(pattern.match(path) for pattern in patterns)


def is_partial(selection: Selection) -> bool:
    return bool(selection.get("only") or selection.get("metrics"))


def choose(
    selection: Selection, stamps: Mapping[str, Sequence[int]], have: Mapping[str, Sequence[int]]
) -> tuple[list[str], FileFrame]:
    """The paths to bring, and for the last frame, what is then still left on purpose."""
    to_leave = matcher(selection.get("leave", ()))
    left = {path for path in stamps if path.startswith(_SAVED) and to_leave(path)} if selection.get("leave") else set()
    if selection.get("only"):
        chosen = list(filter(matcher(selection["only"]), stamps))
    elif selection.get("metrics"):
        from .telemetry.metric_logs import may_hold_metrics

        present = (path for path in stamps if path.startswith(("outputs/", "files/")))
        chosen = [path for path in stamps if not path.startswith(_SAVED)]
        chosen += [path for path in present if may_hold_metrics(path) or path == "outputs/exchange.json"]
    else:
        chosen = [path for path in stamps if path not in left]
    sizes = [stamps[path][0] for path in left.difference(chosen) if have.get(path) != stamps[path]]
    return chosen, {"left_behind": LeftBehind(files=len(sizes), bytes=sum(sizes)), "partial": is_partial(selection)}
