"""Well-known causes of a failed script, read from the end of its log and from the files that it was given."""

from __future__ import annotations

import contextlib
import itertools
import os
import posixpath
import re
import shlex
import shutil
import signal
import stat
from pathlib import Path, PurePosixPath
from typing import Sequence

from ..environments import login
from ..protocol.advice import fab
from ..protocol.errors import DISK_FULL, HerdError
from ..system import disk

_CRLF = HerdError("", "A script may have Windows line endings. Save it with LF alone.", "line-endings")
_BY_MESSAGE = {
    "CUDA out of memory": HerdError(
        "The GPU ran out of memory.", "Lower the batch size, or use a larger GPU.", "gpu-memory"
    ),
    r"\\r['\u2019]|\^M: bad interpreter|required file not found|\r: (invalid option|No such file)": _CRLF,
    r"Permission denied\W.*/inputs/[0-9a-f]{32}\.|/inputs/[0-9a-f]{32}\.[0-9a-f]{8}/.*Permission denied": HerdError(
        "The files of a large input are shared between jobs, and so are read-only.",
        "Have the script save to $OUTPUT_DIR, or delete the file before it writes one of that name.",
        "read-only",
    ),
    r"Permission denied\W.*/envs/[0-9a-f]{16}/|/envs/[0-9a-f]{16}/.*Permission denied": HerdError(
        "The files of a large environment are shared between jobs, and so are read-only.",
        "Patch packages in `setup` in workload.yaml.",
        "read-only",
    ),
    r"(?m)^(bdb\.)?BdbQuit$|^(\(Pdb\)|ipdb>) *\s*\Z": HerdError(
        "It stopped at a breakpoint, and a job has no keyboard.",
        f"Take the breakpoint out. Or run the script by hand, in the job's shell: {fab('ssh', job=True)}",
        "breakpoint",
    ),
    r"Python\.h: No such file": HerdError(
        "The node's Python has no headers.", "Install python3-dev there, or use an environment.yml.", "environment"
    ),
    "No module named 'pkg_resources'": HerdError(
        "setuptools no longer has pkg_resources.", "Add setuptools<81 to the dependencies.", "environment"
    ),
    r"`num_nodes=\d+` in Lightning": HerdError(
        "", "Give the Trainer num_nodes=$NUM_NODES, or put `nodes: 1` in workload.yaml.", "launcher"
    ),
    "coordinator_address should be defined": HerdError(
        "JAX was not told where the job's nodes meet.",
        "Write: jax.distributed.initialize(os.path.expandvars('$MASTER_ADDR:$MASTER_PORT'), "
        "int(os.environ['NUM_NODES']), int(os.environ['NODE_RANK']))",
        "launcher",
    ),
    r"(/bin/activate|/conda\.sh): No such file": HerdError(
        "The script activates an environment of your machine's.", "Take that line out: the job has its own.", "activate"
    ),
    "fatal: not a git repository": HerdError(
        "The workload's folder is in no git repository that has a commit.", "Commit it once.", "git"
    ),
    r"fatal: (unable to read|bad object|ambiguous argument '\S+[~^])": HerdError(
        "The git history stays home.", "The node knows the commit, branch, tags and changes, but no more.", "git"
    ),
}
_NO_DATA = re.compile(
    r"(?i)num_samples|\bempty|\bno (\w+ ){0,2}(files?|data|images|objects|samples)|not? ?found|no such file|find any"
    r"|not exist|at least one|IndexError|ZeroDivision|StopIteration|AssertionError|non-empty"
)
_BAD_DATA = re.compile(r"invalid load key, 'v'|[Hh]eader ?[Tt]oo ?[Ll]arge|git-lfs|Unsupported operand 118")
_NEVER_NEEDED = re.compile(r"(^|/)(__pycache__|\.\w*cache|\.?venv|runs|wandb|build|dist|.*\.(egg-info|pyc))$")
_PRIVATE = re.compile(r"(?i)secret|credential|token\b|key|passw")
_SOURCES = (".py", ".sh", ".bash", ".yaml", ".yml", ".json", ".toml", ".cfg", ".gin")
_LISTS_OF_PACKAGES = ("environment*.y*ml", "requirements*.txt", "Pipfile")
_MOST_FILES, _MOST_INPUTS = 20_000, 6


def is_echo(last_words: bytes) -> bool:
    """Whether this is what a rank prints when another one has died."""
    return bool(re.search(rb"Connection (reset|closed) by (remote )?peer|DistNetworkError|ncclRemoteError", last_words))


def diagnose(
    code: int,
    last_words: bytes,
    disk_full: bool,
    ignored: Sequence[str],
    folder: Path | None = None,
    command: str = "",
    in_container: bool = False,
) -> HerdError:
    """The likely cause of a failed script.

    The cause and the remedy may be empty. `ignored` are the paths that git's rules kept at home.
    """
    said = os.fsdecode(last_words)
    if disk_full or "No space left on device" in said:
        return DISK_FULL
    for pattern, known in _BY_MESSAGE.items():
        if re.search(pattern, said):
            return known
    if code == 128 + signal.SIGKILL:
        return HerdError("", "That is SIGKILL, which most often means that the node ran out of memory.", "killed")
    found = _named_in_log(said, ignored, folder)
    if not found and folder:
        found = _missing_module(said, folder, in_container) or _in_files(said, ignored, folder, command)
    if not found and in_container and code in (126, 127):
        remedy = "The script runs as you, without the image's ENTRYPOINT or .bashrc. Activate its environment in `run`"
        found = HerdError("", f"{remedy}, and install nothing under /root.", "container")
    if not found and folder and not in_container:
        found = _missing_command(said, folder)
    return found or HerdError("", "", "script")


def _mentions(text: str, path: str) -> bool:
    return bool(re.search(rf"(?<![\w.-]){re.escape(path)}(?![\w.-])", text))


def _stayed_home(paths: Sequence[str], sure: bool = True) -> HerdError:
    names, several = ", ".join(paths), len(paths) > 1
    them = "them" if several else "it"
    cause = f"{names} {'were' if several else 'was'} not sent, since git ignores {them}."
    inputs = (f"--input NAME{number if several else ''}={shlex.quote(path)}" for number, path in enumerate(paths, 1))
    return HerdError(
        cause if sure else f"It may need {names}, which git ignores.",
        f"Send {them} with: {' '.join(inputs)}",
        "ignored-file",
    )


def _holds_code(folder: Path) -> bool:
    return any(path.endswith((".py", ".sh")) for path, _ in itertools.islice(disk.walk(folder), _MOST_FILES))


def _with_its_like(path: str, ignored: Sequence[str], folder: Path | None) -> list[str]:
    """What to send so that the next job does not fail on the next file.

    That is the topmost folder of data that holds `path` and more, or else the files of its kind beside it.
    """
    for above in reversed(PurePosixPath(path).parents):
        has_more = any(each != path and each.startswith(f"{above}/") for each in ignored)
        if has_more and folder and not _holds_code(folder / above):
            return [str(above)]
    kind = posixpath.dirname(path), posixpath.splitext(path)[1]
    like = (each for each in ignored if kind[1] and (posixpath.dirname(each), posixpath.splitext(each)[1]) == kind)
    return list(dict.fromkeys([path, *itertools.filterfalse(_PRIVATE.search, like)]))[:_MOST_INPUTS]


def _named_in_log(said: str, ignored: Sequence[str], folder: Path | None) -> HerdError | None:
    for line in re.findall(".*(?:No such file|FileNotFound|does not exist).*", said):
        for path in ignored:
            if _mentions(line, path):
                return _stayed_home(_with_its_like(path, ignored, folder))
    for module in re.findall(r"No module named '([\w.]+)'|cannot import name '(\w+)'", said)[-1:]:
        stem = re.escape("".join(module).replace(".", "/"))
        for path in ignored:
            if re.search(rf"(^|/){stem}(\.py|\.[\w.-]*(so|pyd))?$", path):
                remedy = "Make it on the node with `setup` in workload.yaml, or take it out of .gitignore."
                return HerdError(_stayed_home([path]).cause, remedy, "ignored-file")
    return None


def _missing_module(said: str, folder: Path, in_container: bool) -> HerdError | None:
    for name in re.findall(r"No module named '(\w+)'", said)[-1:]:
        if any(path.exists() for top in (folder, folder / "src") for path in (top / name, top / f"{name}.py")):
            installable = (folder / "setup.py").exists() or (folder / "pyproject.toml").exists()
            remedy = "`setup: pip install -e .`" if installable else "`vars: {PYTHONPATH: .:src}`"
            return HerdError(
                f"{name} is in the workload, but not installed.", f"Add {remedy} to workload.yaml.", "module"
            )
        if name not in re.findall(r"[Ww]arn.*No module named '(\w+)'", said):
            return HerdError("", _how_to_install(name, folder, in_container), "module")
    return None


def _how_to_install(module: str, folder: Path, in_container: bool) -> str:
    package = f"the package that has {module}"
    if in_container:
        return f"Add {package} to the image."
    files = [path.name for pattern in _LISTS_OF_PACKAGES for path in sorted(folder.glob(pattern))]
    with contextlib.suppress(OSError):
        if re.search(rb"(?m)^\s*\[(project|tool\.poetry)\b", (folder / "pyproject.toml").read_bytes()):
            return (
                f"Add {package} to {' or '.join([*files, 'pyproject.toml'])}. If it is in an extra or a group, "
                "choose that: `environment: {pyproject: pyproject.toml, extras: [NAME]}`."
            )
    files = files or [path.name for path in folder.glob("setup.py")]
    if files:
        return f"Add {package} to {' or '.join(files)}."
    return f"Write a requirements.txt in the workload's folder, with {package} and all others that the code imports."


def _in_files(said: str, ignored: Sequence[str], folder: Path, command: str) -> HerdError | None:
    """What the scripts and settings name, and arrived wrong or not at all."""
    texts, pointers = {"": command}, []
    for count, (path, status) in enumerate(disk.walk(folder, lambda path: path != ".git")):
        if count > _MOST_FILES:
            break
        source = path.endswith(_SOURCES) and status.st_size < 1 << 18
        if (source or 100 < status.st_size < 300) and (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            with contextlib.suppress(OSError), (folder / path).open("rb") as file:
                text = os.fsdecode(file.read(1 << 18))
                if text.startswith("version https://git-lfs"):
                    pointers.append(path)
                elif source:
                    texts[path] = text
    everything = "\n".join([said, *texts.values()])
    for path, text in texts.items():
        if (
            path.endswith((".sh", ".bash"))
            and "\r\n" in text
            and _mentions(f"{command} {said}", posixpath.basename(path))
        ):
            return HerdError(f"{path} has Windows line endings.", "Save it with LF alone.", _CRLF.code)
    named = [path for path in pointers if _mentions(everything, posixpath.basename(path))]
    if named or (_BAD_DATA.search(said) and (pointers or "'v'" in said)):
        what = next(iter(named or pointers), "A file")
        return HerdError(f"{what} is a Git LFS pointer, not the file itself.", "Run here: git lfs pull", "lfs-pointer")
    for path in ignored if _NO_DATA.search(said[-2000:]) else ():
        name = re.escape(path)
        as_a_path = rf"""(?<![\w.-])({name}/|(?<=["'/=]){name}(?![\w.-]))"""
        by_pattern = "." in path and f"*.{path.rpartition('.')[2]}" in everything
        if not _NEVER_NEEDED.search(path) and (by_pattern or re.search(as_a_path, everything)):
            whole = posixpath.dirname(path) if by_pattern else ""
            return _stayed_home([whole] if whole else _with_its_like(path, ignored, folder), sure=False)
    return None


def _missing_command(said: str, folder: Path) -> HerdError | None:
    missing = re.findall(r"([\w.+-]+): (?:command )?not found|No such file or directory: '([\w+-]+)'", said)
    for name in map("".join, missing[-1:]):
        with contextlib.suppress(HerdError):
            there = login.variables(folder.parent, patience=5)
            if f"BASH_FUNC_{name}%%" in there or shutil.which(name, path=there.get("PATH", "")):
                return HerdError(
                    f"Only your login on the node has {name}.", "Add `login: true` to workload.yaml.", "login"
                )
    return None
