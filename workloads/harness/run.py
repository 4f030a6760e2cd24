"""The bookkeeping around a training loop: how far it is, when to validate, save and stop, and what it leaves."""

import gc
import math
import resource
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import takewhile
from typing import Any

import torch

from . import checkpoint, link
from .backward import Batch
from .checkpoint import Saved
from .compiling import Pace
from .errors import UserError
from .exchange import PowerSgd
from .files import whole_file, write_json
from .logs import Iteration, TrainingLog
from .options import Options
from .profiling import KernelProfile
from .trainer import Trainer

# A validation is due after each tenth of the run, unless the last was moments ago or they would slow it much.
VALIDATIONS, SECONDS_BETWEEN_VALIDATIONS, VALIDATION_SHARE = 10, 10, 0.2


@dataclass
class Progress:
    step: int = 0
    first_loss: float = 0
    # These two leave out compiling.
    seconds: float = 0
    examples: int = 0


class Run:
    def __init__(
        self,
        options: Options,
        trainer: Trainer,
        steps: int,
        identity: dict[str, Any],
        unit: str,
        extras: Callable[[], Saved] = dict,
        upgrade: Callable[[Saved], Saved] = dict,
        count_pauses: bool = False,
    ) -> None:
        """Start, or resume from the checkpoint in OUTPUT_DIR.

        `identity` is what must be the same on every node, and stay the same for a resume. Every rank calls
        `extras` for more keys of a checkpoint. With `count_pauses`, MINUTES includes validating and saving.
        """
        self.options, self.trainer, self.steps, self.identity = options, trainer, steps, identity
        self.unit, self.extras, self.count_pauses = unit, extras, count_pauses
        self.world = world = trainer.world
        for other in world.gather(identity):
            if differing := [name for name in identity if other[name] != identity[name]]:
                raise UserError(f"The nodes differ in {differing[0]}. Send all the same data: --input DATA=FOLDER")
        found = checkpoint.restore(trainer, lambda: checkpoint.find(options.output, identity, upgrade))
        self.progress = Progress(**found)
        self.saved, self.next_validation = replace(self.progress), self.progress.seconds + SECONDS_BETWEEN_VALIDATIONS
        self.parameters = sum(parameter.numel() for parameter in trainer.optimizer.named.values())
        hardware = f"{world.size} x {world.hardware[0].name}" + f" over {world.backend}" * world.distributed
        world.print(f"Training {self.parameters:,} parameters in {trainer.precision} on {hardware}")
        if self.step:
            world.print(f"Resuming from step {self.step:,}")
        self.log = TrainingLog(options.output, world, self.step, unit) if world.is_node_main else None
        kernels = options.output / f"kernels-rank{world.rank}.csv"
        self.profile = KernelProfile(kernels, trainer.on_gpu) if options.profile else None
        self.exchange: dict[str, Any] | None = None
        self.pace = Pace()
        if trainer.on_gpu:
            # The host only copies small batches now. Waking more threads for that can take longer than a step.
            torch.set_num_threads(1)
        self.signalled = self.stopping = self.validation_due = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "signalled", True))
        self.lap, self.unclocked = time.perf_counter(), 0.0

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
    def train_on(self, batch: Batch, lr: float, examples: int | None = None, weight: float = 1) -> Iterator[None]:
        """One step. The block runs while a GPU works, so load the next batch there.

        `examples` counts towards the rate, in place of the rows. The logged loss is the model's over `weight`.
        """
        trainer = self.trainer
        if trainer.may_compile and self.pace.due and self.compiling_pays():
            self.save()
            trainer.compile()
            self.exchange = None  # a shorter step hides less of it, so it is planned anew
        if [tensor.shape for tensor in batch] != trainer.shapes:
            self.save()  # compiling may outlast the time that SIGTERM allows
            trainer.prepare(batch, self.steps - self.step)
            if self.world.distributed and not self.exchange:
                self.plan_exchange()
            if trainer.on_gpu:
                gc.collect()
                gc.freeze()  # or a collection walks through all that PyTorch has loaded, while the card waits
            self.lap = time.perf_counter()
        # Dropout depends on the seed, the rank and the step alone, so a resumed run repeats an unbroken one.
        trainer.seed(self.options.seed, self.world.rank, self.step + 1)
        updates = trainer.updates
        trainer.start(batch, lr)
        yield
        compiling = trainer.compiled and (updates, trainer.updates) == (0, 1)  # the first update compiles too
        self.record(lr, len(batch[0]) if examples is None else examples, weight, timed=not compiling)

    def compiling_pays(self) -> bool:
        """For any rank, since the others wait for the slowest."""
        seconds_left = 60 * self.options.minutes - self.progress.seconds
        return any(self.world.gather(self.pace.repays(self.trainer.model, self.steps - self.step, seconds_left)))

    def plan_exchange(self) -> None:
        """Time a step and the link, and choose how to exchange gradients."""
        options, trainer, world = self.options, self.trainer, self.world
        with trainer.trial():
            step = trainer.passes * link.best_time(world, lambda: trainer.backward(trainer.backward.inputs))
        rate = link.all_reduce_rate(world)
        transfer = trainer.optimizer.gradient.nbytes / rate
        steps = min(self.steps, 60 * options.minutes / step)
        share = PowerSgd.share_sent(trainer.optimizer)
        trainer.use(plan := link.choose(options.exchange, options.exchange_steps, transfer / step, steps, share))
        mbit = rate * 8e-6 * 2 * (world.size - 1) / world.size  # a ring sends this share of the bytes each way
        summary = f"{plan}, {'chosen for the link' if options.exchange == 'auto' else 'as EXCHANGE says'}."
        if world.size > 1:
            summary += (
                f" At {mbit:,.0f} Mbit/s, fp32 gradients take {transfer * 1e3:,.1f} ms, a step {step * 1e3:,.1f}."
            )
        self.exchange = {"version": 1, **asdict(plan), "link_mbit_per_s": round(mbit), "summary": summary}
        world.print(f"Gradient exchange: {summary}")
        if world.is_node_main:
            write_json(options.output / "exchange.json", self.exchange)

    def record(self, lr: float, examples: int, weight: float, timed: bool) -> None:
        """Count a step. One small message settles the clock and stopping, so that all ranks decide alike."""
        world, progress, before = self.world, self.progress, self.done
        data_wait, sent = self.trainer.idle_seconds(), time.perf_counter()
        # It travels while a GPU still works, so the rest of this step reaches the shared clock with the next.
        clock = (sent - self.lap + self.unclocked) * world.is_main
        weight, total, clock, stopping = world.sum(weight, examples, clock, self.signalled)
        comm_wait = (time.perf_counter() - sent) * world.distributed * (data_wait > 0)
        outcome, now = self.trainer.finish(), time.perf_counter()
        seconds, self.lap, self.unclocked = now - self.lap, now, now - sent
        loss, self.stopping = outcome.loss / weight, bool(stopping)
        progress.step += 1
        if progress.step == 1 and self.trainer.precision == "fp16" and not math.isfinite(loss):
            raise UserError("This model's numbers are too large for fp16 even before training. Set PRECISION=fp32.")
        if outcome.diverged:
            raise self.divergence(loss)
        progress.first_loss = progress.first_loss or loss
        if timed:
            progress.seconds += clock
            progress.examples += int(total)
        self.validation_due = (
            self.going
            and int(self.done * VALIDATIONS) > int(before * VALIDATIONS)
            and progress.seconds >= self.next_validation
        )
        waits = data_wait, outcome.comm_wait + comm_wait
        if self.trainer.may_compile:
            self.pace.add(seconds, sum(waits))
        if self.log:
            iteration = Iteration(
                self.step, seconds, *waits, int(total), loss, lr, outcome.grad_norm, outcome.loss_scale
            )
            self.log.iteration(iteration, self.done, last=not self.going)
        if self.profile:
            self.profile.after_step(last=not self.going)
            self.lap = time.perf_counter()
        if not self.going or progress.seconds - self.saved.seconds >= 60 * self.options.save_minutes:
            self.save()

    def divergence(self, loss: float) -> UserError:
        return UserError(
            f"Training diverged at step {self.step:,}: the loss is {loss:.4g} and the gradient is not finite. "
            f"Start again with a lower LR{', or with PRECISION=fp32' if self.trainer.precision == 'fp16' else ''}."
        )

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Work between steps. All ranks hold one model during it, and no step's time includes it."""
        if not self.trainer.synchronize():
            raise self.divergence(math.nan)
        began = time.perf_counter()
        yield
        self.world.barrier()
        seconds = time.perf_counter() - began
        self.lap, self.unclocked = self.lap + seconds, self.unclocked + seconds * self.count_pauses

    def save(self) -> None:
        if self.step > self.saved.step:
            with self.pause():
                checkpoint.save(self.options.output, self.trainer, self.identity, asdict(self.progress), self.extras())
            self.saved = replace(self.progress)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The model without dropout, gradients or compiled code, whose shapes are fixed."""
        trainer, began = self.trainer, time.perf_counter()
        with self.pause(), torch.no_grad(), trainer.uncompiled(), trainer.autocast():
            self.world.broadcast(*trainer.statistics().values())
            trainer.model.eval()
            # cuDNN's attention stalls on every new shape.
            cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
            torch.backends.cuda.enable_cudnn_sdp(False)
            yield
            torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)
            trainer.model.train()
        seconds = max(self.world.gather(time.perf_counter() - began))
        self.next_validation = self.progress.seconds + max(SECONDS_BETWEEN_VALIDATIONS, seconds / VALIDATION_SHARE)

    def show_validation(self, loss: float, text: str = "", **scores: float) -> None:
        self.world.print(f"step {self.step:>7,}  validation loss {loss:.3f}  {text}".rstrip())
        if self.log:
            self.log.draw(self.step, {f"{name}/eval": value for name, value in {"loss": loss, **scores}.items()})

    def validate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Score this rank's share, for a model that returns its mean loss and accuracy. Empty after a signal."""
        totals = torch.zeros(3, dtype=torch.float64)
        with self.evaluating():
            for batch in takewhile(lambda _: not self.signalled, batches):
                means = self.trainer.model(*(tensor.to(self.world.device) for tensor in batch))
                totals += len(batch[0]) * torch.tensor([1, *map(float, means)], dtype=torch.float64)
        count, loss, accuracy, signalled = self.world.sum(*totals.tolist(), self.signalled)
        if signalled:
            return {}
        loss, accuracy = loss / count, accuracy / count
        self.show_validation(loss, f"accuracy {accuracy:.2%}", accuracy=accuracy)
        return {"val_loss": round(loss, 4), "val_accuracy": round(accuracy, 4), "val_examples": int(count)}

    def save_model(self, **about: Any) -> None:
        if self.world.is_main:
            with whole_file(self.options.output / "model.pt") as file:
                torch.save({"version": 1, **about, "weights": self.trainer.exact_weights()}, file)

    def finish(self, results: dict[str, Any] | None) -> None:
        """Write metrics.json, or with no results say that the run was stopped. Distributed processes exit here."""
        world, trainer, progress = self.world, self.trainer, self.progress
        if self.log:
            self.log.close()
        if not results:
            world.print(f"Stopped and saved at step {self.step:,}. To go on: fab resume, or by hand the same command.")
        elif world.is_node_main:
            metrics = {
                "version": 1,
                **results,
                "first_loss": round(progress.first_loss, 4),
                "steps": self.step,
                "train_seconds": round(progress.seconds, 2),
                f"{self.unit}_per_s": round(progress.examples / progress.seconds, 1) if progress.seconds else None,
                "parameters": self.parameters,
                "weights_norm": trainer.optimizer.weights.norm().item(),  # nodes that trained one model agree
                "device": world.hardware[world.rank].name,
                "processes": world.size,
                "exchange": self.exchange and self.exchange["method"],
                "precision": trainer.precision,
                "compiled": trainer.compiled,
                "cuda_graph": trainer.backward.graph is not None,
                "passes": trainer.passes,
                "peak_host_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
                "peak_gpu_mib": torch.cuda.max_memory_reserved() // 2**20 if trainer.on_gpu else None,
            }
            write_json(self.options.output / "metrics.json", metrics)
        world.exit(0 if results else 128 + signal.SIGTERM)
