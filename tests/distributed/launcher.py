"""Runs a function on several ranks, each a new process.

Importing torch takes seconds, so one server does it and forks the ranks.
"""

import atexit
import contextlib
import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

PATIENCE = 150
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.01)
    return result


class Launcher:
    def __init__(self):
        self.server = None

    def run(self, size, function, *args, statuses=None, whole_exit=False, **kwargs):
        """What ``function`` returns on each rank. A size of 0 is one process with no group.

        ``whole_exit`` has the ranks end through the interpreter's own exit, which is slow.
        """
        if self.server is None:
            self.server = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,
                env={**os.environ, **LOOPBACK},
                start_new_session=True,
            )
        with tempfile.TemporaryDirectory() as directory:
            home = Path(directory)
            call = (function.__module__, function.__name__, args, kwargs)
            (home / "call").write_bytes(pickle.dumps((size, whole_exit, call)))
            self.server.stdin.write(directory.encode() + b"\n")
            self.server.stdin.flush()
            ranks = range(max(size, 1))
            try:
                until(lambda: (home / "ended").exists() or self.server.poll(), "the ranks to end")
            except BaseException:
                self.close()
                raise
            finally:
                self.output = [_text(home / f"output-{rank}") for rank in ranks]
                print(*(f"--- rank {r}\n{text}" for r, text in enumerate(self.output) if text))
            assert pickle.loads((home / "statuses").read_bytes()) == (statuses or [0] * len(ranks))
            results = [home / f"result-{rank}" for rank in ranks]
            return [pickle.loads(each.read_bytes()) if each.exists() else None for each in results]

    def close(self):
        if self.server is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.server.pid, signal.SIGKILL)
            self.server.stdin.close()
            self.server.wait()
            self.server = None


def _text(path):
    return path.read_text() if path.exists() else ""


def _be_rank(home, rank, size, function, args, kwargs):
    import torch.distributed as dist

    import safeckpt

    with open(home / f"output-{rank}", "a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.simplefilter("error", safeckpt.CheckpointWarning)
    if size:
        store, timeout = dist.FileStore(str(home / "store"), -1), timedelta(seconds=PATIENCE - 30)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
        dist.barrier()
    (home / f"result-{rank}").write_bytes(pickle.dumps(function(*args, **kwargs)))


def serve():
    importlib.import_module("tests.distributed.training").warm_up()
    for line in sys.stdin:
        home = Path(line.strip())
        size, whole_exit, (module, name, args, kwargs) = pickle.loads((home / "call").read_bytes())
        function, children = getattr(importlib.import_module(module), name), []
        for rank in range(max(size, 1)):
            if pid := os.fork():
                children.append(pid)
                continue
            if whole_exit:
                atexit.unregister(gc.freeze)
                return _be_rank(home, rank, size, function, args, kwargs)
            status = 0
            try:
                _be_rank(home, rank, size, function, args, kwargs)
            except SystemExit as stop:
                status = stop.code
            except BaseException:
                traceback.print_exc()
                status = 1
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]
        (home / "statuses").write_bytes(pickle.dumps(statuses))
        (home / "ended").touch()
    return None


if __name__ == "__main__":
    serve()
