"""Made-up photos of ImageNet's usual size, for the benchmarks that read image files."""

from pathlib import Path

import numpy as np
from PIL import Image

CLASSES, PICTURES = 4, 16


def picture(random: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    """Noise at every scale, which a JPEG holds in about as many bytes as it does a photo."""
    pixels = np.zeros((size[1], size[0], 3))
    for cells in (4, 8, 16, 32, 64, 128, 256):
        noise = Image.fromarray(random.integers(256, size=(cells, cells, 3), dtype=np.uint8))
        pixels += (np.asarray(noise.resize(size, Image.Resampling.BICUBIC)) - 127.5) / cells**0.4
    return Image.fromarray((pixels + 127.5).clip(0, 255).astype(np.uint8))


def write_photos(folder: Path, count: int) -> Path:
    random = np.random.default_rng(0)
    pictures = [picture(random, (375, 500) if number % 4 == 0 else (500, 375)) for number in range(PICTURES)]
    for number in range(count):
        (folder / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
        pictures[number % PICTURES].save(folder / str(number % CLASSES) / f"{number}.jpg", quality=90)
    return folder
