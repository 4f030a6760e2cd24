"""train-resnet beside torchvision's model at its fastest, in images a second: `python benchmarks/resnet.py`.

ResNet-50, batch 256, 224 pixels, random images. The peer is compiled, has its channels last and a fused SGD, and reuses
one batch on the GPU. Ours also uploads and normalises each batch. Then ours trains from JPEG files, on four cores and
on all, where the loader processes decode and crop.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch
from torch.nn.functional import cross_entropy

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "workloads" / "train-resnet"))

from comparison import FEW_CORES, report, report_peers, use_cores
from dataset import open_files
from harness.trainer import Trainer
from images import Photos
from jpegs import Jpegs
from loader import Share, batches, uploaded
from model import ResNet
from pack import pack
from photos import write_photos
from settings import SIZES, Settings, spare_cores
from sgd import Sgd
from step_timing import alone_and_with_peers, peer_rate, rate, stepper, world_of_one

TARGET, FEW_CORES_TARGET, UNIT = 1, 0.8, "images/s"
BEST_PUBLISHED = 7000  # images a second for each H100 in MLPerf Training 3.0
BATCH, SIDE, CLASSES, LR = 256, 224, 1000, 0.01
PHOTOS = 500


def peer() -> float:
    from torchvision import models

    torch.backends.cudnn.benchmark = True
    model = models.resnet50().to("cuda", memory_format=torch.channels_last)
    model.compile(dynamic=False)
    images = torch.randn(BATCH, 3, SIDE, SIDE).to("cuda", memory_format=torch.channels_last)
    labels = torch.randint(CLASSES, [BATCH]).cuda()
    optimizer = torch.optim.SGD(model.parameters(), LR, momentum=0.9, weight_decay=1e-4, fused=True)
    return peer_rate(lambda: cross_entropy(model(images), labels), optimizer, BATCH)


def rate_from(trainer: Trainer, images: Photos | Jpegs) -> float:
    with closing(batches(Share(images, BATCH, rank=0, world=1, seed=1), spare_cores(), trainer.device)) as stream:
        # Until the batches that the loaders had ready are used up, a rate says nothing about them.
        return rate(stepper(trainer, stream, LR), BATCH, warm_up=3 * spare_cores())


def from_files(trainer: Trainer, photos: Photos) -> None:
    print(f"A shrunk photo has {photos.offsets[-1] / len(photos.labels):,.0f} bytes")
    cores = sorted(os.sched_getaffinity(0))
    on_all = rate_from(trainer, photos)
    use_cores(cores[:FEW_CORES])
    name = f"train-resnet from JPEG files, {FEW_CORES} cores beside {len(cores)}"
    report(name, UNIT, FEW_CORES_TARGET, rate_from(trainer, Jpegs(photos, FEW_CORES)), on_all)
    with patch("jpegs.has_jpeg_hardware", return_value=False):
        report(f"{name}, with no JPEG hardware", UNIT, 0, rate_from(trainer, Jpegs(photos, FEW_CORES)), on_all)
    use_cores(cores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=Path, help="a folder of CLASS/IMAGE files (default: made-up photos)")
    files = parser.parse_args().files
    if not torch.cuda.is_available():
        parser.error("ResNet-50 needs a GPU.")
    if not importlib.util.find_spec("torchvision"):
        parser.error("This needs: pip install torchvision")

    model = ResNet(SIZES["resnet50"], CLASSES, SIDE)
    trainer = Trainer(model, partial(Sgd, weight_decay=1e-4), Settings(), world_of_one())
    pixels = torch.randint(256, [BATCH, SIDE, SIDE, 3], dtype=torch.uint8).pin_memory()
    batch, uploads = (pixels, torch.randint(CLASSES, [BATCH]).pin_memory()), torch.cuda.Stream()
    alone, with_peers = alone_and_with_peers(trainer, (uploaded(batch, uploads) for _ in count()), LR, BATCH)
    report_peers("train-resnet", UNIT, with_peers, alone)
    with tempfile.TemporaryDirectory() as scratch:
        files = files or write_photos(Path(scratch, "photos"), PHOTOS)
        from_files(trainer, pack(open_files(files).train, SIDE, Path(scratch)))
    report("train-resnet, beside torchvision", UNIT, TARGET, alone, peer(), public=BEST_PUBLISHED)


if __name__ == "__main__":
    main()
