import pytest
from lightning.pytorch.utilities.seed import isolate_rng

from tests.integrations.support import runner


@pytest.fixture(autouse=True)
def _own_random_state():
    with isolate_rng():
        yield


@pytest.fixture(scope="session")
def fit(framework_launcher):
    """``jobs.fit`` in a new process, or in one for each rank."""
    return runner(framework_launcher, "tests.integrations.lightning.jobs", "fit")
