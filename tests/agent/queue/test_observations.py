"""One job's state from what several sources say."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuherd.agent.protocol.records import FINAL
from gpuherd.agent.queue.observations import ClusterView, Observation, Source, Standing, resolve

FOLDER, QUEUE, STORED, STORED_QUEUE = Source
ANSWERED, SILENT, STOPPED, GONE = Standing


def seen(source, state, node="node1", queued=1, cluster="c", heard_at=50):
    """Of a job that runs on node1 and node0, in that order."""
    in_queue = source in (QUEUE, STORED_QUEUE)
    job = {"id": "j", "state": state, "cause": f"{source.name} {node}", "queued": queued, "cluster": cluster}
    job["nodes"] = [] if in_queue and state == "queued" else ["node1", "node0"]
    job |= {"needs": {"nodes": 2}, "attempts": [{"began": 10, "ended": 20 if state in FINAL else None}]}
    return Observation(job, source, "node0" if in_queue else node, heard_at)


def view(first=ANSWERED, leader=ANSWERED):
    return ClusterView("c", {"node0": first, "node1": leader}, 2)


@pytest.mark.parametrize(
    ("observations", "standing", "state", "cause"),
    [
        ([seen(FOLDER, "succeeded"), seen(QUEUE, "running")], view(), "succeeded", "FOLDER node1"),
        ([seen(FOLDER, "running"), seen(FOLDER, "failed", "node0")], view(), "running", "FOLDER node1"),
        ([seen(FOLDER, "failed"), seen(QUEUE, "queued", queued=2)], view(), "queued", "QUEUE node1"),
        ([seen(STORED, "running"), seen(QUEUE, "failed")], view(leader=STOPPED), "failed", "QUEUE node1"),
        ([seen(STORED, "succeeded"), seen(QUEUE, "running")], view(leader=STOPPED), "succeeded", "STORED_FOLDER node1"),
        ([seen(STORED, "running"), seen(QUEUE, "running")], view(leader=SILENT), "running", "STORED_FOLDER node1"),
        ([seen(STORED, "running")], view(leader=STOPPED), "interrupted", "lost"),
        ([seen(STORED, "running", cluster="earlier")], view(leader=SILENT), "interrupted", "lost"),
        ([seen(QUEUE, "running")], view(), "interrupted", "lost"),
        ([seen(STORED_QUEUE, "queued")], view(first=STOPPED), "queued", "STORED_QUEUE node1"),
        ([seen(STORED_QUEUE, "queued")], view(first=GONE), "interrupted", "lost"),
        ([seen(STORED_QUEUE, "queued")], view(), "interrupted", "lost"),
        ([seen(STORED_QUEUE, "queued"), seen(QUEUE, "queued")], view(), "queued", "QUEUE node1"),
        ([seen(QUEUE, "queued")], ClusterView("c", {"node0": ANSWERED}, 1), "queued", "too-large"),
    ],
)
def test_who_is_believed(observations, standing, state, cause):
    job = resolve(observations, standing)
    assert (job["state"], job["cause"]) == (state, cause)


OBSERVATIONS = st.lists(
    st.builds(
        seen,
        st.sampled_from(Source),
        st.sampled_from(["queued", "running", "succeeded", "failed"]),
        st.sampled_from(["node0", "node1"]),
        st.integers(1, 3),
    ),
    min_size=1,
    max_size=6,
    unique_by=lambda each: (each.source, each.node),
)
VIEWS = st.builds(view, st.sampled_from(Standing), st.sampled_from(Standing))


@given(OBSERVATIONS, VIEWS, st.randoms(use_true_random=False))
def test_the_latest_turn_counts_in_whatever_order_the_sources_answer(observations, standing, dice):
    job, latest = resolve(observations, standing), max(each.record["queued"] for each in observations)
    assert job == resolve(dice.sample(observations, len(observations)), standing)
    assert job["queued"] == latest
    said = {each.record["state"] for each in observations if each.record["queued"] == latest}
    assert job["state"] in said or (job["cause"] == "lost" and not said <= set(FINAL))
    assert job["state"] not in FINAL or all(attempt["ended"] for attempt in job["attempts"])
