"""How the benchmarks time a training step, ours or a peer's. Import it once a workload is on the path."""

import gc
import os
import statistics
import time
from collections.abc import Callable, Iterator
from unittest.mock import patch

import torch
from harness.backward import Batch
from harness.distributed import World
from harness.exchange import Exchange
from harness.link import Plan
from harness.options import Options
from harness.trainer import Trainer

WARM_UP_STEPS, WINDOWS, WINDOW_SECONDS = 5, 3, 1.5


def settle() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def rate(step: Callable[[], object], batch: float, warm_up: int = WARM_UP_STEPS) -> float:
    """Examples a second: the median of several synchronised windows."""
    for _ in range(warm_up):
        step()
    gc.collect()
    rates = []
    for _ in range(WINDOWS):
        began, steps = settle(), 0
        while time.perf_counter() - began < WINDOW_SECONDS:
            step()
            steps += 1
        rates.append(steps * batch / (settle() - began))
    return statistics.median(rates)


def peer_rate(loss: Callable[[], torch.Tensor], optimizer: torch.optim.Optimizer, batch: float) -> float:
    """Of a peer in bf16, whose batch is already on the card and whose whole step is replayed as a CUDA graph."""
    on_gpu = torch.cuda.is_available()
    torch._dynamo.config.recompile_limit = 64

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu, cache_enabled=False):
            value = loss()
        value.backward()
        optimizer.step()

    if not on_gpu:
        return rate(step, batch)
    graph = torch.cuda.CUDAGraph()
    step()
    step()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()

    def replay() -> None:
        graph.replay()
        settle()

    return rate(replay, batch)


def world_of_one() -> World:
    """With process groups, as EXCHANGE=fp32 gives a lone process."""
    with patch.dict(os.environ, EXCHANGE="fp32"):
        return World(Options(""))


def stepper(trainer: Trainer, batches: Iterator[Batch], lr: float, peers: bool = False) -> Callable[[], None]:
    """A step as the workloads take it. With `peers` it also all-reduces the gradient and the step's figures."""
    batch = next(batches)
    if trainer.may_compile:
        trainer.compile()
    if not trainer.shapes:
        trainer.prepare(batch)
    torch.set_num_threads(1)
    if peers:
        trainer.use(Plan("fp32"))
    else:
        trainer.exchange, trainer.alone = Exchange(trainer.world, trainer.optimizer), True

    def step() -> None:
        nonlocal batch
        trainer.start(batch, lr)
        batch = next(batches)
        if peers:
            trainer.world.barrier()
        if trainer.finish().diverged:
            raise SystemExit("Training diverged, so its rate means nothing.")

    return step


def alone_and_with_peers(trainer: Trainer, batches: Iterator[Batch], lr: float, size: float) -> list[float]:
    rates = [rate(stepper(trainer, batches, lr, peers), size) for peers in (False, True)]
    if trainer.backward.graph:
        print(f"Shares of the captured pass after which each bucket can be sent: {bucket_times(trainer)}")
    return rates


def bucket_times(trainer: Trainer) -> str:
    """Where in a replay another stream sees each bucket, which is how much of the exchange can overlap it."""
    backward, stream = trainer.backward, torch.cuda.Stream()
    began, *marks, ended = (torch.cuda.Event(enable_timing=True) for _ in range(len(backward.buckets) + 2))
    unused = iter(marks)

    def mark(_: torch.Tensor, ready: torch.cuda.Event) -> None:
        ready.wait(stream)
        next(unused).record(stream)

    began.record()
    backward(backward.inputs, mark)
    ended.record()
    settle()
    return " ".join(f"{began.elapsed_time(each) / began.elapsed_time(ended):.0%}" for each in marks)
