"""Links to a Slurm cluster. One connection, to its login node, serves all nodes of every job."""

import threading
from collections.abc import Sequence
from typing import Any

from gpuherd.agent.protocol.frames import Message
from gpuherd.core.ssh.link import Frames, Link


class LoginLink(Link):
    """Threads take turns on it, so requests are asked ahead only in a deploy, which has it to itself."""

    module = "slurm.serve"
    may_stay = False  # Sites ask that nothing be left running on a login node.

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._turn = threading.RLock()

    def call(
        self, do: str, payload: bytes = b"", frames: Frames | None = None, then: Sequence[Message] = (), **named: object
    ) -> Any:
        with self._turn:
            return super().call(do, payload, frames, then if do in ("size", "enqueue") else (), **named)


class BehindLogin(Link):
    """A job's second or later node. It is never connected to: its files are in the shared folder."""

    def __init__(self, name: str, login: Link) -> None:
        super().__init__(name, login.route, login.work_dir, str)
        self._login = login

    def call(
        self, do: str, payload: bytes = b"", frames: Frames | None = None, then: Sequence[Message] = (), **named: object
    ) -> Any:
        return self._login.call(do, payload, frames, (), on=self.name, **named)

    def put(self, message: Message, payload: bytes = b"") -> None:
        self._login.put({**message, "on": self.name}, payload)
