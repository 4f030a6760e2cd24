"""Find a job in whichever of the project's stacks has its latest turn, to resume it here or to read its outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from gpuherd.agent.protocol.errors import HerdError, JobError
from gpuherd.agent.protocol.records import JobRecord
from gpuherd.core import history
from gpuherd.core.errors import explained

from ..cluster.destroyed import open_cluster, remember
from ..cluster.nodes import Nodes
from ..cluster.parallel import side_by_side
from ..cluster.stack import NoCluster, NoStack
from ..progress import QUIET
from ..results import download
from . import find


class Located(NamedTuple):
    job: JobRecord
    stack: str
    """The other stack that has its latest turn. Empty for this one."""


def locate(cluster: Nodes, known: list[JobRecord], word: str) -> Located:
    """The job that `word` names. `known` are jobs of the stack of `cluster`.

    The other stacks are asked only for a job that this one does not know, or that has gone on elsewhere.
    """
    try:
        job, stack = find.pick(known, word), ""
    except JobError:
        if not word:
            raise
        job, stack = _search(cluster, known, word)
    return Located(job, moved_to(cluster, job) or stack)


@contextmanager
def opened(cluster: Nodes, located: Located) -> Iterator[tuple[Nodes, JobRecord]]:
    """The cluster to ask for a job's files, and the job's record there."""
    job, stack = located
    if not stack:
        yield cluster, job
        return
    with explained(stack):
        origin = open_cluster(replace(cluster.stack, given=stack))
    with origin:
        with explained(stack):
            job = find.pick(find.records(origin, ids=[job["id"]]), job["id"])
        yield origin, job


def moved_to(cluster: Nodes, job: JobRecord) -> str:
    """The other stack in which a job has gone on, by the word of runs/. Empty if there is none."""
    later = download.later_cluster(job, cluster.stack.runs)
    known = history.recall(later) if later else None
    return known.stack if known and known.stack != remember(cluster).stack else ""


def _search(cluster: Nodes, known: list[JobRecord], word: str) -> tuple[JobRecord, str]:
    """The job, and the name of its stack."""

    def jobs_of(name: str) -> list[JobRecord]:
        with open_cluster(replace(cluster.stack, given=name, sink=QUIET)) as other:
            return find.records(other)

    own = remember(cluster)
    removed = [each.stack for each in history.of_stack(own.project, "", cluster.stack.folder)]
    listed = [name.rpartition("/")[2] for name in cluster.stack.names()]
    names = sorted({*listed, *removed} - {own.stack})
    found = [(job, "") for job in known]
    for name, answer in zip(names, side_by_side(jobs_of, names), strict=True):
        if not isinstance(answer, HerdError):
            found += [(job, name) for job in answer]
        elif not isinstance(answer, NoCluster | NoStack):
            cluster.sink.warn(f"The stack {name} could not be asked for the job. {answer.cause}")
    latest = {job["id"]: (job, name) for job, name in sorted(found, key=lambda each: each[0].get("queued", 0))}
    return latest[find.pick([job for job, _ in latest.values()], word)["id"]]
