"""What the queue promises a job that waits: its parents' outputs, its nodes, its place, and a word on why it waits."""

import os
from pathlib import Path

import pytest

from gpuherd.agent import cleanup
from gpuherd.agent.jobs.job_folder import JobFolder
from gpuherd.agent.system import disk
from gpuherd.provision.api import Cluster
from gpuherd.provision.results import receiver
from tests.rig import holding, until

IDLE = {"jobs": [], "checkouts": []}
HALF_THE_CORES = len(os.sched_getaffinity(0)) / 2


def deploy(lab, script, more="cpus: 0", **options):
    """Returns the id of the job, or of a sweep's first."""

    def queue(stack):
        (folder := lab.root / "workload").mkdir(exist_ok=True)
        (folder / "workload.yaml").write_text(f"vars: {{V: 1, GATE: '{lab.root}/gate'}}\n{more}")
        with Cluster(stack) as cluster:
            queued = cluster.deploy(folder, command=script, **options)
        return queued[0].id if "sweep" in options else queued.id

    return lab.ok(queue)


def call(lab, job, method, *arguments):
    def work(stack):
        with Cluster(stack) as cluster:
            value = getattr(cluster.job(job), method)(*arguments)
        return getattr(value, "id", value)

    return lab.ok(work)


def sockets_of(pid):
    return [link for link in Path(f"/proc/{pid}/fd").iterdir() if link.is_socket()]


HOLD = 'echo held; until [ -e "$GATE" ]; do sleep 0.05; done'


def test_a_job_gets_the_latest_outputs_of_parents_on_any_nodes_and_a_rerun_repeats_what_led_to_them(labs):
    lab = labs(nodes=2)
    save = 'echo "$V after $(cat "$OUTPUT_DIR/x" 2>/dev/null)" > x; mv x "$OUTPUT_DIR"'
    first = deploy(lab, f"{HOLD}; {save}", nodes=1)
    second = deploy(lab, save, nodes=1, sweep={"V": [5]}, name="grid")
    assert call(lab, second, "wait") == 0
    call(lab, second, "resume", {"V": 6})
    child = deploy(lab, 'cat "$A/x" "$B/x"', input={"A": f"job:{first}", "B": f"job:{second}"})
    (lab.root / "gate").touch()
    assert (call(lab, child, "wait"), call(lab, child, "logs", "node1")) == (0, "1 after \n6 after 5 after \n")
    jobs = lab.ok("jobs")
    assert [jobs[job]["nodes"] for job in (first, second)] == [["node0"], ["node1"]]
    assert [attempt["vars"]["V"] for attempt in jobs[second]["attempts"]] == ["5", "6"]

    def rerun(stack):
        with Cluster(stack) as cluster:
            again = cluster.rerun(second)
            return again.wait(), (again.fetch() / "node0/outputs/x").read_text(), len(cluster.jobs("grid"))

    assert lab.ok(rerun) == (0, "6 after 5 after \n", 1)


def test_a_stop_leaves_every_job_its_place_and_its_parent(lab):
    note = f"echo $V >> '{lab.root}/order'"
    parent = deploy(lab, f'{HOLD}; {note}; touch "$OUTPUT_DIR/x"')
    deploy(lab, f'ls "$A/x"; {note}', input={"A": f"job:{parent}"}, set={"V": 2})
    deploy(lab, note, set={"V": 3})
    until(lambda: call(lab, parent, "logs"))
    lab.ok("stop")
    assert [job["state"] for job in lab.ok("jobs").values()] == ["interrupted", "queued", "queued"]
    (lab.root / "gate").touch()
    assert lab.ok("resume_all") == 0
    assert (lab.root / "order").read_text().split() == ["1", "2", "3"]


@pytest.mark.heavy
def test_a_new_node_takes_work_with_no_client_and_a_job_that_no_longer_fits_says_so(labs):
    lab = labs(nodes=1)
    where = f"echo $HOME >> '{lab.root}/homes'"
    gate = 'until [ -e "$GATE" ]; do sleep 0.05; done'
    deploy(lab, f"{where}; {gate}", f"cpus: {HALF_THE_CORES}", sweep={"V": range(6)})
    until((lab.root / "homes").exists)
    lab.resize(2)
    until(lambda: [link for pid in holding(lab.nodes[1].folder, "worker.lock") for link in sockets_of(pid)])
    (lab.root / "gate").touch()
    until(lambda: len((lab.root / "homes").read_text().splitlines()) == 6)
    assert set((lab.root / "homes").read_text().splitlines()) == {str(node.home) for node in lab.nodes}

    (lab.root / "gate").unlink()
    deploy(lab, gate, "nodes: 1")
    wide = deploy(lab, "true")
    lab.resize(1)
    (lab.root / "gate").touch()
    assert (lab.ok("jobs")[wide]["cause"], call(lab, wide, "wait")) == ("too-large", 75)


@pytest.mark.heavy
def test_the_first_node_stays_up_for_a_job_whose_parent_runs_elsewhere(labs):
    lab = labs(nodes=2, idle_timeout=3)
    deploy(lab, HOLD, nodes=1)
    parent = deploy(lab, 'for i in $(seq 80); do echo $i; sleep 0.1; done; touch "$OUTPUT_DIR/x"', nodes=1)
    deploy(lab, f"ls \"$A/x\"; touch '{lab.root}/ran'", nodes=1, input={"A": f"job:{parent}"})
    (lab.root / "gate").touch()
    until((lab.root / "ran").exists)


def test_a_job_that_is_cleaned_as_soon_as_it_ends_is_resumed_with_its_files(lab):
    job = deploy(lab, 'echo $V >> "$OUTPUT_DIR/trail"; paste -s "$OUTPUT_DIR/trail"')
    assert call(lab, job, "wait") == 0
    lab.ok(lambda stack: str(Cluster(stack).job(job).fetch()))
    lab.ok("clean")
    assert not (lab.job_folder(job) / "outputs/trail").exists()
    call(lab, job, "resume", {"V": 2})
    assert (call(lab, job, "wait"), call(lab, job, "logs").splitlines()[-1]) == (0, "1\t2")


def test_a_job_that_a_full_disk_cleaned_before_its_mirror_is_resumed_from_runs_or_not_at_all(lab, monkeypatch):
    older = deploy(lab, ":")
    job = deploy(lab, 'echo $V >> "$OUTPUT_DIR/trail"; echo $V >> mine; paste -s "$OUTPUT_DIR/trail" mine')
    assert call(lab, job, "wait") == 0
    until(lambda: lab.is_mirrored(job) and lab.is_mirrored(older))
    # A job that ends during a pass is looked at once more. A pass takes the newest first, so this waits that out.
    (lab.job_folder(older) / "mirrored.json").unlink()
    JobFolder(lab.job_folder(older).parents[1], older).update(by_hand=1)
    until(lambda: lab.is_mirrored(older))
    folder, trail = lab.job_folder(job), lab.runs / job / "node0/outputs/trail"
    (folder / "outputs/trail").write_text("late\n")
    (folder / "mirrored.json").unlink()  # The mirror looks again only when the state changes.
    lab.ok("fetch", job)
    fetched = {job: receiver.received(trail.parents[1])}
    monkeypatch.setattr(cleanup, "_MIRROR_SECONDS", 0)
    assert cleanup.clean(folder.parents[1], fetched, IDLE, False, False)["unmirrored"] == [job]
    monkeypatch.setattr(disk, "SPARE_BYTES", 1 << 60)
    assert cleanup.clean(folder.parents[1], fetched, IDLE, False, False)["unmirrored"] == []
    assert not (folder / "outputs").exists()
    until(lambda: lab.is_mirrored(job))
    lab.ok("fetch", job)  # The store's older version must not replace it.
    aside = trail.rename(lab.root / "aside")
    refusal = lab.do(lambda stack: Cluster(stack).job(job).resume({"V": 2}))
    assert f"{trail} is missing or has been edited" in refusal.error
    child = lab.do(lambda stack: Cluster(stack).deploy(lab.root, command=":", input={"A": f"job:{job}"}))
    assert f"{trail} is missing or has been edited" in child.error
    aside.rename(trail)
    call(lab, job, "resume", {"V": 2})
    assert (call(lab, job, "wait"), call(lab, job, "logs").splitlines()[-2:]) == (0, ["late\t2", "1\t2"])
