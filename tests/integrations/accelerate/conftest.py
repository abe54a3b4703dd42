from types import SimpleNamespace

import pytest

from tests.distributed.launcher import Launcher


@pytest.fixture(scope="session")
def accelerate_launcher():
    server = Launcher()
    yield server
    server.close()


@pytest.fixture
def job(accelerate_launcher):
    """Runs a function of this folder in new processes. Only their server imports Accelerate."""

    def run(name, *args, ranks=0, **kwargs):
        module, _, function = name.partition(".")
        named = SimpleNamespace(
            __module__=f"tests.integrations.accelerate.{module}", __name__=function
        )
        results = accelerate_launcher.run(ranks, named, *args, **kwargs)
        return results if ranks else results[0]

    return run
