"""A real Slurm that is set up as some sites are, unlike the usual one."""

import contextlib
import os
import re

import pytest

import gpuherd
from tests.hooks import Hook
from tests.hosts import STUDENT, Hosts
from tests.rig import Project, until
from tests.slurm import Slurm

pytestmark = pytest.mark.heavy
# Root sees the nodes, and an ordinary user does not. The default partition's node has cards, but no GRES.
SETTINGS = """
PrivateData=nodes,partitions,jobs
JobSubmitPlugins=lua
PartitionName=whole Nodes=n3 Default=YES MaxTime=30
PartitionName=gpu Nodes=n[1-2] MaxTime=2:00:00
"""
ROUTER = """
function slurm_job_submit(job, partitions, uid)
    if job.partition == nil and job.tres_per_node ~= nil then job.partition = "gpu" end
    return slurm.SUCCESS
end
function slurm_job_modify(job, record, partitions, uid) return slurm.SUCCESS end
"""
# With no accounting database there is no second cluster, so this demands the option and then leaves it out.
NAMES_CLUSTER = """
words=()
for word; do [ "$word" = --clusters=far ] || words+=("$word"); done
[ ${#words[@]} != $# ] || [ -n "$SLURM_JOB_ID" ] || { [ ${0##*/} = squeue ]; exit; }
for word; do [[ $word != *.sbatch ]] || sed -i /--clusters=far/d "$word"; done
exec $real "${words[@]}"
"""
PLACE = 'login: false\nrun: echo "$SLURM_JOB_PARTITION $GPUS_PER_NODE [$CUDA_VISIBLE_DEVICES]"\n'
ENDLESS = """
login: false
gpus: 2
slurm: nodelist=n1
vars: {X: 0}
run: |
  trap 'echo saved > "$OUTPUT_DIR/checkpoint"; exit 1' TERM
  touch "$OUTPUT_DIR/ready"
  while :; do sleep 1 || true; done
"""


class OddSlurm(Slurm):
    def _configure(self, array_size):
        super()._configure(array_size)
        conf = self.folder / "slurm.conf"
        conf.write_text(re.sub(r"(?m)^(PartitionName|EnforcePartLimits)=.*\n", "", conf.read_text()) + SETTINGS)
        (self.folder / "job_submit.lua").write_text(ROUTER)


@pytest.fixture(scope="module")
def slurm():
    with contextlib.closing(Hosts()) as hosts, contextlib.closing(OddSlurm(hosts, array_size=0)) as made:
        made.scratch = hosts.folder / "scratch"
        made.scratch.mkdir()
        os.chown(made.scratch, STUDENT, STUDENT)
        yield made


@pytest.fixture(scope="module")
def stack(slurm, tmp_path_factory):
    return slurm.use(Project(tmp_path_factory.mktemp("odd")), workDir=slurm.scratch / "root")


@pytest.fixture
def site(slurm, stack, monkeypatch):
    stack.enter(monkeypatch)
    with gpuherd.connect(stack.folder, "test") as stack.api:
        yield stack
    slurm.run("scancel", "--user=root")


def logs_of(site, *settings):
    """What a job with each of these settings prints."""
    jobs = [site.api.deploy(site.workload(f"place{number}", PLACE + each)) for number, each in enumerate(settings)]
    assert [job.record["reason"] for job in jobs if job.wait()] == []
    return [job.logs().strip() for job in jobs]


def test_a_job_gets_its_gpus_from_a_plugin_s_partition_from_a_node_with_no_gres_and_from_a_total(site):
    routed, whole, none, total = logs_of(
        site,
        "timeout: 1h",
        "gpus: 2\nslurm: partition=whole",
        "gpus: 0",
        "nodes: 2\nslurm: -p gpu --gpus=2 --mail-type=END --mail-user=me@example.edu",
    )
    assert (routed, whole, none) == ("gpu 1 [0]", "whole 2 [0,1]", "whole 0 []")
    assert total.count("gpu 1 [") == 2
    own = site.workload(
        "own", "login: false", {"job.sh": "#!/bin/sh\n#SBATCH -p whole\necho ${CUDA_VISIBLE_DEVICES-all}\n"}
    )
    job = site.api.deploy(own / "job.sh")
    assert (job.wait(), job.logs(), job.record["allocation"]["gpus"]) == (0, "all\n", 2)


def test_a_job_that_cannot_find_its_gpu_fails(site, slurm):
    short = site.api.deploy(site.workload("short", f"{PLACE}gpus: 3\nslurm: partition=whole"))
    assert (short.wait(), short.record["reason"]) == (1, "The job needs 3 GPUs, and finds 2 on n3.")
    usual = (slurm.folder / "bin/nvidia-smi").read_text()
    try:
        (slurm.folder / "bin/nvidia-smi").write_text("#!/bin/sh\n")
        lost = site.api.deploy(site.workload("lost", PLACE))
        assert (lost.wait(), lost.record["attempts"]) == (1, [])
        assert re.match("Slurm gave the job GPU 0 on n[12], but it cannot be found", lost.record["reason"])
    finally:
        (slurm.folder / "bin/nvidia-smi").write_text(usual)


def test_a_sweep_runs_where_arrays_are_off_and_a_time_past_the_partition_s_is_left_to_slurm(site, slurm):
    sweep = site.api.deploy(site.workload("grid", "login: false\ngpus: 0\nrun: echo $X"), sweep={"X": [1, 2]})
    long = site.api.deploy(site.workload("long", "run: 'true'\nslurm: -p gpu --time=7-0"))
    assert (sweep.wait(), [job.logs() for job in sweep]) == (0, ["1\n", "2\n"])
    until(lambda: slurm.queue("%l %r") == ["7-00:00:00 PartitionTimeLimit"])
    assert "more time than the site allows" in site.json("jobs")[-1]["reason"]
    long.cancel()


def test_every_command_names_the_cluster_that_a_job_was_sent_to(site, slurm):
    folder = site.workload("far", "login: false\ngpus: 0\nslurm: -M far\nrun: echo holding; sleep 600")
    waiting = site.workload("waits", "run: 'true'\nslurm: -M far --hold")
    with contextlib.ExitStack() as wrappers:
        for name in ("sbatch", "squeue", "sinfo", "scontrol", "scancel", "srun"):
            wrappers.enter_context(slurm.wrapped(name, NAMES_CLUSTER))
        running, held = site.api.deploy(folder), site.api.deploy(waiting)
        until(running.logs)
        assert [job["state"] for job in site.json("jobs")[-2:]] == ["running", "queued"]
        assert "in n3" in site.fab("ssh", "--job", running.id, input='echo "in $SLURMD_NODENAME"').text
        held.cancel()
        running.cancel()
        until(lambda: not slurm.queue())


def test_an_ordinary_user_deploys_where_sinfo_is_refused_is_notified_and_is_held_to_the_budget(slurm, project):
    if not os.path.exists("/usr/bin/python3"):
        pytest.skip("needs a system Python that every user can run")
    with Hook() as hook:
        # A dollar for each GPU-second.
        slurm.use(project, slurm.student_login(), workDir=slurm.scratch, hourlyUsd=3600, budget=1e6, notify=hook.url)
        said = project.fab("deploy", project.workload("blind", f"{PLACE}nodes: 2")).text
        assert said.count("gpu 1 [0]") == 2
        assert "does not tell how many GPUs a node has" in said
        first = project.last_job()
        assert first["cost_usd"] == pytest.approx(2 * first["seconds"])
        until(lambda: hook.events and not slurm.queue())
        assert [(event["event"], event["id"], event["state"]) for event in hook.events] == [
            ("job", first["id"], "succeeded")
        ]

        project.detach(project.workload("endless", ENDLESS), "--sweep", "X=1,2", "--name", "dear")
        until(lambda: list(slurm.scratch.glob("*/shared/jobs/*/outputs/ready")))
        project.up(budget=60)
        project.fab("wait", "--name", "dear", status=75)
        until(lambda: "sweep" in [event["event"] for event in hook.events])
    jobs = project.json("jobs", "--name", "dear")
    assert [(job["state"], job["cause"], len(job["attempts"])) for job in jobs] == [
        ("interrupted", "budget", 1),
        ("interrupted", "budget", 0),
    ]
    assert next(slurm.scratch.glob(f"*/shared/jobs/{jobs[0]['id']}/outputs/checkpoint")).read_text() == "saved\n"
    assert first["cost_usd"] + jobs[0]["cost_usd"] <= project.json("cost")["spent_usd"]
    assert "Nothing was submitted" in project.refused("fab", "deploy", project.workload("more", f"{PLACE}gpus: 2"))
