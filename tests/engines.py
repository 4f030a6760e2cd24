"""Real container engines, as scripts/test-tools installs them, and an image that is made of this machine's files."""

import glob
import hashlib
import http.server
import json
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
import threading
from pathlib import Path

import pytest

from gpuherd.agent.system import processes
from tests.rig import until

INSTALLED = Path("/opt/gpuherd-tests")
_SYSTEM_PYTHON = "/usr/bin/python3"
_PROGRAMS = [f"/bin/{name}" for name in ("bash", "sh", "cat", "cut", "env", "getopt", "id", "sed", "sleep")]
# Stands in for NVIDIA's hook, which Docker calls for --gpus. It leaves out the card GPU-3.
_HOOK = r"""#!{python}
import json, pathlib, sys
config = json.loads(pathlib.Path(json.load(sys.stdin)["bundle"], "config.json").read_text())
asked = dict(each.split("=", 1) for each in config["process"]["env"])["NVIDIA_VISIBLE_DEVICES"].split(",")
program = pathlib.Path(config["root"]["path"], "usr/bin/nvidia-smi")
program.write_text("#!/bin/sh\n" + "".join(f"echo 'T4 (UUID: {{uuid}})'\n" for uuid in asked if uuid != "GPU-3"))
program.chmod(0o755)
"""


def installed(path):
    if os.geteuid() or not (INSTALLED / path).exists():
        pytest.skip("needs root, and the container engines that scripts/test-tools installs")
    return INSTALLED / path


def make_image(archive):
    """Write the files of a small system with bash and the system's Python, as a tar archive."""
    asked = [_SYSTEM_PYTHON, "-Ic", "import sysconfig; print(sysconfig.get_path('stdlib'))"]
    if not os.path.exists(_SYSTEM_PYTHON):
        pytest.skip("needs a system Python to put in the image")
    library = subprocess.check_output(asked, text=True).strip()
    linked = [*_PROGRAMS, _SYSTEM_PYTHON, *glob.glob(f"{library}/lib-dynload/*.so")]
    # PyTorch's wheels count on these.
    for name in ("libstdc++.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1"):
        linked += glob.glob(f"/lib/{sysconfig.get_config_var('MULTIARCH')}/{name}")
    listing = subprocess.run(["ldd", *linked], capture_output=True, text=True).stdout
    with tarfile.open(archive, "w", dereference=True) as files:
        for path in sorted({*linked, *re.findall(r"(/\S+) \(0x", listing)}):
            if not path.startswith(library):
                files.add(path)
        files.add(library, filter=lambda member: None if re.search(r"/(config-3.*|test)$", member.name) else member)
        files.add(_SYSTEM_PYTHON, "usr/bin/python")
        for name in ("etc/passwd", "etc/group"):
            files.addfile(tarfile.TarInfo(name))
        temporary = tarfile.TarInfo("tmp")
        temporary.type, temporary.mode = tarfile.DIRTYPE, 0o1777
        files.addfile(temporary)
    return archive


class Registry(http.server.ThreadingHTTPServer):
    """Serves an archive of `make_image` on loopback as the Docker image `name`, and counts its downloads."""

    def __init__(self, archive):
        super().__init__(("127.0.0.1", 0), _RegistryHandler)
        self.name, self.downloads, self.blobs = f"127.0.0.1:{self.server_port}/small:1", 0, {}
        self.layer = self._add(archive.read_bytes(), "layer.v1.tar")
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {"Env": ["PATH=/usr/bin:/bin", "FROM_IMAGE=yes", "WORD=of the image"]},
            "rootfs": {"type": "layers", "diff_ids": [self.layer["digest"]]},
        }
        manifest = {"config": self._add(json.dumps(config).encode(), "config.v1+json"), "layers": [self.layer]}
        self.blobs["1"] = json.dumps({"schemaVersion": 2, **manifest}).encode()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def _add(self, content, kind):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        self.blobs[digest] = content
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": len(content)}

    def close(self):
        self.shutdown()
        self.server_close()


class _RegistryHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.rpartition("/")[2]
        content = self.server.blobs.get(name, b"{}")
        self.server.downloads += name == self.server.layer["digest"]
        self.send_response(200 if name in self.server.blobs or self.path == "/v2/" else 404)
        self.send_header("Content-Type", "application/vnd.oci.image.manifest.v1+json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class Docker:
    """A daemon with network and mount namespaces of its own, in which the kernel's settings are read-only.

    It has the image `small`. `variables` lead a client to it.
    """

    def __init__(self, folder, archive):
        programs = installed("docker/usr")
        (folder / "bin").mkdir(parents=True)
        (folder / "bin/nvidia-container-runtime-hook").write_text(_HOOK.format(python=sys.executable))
        (folder / "bin/nvidia-container-runtime-hook").chmod(0o755)
        (folder / "daemon.json").write_text(json.dumps({"deprecated-key-path": str(folder / "key.json")}))
        self.marker = f"TEST_DOCKER={folder}"
        self.variables = {"DOCKER_HOST": f"unix://{folder}/socket", "PATH": f"{programs}/bin:{os.environ['PATH']}"}
        isolated = "ip link set lo up; mount -t tmpfs none /run; mount --bind -o ro /proc/sys /proc/sys"
        options = [
            *("--iptables=false", "--ip-forward=false", "--ip-masq=false", "--bridge=none"),
            *("--exec-opt=native.cgroupdriver=cgroupfs", "--cgroup-parent=."),  # Within the limits of the tests.
            f"--config-file={folder}/daemon.json",
            f"--data-root={folder}/data",
            f"--host={self.variables['DOCKER_HOST']}",
        ]
        command = ["unshare", "--net", "--mount", "sh", "-ec", f'{isolated}; exec dockerd "$@"', "sh", *options]
        path = f"{folder}/bin:{programs}/bin:{programs}/sbin:/usr/bin:/bin"
        with (folder / "log").open("w") as log:
            self.daemon = subprocess.Popen(
                command,
                env={"PATH": path, "TEST_DOCKER": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            until(lambda: "API listen on" in (folder / "log").read_text() or self.daemon.poll() is not None)
            assert self.daemon.poll() is None, (folder / "log").read_text()
            self.run("import", "--change=ENV FROM_IMAGE=yes", archive, "small")
        except BaseException:
            self.close()
            raise

    def run(self, *words):
        return subprocess.check_output(["docker", *words], env=self.variables, text=True).strip()

    def close(self):
        self.daemon.terminate()
        self.daemon.wait()
        processes.kill_all(lambda: processes.family(self.marker))
