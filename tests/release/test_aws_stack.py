"""Today's code takes over an AWS stack that a release made, on the pretend AWS."""

import base64
import io
import json
import re
import sys
import zipfile
from types import SimpleNamespace

import pytest
import yaml

from gpuherd.agent.store.mirror import Mirror
from gpuherd.agent.system import disk
from gpuherd.core.backends.aws.backend import AwsBackend
from gpuherd.core.backends.interface import backend_for
from gpuherd.core.inventory import Inventory
from gpuherd.core.spec import ClusterSpec
from tests.faults.test_parsers import REQUEST, STATE
from tests.rehearsal.fixtures import instances, leftovers
from tests.release.releases import key_paths


def nodes(cloud):
    """Changes when a node is replaced or restarted, or its user data is."""

    def user_data(identifier):
        reply = cloud.client("ec2").describe_instance_attribute(InstanceId=identifier, Attribute="userData")
        return base64.b64decode(reply["UserData"]["Value"]).decode()

    return {
        name: {"id": each["InstanceId"], "launched": each["LaunchTime"], "user_data": user_data(each["InstanceId"])}
        for name, each in instances(cloud).items()
    }


def download(cloud, store, folder):
    bucket, _, prefix = store.removeprefix("s3://").partition("/")
    for item in cloud.client("s3").list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/")["Contents"]:
        path = folder / item["Key"].removeprefix(f"{prefix}/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(cloud.client("s3").get_object(Bucket=bucket, Key=item["Key"])["Body"].read())
    return folder


def mirrored_job(store, cluster, root):
    """No node of a rehearsal runs a job, so this puts one in the store. Returns its id."""
    job = "20261201-120000-train-ab12"
    folder = root / "node" / "jobs" / job
    (folder / "outputs").mkdir(parents=True)
    (folder / "outputs" / "model.txt").write_text("weights")
    about = {**REQUEST["about"], "id": job, "cluster": cluster, "backend": "aws"}
    disk.write_json(folder / "request.json", {**REQUEST, "about": about})
    disk.write_json(folder / "state.json", {**STATE, "version": 1, "exit_code": 0})
    assert Mirror(store, root / "node", "node0", "machine", {}).copy()
    return job


def upgrade_advice(inventory):
    """The commands that `fab doctor` gives for it, before it asks any node."""
    checks = AwsBackend.preflight(
        SimpleNamespace(aws_profile=lambda: None), ClusterSpec.from_config({}), Inventory.from_output(inventory)
    )
    return [check.remedy.partition("run: ")[2] for check in checks if check.name == "upgrade"]


def agent_in(archive):
    with zipfile.ZipFile(io.BytesIO(archive.read_bytes())) as opened:
        return {name.removeprefix("gpuherd_agent/"): opened.read(name) for name in opened.namelist()}


@pytest.mark.heavy
@pytest.mark.checkpoints
def test_no_node_is_replaced_and_its_user_data_can_boot_today_s_agent(aws_project, cloud, release, tmp_path):
    project = aws_project
    with release.driving(project):
        release.init(project)
        project.up(nodes=2)
        inventory, quota_keys = project.inventory(), key_paths(project.json("quota"))
    before, first = nodes(cloud), download(cloud, inventory["store"], tmp_path / "released store")
    assert len(before) == 2 and agent_in(first / "config/agent.zip") == release.agent()

    assert upgrade_advice(inventory) == ["pulumi up && fab stop --force && fab start"]

    project.configure(budget=50)
    steps = json.loads(project.pulumi("preview", "--json", "--show-sames").stdout)["steps"]
    planned = [step["op"] for step in steps if "aws:ec2/instance:Instance::" in step["urn"] and step["op"] != "refresh"]
    assert len(planned) == 2 and set(planned) <= {"same", "update"}
    project.pulumi("up", "--yes", "--skip-preview")
    assert nodes(cloud) == before and not upgrade_advice(project.inventory())
    assert key_paths(inventory) <= key_paths(project.inventory()) and quota_keys <= key_paths(project.json("quota"))
    store = download(cloud, inventory["store"], tmp_path / "store")
    old, new = (json.loads((folder / "config/cluster.json").read_text()) for folder in (first, store))
    assert old.items() <= new.items()

    # At its next boot a node downloads the agent with the script in its user data, and runs what its units name.
    files = {each["path"]: each["content"] for each in yaml.safe_load(before["node0"]["user_data"])["write_files"]}
    units = "".join(text for path, text in files.items() if path.endswith(".service"))
    (fetch_agent,) = [text for path, text in files.items() if path.endswith("/fetch_agent.py")]
    node = dict(re.findall(r"\b(GPUHERD_\w+)=(\S+)", units))
    node["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = cloud.metadata_url(before["node0"]["id"])
    archive = tmp_path / "agent.zip"
    project.run(sys.executable, "-ISc", fetch_agent, archive, env=node)
    assert archive.read_bytes() == (store / "config/agent.zip").read_bytes()
    programs = re.findall(r"-m gpuherd_agent\.(\w+)", units)
    assert len(programs) == 2
    assert all(b'if __name__ == "__main__":' in agent_in(archive)[f"{name}.py"] for name in programs)
    script = f"import sys; sys.path.insert(0, sys.argv[1]); from gpuherd_agent import {', '.join(programs)}"
    power_off = project.run(sys.executable, "-ISc", f"{script}; print(guard_ec2.POWER_OFF)", archive).stdout.strip()
    assert f'"$$EXIT_STATUS" = {power_off} ' in units


@pytest.mark.heavy
@pytest.mark.checkpoints
def test_a_spot_cluster_can_be_fetched_from_and_destroyed(aws_project, cloud, release):
    project = aws_project
    with release.driving(project):
        release.init(project)
        project.up(spot="true")
    before, inventory = nodes(cloud), Inventory.from_output(project.inventory())
    assert upgrade_advice(project.inventory()) == ["fab down && fab up"]
    backend = backend_for(inventory)
    assert [(each.node.id, each.state) for each in backend.live_nodes()] == [(before["node0"]["id"], "running")]
    job = mirrored_job(backend.store(), inventory.cluster, project.root)
    cloud.reclaim(before["node0"]["id"])
    project.fab("down", "--yes")
    assert (project.folder / "runs" / job / "node0/outputs/model.txt").read_text() == "weights"
    assert leftovers(cloud).keys() <= {"objects"}
