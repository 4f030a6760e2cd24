"""train-resnet against the typical script, in images a second: `python benchmarks/resnet.py`.

ResNet-50, batch 256, 224 pixels, random images. The typical script needs `torchvision` and reuses one batch
on the GPU. Ours also uploads and normalises each batch.
"""

import argparse
import importlib.util
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path

import torch
from torch.utils.data import DataLoader, RandomSampler

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "workloads" / "train-resnet"))

from comparison import report, report_peers
from dataset import open_files
from harness.distributed import World
from harness.hardware import DTYPES, pick_precision
from harness.trainer import Trainer
from loader import Share, batches, uploaded
from model import DEVIATION, MEAN, ResNet
from pack import Files, pack
from settings import SIZES, Settings, spare_cores
from sgd import Sgd
from step_timing import alone_and_with_peers, rate, stepper, world_of_one

TARGET = 2.8
BEST_PUBLISHED = 7000  # images a second for each H100 in MLPerf Training 3.0
BATCH, SIDE, CLASSES, LR = 256, 224, 1000, 0.01
# Until the batches that the loaders had ready are used up, a rate says nothing about them.
LOADER_WARM_UP = 4 * spare_cores()


def typical(world: World, files: Path | None) -> list[float]:
    from torchvision import datasets, models, transforms

    torch.backends.cudnn.benchmark = True
    model = models.resnet50().to(world.device)
    optimizer = torch.optim.SGD(model.parameters(), LR, momentum=0.9, weight_decay=1e-4)
    precision = pick_precision("auto", world.hardware)
    scaler = torch.amp.GradScaler(enabled=precision == "fp16")

    def step(batch: Iterable[torch.Tensor]) -> None:
        images, labels = (tensor.to(world.device, non_blocking=True) for tensor in batch)
        with torch.autocast("cuda", DTYPES[precision]):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    batch = torch.randn(BATCH, 3, SIDE, SIDE).cuda(), torch.randint(CLASSES, [BATCH]).cuda()
    rates = [rate(lambda: step(batch), BATCH)]
    if files:
        augment = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
        convert = [transforms.ToTensor(), transforms.Normalize(MEAN, DEVIATION)]
        images = datasets.ImageFolder(files, transforms.Compose(augment + convert))
        order = RandomSampler(images, num_samples=10**6)
        stream = iter(DataLoader(images, BATCH, sampler=order, num_workers=spare_cores(), pin_memory=True))
        rates.append(rate(lambda: step(next(stream)), BATCH, LOADER_WARM_UP))
    return rates


def ours(world: World, files: Path | None) -> list[float]:
    model = ResNet(SIZES["resnet50"], CLASSES, SIDE)
    trainer = Trainer(model, partial(Sgd, weight_decay=1e-4), Settings(), world)
    pixels = torch.randint(256, [BATCH, SIDE, SIDE, 3], dtype=torch.uint8).pin_memory()
    batch, uploads = (pixels, torch.randint(CLASSES, [BATCH]).pin_memory()), torch.cuda.Stream()
    rates = alone_and_with_peers(trainer, (uploaded(batch, uploads) for _ in count()), LR, BATCH)
    if files:
        with tempfile.TemporaryDirectory() as cache:
            listed, began = open_files(files).train, time.perf_counter()
            assert isinstance(listed, Files)
            share = Share(pack(listed, SIDE, Path(cache)), BATCH, rank=0, world=1, seed=1)
            rates.append(len(listed.names) / (time.perf_counter() - began))
            with closing(batches(share, spare_cores(), world.device)) as stream:
                rates.append(rate(stepper(trainer, stream, LR), BATCH, LOADER_WARM_UP))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=Path, help="also train both from this folder of CLASS/IMAGE files")
    files = parser.parse_args().files
    if not torch.cuda.is_available():
        parser.error("ResNet-50 needs a GPU.")
    if not importlib.util.find_spec("torchvision"):
        parser.error("The typical script needs: pip install torchvision")
    world = world_of_one()
    tuned, plain = ours(world, files), typical(world, files)
    more = {"shrinking": tuned[2], "ours_from_files": tuned[3], "typical_from_files": plain[1]} if files else {}
    report("train-resnet", "images/s", TARGET, tuned[0], plain[0], public=BEST_PUBLISHED, **more)
    report_peers("train-resnet", "images/s", tuned[1], tuned[0])


if __name__ == "__main__":
    main()
