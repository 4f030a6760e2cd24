"""An attached client follows a job through the loss of its spot node, and rents nothing itself."""

from types import SimpleNamespace

import pytest

from gpuherd.agent.protocol.budget import Limits
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.provision.jobs import wait

JOB = {"id": "j", "cluster": "c", "spot": True, "nodes": ["node0"], "attempts": [{}], "state": "running"}
LOST = {**JOB, "state": "interrupted", "cause": "spot"}
CAPPED = {**JOB, "state": "interrupted", "cause": "budget"}
DONE = {**JOB, "state": "succeeded"}
LACKING = {**JOB, "state": "queued", "cause": "secrets"}


class Cluster:
    """At each new look, the node takes the next of `looks`: its state, and its word on the job if it answers."""

    names = ("node0",)
    inventory = SimpleNamespace(cluster="c", guarded=Limits("aws", 1, 1.0, spot=True))
    sink = SimpleNamespace(say=print)

    def __init__(self, looks):
        self.looks, self.state, self.record = list(looks), "running", None

    def refresh(self):
        self.state, self.record = self.looks.pop(0)

    @property
    def live(self):
        return {"node0": SimpleNamespace(state=self.state)}

    def still_connected(self):
        return self.state == "running"

    def link(self, name):
        if self.record is None:
            raise HerdError("It does not answer.")
        return SimpleNamespace(agent=lambda: SimpleNamespace(unfinished=dict))


@pytest.mark.parametrize(
    ("ends", "looks", "handovers"),
    [
        ([CAPPED], [], 0),
        ([LOST], [("pending", None), ("stopped", None)], 0),
        ([LOST, DONE], [("running", LOST), ("pending", None), ("running", None), ("running", JOB)], 0),
        ([LOST, LOST, DONE], [("running", JOB), ("pending", None), ("running", LACKING)], 1),
    ],
)
def test_it_waits_for_as_long_as_a_node_is_coming(monkeypatch, ends, looks, handovers):
    cluster, left, handed = Cluster(looks), list(ends), []
    monkeypatch.setattr(wait, "sleep", lambda _: None)
    monkeypatch.setattr(wait, "follow", lambda *_, **__: left.pop(0))
    monkeypatch.setattr(wait.queue, "started", lambda *_, **__: JOB)
    monkeypatch.setattr(wait.queue, "go_on", handed.append)
    monkeypatch.setattr(wait.find, "records", lambda *_, **__: [cluster.record])
    assert wait.until_ended(cluster, JOB, logs=False) == ends[-1]
    assert (left, cluster.looks, len(handed)) == ([], [], handovers)
