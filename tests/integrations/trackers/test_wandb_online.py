"""What a server is told, by jobs that are processes of their own."""

from types import SimpleNamespace

import pytest

import safeckpt
from tests.distributed.launcher import Launcher
from tests.integrations.trackers.server import serving

TRAIN = SimpleNamespace(__module__="tests.integrations.trackers.online", __name__="train")


@pytest.fixture(scope="module")
def launcher():
    server = Launcher()
    yield server
    server.close()


def test_a_signal_that_also_ends_wandbs_process_still_saves(launcher, tmp_path):
    with serving() as server:
        arguments = 0, TRAIN, str(tmp_path), server.url
        launcher.run(*arguments, stop=3, with_service=True, statuses=[143], whole_exit=True)
    assert safeckpt.open_checkpoint(tmp_path / "root").step == 4


def test_a_requeued_job_continues_its_run(launcher, tmp_path):
    with serving() as server:
        arguments = 0, TRAIN, str(tmp_path), server.url
        launcher.run(*arguments, stop=3, statuses=[143], whole_exit=True)
        assert any(each.get("preempting") for each in server.stream)
        (facts,) = launcher.run(*arguments, whole_exit=True)
    assert facts == (*server.configs, True, {"lr": 0.1, "parameters": 17})
    assert [each["exitcode"] for each in server.stream if "exitcode" in each] == [143, 0]
    assert server.aliases == [["latest"], ["latest"]]
    assert [each["contents"]["checkpoint"]["ref"] for each in server.uploads] == [
        f"file://{each.path}" for each in safeckpt.checkpoints(tmp_path / "root")
    ]
