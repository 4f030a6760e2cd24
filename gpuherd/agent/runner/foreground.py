"""Work that a client watches, and that ends if the client goes: a build, a server's start, a command."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
from pathlib import Path
from typing import IO, Callable

from ..environments import activation
from ..files.checkout import Checkout
from ..protocol.errors import SetupError
from ..protocol.records import BuildRequest, GpuShare, LaunchPlan, Secrets
from ..system import disk
from ..system.process_runner import ProcessRunner
from . import launch

Show = Callable[[str, bytes], object]
"""Passes on output at once, as part of the log of that name."""


def _relay(root: Path, pipes: dict[int, str], ended: Callable[[], bool], client: IO[bytes], show: Show) -> None:
    """Pass on output until the work ends.

    A process left in the background may hold a pipe for ever, so the end of the pipes is not waited for.
    """
    while True:
        over = ended()
        ready = select.select([*pipes, client.fileno()], [], [], 0 if over else 0.1)[0]
        if client.fileno() in ready:
            raise EOFError
        for pipe in ready:
            data = os.read(pipe, 1 << 20 if over else 1 << 16)
            if data:
                show(pipes[pipe], data)
            else:
                del pipes[pipe]
        if over or not pipes:
            return
        disk.mark_busy(root)


def build(
    root: Path, request: BuildRequest, private: Secrets, client: IO[bytes], show: Show, share: GpuShare | None = None
) -> LaunchPlan:
    """Make a workload ready as a job would, and return the plan."""
    checkout, answer = Checkout(root, request["checkout"]), root / f"build-{os.getpid()}.json"

    def step() -> int:
        with disk.locked(checkout.lock, lambda: print("Waiting for the job that is using its folder", flush=True)):
            return launch.report_to(
                answer, lambda: launch.make_ready(root, request, private, request["checkout"], share)
            )

    printed, pipe = os.pipe()
    runner = ProcessRunner(step, pipe, private["secrets"].values())
    os.close(pipe)
    _relay(root, {printed: "setup.txt"}, lambda: False, client, show)
    os.close(printed)
    failed, plan = runner.result() != 0, disk.read_record(answer, LaunchPlan)
    disk.remove(answer)
    if failed:
        raise SetupError(
            plan.get("cause", "The set-up failed."), plan.get("remedy", "The cause is above."), plan.get("code", "")
        )
    return plan


def command(root: Path, script: str, variables: dict[str, str], client: IO[bytes], show: Show) -> int:
    """Run in bash in the home folder, with the node's own software. Returns the exit status."""
    with subprocess.Popen(
        ["bash", "-c", script],
        cwd=Path.home(),
        env={**os.environ, "PATH": activation.host_path(root), **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        assert process.stdout and process.stderr
        pipes = {process.stdout.fileno(): "log.txt", process.stderr.fileno(): "setup.txt"}
        try:
            _relay(root, pipes, lambda: process.poll() is not None, client, show)
        except (EOFError, BrokenPipeError):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGHUP)
            raise
    return process.returncode if process.returncode >= 0 else 128 - process.returncode
