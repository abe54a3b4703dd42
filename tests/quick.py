"""The plugin behind `make quick`, which runs the tests that start no process or server.

A test is stopped and reported as skipped at the moment that it starts one, so there is no list of
them to keep up. `make test` does not load this plugin.
"""

import gc
import inspect
import multiprocessing.process
import os
import socket
import subprocess

import pytest

REASON = "starts a process or a server"
STARTERS = [
    (subprocess.Popen, "__init__"),
    (multiprocessing.process.BaseProcess, "start"),
    (socket.socket, "listen"),
    *((os, name) for name in ("fork", "forkpty", "system")),
]
_stopped = pytest.StashKey[bool]()


def _importing():
    """Libraries run small programs as they are imported, and must not be left half loaded."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is not None


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all that the libraries' imports made


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    def guarded(start):
        def stop(*args, **kwargs):
            if _importing():
                return start(*args, **kwargs)
            item.stash[_stopped] = True  # in case the code under test swallows the exception
            pytest.skip(REASON)

        return stop

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in STARTERS:
            patch.setattr(owner, name, guarded(getattr(owner, name)))
        return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    # A shared fixture is stopped once, and raises the same exception for its later users.
    fixture_stopped = call.excinfo and getattr(call.excinfo.value, "msg", None) == REASON
    if fixture_stopped or (item.stash.get(_stopped, False) and call.when != "teardown"):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, REASON)
    return report
