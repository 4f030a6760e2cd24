"""The queue on a local node with four pretended cards: `python benchmarks/sweep.py [PART]...`.

booking  48 runs of five seconds: the share of the time for which a card runs a script, and the gaps between scripts.
queue    1,000 jobs that wait: the time to queue them, and the memory that they add to the node.
lists    `fab jobs`, `status` and `compare` once a sweep of 1,000 has run. `many_jobs.py` has the time of every task.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import time
from pathlib import Path

from bench_rig import bench, medians, report, seconds

from tests.rig import Project, mentioning

CARDS = 4
TIMED = """
cpus: 0
vars: {N: }
run: |
  began=$EPOCHREALTIME; sleep 5
  echo "[$CUDA_VISIBLE_DEVICES, $began, $EPOCHREALTIME]" > "$OUTPUT_DIR/times.json"
"""
QUICK = 'cpus: 0\nvars: {SEED: }\nrun: |\n  echo "{\\"loss\\": $LR.$SEED}" > "$OUTPUT_DIR/metrics.json"'


def values(name: str, count: int) -> str:
    return f"--sweep={name}={','.join(map(str, range(count)))}"


def booking(project: Project) -> None:
    took = seconds(lambda: project.fab("deploy", project.workload("timed", TIMED), values("N", 48)))
    runs = sorted(json.loads(path.read_text()) for path in project.folder.glob("runs/20*/node0/outputs/times.json"))
    gaps = [after[1] - before[2] for before, after in itertools.pairwise(runs) if before[0] == after[0]]
    span = max(ended for _, _, ended in runs) - min(began for _, began, _ in runs)
    busy = sum(ended - began for _, began, ended in runs) / CARDS
    report(
        f"{len(runs)} runs of five seconds",
        busy_percent=100 * busy / span,
        busy_percent_of_the_command=100 * busy / took,
        median_gap_ms=1000 * statistics.median(gaps),
        longest_gap_ms=1000 * max(gaps),
    )


def megabytes(project: Project) -> float:
    """Of the node's processes, with shared pages counted once."""
    total = 0
    for pid in mentioning(f"GPUHERD_LOCAL_NODE={project.home}"):
        with contextlib.suppress(OSError, IndexError):
            total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().partition("Pss:")[2].split()[0])
    return total / 1000


def queue(project: Project) -> None:
    folder = project.workload("long", f"gpus: {CARDS}\nvars: {{N: }}\nrun: sleep 3600")
    project.detach(folder)
    time.sleep(2)
    before = megabytes(project)
    one = seconds(lambda: project.detach(folder, "--nodes=1"))
    took = seconds(lambda: project.detach(folder, values("N", 1000)))
    time.sleep(2)
    report("1,000 waiting jobs", seconds=took, times_one_job=took / one, added_mb=megabytes(project) - before)
    project.fab("cancel", "--all")


def lists(project: Project) -> None:
    grid = values("LR", 100), values("SEED", 10)
    took = seconds(lambda: project.fab("deploy", project.workload("quick", QUICK), *grid, "--name=quick"))
    tasks = {name: lambda name=name: project.fab(name) for name in ("jobs", "status", "compare")}
    report("1,000 finished jobs", run_and_fetch_seconds=took, **medians(3, **tasks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["booking", "queue", "lists"], metavar="PART")
    asked = parser.parse_args()
    if unknown := set(asked.parts) - {"booking", "queue", "lists"}:
        parser.error(f"There is no part {min(unknown)!r}. Choose from: booking, queue, lists")
    for part in asked.parts:
        with bench() as (project, _):
            project.pretend_gpus(CARDS)
            project.up(backend="local")
            {"booking": booking, "queue": queue, "lists": lists}[part](project)


if __name__ == "__main__":
    main()
