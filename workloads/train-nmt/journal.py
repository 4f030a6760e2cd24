"""What a run shows of itself: log lines, TensorBoard curves, every iteration's duration, a profile."""

import csv
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from files import whole_file
from team import Team
from torch.profiler import ProfilerActivity, profile
from torch.utils.tensorboard import SummaryWriter

CURVE_STEPS = 20
PRINT_SECONDS = 10
SKIPPED_STEPS, PROFILED_STEPS = 5, 5


@dataclass(frozen=True)
class Iteration:
    step: int
    seconds: float
    data_wait: float
    comm_wait: float
    tokens: int  # target tokens of the whole team, without padding
    loss: float
    lr: float
    grad_norm: float
    loss_scale: float


class Journal:
    """Each node's first process keeps one. The team's curves are written by rank 0 alone."""

    def __init__(self, folder: Path, team: Team, step: int) -> None:
        self.team = team
        self.recent: list[Iteration] = []
        self.printed = -float("inf")
        if not team.leads_node:
            return
        # An earlier attempt may have run past its last checkpoint. Those steps are about to be redone.
        self.curves = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1, flush_secs=10)
        path = folder / "iterations.csv"
        rows = path.read_bytes().splitlines(keepends=True)[1:] if path.exists() else []
        with whole_file(path) as file:
            file.write(b"step,seconds,data_wait,comm_wait,tokens,loss\n")
            file.writelines(row for row in rows if row.endswith(b"\n") and int(row.split(b",")[0]) <= step)
        self.table = path.open("a", buffering=1)

    def iteration(self, it: Iteration, done: float) -> None:
        if not self.team.leads_node:
            return
        self.table.write(
            f"{it.step},{it.seconds:.6f},{it.data_wait:.6f},{it.comm_wait:.6f},{it.tokens},{it.loss:.4f}\n"
        )
        self.recent.append(it)
        if it.step % CURVE_STEPS and done < 1:
            return
        scalars = self.draw()
        if time.monotonic() - self.printed >= PRINT_SECONDS or done >= 1:
            self.printed = time.monotonic()
            self.team.say(
                f"step {it.step:>6,}  {min(done, 1):4.0%}  loss {scalars['loss/train']:.3f}  "
                f"lr {it.lr:.1e}  {scalars['rate/tokens_per_s']:,.0f} tokens/s"
            )

    def draw(self) -> dict[str, float]:
        """Add a point to each curve: the mean over the steps since the last one."""
        recent, last, self.recent = self.recent, self.recent[-1], []
        scalars = {
            "time/step": fmean(it.seconds for it in recent),
            "time/data_wait": fmean(it.data_wait for it in recent),
            "time/comm_wait": fmean(it.comm_wait for it in recent),
            "rate/tokens_per_s": sum(it.tokens for it in recent) / sum(it.seconds for it in recent),
            "loss/train": fmean(it.loss for it in recent),
            "lr": last.lr,
            "grad_norm": last.grad_norm,
            "loss_scale": last.loss_scale,
        }
        for tag, value in scalars.items():
            if self.team.leads or tag.startswith("time/"):
                self.curves.add_scalar(tag, value, last.step)
        return scalars

    def validation(self, step: int, loss: float, bleu: float) -> None:
        self.team.say(f"step {step:>6,}  validation loss {loss:.3f}  BLEU {bleu:.1f}")
        if self.team.leads:
            self.curves.add_scalar("loss/eval", loss, step)
            self.curves.add_scalar("bleu/eval", bleu, step)

    def close(self) -> None:
        if self.team.leads_node:
            if self.recent:
                self.draw()
            self.curves.close()
            self.table.close()


class KernelProfile:
    """Where the time of a few steps goes, by kernel on a GPU and by operator on a CPU."""

    def __init__(self, path: Path, on_gpu: bool) -> None:
        self.path, self.on_gpu, self.steps = path, on_gpu, 0
        self.profiler = profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU], acc_events=True)

    def after_step(self, last: bool) -> None:
        self.steps += 1
        profiled = self.steps - SKIPPED_STEPS
        if profiled == 0 and not last:
            self.profiler.start()
        elif profiled == PROFILED_STEPS or (last and 0 < profiled < PROFILED_STEPS):
            self.profiler.stop()
            self.write(profiled)
        elif last and profiled <= 0:
            print(f"No profile: PROFILE=1 needs more than {SKIPPED_STEPS} steps.", flush=True)

    def write(self, steps: int) -> None:
        clock = "self_device_time_total" if self.on_gpu else "self_cpu_time_total"
        rows = [(getattr(event, clock) / 1000, event.count, event.key) for event in self.profiler.key_averages()]
        total = sum(ms for ms, _, _ in rows)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["kernel", "calls_per_step", "ms_per_step", "percent"])
            table.writerows(
                [name, f"{calls / steps:g}", f"{ms / steps:.3f}", f"{100 * ms / total:.1f}"]
                for ms, calls, name in sorted(rows, reverse=True)
                if ms > 0
            )
        print(f"The profile is among the outputs, in {self.path.name}", flush=True)
