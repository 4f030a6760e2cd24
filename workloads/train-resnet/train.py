"""Train a ResNet: `python train.py`, or `torchrun train.py` on every node."""

import math
from contextlib import closing
from functools import partial

import torch
from dataset import open_dataset
from harness.distributed import World
from harness.run import Run
from harness.trainer import Trainer
from images import Arrays, Photos
from jpegs import Jpegs, crops_on_gpu
from loader import Share, batches
from model import ResNet
from pack import Files, pack
from settings import SIZES, Settings
from sgd import Sgd

WARM_UP = 0.05  # of the run
FEWEST_STEPS = 200  # however small the data set
LARGE_SET = 500_000  # images; a smaller set needs more weight decay
VALIDATION_ROWS = 64


def schedule(done: float) -> float:
    """The share of the peak learning rate: a linear warm-up, then half a cosine."""
    return min(1, done / WARM_UP) * (1 + math.cos(math.pi * done)) / 2


def main() -> None:
    settings = Settings()
    world = World(settings)

    # Data
    data = open_dataset(settings)
    name = settings.size
    if name == "auto":
        name = "tiny" if not world.on_gpus else "resnet50" if isinstance(data.train, Files) else "resnet18"
    size, workers = SIZES[name], settings.loaders(world.on_gpus)

    def loadable(split: Files | Arrays) -> Photos | Jpegs | Arrays:
        if isinstance(split, Arrays):
            return split
        photos = pack(split, settings.pixels or size.pixels, settings.cache)
        return Jpegs(photos, threads=workers + 1) if crops_on_gpu(world.device, workers) else photos

    train, val = loadable(data.train), loadable(data.val)
    images, side, rows = len(train.labels), train.side, (settings.batch or size.batch) * settings.accumulate
    world.print(f"Training on {images:,} images in {len(data.classes):,} classes, at {side} x {side} pixels")
    training = Share(train, rows, world.rank, world.size, settings.seed)
    validation = Share(val, VALIDATION_ROWS, world.rank, world.size, seed=None)
    load = partial(batches, workers=workers, device=world.device)

    # Model
    torch.manual_seed(settings.seed)
    sgd = partial(Sgd, weight_decay=1e-4 if images >= LARGE_SET else 5e-4)
    trainer = Trainer(ResNet(size, len(data.classes), side), sgd, settings, world, fewest_passes=settings.accumulate)
    peak = settings.lr or 0.1 * max(1, rows * world.size / 256)  # the linear rule of Goyal et al., 2017
    steps = settings.steps or max(FEWEST_STEPS, size.epochs * images // (rows * world.size))
    run = Run(settings, trainer, steps, {"SIZE": name, "IMAGE_SIZE": side, "DATA": data.fingerprint}, "images")

    # Loop
    with closing(load(training, first=run.step)) as stream:
        batch = next(stream)
        while run.going:
            with run.train_on(batch, peak * schedule(run.done)):
                batch = next(stream)
            if run.validation_due:
                run.validate(load(validation))

    about = {"size": name, "image_size": side, "train_images": images}
    if scores := {} if run.stopping else run.validate(load(validation)):
        run.save_model(**about, classes=data.classes)
    run.finish(scores and scores | about)


if __name__ == "__main__":
    main()
