"""`fab up`: `pulumi up`, tried in as many ways as the stack's backend knows."""

import random
import re
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core import notify
from gpuherd.core.backends.interface import backend_named
from gpuherd.core.pulumi_state import SOLD_OUT, pulumi_environment
from gpuherd.core.units import format_duration

from ..progress import QUIET
from . import locks
from .stack import Stack

if TYPE_CHECKING:
    from gpuherd.core.spec import ClusterSpec

_FIRST_PAUSE, _LONGEST_PAUSE = 60.0, 600.0
"""Seconds between two rounds of tries. The pause doubles."""
_STEP = re.compile(r" [-+~*<=> ]{2} \S+:\S+ (?P<name>\S+) (?:(?P<act>[a-z ]+) \([\d.]+m?s\))? ?(?P<message>.*)")
"""A line of Pulumi's progress, with the resource's latest message."""
_TALLY = re.compile(r"(\d+ (warning|error|message)s?(; )?)*")


def worth_showing(lines: Iterable[str]) -> Iterator[str]:
    """Pulumi's output, without the steps of anything but nodes. A message among them is shown once."""
    heard, is_summary = set(), False
    for line in lines:
        is_summary |= line in ("Diagnostics:", "Outputs:", "Resources:")
        step = None if is_summary else _STEP.fullmatch(line)
        if not step:
            if line and not line.startswith("@ "):
                yield line
        elif step["message"] not in heard and not _TALLY.fullmatch(step["message"]):
            heard.add(step["message"])
            yield step["message"]
        elif step["act"] and not step["act"].startswith("refresh"):
            node = re.search(r"-(node\d+)$", step["name"])
            if node:
                yield f"{node[1]}: {step['act']}"


@dataclass(frozen=True)
class PulumiUpdates:
    """Changes a stack, which it always names: selecting it even for a moment would misdirect other commands."""

    stack: Stack

    def up(self, variables: Mapping[str, str]) -> str:
        return self.run(["up", "--refresh"], variables)

    def destroy(self, urns: list[str]) -> str:
        targets = [*(f"--target={urn}" for urn in urns), "--target-dependents"] if urns else []
        return self.run(["destroy", *targets], {})

    def run(self, words: list[str], variables: Mapping[str, str]) -> str:
        """Run a Pulumi command and tell the sink how it goes. Returns its output if it fails, else nothing."""
        stack = self.stack
        options = ["--non-interactive", "--yes", "--skip-preview", "--suppress-outputs", "--color=never"]
        command = Stack(stack.name, stack.base).command(*words, *options)

        def attempt() -> str:
            said: list[str] = []

            def noted(line: bytes) -> str:
                said.append(line.decode(errors="replace").rstrip())
                return said[-1]

            with subprocess.Popen(
                command,
                env={**pulumi_environment(), **variables},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            ) as pulumi:
                for line in worth_showing(map(noted, pulumi.stdout or ())):
                    stack.sink.say(line)
            return "\n".join([*said, "It failed."]) if pulumi.returncode else ""

        return locks.update(stack.folder, stack.name, attempt)


def bring_up(stack: Stack, agree: Callable[[str], None]) -> None:
    """`agree` is told the price before anything is rented, and raises to call it off."""
    spec = stack.spec()
    backend_named(spec.backend).bring_up(stack, spec, PulumiUpdates(stack), agree)


def bring_up_within(seconds: float, stack: Stack, agree: Callable[[str], None]) -> None:
    """As `bring_up`, again and again while all is sold out. The stack's hook is told how that ends."""
    spec = stack.spec(secrets=True)
    hook = spec.notify

    def tell(state: str, text: str) -> None:
        if hook:
            try:
                notify.send(hook.get_secret_value(), f"{stack.project}/{stack.name}", "up", "up", state, text)
            except HerdError as error:
                stack.sink.warn(str(error))

    try:
        _keep_trying(seconds, stack, spec, agree)
    except HerdError as error:
        tell("failed", f"The cluster did not come up. {error.cause.splitlines()[0]}")
        raise
    inventory = stack.inventory()
    price = f", and costs ${inventory.hourly_usd:.2f} an hour" if inventory.hourly_usd else ""
    tell("up", f"The cluster is up{price}.")


def _keep_trying(seconds: float, stack: Stack, spec: "ClusterSpec", agree: Callable[[str], None]) -> None:
    """Only the first round asks, and shows Pulumi's output. It has been through every type and region."""
    updates = PulumiUpdates(stack)
    deadline = time.time() + seconds  # By the wall clock, so that a laptop which wakes the next day rents nothing.
    pause = _FIRST_PAUSE
    while True:
        try:
            backend_named(spec.backend).bring_up(stack, spec, updates, agree)
            return
        except HerdError as error:
            if error.code != SOLD_OUT or not _rest(stack, error, pause, deadline):
                raise
        updates, agree = PulumiUpdates(replace(stack, sink=QUIET)), stack.sink.say
        pause = min(2 * pause, _LONGEST_PAUSE)


def _rest(stack: Stack, shortage: HerdError, pause: float, deadline: float) -> bool:
    """Wait for the next round. Returns whether there is time for one."""
    seconds = pause * random.uniform(0.8, 1)  # A class that starts together does not try together.
    left = deadline - time.time()
    if seconds >= left:
        return False
    stack.sink.say(shortage.cause)
    stack.sink.say(f"Trying again in {format_duration(seconds)}, and for up to {format_duration(left)}.")
    time.sleep(seconds)
    return time.time() < deadline
