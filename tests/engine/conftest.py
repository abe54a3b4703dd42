import errno
import threading

import pytest

from safeckpt.storage.local import LocalStore


@pytest.fixture
def gate(monkeypatch):
    """Holds every write of tensors back until it is set."""
    gate, write = threading.Event(), LocalStore.write

    def held(store, path, *arguments):
        assert not path.endswith(".safetensors") or gate.wait(60)
        write(store, path, *arguments)

    monkeypatch.setattr(LocalStore, "write", held)
    yield gate
    gate.set()


@pytest.fixture
def full_disk():
    """No tensors can be written until ``undo()``."""
    write = LocalStore.write

    def fail(store, path, *arguments):
        if path.endswith(".safetensors"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(store, path, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalStore, "write", fail)
        yield patch
