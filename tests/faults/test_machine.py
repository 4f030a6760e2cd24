"""Rounds of the state machine. FAULT_ROUNDS sets how many, and FAULT_FIRST the first seed."""

import os

import pytest

from tests.faults.machine import Machine

pytestmark = pytest.mark.heavy
FIRST, ROUNDS = int(os.environ.get("FAULT_FIRST", 0)), int(os.environ.get("FAULT_ROUNDS", 4))


@pytest.mark.parametrize("seed", range(FIRST, FIRST + ROUNDS))
def test_no_saved_byte_is_lost_the_cap_holds_and_no_state_is_false(tmp_path, seed):
    machine = Machine(tmp_path / "lab", seed)
    try:
        machine.run()
    finally:
        print("\n".join(machine.diary))
        for log in machine.lab.home.glob("local/*/*/guard.log"):
            print(log.read_text()[-1000:])
        machine.lab.close()
