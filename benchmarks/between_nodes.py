"""An input and a checkpoint from one node to another over TLS, beside the last release that sent them in the clear.

Two `local` nodes on loopback, so the processor sets the rate. Each time is that of the job's set-up, less that of a
job with nothing to pass on. Arguments: megabytes, and rounds.
"""

import os
import statistics
import sys
from pathlib import Path

from bench_rig import bench, report

from tests.release.releases import RELEASES, Release
from tests.rig import Project

IN_THE_CLEAR = RELEASES[1]
SAVE = """
run: |
  if [ $ATTEMPT = 2 ]; then exec rm "$OUTPUT_DIR/checkpoint"; fi
  if [ $NODE_RANK = 0 ]; then cp "$FILE" "$OUTPUT_DIR/checkpoint"; exit 1; fi
  sleep 600
vars: {FILE: ''}
retries: 1
"""


def setup_seconds(project: Project) -> float:
    attempts = project.last_job()["attempts"]
    since = attempts[-2]["ended"] if len(attempts) > 1 else attempts[-1]["began"]
    return float(attempts[-1]["started"] - since)


def pass_input(project: Project, data: Path) -> float:
    """The first node has it, and the second has not."""
    with data.open("r+b") as file:
        file.write(os.urandom(16))
    project.fab("deploy", project.workload("first", "run: 'true'\nnodes: 1"), "--input", f"DATA={data}")
    os.sync()
    project.fab("deploy", project.workload("both", "run: 'true'"), "--input", f"DATA={data}")
    return setup_seconds(project)


def pass_checkpoint(project: Project, data: Path) -> float:
    os.sync()
    project.fab("deploy", project.workload("save", SAVE), "--set", f"FILE={data}")
    return setup_seconds(project)


def compare(megabytes: int, rounds: int) -> None:
    with bench() as (now, hosts), bench() as (before, _):
        before.env |= Release(IN_THE_CLEAR, hosts.folder).env
        large, small = hosts.folder / "large", hosts.folder / "small"
        small.write_bytes(bytes(16))
        with large.open("wb") as file:
            for _ in range(megabytes):
                file.write(os.urandom(10**6))
        projects = {"tls": now, "clear": before}
        for project in projects.values():
            project.up(backend="local", nodes=2)
        for name, work in (("input", pass_input), ("checkpoint", pass_checkpoint)):
            times: dict[str, list[float]] = {kind: [] for kind in projects}
            for _ in range(rounds):
                for kind, project in projects.items():
                    times[kind].append(work(project, large) - work(project, small))
                    project.fab("clean")
            tls, clear = (megabytes / statistics.median(each) for each in times.values())
            report(f"{name}, {megabytes} MB", tls_mb_per_s=tls, clear_mb_per_s=clear, ratio=tls / clear)


if __name__ == "__main__":
    compare(*[int(word) for word in sys.argv[1:]] or [1000, 3])
