import subprocess
import sys

import safeckpt

IMPORT = """
import atexit, logging, multiprocessing, os, random, signal, sys, threading, warnings
import safeckpt
safeckpt.checkpoints, safeckpt.open_checkpoint
assert "torch" not in sys.modules and "numpy" not in sys.modules

import filelock, numpy, torch
def state():
    return (
        random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist(),
        [signal.getsignal(number) for number in signal.valid_signals()], list(warnings.filters),
        dict(os.environ), threading.active_count(), atexit._ncallbacks(), logging.root.handlers[:],
        torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True),
    )
before = state()
from safeckpt import *
assert state() == before, [(a, b) for a, b in zip(before, state()) if a != b]
"""


def test_importing_is_light_and_changes_no_global_state():
    result = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_errors_derive_from_our_base_and_a_builtin():
    for name in safeckpt.__all__:
        kind = getattr(safeckpt, name)
        if name.endswith("Warning"):
            assert issubclass(kind, safeckpt.CheckpointWarning)
        elif name.endswith("Error") and kind is not safeckpt.CheckpointError:
            ours, builtin = kind.__bases__
            assert (ours, builtin.__module__) == (safeckpt.CheckpointError, "builtins")


def test_the_public_classes_offer_just_their_documented_members(tmp_path):
    def members(value):
        return {name for name in dir(value) if not name.startswith("_")}

    manager = safeckpt.CheckpointManager(tmp_path)
    assert members(manager) == {
        *("restore", "step", "save", "async_save", "wait", "close"),
        *("global_step", "extra", "preempted"),
    }
    assert members(manager.save()) == {"path", "step", "metrics", "config", "created"} | {
        *("add_metrics", "pin", "unpin", "pinned"),
        "verify",
        "load",
    }
