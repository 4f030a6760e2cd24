"""Every save comes home, and nothing that was not wanted."""

import stat

from gpuherd.agent.jobs import result_frames, results
from gpuherd.provision.progress import Meter
from gpuherd.provision.results import receiver

SAVES = """\
nodes: 1
retries: 1
run: |
  [ $ATTEMPT = 1 ] || exec cat ../results/model ../../far .cache/features latest
  test ! -e ../results
  mkdir -p ../results .cache __pycache__; touch __pycache__/a.pyc
  echo model > ../results/model; echo far > ../../far; echo features > .cache/features; ln -s ../results/model latest
  chmod 400 .cache/features; chmod 750 ../results/model
  exit 1
"""


def files(folder):
    return {path for path in results.files_in(folder, "") if path.startswith(("outputs/", "files/", "by-hand/"))}


def test_what_is_saved_beside_the_folder_or_in_a_cache_is_the_jobs_own_and_keeps_its_mode(cluster):
    folder = cluster.workload("saves", SAVES)
    for _ in range(2):
        assert cluster.fab("deploy", folder).stdout.split()[-4:] == ["model", "far", "features", "model"]
    home = cluster.last_run() / "node0"
    names = [".above/results/model", ".cache/features", ".above/.above/far", "latest"]
    assert files(home) == {f"files/{name}" for name in names} and (home / "files/latest").read_text() == "model\n"
    assert [stat.S_IMODE((home / "files" / name).stat().st_mode) for name in names[:2]] == [0o750, 0o400]


def test_work_in_an_ended_jobs_shell_is_there_the_next_time_and_comes_home_beside_the_jobs_own(cluster):
    script = 'echo job | tee beside untouched "$OUTPUT_DIR/model" "$OUTPUT_DIR/untouched"; false'
    cluster.fab("deploy", cluster.workload("by-hand", f"nodes: 1\nrun: {script}"), status=1)
    home, shell = cluster.last_run() / "node0", ("ssh", "--job", cluster.last_run().name)
    cluster.fab(*shell, input='echo hand | tee -a beside "$OUTPUT_DIR/model"; exit 3\n', status=3)
    assert not cluster.json("jobs")[-1]["fetched"]
    assert cluster.fab(*shell, input='cat beside "$OUTPUT_DIR/model"\n').stdout.split()[-4:] == ["job", "hand"] * 2
    cluster.fab("fetch")
    assert {path for path in files(home) if "by-hand" in path} == {"by-hand/files/beside", "by-hand/outputs/model"}
    assert [(home / top / "outputs/model").read_text() for top in ("", "by-hand")] == ["job\n", "job\nhand\n"]


def test_what_is_left_or_not_read_stays_until_it_is_asked_for(cluster):
    script = """cd "$OUTPUT_DIR"; echo '{"loss": 1}' > metrics.json; echo 1 > best.pt; echo 2 > last.pt; touch notes"""
    job = cluster.detach(cluster.workload("leaves", f"nodes: 1\nleave: ['*.pt']\nrun: |\n  {script}"))
    home = cluster.folder / "runs" / job / "node0"
    cluster.fab("logs", "--follow", "--job", job)
    cluster.fab("compare", "--job", job)
    assert files(home) == {"outputs/metrics.json"} and not cluster.json("jobs")[-1]["fetched"]
    cluster.fab("fetch", "--job", job)
    assert files(home) == {"outputs/metrics.json", "outputs/notes"} and "yes, 2 left (4 " in cluster.fab("jobs").stdout
    assert "No result fits 'bets.pt'" in cluster.refused("fab", "fetch", "--only", "best.pt", "--only", "bets.pt")
    listed = cluster.json("jobs")[-1]
    assert (listed["fetched"], listed["left_behind"]) == (True, {"files": 1, "bytes": 2})
    assert (home / "outputs/best.pt").exists() and not (home / "outputs/last.pt").exists()


def test_a_fetch_keeps_the_last_finished_version_of_a_file_that_it_replaces(tmp_path):
    (node := tmp_path / "node").mkdir()
    home = tmp_path / "runs/job/node0"

    def fetch():
        def source(put, have, begun):
            result_frames.send(put, results.files_in(node, "outputs/"), have, begun, live=True)

        assert receiver.receive(home, source, Meter(""), keep_previous=True) == {}

    (node / "model").write_text("whole")
    fetch()
    with (node / "model").open("wb", 0) as file:
        for piece in (b"ha", b"lf"):
            file.write(piece)
            fetch()
    assert [(home / top / "outputs/model").read_text() for top in ("", "previous")] == ["half", "whole"]
