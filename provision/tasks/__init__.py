"""The `fab` tasks. They parse arguments, call the library and print; each imports only what it needs."""

from .account import prices, quota, up
from .billing import audit, cost, down
from .cluster import start, status, stop
from .connecting import connect as connect
from .interactive import clean, doctor, jupyter, run, ssh, ssh_config, tensorboard, tunnel
from .job_control import cancel, fetch, jobs, logs, wait
from .launch import bootstrap, deploy, rerun, resume, workloads
from .reporting import compare, report, top

__all__ = [
    "audit",
    "bootstrap",
    "cancel",
    "clean",
    "compare",
    "cost",
    "deploy",
    "doctor",
    "down",
    "fetch",
    "jobs",
    "jupyter",
    "logs",
    "prices",
    "quota",
    "report",
    "rerun",
    "resume",
    "run",
    "ssh",
    "ssh_config",
    "start",
    "status",
    "stop",
    "tensorboard",
    "top",
    "tunnel",
    "up",
    "wait",
    "workloads",
]
