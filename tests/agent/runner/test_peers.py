"""Connections between nodes: who is let in, and what the wire shows."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuherd.agent.runner import peers
from gpuherd.agent.system import tls
from gpuherd.core.ssh.certificates import new_key

WORDS = "a made-up patient's record"


@pytest.fixture
def first_node(tmp_path):
    """A listener, its contact, and a pool in which to answer or call."""
    tls.keep(tmp_path, new_key())
    listener, contact = peers.listen("127.0.0.1", tmp_path)
    with ThreadPoolExecutor(3) as pool, listener:
        yield listener, contact, pool


def admit(listener, contact):
    with listener.accept()[0] as connection:
        return peers.purpose_of(connection, contact, dict)


def copy(source, target):
    seen = b""
    while data := source.recv(1 << 16):
        seen += data
        target.sendall(data)
    return seen


@pytest.mark.parametrize("own_node", [False, True])
def test_nothing_crosses_in_the_clear_but_on_the_listeners_own_node(first_node, own_node):
    listener, contact, pool = first_node
    known = peers.from_own_node(listener, contact) if own_node else contact
    with socket.create_server(("127.0.0.1", 0)) as wire:
        purpose = pool.submit(admit, listener, contact)
        pool.submit(lambda: peers.dial({**known, "port": wire.getsockname()[1]}, {"words": WORDS})[0].close())
        with wire.accept()[0] as near, socket.create_connection(listener.getsockname()) as far:
            back = pool.submit(copy, far, near)
            seen = copy(near, far) + back.result()
    assert purpose.result()["words"] == WORDS
    assert (WORDS.encode() in seen, contact["token"][:32].encode() in seen) == (own_node, own_node)


def test_a_caller_without_the_token_is_turned_away(first_node):
    listener, contact, pool = first_node
    purpose = pool.submit(admit, listener, contact)
    with pytest.raises(peers.PeerUnreachable):
        peers.dial({**contact, "token": "0" * 64}, {"files": True})
    assert purpose.result() == {}


def test_a_listener_with_another_key_is_told_nothing(first_node, tmp_path):
    listener, contact, pool = first_node
    tls.keep(tmp_path, new_key())
    purpose = pool.submit(admit, listener, contact)
    with pytest.raises(peers.PeerUnreachable, match="CERTIFICATE_VERIFY_FAILED"):
        peers.dial(contact, {"words": WORDS})
    assert isinstance(purpose.exception(), OSError)


def test_whoever_has_taken_over_the_port_is_told_nothing(first_node):
    listener, contact, pool = first_node
    called = pool.submit(peers.dial, peers.from_own_node(listener, contact), {"words": WORDS})
    with listener.accept()[0] as connection:
        connection.sendall(connection.recv(32))
        assert connection.recv(1000) == b""
    assert isinstance(called.exception(), peers.PeerUnreachable)


def test_a_node_that_joins_with_no_client_gets_a_key_from_the_first(first_node, tmp_path):
    listener, contact, pool = first_node
    (newcomer := tmp_path / "newcomer").mkdir()
    done = pool.submit(peers.obtain_key, newcomer, contact)
    with listener.accept()[0] as connection:
        assert "key" in peers.purpose_of(connection, contact, dict)
        peers.share_key(tmp_path, connection)
    done.result()
    assert tls.server_context(newcomer) and (newcomer / tls.KEY_FILE).stat().st_mode & 0o777 == 0o600
