"""This machine's end of a tunnel."""

import contextlib
import http.server
import socket
import socketserver
import tempfile
import threading
import urllib.request
from pathlib import Path

import pytest

from gpuherd.agent.system import tls
from gpuherd.core.ssh.certificates import new_key
from gpuherd.provision.interactive import tunnel
from gpuherd.provision.interactive.relay import relaying
from tests import neighbour

PAGE = bytes(range(256)) * 8000


class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + PAGE)


@contextlib.contextmanager
def relayed(key_folder=None, certificate=""):
    """The listener of a relay to a web server. With `key_folder`, that server speaks TLS."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socketserver.UnixStreamServer(f"{folder}/socket", Page) as server,
    ):
        if key_folder:
            server.socket = tls.server_context(key_folder).wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        listener = tunnel.listen(0, 0)
        with relaying(listener, Path(folder, "socket"), certificate):
            yield listener
        server.shutdown()


def get(listener):
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(tunnel.address_of(listener)).read()


@neighbour.needs_root
def test_only_the_users_own_account_is_served():
    with relayed() as listener:
        assert neighbour.answer(listener.getsockname()[1]) == ""
        assert get(listener) == PAGE


def test_an_answer_arrives_after_the_caller_has_finished_sending_and_the_port_closes_with_the_tunnel():
    with relayed() as listener, socket.create_connection(address := listener.getsockname()) as line:
        line.sendall(b"GET / HTTP/1.0\r\n\r\n")
        line.shutdown(socket.SHUT_WR)
        assert line.makefile("rb").read().endswith(PAGE)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def test_over_tls_only_the_holder_of_the_certificate_is_spoken_to(tmp_path):
    (tmp_path / tls.KEY_FILE).write_text(new_key())
    with relayed(tmp_path, certificate := tls.certificate(tmp_path)) as listener:
        assert get(listener) == PAGE
    (tmp_path / tls.KEY_FILE).write_text(new_key())
    with relayed(tmp_path, certificate) as listener, pytest.raises(OSError):
        get(listener)
