"""The screen of `fab top`."""

import os
import time

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.records import FINAL
from gpuherd.core.units import format_duration, format_size, format_usd

from ...cluster.nodes import Cluster
from ...interactive.top import STALE, budget_end, snapshot
from ...report.finding import brief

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


def _table(headings: list[str], rows: list[list[str | Text]]) -> Table:
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, no_wrap=True)
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return table


def _headlines(view: Message) -> list[Text]:
    state = "setting up" if view["state"] == "running" and view["phase"] == "setup" else view["state"]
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
    heard = any(node["host"] for node in view["nodes"])
    if view["state"] in FINAL:
        left = "these are its last readings" if heard else "for its curves: fab report"
    return [
        Text(f"Job {view['id']} ({view['workload']}): {state}", "bold"),
        Text("   ".join(part for part in doing if part) or ("no steps logged" if heard else "")),
        Text(f"{spent}   {left}"),
    ]


def render(view: Message, height: int | None = None) -> Group:
    """Where a row for each GPU would not fit in `height` lines, each node gets one row with all its GPUs' loads."""
    hosts: list[list[str | Text]] = []
    cards: list[list[str | Text]] = []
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
            cards.append(
                [
                    f"{node['name']}:{gpu['gpu']:.0f}",
                    gpu["name"].removeprefix("NVIDIA ")[:10],
                    _bar(gpu["utilisation"]),
                    _memory(gpu),
                    _shown(gpu["power_w"]),
                    _shown(gpu["sm_mhz"]),
                    _shown(gpu["temperature_c"]),
                    Text(", ".join(held) if gpu["in_job"] else "not in this job", "red" if "heat" in held else ""),
                ]
            )
    gpus = _table(["GPU", "Model", "Busy", "Memory", "W", "MHz", "C", "Limited by"], cards)
    if height and len(hosts) + len(cards) + 7 > height:
        loads = [
            [node["name"], " ".join(f"{_shown(gpu['utilisation']):>3}" for gpu in node["gpus"])]
            for node in view["nodes"]
        ]
        gpus = _table(["Node", "Each GPU, % busy (a taller window shows more)"], loads)
    machines = _table(["Node", "CPU", "I/O", "Memory", "Net in / out, /s", "Disk r / w, /s"], hosts)
    notes = [Text(f"{node['name']}: {node['note']}", "yellow") for node in view["nodes"] if node["note"]]
    tables = [Group(Text(), table) for table in (gpus, machines) if table.row_count]
    return Group(*_headlines(view), *notes, *tables)


def watch(cluster: Cluster, given: str, once: bool) -> None:
    """Until the job ends or Ctrl-C. Off a terminal it prints one view."""
    screen, stops_at = Console(), budget_end(cluster)
    view = snapshot(cluster, given, stops_at)
    if screen.is_terminal and not once:
        with Live(console=screen, screen=True, auto_refresh=False) as live:
            trouble: list[Text] = []
            refreshes = 0
            while view["state"] not in FINAL:
                refreshes += 1
                if os.isatty(1) and all(size := os.get_terminal_size()):
                    screen.size = size  # An exported COLUMNS that is too wide would scroll the view out of sight.
                live.update(Group(*trouble, render(view, screen.height - len(trouble))), refresh=True)
                time.sleep(REFRESH)
                try:
                    if refreshes % 30 == 0:  # It can be raised meanwhile, but asking is dear.
                        stops_at = budget_end(cluster)
                    view, trouble = snapshot(cluster, view["id"], stops_at), []
                except HerdError as error:
                    trouble = [Text(f"Not up to date: {error.cause}", "red")]
                    cluster.refresh()
    (screen if screen.is_terminal else Console(width=200)).print(render(view))
