"""Write report.html and compare.html. Each is one file with no script, that fetches nothing."""

import os
import re
from pathlib import Path

import jinja2
import numpy as np
from markupsafe import Markup

from gpuherd.agent.protocol.advice import COMMAND, fab
from gpuherd.agent.protocol.batches import shown_state
from gpuherd.agent.protocol.records import JobDescription, is_concurrent
from gpuherd.agent.telemetry import metric_names
from gpuherd.core.units import format_duration, format_usd

from ..jobs import losses
from ..jobs.find import counts, differing
from . import chart, scaling, summary
from .analysis import Analysis
from .chart import Chart, Line
from .entrants import Entrant
from .finding import brief
from .ranking import Ranking
from .run import NodeReadings

MOST_OTHER_CURVES = 24
MOST_COLOURED, MOST_DRAWN = 7, 100
_LONGEST_LABEL = 80
_MOST_POINTS, _TEXT_COST = 5_000_000, 25
"""A point in text takes so many times as long to read as one of TensorBoard's."""
_WAITS = {"step_time": "step", "data_wait": "waiting for data", "comm_wait": "waiting for peers"}


def _prose(text: object) -> Markup:
    """Sentences that were written for a terminal, with their commands and what is in backticks set as code."""
    parts = re.split(f"(`[^`]+`|{COMMAND})", str(text))
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(part.strip("`")) if index % 2 else part for index, part in enumerate(parts))


def _commit(job: JobDescription) -> str:
    """Which code ran, in words. Empty if it was in no repository."""
    state = job.get("git")
    if not state or not state["commit"]:
        return ""
    branch = f" on {state['branch']}" if state["branch"] else ""
    return f"commit {state['commit'][:10]}{branch}{', with uncommitted changes' * state['dirty']}"


def _render(template: str, target: Path, **values: object) -> Path:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"brief": brief, "dollars": format_usd, "duration": format_duration, "state": shown_state}
    templates.filters["prose"] = _prose
    text = templates.get_template(template).render(**values)
    target.parent.mkdir(mode=0o700, exist_ok=True)
    draft = target.with_name(f".report.{os.getpid()}")
    draft.touch(mode=0o600)  # runs/ may be the user's own folder, and open to all.
    draft.write_text(text, encoding="utf-8", errors="replace")
    return draft.replace(target)


def write_comparison(found: Ranking, folder: Path) -> Path:
    return _render("compare.html", folder / "compare.html", **comparison(found))


def write(found: Analysis, compared: list[Analysis], folder: Path) -> Path:
    others, left_out = _others(found)
    sections = {"Training": _training(found), **_machines(found), "Other scalars": others}
    return _render(
        "page.html",
        folder / "report.html",
        found=found,
        job=found.run.job,
        commit=_commit(found.run.job),
        shared=summary.beside(found),
        hardware=summary.hardware(found),
        cost=summary.cost(found),
        spot=losses.sentences(found.run.job),
        outlook=scaling.outlook(found),
        tensorboard=fab("tensorboard", stack=found.stack),
        phase_names=summary.PHASES,
        comparison=summary.comparison_table(compared) if len(compared) > 1 else None,
        compared_charts=list(filter(None, _compared(compared))),
        sections={title: list(filter(None, charts)) for title, charts in sections.items()},
        left_out=left_out,
    )


def _lines(found: Analysis, labels: dict[str, str]) -> list[Line]:
    curves = {label: found.run.curve(role) for role, label in labels.items()}
    return [Line(label, curve.step, curve.value) for label, curve in curves.items() if curve]


def _training(found: Analysis) -> list[Chart | None]:
    def held_out(role: str) -> dict[str, str]:
        curve = found.run.curve(role)
        is_test = curve and metric_names.meaning(curve.tag).split == metric_names.TEST
        return {role: "test" if is_test else "validation"}

    steps = _lines(found, _WAITS)
    if not steps and (loss := found.run.curve("train_loss")):
        steps = [Line("step", loss.step[1:], np.diff(loss.time) / np.maximum(1, np.diff(loss.step)))]
    curves = {node.name: node.roles.get("comm_wait") for node in found.run.nodes}
    waits = [Line(name, curve.step, curve.value) for name, curve in curves.items() if curve]
    return [
        chart.by_step(
            "Loss", _lines(found, {"train_loss": "training", **held_out("eval_loss")}), from_zero=False, full=True
        ),
        chart.by_step("BLEU", _lines(found, held_out("bleu"))),
        chart.by_step("Accuracy", _lines(found, held_out("accuracy"))),
        chart.by_step("Learning rate", _lines(found, {"lr": "learning rate"})),
        chart.by_step("Step time, s", steps),
        chart.by_step("Waiting for peers, s a step", waits if len(waits) > 1 else []),
        chart.by_step(f"Rate, {found.usage.unit}/s", _lines(found, {"rate": "rate"})),
    ]


def _machines(found: Analysis) -> dict[str, list[Chart | None]]:
    run = found.run
    if not run.job["attempts"]:
        return {}
    times = np.array([(attempt["began"], attempt["ended"]) for attempt in run.attempts])

    def draw(title: str, lines: list[Line], top: float = 0) -> Chart | None:
        return chart.by_time(title, lines, (times[0, 0], times[-1, 1]), found.phases.spans, top)

    def gpus(column: str, unit: float = 1) -> list[Line]:
        cards = run.paid_gpus if is_concurrent(run.job) else run.gpus
        return [chart.thin(Line(gpu.label, gpu.readings["time"], gpu.readings[column] / unit)) for gpu in cards]

    def hosts(columns: dict[str, str], unit: float = 1, nodes: list[NodeReadings] = run.nodes) -> list[Line]:
        return [
            chart.thin(Line(f"{node.name} {label}".strip(), node.host["time"], node.host[column] / unit))
            for node in nodes
            for column, label in columns.items()
        ]

    traffic = hosts({"net_sent_bps": "sent", "net_received_bps": "received"}, 1e9 / 8)
    baseline = [Line("baseline", line.x, line.y) for line in hosts({"link_gbps": ""}, nodes=run.nodes[:1])]
    hours = np.cumsum(np.column_stack([np.zeros(len(times)), np.diff(times)])) / 3600
    return {
        "GPUs": [
            draw("Utilisation, %", gpus("utilisation"), 100),
            draw("GPU memory, GiB", gpus("memory_mib", 1024)),
            draw("Power, W", gpus("power_w")),
            draw("SM clock, MHz", gpus("sm_mhz")),
            draw("Temperature, °C", gpus("temperature_c")),
        ],
        "Hosts and cost": [
            draw("Network, Gbit/s", baseline + traffic),
            draw("CPU, %", hosts({"cpu": "busy", "iowait": "I/O wait"}), 100),
            draw("Cores used by the job", hosts({"job_cores": ""})),
            draw("Host memory, GiB", hosts({"memory_mib": ""}, 1024)),
            draw("Disk, MB/s", hosts({"disk_read_bps": "read", "disk_write_bps": "written"}, 1e6)),
            draw("Cost, $", [Line("cost", times.ravel(), hours * (run.job["hourly_usd"] or np.nan))]),
        ],
    }


def _others(found: Analysis) -> tuple[list[Chart | None], int]:
    """The first node's curves that no other chart shows, and how many more there are."""
    node = next((node for node in found.run.nodes if node.curves), found.run.nodes[0])
    shown = {metric_names.meaning(curve.tag).measure for curve in node.roles.values()}
    rest = [curve for curve in node.curves if not curve.role or metric_names.meaning(curve.tag).measure not in shown]
    several = len({curve.folder for curve in node.curves}) > 1
    charts = [
        chart.by_step(f"{curve.tag} ({curve.folder})" if several else curve.tag, [Line("", curve.step, curve.value)])
        for curve in rest[:MOST_OTHER_CURVES]
    ]
    return charts, len(rest) - len(charts)


def _compared(runs: list[Analysis]) -> list[Chart | None]:
    titles = {"train_loss": "Training loss", "eval_loss": "Validation loss"} if len(runs) > 1 else {}
    return [
        chart.by_step(title, [line for run in runs for line in _lines(run, {role: run.run.job["id"]})], False)
        for role, title in titles.items()
    ]


def comparison(found: Ranking) -> dict[str, object]:
    """What compare.html shows: the best runs' curves in colour, over a bounded number of the others."""
    runs = [run for run, _ in found.runs]
    varied, seeds = differing([run.job for run in runs]), found.seed_groups()
    best, rest = runs[:MOST_COLOURED], runs[MOST_COLOURED:]
    drawn = min(len(rest), MOST_DRAWN - len(best), _affordable(runs))
    others = [rest[index * len(rest) // drawn] for index in range(drawn)]

    def lines(metric: str, among: list[Entrant]) -> list[Line]:
        """One for each run, so that a run has the same colour in every chart."""
        curves = ((_label(run, varied), run.curve(metric)) for run in among)
        return [Line(name, *((curve.step, curve.value) if curve else np.empty((2, 0)))) for name, curve in curves]

    charts: dict[str, list[Chart | None]] = {}
    for metric in (found.metric, *(best[0].role_names(("eval_loss", "train_loss")))):
        if (key := metric_names.role(metric) or metric) not in charts or not charts[key]:
            front, back = lines(metric, best), lines(metric, others)
            whole = chart.overlaid(metric, front, back)
            closer = whole and not any(charts.values()) and chart.overlaid(f"{metric}, the end", front, back, since=0.5)
            charts[key] = [each for each in (whole, closer) if each]
    return {
        "found": found,
        "title": f"{len(runs):,} run{'s' * (len(runs) > 1)} by {found.metric}, {found.order}",
        "tally": _tally(runs),
        "varied": varied,
        "seeds": seeds,
        "unseeded": [name for name in varied if any(name in group.vars for group in seeds)],
        "charts": [each for pair in charts.values() for each in pair],
        "labels": [_label(run, varied) for run in best],
        "faint": f"{f'{drawn} of ' * (drawn < len(rest))}the other {len(rest):,}" if drawn else "",
    }


def _affordable(runs: list[Entrant]) -> int:
    """How many runs like the best can be read for the page. Fewer, where ranking has had many to read."""
    points = sum(len(curve) * (1 if np.isfinite(curve.time[0]) else _TEXT_COST) for curve in runs[0].curves)
    return _MOST_POINTS // (1 if len(runs) <= MOST_DRAWN else 10) // max(1, points)


def _label(run: Entrant, varied: list[str]) -> str:
    job = run.job
    label = " ".join(f"{name}={run.settings[name]}" for name in varied if name in run.settings)
    label = label if 0 < len(label) <= _LONGEST_LABEL else run.label
    return label if job["state"] == "succeeded" else f"{label} ({shown_state(job)})"


def _tally(runs: list[Entrant]) -> str:
    seconds, usd = sum(run.job["seconds"] for run in runs), sum(run.job["cost_usd"] for run in runs)
    return f"{counts(run.job for run in runs)} · {format_duration(seconds)} and {format_usd(usd)} in all"
