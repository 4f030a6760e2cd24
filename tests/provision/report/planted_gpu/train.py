"""Tell the brightest colour of noisy JPEGs. workload.yaml lists the faults that can be planted."""

import io
import os
import time

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torch.utils.tensorboard import SummaryWriter

device, log = os.environ["DEVICE"], os.environ["LOG"]
width, batch, workers = (int(os.environ[name]) for name in ("WIDTH", "BATCH", "WORKERS"))


class Photos(Dataset):
    def __init__(self):
        self.files, random = [], np.random.default_rng(0)
        for index in range(300):
            pixels = random.integers(200, size=(256, 256, 3), dtype=np.uint8)
            pixels[..., index % 3] += 5
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
            self.files.append(file.getvalue())

    def __len__(self):
        return 10**8

    def __getitem__(self, index):
        time.sleep(float(os.environ["LATENCY"]))
        image = Image.open(io.BytesIO(self.files[index % len(self.files)])).resize((128, 128))
        return torch.from_numpy(np.array(image)), index % 3


torch.manual_seed(0)
blocks = [nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()) for _ in range(8)]
model = nn.Sequential(nn.Conv2d(3, width, 4, 4), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3))
model.to(device, memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
curves = SummaryWriter(f"{os.environ['OUTPUT_DIR']}/tensorboard") if log != "nothing" else None
loader = iter(DataLoader(Photos(), batch, num_workers=workers, pin_memory=device == "cuda"))
deadline, step, recent, logged = time.monotonic() + float(os.environ["SECONDS_TO_RUN"]), 0, [], 0.0
while time.monotonic() < deadline:
    began, step = time.monotonic(), step + 1
    images, labels = next(loader)
    loaded = time.monotonic()
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        scores = model(images.to(device, non_blocking=True).permute(0, 3, 1, 2) / 255)
        loss = nn.functional.cross_entropy(scores, labels.to(device, non_blocking=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    recent.append((loss.item(), time.monotonic() - began, loaded - began))
    if curves and time.monotonic() - logged > 0.5:
        point = dict(zip(("loss/train", "time/step", "time/data_wait"), np.mean(recent, axis=0), strict=True))
        for tag in point if log == "timings" else ["loss/train"]:
            curves.add_scalar(tag, point[tag], step)
        recent, logged = [], time.monotonic()
if curves:
    curves.close()
print(f"{step} steps")
