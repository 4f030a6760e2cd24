"""Find jobs, wherever they are recorded, and stop them."""

import functools
import getpass
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

from gpuherd.agent.protocol import arguments
from gpuherd.agent.protocol.advice import fab, with_advice_for
from gpuherd.agent.protocol.batches import KnownJobs, shown_state
from gpuherd.agent.protocol.damage import Damaged
from gpuherd.agent.protocol.errors import HerdError, JobError, UsageError
from gpuherd.agent.protocol.records import FINAL, JobDescription, JobRecord, Outcome
from gpuherd.agent.queue.observations import ClusterView, Observation, Source, Standing, resolve
from gpuherd.core.errors import suggest

from ..cluster.nodes import Nodes
from ..cluster.parallel import all_or_raise
from ..results import stored

Job = TypeVar("Job", bound=JobRecord)
Answers = dict[str, KnownJobs | HerdError]
"""The jobs that each node knows, or why it did not say."""
_STATES = ("queued", "held", "running", *FINAL, "stopped early")


def ask(cluster: Nodes, ids: list[str] | None = None, everyone: bool = False) -> Answers:
    """Ask the nodes for their jobs.

    The first node knows of every job, so the others are asked only if it is silent or names a job that they lead.
    """
    first, *others = cluster.names
    answers = _ask(cluster, [first], ids)
    told = answers[first]
    if not (everyone or isinstance(told, HerdError)):
        leaders = {job["nodes"][0] for job in told["queued"] if job["nodes"]}
        others = [name for name in others if name in leaders]
    return answers | _ask(cluster, others, ids)


def _ask(cluster: Nodes, names: list[str], ids: list[str] | None) -> Answers:
    return dict(zip(names, cluster.attempt(lambda link: link.agent().jobs(ids), names), strict=True))


def _observations(answers: Answers) -> Iterator[Observation]:
    for node, answer in answers.items():
        if not isinstance(answer, HerdError):
            for job in answer["records"]:
                yield Observation(job, Source.FOLDER, node, math.inf)
            for job in answer["queued"]:
                yield Observation(job, Source.QUEUE, node, job["queued"])


def _view(cluster: Nodes, answers: Answers) -> ClusterView:
    nodes = {}
    for name, found in cluster.live.items():
        if not isinstance(answers.get(name), HerdError | None):
            nodes[name] = Standing.ANSWERED
        elif found.state == "running":
            nodes[name] = Standing.SILENT
        else:
            nodes[name] = Standing.GONE if found.state == "gone" else Standing.STOPPED
    return ClusterView(cluster.inventory.cluster, nodes, math.inf if cluster.backend.allots() else len(nodes))


def _resolved(observations: Iterable[Observation], view: ClusterView) -> list[JobRecord]:
    """Each job's record, oldest first."""
    by_job = defaultdict(list)
    for each in observations:
        by_job[each.record["id"]].append(each)
    jobs = (resolve(seen, view) for seen in by_job.values())
    return sorted(jobs, key=lambda job: (job["submitted"], job["id"]))


def on_nodes(cluster: Nodes) -> list[JobRecord]:
    """Only what running nodes say of the jobs that they hold, for when the store's word is too old."""
    answers = ask(cluster)
    if all(isinstance(answer, HerdError) for answer in answers.values()):
        all_or_raise([answers[name] for name in cluster.running or cluster.names])
    in_folders = (each for each in _observations(answers) if each.source is Source.FOLDER)
    return _resolved(in_folders, _view(cluster, answers))


def merged(
    cluster: Nodes, answers: Answers, ids: list[str] | None = None, copies: stored.Copies | None = None
) -> list[JobRecord]:
    """What the nodes said, and what the store knows of the jobs that they could not speak for.

    `copies` are the store's, if the caller has listed them already.
    """
    heard = list(_observations(answers))
    certain = {each.record["id"] for each in heard if each.source is Source.FOLDER}
    certain -= {each.record["id"] for each in heard if each.source is Source.QUEUE}
    certain |= {
        each.record["id"] for each in heard if each.source is Source.QUEUE and each.record["state"] != "running"
    }
    if ids is None or not certain.issuperset(ids):
        from ..results import stored_queue

        if copies is None:
            copies = stored.copies(cluster, ids[0] if ids and len(ids) == 1 else "")
        kept = stored.observations(copies, certain, ids)
        kept += stored_queue.observations(cluster, [*heard, *kept], ids)
        leaders = {each.record["nodes"][0] for each in kept if each.record["nodes"]}
        answers = answers | _ask(cluster, sorted(leaders.intersection(cluster.running) - answers.keys()), ids)
        heard = [*_observations(answers), *kept]
    found = [with_advice_for(job, cluster.stack.given) for job in _resolved(heard, _view(cluster, answers))]
    for job in found:
        if job.get("cause") == Damaged.code:
            cluster.warn_once(f"Little is known of job {job['id']}: {job['reason']} Its files can still be fetched.")
    return found


def records(
    cluster: Nodes,
    trust_store: bool = False,
    ids: list[str] | None = None,
    listing: Future[stored.Copies] | None = None,
) -> list[JobRecord]:
    """All the stack's jobs or those with these ids, oldest first, whether or not their nodes still run or exist.

    When no node answers, an empty store is taken to mean that there are none only with `trust_store`. `listing`
    is that of the store, if the caller has begun one.
    """
    if ids is None and listing is None:
        listing = stored.list_meanwhile(cluster)
    answers = ask(cluster, ids)
    if ids and not cluster.still_connected():  # A caller that polls has to learn that a node has stopped.
        cluster.look_again()
    copies = listing.result() if listing else None
    found, first = merged(cluster, answers, ids, copies), answers[cluster.names[0]]
    if isinstance(first, HerdError) and cluster.names[0] in cluster.running:
        believed = found or (trust_store and cluster.inventory.store)
        if not believed and all(isinstance(answer, HerdError) for answer in answers.values()):
            raise first
        source = "the other nodes know" if any(_observations(answers)) else "the store has"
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
        raise JobError(f"No job is named {name!r}.", f"{hint} See: {fab('jobs')}".strip())
    return found


def parse_states(text: str) -> list[str]:
    """The states in a list like `failed,stopped-early`."""
    states = [word.strip().lower().replace("-", " ") for word in text.split(",") if word.strip()]
    for state in states:
        if state not in _STATES:
            raise UsageError(f"A job has no state {state!r}.", suggest(state, _STATES))
    return states


def in_states(known: list[Job], states: Sequence[str]) -> list[Job]:
    """The jobs that are in one of these states, in JSON or on the screen. All of them if none is given."""
    return [job for job in known if not states or job["state"] in states or shown_state(job) in states]


def settings(job: JobDescription) -> dict[str, str]:
    """A job's values, and its arguments by name."""
    return {**arguments.by_name(job.get("args", ())), **job["vars"]}


def differing(jobs: Sequence[JobRecord]) -> list[str]:
    """The names of the `settings` that are not the same in all of these jobs."""
    every = [settings(job) for job in jobs]
    names = dict.fromkeys(name for each in every for name in each)
    return [name for name in names if len({each.get(name) for each in every}) > 1]


def counts(jobs: Iterable[JobRecord]) -> str:
    """How many of these jobs are in each state, in words."""
    return ", ".join(f"{count:,} {state}" for state, count in Counter(map(shown_state, jobs)).items())


@functools.cache
def owner() -> str:
    """Whose jobs this user's commands deploy."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return ""


def is_own(job: JobDescription) -> bool:
    """A job from before there were owners is everybody's."""
    return job.get("owner") in (None, "", owner())


def other_owners(jobs: Iterable[JobDescription]) -> str:
    """Who else these jobs belong to, in words. Empty if they are all one's own."""
    return " and ".join(sorted({job["owner"] for job in jobs if not is_own(job)}))


def pick(known: list[Job], given: str = "") -> Job:
    """The job whose id starts or ends with `given`, or the latest so named; by default one's running or last.

    A small number is that run of the latest sweep that has one.
    """
    if not known:
        raise JobError("There are no jobs yet.", f"Start one with: {fab('deploy', 'WORKLOAD')}")
    if not given:
        if not (own := [job for job in known if is_own(job)]):
            raise JobError(f"{owner()} has no jobs here. Name another's with --job.", f"See: {fab('jobs')}")
        return next((job for job in own if job["state"] == "running"), own[-1])
    word = given.rstrip("/").rpartition("/")[2]  # As the shell completes runs/JOB_ID/.
    matches = [job for job in known if job["id"].startswith(word) or job["id"].endswith(word)]
    exact = [job for job in known if given in (job["id"], job.get("name"))]
    exact = exact or [job for job in known if _is_run(job, word)]
    matches = [job for job in exact if is_own(job)][-1:] or exact[-1:] or matches
    if len(matches) > 1:
        raise JobError(f"{len(matches)} jobs match {given!r}.", f"Give more of the id. See: {fab('jobs')}")
    if not matches:
        hint = suggest(word, [str(job.get("name") or job["id"]) for job in known[-5:]])
        raise JobError(f"There is no job {given!r}.", f"{hint} See: {fab('jobs')}")
    return matches[0]


def _is_run(job: JobRecord, word: str) -> bool:
    """Whether the word is the job's number in its sweep, with or without the zeros that its id has before it."""
    number = job["id"].rpartition("-")[2]
    return "sweep" in job and word in (number, number.lstrip("0"))


def cancel(cluster: Nodes, ids: list[str], state: str = "cancelled", reason: str = "") -> None:
    """End jobs. Returns once the jobs have ended on every running node, and nothing of theirs is left."""
    names, outcome = cluster.running, Outcome(state, reason=reason, cause="requested")
    if state == "cancelled" and cluster.names[0] in names:  # First, so that none takes the place of one that ends.
        cluster.link(cluster.names[0]).agent().withdraw(ids, outcome)
    elif state == "cancelled" and any(job["state"] == "queued" for job in records(cluster, ids=ids)):
        raise JobError(
            f"The queue is on {cluster.names[0]}, which is not running. Nothing starts until it does.",
            f"Run: {fab('start')}, and cancel then. Or drop the queue with: {fab('down')}",
        )
    answers = cluster.attempt(lambda link: link.agent().cancel(ids, outcome), names)
    for name, survivors in zip(names, all_or_raise(answers), strict=True):
        if survivors:
            raise JobError(
                f"On {name} these processes outlived SIGKILL: {' '.join(map(str, survivors))}.",
                "They are stuck in a driver or on a disk. Restart the node.",
            )
