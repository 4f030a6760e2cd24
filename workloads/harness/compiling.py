"""When to compile. It takes up to minutes, so a run starts uncompiled and first finds out how long it will last.

A model states what compiling costs it in `compile_seconds`, and the share of a step that it saves in `compile_saving`.
"""

from dataclasses import dataclass, field
from statistics import median

from .trainer import Model

WARM_UP_STEPS, FIRST_LOOK = 4, 16
MARGIN = 1.5  # other hosts compile more slowly than the one on which a model's cost was measured
MOST_WAITING = 0.25  # of a step; a device that waits longer for data or for peers gains little from faster kernels


@dataclass
class Pace:
    """This process's latest uncompiled steps. They are judged after 16, 32, 64, ... of them."""

    steps: int = 0
    seconds: list[float] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)

    def add(self, seconds: float, waited: float) -> None:
        self.steps += 1
        if self.steps > WARM_UP_STEPS:
            self.seconds.append(seconds)
            self.waits.append(waited)

    @property
    def due(self) -> bool:
        return self.steps >= FIRST_LOOK and self.steps.bit_count() == 1

    def repays(self, model: Model, steps_left: int, seconds_left: float) -> bool:
        """Whether compiling now would end the run sooner. The next look judges only the steps after this one."""
        seconds, waits, self.seconds, self.waits = self.seconds, self.waits, [], []
        if sum(waits) > MOST_WAITING * sum(seconds):
            return False
        # The median, since one stall says nothing about the rest of the run.
        seconds_left = min(seconds_left, steps_left * median(seconds))
        return seconds_left * model.compile_saving > MARGIN * model.compile_seconds
