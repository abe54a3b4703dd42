"""Every kind of save waits for all streams, and reads a device only as it safely can."""

import io
import threading

import pytest
import torch
from torch import nn

import safeckpt
from safeckpt.format import memory
from tests.gpus.support import busy_stream, layers, size_of

SAVES = {
    "save": lambda ckpt: ckpt.save(),
    "async_save": lambda ckpt: ckpt.async_save().result(),
}


@pytest.mark.parametrize("allow_nonfinite", [False, True])
@pytest.mark.parametrize("on_that_stream", [False, True])
@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_a_save_waits_for_kernels_on_any_stream(manager, save, on_that_stream, allow_nonfinite):
    nets = {f"net{i}": nn.Linear(300, 400).cuda().requires_grad_(False) for i in range(4)}
    ckpt = manager(objects=nets, allow_nonfinite=allow_nonfinite)
    for value in (1, 2):
        with busy_stream():
            for net in nets.values():
                net.weight.fill_(value)
            saved = save(ckpt) if on_that_stream else None
        saved = saved or save(ckpt)
        assert all((saved.load(name)["weight"] == value).all() for name in nets)


class Summed:
    def __init__(self):
        self.values = torch.zeros(4, device="cuda")

    def state_dict(self):
        return {"sum": self.values.sum().item()}

    def load_state_dict(self, state):
        pass


def test_a_state_dict_that_reads_the_device_sees_those_kernels_too(manager):
    summed = Summed()
    ckpt = manager(objects={"summed": summed})
    with busy_stream():
        summed.values.fill_(1)
    assert ckpt.save().load("summed") == {"sum": 4}


@pytest.mark.parametrize("count", [3, 300], ids=["plain", "packed"])
def test_a_single_file_waits_for_kernels_on_any_stream(count):
    tensors, file = [torch.zeros(5, device="cuda") for _ in range(count)], io.BytesIO()
    with busy_stream():
        for tensor in tensors:
            tensor.fill_(1)
    safeckpt.save(tensors, file)
    file.seek(0)
    assert torch.stack(safeckpt.load(file, "cpu")).eq(1).all()


def test_a_background_save_holds_the_state_at_the_call(manager):
    weights = [torch.zeros(3_000_000, device="cuda"), torch.zeros(300, 400, device="cuda").T]
    ckpt = manager(objects={"weights": weights})
    for value in (1, 3):
        with busy_stream():
            for weight in weights:
                weight.fill_(value)
        future = ckpt.async_save()
        for weight in weights:
            weight.fill_(value + 1)
        assert all((weight == value).all() for weight in future.result().load("weights"))
    assert ckpt._checkpointer._buffers._arena.is_pinned()


@pytest.mark.pretend
@pytest.mark.parametrize("kind", ["save", "async_save", "incremental", "file", "last"])
def test_one_thread_reads_the_device(manager, driver, tmp_path, kind):
    nets = {f"net{i}": layers(2, 1100).cuda().requires_grad_(False) for i in range(3)}
    ckpt = manager(objects=nets, incremental=kind == "incremental", signals=None)
    if kind == "file":
        safeckpt.save({name: net.state_dict() for name, net in nets.items()}, tmp_path / "file")
    elif kind == "last":
        with ckpt:
            ckpt.step()
            ckpt.save()
            ckpt.step()
            ckpt.global_step -= 1
        assert len(safeckpt.checkpoints(tmp_path / "run")) == 1
    else:
        for _ in range(3):
            SAVES.get(kind, SAVES["save"])(ckpt)
    assert driver.counters.arrived_bytes >= size_of(*nets.values())
    assert driver.counters.reading_threads == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_read_that_fails_ends_the_save_and_its_threads(manager, monkeypatch, tmp_path, error):
    ckpt = manager(objects={f"net{i}": layers().cuda() for i in range(3)})
    before, calls, memory_of = threading.active_count(), [], memory.memory_of

    def failing(tensor):
        calls.append(tensor)
        if len(calls) == 9:
            raise error
        return memory_of(tensor)

    monkeypatch.setattr(memory, "memory_of", failing)
    with pytest.raises(error):
        ckpt.save()
    for thread in threading.enumerate():
        if thread.name == "safeckpt-io":
            thread.join()
    assert threading.active_count() <= before
    assert safeckpt.checkpoints(tmp_path / "run") == []
    ckpt.save().verify()


@pytest.mark.pretend
@pytest.mark.parametrize("background", [True, "overlap"])
def test_refused_pinning_falls_back_to_pageable_memory(manager, driver, caplog, background):
    driver.refuses_pinning, model = True, layers().cuda()
    with manager(model=model, background=background, save_every=1, signals=None) as ckpt:
        for _ in range(2):
            ckpt.step()
            model(torch.ones(64, device="cuda"))
    assert driver.counters.pinned_bytes == 0
    assert ["Could not pin" in each.message for each in caplog.records] == [True]
    assert torch.equal(ckpt.restore().load("model")["0.weight"], model[0].weight.cpu())


def test_a_save_waits_for_kernels_in_a_torch_that_cannot_name_its_contexts(tmp_path, monkeypatch):
    weight = torch.zeros(64, device="cuda")
    monkeypatch.delattr(torch._C, "_cuda_hasPrimaryContext")
    with busy_stream():
        weight.fill_(1)
    safeckpt.save(weight, tmp_path / "file")
    assert safeckpt.load(tmp_path / "file", map_location="cpu").all()
