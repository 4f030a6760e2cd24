"""PROFILE=1: where the time of a few steps goes, by kernel on a GPU and by operator on a CPU."""

import csv
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from .files import writing

PROFILE_AFTER, PROFILE_STEPS = 5, 5


class KernelProfile:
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
