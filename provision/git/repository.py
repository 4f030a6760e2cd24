"""A small `.git` for the node, so that git there tells a script its true commit, branch, tags and changes.

It has the tags, the commits since the last one, the present commit's folders, and the committed text of changed files.
It has no other file's content, and nothing of the user's git settings but the remotes' addresses without credentials.
"""

import contextlib
import os
import re
import shutil
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuherd.agent.protocol import credentials, manifest
from gpuherd.agent.protocol.manifest import Entry
from gpuherd.core.home import home_folder

MAX_COMMITS, MAX_TAGS, MAX_CHANGED_BYTES = 20_000, 2_000, 1 << 20
_DESCRIBED = ((), ("--tags",), ("--tags", "--match", "*[0-9]*"), ("--tags", "--match", "v[0-9]*"))
"""How scripts and build tools call `git describe`. Each can find another tag."""


def git(folder: Path, *words: str, feed: Iterable[str] = (), **variables: str) -> str | None:
    """What it prints, or None if it fails."""
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    done = subprocess.run(
        ["git", *words], cwd=folder, env=environment | variables, input=os.fsencode("".join(feed)), capture_output=True
    )
    return None if done.returncode else os.fsdecode(done.stdout)


def holds(folder: Path) -> bool:
    """Whether some repository holds the folder."""
    return any((each / ".git").exists() for each in (folder, *folder.parents))


def is_committed(file: Path) -> bool:
    """Whether the present commit has this file just as it is, so that whoever has the repository has the file."""
    if not shutil.which("git"):
        return False
    committed = git(file.parent, "rev-parse", "--verify", "--quiet", f"HEAD:./{file.name}")
    return bool(committed) and committed == git(file.parent, "hash-object", "--", file.name)


def snapshot(folder: Path) -> Path | None:
    """The `.git` for this folder, which may lie below the top of its repository. None if there is no commit."""
    asked = ("--show-prefix", "--absolute-git-dir", "HEAD", "--symbolic-full-name", "HEAD")
    if not (holds(folder) and shutil.which("git")) or not (found := git(folder, "rev-parse", *asked)):
        return None
    _, home, head, branch = found.removesuffix("\n").rsplit("\n", 3)
    listing = ("for-each-ref", "--sort=-creatordate", f"--count={MAX_TAGS}", "refs/tags")
    tags = git(folder, *listing, "--format=%(objectname) %(*objectname) %(refname)") or ""
    differing = (
        "diff",
        "--raw",
        "-z",
        "--no-abbrev",
        "--no-renames",
        "--relative",
        "--ignore-submodules=dirty",
        "HEAD",
    )
    changes = git(folder, *differing, GIT_OPTIONAL_LOCKS="0") or ""
    remotes = git(folder, "config", "--local", "--get-regexp", r"^remote\..*\.url$") or ""
    shelf = home_folder("cache", "git", manifest.digest(os.fsencode(folder)))
    made = shelf / manifest.digest(os.fsencode(repr([2, home, head, branch, tags, changes, remotes])))
    if not made.exists():
        for old in shelf.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if old.stat().st_mtime < time.time() - 86400:
                    shutil.rmtree(old, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=shelf) as scratch, contextlib.suppress(OSError):
            _write(folder, Path(scratch, "git"), head, branch, tags, changes, remotes)
            Path(scratch, "git").rename(made)
    if not made.exists():
        return None
    os.utime(made)
    return made


def entries(made: Path, prefix: str) -> Iterator[Entry]:
    for path in (made, *sorted(made.rglob("*"))):
        name = Path(prefix, ".git", path.relative_to(made)).as_posix()
        if path.is_dir():
            yield Entry(name, "", 0, stat.S_IFDIR | 0o755, 0)
        else:
            yield Entry(name, manifest.digest(path.read_bytes()), path.stat().st_size, stat.S_IFREG | 0o644, 1)


def _write(folder: Path, target: Path, head: str, branch: str, tags: str, changes: str, remotes: str) -> None:
    def ask(*words: str, feed: Iterable[str] = ()) -> list[str]:
        return (git(folder, *words, feed=(f"{line}\n" for line in feed)) or "").splitlines()

    refs = {name: value for value, _, name in (line.split(" ") for line in tags.splitlines())}
    tagged = {line.split(" ")[1] or line.split(" ")[0] for line in tags.splitlines()}
    commits = {head, *tagged, *(_since_last_tag(folder, head) if tags else ())}
    # A commit is cut off from all its parents unless all of them come too.
    parents = [line.split() for line in ask("log", "--no-walk", "--stdin", "--format=%H %P", feed=commits)]
    shallow = [commit for commit, *before in parents if not before or not commits.issuperset(before)]
    top, *own = ask("rev-parse", "HEAD^{tree}")[0], *ask("rev-parse", "--verify", "--quiet", "HEAD:./")
    trees = [line.split()[2] for line in ask("ls-tree", "-r", "-d", "--full-tree", *own) if line.startswith("04")]
    fields = changes.split("\0")
    before = [each.split()[2] for each in fields[:-1:2] if each.startswith((":10", ":12"))]
    sizes = map(str.split, ask("cat-file", "--batch-check=%(objectname) %(objectsize)", feed=before))
    texts = [name for name, size in sizes if size.isdigit() and int(size) <= MAX_CHANGED_BYTES]

    (target / "objects/pack").mkdir(parents=True)
    (target / "refs").mkdir()
    objects = sorted({*commits, *refs.values(), top, *own, *trees, *texts})
    if not ask("pack-objects", "--quiet", "--threads=1", str(target / "objects/pack/pack"), feed=objects):
        raise OSError("git could not pack them")
    refs |= {branch: head} if branch != "HEAD" else {}
    files = {
        "HEAD": head if branch == "HEAD" else f"ref: {branch}",
        "shallow": "\n".join(sorted(shallow)),
        "config": _config(head, remotes),
    }
    for name, text in files.items():
        (target / name).write_bytes(os.fsencode(text + "\n"))

    def there(*words: str, feed: Iterable[str] = ()) -> str:
        return git(folder, f"--git-dir={target}", "--work-tree=.", *words, feed=feed) or ""

    # On the node the workload's folder is the top, so its tree stands in for the commit's.
    if (tree := own[0] if own else there("mktree").strip()) != top:
        refs[f"refs/replace/{top}"] = tree
    (target / "packed-refs").write_bytes(os.fsencode("".join(f"{refs[name]} {name}\n" for name in sorted(refs))))
    # What is unchanged here counts as unchanged there, be it an input, a link that stays home or a file of Git LFS.
    there("read-tree", tree)
    unchanged = set(there("ls-files", "-z").split("\0")) - {"", *fields[1::2]}
    there("update-index", "--assume-unchanged", "-z", "--stdin", feed=(f"{path}\0" for path in unchanged))
    staged = [f"{path}\0" for kind, path in zip(fields[::2], fields[1::2], strict=False) if kind.endswith("A")]
    if staged:
        there("update-index", "--add", "--info-only", "-z", "--stdin", feed=staged)
        there("hash-object", "-w", "--stdin-paths", feed=_small(folder, staged))


def _small(folder: Path, paths: list[str]) -> Iterator[str]:
    """Those of the staged files whose text goes into the `.git`."""
    for path in (each.rstrip("\0") for each in paths):
        file = folder / path
        is_small = file.is_file() and file.stat().st_size <= MAX_CHANGED_BYTES
        if is_small and not credentials.is_secret_file(path, file.read_bytes()):
            yield f"{path}\n"


def _since_last_tag(folder: Path, head: str) -> set[str]:
    """`git describe` counts them. Where a merged branch began before the tag, the count needs those up to there too."""
    nearest = {(git(folder, "describe", "--abbrev=0", *words) or "").strip() for words in _DESCRIBED} - {""}
    ends, found = [f"refs/tags/{name}" for name in nearest], set[str]()
    while ends and len(found) < MAX_COMMITS:
        if not (base := (git(folder, "merge-base", "--octopus", head, *ends[:1000]) or "").strip()):
            break
        lines = (git(folder, "rev-list", "--boundary", f"--max-count={MAX_COMMITS}", head, f"^{base}") or "").split()
        found = {line.lstrip("-") for line in lines}
        earlier = [line[1:] for line in lines if line.startswith("-") and line[1:] != base]
        ends = earlier and [base, *earlier] if {base, *earlier} != {*ends} else []
    return found


def _config(head: str, remotes: str) -> str:
    lines = ["[core]", "repositoryformatversion = 0"]
    if len(head) > 40:
        lines = ["[core]", "repositoryformatversion = 1", "[extensions]", "objectformat = sha256"]
    for name, address in re.findall(r'(?m)^remote\.([^\s"\\]+)\.url ([^"\\\n]+)$', remotes):
        public = re.sub(r"(?<=://)(?!git@[^@]*$).*@|[?#].*", "", address)
        lines += [f'[remote "{name}"]', f'url = "{public}"']
    return "\n".join(lines)
