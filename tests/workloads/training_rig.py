"""For the training workloads: their trainers, their runs and nodes, and data that they learn in seconds."""

import csv
import gzip
import json
import os
import random
import signal
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.rig import REPO, until
from tests.workloads import nmt_rig

NMT, BERT, RESNET, LLM = (
    REPO / "workloads" / name for name in ("train-nmt", "pretrain-bert", "train-resnet", "finetune-llm")
)
needs_ampere = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0), reason="needs a GPU with bf16"
)
COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}
# How far a gradient may be from the plain one in fp32, as a share of its length.
TOLERANCE = {"fp32": 5e-3 if torch.cuda.is_available() else 1e-4, "fp16": 0.05, "bf16": 0.15}


def environment(**values):
    return patch.dict(os.environ, {name: str(value) for name, value in values.items()})


def settings(workload, **values):
    with environment(**values):
        return workload.settings.Settings()


@pytest.fixture
def tracing():
    """CPUs never train compiled, so there compiled parts are traced in both directions but no C++ is built."""
    with torch.compiler.set_stance(force_backend=None if torch.cuda.is_available() else "aot_eager"):
        yield


def new_trainer(workload, model, optimizer, values, **more):
    options = settings(workload, **{"COMPILE": 1, **values})
    world = workload.distributed.World(options)
    torch.set_flush_denormal(False)
    return workload.trainer.Trainer(model, optimizer, options, world, **more)


def step(trainer, batch, lr):
    if not trainer.shapes:
        trainer.prepare(batch)
    trainer.start(batch, lr)
    return trainer.finish()


def gradients(trainer):
    """Those of the last step, before clipping."""
    return trainer.optimizer.views(trainer.optimizer.gradient / trainer.loss_scale)


def train(workload, output, **values):
    """Run train.py in this process, and return its metrics."""
    values = {"SIZE": "debug", "OUTPUT_DIR": output, "CACHE_DIR": output.parent / "cache", **values}
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        with environment(**values):
            workload.train.main()
    finally:
        torch.set_flush_denormal(False)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return json.loads((output / "metrics.json").read_text())


def train_with_a_break(workload, output, after, **values):
    """The same, with SIGTERM during step `after` and a second attempt."""
    record = workload.run.Run.record

    def interrupted(run, *arguments, **more):
        if run.step + 1 == after:
            signal.raise_signal(signal.SIGTERM)
        record(run, *arguments, **more)

    with patch.object(workload.run.Run, "record", interrupted), pytest.raises(SystemExit, match="143"):
        train(workload, output, **values)
    assert len(iterations(output)) == after
    return train(workload, output, **values)


def iterations(output):
    with (output / "iterations.csv").open() as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


def curves(output):
    return set(EventAccumulator(str(output / "tensorboard")).Reload().Tags()["scalars"])


def distance(tensors, references):
    ours, plain = (torch.cat([t.detach().cpu().double().flatten() for t in each]) for each in (tensors, references))
    return float((ours - plain).norm() / plain.norm())


class Nodes(nmt_rig.Nodes):
    def __init__(self, workload, root, **settings):
        super().__init__(root, **settings)
        self.workload = workload

    def start(self, **settings):
        with patch.object(nmt_rig, "WORKLOAD", self.workload):
            super().start(**settings)

    def interrupt(self, ranks=None, **settings):
        """Start an endless run, send SIGTERM once it is under way, and return the step that it saved."""
        self.start(STEPS=10**6, **settings)
        until(lambda: self.steps_logged() >= 3)
        self.signal(signal.SIGTERM, ranks)
        assert 0 not in self.wait()
        saved = torch.load(self.output(0) / "checkpoint.pt")["notes"]["progress"]["step"]
        assert saved == len(iterations(self.output(0)))
        assert not (self.output(1) / "checkpoint.pt").exists()
        return saved


def prose(lines=400, seed=0):
    chance = random.Random(seed)
    words = (
        ("the lobster", "a café", "our ship"),
        ("sees", "likes", "paints"),
        ("red rocks", "the sea", "bread"),
    )
    return "".join(" ".join(map(chance.choice, words)) + " .\n" for _ in range(lines))


def write_text(folder):
    folder.mkdir(parents=True)
    (folder / "train.txt").write_text(prose(), encoding="utf-8")
    (folder / "valid.txt").write_text(prose(seed=1), encoding="utf-8")
    return folder


def write_photos(folder, each=12):
    """A folder for each colour, with noisy pictures of it in many shapes."""
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(each):
            pixels = colour + rng.integers(-30, 30, (*rng.integers(20, 90, 2), 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number:02}.jpg")
    return folder


def idx_files(count=60):
    """Fashion-MNIST's four files, in which the label sets the brightness."""
    labels = np.arange(count, dtype=np.uint8) % 3
    images = np.broadcast_to(60 + 80 * labels[:, None, None], (count, 28, 28))
    return {
        f"{split}-{part}-idx{array.ndim}-ubyte.gz": gzip.compress(
            bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
        )
        for split in ("train", "t10k")
        for part, array in (("images", images), ("labels", labels))
    }


def small_llama(vocabulary):
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, initializer_range=0.2, **shape))
