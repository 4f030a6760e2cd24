"""Cut and scale a batch of decoded photos on a GPU, which takes a core longer than decoding them does."""

import torch
from torch import Tensor


def crop(images: list[Tensor], boxes: Tensor, side: int) -> Tensor:
    """Each image's box as Pillow's bilinear filter scales it: from [3, height, width] to [rows, side, side, 3].

    The images differ in size, and a call for each would keep the host too busy. So windows of one size are cut
    around the boxes, and two matrix products scale them all.
    """
    device = images[0].device
    sizes = torch.tensor([image.shape[1:] for image in images])
    heights, widths = sizes.to(device, non_blocking=True).unbind(1)
    down, ys = filter_weights(boxes[:, 1], boxes[:, 3], heights, side)
    across, xs = filter_weights(boxes[:, 0], boxes[:, 2], widths, side)

    # Beyond an image's edge a window holds other pixels, whose weights are zero.
    joined = torch.cat([*(image.flatten() for image in images), images[0].new_zeros(xs.size(1))])
    areas = heights * widths
    planes = (3 * (areas.cumsum(0) - areas))[:, None] + areas[:, None] * torch.arange(3, device=device)
    lines = torch.minimum(ys, heights[:, None] - 1) * widths[:, None] + xs[:, :1]
    windows = joined.unfold(0, xs.size(1), 1)[lines[:, :, None] + planes[:, None, :]]  # [rows, y, colour, x]

    with torch.autocast(device.type, enabled=False):
        scaled = down @ windows.to(down.dtype).flatten(2)
        scaled = scaled.view(len(images), 3 * side, -1) @ across.mT
    return scaled.round_().clamp_(0, 255).byte().view(-1, side, 3, side).mT.contiguous()


def filter_weights(starts: Tensor, ends: Tensor, sizes: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Along one axis: what each pixel of a window gives to each of the crop's, and the window's places in its image."""
    steps = (ends - starts) / side
    radii = steps.abs().clamp(min=1)  # a wider filter for shrinking, against aliasing
    firsts = (torch.minimum(starts, ends) - radii).floor().clamp(min=0)
    length = int((torch.maximum(starts, ends) + radii - firsts).max().ceil())
    length += -length % 8  # for tensor cores

    device = sizes.device
    starts, steps, radii, firsts = torch.stack([starts, steps, radii, firsts])[..., None].to(device, non_blocking=True)
    places = firsts.long() + torch.arange(length, device=device)
    centres = starts + steps * (torch.arange(side, device=device) + 0.5)
    inside = torch.where(places < sizes[:, None], places + 0.5, torch.inf)
    # Places need 32 bits. The distances that count are under two pixels, and 16 bits suit a GPU better.
    distances = torch.empty(
        len(starts), side, length, device=device, dtype=torch.half if sizes.is_cuda else torch.float
    )
    torch.sub(inside[:, None, :], centres[:, :, None], out=distances)
    weights = (radii[:, :, None].to(distances.dtype) - distances.abs_()).clamp_(min=0)
    return weights.div_(weights.sum(2, keepdim=True, dtype=weights.dtype)), places
