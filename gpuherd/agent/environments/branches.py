"""Hold each `git+URL@branch` of a recipe to the commit that the branch names now, so that a push means a new build."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path
from typing import TypedDict

from ..files.choices import Choices
from ..protocol import manifest
from ..protocol.records import Recipe
from ..system import disk

_ADDRESS = re.compile(r"git\+(?P<repository>\w+://[^/\s]*/[^@#\s]+)(?:@(?P<revision>[^#\s]+))?")
_PATIENCE = 20


class Heads(TypedDict, total=False):
    """What one address has led to. A tag is taken to stay where it is."""

    latest: str
    is_tag: bool


def pin(recipe: Recipe, choices: Choices) -> Recipe:
    """All jobs, nodes and attempts of a deploy get the same commits."""

    def pinned(found: re.Match[str]) -> str:
        commit = _commit(choices, found["repository"], found["revision"] or "HEAD")
        return f"git+{found['repository']}@{commit}" if commit else found[0]

    if recipe["kind"] == "project" and recipe["locked"]:
        return recipe
    recipe = recipe.copy()
    for key in ("lines", "constraints"):
        if key in recipe:
            recipe[key] = [_ADDRESS.sub(pinned, line) for line in recipe[key]]
    return recipe


def _commit(choices: Choices, repository: str, revision: str) -> str:
    """Empty if the revision is no branch, or nothing is known of it."""
    if re.fullmatch("[0-9a-f]{7,64}", revision):
        return ""
    source = manifest.digest(os.fsencode(f"{repository}@{revision}"))
    if chosen := choices.chosen(source):
        return chosen
    present = _present_commit(choices.root / "branches" / f"{source}.json", repository, revision)
    return choices.settle(source, present) if present else ""


def _present_commit(record: Path, repository: str, revision: str) -> str:
    with disk.locked(record.with_suffix(".lock")):
        heads = disk.read_record(record, Heads)
        if heads.get("is_tag"):
            return ""
        refs = _ask(repository, revision)
        if refs is None and "latest" in heads:
            shown = re.sub("://[^/]*@", "://", repository)
            print(f"Warning: {shown} cannot be reached, so the job gets commit {heads['latest']}.", flush=True)
        elif refs and f"refs/tags/{revision}" in refs:
            heads = Heads(is_tag=True)
        elif refs and (commit := refs.get(f"refs/heads/{revision}") or refs.get(revision)):
            heads["latest"] = commit
        else:
            return ""  # The installer says what is wrong.
        disk.write_json(record, heads)
    return heads.get("latest", "")


def _ask(repository: str, revision: str) -> dict[str, str] | None:
    """The commits of the references with that name. None if the repository does not answer."""
    command = ["git", "ls-remote", "--", os.path.expandvars(repository), revision]
    try:
        said = subprocess.run(
            command,
            env={"GIT_TERMINAL_PROMPT": "0", **os.environ},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=_PATIENCE,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return {name: commit for commit, name in map(str.split, os.fsdecode(said.stdout).splitlines())}
