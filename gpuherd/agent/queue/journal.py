"""What has become of a batch's jobs, worked out from the events of its journal."""

import contextlib
import json
from dataclasses import dataclass, field
from typing import Dict, Iterable, Iterator, List, Optional, Union

from ..protocol import kinds, manifest
from ..protocol.batches import Batch, request_of
from ..protocol.early_stopping import Reports
from ..protocol.frames import Message
from ..protocol.records import InputSource, JobRecord, JobRequest, JobState, Outcome, record_of
from .booking import Claim


@dataclass
class Booked:
    """A job has been given its nodes. This is noted before any of them hears of it."""

    job: str
    claims: List[Claim]
    shares: List[float]
    """For each claim, the part of the node's price."""
    lane: int
    """A number that no other running job has, from which it takes its ports."""

    @property
    def nodes(self) -> List[str]:
        return [claim.node for claim in self.claims]


@dataclass
class Unbooked:
    """Its first node has not taken it, so it waits again."""

    job: str


@dataclass
class Began:
    """Its nodes have taken it."""

    job: str


@dataclass
class Ended:
    job: str
    state: JobState
    last_line: str = ""
    """Of the log of a job that has failed."""
    curve: Optional[Reports] = None


@dataclass
class Lost(Ended):
    """One of its spot nodes has gone, so the queue gives it another turn. Only this can follow a job's end."""

    nodes: List[str] = field(default_factory=list)
    """Those that it ran on."""


@dataclass
class Gathered:
    """The outputs for the `job:` input of that name are among the first node's uploads."""

    name: str
    source: InputSource
    parent_queued: Optional[float]
    """Which of the parent's turns in the queue made them. None if the batch asked for these very bytes."""


@dataclass
class Released:
    """The batch is not to be held."""


Event = Union[Booked, Unbooked, Began, Ended, Lost, Gathered, Released]


def as_lines(events: Iterable[Event]) -> bytes:
    """To append to a journal. The first break ends a line that a crash has cut short."""
    return "".join(f"\n{json.dumps(kinds.encode(event))}" for event in events).encode() + b"\n"


class Journal:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.about = batch["request"]["about"]
        self.members = {member["id"]: member for member in batch["jobs"]}
        self.waiting = dict.fromkeys(self.members)
        """In the order in which they start."""
        self.running: Dict[str, Booked] = {}
        self.began: Dict[str, Optional[Booked]] = {}
        """The jobs that have begun, with their bookings. Under Slurm they have none."""
        self.ended: Dict[str, Ended] = {}
        self.lost: Dict[str, Lost] = {}
        """Those of the ended jobs that are due another turn, unless they have had one since."""
        self.gathered: Dict[str, Gathered] = {}
        self.released = batch.get("released", False)
        self.has_succeeded = False
        """At least one of its jobs has."""

    @property
    def queued(self) -> float:
        return self.about["queued"]

    @property
    def is_finished(self) -> bool:
        return not self.waiting and not self.running

    @property
    def not_begun(self) -> List[str]:
        """The jobs that wait, or that are on their way to their nodes."""
        return [job for job in (*self.running, *self.waiting) if job not in self.began]

    @property
    def job_inputs(self) -> Dict[str, InputSource]:
        inputs = self.batch["request"]["inputs"]
        return {name: source for name, source in inputs.items() if source["kind"] == "job"}

    @property
    def needs_secrets(self) -> bool:
        """The address of a download counts if it has more than is stored, such as a signature."""
        inputs = self.batch["request"]["inputs"]
        downloads = {name for name, source in inputs.items() if source["kind"] == "download"}
        return bool(self.about["secrets"] or downloads - self.open_addresses.keys())

    @property
    def open_addresses(self) -> Dict[str, Dict[str, str]]:
        """Those of the downloads whose address is stored in full, as `Secrets` has them."""
        found = {}
        for name, source in self.batch["request"]["inputs"].items():
            if source["kind"] == "download":
                place = self.about["inputs"].get(name, "")
                if manifest.digest(place.encode()) == source["key"]:
                    found[name] = {source["member"]: place}
        return found

    def replay(self, lines: bytes) -> int:
        """Take in events, and return how many bytes they filled. A line that a crash cut short was never acted on."""
        whole = lines[: lines.rfind(b"\n") + 1]
        for line in filter(None, whole.splitlines()):
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
                found = json.loads(line)
                for each in [found] if "kind" in found else _from_version_1(found):
                    self.take(kinds.decode(Event, each))
        return len(whole)

    def take(self, event: Event) -> None:
        """The first end of a job stands, unless its files went with its node, or it cannot have another turn."""
        if isinstance(event, Released):
            self.released = True
        elif isinstance(event, Gathered):
            self.gathered[event.name] = event
        elif event.job not in self.members:
            return
        elif isinstance(event, Lost) or (isinstance(event, Ended) and event.job in self.lost):
            self._end(event)
        elif event.job in self.ended:
            return
        elif isinstance(event, Booked):
            self.waiting.pop(event.job, None)
            self.running[event.job] = event
        elif isinstance(event, Unbooked):
            self.running.pop(event.job, None)
            self.waiting = {event.job: None, **self.waiting}
        elif isinstance(event, Began):
            self.waiting.pop(event.job, None)
            self.began[event.job] = self.running.get(event.job)
        else:
            self._end(event)

    def _end(self, event: Ended) -> None:
        self.has_succeeded |= event.state["state"] == "succeeded"
        self.waiting.pop(event.job, None)
        self.running.pop(event.job, None)
        self.lost.pop(event.job, None)
        self.ended[event.job] = event
        if isinstance(event, Lost):
            self.lost[event.job] = event

    def request(self, job: str) -> JobRequest:
        """A job's request, with the outputs that were gathered for it."""
        request = request_of(self.batch, self.members[job])
        gathered = {name: event.source for name, event in self.gathered.items()}
        request["inputs"] = {**request["inputs"], **gathered}
        return request

    def request_to_resume(self, job: str) -> JobRequest:
        """As `request`, but newer outputs will do if none of the batch's jobs has read what was gathered."""
        return self.request(job) if self.began else request_of(self.batch, self.members[job])

    def booked_request(self, booking: Booked) -> JobRequest:
        """A job's request, with its nodes and what it pays for them."""
        request = self.request(booking.job)
        about = request["about"]
        about["nodes"] = booking.nodes
        about["node_share"] = sum(booking.shares)
        about["hourly_usd"] *= about["node_share"]
        request["lane"] = booking.lane
        if about.get("spot"):
            request["booking"] = kinds.encode(booking)
        request["machines"] = [claim.machine for claim in booking.claims]
        return request

    def record(self, job: str, obstacle: Optional[Outcome] = None) -> JobRecord:
        """What the journal knows of a job. `obstacle` is why it waits, if it does."""
        state: JobState = {"phase": "waiting", "behind": None, "attempts": self.batch.get("attempts", [])}
        booking = self.began.get(job)
        if booking:
            about = self.booked_request(booking)["about"]
            state.update({**Outcome("running").as_state(), "phase": "running"})
        else:
            about = request_of(self.batch, self.members[job])["about"]
            waits = obstacle if obstacle and job in self.waiting else Outcome("queued")
            state.update(waits.as_state())
        if job in self.ended:
            state.update({**self.ended[job].state, "phase": "ended"})
        return record_of(about, state)


def _from_version_1(event: Message) -> Iterator[Message]:
    """In version 1 an event's keys told its kind."""
    if event.get("released"):
        yield {"kind": "Released"}
    if "claims" in event:
        yield {**event, "kind": "Booked" if event["claims"] else "Unbooked"}
    if "began" in event:
        yield {**event, "kind": "Began"}
    if "ended" in event:
        yield {**event, "kind": "Ended", "state": event["ended"]}
