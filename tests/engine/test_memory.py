"""Extra memory, as the peak resident size of a new process."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import json, re, sys, torch, safeckpt
from pathlib import Path

def megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) >> 10

def extra(work):
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    work()
    return megabytes("VmHWM") - before

def many():
    for _ in range(100):
        small.save()
        small.async_save().result()

model = torch.nn.Module()
model.plain = torch.nn.Parameter(torch.ones(40 << 20))
model.transposed = torch.nn.Parameter(torch.ones(40 << 10, 1 << 10).T)
manager = safeckpt.CheckpointManager(sys.argv[1] + "/a", model=model, keep_last=1)
small = safeckpt.CheckpointManager(sys.argv[1] + "/b", model=torch.nn.Linear(500, 500), keep_last=1)
small.async_save().result()
print(json.dumps({
    "blocking": extra(manager.save),
    "file": extra(lambda: safeckpt.save(model.state_dict(), sys.argv[1] + "/f")),
    "verify": extra(safeckpt.open_checkpoint(sys.argv[1] + "/a").verify),
    "restore": extra(manager.restore),
    "background": extra(lambda: manager.async_save().result()),
    "again": extra(lambda: manager.async_save().result()),
    "freed": megabytes("VmRSS") - (manager.close() or megabytes("VmRSS")),
    "many": extra(many),
}))
"""
STATE, TRANSPOSED = 320, 160


@pytest.fixture(scope="module")
def extra(tmp_path_factory):
    command = [sys.executable, "-c", SCRIPT, tmp_path_factory.mktemp("memory")]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_memory_stays_within_its_bounds(extra):
    assert max(extra[name] for name in ("blocking", "file", "verify", "again")) < 100, extra
    assert extra["background"] < STATE + 50, extra
    assert extra["restore"] < STATE + TRANSPOSED + 50, extra  # it is read, then put in its order
    assert extra["freed"] >= STATE - 5, extra
    assert extra["many"] < 20, extra
