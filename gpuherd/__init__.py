"""gpuherd's Python API: `connect` to a cluster, and run jobs on it. It is loaded on first use."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .provision.api import Cluster, HerdError, Job, LogStream, Sink, Sweep, connect
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'gpuherd' has no attribute {name!r}")
        from .provision import api

        return getattr(api, name)


__all__ = ["Cluster", "HerdError", "Job", "LogStream", "Sink", "Sweep", "connect"]
