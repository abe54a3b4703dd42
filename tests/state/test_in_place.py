"""Restores that keep addresses, and that hold no copy of the state."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import safeckpt
from safeckpt.state.filling import Filling
from tests.state.jobs import bits

LIMITS = [None, "1MiB"]


def build(root, seed=0, steps=1, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), *(nn.Linear(300, 300) for _ in range(3))
    )
    model[3].weight = model[2].weight
    model[0].to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        sum(each.sin().sum() for each in model.parameters()).backward()
        optimizer.step(), optimizer.zero_grad()
    return (
        model,
        optimizer,
        safeckpt.CheckpointManager(root, model=model, optimizer=optimizer, **options),
    )


def state(model, optimizer, *_):
    return bits([dict(model.state_dict()), optimizer.state_dict()])


def addresses(model, optimizer, *_):
    moments = [each for values in optimizer.state.values() for each in values.values()]
    return [each.data_ptr() for each in (*model.parameters(), *moments)]


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("steps", [0, 2])
def test_live_tensors_keep_their_memory(tmp_path, limit, steps):
    (saved := build(tmp_path))[2].save()
    live = build(tmp_path, 1, steps)
    before, version = addresses(*live), live[0][4].weight._version
    live[2].restore(memory_limit=limit)
    assert state(*live) == state(*saved)
    assert addresses(*live)[: len(before)] == before and live[0][4].weight._version > version


def test_skip_rename_and_ties_hold_under_a_limit(tmp_path):
    model, _, ckpt = build(tmp_path)
    ckpt.save()
    other = build(tmp_path, 1)[0]
    kept = other[0].weight.clone()
    safeckpt.load_weights(other, tmp_path, skip="0", memory_limit="1MiB")
    assert torch.equal(other[0].weight, kept) and torch.equal(other[4].weight, model[4].weight)
    other[3].weight = nn.Parameter(torch.zeros(300, 300))
    safeckpt.load_weights(other, tmp_path, rename={"2": "4", "4": "2"}, memory_limit="1MiB")
    assert [torch.equal(other[a].weight, model[b].weight) for a, b in ((2, 4), (3, 3), (4, 2))] == [
        True
    ] * 3
    other[4].weight = other[2].weight
    with pytest.raises(safeckpt.MismatchError, match="tied to"):
        safeckpt.load_weights(other, tmp_path, memory_limit="1MiB")


def test_state_that_shares_memory_with_a_parameter_is_not_written_into(tmp_path):
    (saved := build(tmp_path))[2].save()
    model, optimizer, ckpt = live = build(tmp_path, 1)
    optimizer.state[model[4].weight]["exp_avg"] = model[4].weight.data
    for limit in LIMITS:
        ckpt.restore(memory_limit=limit)
        assert state(*live) == state(*saved)


def flip(checkpoint):
    file = max(Path(checkpoint.path).glob("optimizer*"))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def test_damage_is_found_before_anything_is_touched(tmp_path):
    flip(build(tmp_path)[2].save())
    before = state(*(live := build(tmp_path, 1)))
    with pytest.raises(safeckpt.CorruptCheckpointError):
        live[2].restore(memory_limit="1MiB")
    assert state(*live) == before


@pytest.mark.parametrize("harm", [flip, lambda checkpoint: shutil.rmtree(checkpoint.path)])
def test_a_file_that_changes_between_the_passes_stops_the_run_until_a_restore(
    tmp_path, monkeypatch, harm
):
    saved = build(tmp_path)
    first, second = saved[2].save(1), saved[2].save(2)
    live, fill = build(tmp_path, 1), Filling.fill
    with monkeypatch.context() as patch:
        patch.setattr(Filling, "fill", lambda self: (harm(second), fill(self)))
        with pytest.raises(safeckpt.CorruptCheckpointError, match="was verified, and then"):
            live[2].restore(memory_limit="1MiB")
    for call in (live[2].step, live[2].save):
        with pytest.raises(safeckpt.MismatchError, match="Call restore"):
            call()
    live[2].restore(first)
    live[2].step()
    assert state(*live) == state(*saved)


@pytest.mark.parametrize("limit", ["lots", 5, -1, True, 1.5])
def test_a_limit_that_is_no_size_is_refused(tmp_path, limit):
    with pytest.raises(ValueError, match="2GB"):
        safeckpt.CheckpointManager(tmp_path).restore(memory_limit=limit)


MEASURE = """
import json, re, sys, torch, safeckpt

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

model = torch.nn.ParameterList([torch.ones(4096, 4096), torch.ones(4096, 4096).T])
optimizer = torch.optim.Adam(model.parameters())
for each in model:
    optimizer.state[each] = {"step": torch.ones(()), "m": each.data + 1, "v": each.data + 2}
ckpt = safeckpt.CheckpointManager(sys.argv[1], model=model, optimizer=optimizer)
ckpt.save()
start = peak()
ckpt.restore(memory_limit="38MiB")
safeckpt.load_weights(model, sys.argv[1], memory_limit="38MiB")
print(peak() - start)
"""


def test_a_state_of_ten_times_the_limit_restores_within_it(tmp_path):
    assert json.loads(subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path])) < 38 + 64
