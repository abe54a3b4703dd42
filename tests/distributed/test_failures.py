"""What happens on one rank has the same outcome on all, and none waits for ever."""

import errno
import logging
import os
import shutil
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import safeckpt
from safeckpt import CheckpointManager, MismatchError
from safeckpt.distributed import link
from safeckpt.state.restore import Restore
from safeckpt.storage.local import LocalStore
from safeckpt.storage.root import Root
from tests.distributed.launcher import until
from tests.distributed.training import Run, bits, rank


def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 3)


def steps(root):
    return [each.step for each in safeckpt.checkpoints(root)]


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


class Faulty:
    def __init__(self):
        self.fails = None

    def state_dict(self):
        if self.fails == "saving":
            raise KeyError("no state today")
        return {"odd": object() if self.fails == "encoding" else 0}

    def load_state_dict(self, state):
        if self.fails == "loading":
            raise KeyError("not this one")


def fail_on_one_rank(root):
    job, faulty, mine = Run("fsdp").train(1), Faulty(), rank() == 1
    ckpt = job.manager(root, objects={"faulty": faulty})
    ckpt.save(1)

    def fails(error, pattern, call=lambda: ckpt.save(2)):
        with pytest.raises(error, match=pattern) as caught:
            call()
        assert mine or "rank 1" in str(caught.value)
        dist.barrier()
        assert [path.name[:14] for path in root.glob("step-*")] == ["step-000000001"]
        dist.barrier()

    if mine:
        job.bare.embed.weight.to_local().data[0, 0] = torch.nan
    fails(safeckpt.NonFiniteError, r"model/embed\.weight")
    ckpt.restore()

    for faulty.fails, error in [("saving", KeyError), ("encoding", safeckpt.UnsupportedTypeError)]:
        faulty.fails = faulty.fails if mine else None
        fails(error, "no state today|faulty")
    faulty.fails = "loading" if mine else None
    fails(MismatchError, "not this one", ckpt.restore)
    faulty.fails = None

    fails(MismatchError, "rank 1 step 3", lambda: ckpt.save(2 + mine))
    fails(TypeError, "odd", lambda: CheckpointManager(root, objects={"odd": 1 if mine else []}))

    with pytest.MonkeyPatch.context() as patch:
        if mine:
            patch.setattr(LocalStore, "write", full_disk)
        fails(OSError, "No space left")

        def step_on():
            ckpt.async_save(2)
            until(ckpt.step, "the failure")

        fails(OSError, "No space left", step_on)
    failed_at = ckpt.global_step
    ckpt.save(2)
    assert steps(root) == [1, 2]
    return failed_at


def test_a_failure_on_one_rank_is_raised_on_all_and_commits_nothing(run, tmp_path):
    assert len(set(run(3, fail_on_one_rank, tmp_path))) == 1


def flip(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def fall_back(root):
    job = Run("fsdp").train(1)
    ckpt = job.manager(root)
    ckpt.save(1)
    expected = bits(job.state())
    job.train(1)
    damages = [
        lambda directory: flip(directory / "optimizer-r2-00000.safetensors"),
        lambda directory: flip(directory / "rank-00001.json", 40),
        lambda directory: (directory / "model-r1-00000.safetensors").unlink(),
        lambda directory: (directory / "rank-00002.json").unlink(),
    ]
    for step, damage in enumerate(damages, 2):
        directory = Path(ckpt.save(step).path)
        if rank() == 0:
            damage(directory)
    later = bits(job.state())
    with pytest.raises(safeckpt.CorruptCheckpointError, match="optimizer-r2"):
        ckpt.restore(2)
    assert bits(job.state()) == later

    with pytest.warns(safeckpt.CorruptCheckpointWarning) as warned:
        assert ckpt.restore().step == 1
    assert len(warned) == len(damages)
    assert bits(job.state()) == expected


def test_damage_that_one_rank_finds_makes_all_fall_back_to_the_same_checkpoint(run, tmp_path):
    run(3, fall_back, tmp_path)


def disagree(root):
    def manager(name, **options):
        return CheckpointManager(root / name, model=linear(), **options)

    def go_on(ckpt):
        for _ in range(9):
            ckpt.step()

    first = rank() == 0
    with manager("save") as ckpt:
        ckpt.step()
        pattern = r"save\(\) when rank \d was in step" if first else r"step\(\) when rank 0"
        with pytest.raises(MismatchError, match=pattern):
            ckpt.save() if first else go_on(ckpt)
        with pytest.raises(MismatchError, match="was in another call"):
            ckpt.restore() if first else ckpt.save()
        ckpt.save(7)
    assert steps(root / "save") == [7]

    with pytest.raises(MismatchError, match=r"was in|took part"), manager("break") as ckpt:
        ckpt.step()
        first or go_on(ckpt)

    # The rank that fails stays alive, so only its manager can tell the others.
    error, pattern = (ZeroDivisionError, None) if first else (MismatchError, "closed its manager")
    with pytest.raises(error, match=pattern), manager("error") as ckpt:
        ckpt.step()
        go_on(ckpt) if 1 / rank() else None
    dist.barrier()
    assert steps(root / "break") == steps(root / "error") == []
    assert ckpt.restore() is None


def test_ranks_in_different_calls_find_out_at_once(run, tmp_path):
    run(3, disagree, tmp_path)


def wait_in_vain(root):
    heard = []
    logging.getLogger("safeckpt").addFilter(lambda record: heard.append(record.getMessage()))
    link._REPORT_SECONDS = 0.01
    group = dist.new_group()
    ckpt = CheckpointManager(root, model=linear(), process_group=group)
    ckpt.save(1)
    ckpt._checkpointer.group._links["foreground"]._timeout = timedelta(seconds=2)
    group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=1))
    if rank() == 0:
        with pytest.raises(MismatchError, match=r'(?s)came to save\(\).*process_group="local"'):
            ckpt.save(2)
        assert "for the other ranks in save()" in heard[-1]
        with pytest.raises(MismatchError, match="came to construction"):
            CheckpointManager(root, model=linear(), process_group=group)
    dist.barrier()
    with pytest.raises(MismatchError, match="timed out"):  # not paired with the call given up on
        ckpt.save(2)
    # The store now holds an offer that nobody took up, as after a crash.
    group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=100))
    for _ in range(2):  # and then one that all did, as after a restart
        time.sleep(0.3 * (rank() == 0))
        assert CheckpointManager(root, model=linear(), process_group=group).restore().step == 1


def test_a_call_that_only_rank_0_makes_is_explained_within_the_timeout(run, tmp_path):
    run(2, wait_in_vain, tmp_path)


def without_a_network_for_gloo(root):
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with pytest.raises(MismatchError, match=r"(?s)absent0.*set GLOO_SOCKET_IFNAME"):
        CheckpointManager(root)


def test_a_connection_that_gloo_cannot_make_names_its_setting(run, tmp_path):
    run(2, without_a_network_for_gloo, tmp_path)


def exit_in_flight(root):
    global kept
    kept = CheckpointManager(root, model=linear())
    kept.step()
    kept.async_save()
    kept.step()
    dist.destroy_process_group()


def test_ranks_exit_cleanly_with_a_pulse_and_a_save_in_flight(run, launcher, tmp_path):
    run(2, exit_in_flight, tmp_path, whole_exit=True)

    assert launcher.output == ["", ""]
    assert steps(tmp_path) == [1]


def leave(root):
    global kept
    kept = CheckpointManager(root, model=linear())
    kept.save(1)
    if rank() == 0:
        with pytest.raises(MismatchError, match="one has died, exited"):
            kept.save(2)


def test_a_rank_that_has_exited_fails_the_save_at_once(run, tmp_path):
    run(2, leave, tmp_path)


def die_while_saving(root, victim):
    job = Run("fsdp")
    ckpt = job.manager(root / str(victim))
    ckpt.save(1)
    if rank() == victim:
        LocalStore.sync_directory = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(MismatchError, match="one has died"):
        ckpt.async_save(2).result() if victim else ckpt.save(2)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_in_a_save_fails_it_on_the_others(run, tmp_path, victim):
    statuses = [-signal.SIGKILL if each == victim else 0 for each in range(3)]
    run(3, die_while_saving, tmp_path, victim, statuses=statuses)

    assert steps(tmp_path / str(victim)) == [1]


def see_other_disks(base):
    """Each rank has the same path on a disk of its own."""
    root = base / f"machine-{rank()}"
    unshared = pytest.raises(MismatchError, match="Ranks 0 and 1 do not see the same files")
    with unshared:
        CheckpointManager(root / "new", model=linear()).save()
    assert not list(root.glob("new/step-*"))

    (root / "used").mkdir(parents=True)
    (root / "used" / "notes.txt").touch()
    with unshared:
        CheckpointManager(root / "used", model=linear()).save()

    for owner in (0, 1):
        if rank() == owner:
            CheckpointManager(root / str(owner), model=linear(), process_group="local").save()
        with unshared:
            CheckpointManager(root / str(owner), model=linear()).restore()
    (name,) = (path.name for path in base.glob("machine-0/0/step-*"))
    with unshared:
        CheckpointManager(base / "shared", model=linear()).restore(root / "0" / name)


def test_a_root_that_the_ranks_do_not_share_is_explained(run, tmp_path):
    run(2, see_other_disks, tmp_path)


def race_another_writer(root):
    def once_before(method, action):
        original = getattr(Root, method)

        def patched(*args):
            setattr(Root, method, original)
            action()
            return original(*args)

        if rank() == 1:
            setattr(Root, method, patched)

    ckpt = CheckpointManager(root / "deleted", model=linear())
    ckpt.save(1)
    latest = ckpt.save(2)
    read = Restore.__init__

    def read_then_meet(*args, **options):  # so that rank 0 finds nothing wrong itself
        Restore.__init__ = read
        read(*args, **options)
        dist.barrier()

    if rank() == 0:
        Restore.__init__ = read_then_meet
    once_before("is_committed", lambda: dist.barrier() or shutil.rmtree(latest.path))
    assert ckpt.restore().step == 1

    late = CheckpointManager(root / "late", model=linear(), process_group="local")
    once_before("names", lambda: late.save(3) and late.close())
    assert CheckpointManager(root / "late", model=linear()).restore().step == 3


def test_a_checkpoint_that_comes_or_goes_is_not_taken_for_an_unshared_root(run, tmp_path):
    run(2, race_another_writer, tmp_path)
