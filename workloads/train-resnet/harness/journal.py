"""What a run shows of itself: log lines, TensorBoard curves, each iteration's duration, and a profile."""

import csv
import math
import time
from pathlib import Path
from statistics import fmean

from torch.profiler import ProfilerActivity, profile
from torch.utils.tensorboard import SummaryWriter

from harness.files import whole_file, writing
from harness.learner import Outcome
from harness.team import Team

CURVE_STEPS = 20
PRINT_SECONDS = 10
PROFILE_AFTER, PROFILE_STEPS = 5, 5


class Journal:
    """Each node's first process keeps one. Rank 0 alone draws the curves that belong to the whole team."""

    def __init__(self, folder: Path, team: Team, step: int, unit: str) -> None:
        self.team, self.unit, self.printed = team, unit, -math.inf
        self.recent: list[tuple[float, float, Outcome]] = []
        # An earlier attempt may have run past its last checkpoint. Those steps are about to be redone.
        path = folder / "iterations.csv"
        rows = path.read_bytes().splitlines(keepends=True)[1:] if path.exists() else []
        with whole_file(path) as file:
            file.write(f"step,seconds,data_wait,comm_wait,{unit},loss\n".encode())
            file.writelines(row for row in rows if row.endswith(b"\n") and int(row.split(b",")[0]) <= step)
        self.curves = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1, flush_secs=10)
        self.table = path.open("a", buffering=1)

    def iteration(self, step: int, done: float, seconds: float, data_wait: float, it: Outcome, last: bool) -> None:
        self.table.write(f"{step},{seconds:.6f},{data_wait:.6f},{it.comm_wait:.6f},{it.examples},{it.loss:.5f}\n")
        self.recent.append((seconds, data_wait, it))
        if step % CURVE_STEPS and not (last or it.warming_up):
            return
        durations, waits, outcomes = zip(*self.recent, strict=True)
        self.recent = []
        loss, rate = fmean(o.loss for o in outcomes), sum(o.examples for o in outcomes) / sum(durations)
        scalars = {
            "time/step": fmean(durations),
            "time/data_wait": fmean(waits),
            "time/comm_wait": fmean(o.comm_wait for o in outcomes),
            f"rate/{self.unit}_per_s": rate,
            "loss/train": loss,
            "lr": it.lr,
            "grad_norm": it.grad_norm,
            "loss_scale": it.loss_scale,
        }
        self.draw(step, scalars)
        if last or time.monotonic() - self.printed >= PRINT_SECONDS:
            self.printed = time.monotonic()
            self.team.say(f"step {step:>7,}  {done:4.0%}  loss {loss:.3f}  {rate:,.0f} {self.unit}/s")

    def draw(self, step: int, scalars: dict[str, float]) -> None:
        for tag, value in scalars.items():
            if (self.team.leads or tag.startswith("time/")) and math.isfinite(value):
                self.curves.add_scalar(tag, value, step)

    def close(self) -> None:
        self.curves.close()
        self.table.close()


class KernelProfile:
    """PROFILE=1: where the time of a few steps goes, by kernel on a GPU and by operator on a CPU."""

    def __init__(self, path: Path, on_gpu: bool) -> None:
        self.path, self.on_gpu, self.steps = path, on_gpu, -PROFILE_AFTER
        activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
        self.profiler = profile(activities=[activity], acc_events=True)

    def after_step(self, last: bool) -> None:
        self.steps += 1
        if last and self.steps <= 0:
            print(f"No profile: PROFILE=1 needs more than {PROFILE_AFTER} steps.", flush=True)
        elif self.steps == 0:
            self.profiler.start()
        elif self.steps == PROFILE_STEPS or (last and self.steps < PROFILE_STEPS):
            self.profiler.stop()
            self.write()

    def write(self) -> None:
        field = "self_device_time_total" if self.on_gpu else "self_cpu_time_total"
        rows = sorted(((getattr(e, field), e.count, e.key) for e in self.profiler.key_averages()), reverse=True)
        total = sum(micros for micros, _, _ in rows)
        with writing(self.path) as partial, partial.open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["kernel", "calls_per_step", "ms_per_step", "percent"])
            table.writerows(
                [
                    name,
                    f"{calls / self.steps:g}",
                    f"{micros / self.steps / 1e3:.3f}",
                    f"{100 * micros / total:.1f}",
                ]
                for micros, calls, name in rows
                if micros > 0
            )
        print(f"The profile is among the outputs, in {self.path.name}", flush=True)
