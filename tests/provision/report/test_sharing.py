"""`fab report` on jobs that ran beside others, and on those that could."""

import pytest

from gpuherd.provision.report import summary
from gpuherd.provision.report.analysis import analyse
from gpuherd.provision.report.run import load
from tests.made_up_runs import MadeUpRun, concurrent

IDLE = {"utilisation": 0, "power_w": 70, "memory_mib": 0, "throttle": 1}
LIGHT = {"utilisation": 20, "power_w": 200, "memory_mib": 5000, "throttle": 0}
SHARED = concurrent(0.25, neighbours=["a", "b", "c"])


@pytest.fixture
def make(tmp_path):
    return lambda **options: MadeUpRun(tmp_path / "job", **options)


def found(run):
    return analyse(load(run.folder))


@pytest.mark.parametrize(
    ("job", "gpu", "share"),
    [
        ({}, LIGHT, 0.25),
        ({}, LIGHT | {"utilisation": 40}, 0.5),
        ({}, LIGHT | {"memory_mib": 20000}, 0.5),
        ({}, LIGHT | {"memory_mib": 40000}, None),
        ({}, LIGHT | {"utilisation": 70}, None),
        ({}, LIGHT | {"memory_total_mib": None}, None),
        ({}, IDLE, None),
        ({"seconds": 15}, LIGHT, None),
        ({"seconds": 100, "state": "running"}, LIGHT, None),
        (concurrent(), LIGHT, 0.25),
        (concurrent(0.25), LIGHT, None),
        (concurrent(0.5, neighbours=["a"]), LIGHT, 0.25),
    ],
)
def test_a_share_is_suggested_when_both_load_and_memory_fit_a_smaller_one(make, job, gpu, share):
    suggested = found(make(**job).gpu(**gpu).host()).share
    assert (suggested and suggested.gpus) == share


def test_a_job_with_two_cards_gets_no_share_and_one_with_loaders_books_their_cores(make):
    run = make().gpu(**LIGHT).host(job_cores=3.8)
    assert "`gpus: 0.25` and `cpus: 4`" in found(run).share.advice
    assert found(run.gpu(1, **LIGHT)).share is None


@pytest.mark.parametrize(
    ("alone", "readings"),
    [
        ("gpu", lambda run: run.gpu().host()),
        ("input", lambda run: run.gpu(**LIGHT).host(cpu=99)),
        ("input", lambda run: run.gpu(**LIGHT).host(iowait=40)),
        ("input", lambda run: run.gpu(**LIGHT).host(job_cpu_wait=2).timings(data=0.2)),
    ],
)
def test_what_may_be_the_neighbours_load_gives_no_verdict(tmp_path, alone, readings):
    assert found(readings(MadeUpRun(tmp_path / "alone"))).bottleneck.verdict == alone
    finding = found(readings(MadeUpRun(tmp_path / "shared", **SHARED))).bottleneck
    assert finding.verdict == "unknown" and "share" in finding.summary
    assert not {"cpu_percent", "iowait_percent", "gpu_utilisation_percent"} & finding.evidence.keys()


def test_a_full_link_beside_other_jobs_is_not_the_jobs(make):
    run = make(**concurrent(on=["node1", "node3"]))
    for rank in (0, 1):
        run.gpu(node=rank, **LIGHT).host(rank, net_sent_bps=2.4e9 / 8, link_gbps=2.5)
    assert found(run).bottleneck.verdict == "unknown"
    assert [gpu.label for gpu in found(run).usage.gpus] == ["node1 GPU 0", "node3 GPU 0"]


@pytest.mark.parametrize(
    ("verdict", "readings"),
    [
        ("input", lambda run: run.gpu().host().timings(data=0.2)),
        ("input", lambda run: run.gpu(**LIGHT).host(job_busiest_thread=0.99)),
        ("unused", lambda run: run.gpu(**IDLE).host()),
    ],
)
def test_what_is_the_jobs_own_doing_is_still_found_on_a_shared_card(make, verdict, readings):
    assert found(readings(make(**SHARED))).bottleneck.verdict == verdict


def test_the_other_cards_of_a_rented_node_are_not_a_concurrent_jobs_waste(make):
    run = make(instance_type="g5.12xlarge", **concurrent()).gpu(3).gpu(0, **IDLE, in_job=0).host()
    assert found(run).bottleneck.verdict == "gpu"
    assert summary.hardware(found(run)) == "node2 (g5.12xlarge), 1 x NVIDIA H100"
    assert summary.cost(found(run)).endswith("for 25% of its node")


@pytest.mark.parametrize(
    ("job", "advised"), [({}, True), (concurrent(), True), (concurrent(0.25), False), (SHARED, False)]
)
def test_a_cheaper_type_must_beat_the_part_of_the_node_that_the_job_pays_for(make, job, advised):
    run = make(instance_type="g5.12xlarge", **job).gpu(**LIGHT).host(cpu=5, job_busiest_thread=0.99)
    advice = found(run).bottleneck.advice
    assert ("Try g4dn.xlarge" in advice) == advised
    assert ("$1.42 for 25% of this node" in advice) == (job == concurrent())


def test_the_report_names_a_share_an_early_stop_and_what_a_job_waits_for(project):
    runs = project.folder / "runs"
    MadeUpRun(runs / "stopped", **concurrent(state="cancelled", cause="stopped-early")).gpu(**LIGHT).timings()
    MadeUpRun(runs / "waits", **concurrent(on=[], state="queued", attempts=[], seconds=0, reason="It needs a GPU."))
    said = project.fab("report", "--job", "stopped", "--job", "waits").stdout
    for text in ("on node2, 1 x NVIDIA H100, stopped early", "`gpus: 0.25`", "It needs a GPU.", "has not started"):
        assert text in said
    assert "gpus: 0.25" in (runs / "stopped/report.html").read_text()
