"""Labelled images, packed photos or MNIST-style arrays, as augmented batches of bytes."""

import io
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

Pixels = NDArray[np.uint8]  # [rows, height, width, 3]
Labels = NDArray[np.int64]
Box = tuple[float, float, float, float]  # left, top, right and bottom

SMALLEST_CROP = 0.08  # of the area
CENTRE_CROP = 0.875  # of the shorter side
SHIFT = 2


def choose_box(width: int, height: int, rng: np.random.Generator | None) -> Box:
    """For training, a random area and aspect ratio (Szegedy et al., 2015); else a square in the centre."""
    for area, aspect, x, y in rng.random((10, 4)).tolist() if rng else []:
        area = (SMALLEST_CROP + area * (1 - SMALLEST_CROP)) * width * height
        aspect = (4 / 3) ** (2 * aspect - 1)
        across, down = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if across <= width and down <= height:
            left, top = x * (width - across), y * (height - down)
            return left, top, min(width, left + across), min(height, top + down)
    side = CENTRE_CROP * min(width, height)
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2


class Photo(NamedTuple):
    jpeg: bytes
    image: Image.Image  # not decoded yet
    box: Box
    mirrored: bool


@dataclass(frozen=True)
class Photos:
    path: Path  # JPEGs, end to end
    offsets: NDArray[np.int64]  # where each begins, and where the last ends
    labels: Labels
    side: int

    def read(self, indices: Sequence[int], rng: np.random.Generator | None) -> Iterator[Photo]:
        """Training, which has `rng`, takes a random crop and flips half of them."""
        with self.path.open("rb") as file:
            for index in indices:
                start, end = self.offsets[index : index + 2]
                jpeg = os.pread(file.fileno(), end - start, start)
                image = Image.open(io.BytesIO(jpeg), formats=["JPEG"])
                yield Photo(jpeg, image, choose_box(*image.size, rng), rng is not None and rng.random() < 0.5)

    def load(self, indices: Sequence[int], rng: np.random.Generator | None) -> tuple[Pixels, Labels]:
        pixels = np.empty((len(indices), self.side, self.side, 3), np.uint8)
        for row, photo in enumerate(self.read(indices, rng)):
            crop = photo.image.resize((self.side,) * 2, Image.Resampling.BILINEAR, photo.box)
            pixels[row] = np.asarray(ImageOps.mirror(crop) if photo.mirrored else crop)
        return pixels, self.labels[list(indices)]


@dataclass(frozen=True)
class Arrays:
    grey: NDArray[np.uint8]  # [images, side, side]
    labels: Labels

    @property
    def side(self) -> int:
        return int(self.grey.shape[1])

    def load(self, indices: Sequence[int], rng: np.random.Generator | None) -> tuple[Pixels, Labels]:
        """Training shifts and flips each image, and blanks a square in half of them."""
        grey, rows, side = self.grey[list(indices)], len(indices), self.side
        if rng:
            padded = np.pad(grey, ((0, 0), (SHIFT, SHIFT), (SHIFT, SHIFT)))
            shifted = np.lib.stride_tricks.sliding_window_view(padded, (side, side), axis=(1, 2))
            top, left = rng.integers(2 * SHIFT + 1, size=(2, rows))
            grey = shifted[np.arange(rows), top, left]
            flip, blank = rng.random((2, rows, 1, 1)) < 0.5
            near_y, near_x = abs(np.arange(side) - rng.integers(side, size=(2, rows, 1))) < side // 4
            grey = np.where(flip, grey[:, :, ::-1], grey) * ~(blank & near_y[:, :, None] & near_x[:, None])
        return np.stack([grey] * 3, axis=-1), self.labels[list(indices)]
