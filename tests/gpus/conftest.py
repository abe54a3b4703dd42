"""These tests take a real GPU under a CUDA build of torch, and pretend ones under a CPU build.

They run by themselves, as `pytest tests/gpus`, since pretending has to begin before torch's import.
"""

import os
from pathlib import Path

import pytest

from tests.gpus.pretend import build

if build.is_wanted():
    import tests.gpus.pretend.bindings  # noqa: F401

    site = Path(__file__).with_name("site")
    os.environ["PYTHONPATH"] = f"{site}{os.pathsep}{os.environ['PYTHONPATH']}"

from tests.distributed.conftest import launcher, run  # noqa: F401
from tests.state.conftest import manager, seeded  # noqa: F401


def pytest_collection_modifyitems(config, items):
    if not build.is_wanted():
        counted = [item for item in items if item.get_closest_marker("pretend")]
        config.hook.pytest_deselected(items=counted)
        items[:] = [item for item in items if item not in counted]
        for item in items:
            item.add_marker("cuda")


@pytest.fixture
def driver(monkeypatch):
    """For tests that are marked ``pretend``."""
    from tests.gpus.pretend import driver

    driver.count_anew()
    yield driver
    driver.refuses_pinning = False
    driver.events_may_end.set()
