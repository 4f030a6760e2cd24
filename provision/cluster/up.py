"""`fab up`: `pulumi up`, tried in as many ways as the stack's backend knows."""

import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gpuherd.core.backends.interface import backend_named
from gpuherd.core.pulumi_state import pulumi_environment

from . import locks
from .stack import Stack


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
        """Run a Pulumi command and pass its output on to the sink. Returns that output if it fails, else nothing."""
        stack = self.stack
        options = ["--non-interactive", "--yes", "--skip-preview", "--suppress-outputs", "--color=never"]
        command = Stack(stack.name, stack.base).command(*words, *options)

        def attempt() -> str:
            said = []
            with subprocess.Popen(
                command,
                env={**pulumi_environment(), **variables},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            ) as pulumi:
                for line in pulumi.stdout or ():
                    said.append(line.decode(errors="replace").rstrip())
                    stack.sink.say(said[-1])
            return "\n".join([*said, "It failed."]) if pulumi.returncode else ""

        return locks.update(stack.folder, stack.name, attempt)


def bring_up(stack: Stack, agree: Callable[[str], None]) -> None:
    """`agree` is told the price before anything is rented, and raises to call it off."""
    spec = stack.spec()
    backend_named(spec.backend).bring_up(stack, spec, PulumiUpdates(stack), agree)
