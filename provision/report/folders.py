"""Find a job's folder in runs/, and fetch what a report reads if its cluster or its store can be reached."""

import json
import stat
from collections.abc import Sequence
from pathlib import Path

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.damage import Damaged
from gpuherd.agent.protocol.errors import HerdError, VersionError
from gpuherd.agent.protocol.records import FINAL, JobRecord, JobSummary, decode
from gpuherd.agent.system import disk
from gpuherd.agent.telemetry import tensorboard

from ..cluster.destroyed import open_cluster
from ..cluster.nodes import Nodes
from ..cluster.stack import Stack
from ..jobs import find
from ..results import download, runs_folder

_NEEDED = {"id", "workload", "state", "nodes", "attempts", "submitted", "seconds", "hourly_usd", "cost_usd"}


def read_job(folder: Path) -> JobSummary:
    path = folder / "job.json"
    try:
        job = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        job = {}
    if job.get("version", 1) != download.JOB_JSON_VERSION:
        raise VersionError(f"{path} has version {job['version']}, which this gpuherd cannot read.", "Upgrade gpuherd.")
    if _NEEDED - set(job):
        raise HerdError(f"{path} is damaged.", f"Get it again with: {fab('fetch', job=folder.name)}")
    return decode(JobSummary, job)


def saved_files(node: Path) -> dict[str, str]:
    """The place on disk of each file that a job saved, by its path in the node's folder."""
    found = (
        f"{part}/{path}"
        for part in ("outputs", "files")
        for path, status in disk.walk(f"{node}/{part}")
        if stat.S_ISREG(status.st_mode)
    )
    return {path: f"{node}/{path}" for path in found}


def may_hold_curves(path: str) -> bool:
    return tensorboard.is_event_file(path) or path.endswith((".csv", ".jsonl", "trainer_state.json"))


def locate(stack: Stack, wanted: Sequence[str]) -> list[Path]:
    """The folders of the jobs that `--job` names; with none, of the running or latest job."""
    given = {word: stack.base / word for word in wanted if word and Path(stack.base, word, "job.json").is_file()}
    words = [word for word in wanted or [""] if word not in given]
    found = dict(zip(words, _refreshed(stack, words), strict=True)) if words else {}
    return list(dict.fromkeys({**given, **found}[word] for word in wanted or [""]))


def to_compare(stack: Stack, name: str, wanted: Sequence[str]) -> list[tuple[JobSummary, Path]]:
    """The jobs that `--name` and `--job` pick, or else all of the latest one's workload, each with its folder."""
    found = {folder: read_job(folder) for folder in (locate(stack, wanted) if wanted else [])}
    if name or not wanted:
        known = _fetched(stack)

        def chosen() -> list[JobSummary]:
            jobs = find.named(sorted(known.values(), key=lambda job: job["submitted"]), name)
            latest = find.pick(jobs[-1:])
            same = (latest["workload"], latest.get("workload_file"))
            return [job for job in jobs if name or (job["workload"], job.get("workload_file", same[1])) == same]

        try:
            with open_cluster(stack) as cluster:
                live = {job["id"]: job for job in find.records(cluster)}
                known |= {each: _summary(job, known.get(each)) for each, job in live.items()}
                _fetch_each(cluster, [live[job["id"]] for job in chosen() if job["id"] in live])
        except HerdError as error:
            if not known or error.code == "job":
                raise
            if error.code not in ("no-project", "no-stack", "no-cluster"):
                stack.sink.warn(f"{error.cause} This is what has been fetched so far.")
        runs = stack.runs
        found |= {runs / job["id"]: job for job in chosen()}
    return [(job, folder) for folder, job in found.items()]


def _summary(job: JobRecord, copy: JobSummary | None) -> JobSummary:
    return copy if copy and job.get("cause") == Damaged.code else download.summary(job)


def _fetch_each(cluster: Nodes, jobs: list[JobRecord]) -> None:
    """One that cannot be had holds up no other. A node that does not answer is not waited for again."""
    runs, failures = cluster.stack.runs, []
    for job in (job for job in jobs if job["nodes"] and not download.is_fetched(job, runs)):
        try:
            download.fetch(cluster, job, metrics=True)
        except HerdError as error:
            if error.code == "unreachable":
                raise
            failures.append(error.cause)
    if failures:
        cluster.sink.warn(f"Not all is home of {len(failures)} of these jobs. {failures[0]}")


def _fetched(stack: Stack) -> dict[str, JobSummary]:
    found: dict[str, JobSummary] = {}
    for folder in stack.runs.glob("*"):
        if folder.name == runs_folder.LATEST:
            continue
        try:
            found[folder.name] = {**read_job(folder), "id": folder.name}
        except (FileNotFoundError, NotADirectoryError):
            continue
        except HerdError as error:
            stack.sink.warn(error.cause)
    return found


def _refreshed(stack: Stack, words: list[str]) -> list[Path]:
    fetched = _fetched(stack)
    known: dict[str, JobRecord] = {}

    def picked() -> list[JobRecord]:
        # A copy that says "running" may be of a cluster that is long gone, and must not hide later jobs.
        copies = {name: decode(JobRecord, {**job, "state": ""}) for name, job in fetched.items()}
        every = sorted((copies | known).values(), key=lambda job: job["submitted"])
        usual = list(known.values()) or every
        started = [job for job in usual if job["nodes"]] or usual
        return [find.pick(every if word else started, word) for word in words]

    try:
        with open_cluster(stack) as cluster:
            known.update({job["id"]: job for job in find.records(cluster)})
            for job in picked():
                if job["id"] in known:
                    download.fetch(cluster, job, metrics=True)
    except HerdError as error:
        if not (known or fetched):
            raise
        chosen = picked()  # Raises again if the trouble was an unknown job.
        # With a finished job in runs/, it is no news that there is no cluster.
        if known or stack.given or any(fetched[job["id"]]["state"] not in FINAL for job in chosen):
            stack.sink.warn(f"{error.cause} The report shows what has been fetched so far.")
    return [stack.runs / job["id"] for job in picked()]
