"""The screen of `fab top`."""

import itertools
import os
import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.batches import shown_state
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.records import FINAL
from gpuherd.core.units import format_duration, format_size, format_usd

from ...cluster.nodes import Nodes
from ...interactive.top import STALE, budget_end, snapshot
from ...report.finding import brief
from . import console
from .job_list import values

REFRESH = 2.0
_THROTTLES = {0x4: "power cap", 0x8: "slowdown", 0x20 | 0x40: "heat", 0x80: "power brake"}


def _shown(value: float | None, form: str = "{:.0f}", unit: float = 1) -> str:
    return "n/a" if value is None else form.format(value / unit)


def _bar(percent: float | None) -> Text:
    if percent is None:
        return Text("n/a", "dim")
    filled = min(10, max(0, round(percent / 10)))
    return Text.assemble(("|" * filled, "green"), ("." * (10 - filled), "dim"), f" {percent:3.0f}%")


def _memory(reading: Message) -> str:
    return f"{_shown(reading['memory_mib'], '{:.1f}', 1024)}/{_shown(reading['memory_total_mib'], unit=1024)} GiB"


def _rates(host: Message, *columns: str) -> str:
    return " / ".join("n/a" if host[column] is None else format_size(host[column]) for column in columns)


def _table(headings: list[str], rows: list[list[str | Text]], width: int | None = None) -> Table:
    """With a `width`, only the last column is cut to fit it."""
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, no_wrap=True)
    if width:
        others = sum(max(map(len, column)) + 1 for column in list(zip(headings, *rows, strict=True))[:-1])
        table.columns[-1].max_width = max(8, width - others - 1)
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return table


def _state(job: Message) -> str:
    return "setting up" if job["state"] == "running" and job["phase"] == "setup" else shown_state(job)


def _waiting(view: Message) -> str:
    stalled = f" ({view['stalled']:,} of them for you: {fab('jobs')})" if view.get("stalled") else ""
    return f"{view['waiting']:,} waiting{console.aimed(stalled)}" if view.get("waiting") else ""


def _ends(jobs: list[Message]) -> dict[str, str]:
    """The shortest ends that tell these jobs' ids apart."""
    ids = {job["id"] for job in jobs}
    size = next(size for size in itertools.count(4) if len({each[-size:] for each in ids}) == len(ids))
    return {each: each[-size:] for each in ids}


def _job_row(job: Message, short: str) -> list[str | Text]:
    cards = " ".join(f"{node}:{','.join(map(str, numbers))}" for node, numbers in job["cards"].items())
    silence = job["seconds_since_step"] or 0
    return [
        short,
        cards + (f" x{job['share']:g}" if cards and job["share"] < 1 else ""),
        "set-up" if job["phase"] == "setup" else "" if job["step"] is None else f"{job['step']:,}",
        "" if job["loss"] is None else brief(job["loss"]),
        format_duration(job["seconds"]),
        format_duration(job["seconds_left"]) if job["limit"] else "",
        format_usd(job["cost_usd"]),
        Text.assemble(
            (f"silent for {format_duration(silence)} " * (silence > STALE), "yellow"),
            f"{job['name'] or job['workload']} {values(job['vars'], list(job['vars']))}",
        ),
    ]


def _several(view: Message, room: int | None, width: int) -> list[RenderableType]:
    """A line for all running jobs together, and a row for as many as fit in `room` lines."""
    jobs, ends = view["jobs"], _ends(view["jobs"])
    count = ", ".join(filter(None, (f"{len(jobs)} jobs running", _waiting(view))))
    spent, hourly = (format_usd(sum(job[key] for job in jobs)) for key in ("cost_usd", "hourly_usd"))
    shown = jobs if room is None or len(jobs) + 2 <= room else jobs[: max(1, room - 3)]
    headings = ["Job", "GPUs", "Step", "Loss", "Time", "Left", "Cost", "Name and values"]
    more = [Text(f"... and {len(jobs) - len(shown)} more (a taller window shows them)", "dim")]
    return [
        Text.assemble((count, "bold"), f"   those running have spent {spent}, at {hourly}/h"),
        _table(headings, [_job_row(job, ends[job["id"]]) for job in shown], width),
        *more * (len(shown) < len(jobs)),
    ]


def _headlines(view: Message) -> list[RenderableType]:
    title = f"Job {view['id']} ({view['workload']}): {_state(view)}"
    if view["state"] == "queued" and view.get("reason"):
        return [Text(title, "bold"), Text(view["reason"]), Text(_waiting(view))]
    doing = [
        view["step"] is not None and f"step {view['step']:,}",
        view["steps_per_s"] and f"{brief(view['steps_per_s'])} steps/s",
        view["rate"] and f"{brief(view['rate'])} {view['rate_unit']}/s",
        view["loss"] is not None and f"loss {brief(view['loss'])}",
        (view["seconds_since_step"] or 0) > STALE and f"nothing new for {format_duration(view['seconds_since_step'])}",
    ]
    left = (
        f"{format_duration(view['seconds_left'])} left to the {view['limit']}" if view["limit"] else "time left unknown"
    )
    spent = f"{format_usd(view['cost_usd'])} spent in {format_duration(view['seconds'])}"
    spent += f" at {format_usd(view['hourly_usd'])}/h"
    if not view["hourly_usd"]:
        spent = f"{format_duration(view['seconds'])} of running"
    heard = any(node["host"] for node in view["nodes"])
    steps = "   ".join(part for part in doing if part) or ("no steps logged" if heard else "")
    if view["state"] in FINAL:
        left = "these are its last readings" if heard else ""
        steps = steps or console.aimed(f"For its curves: {fab('report', job=view['id'])}")
    return [
        Text.assemble((title, "bold"), f"   {_waiting(view)}".rstrip()),
        Text(steps),
        Text(f"{spent}   {left}".rstrip()),
    ]


def render(view: Message, height: int | None = None, width: int = 200) -> Group:
    """Where a row for each GPU would not fit in `height` lines, each node gets one row with all its GPUs' loads."""
    hosts: list[list[str | Text]] = []
    cards: list[list[str | Text]] = []
    several = len(view.get("jobs", ())) > 1
    ends = _ends(view["jobs"]) if several else {}
    for node in view["nodes"]:
        if host := node["host"]:
            network, disk = (
                _rates(host, "net_received_bps", "net_sent_bps"),
                _rates(host, "disk_read_bps", "disk_write_bps"),
            )
            hosts.append(
                [node["name"], _bar(host["cpu"]), _shown(host["iowait"], "{:.0f}%"), _memory(host), network, disk]
            )
        for gpu in node["gpus"]:
            held = [name for bits, name in _THROTTLES.items() if int(gpu["throttle"] or 0) & bits]
            limits = Text(", ".join(held), "red" if "heat" in held else "")
            others = len(gpu.get("jobs", ())) - 1
            if several:
                on_it = " ".join(ends[job] for job in gpu["jobs"] if job in ends) or "free"
                last = Text.assemble(on_it, *(("  ", limits) if set(held) - {"power cap"} else ()))
            elif gpu["in_job"]:
                last = Text.assemble(limits, f"{', ' * bool(held)}{others} more on it" * (others > 0))
            else:
                last = Text("not in this job")
            cards.append(
                [
                    f"{node['name']}:{gpu['gpu']:.0f}",
                    gpu["name"].removeprefix("NVIDIA ")[:10],
                    _bar(gpu["utilisation"]),
                    _memory(gpu),
                    _shown(gpu["power_w"]),
                    _shown(gpu["sm_mhz"]),
                    _shown(gpu["temperature_c"]),
                    last,
                ]
            )
    gpus = _table(
        ["GPU", "Model", "Busy", "Memory", "W", "MHz", "C", "Jobs" if several else "Limited by"], cards, width
    )
    if height and len(hosts) + len(cards) + 7 + 3 * several > height:
        loads = [
            [node["name"], " ".join(f"{_shown(gpu['utilisation']):>3}" for gpu in node["gpus"])]
            for node in view["nodes"]
            if node["gpus"]
        ]
        gpus = _table(["Node", "Each GPU, % busy (a taller window shows more)"], loads)
    machines = _table(["Node", "CPU", "I/O", "Memory", "Net in / out, /s", "Disk r / w, /s"], hosts)
    noted: dict[str, list[str]] = {}
    for node in view["nodes"]:
        noted.setdefault(node["note"], []).append(node["name"])
    notes = [Text(f"{', '.join(names)}: {note}", "yellow") for note, names in noted.items() if note]
    tables = [Group(Text(), table) for table in (gpus, machines) if table.row_count]
    below = len(notes) + sum(table.row_count + 2 for table in (gpus, machines) if table.row_count)
    top = _several(view, height and height - below, width) if several else _headlines(view)
    return Group(*top, *notes, *tables)


def _goes_on(view: Message, whole: bool) -> bool:
    return bool(view["jobs"] or view["waiting"] > view["stalled"]) if whole else view["state"] not in FINAL


def watch(cluster: Nodes, given: str, once: bool) -> None:
    """Until Ctrl-C or the job's end; with concurrent jobs, until none is left. Off a terminal it prints one view."""
    screen, stops_at = Console(), budget_end(cluster)
    view = snapshot(cluster, given, stops_at)
    whole = view["concurrent"] and not given
    if screen.is_terminal and not once:
        with Live(console=screen, screen=True, auto_refresh=False) as live:
            trouble: list[Text] = []
            refreshes = 0
            while _goes_on(view, whole):
                refreshes += 1
                if os.isatty(1) and all(size := os.get_terminal_size()):
                    screen.size = size  # An exported COLUMNS that is too wide would scroll the view out of sight.
                live.update(Group(*trouble, render(view, screen.height - len(trouble), screen.width)), refresh=True)
                time.sleep(REFRESH)
                try:
                    if refreshes % 30 == 0:  # It can be raised meanwhile, but asking is dear.
                        stops_at = budget_end(cluster)
                    view, trouble = snapshot(cluster, "" if whole else view["id"], stops_at), []
                except HerdError as error:
                    trouble = [Text(f"Not up to date: {error.cause}", "red")]
                    cluster.refresh()
    screen = screen if screen.is_terminal else Console(width=200)
    screen.print(render(view, width=screen.width))
