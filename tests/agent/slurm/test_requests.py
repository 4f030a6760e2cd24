"""From what people write to what Slurm is asked for, and from Slurm's words to ours."""

import errno
from pathlib import Path
from unittest.mock import Mock

import pytest

from gpuherd.agent.environments.installers import Installers
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.slurm import commands, explanations, requests
from gpuherd.agent.system import disk
from gpuherd.core import slurm_options
from gpuherd.core.spec import ClusterSpec
from gpuherd.infra.slurm import SlurmBlueprint

SHAPES = commands.read_shapes(
    "cpu*|up|infinite|n/a|1-infinite|40|64|256000|(null)\n"
    "gpu|up|2-00:00:00|1:00:00|1-4|8|32|515000+|gpu:a100:4(S:0-1),shard:16\n"
    "mixed|up|4:00:00|n/a|1-infinite|20|32|515000|gpu:4\n"
    "mixed|up|4:00:00|n/a|1-infinite|1|32|515000|gpu:8\n"
    "mixed|up|4:00:00|n/a|1-infinite|2|32|515000|gpu:a100_1g.5gb:28\n"
)
WITHOUT_GRES = commands.read_shapes("gpu-a100*|up|2-00:00:00|n/a|1-infinite|80|128|1|(null)")


def about_job(timeout=None, own="", **needs):
    needs = {"nodes": 1, "gpus": "one", "cpus": 1, "memory": 0, **needs}
    return {"workload": "w", "timeout": timeout, "needs": needs, "slurm_options": slurm_options.parse(own)}


@pytest.mark.parametrize(
    "written",
    [
        "partition=gpu account=nlp",
        "partition=gpu, account=nlp",
        "partition=gpu,account=nlp",
        "--partition gpu --account=nlp",
        "-p gpu -Anlp",
        "\u2013partition=gpu\xa0\u2013account=\u201cnlp\u201d",
        "#!/bin/bash\r\n#SBATCH -p gpu  # the fast one\r\n#SBATCH --account=nlp\r\n",
        '{"partition": "gpu", "account": "nlp"}',
        ["-p gpu", "account=nlp"],
        {"Partition": "gpu", "A": "nlp", "exclusive": "false"},
    ],
)
def test_options_are_read_however_they_are_written(written):
    assert slurm_options.parse(written) == {"partition": "gpu", "account": "nlp"}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"slurmOptions": "nodes=2"}, "write `nodes` in workload.yaml"),
        ({"slurmOptions": "--out=x"}, "sets output itself"),
        ({"slurmOptions": "partition"}, "write partition=VALUE"),
        ({"slurmOptions": "comment='a"}, "quote is not closed"),
        ({"slurmOptions": "-M a,b"}, "name one cluster"),
        ({"hosts": "a,b"}, "needs one host"),
        ({"idleTimeout": "30m"}, "pulumi config rm idleTimeout"),
    ],
)
def test_a_config_that_cannot_work_is_refused(config, expected):
    with pytest.raises(HerdError, match=expected):
        SlurmBlueprint(ClusterSpec.from_config({"backend": "slurm", "hosts": "login", **config}))


@pytest.mark.parametrize(
    ("stack", "needs", "timeout", "expected"),
    [
        ("", {"gpus": 0}, None, {"gres": None, "time": None}),
        ("", {}, 86400, {"gres": "gpu:1", "time": "1450"}),
        ("partition=gpu qos=long time=7-0", {"nodes": 6}, None, {"time": "7-0", "nodes": "6"}),
        ("partition=gpu qos=long time=7-0", {}, 5 * 86400, {"time": "7210"}),
        ("partition=gpu -G a100:8", {"nodes": 2, "gpus": "all"}, None, {"gpus": None, "gpus-per-node": "a100:4"}),
        ("partition=gpu gres=shard:1", {}, None, {"gres": "shard:1"}),
        ("partition=gpu gres=mps:25", {"gpus": 0.25}, None, {"gres": "mps:25"}),
        ("partition=gpu gres=shard:1", {"gpus": 2}, None, {"gres": "gpu:2"}),
        ("partition=gpu gres=gpu:a100:1", {"own": "gres=lscratch:10"}, None, {"gres": "lscratch:10,gpu:a100:1"}),
        ("partition=gpu gres=gpu:a100_1g.5gb", {"gpus": 1}, None, {"gres": "gpu:a100_1g.5gb:1"}),
        ("partition=gpu gres=gpu:rtx-3090", {"gpus": 2}, None, {"gres": "gpu:rtx-3090:2"}),
        ("partition=gpu gres=gpu:1", {"gpus": 2}, None, {"gres": "gpu:2"}),
        ("--gpu_cmode=shared mem_per_cpu=1G", {}, None, {"gpu_cmode": "shared", "mem-per-cpu": "1G"}),
        ("--cluster wice", {}, None, {"clusters": "wice"}),
        ("partition=gpu", {}, None, {"gres": "gpu:1", "signal": "B:USR1@90"}),
        ("partition=gpu", {"gpus": "all", "nodes": 2}, None, {"gres": "gpu:4", "nodes": "2"}),
        ("partition=gpu", {"gpus": 0.25}, 3600, {"gres": "gpu:1", "time": "70"}),
        ("partition=gpu", {}, 5 * 86400, {"time": "2880"}),
        ("partition=gpu time=4:00:00", {}, 86400, {"time": "4:00:00"}),
        ("partition=gpu gres=gpu:a100:2", {}, None, {"gres": "gpu:a100:2"}),
        ("partition=gpu gpus-per-node=a100:2", {"gpus": 3}, None, {"gres": "gpu:a100:3", "gpus-per-node": None}),
        ("partition=gpu gres=gpu:1", {"gpus": 0}, None, {"gres": None}),
        ("mem-per-cpu=2G", {"memory": 2**33}, None, {"mem": "8192M", "mem-per-cpu": None}),
    ],
)
def test_a_jobs_needs_become_options(stack, needs, timeout, expected):
    options = requests.choices(about_job(timeout, **needs), slurm_options.parse(stack), SHAPES)[0]
    assert {name: options.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("shapes", "stack", "needs", "expected"),
    [
        (SHAPES, "", {}, ["gpu:1", None]),
        (SHAPES, "", {"gpus": 2}, ["gpu:2"]),
        (SHAPES, "partition=cpu", {}, [None]),
        (SHAPES, "partition=cpu", {"gpus": 2}, ["gpu:2", None]),
        (SHAPES, "partition=gpu", {"gpus": 9}, ["gpu:9"]),
        (SHAPES, "partition=mixed", {"gpus": "all"}, ["gpu:8", "gpu:4", "gpu:1"]),
        (SHAPES, "partition=mixed", {"gpus": "all", "nodes": 2}, ["gpu:4", "gpu:1"]),
        (WITHOUT_GRES, "", {"gpus": 3}, [None]),
        ([], "partition=gpu", {}, ["gpu:1", None]),
        ([], "partition=gpu", {"gpus": 0}, [None]),
    ],
)
def test_gpus_that_the_user_left_open_are_tried_from_the_most_to_the_fewest(shapes, stack, needs, expected):
    found = requests.choices(about_job(**needs), slurm_options.parse(stack), shapes)
    assert [options.get("gres") for options in found] == expected


def test_a_total_of_gpus_that_the_nodes_cannot_share_is_refused():
    with pytest.raises(HerdError, match="gpus=3 is a total"):
        requests.choices(about_job(own="--gpus=3", nodes=2), {}, SHAPES)


@pytest.mark.parametrize(("printed", "code"), [("768", 3), ("3:0", 3), ("0:15", 0), ("15", 0)])
def test_an_exit_code_is_read_from_old_and_new_versions_of_squeue(printed, code):
    assert commands.exit_code(printed) == code


@pytest.mark.parametrize(
    ("reason", "for_ever"),
    [("QOSMinGRES", True), ("QOSMinCpuNotSatisfied", True), ("MaxMemPerLimit", True), ("QOSMaxGRESPerUser", False)],
)
def test_a_job_that_will_never_start_is_told_from_one_that_waits_its_turn(reason, for_ever):
    assert ("for ever" in explanations.waiting(reason).remedy) == for_ever


def test_a_record_that_another_machine_replaces_during_the_read_is_read_again(monkeypatch):
    monkeypatch.setattr(disk, "read_small", Mock(side_effect=[OSError(errno.ESTALE, "Stale"), b'{"state": "running"}']))
    assert disk.read_intact(Path("state.json")) == {"state": "running"}


def test_uv_keeps_no_cache_and_no_lock_in_a_folder_that_has_no_flock(tmp_path, monkeypatch):
    root = disk.open_root(str(tmp_path))
    monkeypatch.delenv("UV_CACHE_DIR", raising=False)
    monkeypatch.setattr(disk.leases, "in_use", True)
    monkeypatch.setattr(disk.fcntl, "flock", Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented")))
    tools = Installers(root)
    assert not Path(tools.run(tools.uv(), "cache", "dir", quiet=True).strip()).is_relative_to(root)
    assert not (root / "tools/python/.lock").resolve(strict=True).is_relative_to(root)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("ProctrackType = proctrack/linuxproc", True),
        ("ProctrackType = proctrack/cgroup\nSignalChildrenProcesses = no", False),
        ("ProctrackType = proctrack/cgroup\nSignalChildrenProcesses = yes", True),
    ],
)
def test_slurm_s_own_signal_is_waited_for_only_where_it_will_come(monkeypatch, config, expected):
    monkeypatch.setattr(commands, "run", Mock(return_value=config))
    assert commands.signals_every_process() == expected


POLICY = " Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"


@pytest.mark.parametrize(
    ("said", "remedy"),
    [
        ("QOSMaxWallDurationPerJobLimit" + POLICY, "Set `time`"),
        ("QOSMaxSubmitJobPerUserLimit" + POLICY, "when some have ended"),
        ("QOSMinGRES" + POLICY, "Set `qos`"),
        ("Invalid account or account/partition combination specified", "Set `account`"),
    ],
)
def test_an_accounting_refusal_gets_the_remedy_for_its_limit(said, remedy):
    assert remedy in explanations.refusal(said, {}, SHAPES).remedy


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", "time-limit"),
        ("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***", "scancel"),
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.batch cgroup.", "memory"),
        ("", "lost"),
        # "Exceeded job memory limit" goes by way of the controller, and can come too late to be written.
        (
            "slurmstepd-n1: error: StepId=23.batch exceeded memory limit (545 > 200), being killed\n"
            "slurmstepd-n1: error: *** JOB 23 ON n1 CANCELLED AT 2026-01-01T06:50:13 ***",
            "memory",
        ),
        ("slurmstepd: error: StepId=23.batch exceeded virtual memory limit (545 > 200), being killed", "memory"),
    ],
)
def test_a_job_that_slurm_has_forgotten_is_judged_by_its_output(output, cause):
    assert explanations.ending(None, output, began=True).cause == cause
