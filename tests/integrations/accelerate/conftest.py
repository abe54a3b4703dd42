import pytest

from tests.integrations.support import runner


@pytest.fixture
def job(framework_launcher):
    """Runs a function of this folder in new processes. Only their server imports Accelerate."""

    def run(name, *args, **kwargs):
        module, _, function = name.partition(".")
        home = f"tests.integrations.accelerate.{module}"
        return runner(framework_launcher, home, function)(*args, **kwargs)

    return run
