"""Telling a job that goes on from what it saved from one that starts over."""

import subprocess

import pytest

from gpuherd.agent.jobs.job_folder import JobFolder
from gpuherd.agent.runner.repeats import RepeatWatch

FROM_ZERO = 'for n in $(seq $((3 + TURN))); do echo "Epoch $n/99, loss 0.$RANDOM"; done'
GOING_ON = 'for n in 1 2 3; do echo "step=$TURN$n"; done'


@pytest.mark.parametrize(
    ("script", "progresses"),
    [
        pytest.param(f"{FROM_ZERO}; echo $TURN > last.pt", False, id="saves and never loads"),
        pytest.param("echo $TURN > new; mv new last.pt", False, id="with no log"),
        pytest.param("echo $TURN > last.pt; cat last.pt", False, id="reads only what it has just written"),
        pytest.param(f"{FROM_ZERO}; mkdir v$TURN; echo 1 > v$TURN/last.pt", False, id="a new folder each time"),
        pytest.param("echo $TURN >> train.log", False, id="only a log"),
        pytest.param(f"cat last.pt; {FROM_ZERO}; echo $TURN > last.pt", True, id="loads, and counts anew"),
        pytest.param("mv last.pt old; cat old; rm old; echo $TURN > last.pt", True, id="loads after a rename"),
        pytest.param(f"{GOING_ON}; echo $TURN > scores.json", True, id="its checkpoint is elsewhere"),
        pytest.param("echo done > shard$TURN", True, id="skips the files that exist"),
    ],
)
def test_a_turn_counts_as_progress_unless_it_repeats_the_last(tmp_path, monkeypatch, script, progresses):
    monkeypatch.setattr(JobFolder, "request", {"checkout": "work"})
    job, verdicts = JobFolder(tmp_path, "job"), []
    (job.folder / "outputs").mkdir(parents=True)
    for turn in range(3):
        watch = RepeatWatch(job)
        watch.script_starts()
        with (job.folder / "log.txt").open("a") as log:
            aged = f"TURN={turn}; {script}; find . -type f -newermt 2001-01-01 -exec touch -d @{turn} {{}} +"
            subprocess.run(["bash", "-c", aged], cwd=job.folder / "outputs", stdout=log, stderr=log)
        verdicts.append(watch.made_progress())
    assert verdicts[1:] == [progresses] * 2
