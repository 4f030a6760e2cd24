"""run, ssh, ssh-config, doctor and clean, on two real local nodes."""

import shutil
from pathlib import Path

from gpuherd.provision.operations.doctor import judge


def test_run_keeps_the_streams_apart_and_exits_with_the_first_failure(cluster):
    done = cluster.fab("run", "printf 'out %s' $NODE_RANK; echo err >&2; exit $((NODE_RANK * 4))", status=4)
    assert sorted(done.stdout.splitlines()) == ["node0 | out 0", "node1 | out 1"]
    assert sorted(done.stderr.splitlines()) == ["node0 | err", "node1 | err"]


def test_ssh_opens_a_shell_in_the_nodes_home(cluster):
    home = cluster.inventory()["nodes"][1]["id"] + "/home"
    assert cluster.fab("ssh", "--node", "node1", input="pwd; exit 6\n", status=6).stdout.endswith(f"{home}\n")


def test_with_ssh_config_plain_ssh_and_scp_reach_nodes_by_name(cluster, tmp_path):
    (tmp_path / "config").write_text(cluster.fab("ssh-config").stdout)
    home = cluster.run("ssh", "-F", tmp_path / "config", "node1", "printenv HOME").stdout.strip()
    assert home == cluster.inventory()["nodes"][1]["id"] + "/home"
    cluster.run("scp", "-F", tmp_path / "config", tmp_path / "config", f"test-node0:{tmp_path}/copy")
    assert (tmp_path / "copy").read_text() == (tmp_path / "config").read_text()


def test_doctor_reports_every_node(cluster):
    names = {check["name"] for check in cluster.json("doctor")}
    assert {f"{node} {what}" for node in ("node0", "node1") for what in ("cores", "memory", "disk")} <= names


def test_doctor_warns_of_a_small_machine_and_not_of_one_sold_as_16_gb():
    def warned(cores, memory, card):
        gpus = [{"number": 0, "name": "card", "driver": "595.1", "memory_mib": card}]
        facts = {"cores": cores, "memory_bytes": memory, "disk_free_bytes": 1e11, "nvcc": None, "cuda": "13.2"}
        return [check.name for check in judge("n", {**facts, "gpus": gpus}) if check.status != "ok"]

    assert warned(2, 8e9, 4096) == ["n GPU 0", "n cores", "n memory"]
    assert warned(4, 16.1e9, 6144) == warned(4, 16.1e9, None) == []


def test_clean_frees_what_can_be_had_again_and_keeps_unfetched_results(project):
    project.up(backend="local")
    root = Path(project.inventory()["nodes"][0]["work_dir"])
    folder = project.workload("w", 'run: echo x > "$OUTPUT_DIR/big"; echo y > "$CACHE_DIR/kept"')
    project.fab("deploy", folder)
    fetched, unfetched = project.last_run().name, project.detach(folder)
    project.fab("logs", "--follow")
    assert "fab fetch --all" in project.fab("clean").stdout
    assert [path.parts[-3] for path in root.glob("jobs/*/outputs/big")] == [unfetched]
    question = project.refused("fab", "clean", "--unfetched")
    assert "In the stack test," in question and unfetched in question and any(root.glob("jobs/*/outputs/big"))
    project.fab("fetch", "--all")
    assert "fab clean --cache" in project.fab("clean").stdout
    assert [*root.glob("jobs/*/outputs/*"), *root.glob("blobs/*"), *root.glob("work/*")] == []
    assert all((project.folder / "runs" / job / "node0/outputs/big").exists() for job in (fetched, unfetched))
    project.fab("clean", "--cache")
    assert not (root / "cache/kept").exists()
    project.fab("deploy", folder)
    assert list(project.states().values()) == ["succeeded"] * 3
    project.fab("wait", "--job", project.detach(folder))
    shutil.rmtree(project.last_run())
    project.fab("clean", "--unfetched", input="y\n")
    assert not any(root.glob("jobs/*/outputs/big"))
