"""A script's arguments: those after `--`, and the values whose names make them overrides for Hydra. Pure functions."""

from __future__ import annotations

import re
import shlex
from typing import Collection, Mapping, Sequence

from .errors import WorkloadError

_OVERRIDE = re.compile(r"\+{1,2}[\w./@-]+|[A-Za-z_][\w-]*([./@][\w-]+)+", re.ASCII)
_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_]\w*)\}", re.ASCII)
_OPTION = re.compile(r"--?[A-Za-z_][^=]*")
_SETTING = re.compile(r"[+~]*[\w./@-]+(?==)")
# What a shell does not read as syntax: an escaped character, quoted text and a comment.
_INERT = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<![^\s;])#[^\n]*""", re.DOTALL)
_PARAMETER = re.compile(r"\$\{?[@*1-9]")
_NO_COMMAND_LAST = re.compile(r"(?:^|[\n;&])\s*(?:done|fi|esac|wait|[)}])(?:\s*\d?>.*)?$|&$|(?<!<)<<(?!<)")


def is_override(name: str) -> bool:
    """Whether a value of this name is passed as the argument `name=value`, and not as a variable."""
    return bool(_OVERRIDE.fullmatch(name))


def variables(values: Mapping[str, str]) -> dict[str, str]:
    """The values that go into the script's environment."""
    return {name: value for name, value in values.items() if not is_override(name)}


def with_overrides(args: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """The arguments, followed by the overrides among the values. Each takes the place of an argument of its name."""
    overrides = {name: value for name, value in values.items() if is_override(name)}
    kept = [word for word in args if word.partition("=")[0] not in overrides or "=" not in word]
    return [*kept, *(f"{name}={value}" for name, value in overrides.items())]


def placeholders(args: Sequence[str]) -> set[str]:
    """The names in braces."""
    return {name for word in args for name in _PLACEHOLDER.findall(word)}


def filled_in(args: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """With each `{NAME}` as that variable's value. Braces around anything else are the argument's own."""
    return [_PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), word) for word in args]


def _groups(args: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each option with the words that follow it, and each `name=value`, by its name. Any others have no name."""
    groups: list[tuple[str, list[str]]] = []
    takes_more = awaits_value = False
    for word in args:
        if option := _OPTION.match(word):
            groups.append((option[0], [word]))
            takes_more = awaits_value = option[0] == word
            continue
        if (setting := _SETTING.match(word)) and not awaits_value:
            groups.append((setting[0], [word]))
            takes_more = False
        elif takes_more:
            groups[-1][1].append(word)
        else:
            groups.append(("", [word]))
        awaits_value = False
    return groups


def changed(args: Sequence[str], changes: Sequence[str]) -> list[str]:
    """The arguments, with each option that `changes` names replaced in its place, and the new ones at the end."""
    new: dict[str, list[str]] = {}
    for name, words in _groups(changes):
        new.setdefault(name, []).extend(words)
    named, result = set(new), []
    for name, words in _groups(args):
        result += new.pop(name, []) if name in named else words
    return [*new.pop("", []), *result, *(word for words in new.values() for word in words)]


def by_name(args: Sequence[str]) -> dict[str, str]:
    """For a table: the value of each option, `on` for one that has none, and any other words under `args`."""
    found: dict[str, list[str]] = {}
    for name, words in _groups(args):
        if not name:
            value = words
        elif words[0] == name:
            value = words[1:] or ["on"]
        else:
            value = [words[0][len(name) + 1 :]]
        found.setdefault(name or "args", []).extend(value)
    return {name: " ".join(words) for name, words in found.items()}


def script_with(script: str, args: Sequence[str], names: Collection[str] = ()) -> str:
    """A bash script that has these arguments, with its lines where they were. `names` may stand in braces."""
    if not args:
        return script
    return f"set -- {' '.join(_quoted(word, names) for word in args)}; {_taking_arguments(script)}"


def _quoted(word: str, names: Collection[str]) -> str:
    parts = _PLACEHOLDER.split(word)
    quoted = shlex.quote(parts[0])
    for name, text in zip(parts[1::2], parts[2::2]):
        quoted += f'"${name}"' if name in names else shlex.quote(f"{{{name}}}")
        quoted += shlex.quote(text) if text else ""
    return quoted


def syntax_of(script: str) -> str:
    """A bash script with each character of quoted text as an `x`, and each of a comment as a space."""

    def blank(found: re.Match[str]) -> str:
        return (" " if found[0].startswith(("#", "\\\n")) else "x") * len(found[0])

    return _INERT.sub(blank, script)


def _taking_arguments(script: str) -> str:
    """The script, with `"$@"` added to its last command unless it uses its arguments. `| tee FILE` is no command."""
    expanded = _INERT.sub(lambda found: found[0] if found[0].startswith('"') else " ", script)
    if _PARAMETER.search(expanded):
        return script
    syntax = syntax_of(script).rstrip("; \t\r\n")
    if _NO_COMMAND_LAST.search(syntax):
        raise WorkloadError(
            "`run` does not end in a plain command, so there is none to add the arguments to.",
            'Write "$@" in it where they go, as in: python train.py "$@"',
        )
    end = len(re.sub(r"\s*\|&?\s*tee\b[^|;&\n]*$", "", syntax))
    return f'{script[:end]} "$@"{script[end:]}'
