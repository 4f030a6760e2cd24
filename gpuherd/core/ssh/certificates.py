"""The key with which a node serves TLS. It is made here, since the standard library on a node cannot make one."""

import contextlib
import os

from gpuherd.agent.protocol.manifest import digest
from gpuherd.core.home import home_folder, write_atomically


def key_for(node: str) -> str:
    """A key to offer the node that `node` identifies. A node keeps the first that it gets, so this is only a cache."""
    kept = home_folder("cache", "tls") / digest(os.fsencode(node))
    with contextlib.suppress(OSError, ValueError):
        if (key := kept.read_text()).endswith("-----END CERTIFICATE-----\n"):
            return key
    key = new_key()
    with contextlib.suppress(OSError):
        write_atomically(kept, key)
    return key


def new_key() -> str:
    """A private key and its self-signed certificate, as PEM. It is valid whatever a node's clock says."""
    from datetime import datetime

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives import serialization as formats
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "gpuherd")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime(1970, 1, 1))
        .not_valid_after(datetime(9999, 12, 31))
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(formats.Encoding.PEM, formats.PrivateFormat.PKCS8, formats.NoEncryption())
    return (private + certificate.public_bytes(formats.Encoding.PEM)).decode()
