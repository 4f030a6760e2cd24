"""The share of a core that telemetry takes: `python benchmarks/telemetry.py`.

It samples a job of 9 processes and 200 threads, as on one of several nodes, for two minutes. The GPUs are those of
the nvidia-smi on PATH. Where there is none, stand-ins burn a set amount of CPU for each query.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench_rig import report

from gpuherd.agent.jobs.job_folder import JobFolder
from gpuherd.agent.system import disk
from gpuherd.agent.telemetry import sampler

SECONDS = 120
STAND_IN = """#!{python} -IS
import time
while time.process_time() < {cost}: pass
for gpu in range({gpus}): print(gpu, "97, 979, 81559, 1320, 698.80, 700.00, 64, 0x4, stand-in", sep=", ")
"""
JOB = """
import os, socket, sys, threading
for _ in range(8):
    if not os.fork():
        break
link = socket.create_server(("127.0.0.1", 0))
for _ in range(21):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
sys.stdin.read()
"""


def cpu_seconds():
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def measure(name, gpus=0, cost=0.0):
    with tempfile.TemporaryDirectory() as scratch:
        if gpus:
            (smi := Path(scratch, "nvidia-smi")).write_text(
                STAND_IN.format(python=sys.executable, cost=cost, gpus=gpus)
            )
            smi.chmod(0o755)
            os.environ["PATH"] = scratch
        job = JobFolder(Path(scratch), "job")
        job.folder.mkdir(parents=True)
        disk.write_json(job.folder / "request.json", {"about": {"nodes": ["node0", "node1"]}, "address": "127.0.0.1"})
        ended, end = os.pipe()
        threading.Timer(SECONDS, os.close, [end]).start()
        with subprocess.Popen([sys.executable, "-c", JOB], stdin=subprocess.PIPE) as work:
            began, before = time.monotonic(), cpu_seconds()
            sampler.record(job, work.pid, ended)
            share = (cpu_seconds() - before) / (time.monotonic() - began)
        readings = len((job.folder / "telemetry" / sampler.HOST).read_text().splitlines()) - 1
        report(name, percent_of_a_core=100 * share, readings=readings)


def main():
    cases = [("this machine",)]
    if not shutil.which("nvidia-smi"):
        cases += [("1 GPU, 25 ms a query", 1, 0.025), ("8 GPUs, 200 ms a query", 8, 0.2)]
    with ProcessPoolExecutor(len(cases), max_tasks_per_child=1) as pool:
        for done in [pool.submit(measure, *case) for case in cases]:
            done.result()


if __name__ == "__main__":
    main()
