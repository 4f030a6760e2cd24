"""Today's code goes on with what a release left in a Slurm cluster's shared folder."""

import contextlib

import pytest

import gpuherd
from tests.hosts import Hosts
from tests.release.releases import SINCE_SWEEPS
from tests.rig import until
from tests.slurm import Slurm

pytestmark = pytest.mark.heavy
RELEASES = SINCE_SWEEPS
WORKLOAD = """\
login: false
vars: {LABEL: "", NEEDS: /}
run: |
  echo "$LABEL, attempt $ATTEMPT" | tee -a "$OUTPUT_DIR/saved"
  [ -z "${DATA:-}" ] || cp "$DATA" "$OUTPUT_DIR/input"
  [ -e "$NEEDS" ] || exit 3
"""


@pytest.fixture
def slurm():
    with contextlib.closing(Hosts()) as hosts, contextlib.closing(Slurm(hosts)) as made:
        yield made


def leave_jobs(cluster, workload, mended):
    """Leaves a sweep that succeeded, a job that failed, and one that was cancelled before it had a folder."""
    sweep = cluster.deploy(workload, sweep={"LABEL": ["one", "two"]}, name="sweep")
    failed = cluster.deploy(workload, set={"LABEL": "failed", "NEEDS": mended})
    assert (sweep.wait(), failed.wait()) == (0, 3)
    with open(f"{workload}/later.yaml", "w") as later, open(f"{workload}/workload.yaml") as usual:
        later.write(usual.read() + "slurm: begin=now+1hour\n")
    cancelled = cluster.deploy(f"{workload}/later.yaml", set={"LABEL": "cancelled"})
    cancelled.cancel()
    return [job.id for job in (*sweep, failed, cancelled)]


def output(job, name="saved"):
    return (job.fetch() / "node0/outputs" / name).read_text().splitlines()


def test_ended_jobs_are_listed_fetched_resumed_rerun_and_chained(slurm, project, release, monkeypatch):
    workload, mended = project.workload("diary", WORKLOAD), project.root / "mended"
    with release.driving(project):
        release.init(project)
        slurm.use(project)
        ids = release.call(project, leave_jobs, workload, mended)
    until(lambda: not slurm.queue())
    project.up()
    assert project.states() == dict(zip(ids, ["succeeded", "succeeded", "failed", "cancelled"], strict=True))

    mended.touch()
    project.enter(monkeypatch)
    with gpuherd.connect(project.folder) as cluster:
        one, two, failed, _ = map(cluster.job, ids)
        assert [job.id for job in cluster.jobs("sweep")] == ids[:2]
        assert (one.logs(), output(two)) == ("one, attempt 1\n", ["two, attempt 1"])
        resumed, again = failed.resume(), cluster.rerun(one)
        child = cluster.deploy(workload, input={"DATA": f"job:{two.id}/saved"})
        assert [job.wait() for job in (resumed, again, child)] == [0, 0, 0]
        assert output(resumed) == ["failed, attempt 1", "failed, attempt 2"]
        assert (output(again), output(child, "input")) == (["one, attempt 1"], ["two, attempt 1"])
