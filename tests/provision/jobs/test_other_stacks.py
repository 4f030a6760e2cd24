"""`resume` and `job:` with a job of another stack."""

import contextlib
import json
from unittest import mock

import pytest

import gpuherd
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.provision.jobs import other_stacks
from tests.hosts import use_hosts
from tests.slurm import Slurm

COUNTING = """
vars: {FAIL: "yes"}
leave: [big]
run: |
  echo "$ATTEMPT $(cat note) $(cat "$DATA")" >> "$OUTPUT_DIR/trail"
  echo "$ATTEMPT" >> "$OUTPUT_DIR/big"
  case $ATTEMPT in 1) touch scratch ;; 2) rm scratch ;; 3) test ! -e scratch ;; esac
  cat "$OUTPUT_DIR/big"
  [ $FAIL = no ]
"""


@pytest.fixture(params=["ssh", "slurm"])
def campus(request, project, hosts):
    """The backend of the project's selected stack, which is up."""
    if request.param == "ssh":
        use_hosts(project, hosts.sshd("lab").entry("lab"), "lab")
        yield request.param
        return
    with contextlib.closing(Slurm(hosts)) as slurm:
        slurm.use(project)
        yield request.param


@pytest.mark.heavy
def test_a_run_moves_from_the_campus_to_local_nodes_and_back_and_feeds_a_job_there(project, campus, monkeypatch):
    project.pulumi("stack", "init", "cloud", "--no-select")
    project.pulumi("up", "--yes", "--skip-preview", "--stack=cloud", "--config=backend=local")
    folder = project.workload("count", COUNTING, {"note": "first"})
    (data := project.root / "data").write_text("rows")
    job = project.detach(folder, f"--input=DATA={data}", "--name=study")
    project.fab("wait", status=1)
    (folder / "note").write_text("edited")
    run = project.folder / "runs" / job
    trail = run / "node0/outputs/trail"

    reader = project.workload("read", 'run: cat "$A/trail" "$A/big"')
    project.enter(monkeypatch)
    with mock.patch.object(other_stacks, "_search", wraps=other_stacks._search) as search:
        unfinished = pytest.raises(HerdError, match=f"fab resume --job {job} --stack test")
        with gpuherd.connect(project.folder, "cloud") as cloud, unfinished:
            cloud.deploy(reader, input={"A": f"job:{job}"})
    assert search.call_count == 1
    assert "There is no job 'nonsense'" in project.refused("fab", "resume", "--job=nonsense", "--stack=cloud")
    assert "1\n2\n" in project.fab("resume", f"--job={job[-4:]}", "--stack=cloud", status=1).stdout
    assert trail.read_text() == "1 first rows\n2 first rows\n"

    # The stack that it has left neither fetches over the newer results nor runs it a second time.
    project.fab("fetch", "--all")
    assert "gone on in the stack cloud" in project.fab("resume", "--name=study").text
    assert trail.read_text() == "1 first rows\n2 first rows\n" and project.json("jobs")[0]["fetched"]
    assert " moved " in project.fab("jobs").stdout

    assert "1\n2\n3\n" in project.fab("resume", f"--job={job}", "--set=FAIL=no").stdout
    record = json.loads((run / "job.json").read_text())
    assert (record["state"], record["backend"], len(record["attempts"])) == ("succeeded", campus, 3)

    # The other stack still has the failed turn, and the campus's is destroyed.
    project.destroy()
    read = project.fab("deploy", reader, "--input=A=job:study", "--stack=cloud").stdout
    assert "1 first rows\n2 first rows\n3 first rows\n1\n2\n3\n" in read


def test_a_sweep_s_name_stands_for_none_of_its_runs(cluster):
    folder = cluster.workload("swept", 'vars: {N: 0, A: }\nrun: echo $N > "$OUTPUT_DIR/n"')
    cluster.fab("deploy", folder, "--sweep=N=1,2", "--name=grid-of-two")
    said = cluster.refused("fab", "deploy", folder, "--input=A=job:grid-of-two")
    assert "is a sweep" in said and "fab compare --name grid-of-two" in said
