"""The points of one metric, of which each step counts once, whatever number of ranks or attempts logged it."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from array import array
from typing import Sequence


class Series:
    """A step that comes again replaces the steps from there on, as when a new attempt goes on from a checkpoint."""

    def __init__(self) -> None:
        self.values = array("d")
        self.times = array("d")
        """Empty unless the log says when each point was logged."""
        self.per_epoch = False
        """Whether its steps are epochs, so that no point is of a single batch."""
        self._steps = array("d")
        self._laps: list[tuple[float, int]] = []
        """Where steps are counted anew in each epoch: that epoch, and the place of its first point."""
        self._epoch = -math.inf

    def __len__(self) -> int:
        return len(self.values)

    @property
    def steps(self) -> array[float]:
        """Rising. Those that were counted anew in each epoch are numbered from 1."""
        return array("d", range(1, len(self) + 1)) if self._laps else self._steps

    def add(
        self,
        values: Sequence[float],
        steps: Sequence[float] = (),
        epochs: Sequence[float] = (),
        times: Sequence[float] = (),
    ) -> None:
        """Add points in the order in which they were logged. With no `steps` they are counted."""
        if not steps:
            first = int(self._steps[-1]) + 1 if self._steps else 1
            steps = range(first, first + len(values))
        falls = itertools.compress(itertools.count(1), map(operator.ge, steps, itertools.islice(steps, 1, None)))
        start = 0
        for end in itertools.chain(falls, [len(values)]) if values else ():
            if self._steps and steps[start] <= self._steps[-1]:
                self._go_back(steps[start], epochs[start] if epochs else self._epoch)
            self._steps.extend(steps[start:end])
            self.values.extend(values[start:end])
            self.times.extend(times[start:end])
            if epochs:
                self._epoch = epochs[end - 1]
            start = end

    def _go_back(self, step: float, epoch: float) -> None:
        if epoch > self._epoch > -math.inf:
            self._laps.append((epoch, len(self)))
            return
        end = len(self)
        while self._laps and self._laps[-1][0] > epoch:
            end = self._laps.pop()[1]
        self._cut(bisect.bisect_left(self._steps, step, self._laps[-1][1] if self._laps else 0, end))

    def _cut(self, length: int) -> None:
        del self._steps[length:], self.values[length:], self.times[length:]

    @classmethod
    def joined(cls, attempts: Sequence[Series]) -> Series:
        """One curve from those of several files, the oldest first. Each replaces the steps from where it began."""
        if len(attempts) == 1:
            return attempts[0]
        whole = cls()
        whole.per_epoch = attempts[-1].per_epoch
        for each in attempts:
            steps = each.steps
            whole._cut(bisect.bisect_left(whole._steps, steps[0]))
            whole._steps.extend(steps)
            whole.values.extend(each.values)
            whole.times.extend(each.times)
        return whole

    def add_timed(self, values: array[float], steps: array[float], times: array[float], rising: bool) -> None:
        """Add points of an event file, whose steps are `rising` or not.

        Each attempt has a file of its own, so a step that does not rise is counted anew or not at all.
        """
        if not self._laps and (not rising or (self._steps and steps[0] <= self._steps[-1])):
            self._laps.append((0, 0))
        self._steps.extend(steps)
        self.values.extend(values)
        self.times.extend(times)
