"""TLS between machines. A node's key comes over SSH, and its callers are told the one certificate to trust.

`ssl` is imported where it is used, since a job on one node never needs it.
"""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import ssl

KEY_FILE = "tls.pem"
"""In a node's folder: its private key, and then its certificate."""
_CERTIFICATE = "-----BEGIN CERTIFICATE-----"


def certificate(root: Path) -> str:
    """The public half of a node's key. Empty if it has none."""
    with contextlib.suppress(FileNotFoundError):
        return "".join((root / KEY_FILE).read_text().partition(_CERTIFICATE)[1:])
    return ""


def keep(root: Path, key: str) -> None:
    draft = root / f"{KEY_FILE}.{os.getpid()}"
    draft.touch(mode=0o600)
    draft.write_text(key)
    draft.replace(root / KEY_FILE)


def server_context(root: Path) -> ssl.SSLContext:
    return _server_context(root, certificate(root))


@functools.lru_cache(maxsize=1)
def _server_context(root: Path, _certificate: str) -> ssl.SSLContext:
    """It is kept for as long as the node's certificate is the same."""
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.num_tickets = 0  # A ticket would make the caller's socket readable with no message in it.
    context.load_cert_chain(root / KEY_FILE)
    return context


@functools.lru_cache(maxsize=4)
def client_context(trusted: str) -> ssl.SSLContext:
    """It accepts the holder of that certificate, at whatever address, and nobody else."""
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.check_hostname = False
    context.load_verify_locations(cadata=trusted)
    return context
