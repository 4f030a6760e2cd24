"""The slurm backend against a real slurmctld, slurmd and munge, which the tests of this file share."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
import urllib.error
import urllib.request

import pytest

import gpuherd
from gpuherd.core.ssh import multiplexing
from tests.hosts import STUDENT, Hosts
from tests.rig import UV_CACHE, Project, mentioning, until
from tests.slurm import Slurm
from tests.workloads.nmt_rig import write_numbers

pytestmark = pytest.mark.heavy
# It saves on SIGTERM, and ends in its second attempt.
HOLD = """
login: false
run: |
  trap 'echo "saved in $ATTEMPT" > "$OUTPUT_DIR/checkpoint"; exit 143' TERM
  [ $ATTEMPT = 1 ] || exec cat "$OUTPUT_DIR/checkpoint"
  echo holding
  while :; do sleep 0.2 || true; done
"""
# A second SIGTERM would kill it, and so would the short time that a script's leftovers get.
SLOW_SAVE = """
import signal, time
def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    time.sleep(6)
    raise SystemExit("saved")
signal.signal(signal.SIGTERM, save)
print("ready")
time.sleep(600)
"""


@pytest.fixture(scope="module")
def slurm():
    with (
        contextlib.closing(Hosts()) as hosts,
        contextlib.closing(Slurm(hosts, variables={"UV_CACHE_DIR": UV_CACHE})) as made,
    ):
        yield made


@pytest.fixture(scope="module")
def stack(slurm, tmp_path_factory):
    return slurm.use(Project(tmp_path_factory.mktemp("campus")), slurmOptions="partition=gpu account=nlp")


@pytest.fixture
def campus(slurm, stack, monkeypatch):
    """The project, with the Python API as `api` and its folder on the cluster as `shared`."""
    stack.enter(monkeypatch)
    with gpuherd.connect(stack.folder, "test") as stack.api:
        stack.api.jobs()
        (stack.shared,) = slurm.shared.glob("*/shared")
        yield stack
    slurm.run("scancel", "--user=root")


def now(project, job):
    """A job's record from a new command, which asks Slurm at once."""
    return next(each for each in project.json("jobs") if each["id"] == job.id)


def holding(project, name, more=""):
    job = project.api.deploy(project.workload(name, HOLD + more))
    until(lambda: job.logs().count("holding") == job.record["needs"]["nodes"])
    return job


def test_a_job_spans_its_allocation_over_one_connection_and_keeps_secrets_and_text(campus, slurm):
    script = """
nodes: 2
gpus: 1
cpus: 2
memory: 1GiB
timeout: 20m
slurm: --comment "it's $(mine)"
secrets: [TOKEN]
vars: {WORD: ""}
run: |
  printf '%s\\n' "$NODE_RANK/$NUM_NODES $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $WORD" > "$OUTPUT_DIR/place"
  echo "$JOB_ID $TOKEN ${#TOKEN}"
  scontrol show job $SLURM_JOB_ID > job.txt
  stat -c %a "$GPUHERD_JOB"/../../slurm/*$JOB_ID/secrets.json > mode
"""
    other = slurm.run("sbatch", "--parsable", "--gres=gpu:1", "--nodelist=n1", "--wrap=sleep 600")
    until(lambda: slurm.queue("%T", f"--jobs={other}") == ["RUNNING"])
    campus.api.close()
    multiplexing.end_all(campus.shared.parent.name)
    logins = slurm.logins()
    word, name = "a'b\" $(touch x) `y`\n#SBATCH -x", 'it\'s "a" $name'
    words = ["deploy", campus.workload("spans", script), "--set", f"WORD={word}", "--name", name]
    said = campus.fab(*words, env={"TOKEN": "s3cret-value"}).text
    assert slurm.logins() == logins + 1

    run, job = campus.last_run(), campus.last_job()
    assert f"node1 | {job['id']} *** 12" in said
    places = [(run / node / "outputs/place").read_text() for node in ("node0", "node1")]
    assert places == [f"0/2 n1 1 {word}\n", f"1/2 n2 0 {word}\n"]
    shown = (run / "node0/files/job.txt").read_text()
    asked = ["Account=nlp", "NumNodes=2", "CPUs/Task=2", "MinMemoryNode=1G", "TimeLimit=00:30:00", f"JobName={name}"]
    assert [each for each in [*asked, "Comment=it's $(mine)"] if each not in shown] == []
    assert "#SBATCH --gres=gpu:1\n" in (run / "node0/job.sbatch").read_text()
    assert (run / "node0/files/mode").read_text() == "600\n"
    until(lambda: slurm.queue() == [other])
    assert subprocess.run(["grep", "-r", "s3cret", slurm.shared, slurm.folder / "state", run]).returncode == 1
    until(lambda: not [line for line in mentioning(slurm.login.marker).values() if "python" in line])
    assert list(campus.shared.glob("**/*lock")) == []
    cost = campus.json("cost")
    assert cost["jobs"][-1]["gpu_hours"] == pytest.approx(2 * job["seconds"] / 3600)
    assert "GPU-hours" in campus.fab("cost").text


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("slurm: -p gpus", "invalid partition.*\n.*There are: gpu, short"),
        ("slurm: {partition: private, account: vision}", "account=vision.*\nSet `account`"),
        ("slurm: colour=red", "unrecognized option.*\nCorrect it"),
        ("gpus: 3", r"configuration is not available.*\nChange .*\n  gpu \(default\): 2 x \(2 GPUs, 4 cores"),
        ("nodes: 3", "Slurm refuses the job.*\nChange `nodes`"),
        ("memory: 1TB", "Memory specification can not be satisfied.*\nChange `nodes`"),
    ],
)
def test_what_slurm_would_never_run_is_refused_with_a_remedy(campus, slurm, lines, expected):
    before = len(campus.api.jobs())
    with pytest.raises(gpuherd.HerdError, match=expected):
        campus.api.deploy(campus.workload("wrong", f"run: 'true'\n{lines}"))
    assert len(campus.api.jobs()) == before


def test_a_sweep_is_split_into_arrays_that_fit_and_is_ranked(campus, slurm, tmp_path):
    script = "login: false\nmetrics: {loss: 'loss (\\S+)'}\nrun: echo loss $X; echo $SLURM_ARRAY_TASK_COUNT > size"
    limit = f"""
        asked=$(grep -oP '(?<=--array=0-)\\d+' <<< "$*")
        if (($(squeue --noheader --array | wc -l) + asked >= 5)); then
            echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1
        fi
        echo $((asked + 1)) >> {tmp_path}/arrays; exec $real "$@"
    """
    until(lambda: not slurm.queue())
    slurm.run("scontrol", "update", "PartitionName=gpu", "State=DOWN")
    with slurm.wrapped("sbatch", limit):
        campus.detach(campus.workload("grid", script), "--sweep", "X=5,3,7,1,6,2,4", "--name", "grid")
        assert (tmp_path / "arrays").read_text() == "4\n1\n"
        assert "submitted as earlier ones end" in campus.json("jobs")[-1]["reason"]
        slurm.run("scontrol", "update", "PartitionName=gpu", "State=UP")
        until(lambda: len(list(campus.shared.glob("jobs/*/files/size"))) == 7)  # With no client.
        assert "7 succeeded" in campus.fab("wait", "--name", "grid").text
    assert sum(map(int, (tmp_path / "arrays").read_text().split())) == 7
    ranked = campus.json("compare", "--name", "grid")["jobs"]
    assert [job["vars"]["X"] for job in ranked] == list("1234567")
    again = campus.api.rerun(ranked[0]["id"])
    assert (again.wait(), again.logs()) == (0, "loss 1\n")
    campus.fab("report", "--job", again.id)


def test_a_sweep_whose_first_runs_fail_alike_is_held_and_two_resumes_run_each_once(campus):
    one_at_a_time = "login: false\nnodes: 2\nslurm: exclusive\nrun: bash train.sh $X"
    folder = campus.workload("typo", one_at_a_time, {"train.sh": "pyhton train.py"})
    said = campus.fab("deploy", folder, "--sweep", "X=1,2,3,4,5", "--name", "typo", status=127).text
    assert "3 failed, 2 held" in said
    (folder / "train.sh").write_text("true")
    clients = [campus.spawn("fab", "resume", "--name", "typo", "--code", folder, "--detach") for _ in range(2)]
    for client in clients:
        client.communicate()
    assert "5 succeeded" in campus.fab("wait", "--name", "typo").text
    assert [len(job["attempts"]) for job in campus.json("jobs", "--name", "typo")] == [2, 2, 2, 1, 1]


def test_a_run_that_is_behind_stops_early(campus):
    script = """
login: false
gpus: 0
cpus: 4
slurm: nodelist=n1
metrics: {val_loss: 'val_loss (\\S+)'}
run: |
  for step in $(seq 16); do
    echo "val_loss $FLOOR.$((50 - step))"
    while [ $FLOOR$step = 96 ]; do sleep 0.1; done
  done
"""
    campus.api.deploy(campus.workload("learns", script), sweep={"FLOOR": [2, 3, 9]}, stop_early="val_loss", name="e")
    assert "2 succeeded, 1 stopped early" in campus.fab("wait", "--name", "e").text


def test_a_job_input_is_a_dependency_and_a_waiting_job_says_why(campus, slurm, tmp_path):
    gate = f"until [ -e {tmp_path}/go ]; do sleep 0.1; done"
    maker = campus.workload("make", f'login: false\nrun: {gate}; echo made > "$OUTPUT_DIR/data"; exit $STATUS')
    user = campus.workload("use", 'login: false\nrun: cat "$FROM/data"')
    good, bad = (campus.api.deploy(maker, set={"STATUS": status}) for status in (0, 7))
    after_good, after_bad = (campus.api.deploy(user, input={"FROM": job}) for job in (good, bad))
    later = campus.api.deploy(campus.workload("later", "run: echo never\nslurm: begin=now+150minutes"))
    until(lambda: slurm.queue("%r").count("Dependency") == 2)
    listing = campus.fab("jobs").text
    assert f"{after_good.id}: It waits for the job whose outputs it takes." in listing
    assert "(Slurm: BeginTime) It is expected to start in 2 h" in listing
    later.cancel()
    assert later.state == "cancelled"
    (tmp_path / "go").touch()
    assert (after_good.wait(), after_good.logs(), bad.wait()) == (0, "made\n", 7)
    until(lambda: not slurm.queue())
    assert f"comes from job {bad.id}, which is failed" in now(campus, after_bad)["reason"]


def test_a_running_job_is_watched_entered_cancelled_and_resumed(campus, slurm, tmp_path):
    job = holding(campus, "held", "nodes: 2")
    until(lambda: [bool(node["host"]) for node in campus.json("top")["nodes"]] == [True, True])
    inside = campus.fab("ssh", "--job", input='echo "in $SLURMD_NODENAME $JOB_ID"').text
    assert f"in n1 {job.id}" in inside
    assert "may need anything" in campus.refused("fab", "clean")
    campus.api.close()
    with slurm.wrapped("squeue", f'echo >> {tmp_path}/calls; exec $real "$@"'):
        assert job.id in campus.fab("status").text
    assert (tmp_path / "calls").read_text() == "\n"
    campus.fab("cancel")
    assert "node1 | saved in 1" in campus.fab("resume").text
    assert "saved in 1" in campus.fab("ssh", "--job", input='cat "$OUTPUT_DIR/checkpoint"').text
    campus.fab("fetch", "--code")
    campus.fab("clean")
    assert list(campus.shared.glob(f"jobs/{job.id}*/outputs")) == []
    said = campus.fab("resume", "--env", "AGAIN=1").text
    assert "Restoring the job on node1 from" in said and "from the first node" not in said


def test_a_script_saves_whichever_process_slurm_s_signal_reaches_first(campus, slurm, tmp_path):
    dies = f"[ $NODE_RANK = 0 ] || {{ echo ready; until [ -e {tmp_path}/go ]; do sleep 0.1; done; kill $$; }}; "
    script = "nodes: 2\ngpus: 0\nrun: |\n  {}python3 save.py; true"
    jobs = [
        campus.api.deploy(campus.workload(name, script.format(before), {"save.py": SLOW_SAVE}))
        for name, before in (("supervisor", ""), ("rank", dies))
    ]
    until(lambda: [job.logs().count("ready") for job in jobs] == [2, 2])
    slurm.run("scancel", "--name=supervisor", "--batch", "--signal=TERM")
    (tmp_path / "go").touch()
    time.sleep(1)
    slurm.run("scancel", "--user=root")
    until(lambda: not slurm.queue())
    assert [job.logs().count("saved") for job in jobs] == [2, 1]
    assert [now(campus, job)["cause"] for job in jobs] == ["scancel"] * 2


def test_a_scancel_and_too_much_memory_are_named(campus, slurm):
    greedy = "login: false\nmemory: 200MB\nrun: python3 -c \"import time; x = b'x' * 500_000_000; time.sleep(600)\""
    hog, job = campus.api.deploy(campus.workload("hog", greedy)), holding(campus, "victim")
    slurm.run("scancel", "--name=victim")
    until(lambda: not slurm.queue())
    assert [now(campus, job)[key] for key in ("state", "cause")] == ["cancelled", "scancel"]
    said = campus.fab("wait", "--job", hog.id, status=137).text
    assert "used more memory than it had asked Slurm for" in said
    assert "Raise `memory`" in said
    assert (job.resume().wait(), job.logs().splitlines()[-1]) == (0, "saved in 1")


def test_a_job_goes_on_after_preemption_and_after_a_failed_node(campus, slurm):
    job = holding(campus, "preempted", "nodes: 2\ngpus: 1")
    dropped = holding(campus, "dropped", "slurm: partition=scavenge")  # Slurm itself would not requeue it.
    urgent = slurm.run("sbatch", "--parsable", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=sleep 600")
    until(lambda: "has been requeued" in now(campus, job)["reason"])
    slurm.run("scancel", urgent)
    assert job.wait() == 0
    assert job.logs().count("saved in 1") == 2
    assert (dropped.wait(), dropped.logs().splitlines()[-1]) == (0, "saved in 1")

    job = holding(campus, "stranded", "slurm: nodelist=n2 no-requeue")
    script = "slurm: nodelist=n2\nrun: '[ -e beside ] || { touch beside; echo holding; sleep 600; }'"
    survivor = campus.api.deploy(campus.workload("survivor", script))
    until(lambda: "holding" in survivor.logs())
    slurm.crash("n2")
    assert "One of its nodes failed" in campus.fab("wait", "--job", job.id, status=75).text
    assert (survivor.wait(), len(survivor.record["attempts"])) == (0, 2)


def test_train_nmt_outlives_a_time_limit_on_two_nodes_and_requeues_have_their_bounds(campus, slurm, tmp_path):
    short = "login: false\ngpus: 0\nslurm: partition=short\n"
    forgetful = campus.api.deploy(campus.workload("forgets", f"{short}run: date > checkpoint; sleep 600"))
    goes_on = "timeout: 45s\nrun: cat checkpoint || true; date > checkpoint; sleep 600"
    endless = campus.api.deploy(campus.workload("saves", short + goes_on))
    values = {"SIZE": "debug", "EXCHANGE": "fp32", "MINUTES": 0.7, "STEPS": 10**6}
    data = write_numbers(tmp_path / "numbers")
    job = campus.api.deploy("train-nmt", set=values, input={"DATA": data}, nodes=2, gpus=0)
    steps = campus.shared / "jobs" / job.id / "outputs/iterations.csv"
    until(lambda: steps.exists() or job.state not in ("queued", "running"), 600)
    # However long the start took, the limit is now so near that Slurm warns of it at its next look.
    slurm_id = job.refresh()["allocation"]["id"]
    slurm.run("scontrol", "update", f"JobId={slurm_id}", "EndTime=now+110")
    until(lambda: "Restarts=1" in slurm.run("scontrol", "show", "job", slurm_id), 200)
    slurm.run("scontrol", "update", f"JobId={slurm_id}", "TimeLimit=60")
    assert job.wait() == 0, job.logs()
    assert "Stopped and saved at step" in job.logs("node0")
    assert len(job.record["attempts"]) == 2
    assert json.loads((job.fetch() / "node0/outputs/metrics.json").read_text())["test_bleu"] > 0

    assert (endless.wait(), endless.record["cause"]) == (124, "timeout")
    assert len(endless.record["attempts"]) > 1
    assert forgetful.wait() == 75
    assert (forgetful.record["cause"], len(forgetful.record["attempts"])) == ("no-progress", 3)


def test_a_silent_controller_loses_no_job_and_submits_none_twice(campus, slurm, tmp_path):
    folder = campus.workload("once", f"login: false\nrun: echo ran >> {tmp_path}/runs")
    timed_out = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1"
    with slurm.wrapped("sbatch", f'$real "$@" >/dev/null; {timed_out}'):
        campus.fab("deploy", folder)
    with slurm.wrapped("sbatch", timed_out):
        lost = campus.api.deploy(folder)
    assert "sbatch got no answer" in now(campus, lost)["reason"]
    os.utime(*campus.shared.glob(f"slurm/*{lost.id}/0-1"), (0, 0))  # Slurm has had its time.
    assert [now(campus, lost)[key] for key in ("state", "remedy")] == [
        "failed",
        f"Submit it with: fab resume --job {lost.id}",
    ]
    assert lost.resume().wait() == 0
    job = holding(campus, "steady")
    slurm.stop_controller()
    try:
        listing = campus.spawn("fab", "jobs")
        assert "does not answer" in (said := campus.refused("fab", "deploy", folder))
        assert "Nothing was submitted" in said
        assert f"{job.id}: Slurm's controller does not answer" in listing.communicate()[0]
    finally:
        slurm.start_controller()
    assert now(campus, job)["state"] == "running"
    assert (tmp_path / "runs").read_text() == "ran\nran\n"


def test_a_folder_that_is_not_shared_and_purged_files_are_named_and_a_deploy_mends_them(campus, slurm):
    said = campus.refused("fab", "deploy", campus.workload("apart", "run: 'true'\nslurm: partition=apart"))
    assert "do not share that folder" in said
    assert "pulumi config set workDir" in said

    files = {"requirements.txt": "six==1.15.0"}
    folder = campus.workload("purged", """login: false\nrun: python -c 'import six' > "$OUTPUT_DIR/result" """, files)
    first = campus.api.deploy(folder)
    assert first.wait() == 0
    waiting = campus.api.deploy(campus.workload("waits", "run: 'true'\nslurm: hold"))
    campus.api.close()
    doomed = ["envs/*/lib/*/site-packages/six.py", "agent/*/*/slurm/*.py", f"jobs/{first.id}/outputs/*", "blobs/*"]
    doomed.append(f"slurm/*{first.id}/submission.json")
    for path in [path for pattern in doomed for path in campus.shared.glob(pattern)]:
        path.unlink()
    slurm.run("scontrol", "release", *slurm.queue("%i", "--name=waits"))
    until(lambda: not slurm.queue())
    assert now(campus, waiting)["cause"] == "purged"
    assert "Was it purged?" in campus.fab("fetch", "--job", first.id).text
    assert "so it is built again" in campus.fab("deploy", folder).text


def test_a_job_waits_for_files_that_show_late_on_its_node(campus, slurm):
    job = campus.api.deploy(campus.workload("late", "run: cat word\nslurm: hold", {"word": "at last"}))
    (path,) = campus.shared.glob(f"slurm/*{job.id}/submission.json")
    path.rename(hidden := path.with_name("hidden"))
    slurm.run("scontrol", "release", *slurm.queue("%i", "--name=late"))
    until(lambda: any(each.read_text() for each in path.parent.glob("*/slurm.out")))
    hidden.rename(path)
    assert (job.wait(), job.logs()) == (0, "at last")


def test_jupyter_runs_in_an_allocation_until_it_is_stopped(campus, slurm):
    folder = campus.workload("study", "gpus: 0", {"requirements.txt": "six==1.15.0", "notes.txt": "mine"})
    multiplexing.end_all(campus.shared.parent.name)
    logins = slurm.logins()
    client = campus.spawn("fab", "jupyter", "--workload", folder, stderr=subprocess.PIPE)
    base, _, token = client.stdout.readline().strip().partition("/lab?token=")
    assert token, client.stderr.read()
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(f"{base}/api/contents")
    assert json.load(urllib.request.urlopen(f"{base}/api/contents/study/notes.txt?token={token}"))["content"] == "mine"
    assert slurm.queue("%T %b") == ["RUNNING N/A"]
    assert slurm.logins() == logins + 1
    client.send_signal(signal.SIGINT)
    assert "Notebooks: runs/" in client.communicate()[1]
    with pytest.raises(urllib.error.URLError, match="refused"):
        urllib.request.urlopen(base)
    campus.fab("jupyter", "--stop")
    until(lambda: not slurm.queue())
    assert "tensorboard --logdir runs" in campus.refused("fab", "tensorboard")


def test_an_ordinary_user_s_job_spans_two_nodes_saves_when_cancelled_and_resumes(slurm, project):
    if not os.path.exists("/usr/bin/python3"):
        pytest.skip("needs a system Python that every user can run")
    (scratch := slurm.shared / "student").mkdir()
    os.chown(scratch, STUDENT, STUDENT)
    slurm.use(project, slurm.student_login(), workDir=scratch)
    job = project.detach(project.workload("theirs", f"{HOLD}nodes: 2"))
    until(lambda: project.fab("logs", "--job", job).text.count("holding") == 2)
    assert f"{STUDENT} 2" in slurm.queue("%U %D")
    project.fab("cancel")
    assert project.fab("resume").text.count("saved in 1") == 2
    assert {path.lstat().st_uid for path in scratch.glob("*/shared/jobs/*")} == {STUDENT}


def test_doctor_finds_offline_nodes_and_destroy_cancels_only_this_stacks_jobs(campus, slurm, project):
    slurm.use(project, slurmOptions="--partition offline", workDir=slurm.shared / "other" / "deep")
    folder = project.workload("needs", "run: python -c 'import idna'", {"requirements.txt": "idna==2.10"})
    checks = [(check["name"], check["detail"]) for check in project.json("doctor")]
    assert ("partition", "short: 2 x (2 GPUs, 4 cores, 8.8 GiB); up to 1 minute") in checks
    assert "--test-only takes --partition=offline" in dict(checks)["options"]
    assert "Tesla T4" in dict(checks)["compute node"]
    assert dict(checks)["environments"].startswith("built on the login node")
    said = project.fab("deploy", folder).text
    assert said.index("Building the environment") < said.index("Job 2")
    assert "Building" not in (project.last_run() / "node0/setup.txt").read_text()

    others = [holding(campus, "neighbour").refresh()["allocation"]["id"]]
    running = project.detach(project.workload("running", HOLD))
    project.detach(project.workload("waiting", "run: echo $X\nslurm: hold"), "--sweep", "X=1,2,3,4,5")
    until(lambda: "holding" in project.fab("logs", "--job", running).text)
    project.fab("down", "--yes")
    assert slurm.queue() == others
    assert (project.folder / "runs" / running / "node0/outputs/checkpoint").read_text() == "saved in 1\n"

    held = [campus.api.deploy(campus.workload("waits", "run: 'true'\nslurm: hold")) for _ in range(2)]
    campus.api.close()
    for name in ("slurm", "jobs"):
        shutil.rmtree(campus.shared / name)
    assert [now(campus, held[0])[key] for key in ("state", "remedy")] == ["queued", "Cancel it, and deploy again."]
    campus.fab("cancel", "--job", held[0].id)
    assert len(slurm.queue("%i", "--name=waits")) == 1
    campus.destroy()
    assert slurm.queue() == []
