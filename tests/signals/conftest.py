import pytest

from tests.signals.launcher import Launcher, kill_session


@pytest.fixture(scope="package")
def launcher():
    server = Launcher()
    yield server
    server.close()


@pytest.fixture
def start(launcher, tmp_path):
    """Runs a function of jobs.py as a job. One job runs at a time."""
    started = []

    def start(function, **options):
        started.append(launcher.start(tmp_path / f"job-{len(started)}", function, options))
        return started[-1]

    yield start
    for job in started:
        kill_session(job.pid)
