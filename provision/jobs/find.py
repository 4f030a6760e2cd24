"""Find jobs, wherever they are recorded, and stop them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

from gpuherd.agent.protocol.batches import KnownJobs, shown_state
from gpuherd.agent.protocol.damage import Damaged
from gpuherd.agent.protocol.errors import HerdError, JobError
from gpuherd.agent.protocol.records import FINAL, JobRecord
from gpuherd.core.errors import suggest

from ..cluster.nodes import Cluster
from ..cluster.parallel import all_or_raise
from ..results import stored

Job = TypeVar("Job", bound=JobRecord)
Answers = dict[str, KnownJobs | HerdError]
"""The jobs that each node knows, or why it did not say."""


def ask(cluster: Cluster, ids: list[str] | None = None, everyone: bool = False) -> Answers:
    """Ask the nodes for their jobs.

    The first node knows of every job, so the others are asked only if it is silent or names a job that they lead.
    """
    first, *others = cluster.names
    answers: Answers = {first: cluster.attempt(lambda link: link.agent().jobs(ids), [first])[0]}
    if not (everyone or isinstance(told := answers[first], HerdError)):
        leaders = {job["nodes"][0] for job in told["queued"] if job["nodes"]}
        others = [name for name in others if name in leaders]
    return answers | dict(zip(others, cluster.attempt(lambda link: link.agent().jobs(ids), others), strict=True))


def _latest(found: Iterable[JobRecord]) -> dict[str, JobRecord]:
    """Of each job, the record of when it was last queued. Among equals the first counts."""
    latest: dict[str, JobRecord] = {}
    for job in found:
        if job["id"] not in latest or job.get("queued", 0) > latest[job["id"]].get("queued", 0):
            latest[job["id"]] = job
    return latest


def _told(answers: Answers) -> tuple[dict[str, JobRecord], list[JobRecord]]:
    """The records in jobs' folders, by id, and what the queue adds. A job's first node knows it best."""
    heard = {name: answer for name, answer in answers.items() if not isinstance(answer, HerdError)}
    records = [(job["nodes"][:1] != [name], job) for name, answer in heard.items() for job in answer["records"]]
    queued = [job for answer in heard.values() for job in answer["queued"]]
    return _latest(job for _, job in sorted(records, key=lambda pair: pair[0])), queued


def _in_order(jobs: Iterable[JobRecord]) -> list[JobRecord]:
    return sorted(jobs, key=lambda job: (job["submitted"], job["id"]))


def _placed(cluster: Cluster, job: JobRecord) -> JobRecord:
    """A job whose request is damaged may have been on any node."""
    return (
        job if job["nodes"] or "needs" in job else {**job, "nodes": cluster.names, "cluster": cluster.inventory.cluster}
    )


def on_nodes(cluster: Cluster) -> list[JobRecord]:
    """Only what running nodes say of the jobs that they hold, for when the store's word is too old."""
    answers = ask(cluster)
    if all(isinstance(answer, HerdError) for answer in answers.values()):
        all_or_raise([answers[name] for name in cluster.running or cluster.names])
    return _in_order(_told(answers)[0].values())


def merged(cluster: Cluster, answers: Answers, ids: list[str] | None = None) -> list[JobRecord]:
    """What the nodes said, and from the store the jobs that they did not mention."""
    told, queued = _told(answers)
    spoken = _latest([*told.values(), *queued])
    sure = {job["id"] for job in spoken.values() if job is told.get(job["id"]) or job["state"] != "running"}
    silent = {name for name in cluster.running if isinstance(answers.get(name), HerdError)}
    kept: list[JobRecord] = []
    if ids is None or not sure.issuperset(ids):
        from ..results import stored_queue

        first_answered = not isinstance(answers.get(cluster.names[0]), HerdError | None)
        queued += stored_queue.records(cluster, spoken if first_answered else {}, first_answered)
        kept = stored.records(cluster, sure, silent, ids)
        leaders = {job["nodes"][0] for job in [*kept, *queued] if "needs" in job and job["nodes"]}
        if unasked := sorted(leaders.intersection(cluster.running) - answers.keys()):  # The first node is a new one.
            more = zip(unasked, cluster.attempt(lambda link: link.agent().jobs(ids), unasked), strict=True)
            return merged(cluster, answers | dict(more), ids)
    ended = [job for job in queued if job["state"] in FINAL]
    rest = (stored.as_lost(job, job["nodes"][0], job["queued"]) if _is_lost(job, silent) else job for job in queued)
    every = _latest([*(_placed(cluster, job) for job in told.values()), *ended, *kept, *rest])
    found = list(every.values()) if ids is None else [every[each] for each in ids if each in every]
    for job in found:
        if job.get("cause") == Damaged.code:
            cluster.warn_once(f"Little is known of job {job['id']}: {job['reason']} Its files can still be fetched.")
    return _in_order(found)


def _is_lost(job: JobRecord, silent: set[str]) -> bool:
    """For a job of which only the queue knows."""
    return job["state"] == "running" and job["nodes"][0] not in silent


def records(cluster: Cluster, trust_store: bool = False, ids: list[str] | None = None) -> list[JobRecord]:
    """All the stack's jobs or those with these ids, oldest first, whether or not their nodes still run or exist.

    When no node answers, an empty store is taken to mean that there are none only with `trust_store`.
    """
    answers = ask(cluster, ids)
    if ids and not cluster.still_connected():  # A caller that polls has to learn that a node has stopped.
        cluster.look_again()
    found, first = merged(cluster, answers, ids), answers[cluster.names[0]]
    if isinstance(first, HerdError) and cluster.names[0] in cluster.running:
        believed = found or (trust_store and cluster.inventory.store)
        if not believed and all(isinstance(answer, HerdError) for answer in answers.values()):
            raise first
        source = "the other nodes know" if _told(answers)[0] else "the store has"
        cluster.warn_once(f"{first.cause} This is what {source}.")
    return found


def unfinished(known: Iterable[Job]) -> list[Job]:
    return [job for job in known if job["state"] not in FINAL]


def in_short(ids: Sequence[str]) -> str:
    return ", ".join(ids) if len(ids) <= 4 else f"{len(ids):,} jobs"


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


def counts(jobs: Iterable[JobRecord]) -> str:
    """How many of these jobs are in each state, in words."""
    return ", ".join(f"{count:,} {state}" for state, count in Counter(map(shown_state, jobs)).items())


def pick(known: list[Job], given: str = "") -> Job:
    """The job whose id starts or ends with `given`, or the latest so named; by default the running or latest one."""
    if not known:
        raise JobError("There are no jobs yet.", "Start one with: fab deploy WORKLOAD")
    if not given:
        return next((job for job in known if job["state"] == "running"), known[-1])
    word = given.rstrip("/").rpartition("/")[2]  # As the shell completes runs/JOB_ID/.
    matches = [job for job in known if job["id"].startswith(word) or job["id"].endswith(word)]
    matches = [job for job in known if given in (job["id"], job.get("name"))][-1:] or matches
    if len(matches) > 1:
        raise JobError(f"{len(matches)} jobs match {given!r}.", "Give more of the id. See: fab jobs")
    if not matches:
        hint = suggest(word, [str(job.get("name") or job["id"]) for job in known[-5:]])
        raise JobError(f"There is no job {given!r}.", f"{hint} See: fab jobs")
    return matches[0]


def cancel(cluster: Cluster, ids: list[str], state: str = "cancelled", reason: str = "") -> None:
    """End jobs. Returns once the jobs have ended on every running node, and nothing of theirs is left."""
    names = cluster.running
    if state == "cancelled" and cluster.names[0] in names:  # First, so that none takes the place of one that ends.
        cluster.link(cluster.names[0]).agent().withdraw(ids, state, reason)
    elif state == "cancelled" and any(job["state"] == "queued" for job in records(cluster, ids=ids)):
        raise JobError(
            f"The queue is on {cluster.names[0]}, which is not running. Nothing starts until it does.",
            f"Run: fab start{cluster.stack.flag}, and cancel then. Or drop the queue with: fab down",
        )
    answers = cluster.attempt(lambda link: link.agent().cancel(ids, state, reason), names)
    for name, survivors in zip(names, all_or_raise(answers), strict=True):
        if survivors:
            raise JobError(
                f"On {name} these processes outlived SIGKILL: {' '.join(map(str, survivors))}.",
                "They are stuck in a driver or on a disk. Restart the node.",
            )
