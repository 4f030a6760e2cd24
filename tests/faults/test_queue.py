"""The queue of concurrent jobs outlives stops and kills, and each of its runs happens exactly once.

FAULT_ROUNDS=100 pytest tests/faults/test_queue.py -m heavy runs more of the seeded kills.
"""

import collections
import fcntl
import os
import random
import signal
import threading
import time

import pytest

from gpuherd.agent.system import disk, processes
from tests.faults.lab import work_dir
from tests.rig import holding, mentioning, until

ONE_AT_A_TIME = f"cpus: {len(os.sched_getaffinity(0))}\n"
VICTIMS = ["scheduler", "worker", "scheduler and parent", "worker and parent", "supervisor", "sshd", "everything"]
FIRST, ROUNDS = int(os.environ.get("FAULT_FIRST", 0)), int(os.environ.get("FAULT_ROUNDS", len(VICTIMS)))


def states(lab):
    return [job["state"] for job in lab.ok("jobs").values()]


def witnessed(lab):
    return (lab.root / "witness").read_text().split() if (lab.root / "witness").exists() else []


def gated(lab):
    return f"echo $N >> '{lab.root}/witness'; until [ -e '{lab.root}/gate' ]; do sleep 0.05; done"


def holders(folder, pattern):
    """The processes that have such a file open, oldest first."""
    found = {processes.inspect(pid) for pid in holding(folder, pattern)} - {None}
    return sorted(found, key=lambda each: (each.started, each.pid))


def test_waiting_jobs_are_no_processes_and_go_on_after_a_stop(lab):
    lab.ok("sweep", gated(lab), 200, ONE_AT_A_TIME)
    until(lambda: witnessed(lab))
    assert len(mentioning(f"{lab.home}/")) < 25
    lab.ok("stop")
    assert states(lab) == ["interrupted", *["queued"] * 199]
    lab.ok("start")
    until(lambda: witnessed(lab) == ["0", "1"])
    lab.ok("down", True)
    assert collections.Counter(states(lab)).keys() <= {"interrupted", "cancelled"}


def test_the_cap_ends_the_running_job_and_keeps_the_rest(labs):
    lab = labs(hourly_usd=3600, budget=25)
    lab.ok("sweep", gated(lab), 3, ONE_AT_A_TIME)
    until(lambda: lab.ok("status")["nodes"][0]["state"] == "stopped")
    assert [(job["state"], job["cause"]) for job in lab.ok("jobs").values()] == [
        ("interrupted", "budget"),
        *[("queued", "paused")] * 2,
    ]
    assert witnessed(lab) == ["0"]


def test_a_job_waits_for_secrets_that_a_stop_has_wiped_and_no_disk_ever_has_them(lab, monkeypatch):
    monkeypatch.setenv("TOKEN", secret := "s3cret-of-the-sweep")
    lab.ok("sweep", f"[ ${{#TOKEN}} = {len(secret)} ]; {gated(lab)}", 3, f"secrets: [TOKEN]\n{ONE_AT_A_TIME}")
    until(lambda: witnessed(lab))
    lab.ok("stop")
    monkeypatch.delenv("TOKEN")
    assert "export TOKEN=" in lab.do("start").said
    last = [*lab.ok("jobs").values()][-1]
    assert (last["state"], last["cause"], witnessed(lab)) == ("queued", "secrets", ["0"])
    assert "TOKEN" in last["reason"]
    monkeypatch.setenv("TOKEN", secret)
    (lab.root / "gate").touch()
    assert lab.ok("resume_all") == 0
    assert states(lab) == ["succeeded"] * 3
    assert [path for path in lab.root.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()] == []


def test_a_sweep_whose_cluster_was_destroyed_goes_on_in_the_next(labs):
    lab = labs(nodes=2)
    lab.ok("sweep", gated(lab), 3, ONE_AT_A_TIME)
    until(lambda: witnessed(lab))
    lab.ok("down", True)
    (lab.root / "gate").touch()
    lab.ok("up")
    assert lab.ok("resume_all", "sweep") == 0
    assert (states(lab), sorted(witnessed(lab))) == (["succeeded"] * 3, ["0", "0", "1", "2"])


def test_a_node_without_work_idles_out_while_the_other_finishes(labs):
    lab = labs(nodes=2, idle_timeout=4)
    lab.ok("sweep", "while [ $N = 0 ]; do echo alive; sleep 0.1; done", 2, "cpus: 0")
    until(lambda: not mentioning(f"{lab.nodes[1].folder}/"))  # Asking it would keep it awake.
    assert [node["state"] for node in lab.ok("status")["nodes"]] == ["running", "stopped"]
    assert states(lab) == ["running", "succeeded"]


def test_a_torn_journal_and_a_damaged_batch_spoil_no_other_job(lab):
    lab.ok("sweep", gated(lab), 2, ONE_AT_A_TIME)
    lab.ok("sweep", "true", 2, ONE_AT_A_TIME)
    until(lambda: witnessed(lab))
    lab.ok("stop")
    first, second = sorted((work_dir(lab.nodes[0]) / "batches").glob("0*.json"))
    with first.with_suffix(".log").open("a") as journal:
        journal.write('{"job": "2026')
    second.write_text(second.read_text()[:100])
    (lab.root / "gate").touch()
    lab.ok("start")
    until(lambda: states(lab) == ["interrupted", "succeeded", "interrupted", "interrupted"])


def kill(victim, lab, dice):
    node = dice.choice(lab.nodes)
    if victim == "everything":  # As a reboot does.
        processes.kill_all(lambda: processes.family(None, mentioning(f"{node.folder}/")))
        return
    if victim == "sshd":
        found = [processes.inspect(pid) for pid, line in mentioning(f"{node.folder}/").items() if "sshd_config" in line]
    elif victim == "supervisor":
        found = holders(node.folder, "jobs/*/lock")
    else:
        found = holders(lab.home if "scheduler" in victim else node.folder, f"batches/{victim.split()[0]}.lock")
        found = found[0 if "parent" in victim else 1 : 2]
    processes.send(filter(None, found), signal.SIGKILL)


def test_a_job_that_loses_the_scheduler_while_it_gets_its_code_waits_for_the_next(labs):
    lab = labs(nodes=2)
    first, second = map(work_dir, lab.nodes)
    lab.ok("deploy", f"until [ -e '{lab.root}/gate' ]; do sleep 0.05; done", False)
    lab.ok("sweep", "true", 2, "cpus: 0")
    code = disk.read_json(max((first / "batches").glob("0*.json")))["request"]["code"]
    with disk.locked(second / "inputs" / f"{code}.pull"):
        (lab.root / "gate").touch()
        until(lambda: holders(second, f"{code}.pull")[1:])
        kill("scheduler and parent", lab, random.Random(0))
    until(lambda: any("fab start" in log.read_text() for log in second.glob("jobs/*/setup.txt")))
    lab.ok("start")
    until(lambda: not {"queued", "running"} & {*states(lab)})
    assert states(lab) == ["succeeded"] * 3


def test_a_start_waits_for_a_node_that_is_shutting_down_for_want_of_sshd(lab):
    node, root = lab.nodes[0], work_dir(lab.nodes[0])
    lab.ok("sweep", "true", 1, "cpus: 0")
    until(lambda: states(lab) == ["succeeded"])
    guard = node.guard()
    with disk.locked(root / "batches" / "start.lock") as held:  # Holds up the guard once it has found sshd gone.
        kill("sshd", lab, random.Random(0))
        until(lambda: guard.pid in holding(root, "batches/start.lock"))
        threading.Timer(1, fcntl.flock, [held, fcntl.LOCK_UN]).start()
        lab.ok("start")
    assert node.guard() not in (None, guard), "the old guard would turn away the next jobs, and leave none behind it"


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(FIRST, FIRST + ROUNDS))
def test_each_run_happens_exactly_once_whatever_is_killed(labs, seed):
    dice, victim, lab, count = random.Random(seed), VICTIMS[seed % len(VICTIMS)], labs(nodes=2), 10
    script = f"""echo $N.$ATTEMPT >> '{lab.root}/witness'; sleep 0.2; echo $N > "$OUTPUT_DIR/result" """
    lab.ok("sweep", script, count, f"cpus: {len(os.sched_getaffinity(0)) / 4}")
    for moment in (
        sorted(dice.sample(range(count), 2)) if victim in ("scheduler", "worker") else [dice.randrange(count)]
    ):
        until(lambda moment=moment: len(witnessed(lab)) >= moment)
        time.sleep(dice.uniform(0, 0.3))
        kill(victim, lab, dice)
    if victim not in ("scheduler", "worker", "supervisor"):
        lab.ok("start")
    until(lambda: not {"queued", "running"} & {*states(lab)})
    hit = {job["vars"]["N"]: job["reason"] for job in lab.ok("jobs").values() if job["state"] != "succeeded"}
    assert not hit or victim in ("supervisor", "everything")
    assert lab.ok("resume_all") == 0
    assert states(lab) == ["succeeded"] * count
    runs = collections.Counter(each.partition(".")[0] for each in witnessed(lab))
    assert len({*witnessed(lab)}) == len(witnessed(lab))
    assert {runs[str(n)] for n in range(count) if str(n) not in hit} <= {1}
    lab.ok("down")
    assert sorted(int(path.read_text()) for path in lab.runs.glob("20*/node0/outputs/result")) == [*range(count)]


@pytest.mark.heavy
@pytest.mark.parametrize("victim", ["scheduler", "worker"])
def test_jobs_on_two_nodes_outlive_a_kill_too(labs, victim):
    dice, lab = random.Random(0), labs(nodes=2)
    lab.ok("sweep", f"echo $N.$NODE_RANK >> '{lab.root}/witness'; sleep 0.1", 6, "nodes: 2\ncpus: 0.5")
    until(lambda: len(witnessed(lab)) >= 2)
    kill(victim, lab, dice)
    until(lambda: not {"queued", "running"} & {*states(lab)})
    assert lab.ok("resume_all") == 0
    assert sorted(witnessed(lab)) == [f"{n}.{rank}" for n in range(6) for rank in (0, 1)]
