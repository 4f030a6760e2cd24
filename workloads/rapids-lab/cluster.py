"""One Dask cluster over the nodes of the job: the scheduler on node 0, and workers on every node."""

import logging
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from credentials import as_variables, dask_settings, job_secret
from distributed import Client, LocalCluster, Security
from distributed.utils import get_ip
from engine import Engine

RANK = int(os.environ.get("NODE_RANK") or 0)
NODES = int(os.environ.get("NUM_NODES") or 1)
HOST, PORT = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])) if NODES > 1 else ("127.0.0.1", 0)
JOIN_SECONDS = 300
PARTITION_ROWS = 20_000_000


def start_workers(engine: Engine, scheduler: str, security: dict[str, Any]) -> "subprocess.Popen[bytes]":
    # The name tells node 0 what to expect. dask-cuda adds `-0`, `-1`, ... for each GPU.
    name = f"node{RANK}-{engine.name}-{engine.workers}"
    options = ["--name", name, "--no-dashboard", "--death-timeout", str(JOIN_SECONDS)]
    # Left to itself, a worker listens on every network card.
    options += ["--host", get_ip(HOST), "--dashboard-address", "127.0.0.1:0"]
    command = [sys.executable, "-m", "dask", *engine.worker_command(), scheduler, *options]
    return subprocess.Popen(
        command, env={"DASK_LOGGING__DISTRIBUTED": "warning", **os.environ, **as_variables(security)}
    )


def serve(engine: Engine) -> None:
    """On the other nodes: work until node 0 closes the cluster."""
    if start_workers(engine, f"tls://{HOST}:{PORT}", dask_settings(job_secret(NODES))).wait():
        raise SystemExit(f"The Dask worker failed. Check that this node can reach {HOST}:{PORT}.")


def worker_names(client: Any) -> dict[str, list[str]]:
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return {address: worker["name"].split("-")[:3] for address, worker in workers.items()}


def wait_for_nodes(client: Any, engine: Engine, own_workers: "subprocess.Popen[bytes]") -> None:
    deadline = time.monotonic() + JOIN_SECONDS
    while True:
        joined = Counter(map(tuple, worker_names(client).values()))
        for node, kind, _ in joined:
            if kind != engine.name:
                raise SystemExit(f"node0 works on its {engine.name} and {node} on its {kind}. Set ENGINE=cpu.")
        ready = {node for (node, _, expected), count in joined.items() if count >= int(expected)}
        missing = [f"node{rank}" for rank in range(NODES) if f"node{rank}" not in ready]
        if not missing:
            return
        if own_workers.poll() is not None:
            raise SystemExit("The Dask worker did not start. Mend what it reports above, or set ENGINE=cpu.")
        if time.monotonic() > deadline:
            raise SystemExit(f"{', '.join(missing)} did not join. Allow all TCP ports between the nodes.")
        time.sleep(0.1)


@contextmanager
def lead(engine: Engine) -> Iterator[Any]:
    """On node 0: a client of the whole cluster. Leaving ends the workers of every node."""
    options = {"host": HOST, "scheduler_port": PORT, "protocol": "tls://", "dashboard_address": "127.0.0.1:0"}
    security = dask_settings(job_secret(NODES))
    # LocalCluster is quiet only until it closes, and a message still under way then is logged with a traceback.
    logging.getLogger("distributed").setLevel(logging.WARNING)
    with (
        dask.config.set(security),
        dask.config.set({"dataframe.shuffle.method": "tasks"}),  # The other method goes through the disk.
        LocalCluster(n_workers=0, security=Security(), scheduler_kwargs={"dashboard": False}, **options) as cluster,
    ):
        workers = start_workers(engine, cluster.scheduler_address, security)
        try:
            with Client(cluster) as client:
                try:
                    wait_for_nodes(client, engine, workers)
                    yield client
                finally:
                    # A heartbeat that meets a closing scheduler leaves a traceback in the log.
                    client.run(
                        lambda dask_worker: dask_worker.periodic_callbacks["heartbeat"].stop(), on_error="ignore"
                    )
        finally:
            cluster.close()
            try:
                workers.wait(10)
            except subprocess.TimeoutExpired:
                workers.terminate()


def spread(client: Any, table: pd.DataFrame) -> tuple[Any, dict[str, int]]:
    """Deal the rows out to the workers, which share no disk. Also says how many each node got."""
    workers = sorted(worker_names(client).items(), key=lambda worker: worker[1])
    count = min(len(table), len(workers) * (len(table) // (len(workers) * PARTITION_ROWS) + 1))
    bounds = np.linspace(0, len(table), count + 1, dtype=int)
    parts, rows = [], Counter[str]()
    for index in range(count):
        address, (node, *_) = workers[index % len(workers)]
        part = table.iloc[bounds[index] : bounds[index + 1]]
        parts.append(client.scatter(part, workers=[address], hash=False))
        rows[node] += len(part)
    return dd.from_delayed(parts, meta=table.head(0)), dict(rows)
