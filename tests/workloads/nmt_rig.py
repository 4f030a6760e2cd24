"""train-nmt's modules, a toy language pair, a mirror, and nodes that run the workload as a deploy would."""

import importlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import yaml

from tests.rig import REPO

WORKLOAD = REPO / "workloads" / "train-nmt"
NUMBERS = dict(
    zip(
        ["one", "two", "three", "four", "five", "six", "seven", "eight"],
        ["eins", "zwei", "drei", "vier", "fünf", "sechs", "sieben", "acht"],
        strict=True,
    )
)


@contextmanager
def modules(folder=WORKLOAD):
    """Workloads reuse module names, so these are importable only for a while. The harness's are among them."""
    own = [path.stem for path in folder.glob("*.py") if not path.stem.startswith("fused")]  # those need Triton
    names = [*(f"harness.{path.stem}" for path in folder.glob("harness/[a-z]*.py")), *own]
    hidden = {name: sys.modules.pop(name) for name in [*names, "harness"] if name in sys.modules}
    sys.path.insert(0, str(folder))
    try:
        yield SimpleNamespace(**{name.rpartition(".")[2]: importlib.import_module(name) for name in names})
    finally:
        sys.path.remove(str(folder))
        for name in [*names, "harness"]:
            sys.modules.pop(name, None)
        sys.modules.update(hidden)


def write_numbers(folder, languages=("en", "de")):
    """Rising strings of number words, which the debug model learns to translate in seconds."""
    chance = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in ("train", 600), ("val", 11), ("test", 21):
        sentences = [[word for word in NUMBERS if chance.random() < 0.6] or ["one"] for _ in range(count)]
        for language, spell in zip(languages, (str, NUMBERS.get), strict=True):
            text = "".join(" ".join(map(spell, words)) + "\n" for words in sentences)
            (folder / f"{split}.{language}").write_text(text, encoding="utf-8")
    return folder


@contextmanager
def served(files):
    """A web server on loopback for a dictionary of names and contents. Yields its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content = files.get(self.path.lstrip("/"))
            self.send_response(404 if content is None else 200)
            self.end_headers()
            self.wfile.write(content or b"")

    with HTTPServer(("127.0.0.1", 0), Handler) as server, patch.dict(os.environ, no_proxy="127.0.0.1"):
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Nodes:
    """workload.yaml's own script on each node. Nodes have their own output and cache folders."""

    def __init__(self, root, count=2, **settings):
        self.root, self.count, self.processes = root, count, []
        self.settings = {"SIZE": "debug", "CUDA_VISIBLE_DEVICES": "", "EXCHANGE": "fp32", **settings}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.signal(signal.SIGKILL)
        self.wait()

    def start(self, **settings):
        workload = yaml.safe_load((WORKLOAD / "workload.yaml").read_text())
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.processes = []
        for rank in range(self.count):
            values = workload["vars"] | self.settings | settings
            values |= {
                "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
                "OUTPUT_DIR": self.output(rank),
                "CACHE_DIR": self.root / f"node{rank}" / "cache",
                "NODE_RANK": rank,
                "PET_NODE_RANK": rank,
                "PET_NNODES": self.count,
                "PET_MASTER_ADDR": "127.0.0.1",
                "PET_MASTER_PORT": port,
                "GLOO_SOCKET_IFNAME": "lo",
                "NCCL_SOCKET_IFNAME": "lo",
                "OMP_NUM_THREADS": 1,
            }
            self.output(rank).mkdir(parents=True, exist_ok=True)
            with (self.root / f"node{rank}" / "log").open("w") as log:
                command = ["bash", "-e", "-o", "pipefail", "-c", workload["run"]]
                environment = os.environ | {name: str(value) for name, value in values.items()}
                self.processes.append(subprocess.Popen(command, cwd=WORKLOAD, env=environment, stdout=log, stderr=log))

    def signal(self, number, ranks=None):
        """To every process of the nodes: torchrun puts its workers in sessions of their own."""
        for rank, process in enumerate(self.processes):
            if process.poll() is None and (ranks is None or rank in ranks):
                for pid in family(process.pid):
                    with suppress(ProcessLookupError):
                        os.kill(pid, number)

    def wait(self):
        return [process.wait() for process in self.processes]

    def finish(self, **settings):
        self.start(**settings)
        assert self.wait() == [0] * self.count, "\n".join(map(self.log, range(self.count)))
        return self.metrics(0)

    def output(self, rank):
        return self.root / f"node{rank}" / "outputs"

    def log(self, rank):
        return (self.root / f"node{rank}" / "log").read_text()

    def metrics(self, rank):
        return json.loads((self.output(rank) / "metrics.json").read_text())

    def steps_logged(self):
        assert all(process.poll() in (None, 0) for process in self.processes), self.log(0)
        path = self.output(0) / "iterations.csv"
        return path.read_text().count("\n") - 1 if path.exists() else 0


def family(pid):
    children = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if int((folder / "stat").read_text().rpartition(")")[2].split()[1]) == pid:
                children.append(int(folder.name))
    return [pid, *(member for child in children for member in family(child))]
