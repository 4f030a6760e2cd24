"""The list of checks that a preflight fills in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core.backends.aws.account import AwsError
from gpuherd.core.checks import Check


class Checklist(list[Check]):
    _topic = ""

    @contextmanager
    def topic(self, name: str, needed: bool = False) -> Iterator[None]:
        """An error inside fails the check. A question that AWS will not answer only warns, unless it is `needed`."""
        self._topic = name
        try:
            yield
        except HerdError as error:
            if isinstance(error, AwsError) and not needed:
                self.note("warn", f"Not checked. {error.cause}", error.remedy)
            else:
                self.note("fail", error.cause, error.remedy)

    def note(self, status: Literal["ok", "warn", "fail"], detail: str, remedy: str = "") -> None:
        self.append(Check(self._topic, status, detail, remedy))
