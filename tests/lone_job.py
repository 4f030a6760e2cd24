"""A job on a node that is only a folder, with no client, scheduler or guard around it."""

import subprocess
import sys

from gpuherd.agent.jobs.job_folder import JobFolder

_SUPERVISE = """
import pathlib, sys
from gpuherd.agent.jobs.job_folder import JobFolder
from gpuherd.agent.runner import launch, peers, supervisor

launch._SCHEDULER_PATIENCE, supervisor.GUARD_PATIENCE, supervisor.STORE_PATIENCE = 0.3, 0, 0
job = JobFolder(pathlib.Path(sys.argv[1]), "j")
with job.claim({request!r}):
    supervisor.Supervisor(job, peers.Leader([], "", job.root, print), {private!r}).run()
"""


def request_for(about):
    usual = {"id": "j", "workload": "w", "nodes": ["node0"], "submitted": 0, "cluster": "c", "backend": "local"}
    about = {**usual, "hourly_usd": 0, "timeout": None, "retries": 0, "gpus_asked": 0, "vars": {}, **about}
    return {"about": about, "rank": 0, "checkout": "w", "code": "0" * 64, "inputs": {}, "machines": ["m"]}


def supervised(root, about, request=(), private=()):
    """The job's last state. Its supervisor forks and handles signals, so it gets a process of its own."""
    program = _SUPERVISE.format(request=request_for(about) | dict(request), private={"secrets": {}, **dict(private)})
    subprocess.run([sys.executable, "-c", program, root], check=True)
    return JobFolder(root, "j").state()
