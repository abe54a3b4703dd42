import pytest

from tests.mirror.support import Link
from tests.storage.conftest import place, start  # noqa: F401
from tests.storage.jobs import Job


@pytest.fixture
def near(tmp_path):
    return tmp_path.resolve() / "scratch"


@pytest.fixture
def far(tmp_path):
    return tmp_path.resolve() / "durable"


@pytest.fixture
def link(far, monkeypatch):
    link = Link(far, monkeypatch)
    yield link
    link.open.set()


@pytest.fixture
def job(near, far):
    jobs = []

    def job(root=near, mirror=far, **options):
        jobs.append(Job(root, mirror=mirror, **options))
        return jobs[-1]

    yield job
    for each in jobs:
        each.manager._checkpointer.release()
