import pytest

from tests.faults.lab import Lab


@pytest.fixture
def labs(tmp_path):
    """Brings a cluster up with the arguments of `Lab`."""
    made = []

    def up(**settings):
        made.append(Lab(tmp_path / f"lab {len(made)}", **settings))
        made[-1].ok("up")
        return made[-1]

    yield up
    for each in made:
        each.close()


@pytest.fixture
def lab(labs):
    return labs()
