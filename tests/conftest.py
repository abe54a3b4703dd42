"""Settings for every test: cloud clients stay on loopback, and only CUDA tests may be skipped."""

import gc
import os
from pathlib import Path

import pytest

from tests import loopback  # noqa: F401

# Child processes import the test helpers, and compute with as many threads as their parent.
_HERE = Path(__file__).parent
os.environ["PYTHONPATH"] = os.pathsep.join([str(_HERE.parent), str(_HERE / "site")])
os.environ["OMP_NUM_THREADS"] = "1"

collect_ignore = ["gpus"]  # those need a run of their own, which names the folder


def pytest_collection_finish():
    gc.freeze()  # so that no later collection walks all the libraries, here or in a fork


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not item.get_closest_marker("cuda"):
        report.outcome = "failed"
        report.longrepr = f"Only CUDA tests may be skipped: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"No test module may be skipped: {report.longrepr}"
    return report
