"""A job, as the Python API hands it out."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuherd.agent.protocol.advice import with_advice_for
from gpuherd.agent.protocol.errors import JobError
from gpuherd.agent.protocol.records import JobDescription, JobRecord, JobSummary, decode, has_started

from ..cluster.nodes import Cluster
from ..jobs import find, queue, submit, wait
from ..jobs.follow import follow
from ..progress import LogStream, Sink
from ..results import download
from .sessions import Sessions

Values = Mapping[str, object] | Sequence[str]
"""Names with their values, or `NAME=VALUE` words."""


def as_words(values: Values) -> list[str]:
    if isinstance(values, Mapping):
        return [f"{name}={f'job:{each.id}' if isinstance(each, Job) else each}" for name, each in values.items()]
    return [values] if isinstance(values, str) else list(values)


def as_duration(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:f}s"


class Job:
    """One run of a workload. `record` is what was last heard of it; everything else asks afresh."""

    def __init__(self, sessions: Sessions, record: JobDescription, rerent: int = 0) -> None:
        self.sessions, self.id, self._rerent = sessions, record["id"], rerent
        self.record = decode(JobRecord, {"state": "queued", "attempts": [], "ended": None, **record})

    @property
    def record(self) -> JobRecord:
        return self._record

    @record.setter
    def record(self, record: JobRecord) -> None:
        self._record = with_advice_for(record, self.sessions.stack.given)

    @classmethod
    def announced(cls, sessions: Sessions, cluster: Cluster, queued: JobDescription) -> "Job":
        """A job that has just been queued, of which the sink is told."""
        submit.announce(cluster, queued)
        return cls(sessions, queued, rerent=queued["retries"])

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
            self.record = wait.until_ended(cluster, self.record, logs, self._rerent, fetch_next)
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
            followed = follow(cluster, self.record, shown, to_end, sink=sink, tail=tail)
            self.record = followed if has_started(self.record) else self.record

    def logs(self, node: str = "", tail: int | None = None) -> str:
        """What the script has printed so far. Of several nodes, each line starts with its node's name."""
        collector = _Collector()
        self.stream([node] if node else (), to_end=False, sink=collector, tail=tail)
        names = [name for name in ("", *self.record["nodes"]) if name in collector.streams]
        return "".join(collector.streams[name].text(name) for name in names)

    def fetch(self, refresh: bool = True, code: bool = False) -> Path:
        """Bring its results to `runs/JOB_ID`, also while it runs. Without `refresh`, job.json holds `record`."""
        if refresh:
            self.refresh()
        with self.sessions.borrow(or_destroyed=True) as cluster:
            if code:
                from ..results.code import fetch_code

                fetch_code(cluster, self.record)
            return download.fetch(cluster, self.record)

    def cancel(self) -> None:
        """End it, with 60 seconds to save, and return once nothing of it is left. One that has ended stays as it is."""
        with self.sessions.borrow(or_destroyed=True) as cluster:
            find.cancel(cluster, [self.id])

    def resume(self, set: Values = (), code: str | os.PathLike[str] = "", timeout: str | float = "") -> "Job":
        """Queue another attempt, which starts with what the last one saved. `code` is a folder with newer code."""
        from ..jobs.resume import Changes, resume

        with self.sessions.borrow() as cluster:
            cluster.wake(cluster.names)
            record = find.pick(find.records(cluster, ids=[self.id]), self.id)
            queued = resume(cluster, record, Changes(as_words(set), os.fspath(code), as_duration(timeout)))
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
