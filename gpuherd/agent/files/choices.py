"""The version that a deploy has of each source that can change: a web input, or a git branch.

Whichever job comes first chooses. All the deploy's other jobs, nodes and attempts get the same.
"""

from __future__ import annotations

import os
from pathlib import Path

from ..protocol import manifest
from ..system import disk
from .blobs import Blobs


class Choices:
    """Those that this node knows of. With no `deploy`, as for a build or a notebook, nothing is kept."""

    def __init__(self, root: Path, deploy: str = "") -> None:
        self.root, self.deploy = root, deploy

    def _note(self, source: str) -> Path:
        return self.root / "choices" / f"{manifest.digest(os.fsencode(f'{self.deploy} {source}'))}.json"

    def chosen(self, source: str) -> str:
        """Empty if no job has chosen yet."""
        return str(disk.read_json(self._note(source)).get("chosen", ""))

    def settle(self, source: str, version: str, download: Blobs | None = None) -> str:
        """Choose this version, unless another job has been quicker. Returns the one that holds.

        `download` has its files, if they cannot be had from the source once that has changed.
        """
        if not self.deploy:
            return version
        with disk.locked(self.root / "choices" / "lock"):
            if not self.chosen(source):
                disk.write_json(self._note(source), {"version": 1, "chosen": version})
            return self.chosen(source)

    def gather(self, source: str, version: str, download: Blobs) -> None:
        """Get that version's files from whoever else has them. Where all jobs share this node's disk, nobody does."""
