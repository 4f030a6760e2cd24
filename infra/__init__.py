"""What exists: config -> spec -> checks -> resources -> inventory."""

from .cluster import GpuCluster
from .program import run_program

__all__ = ["GpuCluster", "run_program"]
