"""The bookkeeping around a training loop: how far it is, when to validate, save and stop, what it leaves."""

import json
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import takewhile
from typing import Any

import torch

from harness import checkpoint
from harness.files import whole_file
from harness.journal import Journal, KernelProfile
from harness.learner import Batch, Learner, Outcome
from harness.options import Options

# A validation follows each tenth of the run, unless the last one was moments ago.
VALIDATIONS, SECONDS_BETWEEN_VALIDATIONS = 10, 10


@dataclass
class Progress:
    step: int = 0
    first_loss: float = 0
    # These two leave out compiling, validating and saving.
    seconds: float = 0
    examples: int = 0


class Run:
    def __init__(self, options: Options, steps: int, learner: Learner, identity: dict[str, Any], unit: str) -> None:
        """`identity` is what must be the same on every node, and stay the same for a resume."""
        self.options, self.steps, self.learner = options, steps, learner
        self.identity, self.unit = identity, unit
        self.team = team = learner.team
        for other in team.gather(identity):
            if differing := [name for name in identity if other[name] != identity[name]]:
                sys.exit(f"The nodes differ in {differing[0]}. To send all the same data, use --input DATA=FOLDER.")
        self.path = options.output / "checkpoint.pt"
        self.progress = Progress(**checkpoint.restore(self.path, learner, identity))
        self.saved, self.validated = replace(self.progress), self.progress.seconds
        self.parameters = sum(parameter.numel() for parameter in learner.parameters)
        team.say(
            f"Model {identity['SIZE']}: {self.parameters:,} parameters, {learner.precision}, "
            f"{team.world} x {team.cards[0].name}" + (f". Resuming from step {self.step:,}" if self.step else "")
        )
        self.journal = Journal(options.output, team, self.step, unit) if team.leads_node else None
        kernels = options.output / f"kernels-rank{team.rank}.csv"
        self.profile = KernelProfile(kernels, learner.on_gpu) if options.profile else None
        self.signalled = self.stopping = self.validation_due = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "signalled", True))
        self.lap = time.perf_counter()

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def done(self) -> float:
        """From 0 to 1, by steps or by time, whichever is further. Schedules follow it."""
        return min(1, max(self.step / self.steps, self.progress.seconds / (60 * self.options.minutes)))

    @property
    def going(self) -> bool:
        return self.done < 1 and not self.stopping

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.data_wait = time.perf_counter() - began

    def record(self, outcome: Outcome) -> None:
        """Count a step. One small message settles loss, clock and stopping, so that all decide alike."""
        team, progress, before = self.team, self.progress, self.done
        now = time.perf_counter()
        seconds, self.lap = now - self.lap, now
        loss, clock, stopping = team.sum(outcome.loss / team.world, seconds * team.leads, self.signalled)
        outcome = replace(outcome, loss=loss, examples=outcome.examples * team.world)
        self.stopping = bool(stopping)
        progress.step += 1
        progress.first_loss = progress.first_loss or loss
        if not outcome.warming_up:
            progress.seconds += clock
            progress.examples += outcome.examples
        self.validation_due = (
            self.going
            and int(self.done * VALIDATIONS) > int(before * VALIDATIONS)
            and progress.seconds - self.validated >= SECONDS_BETWEEN_VALIDATIONS
        )
        if self.journal:
            self.journal.iteration(self.step, self.done, seconds, self.data_wait, outcome, not self.going)
        if self.profile:
            self.profile.after_step(last=not self.going)
            self.lap = time.perf_counter()
        if not self.going or progress.seconds - self.saved.seconds >= 60 * self.options.save_minutes:
            self.save()

    def save(self) -> None:
        if self.step > self.saved.step:
            checkpoint.save(self.path, self.learner, self.identity, asdict(self.progress))
            self.team.sum(0)  # the others wait here, so that no step's time includes the save
            self.saved, self.lap = replace(self.progress), time.perf_counter()

    def validate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Score this process's share of the held-out data. A signal cuts it short, with no score."""
        count, loss, accuracy = self.learner.evaluate(takewhile(lambda _: not self.signalled, batches))
        self.validated, self.lap = self.progress.seconds, time.perf_counter()
        if self.team.sum(self.signalled)[0]:
            return {}
        loss, accuracy = loss / count, accuracy / count
        self.team.say(f"step {self.step:>7,}  validation loss {loss:.3f}  accuracy {accuracy:.2%}")
        if self.journal:
            self.journal.draw(self.step, {"loss/eval": loss, "accuracy/eval": accuracy})
        return {"val_loss": round(loss, 4), "val_accuracy": round(accuracy, 4), "val_examples": int(count)}

    def finish(self, batches: Iterable[Batch], about: dict[str, Any], for_model: dict[str, Any]) -> None:
        """Validate, then write model.pt and metrics.json, unless a signal came. A team's processes exit here."""
        team, learner, progress, output = self.team, self.learner, self.progress, self.options.output
        scores = {} if self.stopping else self.validate(batches)
        if self.journal:
            self.journal.close()
        if scores and team.leads:
            with whole_file(output / "model.pt") as file:
                torch.save({"version": 1, **about, **for_model, "weights": learner.exact_weights()}, file)
        if scores and team.leads_node:
            metrics = {
                "version": 1,
                **scores,
                "first_loss": round(progress.first_loss, 4),
                "steps": self.step,
                "train_seconds": round(progress.seconds, 2),
                f"{self.unit}_per_s": round(progress.examples / progress.seconds, 1) if progress.seconds else None,
                **about,
                "parameters": self.parameters,
                "weights_norm": learner.optimizer.weights.norm().item(),  # nodes that trained one model agree
                "device": team.cards[team.rank].name,
                "processes": team.world,
                "precision": learner.precision,
                "compiled": learner.compiled,
                "peak_gpu_mib": torch.cuda.max_memory_reserved() // 2**20 if learner.on_gpu else None,
            }
            with whole_file(output / "metrics.json") as file:
                file.write(json.dumps(metrics, indent=2).encode() + b"\n")
        if not scores:
            team.say(f"Stopped and saved at step {self.step:,}. To go on: fab resume, or by hand the same command.")
        status = 0 if scores else 128 + signal.SIGTERM
        if team.world > 1:
            team.leave(status)
        if status:
            sys.exit(status)
