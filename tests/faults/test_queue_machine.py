"""The queue's rules hold over seeded histories of commands from two clients.

QUEUE_SEEDS=50 QUEUE_ROUNDS=10 pytest tests/faults/test_queue_machine.py -m heavy runs 500 rounds.
"""

import os

import pytest

from tests.faults.queue_machine import QueueMachine

FIRST = int(os.environ.get("QUEUE_FIRST", 0))
SEEDS, ROUNDS = int(os.environ.get("QUEUE_SEEDS", 2)), int(os.environ.get("QUEUE_ROUNDS", 4))


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(FIRST, FIRST + SEEDS))
def test_the_queue_keeps_its_rules(tmp_path, seed):
    machine = QueueMachine(tmp_path / "lab", seed)
    try:
        machine.run(ROUNDS)
    except AssertionError as error:
        error.add_note("\n".join(machine.story))
        raise
    finally:
        machine.lab.close()
