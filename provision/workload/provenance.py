"""Where a job's result comes from: the git commit, and digests of its code and inputs."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.records import Experiment, GitState

from ..git import repository
from . import slurm_lines
from .definition import Workload
from .package import Package


def describe(workload: Workload, package: Package) -> Experiment:
    # A web address says nothing of its content. The key of an S3 input covers each object's ETag.
    known = {name for name, place in workload.inputs.items() if place.startswith(("/", "s3://"))}
    found: Experiment = {
        "name": workload.job_name or None,
        "git": git_state(workload.folder),
        "code_digest": code_digest(package.code.entries),
        "input_digests": {name: each.source["key"] if name in known else None for name, each in package.inputs.items()},
        "workload_file": workload.file,
        "own_command": workload.own_command,
        "metrics": workload.metrics,
        "leave": list(workload.leave),
        "rank_by": workload.rank_by,
        "slurm_calls": slurm_lines.calls(workload),
    }
    if workload.batch_script:
        found["batch_script"] = workload.batch_script
    return found


def code_digest(entries: Iterable[manifest.Entry]) -> str:
    """A digest of names, contents and modes. Times and secrets are left out, so that two checkouts agree."""
    files = "".join(
        f"{path}\0{content}\0{mode}\0"
        for path, content, _, mode, _ in entries
        if content and mode != manifest.SECRET_MODE and "/.git/" not in f"/{path}"
    )
    return manifest.name_of(hashlib.sha256(os.fsencode(files)))


def git_state(folder: Path) -> GitState | None:
    """The folder's commit and branch.

    None outside a repository. Only changes within the folder make it dirty, new files among them.
    """
    if not repository.holds(folder):
        return None
    options = ("--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=normal", "--ignored=matching")
    try:
        said = repository.git(folder, "--no-optional-locks", "status", *options, "--", ".")
    except OSError:
        return None
    if said is None:
        return None
    lines = said.splitlines()
    if any(line == "! ./" or line.startswith("! ../") for line in lines):  # The repository ignores this folder.
        return None
    head = dict(line.split(" ", 2)[1:] for line in lines if line.startswith("# "))
    return {
        "commit": None if head["branch.oid"] == "(initial)" else head["branch.oid"],
        "branch": None if head["branch.head"] == "(detached)" else head["branch.head"],
        "dirty": any(line[0] not in "#!" for line in lines),
    }
