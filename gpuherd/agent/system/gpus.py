"""The node's GPUs, as the `nvidia-smi` on PATH reports them, and which of them a job gets."""

from __future__ import annotations

import contextlib
import functools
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
_DESKTOP = (
    *("Xorg", "X", "Xwayland", "gnome-shell", "kwin_x11", "kwin_wayland"),
    *("gnome-remote-desktop-daemon", "snapd-desktop-integration", "nautilus", "nvidia-cuda-mps-server"),
)
"""Programs that the driver can list among those that compute, though they only draw or stand by."""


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


def has_device() -> bool:
    """Whether the node seems to have a GPU, whatever nvidia-smi says."""
    return any(map(os.path.exists, _DEVICES))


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


def _may_have_slices(card: Gpu) -> bool:
    """Only large cards from Ampere on have MIG. With it on, only a privileged caller is told the card's memory."""
    return card.memory_mib is None or ((card.capability or 8) >= 8 and card.memory_mib > 20000)


def _slices(cards: list[Gpu]) -> list[Gpu]:
    """The MIG slices of these cards."""
    named = "MIG-" in os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if not (cards and (named or any(map(_may_have_slices, cards)))):
        return []
    listing, slices = smi("-L"), []
    for card in cards:
        block = listing.partition(f"(UUID: {card.uuid})")[2].partition("\nGPU ")[0]
        for profile, uuid in re.findall(r"MIG (\S+) +Device.*\(UUID: (\S+)\)", block):
            size = re.search(r"(\d+)gb", profile)
            name, memory = f"{card.name} MIG {profile}", int(size[1]) * 1024.0 if size else None
            slices.append(card._replace(uuid=uuid, name=name, memory_mib=memory, by_uuid=True))
    return slices


class Stock:
    """The node's cards, and those that a job can be given."""

    def __init__(self) -> None:
        self.working: list[Gpu] = []
        self.warnings: list[str] = []
        self.fault: list[str] = []
        """The cause and the remedy, if the driver is broken."""
        self._slices: list[Gpu] = []
        self._visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        try:
            self.working, self.warnings = survey()
            self._slices = _slices(self.working)
        except HerdError as refusal:
            self.working, self.fault = [], [refusal.cause, refusal.remedy]
        whole, slices = self._allowed(None)
        self.usable = whole or slices[:1]
        """Those that CUDA_VISIBLE_DEVICES leaves, with a MIG slice in place of its card."""
        if len(slices) > 1 and not whole:
            self.warnings.append(f"NCCL cannot join MIG slices, so the job gets one: {slices[0].uuid}.")
        elif self.working and not self.usable:
            self.warnings.append(
                f"CUDA_VISIBLE_DEVICES={self._visible} on the node leaves no GPU, so the job runs on the CPU."
            )
        elif not self.working and not self.fault and has_device():
            self.warnings.append(
                "The node seems to have a GPU, but no nvidia-smi reports one, so the job runs on the CPU."
            )

    def named(self, numbers: list[int]) -> list[Gpu]:
        """What a job that names these cards can be given, whatever CUDA_VISIBLE_DEVICES says."""
        whole, slices = self._allowed(numbers)
        return slices[:1] if any(each.number in numbers for each in slices) else whole

    def _allowed(self, numbers: list[int] | None) -> tuple[list[Gpu], list[Gpu]]:
        """The whole cards and the slices."""
        divided = {each.number for each in self._slices}
        whole = [card for card in self.working if card.number not in divided]
        if self._slices:
            whole = [card._replace(by_uuid=True) for card in whole]
        words = [word.strip() for word in (self._visible or "").split(",") if word.strip()]

        def allowed(card: Gpu) -> bool:
            if numbers is not None and "MIG-" not in (self._visible or ""):
                return card.number in numbers or card in whole
            return self._visible is None or str(card.number) in words or card.uuid.startswith(tuple(words))

        return list(filter(allowed, whole)), list(filter(allowed, self._slices))


@functools.lru_cache(maxsize=None)
def stock() -> Stock:
    """Taken once in a process, and handed on to those that it forks."""
    return Stock()


class Occupant(NamedTuple):
    """A process that computes on a card."""

    card: int
    pid: str
    uid: int | None
    """None if the process cannot be seen from here."""
    line: str
    """All this in words."""


def occupants(cards: list[Gpu]) -> list[str]:
    return [each.line for each in occupying(cards)]


def occupying(cards: list[Gpu]) -> list[Occupant]:
    """The processes that compute on these cards. A desktop is not among them."""
    numbers, found = {card.uuid: card.number for card in cards}, []
    for uuid, pid, memory, name in _rows("--query-compute-apps=gpu_uuid,pid,used_memory,process_name", 4):
        if uuid in numbers and Path(name.partition(" --")[0]).name not in _DESKTOP:
            uid, user = None, "someone"
            with contextlib.suppress(OSError, KeyError):
                uid = Path("/proc", pid).stat().st_uid
                user = pwd.getpwuid(uid).pw_name
            held = f", {memory} MiB" if reading(memory) else ""
            line = f"GPU {numbers[uuid]} is in use by {user} ({name}, pid {pid}{held})"
            found.append(Occupant(numbers[uuid], pid, uid, line))
    return found


def used_by(pids: set[int]) -> set[int]:
    """The numbers of the cards on which one of these processes computes."""
    uuids = {uuid for uuid, pid in _rows("--query-compute-apps=gpu_uuid,pid", 2) if reading(pid) in pids}
    return {card.number for card in installed() if card.uuid in uuids} if uuids else set()


def choose(asked: str | float | list[int], place: int, sharers: int) -> list[Gpu]:
    """The cards for a build or a notebook, which the queue does not book. Those that nobody uses come first.

    The node is number `place` of `sharers` nodes on this machine.
    """
    if asked == 0:
        return []
    found = Stock()
    if found.fault:
        raise GpuError(*found.fault)
    cards, warnings = found.named(asked) if isinstance(asked, list) else found.usable, found.warnings
    busy = occupying(cards) if cards else []
    if isinstance(asked, list):
        chosen = [card for number in asked for card in cards if card.number == number]
    else:
        each = len(cards) // sharers  # NCCL refuses two ranks on one card.
        if cards and not each:
            warnings.append(f"{sharers} nodes cannot share {len(cards)} GPU, so the job runs on the CPU.")
        chosen = cards[place * each : (place + 1) * each]
        in_use = {occupant.card for occupant in busy}
        if isinstance(asked, int):
            chosen = sorted(sorted(chosen, key=lambda card: card.number in in_use)[:asked])
        else:
            chosen = [card for card in chosen if card.number not in in_use] or chosen
    if asked != "all" and len(chosen) < (len(asked) if isinstance(asked, list) else int(asked)):
        raise lacking(asked, cards)
    numbers = {card.number for card in chosen}
    warnings += [f"{occupant.line}." for occupant in busy if occupant.card in numbers]
    for warning in warnings:
        print(f"Warning: {warning}", flush=True)
    return chosen


def lacking(asked: object, cards: list[Gpu]) -> GpuError:
    have = ", ".join(f"{card.number} ({card.name})" for card in cards) or "none"
    return GpuError(
        f"The job asks for `gpus: {asked}`; the node's GPUs are: {have}.", "Change `gpus` in workload.yaml."
    )
