"""The rules for `bottleneck`, on made-up readings."""

import pytest

from gpuherd.provision.report.analysis import analyse
from gpuherd.provision.report.run import load
from tests.made_up_runs import BEGAN, MadeUpRun, scalar_record

IDLE = {"utilisation": 0, "power_w": 70, "memory_mib": 0, "throttle": 1}
HALF = {"utilisation": 30, "power_w": 200, "memory_mib": 5000, "throttle": 0}
SPINNING = {"utilisation": 100, "power_w": 150, "throttle": 0}
FULL_LINK = {"net_sent_bps": 2.3e9 / 8, "link_gbps": 2.5}


@pytest.fixture
def make(tmp_path):
    return lambda **options: MadeUpRun(tmp_path / "job", **options)


def judge(run):
    return analyse(load(run.folder)).bottleneck


def both(run, gpu=None, host=None):
    for node in (0, 1):
        run.host(node, **host or {})
        if gpu is not None:
            run.gpu(node=node, **gpu)
    return run


CASES = {
    "a busy GPU at its power cap": ("gpu", {}, lambda run: run.gpu().host()),
    "a busy GPU after a long compile": (
        "gpu",
        {},
        lambda run: run.gpu(utilisation=lambda t: 97 if t > 0.7 else 60 * (round(t * 120) % 20 == 0)).host(cpu=99),
    ),
    "a busy GPU whose loop waits on the clock": ("gpu", {}, lambda run: run.gpu().timings(data=0.2)),
    "a neighbour's idle GPU": ("gpu", {}, lambda run: run.gpu().gpu(1, **IDLE, in_job=0)),
    "a full link behind hot work": ("gpu", {"nodes": 2}, lambda run: both(run, {}, FULL_LINK)),
    "one warm moment": ("gpu", {}, lambda run: run.gpu(throttle=lambda t: 0x20 * (0.5 < t < 0.55))),
    "full cores": ("input", {}, lambda run: run.gpu(**HALF).host(cpu=97)),
    "one full thread": ("input", {}, lambda run: run.gpu(**HALF).host(job_busiest_thread=0.99)),
    "a slow disk": ("input", {}, lambda run: run.gpu(**HALF).host(iowait=30)),
    "a GPU that flickers": (
        "input",
        {"seconds": 100},
        lambda run: run.gpu(**HALF | {"utilisation": lambda t: 60 * (round(t * 20) % 4 == 0)}).host(cpu=97),
    ),
    "a logged wait for data": ("input", {}, lambda run: run.gpu(**HALF).timings(data=0.2)),
    "a GPU starved to nothing": ("input", {}, lambda run: run.gpu(**HALF | {"utilisation": 1}).timings(data=0.29)),
    "busy GPUs on a full link": ("network", {"nodes": 2}, lambda run: both(run, SPINNING, FULL_LINK)),
    "busy GPUs with data queued": ("network", {"nodes": 2}, lambda run: both(run, SPINNING, {"job_send_queue": 1e6})),
    "every node waits": ("network", {"nodes": 2}, lambda run: run.timings(0, comm=0.2).timings(1, comm=0.21)),
    "all wait but one": ("straggler", {"nodes": 2}, lambda run: run.timings(0, comm=0.2).timings(1, comm=0.01)),
    "one GPU works while one spins": ("straggler", {}, lambda run: run.gpu(0).gpu(1, **SPINNING)),
    "one GPU starves while one spins": ("straggler", {}, lambda run: run.gpu(0, **HALF).gpu(1, **SPINNING)),
    "a hot GPU holds back another": ("thermal", {}, lambda run: run.gpu(0, throttle=0x24).gpu(1, **SPINNING)),
    "a hardware slowdown when hot": ("thermal", {}, lambda run: run.gpu(throttle=0x8, temperature_c=91)),
    "a job on the CPU": ("unused", {}, lambda run: run.gpu(**IDLE).host(cpu=100)),
    "one GPU of two": ("unused", {}, lambda run: run.gpu(0).gpu(1, **IDLE)),
    "a rented GPU outside the job": (
        "unused",
        {"instance_type": "g5.12xlarge"},
        lambda run: run.gpu(0).gpu(1, **IDLE, in_job=0),
    ),
    "a hang after a minute": (
        "unused",
        {"seconds": 7200, "state": "cancelled"},
        lambda run: run.gpu(utilisation=lambda t: 99 * (t < 0.01), power_w=90).timings(during=(0, 0.01)),
    ),
    "a hang after hours": (
        "unused",
        {"seconds": 9000, "every": 30, "state": "running"},
        lambda run: run.gpu(utilisation=lambda t: 99 * (t < 0.9)).timings(during=(0, 0.9)),
    ),
    "a hang inside NCCL": (
        "unknown",
        {"seconds": 9000, "every": 30, "state": "running"},
        lambda run: run.gpu().timings(during=(0, 0.9)),
    ),
    "a pause like the earlier ones": (
        "gpu",
        {"seconds": 9000, "every": 30, "state": "running"},
        lambda run: run.gpu().timings(during=(0, 0.9), points=10),
    ),
    "no files": ("unknown", {}, lambda run: run),
    "three seconds of steps after a compile": (
        "unknown",
        {},
        lambda run: run.gpu(**IDLE).timings(during=(0.99, 0.995)),
    ),
    "three readings": ("unknown", {"seconds": 20}, lambda run: run.gpu(**IDLE)),
    "MIG's missing utilisation": ("unknown", {}, lambda run: run.gpu(utilisation=None, power_w=434).host(cpu=99)),
    "a compile under way": ("unknown", {"seconds": 90, "state": "running"}, lambda run: run.gpu(**IDLE).host(cpu=99)),
    "a compile with blips": (
        "unknown",
        {"seconds": 100, "state": "running"},
        lambda run: run.gpu(**HALF | {"utilisation": lambda t: 20 * (round(t * 20) % 4 == 0)}).host(cpu=99),
    ),
    "a few idle readings of a GPU in use": (
        "unknown",
        {"seconds": 40},
        lambda run: run.gpu(**HALF | {"utilisation": 0}).host(),
    ),
    "a GPU that only holds memory": ("unused", {}, lambda run: run.gpu(**HALF | {"utilisation": 0}).host()),
    "a few readings, one of them idle": (
        "unknown",
        {"seconds": 35},
        lambda run: run.gpu(utilisation=lambda t: 99 * (not 0.5 < t < 0.6)).host(),
    ),
    "slack everywhere": ("unknown", {}, lambda run: run.gpu(**HALF).host()),
    "busy but cool on a quiet link": ("unknown", {"nodes": 2}, lambda run: both(run, SPINNING)),
    "a neighbour's busy GPU": ("unknown", {}, lambda run: run.gpu(in_job=0).host()),
    "two unlike GPUs": ("unknown", {}, lambda run: run.gpu(0).gpu(1, name="T4", **SPINNING)),
    "one long stall": ("unknown", {}, lambda run: run.timings(data=lambda t: 9 * (t == 0.5))),
    "waits in other units": ("unknown", {}, lambda run: run.timings(step=0.3, data=12)),
    "nodes that queue for cores": (
        "unknown",
        {"nodes": 2},
        lambda run: (
            both(run, host={"job_cpu_wait": 0.6, "job_send_queue": lambda t: 1e6 * (t < 0.4)})
            .timings(0, comm=0.2)
            .timings(1, comm=0.2)
        ),
    ),
    "a node that the scheduler slights": (
        "unknown",
        {"nodes": 2},
        lambda run: (
            run.host(0, job_cores=0.5).host(1, job_cores=0.5, job_cpu_wait=0.5).timings(0, comm=0.15).timings(1)
        ),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_verdict_follows_the_evidence(make, case):
    verdict, options, fill = CASES[case]
    found = judge(fill(make(**options)))
    assert found.verdict == verdict, found
    assert found.advice
    assert "nan" not in found.summary + found.advice


def test_set_up_and_compile_are_shown_apart(make):
    run = make(seconds=1000, setup=200).gpu(utilisation=lambda t: 96 * (0.6 < t <= 0.95)).timings(during=(0.6, 0.95))
    found = analyse(load(run.folder))
    assert found.phases.seconds() == pytest.approx({"setup": 200, "warmup": 603.5, "steady": 346.5, "wind_down": 50})
    assert found.bottleneck.evidence["gpu_utilisation_percent"] == 96


def with_a_leap(run):
    """600 seconds of steps, of which one takes 360."""
    path, moment = run.folder / "node0/outputs/events.out.tfevents.1.host", run.started
    path.parent.mkdir()
    with path.open("wb") as file:
        for step in range(1, 242):
            moment += (seconds := 360 if step == 181 else 1)
            file.write(scalar_record("time/step", moment, step, seconds))
            file.write(scalar_record("rate/images_per_s", moment + 0.002, step, 100 / seconds))
    return analyse(load(run.folder))


def test_a_second_long_compile_is_no_stall(make):
    assert with_a_leap(make(seconds=1000, state="running").host()).phases.stall is None


def test_a_compile_in_the_middle_is_warm_up(make):
    found = with_a_leap(make().gpu(utilisation=lambda t: 0 if 0.3 < t < 0.9 else 97).host(job_busiest_thread=1))
    assert (found.phases.warmup, found.phases.steady, found.usage.rate) == pytest.approx((361, 239, 100))
    assert found.bottleneck.verdict == "gpu"


def test_a_short_job_with_few_points_is_steady_only_between_them(make):
    found = analyse(load(make(seconds=100).host().timings(step=0.2, points=4, during=(0.5, 0.9)).folder))
    assert (found.phases.warmup, found.phases.steady, found.usage.step_seconds) == pytest.approx((60, 30, 0.2))
    assert found.bottleneck.advice == "Let it run for a few minutes."


@pytest.mark.parametrize(("step", "advice"), [(0.3, "Give the GPU more work"), (0.1, "Validate and save less often")])
def test_a_loader_that_keeps_up_is_not_blamed(make, step, advice):
    run = make().gpu(**HALF).host(job_busiest_thread=0.99).timings(step=step).curve("loss/train", 1)
    assert judge(run).advice.startswith(advice)


def test_a_failed_job_is_not_told_to_run_for_longer(make):
    found = analyse(load(make(seconds=2, state="failed").folder))
    assert found.bottleneck.advice == found.training.advice == "See why it failed: fab logs --job job"


def test_the_pause_between_attempts_is_not_counted(make):
    spans = [(0, 60, 260), (450, 460, 660)]
    attempts = [{"began": BEGAN + a, "started": BEGAN + b, "ended": BEGAN + c} for a, b, c in spans]
    found = analyse(load(make(attempts=attempts).gpu(utilisation=lambda t: 0 if 0.34 < t < 0.66 else 98).folder))
    assert (found.phases.setup, found.bottleneck.evidence["gpu_utilisation_percent"]) == (70, 98)


def test_idle_gpus_are_priced_and_a_smaller_type_is_named(make):
    run = make(instance_type="g5.12xlarge", hourly_usd=5.672, seconds=3600).host(cores=48, cpu=3)
    run.gpu(0, memory_mib=18000)
    for number in (1, 2, 3):
        run.gpu(number, **IDLE)
    found = judge(run)
    assert found.evidence["idle_cost_usd"] == pytest.approx(5.672 * 3 / 4, rel=0.01)
    assert found.advice.startswith("Try g6.xlarge, at $0.80 an hour instead of $5.67")


def test_no_type_is_named_that_the_job_would_not_fit(make):
    run = make(instance_type="p5.4xlarge").gpu(**HALF | {"memory_mib": 70000}).host().timings(data=0.2)
    assert judge(run).advice.startswith("Prepare batches ahead")
