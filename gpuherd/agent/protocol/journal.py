"""What has become of a batch's jobs, worked out from the events of its journal."""

from __future__ import annotations

import contextlib
import json
from typing import Collection, TypedDict

from .batches import Batch, request_of
from .booking import Claim
from .early_stopping import Curve
from .records import JobRecord, JobState, Outcome, decode, record_of

SEVERAL = 3
"""If so many of a sweep's first jobs fail alike, and none has succeeded, the rest are held."""


class Event(TypedDict, total=False):
    after: list[str]
    """The tickets of the exclusive jobs that came before the batch."""
    released: bool
    """It is not to be held any more."""
    job: str
    claims: list[Claim]
    """Noted before any node hears of the job. None are left if it turns out that none did."""
    shares: list[float]
    """For each claim, the part of the node's price."""
    lane: int
    """A number that no other running job has, from which it takes its ports."""
    began: float
    """Its first node has taken it."""
    ended: JobState
    last_line: str
    curve: Curve


class Journal:
    def __init__(self, batch: Batch) -> None:
        self.batch, self.about = batch, batch["request"]["about"]
        self.members = {member["id"]: member for member in batch["jobs"]}
        self.known: dict[str, Event] = {}
        """For each job, all its events in one."""
        self.waiting = dict.fromkeys(self.members)
        self.running: dict[str, None] = {}
        self.after: list[str] = []
        self._released = False

    def replay(self, lines: bytes) -> int:
        """Take in events, and return how many bytes they filled. A line that a crash cut short was never acted on."""
        whole = lines[: lines.rfind(b"\n") + 1]
        for line in filter(None, whole.splitlines()):
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
                self._take(decode(Event, json.loads(line)))
        return len(whole)

    def _take(self, event: Event) -> None:
        self.after = event.get("after", self.after)
        self._released |= event.get("released", False)
        if (job := event.get("job", "")) not in self.members:
            return
        if "claims" in event:
            event["claims"] = [Claim(*fields) for fields in event["claims"]]
        known = self.known.setdefault(job, {})
        known.update(event)
        self.waiting.pop(job, None)
        self.running.pop(job, None)
        self._released |= "ended" in known and known["ended"]["state"] == "succeeded"
        if "ended" not in known and known.get("claims"):
            self.running[job] = None
        elif "ended" not in known:
            self.waiting = {job: None, **self.waiting}

    @property
    def needs_secrets(self) -> bool:
        """The addresses of downloads count, since they can hold a signature."""
        inputs = self.batch["request"]["inputs"].values()
        return bool(self.about["secrets"]) or any(source["kind"] == "download" for source in inputs)

    @property
    def held_for(self) -> str:
        """Why its waiting jobs are held. Empty if they are not."""
        first = [self.known.get(member["id"], {}) for member in self.batch["jobs"][:SEVERAL]]
        ends = [each["ended"] for each in first if "ended" in each and each["ended"]["state"] == "failed"]
        if self._released or len(ends) < SEVERAL or len({(end["exit_code"], end.get("cause")) for end in ends}) > 1:
            return ""
        last = f" Its last line: {first[0]['last_line']}" if first[0].get("last_line") else ""
        return f"Held, since the first {SEVERAL} runs failed alike. {ends[0]['reason']}{last}"

    def _why_waiting(self, scheduled: bool, has_secrets: bool) -> Outcome:
        if held := self.held_for:
            remedy = "Once it is mended: fab resume --name NAME --code FOLDER. To give up: fab cancel --name NAME"
            return Outcome("queued", None, held, remedy, cause="held")
        if self.needs_secrets and not has_secrets:
            wanted = ", ".join(self.about["secrets"]) or "the addresses of its downloads"
            reason = f"It waits for {wanted}, since no node keeps a secret on its disk."
            return Outcome("queued", None, reason, "Hand them over with: fab resume --all", cause="secrets")
        if not scheduled:
            return Outcome("queued", None, "The queue has been stopped.", "Go on with: fab start", cause="paused")
        return Outcome("queued")

    def records(self, scheduled: bool, has_secrets: bool, ids: Collection[str] | None = None) -> dict[str, JobRecord]:
        """`scheduled` says that a scheduler is at work, and `has_secrets` that it has the batch's."""
        waiting = self._why_waiting(scheduled, has_secrets)._asdict()
        return {job: self._record(job, waiting) for job in self.members if ids is None or job in ids}

    def _record(self, job: str, waiting: dict[str, object]) -> JobRecord:
        about, known = request_of(self.batch, self.members[job])["about"], self.known.get(job, {})
        state = {**waiting, "phase": "waiting", "ended": None, "attempts": self.batch.get("attempts", [])}
        if known.get("claims") and ("began" in known or "ended" in known):
            about["nodes"], about["node_share"] = [claim.node for claim in known["claims"]], sum(known["shares"])
            about["hourly_usd"] *= about["node_share"]
            state.update(Outcome("running")._asdict(), phase="running")
        if "ended" in known:
            state.update(known["ended"], phase="ended")
        state.pop("retry", None)
        return record_of(about, decode(JobState, state))
