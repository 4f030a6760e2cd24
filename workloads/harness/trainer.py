"""One training step: as many backward passes as memory needs, the exchange, clipping and the update."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from .backward import BackwardPass, Batch
from .distributed import World
from .exchange import Exchange, make_exchange
from .hardware import DTYPES, free_gpu_memory, pick_precision
from .link import Plan
from .optimizers import FlatOptimizer
from .options import Options

FIRST_LOSS_SCALE = 2.0**14
STEPS_TO_DOUBLE_SCALE = 1000
FEWEST_REPLAYS = 100  # of a CUDA graph; fewer do not win back the time that capturing it takes
MEMORY_SHARE = 0.75  # of what is free; the rest is for the backward pass's temporaries and for validation


class Model(nn.Module):
    """What the trainer needs of a model. Define the parameters in the order in which they are used."""

    bf16_on_cpu = False  # whether it is faster so, on a CPU that has bf16
    capturable = True  # in a CUDA graph: a pass has fixed shapes and never waits for the GPU
    compile_seconds = 30.0  # that compiling takes on four cores, with nothing cached
    compile_saving = 0.35  # the share of an uncompiled step that it saves

    def batch_loss(self, *batch: Tensor) -> Tensor:
        """The mean over the rows, so that passes and ranks can be averaged."""
        loss: Tensor = self(*batch)[0]
        return loss

    def compile_parts(self) -> None:
        """Compile block by block: blocks of one shape share their code, and gradients appear one block at a time."""
        raise NotImplementedError


@dataclass(frozen=True)
class Outcome:
    loss: float  # summed over the ranks
    grad_norm: float
    loss_scale: float
    comm_wait: float
    diverged: bool


class Timestamp:
    """A point in the device's work. A GPU runs behind Python, so the wall clock cannot mark it."""

    def __init__(self, device: torch.device) -> None:
        self.time = time.perf_counter()
        self.event = torch.Event(device, enable_timing=True) if device.type == "cuda" else None
        if self.event:
            self.event.record()

    def passed(self) -> bool:
        return not self.event or self.event.query()

    def until(self, later: "Timestamp") -> float:
        if self.event and later.event:
            later.event.synchronize()
            return self.event.elapsed_time(later.event) / 1000
        return later.time - self.time


def rows_that_fit(rows: int, bytes_per_row: float, room: float) -> int:
    """The largest equal share of a batch whose activations fit."""
    return max(n for n in range(1, rows + 1) if n == 1 or (rows % n == 0 and n * bytes_per_row <= room))


class Trainer:
    """Call `prepare` for each new shape of batch, then `start` and `finish` for each step."""

    def __init__(
        self,
        model: Model,
        optimizer: Callable[[Model, torch.dtype], FlatOptimizer],
        options: Options,
        world: World,
        max_grad_norm: float = math.inf,
        fewest_passes: int = 1,
    ) -> None:
        self.world, self.device, self.on_gpu = world, world.device, world.device.type == "cuda"
        self.max_grad_norm, self.fewest_passes, self.passes = max_grad_norm, fewest_passes, fewest_passes
        self.precision = pick_precision(options.precision, world.hardware, model.bf16_on_cpu)
        self.model = model.to(self.device)
        self.optimizer = optimizer(model, DTYPES[self.precision])
        self.backward = BackwardPass(self.loss, self.optimizer)
        self.plan, self.exchange, self.alone = Plan("fp32"), Exchange(world, self.optimizer), True
        self.may_compile, self.compiled = options.compile and self.on_gpu, False
        self.captures = self.may_compile and model.capturable
        # fp16 needs the loss scaled up, or small gradients vanish.
        self.loss_scale, self.steps_at_scale = FIRST_LOSS_SCALE if self.precision == "fp16" else 1.0, 0
        self.shapes: list[torch.Size] = []
        self.unshared = self.updates = 0  # steps since the last exchange; updates by this process, or since `compile`
        self.lr = torch.zeros((), device=self.device)
        self.figures = torch.zeros(2, pin_memory=self.on_gpu)  # the loss, and the gradient's norm
        self.skipped = False
        self.waits: list[tuple[Timestamp, Timestamp]] = []
        if self.may_compile and options.compile_at_once:
            self.compile()

    def compile(self) -> None:
        """Use the compiled model and optimiser from now on. The next `prepare` does the work."""
        torch._dynamo.config.recompile_limit = 64
        warnings.filterwarnings("ignore", module="torch._inductor")  # notes for its own developers
        self.model.compile_parts()
        self.optimizer.compile(dynamic=False)
        self.may_compile, self.compiled = False, True
        self.shapes, self.updates = [], 0

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, DTYPES[self.precision], self.precision != "fp32", False)

    def uncompiled(self) -> AbstractContextManager[object]:
        """For shapes other than those of training. Even turning the compiler off takes seconds to load it."""
        return torch.compiler.set_stance("force_eager") if self.compiled else nullcontext()

    def loss(self, batch: Batch) -> Tensor:
        with self.autocast():
            return self.model.batch_loss(*batch)

    def statistics(self) -> dict[str, Tensor]:
        """The buffers that training changes, such as batch norm's averages."""
        saved = self.model.state_dict().keys()
        return {name: buffer for name, buffer in self.model.named_buffers() if name in saved}

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a resume needs, not copied."""
        return {**self.optimizer.state_dict(), **self.statistics()}

    def exact_weights(self) -> dict[str, Tensor]:
        """A copy of the model's state_dict, in fp32."""
        weights = self.model.state_dict() | self.optimizer.exact_weights()
        return {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Passes that do not count: they leave the random numbers and the statistics as they were."""
        before = [(buffer, buffer.clone()) for buffer in self.statistics().values()]
        with torch.random.fork_rng([self.device] if self.on_gpu else []):
            yield
        for buffer, value in before:
            buffer.copy_(value)

    def prepare(self, batch: Batch, steps_left: float = math.inf) -> None:
        """Choose the size of a pass, compile, and capture."""
        self.shapes, self.backward.graph = [tensor.shape for tensor in batch], None
        with self.trial():
            rows = len(batch[0]) // self.fewest_passes
            rows = min(self.world.gather(self.fit(batch, rows) if self.on_gpu else rows))
            self.passes = len(batch[0]) // rows
            self.world.print(f"Each step takes {len(batch[0])} rows a process, {rows} at a time")
            self.backward.inputs = [tensor[:rows].to(self.device, copy=True) for tensor in batch]
            self.backward.adds = self.passes * self.steps_per_update > 1
            if self.compiled:
                self.world.print("Compiling")
                self.compiled = self.backward.compile()
            replays = steps_left * self.passes
            if self.captures and (self.compiled or replays >= FEWEST_REPLAYS):
                self.capture(replays)

    def capture(self, replays: float) -> None:
        """Record the pass as a CUDA graph. A subclass may judge by the number of `replays` whether that pays."""
        if not self.compiled:
            self.backward.run()  # libraries set themselves up in their first pass, which a graph cannot hold
        self.backward.capture()

    def fit(self, batch: Batch, rows: int) -> int:
        """Rows for a pass, from what one row keeps for the backward pass."""
        with self.uncompiled():
            kept = self.loss([tensor[:1].to(self.device) for tensor in batch])
        used = torch.cuda.memory_allocated()
        del kept
        per_row = used - torch.cuda.memory_allocated()
        sharers = self.world.hardware.count(self.world.hardware[self.world.rank])
        # The gradients of a pass, and the copies that an exchange makes.
        reserve = self.optimizer.working.nbytes + 2 * self.optimizer.weights.nbytes * self.world.distributed
        return rows_that_fit(rows, per_row, MEMORY_SHARE * (free_gpu_memory() / sharers - reserve))

    def use(self, plan: Plan) -> None:
        """Exchange by this plan from now on."""
        self.plan, self.exchange, self.alone = plan, make_exchange(plan, self.world, self.optimizer), False
        if self.steps_per_update > 1 and not self.backward.adds:
            self.backward.adds = True
            if self.backward.graph:
                with self.trial():
                    self.backward.capture()

    @property
    def steps_per_update(self) -> int:
        return self.plan.steps if self.plan.method == "accumulate" else 1

    def seed(self, *key: int) -> None:
        generator = torch.cuda.default_generators[self.device.index] if self.on_gpu else torch.default_generator
        generator.manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))

    def start(self, batch: Batch, lr: float) -> None:
        """On a GPU this only queues the work, so the caller can load the next batch meanwhile."""
        if self.on_gpu:
            batch = [tensor if tensor.is_cuda else tensor.pin_memory() for tensor in batch]
        if self.backward.adds and self.unshared % self.steps_per_update == 0:
            self.optimizer.gradient.zero_()
        self.unshared += 1
        updating = self.unshared % self.steps_per_update == 0
        self.lr.fill_(lr)
        self.backward.scale.fill_(self.loss_scale / self.passes)
        *first, last = zip(*(tensor.chunk(self.passes) for tensor in batch), strict=True)
        losses = [*map(self.backward, first), self.backward(last, self.exchange.send if updating else None)]
        loss = torch.stack(losses).mean()
        if not self.alone:
            with self.waiting_for_peers():
                dist.all_reduce(loss, group=self.world.group)
        self.figures[0].copy_(loss, non_blocking=True)
        self.known = Timestamp(self.device)
        if updating:
            self.update(self.steps_per_update)
        if self.unshared == self.plan.steps:
            self.end_period()
        self.queued = Timestamp(self.device)

    @contextmanager
    def waiting_for_peers(self) -> Iterator[None]:
        began = None if self.alone else Timestamp(self.device)
        yield
        if began:
            self.waits.append((began, Timestamp(self.device)))

    def update(self, steps: int) -> None:
        """Apply the gradient that `steps` steps have added up."""
        with self.waiting_for_peers():
            unscale = 1 / (self.loss_scale * steps * self.exchange.receive())
        norm = torch.linalg.vector_norm(self.optimizer.gradient) * unscale
        self.figures[1].copy_(norm, non_blocking=True)
        self.known = Timestamp(self.device)
        self.skipped = self.loss_scale > 1 and not norm.isfinite()  # only fp16 waits for the GPU here
        if self.skipped:
            self.loss_scale, self.steps_at_scale = self.loss_scale / 2, 0
            self.exchange.forget()
            return
        self.optimizer(unscale * (self.max_grad_norm / (norm + 1e-6)).clamp(max=1), self.lr)
        self.updates, self.steps_at_scale = self.updates + 1, self.steps_at_scale + 1
        if self.precision == "fp16" and self.steps_at_scale >= STEPS_TO_DOUBLE_SCALE:
            self.loss_scale, self.steps_at_scale = self.loss_scale * 2, 0

    def end_period(self) -> None:
        self.unshared = 0
        if self.plan.method == "local":
            with self.waiting_for_peers():
                self.exchange.average_weights()

    def idle_seconds(self) -> float:
        """How long the device has been out of work since `start`."""
        return self.queued.until(Timestamp(self.device)) if self.queued.passed() else 0.0

    def finish(self) -> Outcome:
        """Wait for the step's figures. A GPU goes on with the update while the caller logs them."""
        if self.known.event:
            self.known.event.synchronize()
        comm_wait = sum(began.until(ended) for began, ended in self.waits)
        self.waits.clear()
        loss, norm = self.figures.tolist()
        return Outcome(loss, norm, self.loss_scale, comm_wait, not (self.skipped or math.isfinite(norm)))

    def synchronize(self) -> bool:
        """End a period early, so that all ranks hold one model. False if the last update diverged."""
        if not self.unshared:
            return True
        if self.steps_per_update > 1:
            self.backward.send_all(self.exchange.send)
            self.update(self.unshared)
        self.end_period()
        return not self.finish().diverged
