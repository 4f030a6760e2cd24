"""A seeded state machine over the queue, in which two clients give their commands at the same moment.

The jobs keep a diary outside the nodes, which tells what really ran. After each round the queue is left to drain, and
its records are held against that.
"""

import collections
import contextlib
import os
import random

from gpuherd.agent.protocol.batches import is_stalled
from gpuherd.agent.protocol.records import FINAL
from gpuherd.provision.api import Cluster
from tests.faults.lab import Lab
from tests.rig import until

WORKLOAD = """
vars: {V: 1, FAILS: 0, NAP: 0, DIARY: }
cpus: CORES
run: |
  note() { echo "$JOB_ID $ATTEMPT $NODE_RANK $*" >> "$DIARY"; }
  trap 'note over' EXIT
  note began V=$V $([ -z "$A" ] || cat "$A/made") $([ -z "$B" ] || cat "$B/made")
  echo "$JOB_ID" > mine
  [ $NODE_RANK != 0 ] || note trail $(cat "$OUTPUT_DIR/trail" 2>/dev/null)
  [ $NODE_RANK != 0 ] || { echo $ATTEMPT >> "$OUTPUT_DIR/trail"; note saved; }
  sleep $NAP
  [ "$(cat mine)" = "$JOB_ID" ]
  echo "$JOB_ID/$ATTEMPT/$NODE_RANK" > "$OUTPUT_DIR/made"
  [ $ATTEMPT -gt $FAILS ] || exit 7
""".replace("CORES", str(len(os.sched_getaffinity(0)) / 2))
COMMANDS = [
    *["deploy"] * 3,
    *["chain"] * 4,
    *["resume"] * 3,
    *["sweep", "resume_twice", "take_further", "take_further", "rerun", "cancel", "clean", "clean"],
]
Line = collections.namedtuple("Line", "job attempt rank event words")


def _deploy(stack, folder, options):
    with Cluster(stack) as cluster:
        queued = cluster.deploy(folder, **options)
        return [job.id for job in queued] if "sweep" in options else [queued.id]


def _resume(stack, job, values):
    with Cluster(stack) as cluster:
        return [cluster.job(job).resume(values).id]


def _resume_all(stack):
    with Cluster(stack) as cluster:
        return [job.id for job in cluster.resume()]


def _rerun(stack, job):
    with Cluster(stack) as cluster:
        return [cluster.rerun(job).id]


def _fetch_and_clean(stack, lab, job):
    """Results are dropped only once they are home."""
    with Cluster(stack) as cluster:
        cluster.job(job).fetch()
    lab._clean(stack)


class QueueMachine:
    def __init__(self, root, seed):
        self.dice, self.lab = random.Random(seed), Lab(root, nodes=2)
        self.diary, self.folder, self.story = root / "diary", root / "workload", []
        self.folder.mkdir()
        (self.folder / "workload.yaml").write_text(WORKLOAD)
        self.diary.touch()
        self.jobs = {}
        """The records as they were when the queue had last drained, and an empty one for each job since."""
        self.resumes, self.cancelled, self.reruns = collections.Counter(), set(), {}
        self.at_least = {}
        """For each job with parents, the attempts that those had been given when it was deployed."""
        self.was_cut_short = False

    def run(self, rounds):
        self.lab.ok("up")
        self.step("deploy", "deploy")
        for _ in range(rounds):
            self.story.append("round")
            for _ in range(2):
                self.step(self.dice.choice(COMMANDS), self.dice.choice(COMMANDS))
            if (chance := self.dice.random()) < 0.12:
                self.stop()
            elif chance < 0.24:
                self.resize()
            self.drain()
            self.check()

    def step(self, *names):
        """Each command gives the calls that it makes, with what to note of each one's result."""
        calls = [call for name in names for call in getattr(self, name)()]
        for (command, note), done in zip(calls, self.lab.at_once(*(call for call, _ in calls)), strict=True):
            self.story.append(
                f"  {getattr(command[0], '__name__', command[0])}{command[1:]}: {done.value} {done.error}"
            )
            assert done.code in ("", "job"), done.error
            if not done.code:
                note(done.value)

    def _some_job(self, *states):
        recent = list(self.jobs)[-8:]
        fitting = [job for job in recent if self.jobs[job].get("state") in states]
        return self.dice.choice(fitting if fitting and self.dice.random() < 0.8 else recent)

    def _note_new(self, ids):
        self.jobs.update({job: {} for job in ids})

    def _options(self):
        values = {"DIARY": self.diary, "NAP": self.dice.choice([0, 0, 0.3]), "FAILS": self.dice.choice([0, 0, 0, 1])}
        nodes = self.dice.choice(["", 1, 1, len(self.lab.nodes) if len(self.lab.nodes) < 3 else 2])
        return {"set": values, "nodes": nodes}

    # Commands

    def deploy(self):
        return [((_deploy, self.folder, self._options()), self._note_new)]

    def sweep(self):
        return [((_deploy, self.folder, {**self._options(), "nodes": 1, "sweep": {"V": [1, 2]}}), self._note_new)]

    def chain(self):
        parents = {name: self._some_job(None, "succeeded") for name in "AB"[: self.dice.randint(1, 2)]}
        attempts = {job: max(self._attempts_of(job), default=1) for job in parents.values()}

        def note(ids):
            self._note_new(ids)
            self.at_least[ids[0]] = attempts

        options = {**self._options(), "input": {name: f"job:{job}" for name, job in parents.items()}}
        return [((_deploy, self.folder, options), note)]

    def resume(self):
        return [((_resume, self._some_job("failed", "cancelled"), {}), self.resumes.update)]

    def resume_twice(self):
        return self.resume() * 2

    def take_further(self):
        return [((_resume, self._some_job("succeeded"), {"V": self.dice.randrange(10, 99)}), self.resumes.update)]

    def rerun(self):
        job = self._some_job("succeeded")
        before = self.jobs[job]
        if before.get("state") != "succeeded" or before["inputs"] or before["vars"]["FAILS"] != "0":
            return self.deploy()

        def note(ids):
            self._note_new(ids)
            self.reruns[ids[0]] = job, [each["vars"]["V"] for each in before["attempts"] if each["succeeded"]]

        return [((_rerun, job), note)]

    def cancel(self):
        self.cancelled.add(job := self._some_job(None))
        return [(("job", "cancel", job), lambda _: None)]

    def clean(self):
        return [((_fetch_and_clean, self.lab, self._some_job("succeeded", "failed")), lambda _: None)]

    def stop(self):
        self.story.append("  stop")
        self.was_cut_short = True
        self.lab.ok("stop")
        self._resume_all()

    def resize(self):
        count = 3 if len(self.lab.nodes) == 2 else 2
        self.story.append(f"  resize to {count}")
        self.was_cut_short |= count == 2
        self.lab.resize(count)

    def _resume_all(self):
        done = self.lab.do(_resume_all)
        self.story.append(f"  resume --all: {done.value} {done.error}")
        assert not done.code, done.error
        self.resumes.update(done.value)

    def drain(self):
        """Until every job has ended. What a stop or a lost node has cut short takes a `fab resume --all`."""

        def settled():
            jobs = self.lab.ok("jobs")
            return all(job["state"] in FINAL or is_stalled(job) for job in jobs.values()) and jobs

        for _ in range(4):
            self.jobs = until(settled)
            too_wide = [job["id"] for job in self.jobs.values() if self._is_too_wide(job)]
            stuck = [job for job in self.jobs.values() if job["state"] in ("queued", "interrupted")]
            if not stuck:
                self.was_cut_short = False
                return
            assert self.was_cut_short, stuck[0]
            if too_wide:
                assert all(self.jobs[job]["cause"] == "too-large" for job in too_wide if not self.jobs[job]["ended"])
                self.lab.resize(3)
            self._resume_all()
        raise AssertionError(f"The queue does not drain: {stuck[0]}")

    def _is_too_wide(self, job):
        return job["state"] in ("queued", "interrupted") and job["needs"]["nodes"] > len(self.lab.nodes)

    # Invariants

    def lines(self):
        rows = (line.split() for line in self.diary.read_text().splitlines())
        return [Line(job, int(attempt), int(rank), event, words) for job, attempt, rank, event, *words in rows]

    def _attempts_of(self, job):
        return [line.attempt for line in self.lines() if (line.job, line.event) == (job, "began")]

    def check(self):
        lines = self.lines()
        began = [line for line in lines if line.event == "began"]
        starts = collections.Counter(line[:3] for line in began)
        assert max(starts.values(), default=1) == 1, f"started twice: {starts.most_common(1)}"
        for line in began:
            attempt = self.jobs[line.job]["attempts"][line.attempt - 1]
            assert line.words[0] == f"V={attempt['vars']['V']}", f"{line} is recorded with other values"
            self._check_inputs(line, began)
        for job, record in self.jobs.items():
            self._check_end(record)
            assert len(record["attempts"]) <= 1 + self.resumes[job] + len(record.get("stages", ())), record
        for line in (each for each in lines if each.event == "trail"):
            saved = [each.attempt for each in lines if (each.job, each.event) == (line.job, "saved")]
            assert {str(each) for each in saved if each < line.attempt} <= {*line.words}, f"{line} has lost its files"
        for job, (original, values) in self.reruns.items():
            record = self.jobs[job]
            assert "sweep" not in record and record["rerun_of"] == original
            if record["state"] == "succeeded":
                repeated = [each["vars"]["V"] for each in record["attempts"] if each["succeeded"]]
                assert self.resumes[job] or repeated[: len(values)] == values, record
        self._check_exclusiveness(lines)

    def _check_inputs(self, line, began):
        read = line.words[1:]
        assert len(read) == len(self.jobs[line.job]["inputs"]), f"{line} lacks an input"
        assert all(other.words[1:] == read for other in began if other.job == line.job), f"{line} read other bytes"
        for parent, attempt, rank in (word.split("/") for word in read):
            assert rank == "0" and int(attempt) >= self.at_least[line.job][parent], f"{line} read stale outputs"
            assert self.jobs[parent]["attempts"][int(attempt) - 1]["succeeded"], f"{line} read a failure's outputs"

    def _check_end(self, job):
        if job["state"] == "failed":
            assert job["exit_code"] == 7 or job["cause"] == "input-changed", job
        elif job["cause"] == "dependency":
            parents = [self.jobs[parent] for parent in self.at_least[job["id"]]]
            assert any(self._has_gone_wrong(parent) for parent in parents), job
        elif job["state"] == "cancelled":
            assert job["id"] in self.cancelled, job
        else:
            assert job["state"] == "succeeded" and job["attempts"][-1]["succeeded"], job

    def _has_gone_wrong(self, job):
        has_failed = any(attempt["exit_code"] == 7 for attempt in job["attempts"]) or job["state"] == "failed"
        parents = [self.jobs[parent] for parent in self.at_least.get(job["id"], ())]
        return has_failed or job["id"] in self.cancelled or any(map(self._has_gone_wrong, parents))

    def _check_exclusiveness(self, lines):
        running = set()
        for line in lines:
            if line.event == "began":
                running.add(line[:3])
                jobs = {job for job, _, _ in running}
                assert len(jobs) == 1 or not any(self.jobs[job]["needs"].get("whole") for job in jobs), jobs
            elif line.event == "over":
                with contextlib.suppress(KeyError):
                    running.remove(line[:3])
