import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gpuherd.agent.protocol import store_keys
from gpuherd.core.ssh.agent_bundle import bundle
from gpuherd.infra.aws.user_data import user_data

TEXT = user_data("s3://bucket/own-1", "us-east-1", "ubuntu", "node0")
FILES = {Path(file["path"]).name: file["content"] for file in yaml.safe_load(TEXT)["write_files"]}


def test_it_fits_in_16_kb():
    assert len(TEXT.encode()) < 16 * 1024


def test_it_has_not_changed():
    """Nodes that are up keep the bootstrap that they were launched with, so every later agent must suit this one."""
    assert hashlib.sha256(repr(yaml.safe_load(TEXT)).encode()).hexdigest()[:16] == "c04414f1de18e3ee"


def test_at_a_shutdown_the_guard_stops_before_what_it_and_the_jobs_need():
    """test_virtual_node.py shows what comes of it."""
    files = {file["path"]: file["content"] for file in yaml.safe_load(TEXT)["write_files"]}
    assert files["/etc/systemd/system/session-.scope.d/gpuherd.conf"] == "[Unit]\nBefore=gpuherd-guard.service\n"
    after = re.search(r"(?m)^After=(.*)", FILES["gpuherd-guard.service"])[1].split()
    assert {"network-online.target", "dbus.service", "docker.service"} <= set(after)


def test_the_units_commands_fetch_the_agent_and_fall_back_on_the_last_copy(cloud, tmp_path):
    """Only its commands run here, never the unit, which can power a machine off."""
    (tmp_path / "fetch_agent.py").write_text(FILES["fetch_agent.py"])
    unit = FILES["gpuherd.service"].replace("/opt/gpuherd", str(tmp_path)).replace("/usr/bin/python3", sys.executable)
    settings = dict(re.findall(r"(?m)^(\w+)=(.*)", unit))
    env = os.environ | dict(pair.split("=") for pair in settings["Environment"].split())

    def fetch():
        return subprocess.run(settings["ExecStartPre"].lstrip("-").split(), env=env, capture_output=True).returncode

    s3 = cloud.client("s3")
    s3.create_bucket(Bucket="bucket")
    s3.put_object(Bucket="bucket", Key=f"own-1/{store_keys.AGENT}", Body=(agent := bundle()))
    assert fetch() == 0
    s3.delete_object(Bucket="bucket", Key=f"own-1/{store_keys.AGENT}")
    assert fetch() != 0 and settings["ExecStartPre"].startswith("-")
    assert (tmp_path / "agent.zip").read_bytes() == agent
    module = settings["ExecStart"].split()[-1]
    subprocess.run([sys.executable, "-S", "-c", f"from {module} import main"], env=env, check=True)


@pytest.mark.parametrize("name", ["gpuherd.service", "gpuherd-guard.service"])
def test_systemd_finds_no_fault_in_the_units(tmp_path, name):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    unit = tmp_path / name
    unit.write_text(FILES[name].replace("/usr/bin/python3", sys.executable))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and name not in done.stderr, done.stderr


@pytest.mark.heavy
def test_it_passes_cloud_inits_schema(tmp_path):
    """cloud-init is unpacked and not installed: installed, it would configure this machine at its next boot."""
    if not shutil.which("apt-get"):
        pytest.skip("cloud-init is fetched with apt-get")
    (tmp_path / "lists" / "partial").mkdir(parents=True)
    apt = f"apt-get -qq -o Dir::State::Lists={tmp_path}/lists -o Dir::Cache={tmp_path}"
    packages = "cloud-init python3-configobj python3-six python3-jsonpatch python3-json-pointer"
    unpack = f'{apt} update && {apt} download {packages} && for deb in *.deb; do dpkg-deb -x "$deb" .; done'
    subprocess.run(unpack, shell=True, cwd=tmp_path, check=True)

    def schema(text):
        (tmp_path / "user-data").write_text(text)
        command = [sys.executable, "-m", "cloudinit.cmd.main", "schema", "--config-file", tmp_path / "user-data"]
        env = os.environ | {"PYTHONPATH": str(tmp_path / "usr/lib/python3/dist-packages")}
        return subprocess.run(command, env=env, capture_output=True, text=True)

    assert (done := schema(TEXT)).returncode == 0 and "Valid" in done.stdout, done.stderr
    assert "write_files" in (done := schema(TEXT.replace("- path:", "- paht:"))).stderr and done.returncode
