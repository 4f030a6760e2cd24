"""The node's GPUs, as the `nvidia-smi` on PATH reports them, and which of them a job gets."""

from __future__ import annotations

import os
import pwd
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from ..protocol.errors import GpuError, HerdError
from ..protocol.records import GpuRecord, decode

_WITHOUT = "To run on the CPU all the same, put `gpus: 0` in workload.yaml."


class Gpu(NamedTuple):
    number: int
    """nvidia-smi's index."""
    uuid: str
    name: str
    driver: str
    memory_mib: float | None
    capability: float | None

    @property
    def record(self) -> GpuRecord:
        return decode(GpuRecord, self._asdict())


def reading(text: str) -> float | None:
    """`[N/A]` and its kin are unknown, never zero."""
    try:
        return float(text)
    except ValueError:
        return None


def smi(*words: str) -> str:
    try:
        done = subprocess.run(
            ["nvidia-smi", *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
        )
    except subprocess.TimeoutExpired:
        raise GpuError("The NVIDIA driver is broken: nvidia-smi hangs.", f"Restart the node. {_WITHOUT}") from None
    if done.returncode and "No devices were found" not in done.stdout:
        said = " ".join((done.stdout + done.stderr).split())
        raise GpuError(
            f"The NVIDIA driver is broken: {said}",
            f"Restarting the node often mends it. {_WITHOUT}",
            "old-driver" if "compute_cap" in said else "",
        )
    return "" if done.returncode else done.stdout


def _rows(query: str, width: int) -> list[list[str]]:
    lines = smi(query, "--format=csv,noheader,nounits").splitlines()
    return [[cell.strip() for cell in line.split(",", width - 1)] for line in lines if line.count(",") >= width - 1]


def installed() -> list[Gpu]:
    """Empty where there is no GPU. A broken driver is an error, not an absence."""
    if not shutil.which("nvidia-smi"):
        return []
    try:
        rows = _rows("--query-gpu=index,uuid,driver_version,memory.total,compute_cap,name", 6)
    except HerdError as refusal:
        if refusal.code != "old-driver":
            raise
        # Drivers before 510 lack that field. `name` stands in for it, and reads as unknown.
        rows = _rows("--query-gpu=index,uuid,driver_version,memory.total,name,name", 6)
    return [
        Gpu(int(index), uuid, name, driver, reading(memory), reading(capability))
        for index, uuid, driver, memory, capability, name in rows
        if index.isdigit()
    ]


def occupants(cards: list[Gpu]) -> list[str]:
    """A line for each process that computes on one of the cards. A desktop is not among them."""
    return [line for _, line in _occupants(cards)]


def _occupants(cards: list[Gpu]) -> list[tuple[int, str]]:
    numbers, found = {card.uuid: card.number for card in cards}, []
    for uuid, pid, memory, name in _rows("--query-compute-apps=gpu_uuid,pid,used_memory,process_name", 4):
        if uuid in numbers and Path(name).name not in ("Xorg", "X", "Xwayland", "gnome-shell"):
            try:
                user = pwd.getpwuid(Path("/proc", pid).stat().st_uid).pw_name
            except (OSError, KeyError):
                user = "someone"
            held = f", {memory} MiB" if reading(memory) else ""
            found.append((numbers[uuid], f"GPU {numbers[uuid]} is in use by {user} ({name}, pid {pid}{held})"))
    return found


def used_by(pids: set[int]) -> set[int]:
    """The numbers of the cards on which one of these processes computes."""
    uuids = {uuid for uuid, pid in _rows("--query-compute-apps=gpu_uuid,pid", 2) if reading(pid) in pids}
    return {card.number for card in installed() if card.uuid in uuids} if uuids else set()


def choose(asked: str | int | list[int], place: int, sharers: int) -> list[Gpu]:
    """The cards for a node that is number `place` of the job's `sharers` nodes on this machine."""
    cards = [] if asked == 0 else installed()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not isinstance(asked, list) and "MIG-" not in visible:
        cards = [card for card in cards if {str(card.number), card.uuid} & set(visible.split(","))]
    busy = _occupants(cards) if cards else []
    if isinstance(asked, list):
        chosen = [card for number in asked for card in cards if card.number == number]
    else:
        each = len(cards) // sharers  # NCCL refuses two ranks on one card.
        if cards and not each:
            print(
                f"Warning: {sharers} nodes cannot share {len(cards)} GPU, so the job runs on the CPU.",
                flush=True,
            )
        chosen = cards[place * each : (place + 1) * each]
        if isinstance(asked, int):
            chosen = sorted(sorted(chosen, key=lambda card: card.number in dict(busy))[:asked])
    if asked != "all" and len(chosen) < (len(asked) if isinstance(asked, list) else int(asked)):
        have = ", ".join(f"{card.number} ({card.name})" for card in cards) or "none"
        raise GpuError(
            f"The job asks for `gpus: {asked}`; the node's GPUs are: {have}.",
            "Change `gpus` in workload.yaml.",
        )
    for line in (line for card in chosen for number, line in busy if number == card.number):
        print(f"Warning: {line}. Choose others with `gpus` in workload.yaml.", flush=True)
    return chosen
