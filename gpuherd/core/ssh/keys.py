"""SSH keys. The private half of a key is only ever a file on the caller's machine."""

import contextlib
import os
from pathlib import Path

from gpuherd.core.home import home_folder, write_atomically


def ensure_key(path: Path) -> str:
    """Make an ed25519 key at `path` unless there is one, and return its public half."""
    from cryptography.hazmat.primitives import serialization as formats
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    if not path.exists():
        private = Ed25519PrivateKey.generate().private_bytes(
            formats.Encoding.PEM, formats.PrivateFormat.OpenSSH, formats.NoEncryption()
        )
        draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
        write_atomically(draft, private.decode())
        with contextlib.suppress(FileExistsError):  # A link cannot overwrite a key made at the same moment.
            os.link(draft, path)
        draft.unlink()
    public = formats.load_ssh_private_key(path.read_bytes(), password=None).public_key()
    return public.public_bytes(formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH).decode()


def client_key_path() -> Path:
    """The key with which this machine logs in to `aws` and `local` nodes."""
    return home_folder("keys") / "id_ed25519"


def client_public_key() -> str:
    return ensure_key(client_key_path())
