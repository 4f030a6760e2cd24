"""Decide which of the caller's files go to the nodes."""

import itertools
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from gpuherd.agent.files.checkout import is_cache
from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.errors import HerdError, WorkloadError
from gpuherd.agent.protocol.manifest import Manifest
from gpuherd.core.home import home, home_folder
from gpuherd.core.units import format_size

from ..git import repository
from ..git.repository import git
from ..progress import QUIET, Sink
from .digests import Found, describe

MAX_CODE_BYTES = 2_000_000_000
MAX_CODE_FILES = 200_000
MAX_INPUT_FILES = 2_000_000
_ALWAYS_SENT = re.compile(r"(^|/)(uv\.lock|pylock(\.\w+)?\.toml|\.python-version)$")
"""These decide what is installed at home, whether or not git keeps them."""
_RESULTS = re.compile(r"(^|/)runs/(\d{8}-\d{6}-[0-9a-f]{4}(-\d+)?|workspace-[\w-]+)$")


@dataclass(frozen=True)
class Tree:
    folder: Path
    entries: Manifest
    ignored: tuple[str, ...] = ()
    """Some of what git's rules left out, the shortest paths first."""
    repositories: dict[str, Path] = field(default_factory=dict)
    """The `.git` made for each repository, by its path in the tree."""
    elsewhere: dict[str, Path] = field(default_factory=dict)
    """The files that do not lie in `folder`, by their paths in the tree."""

    def source(self, path: str) -> str:
        """Where an entry is on this machine."""
        if path in self.elsewhere:
            return str(self.elsewhere[path])
        above, git_folder, rest = path.rpartition(".git/")
        made = self.repositories.get(above + git_folder)
        return f"{made}/{rest}" if made else f"{self.folder}/{path}"


def scan_code(folder: Path, leave_out: Iterable[str] = (), sink: Sink = QUIET) -> Tree:
    """What git would keep, less results, virtual environments and the relative paths in `leave_out`."""
    with ThreadPoolExecutor(1) as meanwhile:
        own_repository = meanwhile.submit(repository.snapshot, folder)
        ignored, leave_out = _ignored(folder, ""), set(leave_out)
        skipped = ignored | leave_out
        if home().is_relative_to(folder):
            skipped.add(home().relative_to(folder).as_posix())
        nested: list[str] = []
        found = _limit_code(folder, _walk_code(folder, "", skipped, nested, sink))
        files = describe(folder, folder, found, with_times=True, sink=sink, is_public=repository.is_committed)
    snapshots = {"": own_repository.result(), **{top: repository.snapshot(folder / top) for top in nested}}
    made = {top: each for top, each in snapshots.items() if each}
    added = (entry for top, each in made.items() for entry in repository.entries(each, top))
    entries = Manifest(manifest.pack(itertools.chain(files, added)))
    left = sorted({path.rstrip("/") for path in ignored} - leave_out, key=lambda path: (len(path), path))
    return Tree(folder, entries, tuple(left[:100]), {f"{top}.git/": each for top, each in made.items()})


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
    return Tree(folder, Manifest(manifest.pack(describe(folder, path, found, with_times=False, sink=sink))))


def _ignored(folder: Path, prefix: str) -> set[str]:
    """The paths that git ignores. A folder that no rule names, but that holds only ignored files, ends in a slash."""
    paths = _ask_git(folder) if shutil.which("git") else None
    if paths is None:
        from ..git.ignore_rules import ignored_in

        paths = ignored_in(folder)
    return {prefix + path for path in paths if not _ALWAYS_SENT.search(path)}


def _ask_git(folder: Path) -> set[str] | None:
    """git itself is asked, so that every rule means exactly what it means there. None if it will not say."""
    place: tuple[str, ...] = ()
    listing = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    output = None
    if repository.holds(folder):
        output = git(folder, *listing)
        if output is None:  # It does not trust a repository that belongs to another account.
            return None
    if output is None or output.startswith(("./", "../")):  # In no repository, or itself ignored by the one around it.
        empty = home_folder("cache", "empty.git")
        if not (empty / "objects").exists():
            git(empty, "init", "--bare", "--template=")
        place = (f"--git-dir={empty}", "--work-tree=.")
        output = git(folder, *place, *listing)
    if output is None:
        return None
    paths = set(output.split("\0")) - {""}
    folders = [f"./{path[:-1]}\0" for path in paths if path.endswith("/")]
    named = (git(folder, *place, "check-ignore", "-z", "--stdin", feed=folders) or "") if folders else ""
    by_rule = {f"{path[2:]}/" for path in named.split("\0")}
    return {path[:-1] if path in by_rule else path for path in paths}


def _by_name(folder: str) -> Iterator[os.DirEntry[str]]:
    """A folder's entries in order. Each is let go of once it has been seen, since it holds on to its status."""
    items = sorted(os.scandir(folder), key=lambda item: item.name, reverse=True)
    while items:
        yield items.pop()


def _walk_code(top: Path, prefix: str, skipped: set[str], repositories: list[str], sink: Sink) -> Iterator[Found]:
    if prefix and os.path.lexists(f"{top}/{prefix}.git"):
        repositories.append(prefix)
        skipped = skipped | _ignored(top / prefix, prefix)
    for item in _by_name(f"{top}/{prefix}"):
        path = prefix + item.name
        if path in skipped or item.name == ".git":
            continue
        if item.is_file(follow_symlinks=False):
            yield path, item.stat()
        elif item.is_symlink() and Path(os.path.realpath(item.path)).is_relative_to(top):
            yield path, item.stat(follow_symlinks=False)
        elif f"{path}/" in skipped and item.name == "runs" and os.path.exists(f"{item.path}/.gitignore"):
            continue  # It holds only results, and its coming must not make the code differ from the first job's.
        elif item.is_symlink() and not _can_follow(Path(item.path)):
            sink.warn(f"{path} is a link that leads nowhere or in a circle, and is left out.")
        elif item.is_file():
            yield path, item.stat()
        elif item.is_dir() and not (_RESULTS.search(item.path) or is_cache(item.path)):
            yield path, item.stat()
            if f"{path}/" in skipped:
                yield from _folders_in(top, f"{path}/", skipped)
            else:
                yield from _walk_code(top, f"{path}/", skipped, repositories, sink)


def _can_follow(link: Path) -> bool:
    """Whether a link leads to something that exists and does not hold any folder on the way to the link."""
    target = os.path.realpath(link)
    return os.path.exists(target) and not any(above.resolve().is_relative_to(target) for above in link.parents)


def _folders_in(top: Path, prefix: str, skipped: set[str]) -> Iterator[Found]:
    """A script may count on `checkpoints/` being there, though nothing in it is sent."""
    for item in _by_name(f"{top}/{prefix}"):
        if item.is_dir(follow_symlinks=False) and prefix + item.name not in skipped and not is_cache(item.path):
            yield prefix + item.name, item.stat()
            yield from _folders_in(top, f"{prefix}{item.name}/", skipped)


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
        "What lies behind a link counts. Name what the job does not need in .gitignore, "
        "and pass data as --input NAME=PATH.",
    )


def _limit_input(folder: Path, found: Iterable[Found]) -> Iterator[Found]:
    for count, item in enumerate(found, 1):
        if count > MAX_INPUT_FILES:
            raise WorkloadError(
                f"{folder} has more than {MAX_INPUT_FILES:,} files.", "Pack them into archives or shards."
            )
        yield item
