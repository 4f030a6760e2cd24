"""Keep the GPU fed: other processes load whole batches ahead, and send them as JPEGs or as bytes, not floats."""

import multiprocessing
import os
import signal
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

import numpy as np
import torch
from crops import crop
from images import Arrays, Labels, Photos
from jpegs import Jpegs
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

Batch = tuple[Tensor, ...]  # the labels come last


@lru_cache(maxsize=2)
def shuffled(images: int, seed: int, epoch: int) -> Labels:
    return np.random.default_rng([seed, epoch]).permutation(images)


@dataclass
class Share(Dataset[Batch]):
    """One process's batches, by number. A batch depends on nothing else, so a resume needs only the step."""

    images: Photos | Jpegs | Arrays
    rows: int
    rank: int
    world: int
    seed: int | None  # None for validation: in order, with no augmentation

    def __getitem__(self, number: int) -> Batch:
        total, start = len(self.images.labels), (number * self.world + self.rank) * self.rows
        if self.seed is None:
            arrays = self.images.load(range(start, min(total, start + self.rows)), None)
        else:
            # Epochs follow each other with no gap, so that every batch is full.
            indices = [shuffled(total, self.seed, i // total)[i % total] for i in range(start, start + self.rows)]
            arrays = self.images.load(indices, np.random.default_rng([self.seed, start, 1]))
        return tuple(map(torch.from_numpy, arrays))


def outlive_the_signal(_: int) -> None:
    """SIGTERM reaches every process of a job. A loader that died of it would end training before the save."""
    os.nice(5)  # the process that drives the GPU goes first
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)


def uploaded(batch: Batch, stream: torch.cuda.Stream) -> Batch:
    """On the GPU. The copy has a stream of its own, so that it does not wait for the step under way."""
    with torch.cuda.stream(stream):
        pixels, labels = (tensor.cuda(non_blocking=True) for tensor in batch)
    training = torch.cuda.current_stream()
    training.wait_stream(stream)
    for tensor in pixels, labels:
        tensor.record_stream(training)
    return pixels, labels


def decoded(loaded: Iterator[Batch], jpegs: Jpegs, stream: torch.cuda.Stream) -> Iterator[Batch]:
    """Crops on the GPU. nvJPEG does not finish before the step under way, so each batch is cut during the next."""
    ready = None
    for joined, lengths, boxes, labels in loaded:
        images = jpegs.decode(joined, lengths, stream)
        if ready:
            yield ready
        with torch.cuda.stream(stream):
            pixels = crop(images, boxes, jpegs.side)
        ready = uploaded((pixels, labels), stream)
    if ready:
        yield ready


def batches(share: Share, workers: int, device: torch.device, first: int = 0) -> Generator[Batch, None, None]:
    """Endless for training; one pass for validation. Close it, since its workers ignore SIGTERM."""
    in_one_pass = range(share.rank * share.rows, len(share.images.labels), share.world * share.rows)
    numbers = range(len(in_one_pass)) if share.seed is None else count(first)
    # With a high priority, its small kernels need not queue behind those of the step.
    uploads = torch.cuda.Stream(priority=-1) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
    loader = DataLoader(
        share,
        None,
        sampler=numbers,
        num_workers=workers,
        pin_memory=bool(uploads),
        worker_init_fn=outlive_the_signal,
        multiprocessing_context="fork" if workers else None,  # From Python 3.14 each would load PyTorch anew.
    )
    others = set(multiprocessing.active_children())
    stream = iter(loader)
    mine = set(multiprocessing.active_children()) - others
    try:
        if uploads and isinstance(share.images, Jpegs):
            yield from decoded(stream, share.images, uploads)
        else:
            for batch in stream:
                yield uploaded(batch, uploads) if uploads else batch
    finally:
        del stream  # this asks the workers to end
        for worker in mine:  # PyTorch's last resort is SIGTERM, and Python would wait for them for ever
            worker.kill()
