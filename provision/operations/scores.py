"""One number for each job in a list: the metric that `fab compare` would rank it by, as far as it has come."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.telemetry import metric_names
from gpuherd.core.ssh.link import Link

from ..cluster.nodes import Nodes
from ..results.retention import KeptJob

_MOST_READ, _MOST_ASKED = 200, 32
"""Of the newest jobs, so that a long list stays quick: those that are read at home, and on their nodes."""


class Score(NamedTuple):
    metric: str
    value: float


def scores(cluster: Nodes, jobs: Sequence[KeptJob]) -> dict[str, Score]:
    """By job id. Nothing is fetched for it, and a job whose metrics cannot be read has none."""
    started = [job for job in jobs if job["nodes"] and not job["moved"]][-_MOST_READ:]
    on_nodes = _ask_nodes(cluster, [job for job in started if not job["fetched"]][-_MOST_ASKED:])
    by_workload = defaultdict(list)
    for job in started:
        by_workload[job["workload"], job.get("workload_file")].append(job)
    found: dict[str, Score] = {}
    for alike in by_workload.values():
        at_home = _read([job for job in alike if job["ended"] and job["id"] not in on_nodes], cluster.stack.runs)
        found |= at_home
        chosen = next((score.metric for score in at_home.values()), "")
        for job in alike:
            if score := _pick(on_nodes.get(job["id"], {}), chosen, job.get("rank_by") or ""):
                found[job["id"]] = score
    return found


def _read(jobs: list[KeptJob], runs: Path) -> dict[str, Score]:
    """A job that holds several runs has the value of its best."""
    jobs = [job for job in jobs if (runs / job["id"]).is_dir()]
    if not jobs:
        return {}
    from ..report.entrants import Entrant
    from ..report.ranking import rank

    with suppress(HerdError):
        ranking = rank([Entrant(job, runs / job["id"]) for job in jobs])
        if not metric_names.meaning(ranking.metric).bookkeeping:
            worst_first = reversed(ranking.runs)
            return {run.job["id"]: Score(ranking.metric, value) for run, value in worst_first if value is not None}
    return {}


def _ask_nodes(cluster: Nodes, jobs: list[KeptJob]) -> dict[str, dict[str, float]]:
    """The last value of each metric, for the jobs whose first node answers."""
    here = [job for job in jobs if job["cluster"] == cluster.inventory.cluster and not job.get("cleaned")]
    found = {}

    def ask(link: Link) -> None:
        for job in (job for job in here if job["nodes"][0] == link.name):
            try:
                if job["ended"]:
                    found[job["id"]] = link.agent().metrics(job["id"])
                else:  # That reads only the ends of its logs.
                    found[job["id"]] = link.agent().glance(job["id"]).get("scalars", {})
            except HerdError:
                if not link.is_open:
                    return

    leaders = {job["nodes"][0] for job in here}
    cluster.attempt(ask, [name for name in cluster.running if name in leaders and not cluster.is_silent(name)])
    return found


def _pick(values: dict[str, float], chosen: str, rank_by: str) -> Score | None:
    """`chosen` is the metric of the workload's other jobs. Until it is logged, the fittest other stands in."""
    offered = metric_names.splits(dict.fromkeys(values, 0))
    if chosen and (name := metric_names.same(chosen, offered)):
        return Score(chosen, values[name]) if math.isfinite(values[name]) else None
    asked = metric_names.Goal.parse(rank_by).metric
    name = (asked and metric_names.resolve(asked, offered)) or next(iter(metric_names.by_merit(offered)), "")
    return Score(name, values[name]) if name and math.isfinite(values[name]) else None
