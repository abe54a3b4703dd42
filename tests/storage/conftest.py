"""One suite over all back ends: ``place`` is each of them in turn, ``server`` each real server."""

import contextlib

import pytest

from safeckpt.storage import retries
from tests import servers
from tests.storage.places import LOCAL, Place
from tests.storage.proxy import Proxy


@pytest.fixture(scope="session")
def start():
    """Gives the named server, which starts at first use and serves the whole session."""
    running = {}
    with contextlib.ExitStack() as stack:

        def start(name):
            if name not in running:
                running[name] = stack.enter_context(servers.SERVERS[name]())
            return running[name]

        yield start


@pytest.fixture(params=[*LOCAL, *servers.CHOSEN])
def place(request, start, tmp_path):
    """An empty directory on some back end."""
    kind = request.param
    place = Place(kind, tmp_path, None if kind in LOCAL else start(kind))
    yield place
    place.release()


@pytest.fixture
def proxy(place):
    """Goes between ``place`` and its server, and passes everything on until it is given faults."""
    with Proxy(place.server.port) as proxy:
        place.go_through(proxy.port)
        yield proxy


@pytest.fixture
def quick_retries(monkeypatch):
    """As patient as ever, with no pauses to speak of."""
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(retries, "LONGEST_PAUSE", 0.02)


@pytest.fixture
def impatient(monkeypatch):
    """For failures that do not pass."""
    monkeypatch.setattr(retries, "PATIENCE", 0.15)
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.02)
