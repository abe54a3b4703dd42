import pytest

import safeckpt
from tests.state.jobs import seed_all


@pytest.fixture(autouse=True)
def seeded():
    seed_all(0)


@pytest.fixture
def manager(tmp_path):
    """Builds managers on one root, each taking over from the one before as a requeue would."""
    built = []

    def build(root="run", **arguments):
        while built:
            built.pop().close()
        built.append(safeckpt.CheckpointManager(tmp_path / root, **arguments))
        return built[-1]

    yield build
    for each in built:
        each.close()
