"""The batch script that gpuherd writes for a job. Pure functions."""

from __future__ import annotations

import os
import re
import shlex
import sys
from pathlib import Path
from typing import Mapping


def as_words(options: Mapping[str, str]) -> list[str]:
    return [f"--{name}={value}" if value else f"--{name}" for name, value in options.items()]


def agent_command(module: str, function: str = "main") -> list[str]:
    """For Python, to run a function of a module of this folder with the words that follow."""
    call = f"from {__package__}.{module} import {function}; {function}(*sys.argv[2:])"
    code = f"import sys; sys.path.insert(0, sys.argv[1]); {call}"
    return ["-Xutf8", "-ISc", code, str(Path(__file__).parents[2])]


def script(options: Mapping[str, str], notes: str, module: str, *words: str) -> bytes:
    """The options are given to sbatch as arguments too, since SBATCH_* variables would win over these lines."""
    directives = [f"#SBATCH {_quoted(word)}" for word in as_words(options)]
    comments = [f"#  {line}".rstrip() for line in notes.splitlines()]
    *python, agent = agent_command(module)
    body = [
        "trap '' USR1",
        f"agent={shlex.quote(agent)} python={shlex.quote(sys.executable)}",
        '[ -x "$python" ] || python=python3',
        "# A new folder can take a minute to show on this node.",
        'for _ in {1..90}; do [ -d "$agent" ] && break; sleep 1; ls "${agent%/*}" >/dev/null 2>&1; done',
        f'exec "$python" {shlex.join(python)} "$agent" {shlex.join(words)} "$@"',
    ]
    return os.fsencode("\n".join(["#!/bin/bash", *directives, "", *comments, "", *body, ""]))


def _quoted(word: str) -> str:
    """As sbatch reads a directive."""
    name, equals, value = word.partition("=")
    escaped = re.sub(r'(["\\])', r"\\\1", value)
    return word if re.fullmatch(r"[\w@%+=:,./-]*", value) else f'{name}{equals}"{escaped}"'
