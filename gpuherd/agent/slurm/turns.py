"""What an allocation reads in the queue's journal before its job starts, and notes there once it has ended."""

from __future__ import annotations

import contextlib
from pathlib import Path

from ..guard import on_host
from ..jobs import log_tail
from ..jobs.job_folder import JobFolder
from ..protocol.budget import Limits
from ..protocol.errors import HerdError
from ..protocol.records import FINAL, JobRecord, Outcome
from ..queue import rules
from ..queue.journal import Began, Ended, Gathered
from ..runner import handover
from ..system import disk
from . import commands
from .referee import curve_of
from .submissions import Submission, appears, locked
from .tracker import Tracker


def begin(submission: Submission, job: str) -> bool:
    """Note that the job begins. False if it must not, since it has ended or has been queued again."""
    with locked(submission.root):
        submission.catch_up()
        if job in submission.journal.ended:
            return False
        if job not in submission.journal.began:
            submission.note(Began(job))
    return True


def goes_on_hold(submission: Submission, job: str) -> bool:
    """Put this allocation's job back in Slurm's queue, if it has started just as its sweep was held."""
    if job in submission.journal.began or not rules.hold(submission.journal):
        return False
    with contextlib.suppress(HerdError):  # The site allows no requeue, so it may as well run.
        commands.run("scontrol", "requeuehold", commands.own_id())
        return True
    return False


def gather(submission: Submission) -> Outcome | None:
    """Make uploads of the outputs that the batch's `job:` inputs name. Returns why the job cannot have them."""
    journal, root = submission.journal, submission.root
    if not journal.job_inputs:
        return None
    with disk.locked(submission.folder / "gathering"):
        submission.catch_up()
        for name, source in journal.job_inputs.items():
            if name in journal.gathered:
                continue
            if handover.is_at_hand(root, source):
                event = Gathered(name, source, None)
            else:
                parent = _ended_parent(submission, source["job"])
                unmet = rules.unmet(name, source["job"], parent)
                given = handover.give(root, name, source, parent["queued"], None) if parent and not unmet else {}
                if not (given and parent):
                    unmet = unmet or rules.outputs_elsewhere(name, source["job"])
                    # An allocation is too dear to wait in.
                    return unmet if unmet.state in FINAL else unmet._replace(state="interrupted", cause="dependency")
                event = Gathered(name, given, parent["queued"])
            with locked(root):
                submission.note(event)
    return None


def _ended_parent(submission: Submission, job: str) -> JobRecord | None:
    """A parent's latest record, once what its own nodes wrote has had time to show here."""

    def latest() -> JobRecord | None:
        here = handover.outputs_here(submission.root, job)
        queued_in = Tracker(submission.root).latest([job]).get(job)
        if queued_in and (here is None or here["queued"] < queued_in.journal.queued):
            return queued_in.journal.record(job)
        return here

    def has_ended() -> bool:
        record = latest()
        return record is not None and record["state"] in FINAL

    appears(JobFolder(submission.root, job).folder / "state.json", has_ended)
    return latest()


def end(submission: Submission, job: JobFolder) -> None:
    """Note how the job has ended, and hold or release the rest of its sweep if that follows."""
    state, journal = job.saved_state(), submission.journal
    last_line = log_tail.last_line(job.folder) if state["state"] == "failed" else ""
    with locked(submission.root):
        submission.catch_up()
        was_held = bool(rules.hold(journal))
        submission.note(Ended(job.id, state, last_line, rules.last_curve(curve_of(job), state["state"])))
        if was_held != bool(rules.hold(journal)):
            commands.set_held(submission.tasks(journal.waiting), held=not was_held)


def end_waiting(submission: Submission, outcome: Outcome) -> None:
    """End the submission's jobs that have not begun, so that none takes an allocation only to find that it must."""
    with locked(submission.root):
        submission.catch_up()
        waiting = list(submission.journal.waiting)
        submission.end(waiting, outcome)
    with contextlib.suppress(HerdError):
        commands.cancel(submission.tasks(waiting), "")


def tell_hook(job: JobFolder, ended_in: Submission | None = None) -> None:
    """Tell the `notify` hook, if there is one, that the job is silent; or that it, or with it its sweep, has ended."""
    if on_host.has_hook(job.root):
        from ..guard.job_notifier import JobNotifier

        JobNotifier(job, _sweep_news(ended_in) if ended_in else None).tell()


def tell_of_budget(job: JobFolder, limits: Limits, spent: float) -> None:
    if on_host.has_hook(job.root):
        from ..guard.job_notifier import JobNotifier

        JobNotifier(job).tell_of_budget(limits, spent)


def _sweep_news(submission: Submission) -> Path | None:
    """None unless the submission is of a sweep, of which no job is running or about to."""
    from ..dispatch import sweep_news

    about, journal, tracker = submission.about, submission.journal, Tracker(submission.root)
    submission.catch_up()
    is_held = bool(rules.hold(journal))
    if "sweep" not in about or (journal.waiting and not is_held):
        return None
    jobs = tracker.records([job for job in tracker.latest() if sweep_news.is_of_sweep(job, about)])
    if all(job["state"] in FINAL or (is_held and job["id"] in journal.waiting) for job in jobs):
        return sweep_news.write(submission.root, about, jobs)
    return None
