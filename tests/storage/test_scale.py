"""A root of 1,000 checkpoints, measured in operations and bytes."""

import collections
import contextlib
import os
import warnings

import pytest
import torch

import safeckpt
from safeckpt.format import manifest
from safeckpt.storage.local import LocalStore
from tests.storage.jobs import Job

RULES = {"keep_every": 1, "keep_best": 2, "monitor": "loss", "mode": "min"}


@contextlib.contextmanager
def counting():
    calls = []

    def counted(name, operation):
        return lambda *arguments: calls.append(name) or operation(*arguments)

    counts = collections.Counter()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("names", "size", "open", "write", "publish", "remove"):
            patch.setattr(LocalStore, name, counted(name, getattr(LocalStore, name)))
        yield counts
    counts.update(calls)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("thousand")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* has lost its latest")
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr(LocalStore, "names", lambda *given: [])  # only to fill the root sooner
        job = Job(root)
        for step in range(1, 1001):
            job.save(step, loss=abs(step - 400))
        job.close()
    return root


@pytest.mark.slow
def test_a_save_takes_as_many_operations_in_a_full_root_as_in_a_new_one(root, tmp_path):
    costs = []
    for path in (tmp_path, root):
        job = Job(path, **RULES)
        job.save((job.restore() or 0) + 1, loss=9)  # this one learns the others' metrics
        with counting() as cost:
            job.save(job.manager.global_step + 1, loss=9)
        costs.append(cost)
        job.close()
    assert costs[0] == costs[1]
    assert job.restore("best") == 400


@pytest.mark.slow
def test_a_resume_and_its_first_save_read_no_other_manifest(root):
    with counting() as cost:
        job = Job(root, keep_every=1)
        job.save(job.restore() + 1)
        job.close()
    assert cost["open"] < 20


@pytest.mark.slow
def test_listing_parses_no_tensor_table(root, monkeypatch):
    monkeypatch.setattr(manifest, "parse_table", lambda *given: pytest.fail("parsed a table"))
    with counting() as cost:
        found = safeckpt.checkpoints(root)
    assert [one.step for one in found[:1000]] == list(range(1, 1001))
    assert found[399].metrics == {"loss": 0}
    assert cost["open"] == len(found)


def test_listing_does_not_even_read_a_large_table(tmp_path, monkeypatch):
    many = {str(number): torch.zeros(1) for number in range(3000)}
    with safeckpt.CheckpointManager(tmp_path, objects={"many": many}) as manager:
        size = os.path.getsize(os.path.join(manager.save().path, "manifest.json"))
    sizes, read = [], LocalStore.read
    monkeypatch.setattr(LocalStore, "read", lambda *given: sizes.append(given[3]) or read(*given))
    assert len(safeckpt.checkpoints(tmp_path)) == 1
    assert 0 < sum(sizes) < size / 10
