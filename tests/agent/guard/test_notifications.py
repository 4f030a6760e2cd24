"""The `notify` hook, called by real guards on a server of the test's own."""

import json
import time
from pathlib import Path

import pytest

from gpuherd.agent.guard.ledgers import Forecast
from gpuherd.agent.guard.notifications import Notifier
from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.budget import Ledger, Limits, StoredLedger
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.store import objects
from gpuherd.agent.store.objects import Folder
from gpuherd.agent.system import disk, webhook
from gpuherd.core.spec import ClusterSpec
from tests.hooks import SECRET, Hook
from tests.hosts import use_hosts
from tests.rig import until

NAME = "<!channel> @everyone <@U1> *a* [b](c)"
EVENT = {"event": "job", "name": NAME, "text": f"Job {NAME}: failed"}


@pytest.fixture
def hook():
    with Hook() as server:
        yield server


def test_a_name_stays_text_and_mentions_nobody_on_each_service():
    def body(url):
        return webhook._body(url, EVENT)[1].decode()

    slack, plain = (json.loads(body(f"https://{host}/services/a")) for host in ("hooks.slack.com", "example.org"))
    assert slack == {
        "text": "Job &lt;!channel&gt; @\u200beveryone &lt;@\u200bU1&gt; *a* [b](c): failed",
        "mrkdwn": False,
    }
    assert json.loads(body("https://discord.com/api/webhooks/1/a")) == {
        "content": "Job \\<!channel\\> @\u200beveryone \\<@\u200bU1\\> \\*a\\* \\[b\\](c): failed",
        "allowed_mentions": {"parse": []},
    }
    assert json.loads(body("https://chat.googleapis.com/v1/spaces/a/messages?key=b")) == {"text": slack["text"]}
    assert body("https://ntfy.sh/topic") == EVENT["text"]
    assert (plain["name"], plain["text"]) == (NAME, slack["text"])


@pytest.mark.parametrize(("statuses", "calls"), [([429, 503, 404], 3), ([500], 1), ([302], 1)])
def test_only_what_did_not_arrive_is_sent_again_and_no_error_holds_the_address(hook, monkeypatch, statuses, calls):
    monkeypatch.setattr(webhook, "_PAUSES", (0, 0, 0))
    hook.statuses = list(statuses)
    with pytest.raises(HerdError, match=f"it answered {statuses[-1]}") as raised:
        webhook.post(hook.url.replace("//", "//me:pass@"), EVENT)
    assert len(hook.events) == calls and SECRET not in str(raised.value)


@pytest.mark.parametrize("address", [f"hooks.example/{SECRET}", f"file:///{SECRET}", f"https://a:b/{SECRET}"])
def test_a_wrong_address_is_refused_without_being_shown(address):
    with pytest.raises(HerdError, match="notify is not an https") as raised:
        ClusterSpec.from_config({"notify": address})
    assert SECRET not in str(raised.value)


@pytest.mark.heavy
def test_two_nodes_tell_of_each_event_once_and_a_hook_that_hangs_does_not_keep_them_up(project, hook):
    project.configure()
    project.pulumi("config", "set", "--secret", "notify", hook.url)
    said = project.up(backend="local", nodes=2, hourlyUsd=36, budget=1000).text
    said += project.fab("doctor", "--notify", status=None).text
    said += project.fab("deploy", project.workload("<!here> w", "run: echo private; exit 3"), status=None).text
    until(lambda: len(hook.events) == 2)
    job = hook.events[1]
    assert (job["name"], job["id"], job["stack"]) == ("<!here> w", project.last_job()["id"], "gpuherd/test")
    assert job["cost_usd"] == pytest.approx(job["seconds"] * 0.02, abs=0.002) and job["cost_usd"] > 0

    project.detach(project.workload("long", "run: sleep 600"))
    hook.hanging = True
    said += project.up(budget=round(project.json("cost")["spent_usd"] + 0.3, 2)).text
    until(lambda: {node["state"] for node in project.json("status")["nodes"]} == {"stopped"})
    told = sorted((each["event"], each["state"]) for each in hook.events if each["event"] != "budget")
    assert told == [("job", "failed"), ("job", "interrupted"), ("stop", "budget"), ("test", "test")]
    assert len(hook.events) <= 5 and "private" not in json.dumps(hook.events)

    holders = {path for path in project.root.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()}
    assert [path.name for path in holders] == ["notify.json"] and SECRET not in said
    project.destroy()
    assert not any(map(Path.exists, holders))


@pytest.mark.heavy
def test_a_host_tells_of_a_job_s_end_with_no_client_attached(project, hosts, hook):
    use_hosts(project, hosts.sshd("lab").entry("lab"), "lab", notify=hook.url)
    first = project.detach(project.workload("w", "run: 'true'"))
    until(lambda: hook.events)
    second = project.detach(project.workload("v", "run: 'false'"))
    until(lambda: len(hook.events) > 1)
    assert [(each["id"], each["state"]) for each in hook.events] == [(first, "succeeded"), (second, "failed")]


def test_a_silent_job_is_told_of_once_with_advice_that_names_its_stack(tmp_path, hook):
    store, job, now = Folder(tmp_path / "store"), tmp_path / "jobs/j", time.time()
    objects.write(store, store_keys.NOTIFY, {"url": hook.url, "stack": "p/s"})
    about = {"id": "j", "workload": "w", "nodes": ["node0"], "submitted": now, "cluster": "c"}
    attempts = [{"began": now - 3600, "ended": None, "hourly_usd": 2}]
    job.mkdir(parents=True)
    disk.write_json(job / "request.json", {"about": about, "rank": 0, "checkout": "w", "code": ""})
    disk.write_json(
        job / "state.json", {"state": "running", "ended": None, "attempts": attempts, "hung_since": now - 1800}
    )
    for _ in range(2):
        Notifier(store, tmp_path, "node0").finish()
    (event,) = hook.events
    assert event["event"] == "silence" and event["text"].endswith("To end it: fab cancel --job j --stack s")


def test_80_percent_is_told_once_for_each_budget_by_the_first_node_that_runs(tmp_path, hook):
    store = Folder(tmp_path / "store")
    objects.write(store, store_keys.NOTIFY, {"url": hook.url, "stack": "p/s"})

    def watch(node, spent, budget=10, peers=()):
        """With a guard that has just started."""
        notifier, limits = Notifier(store, tmp_path, node), Limits("aws", 2, 1.0, budget)
        notifier.watch(Forecast(limits, 0, spent, [StoredLedger(Ledger(peer, 0), 0) for peer in peers], 3600, 3600))
        notifier.finish()
        return [each["cost_usd"] for each in hook.events]

    assert watch("node0", 7.9) == watch("node1", 8, peers=["node0"]) == []
    assert watch("node0", 8.1, peers=["node1"]) == watch("node0", 8.2) == watch("node1", 8.3) == [8.1]
    assert watch("node1", 16, budget=20) == [8.1, 16]
