"""Which attempts a rerun repeats before the one with the job's present values."""

from types import SimpleNamespace

import pytest

from gpuherd.provision.jobs.rerun import _stages
from gpuherd.provision.progress import QUIET


def stage(epochs):
    return {"vars": {"EPOCHS": epochs}, "args": []}


def ran(epochs, succeeded=True, code="same"):
    return {**stage(epochs), "succeeded": succeeded, "started": 1.0, "code_digest": code}


@pytest.mark.parametrize(
    ("state", "attempts", "planned", "expected"),
    [
        ("succeeded", [ran(9)], [], []),
        ("succeeded", [ran(1), ran(9, False), ran(9)], [], [1]),
        ("running", [ran(1), ran(9, False)], [], [1]),
        ("queued", [ran(1)], [], [1]),
        ("cancelled", [ran(1), ran(5)], [], [1, 5]),
        ("queued", [ran(9, code="older")], [], [9]),
        ("interrupted", [ran(9)], [], []),
        ("queued", [], [1, 5], [1, 5]),
        ("running", [ran(1), ran(5, False)], [1, 5], [1, 5]),
        ("succeeded", [ran(1), ran(5), ran(9)], [1, 5], [1, 5]),
    ],
)
def test_it_repeats_every_success_that_was_or_is_to_be_taken_further(state, attempts, planned, expected):
    job = {**stage(9), "state": state, "attempts": attempts, "code_digest": "same", "stages": [*map(stage, planned)]}
    assert _stages(SimpleNamespace(sink=QUIET), job) == [*map(stage, expected)]
