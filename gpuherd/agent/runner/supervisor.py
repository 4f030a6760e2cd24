"""One job on one node, from its start to its end: meet its other nodes, set up, run, and try again if so asked."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import socket
import time
from pathlib import Path
from typing import Any, Callable, Sequence

from ..files.checkout import Checkout
from ..jobs import failure_causes, heartbeat, job_folder, last_files, neighbours, results
from ..jobs.job_folder import JobFolder
from ..protocol.advice import fab, pulumi
from ..protocol.errors import DISK_FULL, HerdError, SetupError, explain
from ..protocol.records import GRACE, Attempt, Contact, JobRequest, Outcome, Secrets, Stage
from ..protocol.store_records import STORING
from ..system import disk, process_runner, processes
from ..system.process_runner import ProcessRunner
from ..telemetry.sampler import Sampler
from . import borrowing, hangs, launch, launchers, spanning
from .peers import Follower, Leader, PeerMessage, Peers, PeerUnreachable

_TIMED_OUT = 124
_JOIN_SECONDS = 30
GUARD_PATIENCE = 60.0
"""Seconds for which a paid job waits for its node's guard."""
STORE_PATIENCE = 3600.0
"""Seconds for which a spot job waits for the store, at its start and at its end."""
_UNANNOUNCED = Outcome(
    "interrupted",
    reason="The job was not started, since the results store could not be written to. See setup.txt.",
    remedy=f"Once it can, run: {fab('resume')}",
    cause="store",
)
_UNSTORED = Outcome(
    "interrupted",
    reason="The script succeeded, but the store has not taken its results within an hour. They would go with the node.",
    remedy=f"Bring them home now with: {fab('fetch')}",
    cause="store",
)


def start(root: Path, request: JobRequest, private: Secrets, keep: Sequence[int], warnings: Sequence[str]) -> Contact:
    """Start a detached supervisor, and return what followers need to reach it.

    `private` (secrets, signed addresses, the leader's contact) is never written to disk. The supervisor holds the
    descriptors in `keep` open until it needs its room no more, and `warnings` go to the job's set-up log.
    """
    job, names = JobFolder(root, request["about"]["id"]), request["about"]["nodes"]
    lock = job.claim(request)
    with lock:
        peers: Peers
        try:
            if request["rank"]:
                peers = Follower(names[request["rank"]], private["contact"], names[0])
            else:
                peers = leader_for(root, request)
        except BaseException:
            job.finish(Outcome("failed", 1, "The nodes could not reach each other.", cause="network"), time.time())
            raise
        if warnings:
            with (job.folder / "setup.txt").open("a") as log:
                log.writelines(f"Warning: {warning}\n" for warning in warnings)
        supervisor = Supervisor(job, peers, private, room=keep)
        keep = [*keep, lock.fileno(), *(each.fileno() for each in peers.sockets())]
        process_runner.detach(supervisor.run, keep, str(job.folder / "supervisor.log"))
    for each in peers.sockets():
        each.close()
    return peers.contact if isinstance(peers, Leader) else {}


def leader_for(root: Path, request: JobRequest) -> Leader:
    """A follower that comes for what the job has saved is served by a detached process."""

    def answer(caller: socket.socket) -> None:
        process_runner.detach(lambda: borrowing.answer(root, caller), [caller.fileno()], os.devnull)

    leader = Leader(request["about"]["nodes"][1:], request["address"], root, answer)
    leader.lane = request.get("lane")
    return leader


class Supervisor:
    def __init__(self, job: JobFolder, peers: Peers, private: Secrets, room: Sequence[int] = ()) -> None:
        """`room` are the descriptors that book the job's cards, and that tell its worker when they are closed."""
        self.job, self.peers, self.private, self.room = job, peers, private, room
        self.storing_until: float | None = None
        """Once its script has succeeded on spot, the time at which it stops waiting for the store."""
        self.request = job.request
        self.node = self.request["about"]["nodes"][self.request["rank"]]
        self.checkout = Checkout(job.root, self.request["checkout"])
        self.attempts: list[Attempt] = job.state()["attempts"]
        self.time_left: float = self.request["about"]["timeout"] or float("inf")
        self.time_left -= self.request.get("seconds_run", 0)
        self.grace = GRACE
        self.port = 0
        self.workers: list[str] = []
        self.sampler = Sampler(job)
        self.family = processes.NewFamily(job.marker)
        self.contacts = spanning.ContactWatch(self.family, 0, ())
        self.output: hangs.HangWatch | None = None
        self.launchers = launchers.LauncherWatch(self.family, self.request["rank"], len(self.request["about"]["nodes"]))
        self.guarded = self.hung = False
        self.curve = None
        if not self.request["rank"] and (rule := self.request["about"].get("stop_early")):
            from ..telemetry.sweep_curve import CurveWriter

            self.curve = CurveWriter(job, rule)

    def run(self) -> None:
        shutdown = "The node is shutting down."
        signal.signal(signal.SIGTERM, lambda *_: self.job.ask_to_stop("interrupted", shutdown, cause="shutdown"))
        outcome = self._work()
        if outcome.state == "interrupted" and self.request["about"].get("spot"):
            from ..telemetry.saved_work import last_save

            self.job.update(saved_at=last_save(self.job))
        self.job.finish(outcome, time.time())

    def _work(self) -> Outcome:
        if trouble := self._meet_peers():
            return trouble
        retries = self.request["about"]["retries"]
        while True:
            is_last_stage = not self._stages_left()
            trouble, self.output = self._attempt(), None
            if trouble is None and is_last_stage:
                success = Outcome("succeeded", 0) if self.contacts.seen else spanning.ALONE
                return self._store_last_files() or success
            if trouble and not (trouble.retry and retries):
                return trouble
            if trouble:
                retries -= 1
            else:
                self.time_left = self.request["about"]["timeout"] or float("inf")

    def _store_last_files(self) -> Outcome | None:
        """On spot, wait until the store has the files of all nodes. Returns the trouble that came first, if any."""
        if not self.request["about"].get("spot"):
            return None
        self.storing_until = time.monotonic() + STORE_PATIENCE
        self.job.update(phase=STORING, hung_since=None)
        with open(os.devnull, "rb") as nothing:
            for descriptor in self.room:  # Not closed, since the worker's objects still name these numbers here.
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
        self._wait(lambda: self.peers.trouble or last_files.are_stored(self.job, {"attempts": self.attempts}), tick=0.1)
        return self._meet()

    def _stages_left(self) -> list[Stage]:
        """For a rerun, the values of the attempts that have yet to succeed before the one with the job's own."""
        return self.request["about"].get("stages", [])[sum(attempt["succeeded"] for attempt in self.attempts) :]

    def _wait(self, done: Callable[[], object], *watched: Any, tick: float = 0.2) -> None:
        """Keep in touch with the peers, and heed requests to stop, until `done`. `watched` only ends a nap early."""
        while True:
            asked = self._reason_to_stop()
            if asked and not self.peers.meeting:
                self.grace = asked[1]
                self.peers.alarm(asked[0]._replace(node=self.node))
            if done():
                return
            if self.attempts and not self.attempts[-1]["ended"]:
                self.sampler.tend(self.attempts[-1])
                self.contacts.look()
            if self.output and not (self.peers.trouble or self.peers.meeting):
                self._watch_for_hang(self.output)
                if not self.attempts[-1]["ended"] and (refusal := self.launchers.look()):
                    self._fail(1, refusal)
                if self.curve:
                    self.curve.tend()
            for source in select.select([*self.peers.sockets(), *watched], [], [], tick)[0]:
                if isinstance(source, socket.socket) and not self.peers.meeting:
                    self.peers.hear(source)

    def _reason_to_stop(self) -> tuple[Outcome, float] | None:
        """With the seconds that the job has to save. One that only waits for the store has those for that."""
        asked = self.job.stop_request() or self._cap_reached()
        if self.storing_until is None:
            return asked
        if asked:
            self.storing_until = min(self.storing_until, time.monotonic() + asked[1])
        if time.monotonic() < self.storing_until:
            return None
        return asked or (_UNSTORED, 0)

    def _cap_reached(self) -> tuple[Outcome, float] | None:
        """By the last word of a guard that has gone silent. One that is alive asks for the stop itself."""
        beat = heartbeat.read(self.job.root) if self.guarded else None
        if beat and time.monotonic() > max(beat.stop_at, beat.at + 3):
            reason = "The node's guard went silent, and by its last count the budget is used up."
            return Outcome("interrupted", reason=reason, cause="budget"), beat.grace
        return None

    def _await_guard(self) -> None:
        if not self.request["about"]["hourly_usd"]:
            return
        patience = time.monotonic() + GUARD_PATIENCE

        def on_duty() -> bool:
            return heartbeat.read(self.job.root).is_fresh

        self._wait(lambda: self.peers.trouble or on_duty() or time.monotonic() > patience, tick=0.05)
        self.guarded = on_duty()
        if not self.guarded:
            reason = f"The job was not started, since {self.node} has no guard to cap its bill."
            remedy = f"To restart the guard: {pulumi('up')} && {fab('stop', force=True)} && {fab('start')}"
            self.peers.alarm(Outcome("interrupted", None, reason, remedy, self.node, cause="unguarded"))

    def _watch_for_hang(self, output: hangs.HangWatch) -> None:
        """Most ranks never print, so the leader judges, by all nodes."""
        signs = output.look()
        if signs.output or signs.work:
            self.peers.progress(signs.output)
        if not isinstance(self.peers, Leader):
            return
        silent, idle = time.monotonic() - self.peers.progressed, time.monotonic() - self.peers.worked
        if self.hung != (silent >= output.patience.reported):
            self.hung = not self.hung
            self.job.update(hung_since=time.time() - silent if self.hung else None)
        if why := output.patience.verdict(silent, idle):
            self._fail(_TIMED_OUT, why, retry=True)

    def _meet(self) -> Outcome | None:
        """Wait for the other nodes. All then get the same answer: the trouble that came first, if any."""
        self.peers.arrive()
        self._wait(lambda: self.peers.meeting)
        meeting, self.peers.meeting = self.peers.meeting or PeerMessage(), None
        self.port, self.workers = meeting.get("port", 0), meeting.get("workers", [])
        return Outcome(*meeting["verdict"]) if meeting["verdict"] else None

    def _meet_peers(self) -> Outcome | None:
        peers = self.peers
        if isinstance(peers, Leader):
            patience = time.monotonic() + _JOIN_SECONDS
            self._wait(lambda: not peers.expected or peers.trouble or time.monotonic() > patience)
            if peers.expected:
                reason = f"The job never reached {', '.join(sorted(peers.expected))}."
                peers.give_up(Outcome("interrupted", reason=reason, cause="network"))
        return self._meet()

    def _attempt(self) -> Outcome | None:
        """The trouble that ended it. None if it has succeeded on every node."""
        about = self.request["about"]
        stage = next(iter(self._stages_left()), Stage(vars=about["vars"], args=about.get("args", [])))
        self.attempts.append(
            Attempt(
                began=time.time(),
                started=None,
                ended=None,
                exit_code=None,
                hourly_usd=about["hourly_usd"],  # A resumed job may be on other machines.
                code_digest=about.get("code_digest"),
                vars=stage["vars"],
                args=stage["args"],
                succeeded=False,
            )
        )
        self.job.update(state="running", phase="setup", attempt=len(self.attempts), attempts=self.attempts)
        with disk.locked(self.checkout.lock):
            self._try(self._set_up)
            outcome = self._meet()
            if outcome is None and len(self.request["about"]["nodes"]) > 1:
                self._try(self._borrow)
                outcome = self._meet()
            if outcome is None:
                self._try(self._run_script)
            self._put_away()
        self.attempts[-1]["ended"] = time.time()
        self._note_price()
        if self.peers.sockets():  # The others may take long.
            self.job.update(attempts=self.attempts)
        outcome = outcome or self._meet()
        self.attempts[-1]["succeeded"] = outcome is None
        self.job.update(attempts=self.attempts)
        return outcome

    def _note_price(self) -> None:
        """On spot, the attempt is counted at the highest price that the guard had found at its start or its end."""
        attempt, about = self.attempts[-1], self.request["about"]
        if about.get("spot") and (shares := heartbeat.price_shares(self.job.root)).spot < 1:
            before = attempt["hourly_usd"] if "on_demand_usd" in attempt else 0
            attempt["hourly_usd"] = max(before, about["hourly_usd"] * shares.spot)
            attempt["on_demand_usd"] = max(attempt["hourly_usd"], about["hourly_usd"] * shares.on_demand)

    def _try(self, part: Callable[[], None]) -> None:
        try:
            part()
        except OSError as error:
            self._fail(1, explain(error))

    def _step(
        self, body: Callable[[], int | None], log: str, deadline: float = float("inf"), masked: Sequence[str] = ()
    ) -> int | None:
        """The exit code of a step that ended by itself. If it did not, `Peers` has the reason."""
        output = os.open(self.job.folder / log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        step = ProcessRunner(
            body, output, [*self.private["secrets"].values(), *masked], self.job.marker, self.job.note_torn
        )
        os.close(output)
        self._wait(lambda: self.peers.trouble or step.has_ended or time.monotonic() > deadline, step)
        if not step.has_ended:
            if not self.peers.trouble:
                remedy = (
                    f"Raise `timeout` in workload.yaml for new jobs, and go on with: {fab('resume', timeout='12h')}"
                )
                self._fail(_TIMED_OUT, HerdError("The job ran into its timeout.", remedy, "timeout"))
            self._stop(step)
        code = step.result()
        if code is None:
            self.job.kill()
            self.peers.alarm(job_folder.LOST._replace(node=self.node))
        return code

    def _stop(self, step: ProcessRunner) -> None:
        def stopped() -> bool:
            step.stop(self.grace)  # Repeated, since a later request can shorten the grace.
            return step.has_ended

        worth_a_word = time.monotonic() + 2
        self._wait(lambda: stopped() or time.monotonic() > worth_a_word, step)
        if not stopped():
            self.job.update(phase="stopping")
            self._wait(stopped, step)

    def _fail(self, status: int, why: HerdError, retry: bool = False) -> None:
        self.peers.alarm(Outcome("failed", status, why.cause, why.remedy, self.node, retry, why.code))

    def _set_up(self) -> None:
        self._await_guard()
        if self.request["about"].get("spot") and not self.peers.trouble:
            self._announce_attempt()
        if self.peers.trouble:
            return
        disk.remove(self.job.folder / "launch.json")
        self._prepare(lambda: launch.prepare(self.job, self.private, len(self.attempts)))

    def _announce_attempt(self) -> None:
        from ..store.job_records import announce_attempt

        status = self._step(lambda: announce_attempt(self.job, self.node, STORE_PATIENCE), "setup.txt")
        if status and not self.peers.trouble:
            self.peers.alarm(_UNANNOUNCED._replace(node=self.node))

    def _prepare(self, body: Callable[[], int]) -> None:
        code = self._step(body, "setup.txt")
        problem = self.job.launch_plan() if code else {}
        if problem.get("code") == PeerUnreachable.code:  # No fault of the job's, and so no reason to hold its sweep.
            cause, remedy = problem["cause"], problem["remedy"]
            self.peers.alarm(Outcome("interrupted", None, cause, remedy, self.node, cause=PeerUnreachable.code))
        elif code and "cause" in problem:
            self._fail(code, HerdError(problem["cause"], problem["remedy"], problem["code"]))
        elif code:
            self._fail(code, DISK_FULL if self._disk_full() else SetupError("The set-up failed.", "See setup.txt."))

    def _borrow(self) -> None:
        """Take the first node's saved files.

        Nodes share no disk, and in most scripts the first rank saves what every rank then loads.
        """
        if self.request["rank"] and len(self.attempts) > 1:
            self._prepare(lambda: launch.borrow(self.job, self.private["contact"]))

    def _run_script(self) -> None:
        plan = self.job.launch_plan()
        self.attempts[-1]["started"] = time.time()
        self._note_price()
        self.job.update(phase="running", attempts=self.attempts, gpus=plan["gpus"], handed=plan["handed"])
        self._note_neighbours()
        self.output = hangs.HangWatch(self.job, [card["number"] for card in plan["gpus"]])
        self.peers.progress(shown=True)
        meeting_point = (self.peers.address, self.port)
        own = next((each.getsockname()[0] for each in reversed(self.peers.sockets())), "")
        self.contacts = spanning.ContactWatch(
            self.family, self.port, () if self.request["rank"] else self.peers.sockets()
        )
        secrets = {"JOB_SECRET": self.peers.secret, **self.private["secrets"]}
        began = time.monotonic()
        code = self._step(
            lambda: launch.start(self.job, plan, secrets, len(self.attempts), meeting_point, None, own, self.workers),
            "log.txt",
            began + self.time_left,
            launch.credentials_in(plan),
        )
        self.time_left -= time.monotonic() - began
        self.attempts[-1]["exit_code"] = code
        self.contacts.look(now=True)
        self.job.clean_up()
        self._note_neighbours()
        if self.curve:
            self.curve.tend(now=True)
        if not self.peers.trouble and (why := launch.spoiled(self.job)):
            self._fail(code or 1, why)
        if code and not self.peers.trouble:
            self._report_failure(code)

    def _note_neighbours(self) -> None:
        if found := neighbours.of(self.job):
            self.job.update(neighbours=found)

    def _report_failure(self, code: int) -> None:
        last_words = results.tail(self.job.folder / "log.txt")
        if self.peers.sockets() and failure_causes.is_echo(
            last_words
        ):  # Held back, so that the cause is what is reported.
            patience = time.monotonic() + 5
            self._wait(lambda: self.peers.trouble or time.monotonic() > patience)
        given = self.checkout.folder, self.request["about"]["command"], "image" in self.job.launch_plan()
        why = failure_causes.diagnose(code, last_words, self._disk_full(), self.request.get("ignored", []), *given)
        why = neighbours.blame(why, self.job.saved_state().get("neighbours", []))
        reason = f"The script exited with status {code}. {why.cause}".strip()
        self._fail(code, HerdError(reason, why.remedy, why.code), retry=True)

    def _disk_full(self) -> bool:
        return shutil.disk_usage(self.job.folder).free < 1 << 20

    def _put_away(self) -> None:
        # On a full disk the files stay where they are, and are fetched from there.
        with contextlib.suppress(OSError):
            self.checkout.harvest()
            results.prune_earlier(self.job)
