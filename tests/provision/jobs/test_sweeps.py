"""Sweeps and concurrent jobs as a user runs them: on two local nodes that share four pretended cards."""

import itertools
import json
import os
import pty
import signal
from collections import Counter

import pytest

import gpuherd
from gpuherd.core.ssh import multiplexing
from tests.hooks import Hook
from tests.rig import Project, mentioning, until

# A job waits until its gate exists, so that no test depends on timing.
GATED = """
cpus: 0
vars: {GATE: , LR: 0, SEED: 0}
run: |
  echo "$CUDA_VISIBLE_DEVICES $MASTER_PORT $PWD $OMP_NUM_THREADS" > "$GATE.$JOB_ID"
  echo "$JOB_ID" > mine
  until [ -e "$GATE" ]; do sleep 0.05; done
  [ "$(cat mine)" = "$JOB_ID" ]
  echo "{\\"loss\\": $LR$SEED}" > "$OUTPUT_DIR/metrics.json"
"""


@pytest.fixture(scope="module")
def herd(tmp_path_factory):
    made = Project(tmp_path_factory.mktemp("sweeps"))
    made.pretend_gpus(4)
    with Hook() as made.hook:
        try:
            made.up(backend="local", nodes=2, hourlyUsd=360, budget=1000, notify=made.hook.url)
            yield made
        finally:
            made.close()


@pytest.fixture
def api(herd, monkeypatch):
    herd.enter(monkeypatch)
    with gpuherd.connect(herd.folder) as cluster:
        yield cluster
        cluster.cancel(cluster.jobs())


def began(gate):
    """By job id, what each job that has begun was given."""
    found = {path.suffix[1:]: path.read_text().rstrip("\n").split(" ") for path in gate.parent.glob(f"{gate.name}.*")}
    return {job: words for job, words in found.items() if len(words) > 1}


def states(api, name):
    return [job.record["state"] for job in api.jobs(name)]


def test_a_sweep_fills_the_cards_and_ends_with_its_ranking(herd, tmp_path):
    gate, folder = tmp_path / "gate", herd.workload("gated", GATED)
    client = herd.spawn(
        "fab", "deploy", folder, "--sweep=LR=3,1,2", "--sweep=SEED=1,2", "--name=lr", f"--set=GATE={gate}"
    )
    until(lambda: len(began(gate)) == 4)
    assert [job["state"] for job in herd.json("jobs", "--name", "lr")] == ["running"] * 4 + ["queued"] * 2
    given = began(gate).values()
    assert sorted(words[0] for words in given) == ["0", "1", "2", "3"]
    assert len({words[1] for words in given}) == len({" ".join(words[2:-1]) for words in given}) == 4
    assert {words[-1] for words in given} == {"1"}
    assert herd.fab("status").text.count("(gated) is running") == 4
    gate.touch()
    said = client.communicate()[0]
    assert client.returncode == 0, said
    assert "6 jobs, 4 at a time" in said
    assert "6 succeeded" in said

    ranked = herd.json("compare", "--name", "lr")
    assert [job["value"] for job in ranked["jobs"]] == [11, 12, 21, 22, 31, 32]
    assert {each["vars"]["LR"]: each["mean"] for each in ranked["seeds"]} == {"1": 11.5, "2": 21.5, "3": 31.5}
    jobs = [json.loads((herd.folder / "runs" / job["id"] / "job.json").read_text()) for job in ranked["jobs"]]
    assert {job["nodes"][0] for job in jobs} == {"node0", "node1"}
    assert all((herd.folder / "runs" / job["id"] / "node0/files/mine").read_text() == f"{job['id']}\n" for job in jobs)
    assert sum(job["hourly_usd"] for job in jobs if job["id"][-1] in "1234") == pytest.approx(720)
    cost = herd.json("cost")
    assert sum(job["cost_usd"] for job in cost["jobs"]) + cost["idle_usd"] == pytest.approx(cost["spent_usd"])
    assert cost["idle_usd"] > 0

    until(lambda: [event for event in herd.hook.events if event["name"] == "lr"])
    (event,) = [event for event in herd.hook.events if event["name"] == "lr"]
    assert (event["event"], event["state"]) == ("sweep", "succeeded")


def test_a_terminal_gets_a_live_table_in_place_of_logs(herd):
    folder = herd.workload("loud", "cpus: 0\nrun: echo NOISE $N")
    screen, terminal = pty.openpty()
    herd.env["TERM"] = "xterm"
    client = herd.spawn("fab", "deploy", folder, "--sweep", "N=[red]a,b", stdout=terminal, stderr=terminal)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, pytest.raises(OSError, match="Input/output"):
        while True:
            shown += file.read(4096)
    assert client.wait() == 0, shown
    assert b"Values" in shown
    assert b"N=[red]a" in shown
    assert b"NOISE" not in shown


def test_what_can_never_start_is_refused_with_what_would_fit(herd):
    before = herd.states()
    said = herd.refused("fab", "deploy", herd.workload("gated", GATED), "--gpus", 5)
    assert "it needs 5 GPUs" in said
    assert "is 4 GPUs" in said
    assert "No job is named 'nope'" in herd.refused("fab", "wait", "--name", "nope")
    assert herd.states() == before


def test_shares_meet_on_one_card_and_running_out_of_memory_names_the_neighbours(herd, api, tmp_path):
    gate, folder = tmp_path / "gate", herd.workload("gated", GATED)
    neighbour = api.deploy(folder, set={"GATE": gate}, gpus=0.5)
    until(lambda: began(gate))
    done = herd.fab("deploy", folder, "--gpus=0.5", "--command", "echo CUDA out of memory; exit 3", status=3)
    assert "booked, not enforced" in done.text
    assert f"It shared the card with {neighbour.id}" in done.text


def test_first_come_first_served_also_between_concurrent_and_exclusive_jobs(herd, api, tmp_path):
    folder, gates = herd.workload("gated", GATED), {name: tmp_path / name for name in ("a", "large", "b", "alone", "c")}
    for name, gpus in zip(gates, (1, 4, 1, "", 0), strict=True):
        api.deploy(folder, set={"GATE": gates[name], "LR": 1}, gpus=gpus, name="order")
    for turn, gate in enumerate(gates.values()):
        until(lambda gate=gate: began(gate))
        assert [bool(began(each)) for each in gates.values()] == [True] * (turn + 1) + [False] * (4 - turn)
        gate.touch()
    assert api.jobs("order").wait() == 0


def test_a_concurrent_job_spans_nodes_and_has_its_first_in_node0(herd):
    folder = herd.workload("wide", 'cpus: 0\nrun: echo "$NODE_RANK/$NUM_NODES $GPUS_PER_NODE" $(cat "$DATA")')
    (data := herd.root / "data.txt").write_text("text")
    herd.fab("deploy", folder, "--nodes", 2, "--input", f"DATA={data}")
    assert (herd.log("node0"), herd.log("node1")) == ("0/2 2 text\n", "1/2 2 text\n")


def test_a_job_on_the_second_node_can_be_read_entered_and_built_upon(herd, api, tmp_path):
    folder = herd.workload("gated", GATED)
    api.deploy(folder, set={"GATE": tmp_path / "never"}, gpus=1)
    second = api.deploy(folder, command='echo made | tee "$OUTPUT_DIR/model"', gpus=1)
    after = api.deploy(folder, command='cat "$MODEL"', input={"MODEL": f"job:{second.id}/model"}, gpus=1)
    assert (after.wait(), after.logs()) == (0, "made\n")
    assert (second.refresh()["nodes"], second.logs()) == (["node1"], "made\n")
    assert (second.fetch() / "node0/outputs/model").read_text() == "made\n"
    assert "made" in herd.fab("ssh", "--job", second.id, input='cat "$OUTPUT_DIR/model"\n').stdout


def test_one_failure_ends_no_other_and_resume_runs_only_what_did_not_succeed(herd, tmp_path):
    script = f"echo $N >> {tmp_path}/ran; echo bad luck; [ $N != 2 ] || [ $ATTEMPT = 2 ]"
    folder = herd.workload("flaky", f"cpus: 0\nrun: {script}")
    said = herd.fab("deploy", folder, "--sweep", "N=1,2,3", "--name", "flaky", status=1).text
    assert "Its last line: bad luck" in said
    assert "fab resume --name flaky" in said
    herd.fab("resume", "--name", "flaky")
    assert sorted((tmp_path / "ran").read_text().split()) == ["1", "2", "2", "3"]
    assert {job["state"] for job in herd.json("jobs", "--name", "flaky")} == {"succeeded"}


def test_when_the_first_runs_fail_alike_the_rest_are_held_until_the_code_is_mended(herd):
    folder = herd.workload("typo", "gpus: 4\ncpus: 0\nrun: bash train.sh $N", {"train.sh": "pyhton train.py"})
    said = herd.fab("deploy", folder, "--sweep", "N=1,2,3,4,5", "--name", "typo", status=127).text
    assert "3 failed, 2 held" in said
    assert "pyhton: command not found" in said
    assert "fab resume --name typo --code FOLDER" in said
    (folder / "train.sh").write_text('echo "mended $1"')
    herd.fab("resume", "--name", "typo", "--code", folder)
    logs = [herd.folder / "runs" / job["id"] / "node0/log.txt" for job in herd.json("jobs", "--name", "typo")]
    assert [log.read_text().splitlines()[-1] for log in logs] == [f"mended {n}" for n in range(1, 6)]


def test_cancelling_a_sweep_starts_none_of_its_waiting_jobs(herd, api, tmp_path):
    gate = tmp_path / "gate"
    sweep = api.deploy(herd.workload("gated", GATED), set={"GATE": gate, "LR": 1}, sweep={"SEED": range(9)}, gpus=2)
    until(lambda: len(began(gate)) == 2)
    herd.fab("cancel", "--name", sweep.name)
    assert (states(api, sweep.name), len(began(gate))) == (["cancelled"] * 9, 2)
    gate.touch()
    assert api.resume(sweep.name).wait() == 0
    assert [json.loads((each / "node0/outputs/metrics.json").read_text())["loss"] for each in sweep.fetch()] == [
        *range(10, 19)
    ]


LEARNS = """
gpus: 4
cpus: 0
metrics: {val_loss: 'val_loss (\\S+)'}
run: |
  trap 'echo saved > "$OUTPUT_DIR/checkpoint"; exit 143' TERM
  for step in $(seq 16); do
    echo "val_loss $FLOOR.$((50 - step))"
    while [ $FLOOR$step$ATTEMPT = 961 ]; do sleep 0.05; done
  done
"""


def test_stop_early_ends_a_run_that_is_behind_with_no_client_and_it_can_be_resumed(herd, api):
    sweep = api.deploy(herd.workload("learns", LEARNS), sweep={"FLOOR": [3, 1, 2, 9]}, stop_early="val_loss")
    assert [job.record["vars"]["FLOOR"] for job in sweep] == ["2", "3", "9", "1"]
    until(lambda: states(api, sweep.name) == ["succeeded", "succeeded", "cancelled", "succeeded"])
    said = herd.fab("wait", "--name", sweep.name).text
    assert "3 succeeded, 1 stopped early" in said
    assert "Stopping early saved about" in said
    assert sweep[2].refresh()["cause"] == "stopped-early"
    (charged,) = (line for line in herd.fab("cost").stdout.splitlines() if sweep[2].id in line)
    assert "learns, stopped early" in charged
    assert (sweep[2].fetch() / "node0/outputs/checkpoint").read_text() == "saved\n"
    assert sweep[2].resume().wait() == 0


def test_the_largest_sweep_is_projected_and_a_budget_that_will_not_last_is_named(herd):
    folder = herd.workload("long", "gpus: 4\nrun: sleep $((1 + 600 * (A + B)))\nvars: {A: , B: }")
    hundred = ",".join(map(str, range(100)))
    client = herd.spawn("fab", "deploy", folder, f"--sweep=A={hundred}", f"--sweep=B={hundred}", "--name=long")
    said = "".join(itertools.takewhile(lambda line: "the cap will stop the sweep" not in line, client.stdout))
    assert client.poll() is None, said
    client.send_signal(signal.SIGINT)
    assert "10,000 jobs, 1 at a time" in said
    assert "Projected total: " in said
    assert "fab cancel --name long" in client.communicate()[0]
    assert "Cancelling 9,999 jobs" in herd.fab("cancel", "--name", "long").text
    assert Counter(job["state"] for job in herd.json("jobs", "--name", "long")) == {"succeeded": 1, "cancelled": 9999}


def test_on_a_host_of_ones_own_a_sweep_shares_an_environment_and_leaves_no_process(lab, hosts):
    host = hosts.sshd("lab")
    project = lab(host.entry("lab"))
    folder = project.workload("w", "cpus: 0\nrun: echo $N", {"requirements.txt": "# none\n"})
    project.fab("deploy", folder, "--sweep=N=a,b,c")
    runs = sorted(project.folder.glob("runs/20*/node0"))
    assert [(run / "log.txt").read_text() for run in runs] == ["a\n", "b\n", "c\n"]
    assert sum("Building the environment" in (run / "setup.txt").read_text() for run in runs) == 1
    multiplexing.end_all(project.inventory()["cluster"])  # As five minutes later.
    until(lambda: not any("gpuherd" in line for line in mentioning(str(host.home)).values()))
