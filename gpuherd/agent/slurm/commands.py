"""Slurm's own programs, with the options and output of version 20.11."""

from __future__ import annotations

import contextlib
import os
import re
import select
import shutil
import subprocess
import time
from itertools import accumulate
from pathlib import Path
from typing import Iterable, NamedTuple, Sequence

from ..environments import login
from ..protocol.advice import reconfigure
from ..protocol.errors import HerdError

_PATIENCE = 60.0
_SILENCE = re.compile("Unable to contact slurm controller|timed out|Zero Bytes were transmitted|in standby mode", re.I)
FULL = "sleeping and retrying"
"""What sbatch says when Slurm holds as many jobs as it can."""
# These would filter or reshape an answer, or reach a job from where it was submitted.
_MISLEADING = ("SQUEUE_", "SINFO_", "SCANCEL_", "SSH_", "SBATCH_WAIT", "SBATCH_ARRAY", "CUDA_VISIBLE_DEVICES")
_WIDTHS = {
    **dict.fromkeys(("ArrayJobID", "ArrayTaskID", "State", "StartTime", "EndTime", "exit_code", "RestartCnt"), 24),
    **dict.fromkeys(("Reason", "NodeList"), 200),
}
WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "BOOT_FAIL", "DEADLINE", "REVOKED"),
)


class Refused(HerdError):
    """Slurm said no, in the words of `cause`."""

    code = "slurm-refused"


class Silent(HerdError):
    """The controller did not answer. Unless it was never reached, it may have acted all the same."""

    code = "slurm-silent"

    @property
    def never_reached(self) -> bool:
        return "connect failure" in self.cause


class SqueueLine(NamedTuple):
    """A line of squeue."""

    id: str
    """`12`, or `12_3` for a task of an array."""
    state: str
    reason: str
    start: float | None
    """Of a waiting job, Slurm's estimate."""
    end: float | None
    exit_code: int
    restarts: int
    nodes: str
    folder: str
    cluster: str


class Shape(NamedTuple):
    """Those nodes of a partition that are alike."""

    partition: str
    is_default: bool
    is_up: bool
    most_minutes: int | None
    default_minutes: int | None
    most_nodes: int
    """In one job."""
    nodes: int
    cpus: int
    memory_mib: int
    gpus: dict[str, int]
    """By type, which may be empty."""


def find(root: Path) -> None:
    """Some sites put Slurm on the PATH only in a login's profile."""
    if not shutil.which("sbatch"):
        os.environ.update(login.variables(root))
    if not shutil.which("sbatch"):
        remedy = f"Name the cluster's login node with: {reconfigure('hosts', 'login.example.edu')}"
        raise HerdError("There is no sbatch on this host, even after a login.", remedy, "no-slurm")


def _variables() -> dict[str, str]:
    inherited = ("SLURM_", "SLURMD_", "TMPDIR") if "SLURM_JOB_ID" in os.environ else ()
    kept = (
        name for name in os.environ if name.startswith("SLURM_CONF") or not name.startswith(_MISLEADING + inherited)
    )
    return {name: os.environ[name] for name in kept}


def run(*command: str, both: bool = False, **variables: str) -> str:
    """What the program printed; with `both`, on standard error too."""
    if not shutil.which(command[0]):
        raise Refused(f"There is no {command[0]} on {os.uname().nodename}")
    with subprocess.Popen(
        command,
        env={**_variables(), **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        out, complaint = _listen(process)
    said = " ".join(re.sub(rf"(?m)^{command[0]}: (error: )?|^Try .*--help.*", "", complaint).split())
    if process.returncode and _SILENCE.search(said):
        remedy = "Running jobs go on. Try again in a few minutes; `scontrol ping` on the login node says if it is back."
        raise Silent(f"Slurm's controller does not answer: {said.rstrip('.')}.", remedy)
    if process.returncode:
        raise Refused(said or out.strip())
    return out + said if both else out


def _listen(process: subprocess.Popen[bytes]) -> tuple[str, str]:
    """Both outputs. A program that hangs, or sets out to try again for minutes, is ended."""
    assert process.stdout and process.stderr
    heard = {process.stdout: bytearray(), process.stderr: bytearray()}
    pipes, deadline = list(heard), time.monotonic() + _PATIENCE
    while pipes and FULL.encode() not in heard[process.stderr]:
        ready = select.select(pipes, [], [], max(0, deadline - time.monotonic()))[0]
        if not ready:
            heard[process.stderr] += b" It timed out."
            break
        for pipe in ready:
            data = os.read(pipe.fileno(), 1 << 16)
            heard[pipe] += data
            if not data:
                pipes.remove(pipe)
    if pipes:
        process.kill()
    return os.fsdecode(bytes(heard[process.stdout])), heard[process.stderr].decode(errors="replace")


def on(cluster: str) -> list[str]:
    """The words that turn a command to another cluster than this machine's."""
    return [f"--clusters={cluster}"] if cluster else []


def submit(words: Sequence[str]) -> str:
    """The new job's id. A site's plugin may print other lines before it."""
    said = run("sbatch", "--parsable", *words)
    found = re.findall(r"(?m)^(?:Submitted batch job )?(\d+)(?:;.*)?$", said)
    if not found:
        raise Silent(f"sbatch named no job: {said.strip()}")
    return str(found[-1])


def queue(below: Path, cluster: str) -> dict[tuple[str, int], SqueueLine]:
    """The user's jobs that work below this folder, with those that have just ended, in one query.

    They go by their folder and their number in an array, so a job is found even if sbatch never told its id.
    """
    widths = {**_WIDTHS, "WorkDir": len(os.fsencode(below)) + 200}
    columns, ends = ",".join(f"{name}:{width}" for name, width in widths.items()), [*accumulate(widths.values())]
    words = ["--all", "--array", "--noheader", "--states=all", f"--user={os.getuid()}", f"--Format={columns}"]
    found = {}
    for line in os.fsencode(run("squeue", *on(cluster), *words, SLURM_TIME_FORMAT="%s")).splitlines():
        cells = (os.fsdecode(line[begin:stop]).strip() for begin, stop in zip([0, *ends], ends))
        job, task, state, start, end, status, restarts, reason, nodes, folder = cells
        if folder.startswith(f"{below}/"):
            name = f"{job}_{task}" if task.isdigit() else job
            numbers = _number(start), _number(end), exit_code(status), _number(restarts) or 0
            found[folder, _number(task) or 0] = SqueueLine(name, state, reason, *numbers, nodes, folder, cluster)
    return found


def exit_code(text: str) -> int:
    """squeue prints a wait status, or from version 23.02 `STATUS:SIGNAL`."""
    number = _number(text) or 0
    return number if ":" in text else number >> 8


def _number(text: str) -> int | None:
    digits = re.match(r"\d+", text.strip())
    return int(digits[0]) if digits else None


def minutes(text: str) -> int | None:
    """A time limit in any of Slurm's notations, rounded up. None if there is no limit, or it cannot be read."""
    parts = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip())
    if not parts:
        return None
    numbers = [int(each) for each in parts[2].split(":")]
    units = (3600, 60, 1) if parts[1] or len(numbers) == 3 else (60, 1)
    return -(-(int(parts[1] or 0) * 86400 + sum(number * unit for number, unit in zip(numbers, units))) // 60) or None


def shapes(cluster: str) -> list[Shape]:
    """Empty where the site keeps its nodes or partitions private."""
    words = ["--all", "--exact", "--noheader", "--format=%P|%a|%l|%L|%s|%D|%c|%m|%G"]
    with contextlib.suppress(Refused):
        return read_shapes(run("sinfo", *on(cluster), *words))
    return []


def read_shapes(text: str) -> list[Shape]:
    found = []
    for cells in (line.split("|") for line in text.splitlines() if line.count("|") == 8):
        name, up, most, default, size, *amounts, gres = cells
        nodes, cpus, memory = (_number(each) or 0 for each in amounts)
        counts = re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)(?=$|[,(])", gres.strip())
        limits = minutes(most), minutes(default), _number(size.rpartition("-")[2]) or 1 << 30
        gpus = {kind: int(count) for kind, count in counts}
        found.append(Shape(name.rstrip("*"), name.endswith("*"), up == "up", *limits, nodes, cpus, memory, gpus))
    return found


def largest_array(cluster: str) -> int:
    """1 where arrays are turned off, or the site does not tell."""
    with contextlib.suppress(Refused):
        config = run("scontrol", *on(cluster), "show", "config")
        return max(1, min(map(int, re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)), default=1))
    return 1


def signals_every_process() -> bool:
    """Whether Slurm's SIGTERM goes to all of a job's processes. Under cgroups it goes to a task's first, by default."""
    with contextlib.suppress(HerdError):
        config = run("scontrol", "show", "config")
        return "proctrack/cgroup" not in config or bool(re.search(r"SignalChildrenProcesses\s*=\s*yes", config, re.I))
    return True


def own_id() -> str:
    """Of the job that this runs in. An array's last task has the array's own id, which would stand for all."""
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}" if task else os.environ["SLURM_JOB_ID"]


def own_job() -> dict[str, str]:
    """What the controller says of the job that this runs in. Empty if it does not answer."""
    with contextlib.suppress(HerdError):
        return dict(re.findall(r"\b(JobState|Restarts|PreemptTime)=(\S+)", run("scontrol", "show", "job", own_id())))
    return {}


def own_node() -> dict[str, str]:
    """What the controller says of the compute node that this runs on. Empty if it does not tell."""
    with contextlib.suppress(HerdError):
        said = run("scontrol", "show", "node", os.environ["SLURMD_NODENAME"])
        return dict(re.findall(r"\b(NodeAddr|Gres)=(\S+)", said))
    return {}


def working_in(folder: Path) -> list[str]:
    """The ids of the user's unfinished jobs that work in this folder. Empty if the controller does not answer."""
    with contextlib.suppress(HerdError):
        said = run("squeue", "--noheader", "--states=PENDING,RUNNING", f"--user={os.getuid()}", "--format=%F %Z")
        jobs = (line.partition(" ") for line in said.splitlines())
        return sorted({job for job, _, place in jobs if f"{place}/".startswith(f"{folder.resolve()}/")})
    return []


def own_address() -> str:
    """Where Slurm reaches the compute node that this runs on."""
    return own_node().get("NodeAddr") or os.uname().nodename


def cancel(ids: Sequence[str], cluster: str) -> None:
    """Cancel jobs, of which some may have ended meanwhile. The tasks of an array go in one request."""
    tasks: dict[str, list[str]] = {}
    for job, _, task in (each.partition("_") for each in ids):
        tasks.setdefault(job, []).extend(filter(None, [task]))
    words = [f"{job}_[{','.join(own)}]" if own else job for job, own in tasks.items()]
    with contextlib.suppress(Refused):
        if words:
            run("scancel", *on(cluster), *words)


def cancel_lines(lines: Iterable[SqueueLine]) -> None:
    """Cancel these jobs, each on its own cluster."""
    ids: dict[str, list[str]] = {}
    for line in lines:
        ids.setdefault(line.cluster, []).append(line.id)
    for cluster, own in ids.items():
        cancel(own, cluster)


def set_held(ids: Sequence[str], held: bool) -> None:
    """Hold or release waiting jobs, of which some may have started meanwhile."""
    for start in range(0, len(ids), 1000):
        with contextlib.suppress(HerdError):
            run("scontrol", "uhold" if held else "release", ",".join(ids[start : start + 1000]))
