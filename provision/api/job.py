"""A job, as the Python API hands it out."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from gpuherd.agent.protocol.advice import with_advice_for
from gpuherd.agent.protocol.batches import STOPPED_EARLY
from gpuherd.agent.protocol.errors import HerdError, JobError, UsageError
from gpuherd.agent.protocol.records import JobDescription, JobRecord, JobSummary, Outcome, decode, has_started
from gpuherd.core.ssh.agent_client import AgentClient

from ..cluster.destroyed import holder_of
from ..cluster.nodes import Nodes
from ..jobs import find, queue, submit, wait
from ..jobs.follow import follow
from ..progress import LogStream, Sink
from ..results import download
from .sessions import Sessions

if TYPE_CHECKING:
    from gpuherd.agent.telemetry.run_reader import RunMetrics

    from ..jobs.resume import Amendments

Reading = TypeVar("Reading")
Values = Mapping[str, object] | Sequence[str]
"""Names with their values, or `NAME=VALUE` words."""


def as_words(values: Values) -> list[str]:
    if isinstance(values, Mapping):
        return [f"{name}={f'job:{each.id}' if isinstance(each, Job) else each}" for name, each in values.items()]
    return [values] if isinstance(values, str) else list(values)


def as_arguments(args: Sequence[object]) -> list[str]:
    if isinstance(args, str | bytes | Mapping):
        raise UsageError("`args` is a list of words.", "For a line of them, use shlex.split.")
    return [str(word) for word in args]


def as_changes(
    set: Values, code: str | os.PathLike[str], timeout: str | float, env: Values, args: Sequence[object]
) -> "Amendments":
    from ..jobs.resume import Amendments

    return Amendments(as_words(set), os.fspath(code), as_duration(timeout), as_words(env), as_arguments(args))


def as_duration(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:f}s"


class Job:
    """One run of a workload. `record` is what was last heard of it; everything else asks afresh."""

    def __init__(self, sessions: Sessions, record: JobDescription) -> None:
        self.sessions, self.id = sessions, record["id"]
        self.record = decode(JobRecord, {"state": "queued", "attempts": [], "ended": None, **record})

    @property
    def record(self) -> JobRecord:
        return self._record

    @record.setter
    def record(self, record: JobRecord) -> None:
        self._record = with_advice_for(record, self.sessions.stack.given)

    @classmethod
    def announced(cls, sessions: Sessions, cluster: Nodes, queued: JobDescription) -> "Job":
        """A job that has just been queued, of which the sink is told."""
        submit.announce(cluster, queued)
        return cls(sessions, queued)

    def __repr__(self) -> str:
        return f"<Job {self.id}: {self.record['workload']}>"

    def refresh(self) -> JobSummary:
        """Its present record, as in job.json."""
        with self.sessions.borrow(or_destroyed=True) as cluster:
            self.record = find.pick(find.records(cluster, ids=[self.id]), self.id)
        return download.summary(self.record)

    @property
    def state(self) -> str:
        """`queued`, `running`, `succeeded`, `failed`, `cancelled`, `interrupted` or `unknown`."""
        return self.refresh()["state"]

    def wait(self, logs: bool = False, fetch_next: bool = False) -> int:
        """Wait for its end, and return the exit status that `fab wait` would. With `logs` they go to the sink.

        `fetch_next` says that `fetch(refresh=False)` follows, which then starts a round trip sooner.
        """
        with self.sessions.borrow(or_destroyed=True) as cluster:
            self.record = wait.until_ended(cluster, self.record, logs, fetch_next)
        return wait.exit_status(self.record)

    def stream(
        self, nodes: Sequence[str] = (), to_end: bool = True, sink: Sink | None = None, tail: int | None = None
    ) -> None:
        """Hand the logs of these nodes, by default all, to the sink: from their start, or the last `tail` lines."""
        with self.sessions.borrow(or_destroyed=True) as cluster:
            self.record = queue.started(cluster, self.record, to_end)
            if not (ran_on := self.record["nodes"]):
                return
            shown = [node if node in ran_on else cluster.known(node) for node in nodes] or ran_on
            if others := set(shown) - set(ran_on):
                raise JobError(f"Job {self.id} did not run on {min(others)}.", f"It ran on: {', '.join(ran_on)}.")
            with holder_of(cluster, self.record) as holder:
                followed = follow(holder, self.record, shown, to_end, sink=sink, tail=tail)
            self.record = followed if has_started(self.record) else self.record

    def logs(self, node: str = "", tail: int | None = None) -> str:
        """What the script has printed so far. Of several nodes, each line starts with its node's name."""
        collector = _Collector()
        self.stream([node] if node else (), to_end=False, sink=collector, tail=tail)
        names = [name for name in ("", *self.record["nodes"]) if name in collector.streams]
        return "".join(collector.streams[name].text(name) for name in names)

    def fetch(self, refresh: bool = True, code: bool = False, only: str | Sequence[str] = ()) -> Path:
        """Bring its results to `runs/JOB_ID`, also while it runs. Without `refresh`, job.json holds `record`.

        `only` has globs for the files to bring, by name or path, whether or not the workload says to `leave` them.
        """
        if refresh:
            self.refresh()
        with self.sessions.borrow(or_destroyed=True) as cluster:
            if code:
                from ..results.code import fetch_code

                fetch_code(cluster, self.record)
            return download.fetch(cluster, self.record, [only] if isinstance(only, str) else only)

    def fetch_metrics(self) -> Path:
        """Bring home only what a ranking or a report reads, with `record` as its job.json."""
        with self.sessions.borrow(or_destroyed=True) as cluster:
            return download.fetch(cluster, self.record, metrics=True)

    def metrics(self) -> dict[str, float]:
        """The numbers in its metrics.json and the last value of each curve, so far. They are read on its node."""
        return self._read(lambda agent: agent.metrics(self.id), lambda run: run.last_values()) or {}

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        """The steps and values of each curve, so far. They are read on its node."""
        found = self._read(lambda agent: agent.curves(self.id), lambda run: run.points()) or {}
        return {name: [(step, value) for step, value in points] for name, points in found.items()}

    def _read(
        self, on_node: Callable[[AgentClient], Reading], at_home: Callable[["RunMetrics"], Reading]
    ) -> Reading | None:
        """None if it has not started. The logs are fetched only if its node does not answer or no longer has them."""
        job = self.refresh()
        if not job["attempts"]:
            return None
        with self.sessions.borrow(or_destroyed=True) as cluster:
            first = job["nodes"][0]
            if job["cluster"] == cluster.inventory.cluster and not job.get("cleaned"):
                with contextlib.suppress(HerdError):
                    return on_node(cluster.link(first).agent())
        from ..report.run import read_metrics

        return at_home(read_metrics(self.fetch_metrics() / "node0", job).runs()[-1])

    def stop_early(self) -> None:
        """Have it end as `--stop-early` would, with 60 seconds to save, and return without waiting for that."""
        outcome = Outcome("cancelled", reason="It was stopped early by a program.", cause=STOPPED_EARLY)
        if self.refresh()["state"] == "queued":
            with self.sessions.borrow() as cluster:
                cluster.link(cluster.names[0]).agent().withdraw([self.id], outcome)
            self.refresh()
        if self.record["state"] == "running":
            with self.sessions.borrow() as cluster:
                cluster.link(self.record["nodes"][0]).agent().stop_early(self.id, outcome)

    def cancel(self) -> None:
        """End it, with 60 seconds to save, and return once nothing of it is left. One that has ended stays as it is."""
        with self.sessions.borrow(or_destroyed=True) as cluster:
            find.cancel(cluster, [self.id])

    def resume(
        self,
        set: Values = (),
        code: str | os.PathLike[str] = "",
        timeout: str | float = "",
        *,
        env: Values = (),
        args: Sequence[object] = (),
    ) -> "Job":
        """Queue another attempt, which starts with what the last one saved. `code` is a folder with newer code."""
        from ..jobs.resume import resume

        with self.sessions.borrow() as cluster:
            known = find.records(cluster, ids=[self.id])
            queued = resume(cluster, known, self.id, as_changes(set, code, timeout, env, args))
            return Job.announced(self.sessions, cluster, queued)


class _Text(LogStream):
    def __init__(self) -> None:
        self.data = bytearray()

    def feed(self, log: str, data: bytes) -> None:
        if log == "log.txt":
            self.data += data

    def text(self, label: str) -> str:
        text = self.data.decode(errors="replace")
        return "".join(f"{label} | {line}\n" for line in text.splitlines()) if label else text


class _Collector(Sink):
    def __init__(self) -> None:
        self.streams: dict[str, _Text] = {}

    def logs(self, label: str) -> LogStream:
        return self.streams.setdefault(label, _Text())
