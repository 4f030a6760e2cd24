"""A second account on this machine, and what it can read or reach of what a test has made."""

import contextlib
import glob
import json
import os
import subprocess
from pathlib import Path

import pytest

NEIGHBOUR = 54322
"""Its id. It needs no entry in the user list, and leaves nothing behind."""
_PYTHON = "/usr/bin/python3"
_READ = "import json, os, sys; print(json.dumps([path for path in json.load(sys.stdin) if os.access(path, os.R_OK)]))"
_ASK = """
import contextlib, socket, ssl, sys
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
host, port, path = sys.argv[1:]
for wrap in (lambda line: line, context.wrap_socket):
    with contextlib.suppress(OSError), wrap(socket.create_connection((host, int(port)), timeout=60)) as line:
        line.sendall(f"GET {path} HTTP/1.0\\r\\nHost: 127.0.0.1\\r\\nUser-Agent: {'a' * 100}\\r\\n\\r\\n".encode())
        print(line.recv(100).partition(b"\\r")[0].decode(errors="replace"))
"""

needs_root = pytest.mark.skipif(
    os.getuid() != 0 or not os.path.exists(_PYTHON), reason="needs root, and a Python that every user can run"
)


def run_python(script, *arguments, feed=""):
    command = [_PYTHON, "-I", "-c", script, *map(str, arguments)]
    account = {"user": NEIGHBOUR, "group": NEIGHBOUR, "extra_groups": []}
    return subprocess.run(command, input=feed, env={}, capture_output=True, text=True, check=True, **account).stdout


def readable(*folders):
    """The files in these folders that it could read, if it knew their names."""
    files = [os.path.join(above, name) for folder in folders for above, _, names in os.walk(folder) for name in names]
    assert files
    return json.loads(run_python(_READ, feed=json.dumps([file for file in files if not os.path.islink(file)])))


def answer(port, path="/", host="127.0.0.1"):
    """The first line that a server of the test's gives it for a web request, plain and over TLS."""
    return run_python(_ASK, host, port, path).strip()


def listening(pids):
    """The TCP ports on which these processes listen."""
    sockets = set()
    for link in (link for pid in pids for link in glob.glob(f"/proc/{pid}/fd/*")):
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(link))
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [row.split() for table in tables if table.exists() for row in table.read_text().splitlines()]
    return {int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}
