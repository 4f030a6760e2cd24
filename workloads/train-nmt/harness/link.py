"""The speed of the link between ranks, and the way of exchanging gradients that suits it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from .distributed import World

PROBE_BYTES = (2**22, 2**26)  # the larger is for links on which the smaller takes under SHORT_PROBE seconds
SHORT_PROBE = 0.005
HIDDEN_SHARE = 0.3  # of a step: an exchange this long mostly hides behind the backward pass
PAUSE_SHARE = 0.05  # of the time: what local steps may spend on averaging, which hides behind nothing
MOST_ACCUMULATED, FEWEST_UPDATES = 4, 10_000  # only a long run can spare updates for larger batches
MOST_LOCAL_STEPS = 64  # copies that train alone for longer drift apart


@dataclass(frozen=True)
class Plan:
    method: str  # one of options.EXCHANGES
    steps: int = 1  # from one exchange to the next

    def __str__(self) -> str:
        return {
            "fp32": "fp32 gradients at every step",
            "bf16": "16-bit gradients at every step",
            "accumulate": f"16-bit gradients, accumulated over {self.steps} steps",
            "powersgd": "gradients compressed by PowerSGD at every step",
            "local": f"local steps, with the weights averaged after every {self.steps}",
        }[self.method]


def choose(asked: str, asked_steps: int, load: float, run_steps: float, powersgd_share: float) -> Plan:
    """The method that changes training least, of those that the link can carry.

    `load` is the time of an fp32 all-reduce over the time of a step. `powersgd_share` is the share of
    the bytes that PowerSGD would send.
    """
    accumulated, local_steps = (max(2, math.ceil(load / 2 / share)) for share in (HIDDEN_SHARE, PAUSE_SHARE))
    accumulate = Plan("accumulate", asked_steps or min(accumulated, MOST_LOCAL_STEPS))
    local = Plan("local", asked_steps or min(local_steps, MOST_LOCAL_STEPS))
    if asked != "auto":
        return {"accumulate": accumulate, "local": local}.get(asked, Plan(asked))
    if load <= HIDDEN_SHARE:
        return Plan("fp32")
    if load / 2 <= HIDDEN_SHARE:
        return Plan("bf16")
    if accumulate.steps <= MOST_ACCUMULATED and run_steps / accumulate.steps >= FEWEST_UPDATES:
        return accumulate
    if local_steps > MOST_LOCAL_STEPS and powersgd_share < 1 / 2 / MOST_LOCAL_STEPS:
        return Plan("powersgd")
    return local


def best_time(world: World, work: Callable[[], object]) -> float:
    """Seconds that `work` takes on the slowest rank: the best of five tries, or of two if they are slow."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 5 and sum(times) < 1):
        world.barrier()
        began = time.perf_counter()
        work()
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        times.append(max(world.gather(time.perf_counter() - began)))
    return min(times)


def all_reduce_rate(world: World) -> float:
    """Bytes a second."""

    def seconds_for(size: int) -> float:
        probe = torch.zeros(size // 4, device=world.device)
        return best_time(world, lambda: dist.all_reduce(probe, group=world.group))

    small, large = PROBE_BYTES
    seconds = seconds_for(small)
    return small / seconds if seconds > SHORT_PROBE else large / seconds_for(large)
