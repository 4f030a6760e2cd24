"""What the benchmarks of the edit-to-result loop share: a throw-away project and host, and a stopwatch."""

import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.hosts import Hosts
from tests.rig import Project

# The peak memory of a command and its children, in kB, as the last line of standard error.
_MEASURE = "import os, sys; p = os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]); _, s, u = os.wait4(p, 0)\n"
_MEASURE += "print(u.ru_maxrss, file=sys.stderr); sys.exit(bool(s))"


@contextlib.contextmanager
def bench() -> Iterator[tuple[Project, Hosts]]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(Hosts()) as hosts,
        contextlib.closing(Project(Path(scratch))) as project,
    ):
        project.env.pop("PYTHONDONTWRITEBYTECODE", None)
        yield project, hosts


def source_tree(project: Project, files: int) -> Path:
    """A workload of that many 5 kB files, whose job saves and prints the one that `edit` changes."""
    dice = random.Random(0)
    content = {f"src/{n // 50}/{n}.py": dice.randbytes(2500).hex() for n in range(files)}
    folder: Path = project.workload(f"tree{files}", 'run: tee "$OUTPUT_DIR/result" < edited', content)
    time.sleep(2)  # The digests of files younger than this are not kept.
    return folder


def edit(folder: Path) -> str:
    (folder / "edited").write_text(word := f"{time.time_ns()}\n")
    return word


def deploy_an_edit(project: Project, folder: Path) -> None:
    word = edit(folder)
    project.fab("deploy", folder)
    assert (project.last_run() / "node0/outputs/result").read_text() == word


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def medians(rounds: int, **contenders: Callable[[], object]) -> dict[str, float]:
    """Taking turns, so that a change in the machine's load hits all alike. The first round only warms up."""
    times = [{name: seconds(work) for name, work in contenders.items()} for _ in range(rounds + 1)][1:]
    return {name: statistics.median(each[name] for each in times) for name in contenders}


def measured(project: Project, *command: object) -> tuple[float, float]:
    """Seconds, and peak megabytes on the caller's side. What the command prints is dropped."""
    began = time.perf_counter()
    process = project.spawn(sys.executable, "-c", _MEASURE, *command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    said = process.communicate()[1]
    assert process.returncode == 0, said
    return time.perf_counter() - began, int(said.split()[-1]) / 1000


def report(name: str, **figures: object) -> None:
    rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in figures.items()}
    print(json.dumps({"name": name, **rounded}), flush=True)
