"""Several jobs, waited for and fetched as one."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from gpuherd.agent.protocol.records import StopEarly

from ..jobs import find, wait
from ..results import download
from .job import Job
from .sessions import Sessions


def stop_rule(metric: str) -> StopEarly | None:
    if not metric:
        return None
    from ..report.ranking import direction

    name, low = direction(metric, "--stop-early")
    return StopEarly(metric=name, lower_is_better=low)


class Sweep(list[Job]):
    """A list of jobs, in the order in which they were queued."""

    def __init__(self, sessions: Sessions, jobs: Iterable[Job]) -> None:
        super().__init__(jobs)
        self.sessions = sessions

    @property
    def name(self) -> str:
        return (self[0].record.get("name") or "") if self else ""

    def wait(self, changed: Callable[[], object] = lambda: None) -> int:
        """Wait until each job has ended or needs the user, and return the highest exit status.

        `changed` is called whenever the jobs' records have been brought up to date.
        """
        from ..jobs.watch import watch

        with self.sessions.borrow(or_destroyed=True) as cluster:
            for records in watch(cluster, [job.record for job in self]):
                for job, record in zip(self, records, strict=True):
                    job.record = record
                changed()
        return max((wait.exit_status(job.record) for job in self), default=0)

    def fetch(self) -> list[Path]:
        """Bring home the results of those that have started."""
        return [job.fetch(refresh=False) for job in self._started()]

    def _started(self) -> list[Job]:
        """Those that have started, after all records have been brought up to date."""
        with self.sessions.borrow(or_destroyed=True) as cluster:
            latest = {record["id"]: record for record in find.records(cluster, ids=[job.id for job in self])}
        for job in self:
            job.record = latest.get(job.id, job.record)
        return [job for job in self if job.record["nodes"]]

    def compare(self, metric: str | None = None) -> dict[str, Any]:
        """Their ranking, as `fab compare --json` prints it. `metric` is as `--metric` takes it."""
        from ..report.entrants import Entrant
        from ..report.ranking import rank

        runs = self.sessions.stack.runs
        for job in self._started():
            if not download.is_fetched(job.record, runs):
                job.fetch_metrics()
        ranking = rank([Entrant(download.summary(job.record), runs / job.id) for job in self], metric or "")
        if ranking.question:
            raise ranking.question
        return ranking.as_json()

    def cancel(self) -> None:
        with self.sessions.borrow(or_destroyed=True) as cluster:
            find.cancel(cluster, [job.id for job in self])
