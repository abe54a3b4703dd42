import pytest

from tests.distributed.launcher import Launcher


@pytest.fixture(scope="session")
def framework_launcher():
    """Its server imports each framework once, for all the processes that it forks."""
    server = Launcher()
    yield server
    server.close()
