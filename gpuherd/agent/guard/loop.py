"""Watches a node's cost, idleness and spot notices, mirrors its results, and winds it down in time.

It has no means of stopping a machine: `run` returns, and whoever started it does what suits the backend.
Everything that can block runs in a thread of its own, so that the main one always meets the deadline.
"""

from __future__ import annotations

import contextlib
import errno
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Callable, NamedTuple

from ..jobs import batches, heartbeat, job_folder
from ..jobs.queue import unfinished
from ..protocol import budget
from ..protocol.errors import HerdError
from ..protocol.records import GRACE
from ..store.mirror import Mirror
from . import held_jobs, stopped_disk
from .activity import Activity
from .ledgers import LedgerWriter
from .notifications import Notifier

SPOT_REASON = "AWS took the spot instance back."
_SPOT_POLL = 3
_SPOT_SECONDS = 110
"""Of the two minutes that a notice gives, what is left for sure when it is seen."""
_SHUTDOWN_SECONDS = 130
"""systemd waits 150."""
_IDLE_SAVE_SECONDS = 900
_INPUT_SECONDS = 60
_DISK_SECONDS = 60
_NOTIFY_SECONDS = 2
_PRICE_SECONDS = 60
_GIVE_BACK_SECONDS = 10
"""Of the time that the ledger allows for going off."""
_LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR)
"""Failures of a store on a disk that waiting does not mend."""


class NodeStop(NamedTuple):
    cause: str
    reason: str
    seconds: float
    """The time that there is to wind down."""


SHUTDOWN = NodeStop("shutdown", "The node was shut down.", _SHUTDOWN_SECONDS)

HELD = NodeStop(
    "held", "No job can go on by itself after the loss of a node, so nothing stays rented.", _IDLE_SAVE_SECONDS
)


def is_for_good(cause: str) -> bool:
    """Whether the guard has stopped the node itself, so that no other machine is to take its place."""
    return cause in ("budget", "idle", "held", "cut-off")


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} seconds" if seconds < 120 else f"{seconds / 60:.0f} minutes"


def _report(error: BaseException) -> None:
    with contextlib.suppress(OSError):
        print(f"gpuherd guard, {time.ctime()}: {error!r}", file=sys.stderr, flush=True)


def within(seconds: float, work: Callable[[], object]) -> bool:
    """Whether `work` ended in time and without an error. If it is late it is left behind."""
    done = threading.Event()

    def run() -> None:
        try:
            work()
            done.set()
        except Exception as error:
            _report(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(max(0, seconds))
    return done.is_set()


def end_jobs(root: Path, stop: NodeStop, grace: float) -> None:
    end = time.monotonic() + grace
    batches.pause(root)
    while waiting := list(unfinished(root)):
        for job in reversed(waiting):  # The last first, so that none moves up the queue and starts.
            if not job.stop_request():
                job.ask_to_stop("interrupted", stop.reason, max(0, end - time.monotonic()), stop.cause)
        time.sleep(0.05)


class Guard:
    def __init__(
        self,
        root: Path,
        accountant: LedgerWriter,
        activity: Activity,
        mirror: Mirror | None = None,
        spot_notice: Callable[[], object] | None = None,
        notifier: Notifier | None = None,
    ) -> None:
        self.notifier = notifier or Notifier(accountant.store, root, accountant.ledger.node)
        self.root, self.accountant, self.activity = root, accountant, activity
        self.mirror, self.spot_notice = mirror, spot_notice
        self.mirrored = False
        """After `wind_down`: the store has all of the node's jobs and notebooks."""
        self._news: NodeStop | None = None
        self._woken, self._closed = threading.Event(), threading.Event()
        self._ledger_lock, self._beat_lock = threading.Lock(), threading.Lock()
        self._warned: set[tuple[str, float | None]] = set()
        self._mirror_due = 0.0
        self._working = False

    def run(self, finished: Callable[[], bool] = lambda: False) -> NodeStop | None:
        """Returns why the node must stop. None once `finished` is true; SIGTERM gives the cause `shutdown`."""
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=self._tell, args=[SHUTDOWN]).start())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        self.accountant.look()
        if is_for_good(cause := self.accountant.ledger.follows):
            return NodeStop(cause, "The node had been stopped, and was rented again all the same.", _SHUTDOWN_SECONDS)
        self._repeat(self._beat)
        self._repeat(self._write_ledger)
        self._repeat(self._watch_jobs)
        self._repeat(lambda: self.notifier.watch(self.accountant.outlook))
        if self.accountant.backstop:
            self._repeat(self._arm)
        if self.accountant.limits.spot:
            self._repeat(self._watch_held_jobs)
        if self.accountant.spot_price:
            self._repeat(self._read_price)
        if self.mirror:
            self._repeat(self._copy)
            self._repeat(self._keep_inputs)
        if self.mirror and self.accountant.limits.spot:
            self._repeat(self._copy_queue)
        if self.spot_notice:
            self._repeat(self._listen)
        while not (stop := self._news or self._limit_reached()):
            if finished():
                return None
            self._woken.wait(min(1, self.accountant.outlook.wind_down - self.accountant.clock()))
        return stop

    def _tell(self, stop: NodeStop) -> None:
        self._news = self._news or stop
        self._woken.set()

    def _limit_reached(self) -> NodeStop | None:
        outlook, now = self.accountant.outlook, self.accountant.clock()
        limits = outlook.limits
        if now >= outlook.wind_down:
            seconds = limits.grace + limits.saving
            if now - outlook.seen > 3 * limits.platform.poll:
                reason = f"The guard could not reach the store for {_duration(now - outlook.seen)}."
                return NodeStop("cut-off", reason, seconds)
            return NodeStop("budget", f"The ${limits.budget:g} budget is used up.", seconds)
        idle = budget.idle_for(self.activity.quiet, self._working, outlook.peers)
        if limits.idle_timeout and idle >= limits.idle_timeout:
            reason = f"The node was idle for {_duration(limits.idle_timeout)}"
            hung = ": its job used no GPU, CPU or disk, and logged nothing." if self._working else "."
            return NodeStop("idle", reason + hung, _IDLE_SAVE_SECONDS)
        return None

    def _repeat(self, step: Callable[[], float]) -> None:
        """`step` returns the seconds until its next turn. No failure in it may end the guard."""

        def loop() -> None:
            pause, last = 0.0, ""
            while not self._closed.wait(pause):
                try:
                    pause, last = step(), ""
                except Exception as error:
                    if repr(error) != last:
                        _report(error)
                    pause, last = min(5, self.accountant.outlook.pause), repr(error)

        threading.Thread(target=loop, daemon=True).start()

    def _beat(self) -> float:
        outlook, now = self.accountant.outlook, time.monotonic()
        left = outlook.cap - outlook.limits.reserve - self.accountant.clock()
        with self._beat_lock:
            if not self._closed.is_set():
                heartbeat.write(self.root, heartbeat.Beat(now, now + left, outlook.limits.grace))
        return 1

    def _write_ledger(self) -> float:
        with self._ledger_lock:
            if not self._closed.is_set():
                self.accountant.look(self.activity.quiet if self._working else None)
        return self.accountant.outlook.pause

    def _arm(self) -> float:
        self.accountant.arm()
        self.accountant.bring_deletions_forward()
        return min(5, self.accountant.outlook.pause)

    def _watch_held_jobs(self) -> float:
        """The first node has the queue, and the others follow it. An attached client has time to hand over secrets."""
        outlook = self.accountant.outlook
        self.notifier.held(outlook, held_jobs.read(self.root))
        is_due = held_jobs.all_held_for(self.root) > 2 * outlook.limits.platform.poll
        is_due |= any(peer.ledger.cause == HELD.cause and peer.age < outlook.seen for peer in outlook.peers)
        if is_due and not any(unfinished(self.root)) and not self.activity.has_user():
            held_jobs.forget(self.root)
            self._tell(HELD)
        return outlook.limits.platform.poll / 6

    def _read_price(self) -> float:
        books = self.accountant
        books.read_price()
        if books.price:
            shares = (min(1, usd / books.ledger.hourly_usd) for usd in (books.price[0], books.on_demand_usd))
            heartbeat.note_price_shares(self.root, heartbeat.PriceShares(*shares))
        return _PRICE_SECONDS

    def _watch_jobs(self) -> float:
        outlook = self.accountant.outlook
        limits = outlook.limits
        waiting = list(unfinished(self.root)) if limits.capped or limits.idle_timeout else []
        self._working = bool(waiting)
        if waiting and limits.nearly_spent(outlook.spent):
            for job in [waiting[0], *(each for each in waiting if each.saved_state().get("state") == "running")]:
                self._warn(job)
        if not limits.idle_timeout:
            self.activity.reset()
            return outlook.pause
        self.activity.watch()
        return min(30, max(0.25, limits.idle_timeout / 8))

    def _warn(self, job: job_folder.JobFolder) -> None:
        outlook = self.accountant.outlook
        if (job.id, outlook.limits.budget) not in self._warned:
            self._warned.add((job.id, outlook.limits.budget))
            left = max(0, outlook.cap - outlook.limits.reserve - self.accountant.clock())
            whole = f"the ${outlook.limits.budget:g} budget"
            whole = f"what {whole} leaves for work" if outlook.limits.is_small else whole
            with (job.folder / "log.txt").open("a") as log:
                log.write(
                    f"gpuherd: warning: over 80% of {whole} is spent, and the job may be stopped in "
                    f"{_duration(left)}. For more time, raise the stack's `budget`.\n"
                )

    def _copy(self) -> float:
        assert self.mirror
        limits, began = self.accountant.outlook.limits, time.monotonic()
        if began >= self._mirror_due or self.mirror.has_news():
            self.mirror.lifetime = limits.keep_results
            self.mirror.copy()
            now = time.monotonic()
            # Files that change all the time must not keep the node copying all the time.
            self._mirror_due = now + max(limits.platform.mirror, min(60, 4 * (now - began)))
        return 1

    def _copy_queue(self) -> float:
        """The node that replaces this one knows only of the jobs that the store's journals have."""
        assert self.mirror
        self.mirror.copy_queue()
        return 1

    def _keep_inputs(self) -> float:
        assert self.mirror
        self.mirror.inputs.copy()
        return 3

    def _listen(self) -> float:
        assert self.spot_notice
        if self.spot_notice():
            self._tell(NodeStop("spot", SPOT_REASON, _SPOT_SECONDS))
        return _SPOT_POLL

    def wind_down(self, stop: NodeStop) -> None:
        """End the jobs, mirror, and close the ledger. It returns in time, whatever is still under way."""
        outlook = self.accountant.outlook
        seconds = outlook.time_to_stop(self.accountant.clock(), stop.seconds)
        grace = min(GRACE, max(outlook.limits.grace, seconds - outlook.limits.saving))
        end, closing = time.monotonic() + seconds, min(5, seconds / 20)
        self.notifier.stopping(outlook, stop.cause, stop.reason)
        within(min(grace + 2, seconds - closing), lambda: end_jobs(self.root, stop, grace))

        def turn_away_latecomers() -> float:
            end_jobs(self.root, stop, 0)
            return 0.5

        self._repeat(turn_away_latecomers)
        within(end - closing - time.monotonic(), self._save)
        if self.accountant.backstop and not outlook.limits.spot:
            within(min(_DISK_SECONDS, end - closing - time.monotonic()), self._settle_disk)
            if self.accountant.disk.kept_for is None:
                self.notifier.disk_kept(outlook, self.accountant.disk.kept_because)
        if self.mirror:
            within(min(_INPUT_SECONDS, end - closing - time.monotonic()), self.mirror.inputs.copy)
        within(min(_NOTIFY_SECONDS, end - closing - time.monotonic()), self.notifier.finish)
        within(end - time.monotonic(), lambda: self.close(stop.cause, stop.reason))
        if outlook.limits.replaces_nodes and is_for_good(stop.cause):
            within(_GIVE_BACK_SECONDS, lambda: self._give_back(stop))

    def _give_back(self, stop: NodeStop) -> None:
        """If it never succeeds, the next machine's guard tries, and the lease ends what that does not."""
        while True:
            try:
                return self.accountant.give_back(stop.cause, stop.reason)
            except OSError as error:
                _report(error)
                time.sleep(1)

    def close(self, cause: str, reason: str) -> None:
        self._closed.set()
        with self._beat_lock:
            heartbeat.write(self.root, heartbeat.Beat())
        with self._ledger_lock:
            self.accountant.close(cause, reason)

    def _settle_disk(self) -> None:
        contents = stopped_disk.Contents("the store lacks some of its results or notebooks")
        if self.mirrored:
            books = self.accountant
            contents = stopped_disk.contents(self.root, Path.home(), books.store, books.ledger, books.outlook.limits)
        if not self._closed.is_set():
            self.accountant.order_deletion(contents)

    def _save(self) -> None:
        while self.mirror and not self._closed.is_set():
            try:
                self.mirrored = self.mirror.copy()
                if not self.mirror.has_news():
                    return
            except (HerdError, OSError) as error:
                _report(error)
                if getattr(error, "errno", None) in _LASTING or isinstance(error, HerdError):
                    return
                time.sleep(1)
