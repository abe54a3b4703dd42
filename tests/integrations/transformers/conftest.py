import pytest

from tests.integrations.support import runner
from tests.integrations.transformers.support import JOBS


@pytest.fixture(scope="session")
def train(trainer_launcher):
    """``jobs.train`` in a new process, or in one for each rank."""
    return runner(trainer_launcher, JOBS, "train")


@pytest.fixture(scope="session")
def trainer_launcher(framework_launcher):
    runner(framework_launcher, JOBS, "nothing")()  # the server imports the libraries, once
    return framework_launcher
