"""What `fab compare` prints."""

from pathlib import Path

from gpuherd.core.units import format_duration, format_usd

from ...jobs.find import differing
from ...report.ranking import Ranking
from . import console
from .job_list import values


def table(found: Ranking) -> tuple[list[str], list[list[str]], list[str]]:
    """Headings, rows, and the sentences that go below them."""
    varied, ranked = differing([run.job for run, _ in found.runs]), len(found.finished)
    rows = [
        [
            str(place) if place <= ranked else "",
            run.job["id"],
            run.job.get("name") or "",
            run.job["state"],
            "n/a" if value is None else f"{value:.5g}",
            values(run.job["vars"], varied),
            format_duration(run.job["seconds"]),
            format_usd(run.job["cost_usd"]),
        ]
        for place, (run, value) in enumerate(found.runs, 1)
    ]
    seeds = [
        f"Over {count} seeds: {mean:.5g} ± {spread:.2g} {values(rest, varied)}".strip()
        for rest, count, mean, spread in found.seed_groups()
    ]
    metric = f"{found.metric}, {'lowest' if found.lower_is_better else 'highest'} first"
    return ["", "Job", "Name", "State", metric, "Values", "Time", "Cost"], rows, [*seeds, *found.differences()]


def show(found: Ranking, page: Path) -> None:
    headings, rows, notes = table(found)
    console.print_table(headings, rows)
    print(*notes, f"Curves: {page}", sep="\n")
