"""Tells the `notify` hook, once each, of a job's end, silence or hold, 80% of the budget, a stop, and a kept disk.

Messages go out in threads of their own, so a hook that hangs holds up nothing.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from pathlib import Path
from typing import Callable, TypedDict

from ..jobs import batches, job_folder
from ..jobs.changes import changes_of
from ..protocol import store_keys
from ..protocol.advice import addressed, fab
from ..protocol.errors import HerdError
from ..protocol.records import FINAL, time_and_cost
from ..protocol.store_records import Hook
from ..store import objects
from ..system import disk, webhook
from ..system.webhook import Event
from . import stopped_disk
from .held_jobs import HeldJobs
from .ledgers import Forecast

_POLL_SECONDS = 2
_RECENT_SECONDS = 60
"""A job that ended longer than this before the guard began is no news."""
_NAME_LENGTH = 100


class SweepNews(TypedDict):
    id: str
    name: str
    states: dict[str, int]
    seconds: float
    usd: float


def _length(seconds: float) -> str:
    minutes = int(seconds // 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{int(seconds % 60):02}s"


def _name(job: job_folder.JobFolder) -> str:
    about = job.request["about"]
    return about.get("name") or about["workload"]


def _shown(name: str) -> str:
    return " ".join(name.split())[:_NAME_LENGTH]


def _sweep_news(root: Path) -> list[Path]:
    with contextlib.suppress(FileNotFoundError):
        return [batches.folder(root) / name for name in os.listdir(batches.folder(root)) if name.endswith(".news")]
    return []


def _first_to_touch(path: Path) -> bool:
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        return True
    return False


class Notifier:
    def __init__(self, store: objects.Store, root: Path, node: str) -> None:
        self.store, self.root, self.node = store, root, node
        self._since = time.time() - _RECENT_SECONDS
        self._inherited = {ticket.partition("_")[2] for ticket in job_folder.tickets(root)}
        self._seen: dict[str, int] = {}
        self._told: set[str] = set()
        self._leads_a_job = False
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def watch(self, forecast: Forecast) -> float:
        """Returns the seconds until its next turn."""
        self._look_at_jobs()
        limits = forecast.limits
        if limits.nearly_spent(forecast.spent):
            left = _length(max(0, forecast.cap - limits.reserve - forecast.seen))
            text = f"${forecast.spent:.2f} of the ${limits.budget:g} budget is spent. The nodes may stop in {left}."
            self._for_cluster(forecast, self._event("budget", "budget", "nearly spent", forecast.spent, text))
        return _POLL_SECONDS

    def stopping(self, forecast: Forecast, cause: str, reason: str) -> None:
        if forecast.limits.platform.borrowed:
            subject = "The job"
        elif cause == "budget":
            subject = "The cluster"
        else:
            subject = self.node
        text = f"{subject} is being stopped. {reason} Spent so far: ${forecast.spent:.2f}."
        event = self._event("stop", self.node, cause, forecast.spent, text)
        if cause == "budget":
            self._for_cluster(forecast, event)
        elif cause in ("idle", "spot", "held"):
            self._send(event, lambda: True)

    def held(self, forecast: Forecast, found: list[HeldJobs]) -> None:
        """Tell of the jobs that wait for the user after the loss of a node."""
        for jobs in found:
            which = f"Job {_shown(jobs['name'])} ({jobs['id']})"
            subject = f"{which} and {jobs['count'] - 1:,} more are" if jobs["count"] > 1 else f"{which} is"
            text = f"{subject} held after the loss of a spot node. {jobs['reason']} {jobs['remedy']}"
            event = self._event("held", jobs["name"], "held", forecast.spent, text)
            event["id"] = jobs["id"]
            self._send_once(event, f"held-{jobs['id']}-{jobs['queued']:.6f}")

    def disk_kept(self, forecast: Forecast, because: str) -> None:
        """Tell that nothing will end the charges for the disk of this node, which is stopping."""
        if forecast.limits.capped and forecast.limits.delete_at_cap:
            text = stopped_disk.kept_warning(self.node, forecast.limits.stopped_hourly_usd, because)
            self._send(self._event("disk", self.node, "kept", forecast.spent, text), lambda: True)

    def finish(self) -> None:
        """Tell of the jobs that have just ended, and wait for all that is under way."""
        self._look_at_jobs()
        for thread in self._threads:
            thread.join()

    def _look_at_jobs(self) -> None:
        with self._lock:
            stamps = job_folder.stamps(self.root)
            changed = {} if stamps == self._seen else dict(stamps.items() - self._seen.items())
            for name in sorted(name for name, stamp in changed.items() if stamp):
                with contextlib.suppress(OSError, HerdError):  # It is being made or deleted.
                    self._look_at(job_folder.JobFolder(self.root, name))
                    self._seen[name] = stamps[name]
            for path in changes_of(self.root).kept(_sweep_news):
                with contextlib.suppress(FileNotFoundError):  # It has been cleaned away.
                    if path.name not in self._told and path.stat().st_mtime > self._since:
                        self._tell_of_sweep(path)

    def _tell_of_sweep(self, path: Path) -> None:
        self._told.add(path.name)
        if news := disk.read_record(path, SweepNews):
            counts = ", ".join(f"{count} {state}" for state, count in news["states"].items())
            text = f"Sweep {_shown(news['name'])}: {counts} after {_length(news['seconds'])}, ${news['usd']:.2f}."
            state = "succeeded" if news["states"].keys() <= {"succeeded", "stopped early"} else "failed"
            event = self._event("sweep", news["name"], state, news["usd"], text)
            event["id"], event["seconds"] = news["id"], round(news["seconds"], 1)
            self._send(event, lambda: _first_to_touch(path.with_suffix(".told")))

    def _look_at(self, job: job_folder.JobFolder) -> None:
        state, request = job.saved_state(), job.request
        if state.get("state") not in FINAL:
            self._leads_a_job = request["rank"] == 0
            if since := state.get("hung_since"):
                self._tell_of_silence(job, since)
            return
        ended = state.get("ended") or 0
        restored = ended < (job.folder / "request.json").stat().st_mtime  # It ended on the node that this one replaces.
        if "sweep" in request["about"]:
            return
        if request["rank"] or restored or (ended < self._since and job.id not in self._inherited):
            return
        name, (seconds, usd) = _name(job), time_and_cost(state["attempts"], ended)
        text = f"Job {_shown(name)} ({job.id}): {state['state']} after {_length(seconds)}, ${usd:.2f}."
        event = self._event("job", name, state["state"], usd, text, ended)
        event["id"], event["seconds"] = job.id, round(seconds, 1)
        if f"{job.id} {ended}" not in self._told:
            self._told.add(f"{job.id} {ended}")
            self._send(event, lambda: _first_to_touch(job.folder / f"notified{ended}"))

    def _tell_of_silence(self, job: job_folder.JobFolder, since: float) -> None:
        name, (seconds, usd) = _name(job), time_and_cost(job.saved_state()["attempts"], time.time())
        text = (
            f"Job {_shown(name)} ({job.id}) has written nothing for {_length(time.time() - since)}, and may have hung. "
            f"It has cost ${usd:.2f}. To end it: {fab('cancel', job=job.id)}"
        )
        event = self._event("silence", name, "running", usd, text)
        event["id"], event["seconds"] = job.id, round(seconds, 1)
        self._send(event, lambda: _first_to_touch(job.folder / f"notified{since}"))

    def _for_cluster(self, forecast: Forecast, event: Event) -> None:
        """Every node sees it. The first of those that run tells, and leaves a note for the others and its next boot."""
        limits = forecast.limits
        ahead = any(peer.heard(limits) and peer.ledger.node < self.node for peer in forecast.peers)
        speaks = not ahead if limits.platform.shared_budget else self._leads_a_job
        if speaks:
            self._send_once(event, f"{event['event']}-{limits.budget:g}")

    def _send_once(self, event: Event, name: str) -> None:
        """Once for the cluster, whichever machine sees it."""
        note = store_keys.NOTIFIED + name

        def claim() -> bool:
            if self.store.get(note) is not None:
                return False
            self.store.put(note, b"")
            return True

        if note not in self._told:
            self._told.add(note)
            self._send(event, claim)

    def _event(self, kind: str, name: str, state: str, usd: float, text: str, moment: float | None = None) -> Event:
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment or self.store.now()))
        return Event(
            event=kind,
            stack="",
            name=name,
            id="",
            state=state,
            time=when,
            seconds=None,
            cost_usd=round(usd, 4),
            text=text,
        )

    def _send(self, event: Event, claim: Callable[[], bool]) -> None:
        """`claim` notes that the event has been told, and is false if it had been already."""

        def send() -> None:
            try:
                hook = objects.read_record(self.store, store_keys.NOTIFY, Hook)
                if hook and claim():
                    text = addressed(event["text"], hook["stack"].rpartition("/")[2])  # It is PROJECT/STACK.
                    event["stack"], event["text"] = hook["stack"], f"{hook['stack']}: {text}"
                    webhook.post(hook["url"], event)
            except (OSError, HerdError) as error:
                with contextlib.suppress(OSError):
                    print(f"gpuherd guard: a message was not sent. {error}", file=sys.stderr, flush=True)

        thread = threading.Thread(target=send, daemon=True)
        thread.start()
        self._threads.append(thread)
