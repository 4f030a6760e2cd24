"""Part 3: turn a picture grey, blur it and find its edges. NumPy is the reference for kernels/image.cu."""

import time
from functools import partial
from pathlib import Path

import numpy as np
from device import Gpu
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps
from results import Results

Pixels = NDArray[np.uint8]
ODD_SHAPES = ((1, 1), (1, 70), (70, 1), (7, 31), (9, 33), (251, 509))
SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def convolve(picture: Pixels, down: list[int], across: list[int]) -> NDArray[np.int32]:
    height, width = picture.shape
    padded = np.pad(picture, len(down) // 2, mode="edge").astype(np.int32)
    total = np.zeros((height, width), np.int32)
    for (dy, dx), weight in np.ndenumerate(np.outer(down, across)):
        total += int(weight) * padded[dy : dy + height, dx : dx + width]
    return total


def grey(rgb: Pixels) -> Pixels:
    return ((rgb @ np.array([77, 150, 29], np.int32) + 128) // 256).astype(np.uint8)


def blur(picture: Pixels) -> Pixels:
    return ((convolve(picture, [1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) + 128) // 256).astype(np.uint8)


def edges(picture: Pixels) -> Pixels:
    across, down = convolve(picture, [1, 2, 1], [-1, 0, 1]), convolve(picture, [-1, 0, 1], [1, 2, 1])
    return np.asarray(np.sqrt(across**2 + down**2).clip(max=255), np.uint8)


FILTERS = {"grey": grey, "blur": blur, "edges": edges}


def on_cpu(picture: Pixels) -> tuple[list[Pixels], float]:
    """The picture after each filter, and the milliseconds that all took."""
    stages, start = [picture], time.perf_counter()
    for apply in FILTERS.values():
        stages.append(apply(stages[-1]))
    return stages[1:], 1000 * (time.perf_counter() - start)


def on_gpu(gpu: Gpu, picture: Pixels) -> tuple[list[Pixels], float]:
    height, width, _ = picture.shape
    stages, elapsed = [gpu.upload(picture)], 0.0
    for name in FILTERS:
        stages.append(gpu.empty((height, width), np.uint8))
        elapsed += gpu.warm_ms(partial(gpu.call, name, stages[-2], stages[-1], width, height))
    return [stage.read() for stage in stages[1:]], elapsed


def same(first: list[Pixels], second: list[Pixels]) -> bool:
    return all(map(np.array_equal, first, second))


def drawn_card() -> Pixels:
    y, x = np.mgrid[0:1:720j, 0:1:1280j]
    card = Image.fromarray((np.dstack([40 + 90 * x, 60 + 60 * y, 170 - 80 * y])).astype(np.uint8))
    draw = ImageDraw.Draw(card)
    draw.ellipse((90, 90, 430, 430), "gold")
    draw.regular_polygon((660, 280, 200), 5, fill="white")
    draw.rectangle((920, 120, 1190, 420), "black", "tomato", 24)
    draw.text((640, 580), "Hello, CUDA", "white", anchor="mm", font_size=150)
    return np.asarray(card)


def find_pictures(source: Path) -> list[Path]:
    if source.is_file():
        return [source]
    found = [path for path in sorted(source.glob("[!.]*")) if path.suffix.lower() in SUFFIXES]
    if not found:
        raise SystemExit(f"IMAGE is {source}, where there is no picture. Send one with --input IMAGE=photo.jpg")
    return found


def read_picture(path: Path) -> Pixels:
    try:
        with Image.open(path) as opened:
            upright = ImageOps.exif_transpose(opened)
            if upright.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            white = Image.new("RGBA", upright.size, "white")
            return np.asarray(Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB"))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise SystemExit(f"Cannot read the picture {path}: {error}. Save it as PNG or JPEG.") from None


def process(gpu: Gpu | None, results: Results, name: str, picture: Pixels, folder: Path) -> None:
    stages, elapsed = on_cpu(picture)
    results.measure(f"{name}_numpy_ms", elapsed)
    if gpu:
        expected = stages
        stages, elapsed = on_gpu(gpu, picture)
        results.measure(f"{name}_cuda_ms", elapsed)
        results.check(f"CUDA equals NumPy on {name}", same(stages, expected))
    (folder / name).mkdir(parents=True, exist_ok=True)
    for number, (stage, pixels) in enumerate(zip(["before", *FILTERS], [picture, *stages], strict=True)):
        Image.fromarray(pixels).save(folder / name / f"{number}-{stage}.png")
    print(f"  pictures are among the outputs, in {folder.name}/{name}")


def run(gpu: Gpu | None, results: Results, paths: list[Path], folder: Path) -> None:
    for path in paths:
        process(gpu, results, path.name, read_picture(path), folder)
    if not paths:
        process(gpu, results, "card", drawn_card(), folder)
    if gpu:
        noise = [np.random.default_rng().integers(0, 256, (*shape, 3), np.uint8) for shape in ODD_SHAPES]
        results.check("CUDA at odd sizes", all(same(on_gpu(gpu, each)[0], on_cpu(each)[0]) for each in noise))
    else:
        results.skip("image.cu", "no GPU, so NumPy made the pictures")
