"""What the queue decides from its journals: whom it takes or takes again, who waits, and who is stopped early."""

from __future__ import annotations

from typing import Callable, Mapping

from ..protocol import early_stopping, kinds
from ..protocol.advice import fab
from ..protocol.batches import SCHEDULER, STOPPED_EARLY, Batch, Member, goes_on, is_stalled
from ..protocol.early_stopping import Reports
from ..protocol.records import FINAL, Attempt, JobDescription, JobRecord, JobRequest, JobState, Loss, Outcome, record_of
from .journal import Began, Ended, Event, Journal, Lost

SEVERAL = 3
"""If so many of a sweep's first jobs fail alike, and none has succeeded, the rest are held."""
MOST_FRUITLESS = 3
"""A job is held once it has lost its node so many times in a row with nothing new saved."""
PAUSED = Outcome("queued", None, "The queue has been stopped.", f"Go on with: {fab('start')}", cause="paused")
AWAITS_NODE = Outcome("queued", None, "It waits for a new spot node.", cause=SCHEDULER)
REPLACED = Outcome("cancelled", reason="It was queued again.", cause="requested")
Parents = Mapping[str, "JobRecord | None"]
"""For each `job:` input by name, the latest record of the job that it comes from. None if the cluster has none."""


def admit(batch: Batch, latest: Callable[[str], Journal | None]) -> tuple[Batch, list[str]]:
    """The batch with those of its jobs that the queue takes, and the ids of the others.

    `latest` gives the journal in which a job was last queued. A job is taken again only if nothing has happened to it
    since the client looked, so of several clients that resume it at once, one succeeds.
    """
    taken, refused = [], []
    for member in batch["jobs"]:
        if _is_as_seen(member, latest(member["id"])):
            taken.append(member)
        else:
            refused.append(member["id"])
    return {**batch, "jobs": taken}, refused


def _is_as_seen(member: Member, journal: Journal | None) -> bool:
    if journal is None:
        return True
    seen = member.get("follows")
    if seen is None or seen["queued"] < journal.queued:
        return False
    if seen["queued"] > journal.queued:  # It has had a turn in another stack since.
        return member["id"] in journal.ended
    return member["id"] in journal.waiting or not seen["waiting"]


def missed_start(journal: Journal, request: JobRequest) -> list[Event]:
    """The events that a journal lacks, given that a node has started a job with this request."""
    job = request["about"]["id"]
    if "booking" not in request or request["about"].get("queued") != journal.queued or job in journal.began:
        return []
    booked = kinds.decode(Event, request["booking"])
    if job in journal.waiting or (job in journal.running and journal.running[job].nodes != booked.nodes):
        return [booked, Began(job)]
    return []


def ending(journal: Journal, end: Ended) -> Ended:
    """The event for a booked job whose first node has said that it is over."""
    if goes_on(record_of(journal.about, end.state)):
        return Lost(end.job, end.state, nodes=journal.running[end.job].nodes)
    return end


def next_turn(journal: Journal, job: str, now: float) -> Batch:
    """The batch in which a lost job goes on: in its place, on the nodes that have its files, with the same inputs."""
    event, before = journal.lost[job], journal.batch.get("attempts", [])
    attempts = event.state.get("attempts") or before
    about: JobDescription = {
        **journal.about,
        "id": job,
        "nodes": event.nodes if attempts else journal.about["nodes"],
        "queued": max(now, journal.queued + 0.001),
        "losses": [*journal.about.get("losses", []), _loss(event.state, has_run=len(attempts) > len(before))],
    }
    request = journal.request(job)
    seconds_run = _seconds_run(request.get("seconds_run", 0), attempts[len(before) :])
    return Batch(
        version=journal.batch["version"],
        request={**request, "about": about, "seconds_run": seconds_run},
        jobs=[Member(id=job, vars=journal.members[job]["vars"])],
        attempts=attempts,
        place=journal.batch.get("place", 0),
        follows_loss=True,
        lacks=journal.batch.get("lacks", ""),
    )


def _seconds_run(before: float, attempts: list[Attempt]) -> float:
    """How much of its timeout a job has used after these attempts. Each stage of a rerun has the whole of it."""
    seconds = before
    for attempt in attempts:
        if attempt.get("succeeded"):
            seconds = 0
        elif attempt["started"] and attempt["ended"]:
            seconds += max(0, attempt["ended"] - attempt["started"])
    return seconds


def _loss(state: JobState, has_run: bool) -> Loss:
    at, saved_at = state["ended"] or 0, state.get("saved_at") or 0
    started = state["attempts"][-1]["started"] if has_run else None
    return Loss(
        at=at,
        node=state.get("node", ""),
        cause=state["cause"],
        has_saved=started is not None and saved_at > started,
        work_seconds=0 if started is None else max(0, at - max(started, saved_at)),
    )


def hold(journal: Journal) -> Outcome | None:
    """Why a batch's waiting jobs are held, if they are."""
    if lack := journal.batch.get("lacks"):
        reason = f"Held, since it cannot go on by itself on the new node. {lack}"
        return Outcome("queued", None, reason, f"Go on with: {fab('resume', all=True)}", cause="files")
    if journal.released or journal.has_succeeded:
        return None
    return _fruitless(journal) or _failing_alike(journal)


def _fruitless(journal: Journal) -> Outcome | None:
    losses = journal.about.get("losses", [])[-MOST_FRUITLESS:]
    if not journal.batch.get("follows_loss") or sum(not each["has_saved"] for each in losses) < MOST_FRUITLESS:
        return None
    job = journal.about["id"]
    reason = f"Held, since it lost its node {MOST_FRUITLESS} times in a row with nothing new saved."
    remedy = (
        f"Have the script save a checkpoint and go on from it, then run: {fab('resume', job=job, code='FOLDER')}. "
        f"To try again as it is: {fab('resume', job=job)}"
    )
    return Outcome("queued", None, reason, remedy, cause="held")


def _failing_alike(journal: Journal) -> Outcome | None:
    first = [journal.ended.get(member["id"]) for member in journal.batch["jobs"][:SEVERAL]]
    failures = [end for end in first if end and end.state["state"] == "failed"]
    kinds = {(end.state["exit_code"], end.state.get("cause")) for end in failures}
    if len(failures) < SEVERAL or len(kinds) > 1:
        return None
    reason = f"Held, since the first {SEVERAL} runs failed alike. {failures[0].state['reason']}"
    if failures[0].last_line:
        reason += f" Its last line: {failures[0].last_line}"
    name = journal.about.get("name")
    remedy = f"Once it is mended: {fab('resume', name=name, code='FOLDER')}. To give up: {fab('cancel', name=name)}"
    return Outcome("queued", None, reason, remedy, cause="held")


def lacking_secrets(about: JobDescription) -> Outcome:
    wanted = ", ".join(about["secrets"]) or "the addresses of its downloads"
    reason = f"It waits for {wanted}, since no node keeps a secret on its disk."
    return Outcome("queued", None, reason, f"Hand them over with: {fab('resume', all=True)}", cause="secrets")


def without_scheduler(journal: Journal) -> Outcome:
    """Why a batch waits while no scheduler runs. Secrets go with it."""
    return lacking_secrets(journal.about) if journal.needs_secrets else PAUSED


def to_gather(journal: Journal, parents: Parents) -> list[str]:
    """The `job:` inputs whose outputs the batch does not have yet.

    Until its first job is given nodes, it follows the parents' latest attempts. From then on its jobs all read the
    same bytes, whatever becomes of the parents.
    """
    names = []
    for name in journal.job_inputs:
        gathered, parent = journal.gathered.get(name), parents[name]
        if gathered is None:
            names.append(name)
        elif gathered.parent_queued is not None and not (journal.began or journal.running):
            is_stale = parent is not None and parent["queued"] != gathered.parent_queued
            if is_stale:
                names.append(name)
    return names


def dependency(journal: Journal, parents: Parents) -> Outcome | None:
    """What its parents mean for a batch's waiting jobs: they are cancelled, or they wait. None if they need not."""
    found = []
    for name in to_gather(journal, parents):
        if outcome := unmet(name, journal.job_inputs[name]["job"], parents[name]):
            found.append(outcome)
    return min(found, key=lambda outcome: (outcome.state == "queued", outcome.cause != "dependency"), default=None)


def unmet(name: str, job: str, parent: JobRecord | None) -> Outcome | None:
    """Why a job cannot have the outputs of this parent now. An interrupted one did nothing wrong, and is waited for."""
    if parent is None:
        return outputs_elsewhere(name, job)
    if parent["state"] == "succeeded":
        return None
    reason = f"Its input {name} comes from job {job}, which is {parent['state']}."
    if parent["state"] == "interrupted":
        return Outcome("queued", None, reason, f"Go on with: {fab('resume', all=True)}", cause="dependency")
    if parent["state"] in FINAL:
        return Outcome("cancelled", None, reason, f"Once that has succeeded, run: {fab('resume')}", cause="dependency")
    if is_stalled(parent):
        return Outcome("queued", None, f"{reason} {parent['reason']}", f"See: {fab('jobs')}", cause="dependency")
    return Outcome("queued", None, f"It waits for job {job}, whose outputs it takes.", cause=SCHEDULER)


def outputs_elsewhere(name: str, job: str) -> Outcome:
    reason = f"Its input {name} comes from job {job}, whose outputs are on no node that takes jobs."
    return Outcome("queued", None, reason, f"Go on with: {fab('resume', all=True)}", cause="dependency")


def stop_early(journal: Journal, curves: Mapping[str, Reports]) -> dict[str, Outcome]:
    """The runs that are clearly behind the rest of their sweep. `curves` are those of the runs that have not ended."""
    every = {job: end.curve for job, end in journal.ended.items() if end.curve}
    running = {job: curve for job, curve in curves.items() if job not in journal.ended}
    every.update(running)
    stopped = {}
    for job, curve in running.items():
        if early_stopping.is_behind(curve, [other for key, other in every.items() if key != job]):
            metric = journal.about["stop_early"]["metric"]
            reason = f"Its {metric} was clearly behind after {curve['reports']} reports."
            stopped[job] = Outcome("cancelled", reason=reason, cause=STOPPED_EARLY)
    return stopped


def last_curve(curve: Reports | None, state: str) -> Reports | None:
    """A run's curve as its end is noted. One that has succeeded tells the others how long a whole run is."""
    if not curve:
        return None
    return {**curve, "length": curve["reports"] if state == "succeeded" else None}
