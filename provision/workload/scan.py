"""Decide which of the caller's files go to the nodes."""

import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpuherd.agent.files.checkout import is_cache
from gpuherd.agent.protocol.errors import HerdError, WorkloadError
from gpuherd.agent.protocol.manifest import Manifest
from gpuherd.core.home import home, home_folder
from gpuherd.core.units import format_size

from ..progress import QUIET, Sink
from .digests import Found, describe

MAX_CODE_BYTES = 2_000_000_000
MAX_CODE_FILES = 200_000
MAX_INPUT_FILES = 2_000_000
_RESULTS = re.compile(r"(^|/)runs/(\d{8}-\d{6}-[0-9a-f]{4}|workspace-[\w-]+)$")


@dataclass(frozen=True)
class Tree:
    folder: Path
    entries: Manifest
    ignored: tuple[str, ...] = ()
    """Some of what git's rules left out, the shortest paths first."""


def scan_code(folder: Path, leave_out: Iterable[str] = (), sink: Sink = QUIET) -> Tree:
    """What git would keep, less results, virtual environments and the relative paths in `leave_out`."""
    ignored, leave_out = _ignored(folder, "", sink), set(leave_out)
    skipped = ignored | leave_out
    if home().is_relative_to(folder):
        skipped.add(home().relative_to(folder).as_posix())
    entries = describe(
        folder, folder, _limit_code(folder, _walk_code(folder, "", skipped, sink)), with_times=True, sink=sink
    )
    return Tree(folder, entries, tuple(sorted(ignored - leave_out, key=len)[:100]))


def scan_input(path: Path, sink: Sink = QUIET) -> Tree:
    """A file, or all of a folder. Links are followed, since data often lies behind them."""
    found: Iterable[Found]
    if path.is_dir():
        folder, found = path, _limit_input(path, _walk_input(path, "", (), sink))
    elif path.is_file():
        folder, found = path.parent, [(path.name, path.stat())]
    else:
        raise WorkloadError(f"{path} is neither a file nor a folder.", "Save it to a file, and give that as the input.")
    # Without times, so that an input keeps its name on the node for as long as its content is the same.
    return Tree(folder, describe(folder, path, found, with_times=False, sink=sink))


def _git(folder: Path, *words: str) -> str | None:
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    done = subprocess.run(["git", *words], cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    return None if done.returncode else os.fsdecode(done.stdout)


def _ignored(folder: Path, prefix: str, sink: Sink) -> set[str]:
    """git itself is asked, so that every rule means exactly what it means there."""
    listing = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    try:
        output = _git(folder, *listing)
    except FileNotFoundError:
        sink.warn("git is not installed, so .gitignore files are not heeded.")
        return set()
    if output is None or output.startswith(("./", "../")):  # In no repository, or itself ignored by the one around it.
        empty = home_folder("cache", "empty.git")
        if not (empty / "objects").exists():
            _git(empty, "init", "--bare", "--template=")
        output = _git(folder, f"--git-dir={empty}", "--work-tree=.", *listing) or ""
    return {prefix + path.rstrip("/") for path in output.split("\0") if path}


def _by_name(folder: str) -> Iterator[os.DirEntry[str]]:
    """Each is let go of once it has been seen, since it holds on to its status."""
    items = sorted(os.scandir(folder), key=lambda item: item.name, reverse=True)
    while items:
        yield items.pop()


def _walk_code(top: Path, prefix: str, skipped: set[str], sink: Sink) -> Iterator[Found]:
    if prefix and os.path.lexists(f"{top}/{prefix}.git"):
        skipped = skipped | _ignored(top / prefix, prefix, sink)
    for item in _by_name(f"{top}/{prefix}"):
        path = prefix + item.name
        if path in skipped or item.name == ".git":
            continue
        if item.is_symlink():
            if Path(os.path.realpath(item.path)).is_relative_to(top):
                yield path, item.stat(follow_symlinks=False)
            else:
                sink.warn(f"{path} is a link to somewhere outside the folder, and is left out. Pass it as --input.")
        elif item.is_file():
            yield path, item.stat()
        elif item.is_dir() and not (_RESULTS.search(item.path) or is_cache(item.path)):
            yield path, item.stat()
            yield from _walk_code(top, f"{path}/", skipped, sink)


def _walk_input(top: Path, prefix: str, above: tuple[str, ...], sink: Sink) -> Iterator[Found]:
    above = (*above, os.path.realpath(top / prefix))
    for item in _by_name(f"{top}/{prefix}"):
        if item.is_file():
            yield prefix + item.name, item.stat()
        elif item.is_dir() and os.path.realpath(item.path) not in above:
            if item.name != ".git":
                yield prefix + item.name, item.stat()
                yield from _walk_input(top, f"{prefix}{item.name}/", above, sink)
        elif item.is_symlink():
            sink.warn(f"{item.path} is a link that leads nowhere or in a circle, and is left out.")


def _limit_code(folder: Path, found: Iterable[Found]) -> Iterator[Found]:
    files: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for count, (path, status) in enumerate(found, 1):
        top = path.partition("/")[0]
        files[top] += 1
        sizes[top] += status.st_size
        if count > MAX_CODE_FILES:
            largest = [f"{name} ({number:,} files)" for name, number in files.most_common(5)]
            raise _too_large(folder, f"more than {MAX_CODE_FILES:,} files", largest)
        yield path, status
    if sizes.total() > MAX_CODE_BYTES:
        largest = [f"{name} ({format_size(size)})" for name, size in sizes.most_common(5)]
        raise _too_large(
            folder, f"{format_size(sizes.total())}, and the limit is {format_size(MAX_CODE_BYTES)}", largest
        )


def _too_large(folder: Path, amount: str, largest: list[str]) -> HerdError:
    return WorkloadError(
        f"{folder} holds {amount}. The largest: {', '.join(largest)}.",
        "Name what the job does not need in .gitignore, and pass data as --input NAME=PATH.",
    )


def _limit_input(folder: Path, found: Iterable[Found]) -> Iterator[Found]:
    for count, item in enumerate(found, 1):
        if count > MAX_INPUT_FILES:
            raise WorkloadError(
                f"{folder} has more than {MAX_INPUT_FILES:,} files.", "Pack them into archives or shards."
            )
        yield item
