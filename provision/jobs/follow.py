"""Stream a job's logs from its nodes, through any break in the connection, with no line lost or repeated."""

import time
from collections.abc import Sequence

from gpuherd.agent.jobs.results import LOGS
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.batches import SCHEDULER
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.records import FINAL, GRACE, JobDescription, JobRecord
from gpuherd.agent.protocol.replies import LogFrame
from gpuherd.agent.protocol.store_records import STORING
from gpuherd.core.ssh.link import Link, Unreachable
from gpuherd.core.units import format_duration

from ..cluster.nodes import Nodes
from ..cluster.parallel import all_or_raise, side_by_side
from ..progress import LogStream, Sink
from ..results import stored

PATIENCE = 120.0
"""Seconds for which a node that has dropped out is tried again."""


def follow(
    cluster: Nodes,
    job: JobDescription,
    shown: list[str],
    to_end: bool = True,
    news_only: bool = False,
    sink: Sink | None = None,
    tail: int | None = None,
    then: Sequence[Message] = (),
) -> JobRecord:
    """Hand the logs of the nodes in `shown` to the sink, and return the record; with `to_end`, the last.

    `then` are the requests that each node will get next.
    """
    names = job["nodes"] if to_end else shown
    _ = cluster.live

    def watch(name: str) -> JobRecord:
        stream = (sink or cluster.sink).logs(name if len(shown) > 1 else "")
        offsets = dict.fromkeys(LOGS if name in shown else (), 0)
        try:
            stored.check_here(cluster, job)
            if tail is not None and offsets:
                offsets = {"log.txt": cluster.link(name).agent().tail(job["id"], tail)}
            watcher = _Watch(cluster, cluster.link(name), job["id"], stream, offsets)
            if to_end and len(names) > 1 and cluster.backend.allots():
                return watcher.take_turns(news_only, tells=name == names[0])
            return watcher.run(to_end, news_only, then)
        except HerdError as error:
            if tail is not None and "setup.txt" in offsets and (copy := stored.copy_of(cluster, job["id"], name)):
                offsets = {"log.txt": copy.tail(tail)}
            return stored.replay(cluster, job, name, offsets, stream.feed, error)
        finally:
            stream.close()

    answers = side_by_side(watch, names)
    records = [answer for answer in answers if not isinstance(answer, HerdError)]
    if not records:
        all_or_raise(answers)
    for answer in answers:
        if isinstance(answer, HerdError):
            cluster.sink.warn(answer.cause)
    return records[0]


def probably_hung(job: str, since: float) -> str:
    return (
        f"Job {job} has probably hung: it has written no log line, file or metric for "
        f"{format_duration(max(0, time.time() - since))}. To end it: {fab('cancel', job=job)}"
    )


class _Watch:
    def __init__(self, cluster: Nodes, link: Link, job: str, stream: LogStream, offsets: dict[str, int]) -> None:
        self.cluster, self.link, self.job, self.stream, self.offsets = cluster, link, job, stream, offsets
        self.machine = cluster.live[link.name].node.id if link.name in cluster.live else ""
        self.heard = False
        self.lost: float | None = None
        self.news = ""

    def run(self, to_end: bool, news_only: bool, then: Sequence[Message]) -> JobRecord:
        while True:
            try:
                return self.link.agent(self._frame, then=then).follow(self.job, self.offsets, to_end, news_only)
            except Unreachable as error:
                self._before_retry(error)

    def take_turns(self, news_only: bool, tells: bool) -> JobRecord:
        """Follow to the end on a link that the job's other nodes need too. One of them `tells` the news."""
        while (record := self.run(False, news_only, ()))["state"] not in FINAL:
            if tells:
                self._frame({"record": record}, b"")
            time.sleep(0.5)
        return record

    def _frame(self, message: LogFrame, data: bytes) -> None:
        if self.lost:
            self.cluster.sink.say(f"{self.link.name} is back")
        self.lost, self.heard = None, True
        if "log" in message:
            self.stream.feed(message["log"], data)
            self.offsets[message["log"]] = message["to"]
            return
        record = message["record"]
        news = ""
        if record.get("cause") == SCHEDULER:
            news = f"{record['reason']} {record['remedy']}".strip()
        if since := record.get("hung_since"):
            news = probably_hung(self.job, since)
        if record["phase"] == "stopping":
            news = f"Stopping {self.link.name}; the job has up to {GRACE:.0f} seconds to save"
        if record["phase"] == STORING:
            news = "The script has succeeded. Waiting for the store to have its results"
        if news and news != self.news:
            self.cluster.sink.say(news)
        self.news = news

    def _before_retry(self, error: Unreachable) -> None:
        name = self.link.name
        if not self.heard:
            raise error
        if self.lost is None:
            self.lost = time.monotonic()
            self.cluster.sink.say(f"Lost the connection to {name}; the job does not depend on it. Trying again")
        now = next((found for found in self.cluster.backend.live_nodes() if found.node.name == name), None)
        if now and now.state != "running":
            why = f": {now.reason.rstrip('.')}" if now.reason else ""
            raise Unreachable(f"{name} is {now.state}{why}.", f"See: {fab('status')}")
        if now and now.node.id != self.machine:
            raise Unreachable(f"{name} has been replaced.", f"See: {fab('status')}")
        if time.monotonic() - self.lost > PATIENCE:
            again = fab("wait", job=self.job)
            raise Unreachable(error.cause, f"{error.remedy}\nThe job may well be running. To follow it again: {again}")
        time.sleep(1)
