"""What a run shows of itself: log lines, TensorBoard curves and each step's duration."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from torch.utils.tensorboard import SummaryWriter

from .distributed import World
from .files import whole_file

CURVE_STEPS = 20
PRINT_SECONDS = 10


@dataclass(frozen=True)
class Iteration:
    """One step.

    `data_wait` is the time that the device stood idle for the next batch. `comm_wait` is the communication that the
    backward pass did not hide, which includes waiting for slower ranks.
    """

    step: int
    seconds: float
    data_wait: float
    comm_wait: float
    examples: int  # of all ranks
    loss: float
    lr: float
    grad_norm: float
    loss_scale: float


class TrainingLog:
    """Each node's first process keeps one. Rank 0 alone draws the curves that belong to all ranks."""

    def __init__(self, folder: Path, world: World, step: int, unit: str) -> None:
        self.world, self.unit, self.printed = world, unit, time.monotonic()
        self.recent: list[Iteration] = []
        # An earlier attempt may have run past its last checkpoint. Those steps are about to be redone.
        path = folder / "iterations.csv"
        rows = path.read_bytes().splitlines(keepends=True)[1:] if path.exists() else []
        with whole_file(path) as file:
            file.write(f"step,seconds,data_wait,comm_wait,{unit},loss\n".encode())
            file.writelines(row for row in rows if row.endswith(b"\n") and int(row.split(b",")[0]) <= step)
        self.curves = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1 if step else 0, flush_secs=10)
        self.table = path.open("a", buffering=1)

    def iteration(self, it: Iteration, done: float, last: bool) -> None:
        """Curves get the mean of every CURVE_STEPS steps, or of fewer where steps are slow."""
        self.table.write(
            f"{it.step},{it.seconds:.6f},{it.data_wait:.6f},{it.comm_wait:.6f},{it.examples},{it.loss:.5f}\n"
        )
        self.recent.append(it)
        recent, seconds = self.recent, sum(each.seconds for each in self.recent)
        if it.step % CURVE_STEPS and seconds < PRINT_SECONDS and not last:
            return
        self.recent = []
        loss, rate = fmean(each.loss for each in recent), sum(each.examples for each in recent) / seconds
        scalars = {
            "time/step": seconds / len(recent),
            "time/data_wait": fmean(each.data_wait for each in recent),
            "time/comm_wait": fmean(each.comm_wait for each in recent),
            f"rate/{self.unit}_per_s": rate,
            "loss/train": loss,
            "lr": it.lr,
            "grad_norm": it.grad_norm,
            "loss_scale": it.loss_scale,
        }
        self.draw(it.step, scalars)
        if last or it.step == CURVE_STEPS or time.monotonic() - self.printed >= PRINT_SECONDS:
            self.printed = time.monotonic()
            self.world.print(
                f"step {it.step:>7,}  {done:4.0%}  loss {loss:.3f}  lr {it.lr:.1e}  {rate:,.0f} {self.unit}/s"
            )

    def draw(self, step: int, scalars: dict[str, float]) -> None:
        for tag, value in scalars.items():
            if (self.world.is_main or tag.startswith("time/")) and math.isfinite(value):
                self.curves.add_scalar(tag, value, step)

    def close(self) -> None:
        self.curves.close()
        self.table.close()
