"""Find jobs, wherever they are recorded, and stop them."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from gpuherd.agent.protocol.damage import Damaged
from gpuherd.agent.protocol.errors import HerdError, JobError
from gpuherd.agent.protocol.records import FINAL, JobRecord
from gpuherd.core.errors import suggest

from ..cluster.nodes import Cluster
from ..cluster.parallel import all_or_raise
from ..results import stored

Job = TypeVar("Job", bound=JobRecord)
Answers = dict[str, list[JobRecord] | HerdError]
"""The jobs that each node knows, or why it did not say."""


def _ask(cluster: Cluster) -> Answers:
    """Ask the nodes for their jobs.

    The first node takes part in every job, so the others are asked only if it does not answer.
    """
    answers: Answers = {}
    for names in (cluster.names[:1], cluster.names[1:]):
        answers |= zip(names, cluster.attempt(lambda link: link.agent().records(), names), strict=True)
        if not isinstance(answers[cluster.names[0]], HerdError):
            break
    return answers


def _told(answers: Answers) -> dict[str, JobRecord]:
    return {job["id"]: job for told in reversed(answers.values()) if not isinstance(told, HerdError) for job in told}


def _placed(cluster: Cluster, job: JobRecord) -> JobRecord:
    """A job whose request is damaged may have been on any node."""
    return job if job["nodes"] else {**job, "nodes": cluster.names, "cluster": cluster.inventory.cluster}


def on_nodes(cluster: Cluster) -> list[JobRecord]:
    """Only what running nodes say, for when the store's word is too old."""
    answers = _ask(cluster)
    if all(isinstance(answer, HerdError) for answer in answers.values()):
        all_or_raise([answers[name] for name in cluster.running or cluster.names])
    return sorted(_told(answers).values(), key=lambda job: job["submitted"])


def merged(cluster: Cluster, answers: Answers) -> list[JobRecord]:
    """What the nodes said, and from the store the jobs that they did not mention."""
    told = _told(answers)
    silent = {name for name in cluster.running if isinstance(answers.get(name), HerdError)}
    found = [*(_placed(cluster, job) for job in told.values()), *stored.records(cluster, set(told), silent)]
    for job in found:
        if job.get("cause") == Damaged.code:
            cluster.warn_once(f"Little is known of job {job['id']}: {job['reason']} Its files can still be fetched.")
    return sorted(found, key=lambda job: job["submitted"])


def records(cluster: Cluster, trust_store: bool = False) -> list[JobRecord]:
    """All the stack's jobs, oldest first, whether or not their nodes still run or exist.

    When no node answers, an empty store is taken to mean that there are none only with `trust_store`.
    """
    answers = _ask(cluster)
    found, first = merged(cluster, answers), answers[cluster.names[0]]
    if isinstance(first, HerdError) and cluster.names[0] in cluster.running:
        believed = found or (trust_store and cluster.inventory.store)
        if not believed and all(isinstance(answer, HerdError) for answer in answers.values()):
            raise first
        cluster.sink.warn(
            f"{first.cause} This is what {'the other nodes know' if _told(answers) else 'the store has'}."
        )
    return found


def unfinished(known: Iterable[Job]) -> list[Job]:
    return [job for job in known if job["state"] not in FINAL]


def named(known: list[Job], name: str) -> list[Job]:
    """The jobs with this name. All of them if no name is given."""
    found = [job for job in known if name in ("", job.get("name"))]
    if name and not found:
        hint = suggest(name, {job["name"] or "" for job in known if "name" in job} - {""})
        raise JobError(f"No job is named {name!r}.", f"{hint} See: fab jobs".strip())
    return found


def differing(jobs: Sequence[JobRecord]) -> list[str]:
    """The variables whose values are not the same in all of these jobs."""
    names = dict.fromkeys(name for job in jobs for name in job["vars"])
    return [name for name in names if len({job["vars"].get(name) for job in jobs}) > 1]


def pick(known: list[Job], given: str = "") -> Job:
    """The job whose id starts or ends with `given`, or the latest so named; by default the running or latest one."""
    if not known:
        raise JobError("There are no jobs yet.", "Start one with: fab deploy WORKLOAD")
    if not given:
        return next((job for job in known if job["state"] == "running"), known[-1])
    word = given.rstrip("/").rpartition("/")[2]  # As the shell completes runs/JOB_ID/.
    matches = [job for job in known if job["id"].startswith(word) or job["id"].endswith(word)]
    matches = [job for job in known if job.get("name") == given][-1:] or matches
    if len(matches) > 1:
        raise JobError(f"{len(matches)} jobs match {given!r}.", "Give more of the id. See: fab jobs")
    if not matches:
        hint = suggest(word, [str(job.get("name") or job["id"]) for job in known[-5:]])
        raise JobError(f"There is no job {given!r}.", f"{hint} See: fab jobs")
    return matches[0]


def cancel(cluster: Cluster, ids: list[str], state: str = "cancelled", reason: str = "") -> None:
    """End jobs. Returns once the jobs have ended on every running node, and nothing of theirs is left."""
    names = cluster.running
    answers = cluster.attempt(lambda link: link.agent().cancel(ids, state, reason), names)
    for name, survivors in zip(names, all_or_raise(answers), strict=True):
        if survivors:
            raise JobError(
                f"On {name} these processes outlived SIGKILL: {' '.join(map(str, survivors))}.",
                "They are stuck in a driver or on a disk. Restart the node.",
            )
