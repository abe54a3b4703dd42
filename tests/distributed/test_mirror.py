"""A mirror and outages, for ranks that share the root."""

import errno
import shutil
import signal
import time

import pytest

import safeckpt
from safeckpt import CheckpointManager
from safeckpt.policy import outage
from safeckpt.storage.local import LocalStore
from tests.distributed.test_core import sharded
from tests.distributed.training import rank
from tests.mirror.support import steps


def be_preempted(home):
    write = LocalStore.write

    def slow(store, path, *arguments):
        time.sleep(0.2 * ("far" in path))
        write(store, path, *arguments)

    LocalStore.write = slow
    model = sharded(0, (2,))
    ckpt = CheckpointManager(home / "near", model=model, mirror=home / "far")
    with pytest.raises(safeckpt.Preempted), ckpt:
        ckpt.restore()
        ckpt.extra["rank"] = rank()
        if rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        ckpt.step()
    return steps(home / "far"), model.weight.full_tensor().tolist()


def resume(home):
    model = sharded(1, (2,))
    with CheckpointManager(home / "near", model=model, mirror=home / "far") as ckpt:
        assert ckpt.restore().step == 1 and ckpt.extra == {"rank": rank()}
        ckpt.step()
    return steps(home / "far"), model.weight.full_tensor().tolist()


def test_no_rank_leaves_before_the_mirror_has_the_state_and_all_restore_from_it(run, tmp_path):
    first, second = run(2, be_preempted, tmp_path)
    assert first == second and first[0] == [1]
    shutil.rmtree(tmp_path / "near")
    assert run(2, resume, tmp_path) == [([1, 2], first[1])] * 2


def lose_the_store_on_one_rank(root, background):
    write, is_down = LocalStore.write, False

    def failing(*arguments):
        if is_down and rank() == 1:
            raise OSError(errno.EIO, "Input/output error")
        write(*arguments)

    LocalStore.write = failing
    outage._FIRST_PAUSE = outage._LONGEST_PAUSE = outage._PAUSE_PER_TRY = 0.02 * (1 + 3 * rank())
    options = {"save_every": 10, "tolerate_outage": "10min", "background": background}
    with (
        pytest.warns(safeckpt.CheckpointWarning, match="are failing"),
        CheckpointManager(root, **options) as ckpt,
    ):
        for step in range(1, 62):
            is_down = 15 < step < 45
            time.sleep(0.005)
            ckpt.step()
            if step % 10 == 0:
                ckpt.wait()
    return steps(root)


@pytest.mark.parametrize("background", [False, True])
def test_the_ranks_sit_out_an_outage_together(run, tmp_path, background):
    saved, other = run(2, lose_the_store_on_one_rank, tmp_path, background)
    assert saved == other and (saved[0], saved[-1]) == (10, 61) and not {20, 30} & set(saved)
