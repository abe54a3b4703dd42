import pytest

from tests.distributed.launcher import Launcher


@pytest.fixture(scope="session")
def launcher():
    server = Launcher()
    yield server
    server.close()


@pytest.fixture(scope="session")
def run(launcher):
    return launcher.run
