"""Shrink image files once into one file of small JPEGs, which few cores decode fast enough to feed a GPU."""

import hashlib
import io
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from harness.errors import check_left_out
from harness.files import cached
from images import Photos
from PIL import Image, ImageOps
from settings import cores

VERSION = 1
SHORTER_SIDE = 320 / 224  # of a crop's side
QUALITY = 90
CHUNK = 4096


@dataclass(frozen=True)
class Files:
    root: Path
    names: list[str]
    labels: list[int]


def shrink(path: Path, shorter: int) -> bytes:
    """An upright RGB JPEG, or nothing for a file that cannot be read."""
    try:
        with Image.open(path) as original:
            original.draft("RGB", (shorter, shorter))  # a large JPEG decodes faster at a fraction of its size
            image = ImageOps.exif_transpose(original)
        if image.mode.startswith("I;16"):  # convert() would clip these, not scale them
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image, jpeg = image.convert("RGB"), io.BytesIO()
        if min(image.size) > shorter:
            image = ImageOps.cover(image, (shorter, shorter))
        image.save(jpeg, "JPEG", quality=QUALITY)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        print(f"Leaving out {str(path)!r}: {error}", flush=True)
        return b""
    return jpeg.getvalue()


def pack(files: Files, side: int, cache: Path) -> Photos:
    key = hashlib.sha256()
    for name in files.names:
        status = (files.root / name).stat()
        key.update(os.fsencode(f"{name}\0{status.st_size} {status.st_mtime_ns}\0"))

    def fill(folder: Path) -> None:
        sizes: list[int] = []
        with (folder / "jpegs").open("wb") as file, ThreadPoolExecutor(cores()) as pool:
            for start in range(0, len(files.names), CHUNK):
                paths = [files.root / name for name in files.names[start : start + CHUNK]]
                sizes += map(file.write, pool.map(partial(shrink, shorter=round(side * SHORTER_SIDE)), paths))
                print(f"Shrinking images: {len(sizes):,} of {len(files.names):,} done", flush=True)
        np.save(folder / "sizes.npy", sizes)

    folder = cached(cache / f"photos-v{VERSION}-{side}-{key.hexdigest()[:16]}", fill)
    sizes = np.load(folder / "sizes.npy")
    readable = sizes > 0
    if unreadable := [files.names[index] for index in np.flatnonzero(~readable)]:
        what = f"images in {files.root} cannot be read, such as {unreadable[0]}"
        check_left_out(len(unreadable), len(sizes), what, "Replace them, or remove them.")
    return Photos(folder / "jpegs", np.cumsum([0, *sizes[readable]]), np.array(files.labels)[readable], side)
