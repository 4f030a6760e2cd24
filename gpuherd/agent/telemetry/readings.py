"""What a node is doing right now: its GPUs from nvidia-smi, the host and one job's processes from /proc."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import re
import select
import signal
import subprocess
import time

from ..protocol.replies import Reading
from ..system import gpus, processes

GPU_FIELDS = {
    "gpu": "index",
    "utilisation": "utilization.gpu",
    "memory_mib": "memory.used",
    "memory_total_mib": "memory.total",
    "sm_mhz": "clocks.sm",
    "power_w": "power.draw",
    "power_limit_w": "power.limit",
    "temperature_c": "temperature.gpu",
    "throttle": "clocks_event_reasons.active",
}
# One unknown field fails a whole query. Drivers up to 525 have the second name, and some devices have neither.
_THROTTLE_FIELDS = ("clocks_event_reasons.active", "clocks_throttle_reasons.active", "index")
_TICKS = os.sysconf("SC_CLK_TCK")


class CardReader:
    """Asks nvidia-smi, which may be missing, print nonsense or never return."""

    def __init__(self, ended: int, patience: float = 10) -> None:
        """The descriptor `ended` turns readable when no answer is wanted any more."""
        self.ended, self.patience = ended, patience
        self.names: dict[int, str] = {}
        self._dialect = 0
        self._last: subprocess.Popen[bytes] | None = None

    def read(self) -> list[Reading]:
        for _ in _THROTTLE_FIELDS:
            fields = {**GPU_FIELDS, "throttle": _THROTTLE_FIELDS[self._dialect]}
            text = self._ask(",".join([*fields.values(), "name"]))
            # Whatever the exit status: with one card off the bus, the others still answer.
            rows = [line.split(",", len(fields)) for line in text.splitlines()]
            rows = [row for row in rows if len(row) > len(fields) and re.fullmatch("[0-9]{1,4}", row[0].strip())]
            if rows or not re.search("field|clocks_", text, re.IGNORECASE):
                break
            self._dialect = (self._dialect + 1) % len(_THROTTLE_FIELDS)
        self.names.update({int(row[0]): row[-1].strip() for row in rows})
        return [{**dict(zip(fields, map(_number, row))), "throttle": _mask(row[-2])} for row in rows]

    def figures(self, *fields: str) -> dict[int, list[float | None]]:
        """These fields of nvidia-smi's, by card. A card that does not answer is left out."""
        rows = [line.split(",") for line in self._ask(",".join(["index", *fields])).splitlines()]
        rows = [row for row in rows if len(row) == len(fields) + 1 and re.fullmatch("[0-9]{1,4}", row[0].strip())]
        return {int(row[0]): [_number(cell) for cell in row[1:]] for row in rows}

    def _ask(self, fields: str) -> str:
        if self._last and self._last.poll() is None:
            return ""  # Stuck in the driver, where even SIGKILL waits. More of them would only pile up.
        try:
            self._last = smi = subprocess.Popen(
                [gpus.program() or "nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError:
            return ""
        assert smi.stdout
        text, deadline = b"", time.monotonic() + self.patience
        with smi.stdout as output:
            while len(text) < 1 << 16:
                ready = select.select([output.fileno(), self.ended], [], [], max(0, deadline - time.monotonic()))[0]
                more = os.read(output.fileno(), 1 << 16) if ready == [output.fileno()] else b""
                if not more:
                    break
                text += more
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(smi.pid, signal.SIGKILL)
            smi.wait(1)
        return text.decode(errors="replace")


def _number(cell: str) -> float | None:
    value = gpus.reading(cell.strip().partition(" ")[0])
    return value if value is not None and math.isfinite(value) else None


def _mask(cell: str) -> int | None:
    return int(cell, 16) if re.fullmatch("0x[0-9a-fA-F]{1,16}", cell.strip()) else None


def _text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def _table(path: str) -> list[list[str]]:
    return [line.replace(":", " ", 1).split() for line in _text(path).splitlines()]


class Host:
    """Reads the machine's and the job's load from /proc.

    Rates are means since the last reading, and the first reading has none.
    """

    def __init__(self, supervisor: int, peers: bool, loopback: bool, root: str = "", marker: str | None = None) -> None:
        """With `loopback` the nodes are on one machine. `root` is where proc/ and sys/ are.

        `marker` finds a container's processes, which descend from Docker's daemon and not from the supervisor.
        """
        self.marker = marker
        self.supervisor, self.peers, self.loopback, self.root = supervisor, peers, loopback, root
        self._before: dict[tuple[str, str], float] = {}
        self._when = 0.0

    def read(self) -> Reading:
        family = [process.pid for process in processes.family(self.marker, [self.supervisor])]
        counters, now = {**self._machine(), **self._links(), **_threads(family)}, time.monotonic()
        rates: dict[str, dict[str, float]] = {}
        for (kind, name), count in counters.items() if self._before else ():
            before = self._before.get((kind, name), 0 if kind in ("running", "runnable") else count)
            rates.setdefault(kind, {})[name] = max(0, count - before) / (now - self._when)
        self._before, self._when = counters, now

        def total(kind: str) -> float | None:
            return sum(rates[kind].values()) if kind in rates else None

        # The busiest link, not their sum: a bridge or a bond counts its members' bytes again.
        sent, received = rates.get("sent", {}), rates.get("received", {})
        link = max(sent, key=lambda name: sent[name] + received[name], default="")
        cpu, ticks = rates.get("cpu", {}), total("cpu")
        memory = {row[0]: int(row[1]) / 1024 for row in _table(f"{self.root}/proc/meminfo") if len(row) > 1}
        return {
            "cores": len(os.sched_getaffinity(0)),
            "cpu": 100 * (ticks - cpu["idle"] - cpu["iowait"]) / ticks if ticks else None,
            "iowait": 100 * cpu["iowait"] / ticks if ticks else None,
            "memory_mib": memory["MemTotal"] - memory["MemAvailable"] if "MemAvailable" in memory else None,
            "memory_total_mib": memory.get("MemTotal"),
            "disk_read_bps": total("read"),
            "disk_write_bps": total("written"),
            "net_received_bps": received.get(link),
            "net_sent_bps": sent.get(link),
            "link_gbps": self._speed(link),
            "job_cores": total("job"),
            "job_busiest_thread": max(rates.get("running", {}).values(), default=None),
            "job_cpu_wait": total("runnable"),
            "job_send_queue": _send_queue(family) if self.peers else None,
        }

    def _machine(self) -> dict[tuple[str, str], float]:
        states = ("user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal")
        ticks = _text(f"{self.root}/proc/stat").partition("\n")[0].split()[1:]
        found = {("cpu", state): float(count) for state, count in zip(states, ticks)}
        for row in _table(f"{self.root}/proc/diskstats"):
            # Partitions, RAID and LVM have no device of their own, and would count the same bytes twice.
            if len(row) > 9 and os.path.exists(f"{self.root}/sys/block/{row[2]}/device"):
                found["read", row[2]], found["written", row[2]] = 512 * int(row[5]), 512 * int(row[9])
        return found

    def _links(self) -> dict[tuple[str, str], float]:
        found: dict[tuple[str, str], float] = {}
        for row in _table(f"{self.root}/proc/net/dev")[2:]:
            if len(row) > 9 and (row[0] != "lo" or self.loopback):
                found["received", row[0]], found["sent", row[0]] = int(row[1]), int(row[9])
        # EFA and InfiniBand bypass the kernel's network stack. The latter counts in words of four bytes.
        for kind, efa, infiniband in (("received", "rx", "rcv"), ("sent", "tx", "xmit")):
            for port in glob.glob(f"{self.root}/sys/class/infiniband/*/ports/*"):
                count = _number(_text(f"{port}/hw_counters/{efa}_bytes"))
                count = count or 4 * (_number(_text(f"{port}/counters/port_{infiniband}_data")) or 0)
                found[kind, "rdma"] = found.get((kind, "rdma"), 0) + count
        return found

    def _speed(self, link: str) -> float | None:
        """A link's speed in Gbit/s. A virtual link's speed is made up."""
        folder = f"{self.root}/sys/class/net/{link}"
        megabits = _number(_text(f"{folder}/speed")) if os.path.exists(f"{folder}/device") else None
        return megabits / 1000 if megabits and megabits > 0 else None


def _listing(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder)]
    except OSError:
        return []


def _threads(family: list[int]) -> dict[tuple[str, str], float]:
    """Seconds that each thread has run and has queued for a core, and the CPU time of all, dead children included."""
    found = {("job", ""): 0.0}
    for pid in family:
        found["job", ""] += sum(map(int, _text(f"/proc/{pid}/stat").rpartition(")")[2].split()[11:15])) / _TICKS
        for thread in _listing(f"/proc/{pid}/task"):
            for kind, nanoseconds in zip(("running", "runnable"), _text(f"{thread}/schedstat").split()):
                found[kind, thread] = int(nanoseconds) / 1e9
    return found


def _send_queue(family: list[int]) -> int:
    """Bytes that the job has handed to TCP and that have not arrived yet."""
    held = set()
    for descriptor in (path for pid in family for path in _listing(f"/proc/{pid}/fd")):
        with contextlib.suppress(OSError):
            held.add(os.readlink(descriptor))
    if not any(name.startswith("socket:") for name in held):
        return 0
    rows = (row for table in ("tcp", "tcp6") for row in _table(f"/proc/net/{table}")[1:])
    return sum(int(row[4].partition(":")[0], 16) for row in rows if len(row) > 9 and f"socket:[{row[9]}]" in held)
