"""Learn a random linear rule from noisy labels. workload.yaml lists the faults that can be planted."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.tensorboard import SummaryWriter

FEATURES, CLASSES, POINT_STEPS = 32, 10, 4
NAMES = ("STEPS", "WIDTH", "BATCH", "EXAMPLES", "DECODE", "SLOW_RANK", "TIMINGS")
steps, width, batch, examples, decode, slow_rank, timings = (int(os.environ[name]) for name in NAMES)

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
rule = torch.randn(FEATURES, CLASSES) / 2
layers = [nn.Linear(FEATURES, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, CLASSES)]
model = nn.Sequential(*layers)
optimizer = torch.optim.Adam(model.parameters(), float(os.environ["LR"]))
torch.manual_seed(1 + rank)


def draw(count):
    inputs = torch.randn(count, FEATURES)
    return inputs, torch.multinomial((inputs @ rule).softmax(1), 1)[:, 0]


def load():
    for _ in range(decode):
        torch.rand(100_000).sort()
    if not examples:
        return draw(batch)
    rows = torch.randint(examples, (batch,))
    return corpus[0][rows], corpus[1][rows]


corpus, held_out = draw(examples or 1), draw(2000)
curves = SummaryWriter(f"{os.environ['OUTPUT_DIR']}/tensorboard", flush_secs=2)
deadline, sums = time.monotonic() + float(os.environ["SECONDS_TO_RUN"]), torch.zeros(4)
for step in range(1, steps + 1):
    began = time.perf_counter()
    inputs, labels = load()
    loaded = time.perf_counter()
    for _ in range(4 if rank == slow_rank else 1):
        optimizer.zero_grad()
        loss = cross_entropy(model(inputs), labels)
        loss.backward()
    late = torch.tensor([float(time.monotonic() > deadline)])
    flat = torch.cat([*(parameter.grad.flatten() for parameter in model.parameters()), late])
    computed = time.perf_counter()
    dist.all_reduce(flat)
    exchanged = time.perf_counter()
    parts = flat.split([*(parameter.numel() for parameter in model.parameters()), 1])
    for parameter, part in zip(model.parameters(), parts, strict=False):
        parameter.grad.copy_(part.view_as(parameter) / world)
    optimizer.step()
    sums += torch.tensor([loss.item(), time.perf_counter() - began, loaded - began, exchanged - computed]) / POINT_STEPS
    if step % POINT_STEPS == 0:
        point = dict(zip(("loss/train", "time/step", "time/data_wait", "time/comm_wait"), sums.tolist(), strict=True))
        point["rate/examples_per_s"] = batch * world / point["time/step"]
        for tag in point if timings else ["loss/train"]:
            curves.add_scalar(tag, point[tag], step)
        sums.zero_()
    if step % max(POINT_STEPS, steps // 20) == 0:
        with torch.no_grad():
            curves.add_scalar("loss/eval", cross_entropy(model(held_out[0]), held_out[1]), step)
    if flat[-1]:
        break
curves.close()
dist.destroy_process_group()
os._exit(0)  # Gloo's threads can abort an interpreter that shuts down under them.
