"""Hand a batch of jobs to Slurm, each at most once. A submission has a folder in slurm/:

submission.json   the batch and its options; never changes
job.sbatch        the batch script
secrets.json      only its owner can read it; deleted once the last job has ended
journal.log       which of its jobs have begun, and how they have ended or are to end
FIRST-COUNT/      one call of sbatch, for so many jobs from that one on. It is made before the call, and is the jobs'
                  working folder, by which squeue finds them. Slurm's output goes there, and `id` once sbatch answers.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from pathlib import Path
from typing import Callable, ContextManager, Iterable, NamedTuple, Sequence, TypedDict, TypeVar

from ..jobs.batches import JournalFile
from ..jobs.job_folder import JobFolder
from ..jobs.results import BATCH_SCRIPT, tail
from ..protocol import damage
from ..protocol.batches import Batch
from ..protocol.errors import HerdError, JobError, VersionError
from ..protocol.records import ARRAY_TASK, FINAL, Outcome, Secrets, decode
from ..queue import rules
from ..queue.journal import Ended
from ..system import disk
from . import batch_script, commands, explanations, requests

VERSION = 2
LAG_SECONDS = 90
"""How long a new file may take to show on another machine."""
RECORDED = 3
"""The exit status of an allocation whose job has not succeeded, and has recorded why."""
OPENING = "gpuherd: allocation"
"""Starts each allocation's part of Slurm's output."""
Answer = TypeVar("Answer")


class Saved(TypedDict):
    version: int
    batch: Batch
    options: dict[str, str]
    largest: int
    """Of an array at this site."""


class Part(NamedTuple):
    folder: Path
    first: int
    size: int


def names_in(folder: Path) -> list[str]:
    """Listing a folder also makes NFS notice what another machine has changed in it."""
    with contextlib.suppress(FileNotFoundError):
        return sorted(os.listdir(folder))
    return []


def appears(path: Path, ready: Callable[[], object] | None = None) -> bool:
    """Wait for a file that another machine has written, or until it is `ready`."""
    deadline = time.monotonic() + LAG_SECONDS
    while not (ready or path.exists)():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
        names_in(path.parent.parent), names_in(path.parent)
    return True


def locked(root: Path) -> ContextManager[object]:
    """Held by whoever adds a submission, or an event to one's journal."""
    return disk.locked(root / "journal.lock")


def first_taken(
    choices: Sequence[dict[str, str]], shapes: Sequence[commands.Shape], attempt: Callable[[dict[str, str]], Answer]
) -> tuple[dict[str, str], Answer]:
    """Try each of `requests.choices` for as long as sbatch finds no node with such GPUs."""
    options, *others = choices
    try:
        return options, attempt(options)
    except commands.Refused as refusal:
        if not (others and explanations.lacks_such_gpus(refusal)):
            raise explanations.refusal(refusal.cause, options, shapes) from None
    return first_taken(others, shapes, attempt)


class Submission(JournalFile):
    def __init__(self, root: Path, name: str) -> None:
        self.root, self.folder = root, root / "slurm" / name
        self.secrets, path = self.folder / "secrets.json", self.folder / "submission.json"
        saved = decode(Saved, disk.read_intact(path, {"version": int, "batch": damage.BATCH, "options": dict}))
        if not saved:
            raise damage.Damaged.at(path, "missing")
        if saved["version"] > VERSION:
            raise VersionError(f"A newer gpuherd wrote {path}.", "Upgrade gpuherd.")
        self.options, self._largest = saved["options"], saved["largest"]
        super().__init__(saved["batch"], self.folder / "journal.log")
        for job, state in disk.read_json(self.folder / "verdicts.json").get("jobs", {}).items():  # Of version 1.
            self.journal.take(Ended(job, state))
        self.cluster = requests.cluster_of(self.options)
        self.about = self.batch["request"]["about"]
        self.places = {member["id"]: place for place, member in enumerate(self.batch["jobs"])}
        self._indices = _own_indices(self.batch) if "array" in self.options else []
        self._is_array = self._largest > 1 or bool(self._indices)

    @classmethod
    def create(cls, root: Path, batch: Batch, private: Secrets, options: dict[str, str]) -> None:
        """Submit as many of the jobs as Slurm takes. If it takes none, nothing is left of them."""
        about, folder = batch["request"]["about"], root / "slurm" / f"{time.time_ns():x}_{batch['jobs'][0]['id']}"
        largest = commands.largest_array(requests.cluster_of(options)) if len(batch["jobs"]) > 1 else 1
        folder.mkdir(mode=0o700, parents=True)
        try:
            if private["secrets"] or any(private["addresses"].values()):
                _write_private(folder / "secrets.json", private)
            where = "the first" if "batch_script" in about else "each"
            notes = f"Written by gpuherd for {about['workload']}. On {where} node it makes ready and runs:\n\n"
            script = batch_script.script(options, notes + about["command"], "allocation", str(folder))
            (folder / BATCH_SCRIPT).write_bytes(script)
            disk.write_json(
                folder / "submission.json", Saved(version=VERSION, batch=batch, options=options, largest=largest)
            )
            cls(root, folder.name)._send(largest)
        except (HerdError, OSError):
            if not any(folder.glob("[0-9]*")):
                disk.remove(folder)
                raise

    def parts(self) -> list[Part]:
        names = (re.fullmatch(r"(\d+)-(\d+)", name) for name in names_in(self.folder))
        return [Part(self.folder / each[0], int(each[1]), int(each[2])) for each in names if each]

    def task_number(self, place: int, first: int) -> int:
        """Slurm's number for the job at this place, in the array that starts with that at `first`."""
        return self._indices[place] if self._indices else place - first

    def place_of(self, task: int, first: int) -> int:
        """The reverse of `task_number`."""
        return self._indices.index(task) if self._indices else first + task

    def output(self, part: Part, job: str) -> str | None:
        """What Slurm and the batch script printed in the job's last allocation. None if there is no such file."""
        names = {f"slurm-{self.task_number(self.places[job], part.first)}.out", "slurm.out"} & {*names_in(part.folder)}
        if not names:
            return None
        before, opened, after = tail(part.folder / names.pop()).decode(errors="replace").rpartition(OPENING)
        return after.partition("\n")[2] if opened else before + after

    def send_more(self, or_fail: bool = False) -> None:
        """Submit those that Slurm would not take before, as far as it does now.

        With `or_fail`, any other refusal ends them. That is for the login node: compute nodes may be barred.
        """
        if self._unsent():
            try:
                self._send(1)
            except commands.Refused as refusal:
                if or_fail and not explanations.is_too_many(refusal):
                    why = explanations.refusal(refusal.cause, self.options, [])
                    self.decide(self._unsent(), Outcome("failed", 1, why.cause, why.remedy, cause=why.code))
            except commands.Silent:
                pass

    def _unsent(self) -> list[str]:
        rest = list(self.places)[max((part.first + part.size for part in self.parts()), default=0) :]
        purged = rest and self.has_started(JobFolder(self.root, rest[0]))
        self.catch_up()
        if purged or rules.hold(self.journal) or not rest - self.journal.ended.keys():
            return []
        return rest

    def _send(self, size: int) -> None:
        """Slurm does not say how many more it would take, so arrays grow until one is refused, and then shrink."""
        with disk.locked(self.folder / "sending"):
            most = self._largest
            while rest := self._unsent():
                size = min(size, most, len(rest))
                try:
                    self._call_sbatch(len(self.places) - len(rest), size)
                    size *= 2
                except commands.Refused as refusal:
                    if size == 1 or not explanations.is_too_many(refusal):
                        raise
                    most = size // 2

    def _call_sbatch(self, first: int, size: int) -> None:
        folder = self.folder / f"{first}-{size}"
        folder.mkdir()
        own = {"chdir": str(folder), "output": "slurm.out", "open-mode": "append"}
        if self._is_array:
            own.update(array=self._array(first, size), output="slurm-%a.out")
        words = batch_script.as_words({**self.options, **own, "error": own["output"]})
        try:
            (folder / "id").write_text(commands.submit([*words, str(self.folder / BATCH_SCRIPT), str(first)]))
        except HerdError as error:
            if not isinstance(error, commands.Silent) or error.never_reached:
                folder.rmdir()
            raise

    def _array(self, first: int, size: int) -> str:
        """The value of `--array` for so many jobs from that one on."""
        if not self._indices:
            return f"0-{size - 1}"
        _, percent, at_a_time = self.options["array"].partition("%")
        return ",".join(map(str, self._indices[first : first + size])) + percent + at_a_time

    def decide(self, jobs: Iterable[str], outcome: Outcome) -> None:
        """End jobs that cannot note it themselves. They never start again from this submission."""
        with locked(self.root):
            self.end(jobs, outcome)

    def end(self, jobs: Iterable[str], outcome: Outcome) -> None:
        """As `decide`, for a caller who holds the lock."""
        self.catch_up()
        state = outcome.as_state(time.time())
        self.note(*[Ended(job, state) for job in jobs if job not in self.journal.ended])

    def tasks(self, jobs: Iterable[str]) -> list[str]:
        """Slurm's ids of those of these jobs that it has taken."""
        places, found = sorted(self.places[job] for job in jobs), []
        for part in self.parts():
            with contextlib.suppress(FileNotFoundError):
                number = (part.folder / "id").read_text()
                own = [place for place in places if part.first <= place < part.first + part.size]
                tasks = (self.task_number(place, part.first) for place in own)
                found += [f"{number}_{task}" if self._is_array else number for task in tasks]
        return found

    def has_started(self, job: JobFolder) -> bool:
        """Whether the job's folder is this submission's, and not only that of an attempt before a resume."""
        about = disk.read_json(job.folder / "request.json").get("about", {})
        return bool(about.get("queued", 0) >= self.about["queued"])

    def forget_secrets(self) -> None:
        """Unless a job still needs them."""
        if not self.secrets.exists():
            return
        self.catch_up()
        jobs = (JobFolder(self.root, each) for each in reversed(list(self.places)) if each not in self.journal.ended)
        if all(self.has_started(job) and job.saved_state().get("state") in FINAL for job in jobs):
            disk.remove(self.secrets)


def _own_indices(batch: Batch) -> list[int]:
    """Where a batch script's header asks for an array, each job is the task of that number for Slurm too."""
    values = [{**batch["request"]["about"]["vars"], **member["vars"]}.get(ARRAY_TASK, "") for member in batch["jobs"]]
    if not all(value.isdecimal() for value in values):
        raise JobError(f"{ARRAY_TASK} is the number of a task of the script's array.", "Give it a whole number.")
    return [int(value) for value in values]


def _write_private(path: Path, private: Secrets) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        if os.fstat(file.fileno()).st_mode & 0o077:
            remedy = "Choose a `workDir` that keeps file permissions, or run without secrets."
            raise JobError(f"Others could read the job's secrets in {path.parent}.", remedy, "secrets")
        json.dump({"version": 1, **private}, file)
