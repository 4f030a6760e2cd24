"""Fetching uv where there is no pip, and carrying pip's settings over to it."""

import hashlib
import platform
import tarfile

import pytest

from gpuherd.agent.environments.installers import Installers
from gpuherd.agent.protocol.errors import HerdError


def test_uv_from_a_release_is_used_only_if_its_checksum_matches(tmp_path, monkeypatch):
    name = f"uv-{platform.machine()}-unknown-linux-musl"
    (tmp_path / "program").write_text("#!/bin/sh\necho fetched")
    with tarfile.open(archive := tmp_path / f"{name}.tar.gz", "w:gz") as packing:
        packing.add(tmp_path / "program", f"{name}/uv")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("GPUHERD_UV_RELEASE", tmp_path.as_uri())
    monkeypatch.setattr("sys.executable", "/bin/false")
    tools = Installers(tmp_path / "node")
    (tmp_path / f"{name}.tar.gz.sha256").write_text(f"{'0' * 64} *{name}.tar.gz")
    with pytest.raises(HerdError, match="checksum"):
        tools.uv()
    (tmp_path / f"{name}.tar.gz.sha256").write_text(
        f"{hashlib.sha256(archive.read_bytes()).hexdigest()} *{name}.tar.gz"
    )
    assert tools.run(tools.uv(), quiet=True) == "fetched\n"


def test_a_mirror_that_is_named_for_pip_reaches_uv(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text("[global]\nindex-url = https://mirror.example/simple\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PIP_FIND_LINKS", f"{tmp_path} {tmp_path}/absent")
    for name in ("PIP_INDEX_URL", "UV_INDEX_URL", "UV_FIND_LINKS"):
        monkeypatch.delenv(name, raising=False)
    variables = Installers(tmp_path).variables
    assert (variables["UV_INDEX_URL"], variables["UV_FIND_LINKS"]) == ("https://mirror.example/simple", str(tmp_path))


def test_an_old_uv_is_passed_over_and_a_company_certificate_is_trusted_on_the_second_try(tmp_path, monkeypatch):
    (tmp_path / "uv").write_text('#!/bin/sh\n[ "$1$UV_SYSTEM_CERTS" ] && echo uv 0.6.17 || ! echo UnknownIssuer')
    (tmp_path / "uv").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("UV_SYSTEM_CERTS", raising=False)
    tools = Installers(tmp_path / "node")
    tools.folder.mkdir(parents=True)
    (tools.folder / "uv.done").touch()
    assert tools.uv() == str(tools.folder / "uv/bin/uv")
    assert tools.run("uv", quiet=True) == "uv 0.6.17\n"
