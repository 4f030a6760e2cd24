"""The node's GPUs, as the `nvidia-smi` on PATH reports them, and which of them a job gets."""

from __future__ import annotations

import os
import pwd
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from ..protocol.errors import GpuError, HerdError
from ..protocol.records import GpuRecord, decode

_WITHOUT = "To run on the CPU all the same, put `gpus: 0` in workload.yaml."
WSL_FOLDER = "/usr/lib/wsl/lib"
"""Where WSL keeps nvidia-smi. It is on PATH in Windows' own terminals, but not over SSH."""
_DEVICES = ("/dev/nvidia0", "/dev/dxg")
_DAMAGED_INFOROM = 14
"""An exit status that is only a warning."""
_LOST = re.compile("Unable to determine the device handle.*")
_MOST_CARDS = 16


class Gpu(NamedTuple):
    number: int
    """nvidia-smi's index."""
    uuid: str
    name: str
    driver: str
    memory_mib: float | None
    capability: float | None
    by_uuid: bool = False
    """CUDA's index is not nvidia-smi's: beside a dead card, or with MIG."""

    @property
    def record(self) -> GpuRecord:
        return decode(GpuRecord, {key: getattr(self, key) for key in GpuRecord.__annotations__})


def reading(text: str) -> float | None:
    """A number from nvidia-smi. `[N/A]` and its kin are unknown, never zero."""
    try:
        return float(text)
    except ValueError:
        return None


def program() -> str | None:
    return shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=WSL_FOLDER)


def smi(*words: str) -> str:
    try:
        done = subprocess.run(
            [program() or "nvidia-smi", *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
        )
    except subprocess.TimeoutExpired:
        raise GpuError("The NVIDIA driver is broken: nvidia-smi hangs.", f"Restart the node. {_WITHOUT}") from None
    said = " ".join((done.stdout + done.stderr).split())
    if done.returncode == _DAMAGED_INFOROM or _LOST.search(said):
        return f"{done.stdout}\n{done.stderr}"
    if done.returncode and "No devices were found" not in done.stdout:
        raise GpuError(
            f"The NVIDIA driver is broken: {said}",
            f"Restarting the node often mends it. {_WITHOUT}",
            "old-driver" if "compute_cap" in said else "",
        )
    return "" if done.returncode else done.stdout


def _rows(query: str, width: int) -> list[list[str]]:
    return _cells(smi(query, "--format=csv,noheader,nounits"), width)


def _cells(text: str, width: int) -> list[list[str]]:
    lines = (line for line in text.splitlines() if line.count(",") >= width - 1)
    return [[cell.strip() for cell in line.split(",", width - 1)] for line in lines]


def installed() -> list[Gpu]:
    """Those that work. Empty where there is no GPU. A broken driver is an error, not an absence."""
    return survey()[0]


def survey() -> tuple[list[Gpu], list[str]]:
    """The cards that work, and what is wrong besides."""
    if not program():
        return [], []
    query = ["--query-gpu=index,uuid,driver_version,memory.total,compute_cap,name", "--format=csv,noheader,nounits"]
    try:
        text = smi(*query)
    except HerdError as refusal:
        if refusal.code != "old-driver":
            raise
        # Drivers before 510 lack that field. `name` stands in for it, and reads as unknown.
        query[0] = query[0].replace("compute_cap", "name")
        text = smi(*query)
    lost = [line.strip() for line in _LOST.findall(text)]
    if lost:  # Some drivers list nothing from the dead card on, but answer for one card at a time.
        text = ""
        for number in range(_MOST_CARDS):
            try:
                text += smi(*query, f"--id={number}") + "\n"
            except HerdError:
                break
    cards = {
        uuid: Gpu(int(index), uuid, name, driver, reading(memory), reading(capability), bool(lost))
        for index, uuid, driver, memory, capability, name in _cells(text, 6)
        if index.isascii() and index.isdigit()
    }
    if lost and not cards:
        raise GpuError(f"The NVIDIA driver is broken: {lost[0]}", f"Restarting the node often mends it. {_WITHOUT}")
    return list(cards.values()), [f"A GPU is dead and is left out: {line}" for line in lost]


def as_visible(cards: list[Gpu]) -> str:
    """The value for CUDA_VISIBLE_DEVICES."""
    return ",".join(card.uuid if card.by_uuid else str(card.number) for card in cards)


def _usable(cards: list[Gpu], visible: str | None, numbers: list[int] | None) -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES leaves, with a MIG slice in place of its card."""
    slices = []
    if any((card.capability or 0) >= 8 and (card.memory_mib or 0) > 20000 for card in cards):  # No other has MIG.
        listing = smi("-L")
        for card in cards:
            block = listing.partition(f"(UUID: {card.uuid})")[2].partition("\nGPU ")[0]
            for profile, uuid in re.findall(r"MIG (\S+) +Device.*\(UUID: (\S+)\)", block):
                size = re.search(r"(\d+)gb", profile)
                name, memory = f"{card.name} MIG {profile}", int(size[1]) * 1024.0 if size else None
                slices.append(card._replace(uuid=uuid, name=name, memory_mib=memory, by_uuid=True))
    divided = {each.number for each in slices}
    whole = [card._replace(by_uuid=card.by_uuid or bool(slices)) for card in cards if card.number not in divided]
    words = [word.strip() for word in (visible or "").split(",") if word.strip()]

    def allowed(card: Gpu) -> bool:
        if numbers is not None and "MIG-" not in (visible or ""):
            return card.number in numbers or card in whole
        return visible is None or str(card.number) in words or card.uuid.startswith(tuple(words))

    whole, slices = list(filter(allowed, whole)), list(filter(allowed, slices))
    if numbers is not None and any(each.number in numbers for each in slices):
        whole = []
    if len(slices) > 1 and not whole:
        print(f"Warning: NCCL cannot join MIG slices, so the job gets one: {slices[0].uuid}.", flush=True)
    return whole or slices[:1]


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


def available() -> list[Gpu]:
    """The cards that concurrent jobs can be given, those that nobody is computing on first."""
    cards = _usable(installed(), os.environ.get("CUDA_VISIBLE_DEVICES"), None)
    busy = dict(_occupants(cards)) if cards else {}
    return sorted(cards, key=lambda card: card.number in busy)


def choose(asked: str | float | list[int], place: int, sharers: int) -> list[Gpu]:
    """The cards for a node that is number `place` of the job's `sharers` nodes on this machine."""
    working, faults = ([], []) if asked == 0 else survey()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = _usable(working, visible, asked if isinstance(asked, list) else None)
    if working and not cards:
        faults.append(f"CUDA_VISIBLE_DEVICES={visible} on the node leaves no GPU, so the job runs on the CPU.")
    elif asked != 0 and not working and any(map(os.path.exists, _DEVICES)):
        faults.append("The node seems to have a GPU, but no nvidia-smi reports one, so the job runs on the CPU.")
    for fault in faults:
        print(f"Warning: {fault}", flush=True)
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
