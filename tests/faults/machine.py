"""A seeded state machine over the user's commands, with a fault before or in many of them.

The jobs keep notes outside the nodes, which tell what really happened. Three invariants are checked against those:
every saved byte is home, in the store or on a live disk, unless it was given up with --force; the spend stays under
the cap and never reads lower; and no reported state is false.
"""

import os
import random
import shutil
import signal
import time

from gpuherd.agent.system import processes
from tests.faults.lab import Lab, failing_write, interrupt, spoil, work_dir
from tests.rig import mentioning, until

STEPS = 6
SMALL_BUDGET = 20
"""Dollars, and so seconds of the cluster. The guard begins to stop after 8."""
PREAMBLE = """
note() { echo "$@" >> "$WITNESS/$JOB_ID.$NODE_RANK"; }
save() { echo "$JOB_ID $1" > "${2:-$OUTPUT_DIR}/$1"; note saved "${3:-outputs}/$1"; }
note began; save first; save second . files
"""
SCRIPTS = {
    "quick": "note done",
    "fails": "note failed; exit 3",
    "linked": 'mkdir -p "$CACHE_DIR/$JOB_ID"; ln -s "$CACHE_DIR/$JOB_ID" ckpt; save third ckpt files/ckpt; note done',
    "locked": "mkdir shut; save third shut files/shut; chmod 000 shut; note locked; note done",
    "endless": "trap 'save last; note stopped; exit 1' TERM; sleep 600 & note waiting; wait",
}
COMMANDS = ["deploy", "deploy", "fetch", "jobs", "status", "stop", "start", "clean", "cancel"]
FAULTS = ["spoil"] * 5 + ["store_away", "store_deleted", "kill_guard", "crash", "clock_jump"] + ["no_fault"] * 5


class Machine:
    def __init__(self, root, seed):
        self.dice = dice = random.Random(seed)
        nodes, self.budget = dice.choice([1, 1, 1, 2]), dice.choice([None, *[1e6] * 4, SMALL_BUDGET])
        self.lab = Lab(root, nodes, 3600 / nodes if self.budget else 0, self.budget)
        self.witness, self.diary = root / "witness", []
        self.witness.mkdir()
        self.deployed, self.spoilt = [], []
        self.hit = self.cleaned = self.store_hit = self.away = False
        """A job may have been ended from outside; results were dropped from a node; the store has lost something."""
        self.spent, self.ran, self._running_since = 0, 0, None

    def run(self):
        self.lab.ok("up")
        self._clock_in()
        self.deploy()
        for _ in range(STEPS):
            self._step(getattr(self, self.dice.choice(FAULTS)))
            self._step(getattr(self, self.dice.choice(COMMANDS)))
        if self.budget == SMALL_BUDGET:
            until(lambda: not self._clock_in(), 90)
        self.end()

    def _step(self, step):
        self.diary.append(step.__name__)
        self._clock_in()
        step()
        self._clock_in()
        self.check_nothing_is_lost()

    def do(self, command, *arguments, safely=False):
        """One command in three is interrupted, or has a write fail."""
        dice, fault = self.dice, None
        if not safely and dice.random() < 1 / 3:
            number, kind = int(1.06 ** dice.randrange(100)), dice.choice([signal.SIGINT, signal.SIGKILL, "write"])
            fault = failing_write(number % 12) if kind == "write" else interrupt(number, kind)
            self.diary.append(f"  {kind!r} at {number}")
        done = self.lab.do(command, *arguments, fault=fault)
        self.diary.append(f"  {command}: {done.code or 'ok'} {done.error}")
        return done

    # Faults

    def no_fault(self):
        pass

    def spoil(self):
        """Any file that gpuherd keeps, or one that it has fetched. What a job saved is left alone on its node."""
        lab, node = self.lab, self.dice.choice(self.lab.nodes)
        areas = {
            "node": [*node.folder.glob("*.json"), *work_dir(node).glob("*.*"), *work_dir(node).glob("work/*.*")],
            "job": list(work_dir(node).glob("jobs/*/*.json")),
            "upload": list(work_dir(node).glob("blobs/*")),
            "books": [*lab.store.glob("config/*"), *lab.store.glob("nodes/*/*"), *lab.home.glob("ledgers/*")],
            "store": list(lab.store.glob("results/**/*")),
            "home": [lab.home / "version", *lab.runs.glob("20*/job.json"), *lab.runs.glob("20*/.fetched/**/*")],
            "results": [] if self.cleaned else list(lab.runs.glob("20*/node*/*/*")),
        }
        area, how = self.dice.choice([*areas, "job", "store"]), self.dice.choice(["torn", "emptied", "removed"])
        files = sorted(path for path in areas[area] if path.is_file() and not path.name.endswith("lock"))
        if files and not (area == "results" and how == "torn"):  # That cannot be told from the user's edit.
            self.diary.append(f"  {how}: {(path := self.dice.choice(files))}")
            try:
                spoil(path, how)
            except FileNotFoundError:  # It was a draft.
                return
            self.spoilt.append(str(path))
            self.store_hit |= area == "store"
            self.hit |= area in ("job", "upload", "books")

    def store_away(self):
        """Or back again."""
        store, aside = self.lab.store, self.lab.root / "store aside"
        self.hit = self.store_hit = True
        if self.away:
            store.unlink()
            self.away = False
            if not _replace(aside, store):  # A guard has been quicker, and made a new one.
                shutil.rmtree(aside)
        elif store.exists():
            store.rename(aside)
            while not self.away:
                shutil.rmtree(store, ignore_errors=True)
                self.away = _replace(_touched(self.lab.root / "obstacle"), store)

    def store_deleted(self):
        self.hit = self.store_hit = True
        if not self.away:
            shutil.rmtree(self.lab.store, ignore_errors=True)

    def kill_guard(self):
        node = self.dice.choice(self.lab.nodes)
        if guard := node.guard():
            processes.send([guard], signal.SIGKILL)
            until(lambda: node.guard() not in (None, guard) or not node.sshd(), 60)

    def crash(self):
        self.hit = True
        processes.kill_all(self.dice.choice(self.lab.nodes).processes)

    def clock_jump(self):
        """The client's clock, which on `local` is also how old the store's files look to it."""
        self.lab.clock_error = self.dice.choice([-1e5, -30, 0, 0, 5])
        self.diary.append(f"  by {self.lab.clock_error}")
        self.spent = 0

    # Commands

    def deploy(self):
        kind = self.dice.choice(["quick", *SCRIPTS])
        queued = self._endless_ones()
        more = f"vars: {{WITNESS: '{self.witness}'}}"
        wait = kind != "endless" and not queued and self.dice.random() < 0.7
        self.diary.append(f"  {kind}, {wait=}")
        done = self.do("deploy", PREAMBLE + SCRIPTS[kind], wait, more, safely=kind == "endless")
        if not done.code:
            self.deployed.append((done.value, kind))
        self.hit |= bool(done.code)

    def _endless_ones(self):
        notes = self.notes()
        return [job for job, kind in self.deployed if kind == "endless" and "stopped" not in notes.get((job, 0), ())]

    def fetch(self):
        if self.deployed:
            job, before = self.dice.choice(self.deployed)[0], self.notes()
            if not (done := self.do("fetch", job)).code and "went down" not in done.said:
                self.check_home(job, before, locked_too=False)

    def jobs(self):
        before = self.notes()
        if not (done := self.do("jobs")).code:
            self.check_states(done.value, before)
            if all(node.sshd() for node in self.lab.nodes) and "unreachable" not in done.said:
                begun = {job for job, rank in before if not rank}
                assert begun <= done.value.keys(), "a job is taken for absent"

    def status(self):
        before, ran = self._servers(), self.ran
        if (done := self.do("status")).code:
            return
        found = done.value
        assert not found["destroyed"]
        for node, was, now in zip(found["nodes"], before, self._servers(), strict=True):
            assert was != now or (node["state"] != "stopped") == now, node
        assert found["spent_usd"] >= self.spent - 1, "the spend has gone down"
        self.spent = found["spent_usd"]
        if self.budget and not self.lab.clock_error and all(before):
            assert self.spent >= ran - 10, "the spend reads too low"

    def stop(self):
        self.hit = True
        if not self.do("stop").code:
            assert not any(self._servers())

    def start(self):
        self.do("start")

    def clean(self):
        self.cleaned = True
        self.do("clean")

    def cancel(self):
        if self.deployed:
            self.hit = True
            self.do("job", "cancel", self.dice.choice(self.deployed)[0])

    def end(self):
        """By `pulumi destroy` and a fetch, or by `fab down`, which is forced if it has to be."""
        lab = self.lab
        self.diary.append("end")
        locked = any("locked" in lines for lines in self.notes().values())
        whole = not (self.store_hit or self.spoilt or self.cleaned or locked)
        if whole and self.dice.random() < 0.5:
            lab.ok("destroy")
            for job in {job for job, _ in self.notes()}:
                lab.do("fetch", job)
                self.check_home(job, self.notes())
        for attempt in range(3):
            if attempt == 2:
                self.do("start", safely=True)
            done = self.do("down", safely=attempt > 0)
            self.check_nothing_is_lost()
            if not done.code:
                for job in {job for job, _ in self.notes()}:
                    self.check_home(job, self.notes())
                break
        else:
            locked = any("locked" in lines for lines in self.notes().values())
            excuse = locked or self.store_hit or self.spoilt or self.budget == SMALL_BUDGET
            assert excuse, "fab down refuses for no reason"
            self.do("down", True)
            assert not self.do("down", True, safely=True).code
        assert not lab.exists()
        until(lambda: not mentioning(f"GPUHERD_LOCAL_NODE={lab.home}/"), 30)
        if not (done := self.do("status", safely=True)).code:
            assert done.value["destroyed"] or not any(node["state"] != "gone" for node in done.value["nodes"])

    # Invariants

    def notes(self):
        return {
            (path.stem, int(path.suffix[1:])): path.read_text().splitlines() for path in sorted(self.witness.iterdir())
        }

    def _saved(self, notes):
        for (job, rank), lines in notes.items():
            for path in (line.split()[1] for line in lines if line.startswith("saved")):
                yield job, rank, path, f"{job} {os.path.basename(path)}\n"

    def check_home(self, job, notes, locked_too=True):
        for _, rank, path, content in (each for each in self._saved(notes) if each[0] == job):
            if locked_too or "shut" not in path:
                home = self.lab.runs / job / f"node{rank}" / path
                assert home.is_file() and home.read_text() == content, f"{home} is not home"

    def check_nothing_is_lost(self):
        """Contents are unique, so wherever a file lies, one with its content has to be found."""
        wanted = {content.encode() for *_, content in self._saved(self.notes())}
        for _ in range(3):  # A file may be on its way from one folder to another.
            for folder, inner, names in os.walk(self.lab.root):
                inner[:] = [name for name in inner if name != "agent"]
                wanted -= {_small(f"{folder}/{name}") for name in names}
            if not wanted or (os.getuid() and all(b"third" in each for each in wanted)):  # Only root reads `shut`.
                return
        raise AssertionError(f"lost: {wanted}")

    def check_states(self, jobs, before):
        now = self.notes()
        for job, record in jobs.items():
            notes = [now.get((job, rank), []) for rank in range(len(self.lab.nodes))]
            done, state = all("done" in lines for lines in notes), record["state"]
            assert state != "succeeded" or done, record
            assert state != "unknown" or any(job in path for path in self.spoilt), record
            if not self.hit and self.budget != SMALL_BUDGET:
                assert state in ("queued", "running", "succeeded" if done else "failed"), record
                assert state != "failed" or any("failed" in lines for lines in notes), record
            if record["fetched"]:
                self.check_home(job, before)

    def _servers(self):
        return [bool(processes.with_argument("sshd:", f"{node.folder}/sshd_config")) for node in self.lab.nodes]

    def _clock_in(self):
        """Adds to `ran` what the nodes are known to have run, in dollars. Returns whether any runs."""
        servers = [processes.with_argument("sshd:", f"{node.folder}/sshd_config")[:1] for node in self.lab.nodes]
        now, (then, before) = time.monotonic(), self._running_since or (0, [])
        self.ran += sum(now - then for each in servers if each and each in before) / len(servers)
        self._running_since = now, servers
        assert not self.budget or self.ran <= self.budget, "the cap did not hold"
        return any(servers)


def _small(path):
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(100)
    except OSError:
        return b""


def _touched(path):
    path.touch()
    return path


def _replace(source, target):
    try:
        os.replace(source, target)
    except OSError:
        return False
    return True
