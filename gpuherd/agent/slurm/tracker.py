"""The true state of a stack's jobs, from what they record in the shared folder and what squeue says of the rest."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import Callable, Collection

from ..jobs import job_folder
from ..jobs.job_folder import JobFolder
from ..protocol import damage
from ..protocol.batches import SCHEDULER
from ..protocol.errors import HerdError
from ..protocol.records import FINAL, GRACE, JobRecord, JobState, Outcome, decode, folder_name, has_started, record_of
from ..queue import rules
from . import commands, explanations, slots
from .commands import ENDED, WAITING, SqueueLine
from .submissions import LAG_SECONDS, RECORDED, Part, Submission, names_in

FASTEST, SLOWEST = 2.0, 30.0
"""Seconds between two calls of squeue: at first, and after a while."""
DOUBT_SECONDS = 120
"""For which the controller may still act on an sbatch that it did not answer."""


def _with(record: JobRecord, outcome: Outcome, **more: object) -> JobRecord:
    return decode(JobRecord, {**record, **outcome.as_state(record["ended"]), **more})


class Tracker:
    def __init__(self, root: Path, cluster: str = "") -> None:
        """`cluster` is the one that the stack's options name."""
        self.root = root
        self._clusters = {cluster}
        """Those that are asked: the stack's, and any on which a job has been found unfinished."""
        self.silence: HerdError | None = None
        """Why the last query failed, if it did."""
        self._submissions: dict[str, Submission] = {}
        self._entries: dict[tuple[str, int], SqueueLine] = {}
        self._expected: set[Path] = set()
        """The parts that Slurm had taken before the last query. If it lacks one of their jobs, that has ended."""
        self._watched: set[Submission] = set()
        """Those that were found unfinished since the last query."""
        self._asked, self._pause = float("-inf"), FASTEST / 2

    def put_off(self) -> None:
        """A job has just been submitted. One that starts at once says so itself."""
        self._asked, self._pause = time.monotonic(), FASTEST

    def latest(self, ids: Collection[str] | None = None) -> dict[str, Submission]:
        """For each job, the submission in which it was last queued."""
        for name in {*names_in(self.root / "slurm")} - self._submissions.keys():
            with contextlib.suppress(damage.Damaged):
                self._submissions[name] = Submission(self.root, name)
        ordered = [self._submissions[name] for name in sorted(self._submissions)]
        return {job: each for each in ordered for job in (each.places if ids is None else each.places.keys() & ids)}

    def ask(self, about: Collection[Submission] = ()) -> dict[tuple[str, int], SqueueLine]:
        """Query Slurm now, for all jobs. `about` are the submissions of which it must have the last word."""
        parts = {part.folder for each in {*about, *self._watched} for part in each.parts()} - self._expected
        self._clusters.update(each.cluster for each in {*about, *self._watched})
        self._watched.clear()
        taken = {each for each in parts if (each / "id").exists() or time.time() > each.stat().st_mtime + DOUBT_SECONDS}
        try:
            commands.find(self.root)
            self._entries, self.silence = {}, None
            for cluster in sorted(self._clusters):
                self._entries.update(commands.queue(self.root / "slurm", cluster))
            self._expected |= taken
        except HerdError as error:
            self._entries, self.silence = {}, error
        self._asked, self._pause = time.monotonic(), min(SLOWEST, 2 * self._pause)
        return self._entries

    def records(self, ids: Collection[str] | None = None, hurry: bool = False) -> list[JobRecord]:
        """Slurm is asked only about unfinished jobs, and ever less often unless one is ending."""
        chosen, present = self.latest(ids), {*names_in(self.root / "jobs")}
        for each in set(chosen.values()):
            each.catch_up()
        found = {job: self._saved(each, job, job in present) for job, each in chosen.items()}
        unfinished = {job: chosen[job] for job, record in found.items() if record["state"] not in FINAL}
        hurry = hurry or any(found[job]["phase"] == "stopping" for job in unfinished)
        self._watched.update(unfinished.values())
        if unfinished and time.monotonic() >= self._asked + (FASTEST if hurry else self._pause):
            self.ask()
            if not self.silence:
                for each in set(unfinished.values()):
                    each.send_more(or_fail=True)
        parts = {each: each.parts() for each in set(unfinished.values())}
        endings: dict[tuple[Submission, Outcome], list[str]] = {}
        for job, each in unfinished.items():
            judged = self._judge(each, found[job], parts[each])
            if isinstance(judged, Outcome):
                endings.setdefault((each, judged), []).append(job)
            else:
                found[job] = judged
        for (each, outcome), jobs in endings.items():
            each.decide(jobs, outcome)
            found.update({job: self._settle(each, job) for job in jobs})
            each.forget_secrets()
        others = {job for job in present - chosen.keys() if "@" not in job and (ids is None or job in ids)}
        missing = others or not chosen or (ids is not None and len(chosen) < len(ids))
        return [*found.values(), *(self._purged(others, ids, hurry) if missing else ())]

    def _saved(self, submission: Submission, job: str, present: bool) -> JobRecord:
        if present and submission.has_started(own := JobFolder(self.root, job)):
            if own.saved_state().get("state") not in FINAL:
                names_in(own.folder)
            return own.record()
        record = submission.journal.record(job)
        if present:  # It has been resumed, and its GPU-hours so far still count.
            record["allocation"] = {"gpus": own.saved_state().get("allocation", {}).get("gpus", 0)}
        return record

    def _place(self, submission: Submission, job: str, parts: list[Part]) -> tuple[Part | None, SqueueLine | None]:
        place = submission.places[job]
        part = next((each for each in parts if each.first <= place < each.first + each.size), None)
        if part is None:
            return None, None
        return part, self._entries.get((str(part.folder), submission.task_number(place, part.first)))

    def entries(self, chosen: dict[str, Submission]) -> dict[str, SqueueLine]:
        """Of those jobs that Slurm had not ended at the last query."""
        parts = {each: each.parts() for each in set(chosen.values())}
        found = {job: self._place(each, job, parts[each])[1] for job, each in chosen.items()}
        return {job: entry for job, entry in found.items() if entry and entry.state not in ENDED}

    def _judge(self, submission: Submission, record: JobRecord, parts: list[Part]) -> JobRecord | Outcome:
        """The record of a job that has not said that it has ended; or how it has, all the same."""
        part, entry = self._place(submission, record["id"], parts)
        began, verdict = has_started(record), submission.journal.ended.get(record["id"])
        if verdict and record["state"] == "queued":  # It has been cancelled between two allocations.
            return decode(Outcome, verdict.state)
        if record["id"] in submission.journal.waiting and (held := rules.hold(submission.journal)):
            return _with(record, held)
        if not parts and not (submission.folder / "submission.json").exists():
            outcome = explanations.purged(self._orphans().get(submission.batch["jobs"][0]["id"], []))
            return outcome if outcome.state in FINAL else _with(record, outcome)
        if self.silence:
            reason = f"{self.silence.cause} This is what the job last recorded."
            return _with(record, Outcome(record["state"], None, reason, self.silence.remedy, cause=SCHEDULER))
        if part is None:
            return _with(record, explanations.UNSENT)
        if entry is None and part.folder not in self._expected:
            return record if began or (part.folder / "id").exists() else _with(record, explanations.UNANSWERED)
        if entry and entry.state not in ENDED:
            return self._under_way(record, entry)
        recorded = entry and (entry.state, entry.exit_code) in (("COMPLETED", 0), ("FAILED", RECORDED))
        if entry and recorded and time.time() < (entry.end or 0) + LAG_SECONDS and not verdict:
            return record  # It has recorded its end, which has yet to show here.
        output = submission.output(part, record["id"])
        if not (began or entry or output is not None or (part.folder / "id").exists()):
            return explanations.NEVER_ARRIVED
        unmet = None if began else self._unmet(submission)
        if unmet and unmet.state == "queued":
            return _with(record, unmet)
        return unmet or explanations.ending(entry, output, began)

    def _under_way(self, record: JobRecord, entry: SqueueLine) -> JobRecord:
        before = record.get("allocation", {})
        requeued = entry.restarts > before.get("restarts", entry.restarts)
        if entry.state not in WAITING or (record["state"] == "running" and not requeued):
            return {**record, "allocation": {**before, "id": entry.id}}
        why = explanations.waiting(entry.reason, (entry.start or 0) - time.time())
        if requeued:
            why = why._replace(reason=f"It has been requeued, and will go on from what it saved. {why.reason}")
        return _with(record, why, phase="waiting", allocation={**before, "id": entry.id, "expected_start": entry.start})

    def _unmet(self, submission: Submission) -> Outcome | None:
        """What its parents say of a job that Slurm has dropped before it began."""
        inputs = submission.journal.job_inputs
        if not inputs:
            return None
        known = {record["id"]: record for record in self.records({source["job"] for source in inputs.values()})}
        parents = {name: known.get(source["job"]) for name, source in inputs.items()}
        outcome = rules.dependency(submission.journal, parents)
        if outcome and outcome.state in FINAL:
            return outcome
        for name, parent in parents.items():
            if parent and (parent["state"] == "interrupted" or parent.get("queued", 0) > submission.journal.queued):
                return explanations.dropped(name, parent["id"])
        return None

    def _settle(self, submission: Submission, job: str) -> JobRecord:
        """Do for a job what it could not do itself."""
        self._finish(self._saved(submission, job, True), decode(Outcome, submission.journal.ended[job].state))
        return self._saved(submission, job, True)

    def _finish(self, record: JobRecord, outcome: Outcome) -> None:
        if record["state"] in FINAL:
            return
        for node in reversed(record["nodes"]):
            own = JobFolder(self.root, folder_name(record["id"], node))
            if own.folder.exists() and own.saved_state().get("state") not in FINAL:
                ended = own.last_sign_of_life()
                slots.release(own)
                own.finish(outcome, ended)

    def _orphans(self) -> dict[str, list[SqueueLine]]:
        """What Slurm has of submissions that have been deleted, by their first job."""
        found: dict[str, list[SqueueLine]] = {}
        for name in sorted({Path(entry.folder).parent.name for entry in self._entries.values()} - {"probes"}):
            if not (self.root / "slurm" / name / "submission.json").exists():
                own = [entry for entry in self._entries.values() if Path(entry.folder).parent.name == name]
                found[name.partition("_")[2]] = own
        return found

    def _purged(self, folders: Collection[str], ids: Collection[str] | None, hurry: bool) -> list[JobRecord]:
        """Jobs whose submission has been deleted, from their folders or, if those are gone too, from Slurm."""
        jobs = {job.id: job for job in job_folder.every(self.root, folders)}
        unsure = [job for job in jobs.values() if job.saved_state().get("state") not in FINAL]
        if (unsure or not jobs) and time.monotonic() >= self._asked + (FASTEST if hurry else self._pause):
            alive = {entry.id for entry in self.ask().values() if entry.state not in ENDED}
            for job in unsure:
                if not self.silence and job.saved_state().get("allocation", {}).get("id") not in alive:
                    self._finish(job.record(), explanations.PURGED)
        found, known = [job.record() for job in jobs.values()], {*jobs, *self.latest(ids)}
        for name, entries in self._orphans().items():
            if name not in known and (ids is None or name in ids):
                outcome = explanations.purged(entries)
                state: JobState = {
                    "phase": "",
                    "ended": time.time() if outcome.state in FINAL else None,
                    "attempts": [],
                }
                needs = {"nodes": 1, "gpus": 0, "cpus": 1, "memory": 0}
                found.append(_with(record_of(damage.unknown_description(name), state), outcome, needs=needs))
        return found

    def stop(self, ids: Collection[str], outcome: Outcome, nap: Callable[[float], None]) -> None:
        """End jobs, and wait for that. A running one has its time to save, which scancel would cut short."""
        if not (unfinished := {record["id"] for record in self.records(ids) if record["state"] not in FINAL}):
            return
        chosen = self.latest(unfinished)
        for each in set(chosen.values()):
            each.decide((job for job in chosen if chosen[job] is each), outcome)
        running = {job for job in unfinished if JobFolder(self.root, job).saved_state().get("state") == "running"}
        for job in running:
            JobFolder(self.root, job).ask_to_stop(outcome.state, outcome.reason)
        self.ask(set(chosen.values()))
        entries, patience = self.entries(chosen), time.monotonic() + GRACE + 30
        commands.cancel_lines(entry for job, entry in entries.items() if job not in running or entry.state in WAITING)
        orphans = (own for job, own in self._orphans().items() if job in unfinished - running)
        commands.cancel_lines(entry for own in orphans for entry in own if entry.state not in ENDED)
        while left := [record["id"] for record in self.records(unfinished, hurry=True) if record["state"] not in FINAL]:
            if time.monotonic() > patience:
                if self.silence:
                    raise self.silence
                commands.cancel_lines(entries[job] for job in left if job in entries)
                patience += GRACE
            nap(0.2)
        for each in set(chosen.values()):
            each.forget_secrets()
        if self.silence and chosen.keys() - running:
            cause = f"{self.silence.cause} The jobs will not run, but stay in its queue until their turn."
            raise HerdError(cause, self.silence.remedy, self.silence.code)
