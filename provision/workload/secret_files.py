"""A job's `.env` and key files are kept nowhere, so a later run of its code takes them from this machine again."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.errors import JobError
from gpuherd.agent.protocol.manifest import Entry, Manifest

from .scan import Tree


def blanked(entry: Entry) -> Entry:
    """The entry as others may see it. A guess at a secret could be checked against its digest."""
    return entry._replace(content="", size=0) if entry.is_secret else entry


def renewed(tree: Tree, places: Sequence[Path], remedy: str) -> Tree:
    """The tree with each secret file as it now is in the first of `places` that has it."""
    found: dict[str, Path] = {}

    def renew(entry: Entry) -> Entry:
        file = next((place / entry.path for place in places if (place / entry.path).is_file()), None)
        if file is None:
            raise JobError(f"The job had {entry.path}, which holds secrets and so was not kept.", remedy, "secrets")
        found[entry.path], content = file, file.read_bytes()
        return entry._replace(content=manifest.digest(content), size=len(content))

    entries = [renew(entry) if entry.is_secret else entry for entry in tree.entries]
    return replace(tree, entries=Manifest(manifest.pack(entries)), elsewhere=found) if found else tree
