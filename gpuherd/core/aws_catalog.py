"""The instance types and images that gpuherd knows without asking AWS. Other types work from the API."""

import re
from dataclasses import dataclass

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import ConfigError
from gpuherd.core.errors import suggest

PRICES_DATE = "2026-11"
REGION_NAME = r"[a-z]{2,4}(-[a-z]+)+-\d+"


@dataclass(frozen=True)
class InstanceType:
    name: str
    vcpus: int
    memory_gib: float
    gpus: int
    """NVIDIA GPUs only: the images carry no other driver."""
    gpu_name: str
    gpu_memory_mib: int
    efa: bool
    architecture: str = "x86_64"
    clusterable: bool = True
    """It may join a cluster placement group."""

    def __str__(self) -> str:
        gpus = f"{self.gpus} x {self.gpu_name} ({self.gpu_memory_gb} GB)" if self.gpus else "no NVIDIA GPU"
        return f"{self.name}: {gpus}, {self.vcpus} vCPUs, {self.memory_gib:g} GiB"

    @property
    def gpu_memory_gb(self) -> int:
        """A GPU's memory, as it is sold.

        AWS reports some cards in MiB of decimal gigabytes: 22,888 for a 24 GB A10G.
        """
        mib = self.gpu_memory_mib
        return mib // 1024 if mib % 1024 == 0 else round(mib * 2**20 / 1e9)


_GPUS = {
    "g4dn": ("T4", 16384),
    "g5": ("A10G", 22888),
    "g6": ("L4", 22888),
    "g6e": ("L40S", 45776),
    "p4d": ("A100", 40960),
    "p4de": ("A100", 81920),
    "p5": ("H100", 81920),
    "p5en": ("H200", 144384),
}

# vCPUs, GiB, GPUs, EFA, and dollars an hour on demand in us-east-1.
_TABLE = {
    "g4dn.xlarge": (4, 16, 1, False, 0.526),
    "g4dn.2xlarge": (8, 32, 1, False, 0.752),
    "g4dn.4xlarge": (16, 64, 1, False, 1.204),
    "g4dn.8xlarge": (32, 128, 1, True, 2.176),
    "g4dn.12xlarge": (48, 192, 4, True, 3.912),
    "g4dn.16xlarge": (64, 256, 1, True, 4.352),
    "g4dn.metal": (96, 384, 8, True, 7.824),
    "g5.xlarge": (4, 16, 1, False, 1.006),
    "g5.2xlarge": (8, 32, 1, False, 1.212),
    "g5.4xlarge": (16, 64, 1, False, 1.624),
    "g5.8xlarge": (32, 128, 1, True, 2.448),
    "g5.12xlarge": (48, 192, 4, True, 5.672),
    "g5.16xlarge": (64, 256, 1, True, 4.096),
    "g5.24xlarge": (96, 384, 4, True, 8.144),
    "g5.48xlarge": (192, 768, 8, True, 16.288),
    "g6.xlarge": (4, 16, 1, False, 0.8048),
    "g6.2xlarge": (8, 32, 1, False, 0.9776),
    "g6.4xlarge": (16, 64, 1, False, 1.3232),
    "g6.8xlarge": (32, 128, 1, True, 2.0144),
    "g6.12xlarge": (48, 192, 4, True, 4.6016),
    "g6.16xlarge": (64, 256, 1, True, 3.3968),
    "g6.24xlarge": (96, 384, 4, True, 6.6752),
    "g6.48xlarge": (192, 768, 8, True, 13.3504),
    "g6e.xlarge": (4, 32, 1, False, 1.861),
    "g6e.2xlarge": (8, 64, 1, False, 2.24208),
    "g6e.4xlarge": (16, 128, 1, False, 3.00424),
    "g6e.8xlarge": (32, 256, 1, True, 4.52856),
    "g6e.12xlarge": (48, 384, 4, True, 10.49264),
    "g6e.16xlarge": (64, 512, 1, True, 7.57719),
    "g6e.24xlarge": (96, 768, 4, True, 15.06559),
    "g6e.48xlarge": (192, 1536, 8, True, 30.13118),
    "p4d.24xlarge": (96, 1152, 8, True, 21.957642),
    "p4de.24xlarge": (96, 1152, 8, True, 27.44705),
    "p5.4xlarge": (16, 256, 1, True, 6.88),
    "p5.48xlarge": (192, 2048, 8, True, 55.04),
    "p5en.48xlarge": (192, 2048, 8, True, 63.296),
}


def family(name: str) -> str:
    return name.partition(".")[0]


TYPES = {
    name: InstanceType(name, vcpus, memory, gpus, *_GPUS[family(name)], efa)
    for name, (vcpus, memory, gpus, efa, _) in _TABLE.items()
}
LIST_PRICES = {name: row[-1] for name, row in _TABLE.items()}

RETIRED = {"g2", "g3", "g3s", "p2", "p3", "p3dn"}
"""Families whose GPUs need NVIDIA's proprietary driver, which no current Deep Learning AMI carries."""

FRACTIONAL = {"g6f", "gr6f"}
"""Families that rent a slice of a GPU. That needs NVIDIA's GRID driver, which the Deep Learning AMIs lack."""

GPU_NAMES = (*dict.fromkeys(name for name, _ in _GPUS.values()), "B200", "B300")


def parse_gpu(text: str) -> tuple[str, int]:
    """The name, as AWS spells it, and the number in `L4` or `a100:8`."""
    given, colon, count = (part.strip() for part in text.partition(":"))
    name = next((name for name in GPU_NAMES if name.casefold() == given.casefold()), None)
    if name is None:
        raise ConfigError(f"There is no GPU {given!r} to rent.", f"Choose from: {', '.join(GPU_NAMES)}.")
    if colon and not re.fullmatch("[1-8]", count):
        raise ConfigError(f"A node cannot have {count!r} GPUs.", f"Write 1 to 8, like {name}:8. For more, set nodes.")
    return name, int(count or 1)


_NAME = re.compile(r"[a-z][a-z0-9-]*[0-9][a-z0-9-]*\.(nano|micro|small|medium|large|\d*xlarge|metal(-\d+xl)?)")


def check_type_name(name: str) -> str:
    """Refuse what cannot name any instance type. Whether a well-formed one exists is for AWS to say."""
    if not _NAME.fullmatch(name):
        raise ConfigError(f"There is no instance type {name!r}.", nearest_type(name))
    return name


def nearest_type(name: str) -> str:
    hint = suggest(name, TYPES)
    return f"{hint if hint.startswith('Did') else 'A type is named like g5.xlarge.'} List them with: {fab('prices')}"


IMAGE_FAMILIES = {
    "base": (
        "base-oss-nvidia-driver-gpu-ubuntu-24.04",
        "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)",
    ),
    "pytorch": (
        "oss-nvidia-driver-gpu-pytorch-2.14-ubuntu-26.04",
        "Deep Learning OSS Nvidia Driver AMI GPU PyTorch 2.14 (Ubuntu 26.04)",
    ),
    "single-cuda": (
        "base-with-single-cuda-ubuntu-24.04",
        "Deep Learning Base AMI with Single CUDA (Ubuntu 24.04)",
    ),
    "amazon-linux": (
        "base-oss-nvidia-driver-gpu-amazon-linux-2023",
        "Deep Learning Base OSS Nvidia Driver GPU AMI (Amazon Linux 2023)",
    ),
}
"""The `ami` key -> its part of AWS's SSM parameter path, and the images' name up to their date."""
