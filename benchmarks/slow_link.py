"""train-nmt on one CPU node, and on two with a slow link, for the same minutes: `python benchmarks/slow_link.py`.

Each node is a network namespace with a core of its own, so this needs root and iproute2. DATA names a folder with
Multi30k; without it the corpus is downloaded.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from comparison import WORKLOADS, report

TARGET = 1.6
WORKLOAD = WORKLOADS / "train-nmt"


@contextmanager
def linked_nodes(mbit: float) -> Iterator[list[str]]:
    """Two namespaces, at 10.0.0.1 and 10.0.0.2, joined by a link that carries `mbit` each way."""
    names = [f"gpuherd-link-{os.getpid()}-{rank}" for rank in (0, 1)]

    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    with ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip link add eth0 netns {names[0]} type veth peer name eth0 netns {names[1]}")
        for number, name in enumerate(names, start=1):
            run(f"ip -n {name} address add 10.0.0.{number}/24 dev eth0")
            run(f"ip -n {name} link set eth0 up")
            run(f"ip -n {name} link set lo up")
            run(f"tc -n {name} qdisc add dev eth0 root tbf rate {mbit}mbit burst 128kb latency 200ms")
        yield names


def train(nodes: list[str], output: Path, **settings: object) -> dict[str, Any]:
    """The first node's metrics."""
    settings |= {"WORLD_SIZE": len(nodes), "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": 29500, "OMP_NUM_THREADS": 1}
    settings |= {"GLOO_SOCKET_IFNAME": "eth0", "CUDA_VISIBLE_DEVICES": ""}
    # As in workload.yaml.
    settings |= {"MALLOC_MMAP_THRESHOLD_": 2**28, "MALLOC_TRIM_THRESHOLD_": 2**30}
    cores, processes = sorted(os.sched_getaffinity(0)), []
    for rank, node in enumerate(nodes):
        mine = settings | {"RANK": rank, "OUTPUT_DIR": output / str(rank)}
        command = ["ip", "netns", "exec", node, "taskset", "-c", str(cores[rank % len(cores)]), sys.executable]
        environment = os.environ | {name: str(value) for name, value in mine.items()}
        log = subprocess.DEVNULL if rank else sys.stderr
        processes.append(subprocess.Popen([*command, WORKLOAD / "train.py"], env=environment, stdout=log))
    if any([process.wait() for process in processes]):  # noqa: C419
        sys.exit("Training failed.")
    metrics: dict[str, Any] = json.loads((output / "0" / "metrics.json").read_text())
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=float, default=250)
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--exchange", nargs="+", default=["auto"], help="the values of EXCHANGE to try on two nodes")
    given = parser.parse_args()
    subprocess.run(
        [sys.executable, WORKLOAD / "prepare.py"], check=True, env=os.environ | {"OUTPUT_DIR": tempfile.gettempdir()}
    )
    settings = {"MINUTES": given.minutes, "EVAL_STEPS": 10**9}
    with linked_nodes(given.mbit) as nodes, tempfile.TemporaryDirectory() as scratch:
        one = train(nodes[:1], Path(scratch, "one"), **settings)
        for exchange in given.exchange:
            two = train(nodes, Path(scratch, exchange), EXCHANGE=exchange, **settings)
            name = f"two nodes at {given.mbit:g} Mbit/s, {two['exchange']}"
            report(name, "target tokens/s", TARGET, two["tokens_per_s"], one["tokens_per_s"])
            report(name, "sacreBLEU", 1, two["test_bleu"], one["test_bleu"])
    print(f"Load average over the last five minutes: {os.getloadavg()[1]:.1f}")


if __name__ == "__main__":
    main()
