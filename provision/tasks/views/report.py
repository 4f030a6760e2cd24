"""What `fab report` prints."""

from pathlib import Path

from gpuherd.agent.protocol.advice import addressed
from gpuherd.agent.protocol.batches import shown_state
from gpuherd.core.units import format_duration

from ...jobs import losses
from ...report import scaling
from ...report.analysis import Analysis
from ...report.summary import PHASES, beside, comparison_table, cost, hardware
from . import console

_LEAST_USEFUL_FIRST = ("Training", "Step", "GPUs", "Bottleneck", "Scaling efficiency", "Cost for the same work", "Cost")


def show(found: Analysis, page: Path) -> None:
    job = found.run.job
    phases = found.phases.seconds()
    times = [f"{PHASES[name]} {format_duration(seconds)}" for name, seconds in phases.items() if round(seconds)]
    outlook = scaling.outlook(found)
    lines = [
        ("Job", f"{job['id']}: {job['workload']} on {hardware(found)}, {shown_state(job)}"),
        ("Reason", " ".join(filter(None, (job.get("reason"), addressed(job.get("remedy", ""), "", job["id"]))))),
        ("Bottleneck", f"{found.bottleneck.verdict}. {found.bottleneck.summary}"),
        ("  Try", found.bottleneck.advice),
        ("Share", found.share.advice if found.share else ""),
        ("Beside it", beside(found)),
        ("Training", f"{found.training.verdict}. {found.training.summary}"),
        ("  Try", found.training.advice),
        *(("  Unread", problem) for problem in found.run.problems[:5]),
        ("Speed", found.speed),
        ("Exchange", found.run.exchange),
        ("More nodes", "" if outlook == scaling.TOO_SHORT else outlook),
        ("Time", ", ".join(times)),
        ("Cost", cost(found) if job["hourly_usd"] else ""),
        *(("Spot", sentence) for sentence in losses.sentences(job)),
        ("Page", str(page)),
    ]
    for label, text in lines:
        if text:
            console.show_labelled(f"{label:<12}", "".join(letter if letter.isprintable() else "?" for letter in text))


def show_comparison(runs: list[Analysis], pages: list[Path]) -> None:
    for run, page in zip(runs, pages, strict=True):
        show(run, page)
        print()
    basis, headings, cells = comparison_table(runs)
    console.print_table(headings, cells, drop=_LEAST_USEFUL_FIRST)
    console.show(basis)
