"""ResNet (He et al., 2016). The names are torchvision's, so that its models load these weights."""

from collections.abc import Callable

import torch
from harness.hardware import runs_triton
from harness.trainer import Model
from settings import Size
from torch import Tensor, nn
from torch.nn import functional as F

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's red, green and blue
SMALL_IMAGE = 64
LABEL_SMOOTHING = 0.1


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def folded(x: Tensor) -> Tensor:
    return F.pixel_unshuffle(x, 2).contiguous(memory_format=torch.channels_last)


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.bottleneck, self.outputs = bottleneck, 4 * width if bottleneck else width
        if bottleneck:
            self.conv1, self.bn1 = convolution(inputs, width, 1), nn.BatchNorm2d(width)
            self.conv2, self.bn2 = convolution(width, width, 3, stride), nn.BatchNorm2d(width)
            self.conv3, self.bn3 = convolution(width, self.outputs, 1), nn.BatchNorm2d(self.outputs)
        else:
            self.conv1, self.bn1 = convolution(inputs, width, 3, stride), nn.BatchNorm2d(width)
            self.conv2, self.bn2 = convolution(width, width, 3), nn.BatchNorm2d(width)
        nn.init.zeros_((self.bn3 if bottleneck else self.bn2).weight)  # each block starts as the identity
        self.downsample = nn.Sequential()
        if stride > 1 or inputs != self.outputs:
            self.downsample.extend([convolution(inputs, self.outputs, 1, stride), nn.BatchNorm2d(self.outputs)])

    def forward(self, x: Tensor) -> Tensor:
        change = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.bottleneck:
            change = self.bn3(self.conv3(F.relu(change)))
        return F.relu(self.downsample(x) + change)


class ResNet(Model):
    mean: Tensor
    deviation: Tensor

    def __init__(self, size: Size, classes: int, side: int) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(MEAN), persistent=False)
        self.register_buffer("deviation", 255 * torch.tensor(DEVIATION), persistent=False)
        # A small image would not survive being shrunk to a quarter at once.
        self.shrinks = side > SMALL_IMAGE
        self.conv1 = convolution(3, size.width, *((7, 2) if self.shrinks else (3, 1)))
        self.bn1 = nn.BatchNorm2d(size.width)
        self.blocks: list[Block] = []
        inputs = size.width
        for stage, count in enumerate(size.blocks):
            for number in range(count):
                stride = 2 if stage and not number else 1
                self.blocks.append(Block(inputs, size.width * 2**stage, stride, size.bottleneck))
                inputs = self.blocks[-1].outputs
            self.add_module(f"layer{stage + 1}", nn.Sequential(*self.blocks[-count:]))
        self.fused_blocks: Callable[[list[Block], Tensor], Tensor] | None = None
        self.fc = nn.Linear(inputs, classes)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compile_parts(self) -> None:
        self.stem = torch.compile(self.stem, dynamic=False)  # type: ignore[method-assign]
        for block in self.blocks:
            block.compile(dynamic=False)
        if runs_triton(self.conv1.weight):
            from fused import run_blocks

            self.fused_blocks = run_blocks

    def stem(self, pixels: Tensor) -> Tensor:
        # Images are stored with channels last, the layout that tensor cores want: nothing is transposed.
        x = ((pixels - self.mean) / self.deviation).permute(0, 3, 1, 2)
        if not self.shrinks:
            return F.relu(self.bn1(self.conv1(x)))
        # Three channels starve a tensor core. Folding 2 x 2 pixels into 16 channels, in the image and the
        # filter alike, turns this 7 x 7 convolution of stride 2 into the same 4 x 4 one of stride 1.
        after = 2 + x.size(2) % 2
        x = F.conv2d(folded(F.pad(x, (4, after, 4, after, 0, 1))), folded(F.pad(self.conv1.weight, (1, 0, 1, 0, 0, 1))))
        return F.max_pool2d(F.relu(self.bn1(x)), 3, 2, 1)

    def scores(self, pixels: Tensor) -> Tensor:
        """From bytes, [rows, height, width, 3], to [rows, classes]."""
        x = self.stem(pixels)
        if self.fused_blocks and self.training:
            x = self.fused_blocks(self.blocks, x)
        else:
            for block in self.blocks:
                x = block(x)
        scores: Tensor = self.fc(x.permute(0, 2, 3, 1).mean((1, 2)))
        return scores.float()

    def forward(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.scores(pixels)
        loss = F.cross_entropy(scores, labels, label_smoothing=LABEL_SMOOTHING * self.training)
        return loss, (scores.argmax(1) == labels).float().mean()
