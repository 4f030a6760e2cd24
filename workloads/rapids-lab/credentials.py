"""Whoever Dask lets in can run code. So every connection is TLS, and both ends must hold the job's key."""

import hashlib
import os
import secrets
from datetime import datetime
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

SHORTEST_SECRET = 16


def job_secret(nodes: int) -> str:
    if nodes == 1:
        return secrets.token_hex()
    secret = os.environ.get("JOB_SECRET", "")
    if len(secret) < SHORTEST_SECRET:
        raise SystemExit(f"Give every node the same JOB_SECRET, of {SHORTEST_SECRET} or more random characters.")
    return secret


def dask_settings(secret: str) -> dict[str, Any]:
    """The key and its certificate follow from the secret alone, so the nodes need not send them to each other."""
    key = Ed25519PrivateKey.from_private_bytes(hashlib.sha256(secret.encode()).digest())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "rapids-lab")])
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=datetime(2000, 1, 1),
        not_valid_after=datetime(2100, 1, 1),
    )
    certificate = builder.sign(key, None).public_bytes(Encoding.PEM).decode()
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    settings: dict[str, Any] = {
        "distributed.comm.require-encryption": True,
        "distributed.comm.tls.ca-file": certificate,
        # The status pages ask for no key.
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
    }
    for role in "scheduler", "worker", "client":
        settings[f"distributed.comm.tls.{role}.cert"] = certificate
        settings[f"distributed.comm.tls.{role}.key"] = private
    return settings


def as_variables(settings: dict[str, Any]) -> dict[str, str]:
    """For a worker's environment. Every account could read its command line."""
    return {
        "DASK_" + name.upper().replace(".", "__").replace("-", "_"): repr(value) for name, value in settings.items()
    }
