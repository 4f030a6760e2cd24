"""Docker jobs. No engine is at hand, so the real client talks to a stand-in, which records what it is asked for."""

import http.server
import json
import os
import shutil
import socketserver
import threading

import pytest

from gpuherd.agent.environments import containers
from tests.agent.system.test_gpus import stand_in
from tests.hosts import use_hosts
from tests.rig import until

pytestmark = pytest.mark.skipif(not shutil.which("docker"), reason="the Docker client is not installed")


class Engine(http.server.BaseHTTPRequestHandler):
    """Has every image. Asked to create a container, it notes the request and then waits until that is removed."""

    def answer(self, status=200):
        self.send_response(status)
        self.send_header("API-Version", "1.43")
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}"[: 2 * (self.command != "HEAD")])

    do_GET = do_HEAD = answer

    def do_POST(self):
        self.server.created.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        until(lambda: self.server.removed)

    def do_DELETE(self):
        self.server.removed.append(self.path)
        self.answer()

    def log_message(self, *_):
        pass


@pytest.mark.heavy
def test_a_container_gets_the_gpus_network_user_and_variables_and_is_removed_on_cancel(project, hosts):
    with socketserver.ThreadingUnixStreamServer(str(hosts.folder / "engine"), Engine) as engine:
        engine.created, engine.removed, engine.daemon_threads = [], [], True
        threading.Thread(target=engine.serve_forever, args=(0.01,), daemon=True).start()
        variables = {"DOCKER_HOST": f"unix://{hosts.folder}/engine", "PATH": stand_in(hosts.folder)}
        host = hosts.sshd("lab", variables=variables)
        use_hosts(project, host.entry("lab"), "lab", workDir="~/a, b")
        yaml = "environment: {docker: 'my/image:1'}\ngpus: [1, 2]\nvars: {LR: a b}\nsecrets: [TOKEN]\nrun: train $DATA"
        project.detach(project.workload("w", yaml), "--input", "DATA=node:/usr/share", env={"TOKEN": "abc"})
        path, asked = until(lambda: engine.created)[0]
        project.fab("cancel")
        engine.shutdown()

    (root,) = host.home.glob("a, b/*/node0")
    assert (asked["Image"], asked["User"]) == ("my/image:1", f"{os.getuid()}:{os.getgid()}")
    assert {"LR=a b", "TOKEN=abc", "NODE_RANK=0", "DATA=/usr/share", "GPUS_PER_NODE=2"} <= set(asked["Env"])
    config = asked["HostConfig"]
    assert (config["NetworkMode"], config["DeviceRequests"][0]["DeviceIDs"]) == ("host", ["GPU-1", "GPU-2"])
    assert [(mount["Source"], mount["Target"]) for mount in config["Mounts"]] == [(str(root),) * 2, ("/usr/share",) * 2]
    assert f"/containers/{path.partition('name=')[2]}?force=1" in engine.removed[0]


@pytest.mark.parametrize(
    ("info", "user"), [("  seccomp\n", True), ("  rootless\n", False), ("  rootless: true\n", False)]
)
def test_only_an_engine_with_root_is_told_the_user_and_groups_and_any_the_name(tmp_path, monkeypatch, info, user):
    monkeypatch.setattr(containers, "_engine", lambda: info)
    monkeypatch.setattr(os, "getgroups", lambda: [1234])
    monkeypatch.setenv("USER", "ldap-user")
    options = containers.plan(tmp_path, "job", "image", [], [])["options"]
    assert ("--user" in options, "1234" in options, "LOGNAME=ldap-user" in options) == (user, user, True)
