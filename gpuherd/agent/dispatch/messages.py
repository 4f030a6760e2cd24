"""What a scheduler, its workers and a client's agent say to each other."""

import socket
from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional, Union

from ..protocol import kinds
from ..protocol.early_stopping import Reports
from ..protocol.frames import Message
from ..protocol.records import Contact, InputSource, JobRequest, JobState, Outcome, Secrets
from ..queue.booking import NodeSize
from ..runner import peers

PROTOCOL = 2
"""Processes with another number belong to another release, and are not spoken to."""


@dataclass
class Wake:
    """From a client's agent: look at the queue again."""

    secrets: Dict[str, Secrets]
    """By batch."""
    nodes: List[str]
    running: List[str]
    is_public: bool
    """Other nodes have to be able to call."""


@dataclass
class Join:
    """From a worker, which keeps the connection."""

    node: str
    size: NodeSize
    paused: bool


Call = Union[Wake, Join]


@dataclass
class Woken:
    wanted: List[str]
    """The nodes that waiting jobs could use, and that have no worker at work."""


@dataclass
class Retired:
    """It listens on loopback only, and makes way for a scheduler that other nodes can call."""

    secrets: Dict[str, Secrets]


Answer = Union[Woken, Retired]


@dataclass
class Start:
    request: JobRequest
    private: Secrets
    cards: List[int]
    is_resumed: bool
    """It goes on from files that the node must have."""


@dataclass
class Watch:
    """Say what has become of a job that the node may have been given before."""

    job: str
    queued: float


@dataclass
class Recall:
    """Say which of these jobs the node has started."""

    turns: Dict[str, float]
    """For each job, when it was queued."""


@dataclass
class Stop:
    job: str
    outcome: Outcome


@dataclass
class Beside:
    """Another job has come to share a card with this one."""

    job: str
    other: str


@dataclass
class HandOver:
    """Send the first node a job's outputs, for the input of that name of a batch."""

    batch: str
    name: str
    source: InputSource
    parent_queued: float


@dataclass
class StayAwake:
    """A waiting job needs the node, which therefore is not idle."""


@dataclass
class Quit:
    """There is no more work."""


Order = Union[Start, Watch, Recall, Stop, Beside, HandOver, StayAwake, Quit]


@dataclass
class Availability:
    size: NodeSize
    paused: bool


@dataclass
class Taken:
    job: str
    queued: float
    contact: Contact
    """Of its supervisor, for the job's other nodes."""


@dataclass
class Missing:
    """The node does not have the job, and has not started it."""

    job: str
    queued: float


@dataclass
class Recalled:
    requests: List[JobRequest]


@dataclass
class Progress:
    job: str
    queued: float
    curve: Reports


@dataclass
class Storing:
    """The job's script has succeeded. It needs its room no more, and only waits for the store."""

    job: str
    queued: float


@dataclass
class Over:
    job: str
    queued: float
    state: JobState
    last_line: str = ""
    curve: Optional[Reports] = None


@dataclass
class HandedOver:
    batch: str
    name: str
    parent_queued: float
    source: InputSource = field(default_factory=InputSource)
    """Empty if the node does not have those outputs, or cannot give them."""
    failure: Optional[Outcome] = None


JobReport = Union[Taken, Missing, Progress, Storing, Over]
Report = Union[Availability, Taken, Missing, Recalled, Progress, Storing, Over, HandedOver]


def tell(connection: socket.socket, message: object) -> None:
    peers.tell(connection, kinds.encode(message))


def hear(connection: socket.socket, expected: Any) -> Any:
    """The next message, of one of the `expected` kinds. None if the connection has ended."""
    return understood(peers.listen_to(connection, dict), expected)


def understood(message: Optional[Message], expected: Any) -> Any:
    try:
        return kinds.decode(expected, message or {})
    except ValueError:
        return None
