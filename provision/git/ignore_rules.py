"""Read git's ignore rules on a machine where git is missing, or will not answer."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from gpuherd.agent.files.checkout import is_cache

Rules = list[tuple[Path, GitIgnoreSpec]]
"""Each file's patterns and the folder that they start from. A later one overrules an earlier one."""


def ignored_in(folder: Path) -> set[str]:
    """The paths that the rules name. Only git knows which of them are tracked all the same, so those are among them."""
    top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder)
    rules = _read(top, _users_file()) + _read(top, top / ".git/info/exclude")
    for above in reversed(folder.parents):
        if above.is_relative_to(top):
            rules += _read(above, above / ".gitignore")
    if folder != top and _is_named(folder, True, rules):  # Then it is no part of that repository.
        rules = _read(folder, _users_file())
    return {path.relative_to(folder).as_posix() for path in _named_below(folder, rules)}


def _users_file() -> Path:
    """The rules for all of the user's repositories."""
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "git"
    text = _text(settings / "config") + _text(Path("~/.gitconfig").expanduser())
    named = re.findall(r'(?im)^\s*excludesfile\s*=\s*"?([^"\r\n]*[^"\s])', text)
    return Path(named[-1]).expanduser() if named else settings / "ignore"


def _text(file: Path) -> str:
    return file.read_text("utf-8-sig", "surrogateescape") + "\n" if file.is_file() else ""


def _read(base: Path, file: Path) -> Rules:
    return [(base, GitIgnoreSpec.from_lines(_text(file).splitlines()))] if file.is_file() else []


def _is_named(path: Path, is_folder: bool, rules: Rules) -> bool:
    for base, patterns in reversed(rules):
        verdict = patterns.check_file(path.relative_to(base).as_posix() + ("/" if is_folder else "")).include
        if verdict is not None:
            return verdict
    return False


def _named_below(folder: Path, rules: Rules) -> Iterator[Path]:
    rules = rules + _read(folder, folder / ".gitignore")
    for path in folder.iterdir():
        is_folder = path.is_dir() and not path.is_symlink()
        if _is_named(path, is_folder, rules):
            yield path
        elif is_folder and path.name != ".git" and not is_cache(str(path)):
            yield from _named_below(path, rules)
