"""The folder `runs/` itself: it is private, keeps itself out of git, and has a link to the newest job."""

import os
import re
from contextlib import suppress
from pathlib import Path

from gpuherd.agent.system import disk

LATEST = "latest"
_JOB_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}(-\d+)?")
# Not `*`, since TensorBoard's own default is runs/ too, and some people commit what they have there.
_GITIGNORE = """\
# Written by gpuherd, for its own files in this folder.
/20??????-??????-*
/workspace-*
/compare.*
/latest
/.latest*
/.gitignore
"""


def private_folder(runs: Path, name: str) -> Path:
    """A folder in runs/ that only its owner can enter, unless the owner has opened it to others since."""
    runs.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError), (runs / ".gitignore").open("x") as rules:
        rules.write(_GITIGNORE)
    (runs / name).mkdir(mode=0o700, exist_ok=True)
    return runs / name


def _age_order(runs: Path, job: str) -> tuple[float, int, str]:
    """The runs of a sweep are submitted together, and their ids end in a rising number."""
    submitted = disk.read_json(runs / job / "job.json").get("submitted")
    return submitted if isinstance(submitted, int | float) else 0, len(job), job


def link_if_newest(runs: Path, job: str) -> None:
    """Point `runs/latest` at a job whose `job.json` is there, unless it leads to a newer one.

    Something of the user's own by that name is left alone, and so is a file system without links.
    """
    link, draft = runs / LATEST, runs / ".latest"
    with suppress(OSError), disk.locked(runs / ".latest.lock"):
        if os.path.lexists(link):
            present = os.readlink(link)
            if not _JOB_ID.fullmatch(present) or _age_order(runs, present) >= _age_order(runs, job):
                return
        draft.unlink(missing_ok=True)
        draft.symlink_to(job)
        os.replace(draft, link)
