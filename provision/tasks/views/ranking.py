"""What `fab compare` prints."""

from pathlib import Path

from gpuherd.agent.protocol.batches import shown_state
from gpuherd.core.units import format_duration, format_usd

from ...jobs.find import differing
from ...report.ranking import Ranking
from . import console
from .job_list import values

MOST_GROUPS = 20


def print_ranking(found: Ranking, most: int | None = None) -> None:
    """The table and the sentences below it, with no more than `most` of either."""
    varied, ranked = differing([run.job for run, _ in found.runs]), len(found.finished)
    is_paid = any(run.job["cost_usd"] for run, _ in found.runs)
    rows = [
        [
            str(place) if place <= ranked else "",
            run.label,
            run.job.get("name") or "",
            shown_state(run.job),
            "n/a" if value is None else f"{value:.5g}",
            values(run.settings, varied),
            format_duration(run.job["seconds"]),
            format_usd(run.job["cost_usd"]) if is_paid else "",
        ]
        for place, (run, value) in enumerate(found.runs, 1)
    ]
    groups = found.seed_groups()
    seeds = [
        f"Over {count}{f' of {tried}' * (tried > count)} seeds: {mean:.5g} ± {spread:.2g}"
        + f" {values(rest, varied)}".rstrip()
        for rest, count, mean, spread, tried in groups[:MOST_GROUPS]
    ]
    if len(groups) > MOST_GROUPS:
        seeds.append(f"... and {len(groups) - MOST_GROUPS:,} more such groups, on the page of `fab compare`.")
    metric = f"{found.metric}, {found.order}" if found.question else found.metric
    console.print_table(
        ["Rank", "Job", "Name", "State", metric, "Values", "Time", "Cost"],
        rows[:most],
        drop=["Name", "Cost", "Time", "State"],
        fold=["Values"],
    )
    if most and len(rows) > most:
        print(f"... and {len(rows) - most:,} more")
    for note in [*found.basis(), *seeds, *found.differences()][:most]:
        console.show(note)


def show(found: Ranking, page: Path) -> None:
    print_ranking(found)
    print(f"Curves: {page}")
