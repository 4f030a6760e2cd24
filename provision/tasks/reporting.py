"""Tasks that show how a job is doing, and why."""

from collections.abc import Sequence

from .connecting import open_nodes, stack_named
from .decorator import task
from .views import console

_PATTERN = "NAME=REGEX: read a curve from the log, as `metrics` in workload.yaml does. May be repeated."


@task(
    job="A job's id, its end or its name (default: all that run, else the latest).", once="Print one view and return."
)
def top(job: str = "", once: bool = False, json: bool = False, stack: str = "") -> None:
    """Watch all nodes and GPUs, with each job's step, rate, spend and time left."""
    from ..interactive.top import budget_end, snapshot
    from .views.top import watch

    with open_nodes(stack) as cluster:
        if json:
            console.print_json(snapshot(cluster, job, budget_end(cluster)))
        else:
            watch(cluster, job, once)


@task(
    job="A job's id, its end or its folder (default: the running job, else the latest). Repeat it to compare runs.",
    pattern=_PATTERN,
)
def report(job: Sequence[str] = (), pattern: Sequence[str] = (), json: bool = False, stack: str = "") -> None:
    """Say what held a job back, how its training went and what it cost, and write runs/JOB_ID/report.html."""
    from ..report import page, summary
    from ..report.analysis import analyse
    from ..report.folders import locate
    from ..report.run import load, parse_patterns
    from .views.report import show, show_comparison

    patterns = parse_patterns(pattern)
    folders = locate(stack_named(stack), job)
    runs = [analyse(load(folder, patterns), stack) for folder in folders]
    pages = [page.write(run, runs, folder) for run, folder in zip(runs, folders, strict=True)]
    if len(runs) > 1 and json:
        console.print_json(summary.comparison_json(runs, pages))
    elif len(runs) > 1:
        show_comparison(runs, pages)
    elif json:
        console.print_json(summary.as_json(runs[0], pages[0]))
    else:
        show(runs[0], pages[0])


@task(
    job="A job's id, its end or its folder. May be repeated (default: all jobs of the latest one's workload).",
    metric="A metric. After it, :min or :max says which way is better, and :best takes each run's best point.",
    pattern=_PATTERN,
)
def compare(
    name: str = "",
    job: Sequence[str] = (),
    metric: str = "",
    pattern: Sequence[str] = (),
    json: bool = False,
    stack: str = "",
) -> None:
    """Rank runs by a metric, say in what they differ, and overlay their curves in runs/compare.html."""
    from ..report import page
    from ..report.entrants import Entrant
    from ..report.folders import to_compare
    from ..report.ranking import rank
    from ..report.run import parse_patterns, with_patterns
    from .views import ranking as view

    target, patterns = stack_named(stack), parse_patterns(pattern)
    found = rank(
        [Entrant(with_patterns(each, patterns), folder) for each, folder in to_compare(target, name, job)], metric
    )
    if json:
        console.print_json(found.as_json())
    else:
        view.show(found, page.write_comparison(found, target.runs))
    if found.question:
        raise found.question
