"""From what people write to what Slurm is asked for, and from Slurm's words to ours."""

import pytest

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.slurm import batch_script, commands, explanations
from gpuherd.core import slurm_options
from gpuherd.core.spec import ClusterSpec
from gpuherd.infra.slurm import SlurmBlueprint

SHAPES = commands.read_shapes(
    "cpu*|up|infinite|n/a|1-infinite|40|64|256000|(null)\n"
    "gpu|up|2-00:00:00|1:00:00|1-4|8|32|515000+|gpu:a100:4(S:0-1),shard:16\n"
)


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
        ("", {}, None, {"gres": None, "time": None}),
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
    about = {"workload": "w", "timeout": timeout, "needs": {"nodes": 1, "gpus": "one", "cpus": 1, "memory": 0, **needs}}
    options = batch_script.options_for(about, slurm_options.parse(stack), SHAPES)
    assert {name: options.get(name) for name in expected} == expected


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
