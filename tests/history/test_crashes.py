"""A crash at every operation of slimming, pinning and scoring."""

import contextlib
import errno
import itertools
import os
import shutil

import pytest

from tests.history.support import Run, found, shapes
from tests.storage.disk_model import DiskModel, lay_out
from tests.storage.fuse import Fuse
from tests.storage.jobs import litter
from tests.storage.places import S3, on
from tests.storage.test_crashes import Crash, in_order  # noqa: F401

pytestmark = pytest.mark.slow


def history(place, done):
    run = Run.at(place, keep_full=1)
    first = run.save(1)
    done(1)
    first.add_metrics({"loss": 1})
    done(2)
    first.pin()
    done(3)
    first.unpin()
    done(4)
    run.save(2)
    done(5)
    run.close()


def check(place, path, done):
    root, options = place.url(path), place.options
    assert shapes(root, options) in {0: ("", "1"), 4: ("1", "1 2", "1s 2"), 5: ("1s 2",)}.get(
        done, ["1"]
    )
    if done >= 2:
        first = found(root, options)[1]
        assert first.metrics == {"loss": 1}
        assert done < 4 or not first.pinned
    run = Run.at(place, path, keep_full=1)
    assert run.restore() == max(found(root, options), default=None)
    if done >= 4:
        run.save(8), run.save(9)
        assert shapes(root, options) in ("1s 8s 9", "1s 2s 8s 9")
        assert (found(root, options)[1].metrics, litter(place, path)) == ({"loss": 1}, [])
    run.close()


def refuse(*arguments):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


@on("disk")
@pytest.mark.parametrize("lacking", [None, "link"])
def test_a_crash_or_a_power_cut_at_any_system_call(place, lacking):
    with pytest.MonkeyPatch.context() as patch:
        if lacking:
            patch.setattr(os, lacking, refuse)
        with contextlib.closing(DiskModel(place.base, patch)) as disk:
            history(place, disk.acknowledge)
    states = {*disk.crashes.items(), *disk.power_cuts.items()}
    assert len(states) > 60
    for state, done in states:
        lay_out(state, f"{place.base}/after")
        check(place, "after/run", done or 0)
        shutil.rmtree(f"{place.base}/after")


@on("memory", "bare", *S3[-1:])
def test_a_crash_at_any_request_of_slimming(place, monkeypatch):
    fuse = Fuse(monkeypatch, Crash)

    for changes in itertools.count(step=3 if place.server else 1):  # a client takes long to build
        run = Run.at(place, str(changes), keep_full=1)
        run.save(1).add_metrics({"loss": 1})
        fuse.left = changes
        with contextlib.suppress(Crash):
            run.save(2)
            break
        fuse.reset()
        check(place, str(changes), 4)
    assert changes > 12
