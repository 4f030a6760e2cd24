"""Photos that stay JPEGs until they reach the training process, which decodes them and crops them on its GPU."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from images import Labels, Photos
from numpy.typing import NDArray
from torch import Tensor

MANY_LOADERS = 12  # so many decode and crop for an H100 by themselves, and take none of its time


def crops_on_gpu(device: torch.device, loaders: int) -> bool:
    if device.type != "cuda" or loaders >= MANY_LOADERS:
        return False
    try:
        import torchvision.io  # noqa: F401
    except (ImportError, RuntimeError) as error:  # the second is from a build for another PyTorch
        print(f"Cropping images on the CPU, which is slower, since torchvision does not load: {error}", flush=True)
        return False
    return True


def has_jpeg_hardware(device: torch.device) -> bool:
    """The A100 has, and so have cards from Ada on. On a T4 or an A10G, nvJPEG leaves much of the work to a core."""
    capability = torch.cuda.get_device_capability(device)
    return capability == (8, 0) or capability >= (8, 9)


@dataclass(frozen=True)
class Jpegs:
    photos: Photos
    threads: int  # that decode where the card cannot

    @property
    def side(self) -> int:
        return self.photos.side

    @property
    def labels(self) -> Labels:
        return self.photos.labels

    def load(self, indices: Sequence[int], rng: np.random.Generator | None) -> tuple[NDArray[Any], ...]:
        """The files end to end, their lengths, the boxes and the labels. A mirrored box has its left on the right."""
        files, boxes = [], []
        for jpeg, _, (left, top, right, bottom), mirrored in self.photos.read(indices, rng):
            files.append(jpeg)
            boxes.append((right, top, left, bottom) if mirrored else (left, top, right, bottom))
        joined = np.frombuffer(bytearray().join(files), np.uint8)
        return joined, np.array(list(map(len, files))), np.array(boxes, np.float32), self.labels[list(indices)]

    def decode(self, joined: Tensor, lengths: Tensor, stream: torch.cuda.Stream) -> list[Tensor]:
        """The files that `load` gave, as images on the GPU."""
        from torchvision.io import ImageReadMode, decode_jpeg

        def on_a_core(file: Tensor) -> Tensor:
            image: Tensor = decode_jpeg(file, ImageReadMode.RGB)
            with torch.cuda.stream(stream):
                return image.to(stream.device, non_blocking=True)

        files = list(joined.split_with_sizes(lengths.tolist()))
        if not has_jpeg_hardware(stream.device):
            with ThreadPoolExecutor(self.threads) as pool:
                return list(pool.map(on_a_core, files))
        stream.synchronize()  # nvJPEG writes on a stream of its own, into memory that the last crops were cut from
        with torch.cuda.stream(stream):
            return list(decode_jpeg(files, ImageReadMode.RGB, device=stream.device))
