"""All nodes of a job, and all runs of a sweep, get one version of a source that changes under them."""

import contextlib
import http.server
import itertools
import threading
from pathlib import Path

import pytest

from gpuherd.agent.environments import branches
from gpuherd.agent.files.choices import Choices
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.runner import exchange, inputs, peers
from gpuherd.agent.system import disk
from gpuherd.provision.workload.inputs import resolve
from tests.provision.workload.test_repository import commit, git


class Restless(http.server.BaseHTTPRequestHandler):
    """Never gives the same bytes twice."""

    numbers = itertools.count()

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", 10)
        self.end_headers()
        self.wfile.write(b"%09d\n" % next(self.numbers))

    def log_message(self, *_):
        pass


@pytest.fixture
def address():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Restless) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/rows"
        server.shutdown()


@pytest.fixture
def choices(tmp_path):
    """Gives a node's view of a deploy's choices. Node 0 is the first, and serves the others."""
    roots = [disk.open_root(str(tmp_path / f"node{rank}")) for rank in range(3)]
    listener, contact = peers.listen("", roots[0])

    def serve():
        while True:
            with listener.accept()[0] as connection:
                if "files" not in peers.purpose_of(connection, contact, dict):
                    return
                with contextlib.suppress(HerdError):
                    exchange.serve(roots[0], connection)

    with listener:
        (thread := threading.Thread(target=serve)).start()
        yield (
            lambda rank, deploy: (
                exchange.SharedChoices(roots[rank], deploy, contact) if rank else Choices(roots[0], deploy)
            )
        )
        peers.dial(contact, {})[0].close()
        thread.join()


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
def test_whichever_node_comes_first_chooses_a_web_input_for_all(choices, address, tmp_path, order):
    found = resolve("DATA", address, tmp_path)

    def read(rank, deploy):
        own = choices(rank, deploy)
        got = inputs.obtain(own.root, "DATA", found.source, {"addresses": {"DATA": found.addresses}}, "w", own)
        return Path(got.path).read_text()

    first, second = ({read(rank, deploy) for rank in order} for deploy in ("1", "2"))
    assert len(first) == len(second) == 1 and first != second
    for rank in (0, 1):
        disk.remove(choices(rank, "").root / "inputs")
    with pytest.raises(HerdError, match="Input DATA has changed"):
        read(1, "1")


def test_whichever_node_comes_first_chooses_a_branchs_commit_for_all(choices, tmp_path):
    (origin := tmp_path / "origin").mkdir()
    git(origin, "init -b main")
    recipe, seen = {"kind": "pip", "lines": [f"a @ git+{origin.as_uri()}@main"]}, []
    for rank, deploy in ((1, "1"), (0, "1"), (2, "1"), (2, "2")):
        commit(origin, word=f"{rank} {deploy}")
        seen += branches.pin(recipe, choices(rank, deploy))["lines"]
    assert seen[0] == seen[1] == seen[2] != seen[3]


@pytest.mark.heavy
def test_a_sweep_of_jobs_on_two_nodes_reads_one_version(cluster, address):
    folder = cluster.workload("restless", 'nodes: 2\ncpus: 0\nvars: {N: }\nrun: cat "$DATA"')
    cluster.fab("deploy", folder, "--input", f"DATA={address}", "--sweep", "N=1,2")
    logs = [log for run in sorted(cluster.folder.glob("runs/20*"))[-2:] for log in run.glob("node*/log.txt")]
    assert len(logs) == 4 and len({log.read_text() for log in logs}) == 1
