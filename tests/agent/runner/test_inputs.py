"""Inputs from the caller's disk, the node's own, the web and S3."""

import contextlib
import http.server
import threading

import boto3
import pytest
from moto.server import ThreadedMotoServer

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.system.download import download

BODY = bytes(range(256)) * 64


class Flaky(http.server.BaseHTTPRequestHandler):
    """Serves BODY at /corpus.bin, but breaks off halfway unless it is asked for a range."""

    def do_GET(self):
        self.server.ranges.append(self.headers["Range"])
        if not self.path.startswith("/corpus.bin"):
            return self.send_error(403)
        start = int((self.headers["Range"] or "bytes=0-")[6:-1])
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(BODY) - start)
        self.send_header("ETag", '"1"')
        self.end_headers()
        return self.wfile.write(BODY[start:] if start else BODY[: len(BODY) // 2])

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as server:
        server.ranges, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_an_input_inside_the_folder_is_there_under_both_names_and_a_job_cannot_spoil_it(cluster):
    script = 'cat "$DATA/a" deep/data/a "$ONE"; echo spoiled >> "$DATA/a"'
    files = {"deep/data/a": "text\n", "one.txt": "one\n", ".gitignore": "deep\n"}
    folder = cluster.workload("inside", f"inputs: {{DATA: deep/data, ONE: one.txt}}\nrun: {script}", files)
    for _ in range(2):
        cluster.fab("deploy", folder)
        assert cluster.log("node0") == cluster.log("node1") == "text\ntext\none\n"
        assert (cluster.last_run() / "node0/files/deep/data/a").read_text() == "text\nspoiled\n"


def test_what_a_job_saves_into_an_input_comes_home_and_back_for_a_retry_but_not_to_the_next_job(cluster, tmp_path):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/1.pt").write_text("old")
    script = 'ls "$SAVED"; mkdir -p "$SAVED/run"; echo new >"$SAVED/2.pt"; [ $ATTEMPT = 2 ]'
    folder = cluster.workload("saving", f"nodes: 1\nretries: 1\nrun: {script}")
    for _ in range(2):
        cluster.fab("deploy", folder, "--input", f"SAVED={tmp_path}/saved")
        assert cluster.log().split() == ["1.pt", "gpuherd:", "attempt", "2", "1.pt", "2.pt"]
        assert [path.name for path in (cluster.last_run() / "node0/files/.inputs/SAVED").iterdir()] == ["2.pt"]


def test_data_on_the_node_is_used_in_place(cluster, tmp_path):
    folder = cluster.workload("in-place", 'run: echo "$DATA"')
    cluster.fab("deploy", folder, "--input", f"DATA=node:{tmp_path}")
    assert cluster.log() == f"{tmp_path}\n"
    assert "the node has no" in cluster.refused("fab", "deploy", folder, "--input", f"DATA=node:{tmp_path}/gone")


def test_a_download_resumes_is_cached_and_keeps_its_query_out_of_the_record(cluster, web):
    folder = cluster.workload("web", 'nodes: 1\nrun: cp "$DATA" "$OUTPUT_DIR"')
    for _ in range(2):
        cluster.fab("deploy", folder, "--input", f"DATA={web.url}/corpus.bin?signature=abc")
        assert (cluster.last_run() / "node0/outputs/corpus.bin").read_bytes() == BODY
    assert web.ranges == [None, None, f"bytes={len(BODY) // 2}-", None], "each job first asks for the edition"
    assert cluster.last_job()["inputs"] == {"DATA": f"{web.url}/corpus.bin"}


def test_a_refused_download_says_so_once_and_leaves_no_file(web, tmp_path):
    with pytest.raises(HerdError, match=r"/other: HTTP 403"):
        download(f"{web.url}/other?signature=abc", tmp_path / "data/file", "Input X")
    assert (web.ranges, list((tmp_path / "data").iterdir())) == ([None], [])


def test_s3_objects_reach_a_node_that_has_no_credentials(cluster):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with contextlib.ExitStack() as stack:
        stack.callback(server.stop)
        endpoint = "http://{}:{}".format(*server.get_host_and_port())
        keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
        s3 = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)
        s3.create_bucket(Bucket="corpora")
        for key in ("set/a b.txt", "set/sub/c.txt", "settings.txt"):
            s3.put_object(Bucket="corpora", Key=key, Body=f"{key}\n".encode())
        env = {"AWS_ENDPOINT_URL": endpoint, **{name.upper(): value for name, value in keys.items()}}
        script = 'cat "$ONE"; cd "$ALL"; find . -type f | sort; env | grep -c AWS_SECRET || true'
        folder = cluster.workload(
            "s3", f"inputs: {{ALL: 's3://corpora/set', ONE: 's3://corpora/settings.txt'}}\nrun: {script}"
        )
        cluster.fab("deploy", folder, env=env)
        assert cluster.log("node1") == "settings.txt\n./a b.txt\n./sub/c.txt\n0\n"
        assert "nothing at" in cluster.refused("fab", "deploy", folder, "--input", "ALL=s3://corpora/se", env=env)
