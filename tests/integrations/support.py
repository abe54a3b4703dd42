"""Running a framework's jobs in new processes."""

from pathlib import Path
from types import SimpleNamespace

KILLED, PREEMPTED = -9, 143


def remote(module, name):
    """Stands for a function of a module that this process does not import."""
    return SimpleNamespace(__module__=module, __name__=name)


def runner(launcher, module, default):
    def run(*arguments, status=0, ranks=0, job=default, **options):
        statuses = [status] * max(ranks, 1)
        results = launcher.run(ranks, remote(module, job), *arguments, statuses=statuses, **options)
        return results if ranks else results[0]

    return run


def flip_a_bit(checkpoint):
    file = max(Path(checkpoint).glob("**/*.safetensors"), key=lambda each: each.stat().st_size)
    data = bytearray(file.read_bytes())
    data[-2] ^= 1
    file.write_bytes(data)
