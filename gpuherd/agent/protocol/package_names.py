"""Python packages' names, as both the client and a node compare them."""

import re

CUDA_PARTS = re.compile(r"(nvidia-|cuda-|triton\b)")
"""Pins that a lock file holds only because the default PyTorch needs them."""


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def name_in(line: str) -> str:
    """The package that a requirement line names."""
    return canonical(re.split(r"[^\w.-]", line)[0])
