"""`fab up`: what it shows of Pulumi's output, and `--wait` on a clock that only its own naps move."""

import itertools
from types import SimpleNamespace

import pytest

from gpuherd.agent.protocol.errors import HerdError, PulumiError
from gpuherd.core.backends.aws.backend import AwsBackend
from gpuherd.core.pulumi_state import SOLD_OUT
from gpuherd.core.spec import ClusterSpec
from gpuherd.provision.cluster import up
from gpuherd.provision.cluster.stack import Stack
from tests.hooks import Hook
from tests.rehearsal.fixtures import instances, leftovers

OUTPUT = """Updating (dev):
@ updating....
    pulumi:pulumi:Stack thesis-dev  warning: the quota is nearly used up

 +  pulumi:pulumi:Stack thesis-dev creating (0s) warning: the quota is nearly used up
 ~  aws:ec2:Instance gpuherd-node1 refreshing (0s)
 +  aws:ec2:Vpc gpuherd-vpc created (0.66s)
 +  aws:ec2:Instance gpuherd-node0 creating (0s)
 +  aws:ec2:Instance gpuherd-node0 **creating failed** error: InsufficientInstanceCapacity
 +  pulumi:pulumi:Stack thesis-dev created (10s) 1 error; 2 warnings
Diagnostics:
  aws:ec2:Instance (gpuherd-node0):
    aws:ec2:Instance gpuherd-node0 was refused

Resources:
    + 2 created
"""


def test_of_pulumi_s_steps_only_those_of_nodes_and_each_message_are_shown():
    assert list(up.worth_showing(OUTPUT.splitlines())) == [
        "Updating (dev):",
        "warning: the quota is nearly used up",
        "node0: creating",
        "**creating failed** error: InsufficientInstanceCapacity",
        "Diagnostics:",
        "  aws:ec2:Instance (gpuherd-node0):",
        "    aws:ec2:Instance gpuherd-node0 was refused",
        "Resources:",
        "    + 2 created",
    ]


class Clock:
    def __init__(self):
        self.now, self.overslept = 0.0, 0

    def time(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + self.overslept


@pytest.fixture
def waiting(monkeypatch, tmp_path):
    """A stack whose every try fails with `code`."""
    (tmp_path / "Pulumi.yaml").write_text("name: thesis")
    with Hook() as hook:
        rig = SimpleNamespace(clock=Clock(), tries=[], asked=[], code=SOLD_OUT, hook=hook)

        def bring_up(stack, spec, updates, agree):
            rig.tries.append(rig.clock.now)
            agree("It costs $1.")
            raise PulumiError("AWS could not supply the nodes.", code=rig.code)

        def wait(seconds):
            with pytest.raises(HerdError, match="could not supply"):
                up.bring_up_within(seconds, Stack("dev", tmp_path), rig.asked.append)

        monkeypatch.setattr(up, "time", rig.clock)
        monkeypatch.setattr(AwsBackend, "bring_up", bring_up)
        monkeypatch.setattr(Stack, "spec", lambda *_, **__: ClusterSpec.from_config({"notify": hook.url}))
        rig.wait = wait
        yield rig


def test_it_tries_ever_less_often_until_the_time_is_up_and_asks_once(waiting):
    waiting.wait(6 * 3600)
    pauses = [later - earlier for earlier, later in itertools.pairwise(waiting.tries)]
    assert 48 <= pauses[0] <= 60 and all(480 <= pause <= 600 for pause in pauses[4:])
    assert 6 * 3600 - 600 <= waiting.tries[-1] < 6 * 3600
    assert waiting.asked == ["It costs $1."]
    assert [(each["event"], each["state"]) for each in waiting.hook.events] == [("up", "failed")]


def test_a_laptop_that_wakes_after_the_time_is_up_rents_nothing(waiting):
    waiting.clock.overslept = 24 * 3600
    waiting.wait(6 * 3600)
    assert waiting.tries == [0]


def test_it_does_not_wait_for_what_waiting_cannot_mend(waiting):
    waiting.code = "shortage"
    waiting.wait(6 * 3600)
    assert waiting.tries == [0]


@pytest.mark.heavy
def test_nothing_is_rented_meanwhile_and_the_hook_hears_when_the_cluster_is_up(aws_project, cloud, monkeypatch):
    def sleep(seconds):
        assert leftovers(cloud) == {}
        cloud.arrange(capacity={})

    with Hook() as hook:
        cloud.arrange(capacity={"*": 1})
        aws_project.configure(nodes=2, zone="us-east-1a")
        aws_project.pulumi("config", "set", "--secret", "notify", hook.url)
        aws_project.enter(monkeypatch)
        monkeypatch.setattr(up, "time", SimpleNamespace(time=lambda: 0, sleep=sleep))
        up.bring_up_within(3600, Stack("test", aws_project.folder), print)
    assert len(instances(cloud)) == 2
    (event,) = hook.events
    assert event["state"] == "up" and event["text"].endswith("The cluster is up, and costs $1.09 an hour.")
