"""Download or find the images, and list them. `python dataset.py` does only that."""

import gzip
import hashlib
import os
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from harness.errors import UserError, check_left_out
from harness.files import DAMAGED, cached, downloaded
from images import Arrays
from numpy.typing import NDArray
from pack import Files
from settings import Settings

FASHION_MNIST = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
IMAGENETTE = "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-320.tgz"
IDX_FILES = [f"{split}-{part}-ubyte" for split in ("train", "t10k") for part in ("images-idx3", "labels-idx1")]
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".jfif", ".avif")
UNREAD_SUFFIXES = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw", ".dcm")
LAYOUT = "Lay the images out as CLASS/IMAGE, or as train/CLASS/IMAGE and val/CLASS/IMAGE."
HOLD_OUT_EVERY = 10


@dataclass(frozen=True)
class Dataset:
    train: Files | Arrays
    val: Files | Arrays
    classes: list[str]

    @property
    def fingerprint(self) -> str:
        content = (
            os.fsencode("\0".join(self.train.names)) if isinstance(self.train, Files) else self.train.grey.tobytes()
        )
        return hashlib.sha256(content).hexdigest()[:16]


def fetch_fashion_mnist(mirror: str, folder: Path) -> None:
    for name in IDX_FILES:
        with downloaded(f"{FASHION_MNIST}/{name}.gz", mirror, folder) as file, gzip.open(file) as unpacked:
            (folder / name).write_bytes(unpacked.read())
            parse_idx((folder / name).read_bytes())


def fetch_imagenette(mirror: str, folder: Path) -> None:
    with downloaded(IMAGENETTE, mirror, folder) as file, gzip.open(file) as unpacked:
        with tarfile.open(fileobj=unpacked, mode="r|") as archive:
            for member in archive:
                parts = PurePosixPath(member.name).parts[1:]  # split, class, image
                if member.isfile() and len(parts) == 3 and ".." not in parts and (image := archive.extractfile(member)):
                    folder.joinpath(*parts[:2]).mkdir(parents=True, exist_ok=True)
                    with folder.joinpath(*parts).open("wb") as copy:
                        shutil.copyfileobj(image, copy)
        unpacked.read()  # gzip's checksum is at the very end


KNOWN = {"fashion-mnist": fetch_fashion_mnist, "imagenette": fetch_imagenette}


def parse_idx(raw: bytes) -> NDArray[np.uint8]:
    if len(raw) < 8 or raw[:3] != b"\0\0\x08":
        raise ValueError("not an IDX file of bytes")
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(np.frombuffer(raw, ">u4", raw[3], 4))


def open_arrays(folder: Path) -> Dataset:
    arrays = []
    for name in IDX_FILES:
        plain, packed = folder / name, folder / f"{name}.gz"
        try:
            arrays.append(parse_idx(plain.read_bytes() if plain.is_file() else gzip.decompress(packed.read_bytes())))
        except DAMAGED as error:
            raise UserError(f"Could not read {plain}[.gz]: {error}. Copy it there again.") from error
    train, val = (Arrays(arrays[i], arrays[i + 1].astype(np.int64)) for i in (0, 2))
    for split in (train, val):
        if not split.labels.size or split.grey.shape != (split.labels.size, *train.grey.shape[-1:] * 2):
            raise UserError(f"{folder} needs one square image a label, not {split.grey.shape} for {split.labels.size}.")
    return Dataset(train, val, [str(label) for label in range(max(train.labels.max(), val.labels.max()) + 1)])


def list_images(root: Path) -> dict[str, list[str]]:
    """The names of each class's images, relative to `root`."""
    found: dict[str, list[str]] = {}
    unusable = []
    for folder, folders, files in os.walk(root, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        inside = Path(folder).relative_to(root)
        for name in sorted(files):
            if name.startswith(".") or not name.lower().endswith(SUFFIXES + UNREAD_SUFFIXES):
                continue
            if inside.parts and name.lower().endswith(SUFFIXES) and Path(folder, name).exists():
                found.setdefault(inside.parts[0], []).append(f"{inside}/{name}")
            else:
                unusable.append(Path(folder, name))
    if not found:
        raise UserError(f"{root} has no folders with images in them, such as JPEGs. {LAYOUT}")
    if unusable:
        what = f"images, such as {unusable[0]}, lie in no class, are links to nothing or have a format that is not read"
        total = len(unusable) + sum(map(len, found.values()))
        check_left_out(len(unusable), total, what, "Put JPEGs of them in their classes, or remove them.")
    return found


def label_files(root: Path, found: dict[str, list[str]], classes: list[str]) -> Files:
    names = [name for each in classes for name in found.get(each, [])]
    if not names:
        raise UserError(f"{root} has too few images to both train and validate on. Add more.")
    return Files(root, names, [label for label, each in enumerate(classes) for _ in found.get(each, [])])


def open_files(folder: Path) -> Dataset:
    inside = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}
    train_root = inside.get("train", folder)
    train = list_images(train_root)
    classes = sorted(train)
    if len(classes) < 2:
        raise UserError(f"{train_root} has only one class, {classes[0]}. {LAYOUT}")
    held_out = [inside[name] for name in ("val", "valid", "validation", "test") if name in inside]
    if held_out and train_root != folder:
        val_root, val = held_out[0], list_images(held_out[0])
        if unknown := sorted(val.keys() - train.keys()):
            raise UserError(f"{val_root / unknown[0]} is a class that {train_root} lacks. Rename or remove it.")
    else:
        val_root, val = train_root, {each: names[1::HOLD_OUT_EVERY] for each, names in train.items()}
        for names in train.values():
            del names[1::HOLD_OUT_EVERY]
    return Dataset(label_files(train_root, train, classes), label_files(val_root, val, classes), classes)


def open_dataset(settings: Settings) -> Dataset:
    folder = Path(settings.data).expanduser()
    if fetch := KNOWN.get(name := settings.data.lower()):
        folder = cached(settings.cache / name, lambda empty: fetch(settings.mirror, empty))
    if not folder.is_dir():
        raise UserError(f"DATA is {settings.data!r}. Use {', '.join(KNOWN)} or a folder: --input DATA=FOLDER.")
    return open_arrays(folder) if any(folder.glob(f"{IDX_FILES[0]}*")) else open_files(folder)


if __name__ == "__main__":
    open_dataset(Settings())
