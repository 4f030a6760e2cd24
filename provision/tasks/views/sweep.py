"""Follow a sweep on the terminal: a live table in place of logs, and at the end which run won."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from gpuherd.agent.jobs import results
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.batches import shown_state
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.records import FINAL, JobRecord, is_concurrent
from gpuherd.core.units import format_duration, format_hours, format_usd

from ...api import Job, Sweep
from ...cluster import spending
from ...jobs import find, watch
from ...results import download
from . import console
from .job_list import missing_metrics, stalls, values

_LIVE_ROWS, _RANKED_ROWS = 20, 30
_HEADINGS = ("Job", "State", "Node", "Time", "Cost", "Values")


def is_sweep(jobs: Sweep) -> bool:
    """Whether they are better shown as a table than one after another."""
    return any("sweep" in job.record or (len(jobs) > 1 and is_concurrent(job.record)) for job in jobs)


def _is_random_search(job: JobRecord) -> bool:
    """Of such a sweep only the winner's checkpoints are wanted, so none come home unasked."""
    return "sample_seed" in job


def follow_or_detach(sweep: Sweep, detach: bool) -> int:
    if not detach:
        return wait_and_show(sweep)
    console.say(f"Follow them with: {fab('wait', name=_name(sweep))}")
    print(*(job.id for job in sweep), sep="\n")
    return 0


def _name(sweep: Sweep) -> str:
    """What `--name` takes to pick these jobs."""
    named = len({job.record.get("name") for job in sweep}) == 1 and sweep.name
    return sweep.name if named else "NAME"


def wait_and_show(sweep: Sweep) -> int:
    """Wait for the jobs, fetch each as it ends, and return the highest exit status. Ctrl-C leaves them running."""
    name = _name(sweep)
    try:
        with _live() as draw:
            follower = _Follower(sweep, draw)
            status = sweep.wait(follower.update)
    except KeyboardInterrupt:
        console.say(f"\nThe jobs go on.\n  Wait for them: {fab('wait', name=name)}")
        console.say(f"  Cancel them: {fab('cancel', name=name)}")
        raise
    jobs = [job.record for job in sweep]
    _show_ranking(sweep)
    spent = sum(download.summary(job)["cost_usd"] for job in jobs)
    console.say(find.counts(jobs) + (f"; {format_usd(spent)}" if spent else ""))
    if saved := watch.saved_by_stopping(jobs):
        worth = f", or {format_usd(saved[1])}" if saved[1] else ""
        console.say(f"Stopping early saved about {format_duration(saved[0])} of running{worth}.")
    console.say(f"Results: {sweep.sessions.stack.runs}\nCurves and seeds: {fab('compare', name=name)}")
    if failed := next((job for job in jobs if job["state"] == "failed"), None):
        console.say(f"The first failure: {failed['reason']} {failed['remedy']}".strip())
        with contextlib.suppress(OSError, IndexError):
            log = results.tail(sweep.sessions.stack.runs / failed["id"] / "node0/log.txt")
            console.say(f"Its last line: {log.decode(errors='replace').strip().splitlines()[-1][:200]}")
        console.say(f"Its log: {fab('logs', job=failed['id'])}")
    if lines := stalls(jobs):
        console.say("\n".join(lines))
    if status and not any(job.get("cause") == "held" for job in jobs):
        console.say(f"To run what did not succeed: {fab('resume', name=name)}")
    return status or int(follower.unfetched)


class _Follower:
    def __init__(self, sweep: Sweep, draw: Callable[[list[list[str]], str], None] | None) -> None:
        self.sweep, self.draw = sweep, draw
        self.varied = find.differing([job.record for job in sweep])
        self.ended: dict[str, None] = {}
        self.unfetched = self.projected = self.named_missing_metric = False
        self.at_a_time = 1

    def update(self) -> None:
        jobs = [job.record for job in self.sweep]
        running = [job for job in jobs if job["state"] == "running"]
        self.at_a_time = max(self.at_a_time, len(running))
        for job in (job for job in self.sweep if job.record["state"] in FINAL and job.id not in self.ended):
            self.ended[job.id] = None
            if job.record["nodes"]:
                self._fetch(job)
        if not self.named_missing_metric and (missing := missing_metrics(jobs)):
            self.named_missing_metric = True
            console.warn(f"{missing[0]} To end the sweep: {fab('cancel', name=self.sweep.name)}")
        if not self.projected and any(map(watch.is_under_way, jobs)):
            self._project(jobs)
        if self.draw:
            by_id = {job["id"]: job for job in jobs}
            latest = [by_id[each] for each in list(self.ended)[-_LIVE_ROWS:]]
            shown = [*running, *reversed(latest), *(job for job in jobs if job["state"] == "queued")][:_LIVE_ROWS]
            self.draw([self._row(job) for job in sorted(shown, key=lambda job: job["id"])], find.counts(jobs))

    def _fetch(self, job: Job) -> None:
        if not self.draw:
            console.say(f"[{len(self.ended)}/{len(self.sweep)}] {'  '.join(filter(None, self._row(job.record)))}")
        try:
            if download.is_fetched(job.record, self.sweep.sessions.stack.runs):
                return
            if _is_random_search(job.record):
                job.fetch_metrics()
            else:
                job.fetch(refresh=False)
        except HerdError as error:
            self.unfetched = True
            console.warn(f"Some results have not arrived. {error.cause} Later, run: {fab('fetch', job=job.id)}")

    def _row(self, job: JobRecord) -> list[str]:
        done = download.summary(job)
        cost = format_usd(done["cost_usd"]) if done["cost_usd"] else ""
        spent = [format_duration(done["seconds"]), cost] if job["attempts"] else ["", ""]
        return [job["id"], shown_state(job), ",".join(job["nodes"]), *spent, values(find.settings(job), self.varied)]

    def _project(self, jobs: list[JobRecord]) -> None:
        if not (ahead := watch.project(jobs, self.at_a_time)):
            return
        self.projected = True
        cost = f" and {format_usd(ahead.usd)}" if ahead.usd else ""
        console.say(
            f"Projected total: {format_duration(ahead.seconds)}{cost}; {format_duration(ahead.seconds_left)} to go"
        )
        with contextlib.suppress(HerdError), self.sweep.sessions.borrow() as cluster:
            left = spending.read(cluster).seconds_until_stop(len(cluster.running))
            if left is not None and left < ahead.seconds_left:
                console.warn(
                    f"The budget lasts only {format_hours(left)} more, so the cap will stop the sweep. Its queue is "
                    f"kept. For more time: {spending.raise_it(cluster)}"
                )


@contextlib.contextmanager
def _live() -> Iterator[Callable[[list[list[str]], str], None] | None]:
    """What draws the table and the line below it. None without a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from .tables import layout

    def draw(rows: list[list[str]], footer: str) -> None:
        lines = layout(_HEADINGS, rows, live.console.width, drop=["Cost", "Node", "Time"], fold=["Values"])
        live.update(Text("\n".join([*lines, footer])), refresh=True)

    with Live(console=Console(stderr=True), auto_refresh=False, transient=True) as live:
        yield draw


def _show_ranking(sweep: Sweep) -> None:
    from ...report.entrants import Entrant
    from ...report.ranking import rank
    from .ranking import print_ranking

    runs = sweep.sessions.stack.runs
    entrants = [Entrant(download.summary(job.record), runs / job.id) for job in sweep if job.record["nodes"]]
    try:
        ranking = rank(entrants)
    except HerdError as error:
        if any(each.job["state"] == "succeeded" for each in entrants):
            console.say(f"The runs are not ranked. {error}")
        return
    print_ranking(ranking, _RANKED_ROWS)
    sys.stdout.flush()
    if ranking.question:
        console.say(str(ranking.question))
    if _is_random_search(sweep[0].record):
        winner = ranking.finished[0][0].job["id"] if ranking.finished else "ID"
        console.say(f"Only logs and metrics were fetched. For the best run's files: {fab('fetch', job=winner)}")
