"""The Python API, which the tasks call too. It prints nothing, never exits, and raises `HerdError`."""

from gpuherd.agent.protocol.errors import HerdError

from ..progress import LogStream, Sink
from .cluster import Cluster, connect
from .job import Job
from .sweep import Sweep

__all__ = ["Cluster", "HerdError", "Job", "LogStream", "Sink", "Sweep", "connect"]
