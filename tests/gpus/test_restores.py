"""Restores on a device: in place, and each tensor where it was."""

import gc

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import safeckpt
from tests.distributed.training import rank
from tests.gpus.support import gpu_of, layers
from tests.state.jobs import bits


def peak_of_restores(root, limit, is_sharded=False):
    """Over what stays live: for a new optimizer, and for a rollback."""
    from tests.gpus.pretend.driver import counters

    torch.cuda.set_device(device := gpu_of(rank()))

    def build():
        model = layers(16, 256).to(device)
        model = fully_shard(model) if is_sharded else model
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        return model, optimizer, safeckpt.CheckpointManager(root, model=model, optimizer=optimizer)

    def state():
        tensors = [*model.parameters(), *(t for v in optimizer.state.values() for t in v.values())]
        tensors = [each.to_local() if hasattr(each, "to_local") else each for each in tensors]
        return bits([each.detach() for each in tensors]), [each.data_ptr() for each in tensors]

    torch.manual_seed(0)
    model, optimizer, ckpt = build()
    model(torch.ones(256, device=device)).sum().backward()
    optimizer.step(), optimizer.zero_grad()
    ckpt.save(), ckpt.close()
    saved, peaks, places = state()[0], [], []
    model, optimizer, ckpt = build()
    for _ in range(2):
        gc.collect()  # what is freed during the restore would count as its own
        counters.peak_bytes[device.index] = before = counters.live_bytes[device.index]
        ckpt.restore(memory_limit=limit)
        grown = counters.live_bytes[device.index] - before
        own = sum(each.nbytes for each in model.parameters()) * 3 / (1 + is_sharded)
        peaks.append(1 + (counters.peak_bytes[device.index] - before - grown) / own)
        places.append(state()[1])
        assert state()[0] == saved
    assert places[0] == places[1]
    return max(peaks)


@pytest.mark.pretend
@pytest.mark.parametrize("limit", [None, "1MiB"])
def test_a_restore_needs_no_more_of_the_device_than_stays_live(run, tmp_path, limit):
    assert peak_of_restores(tmp_path / "alone", limit) <= 1.1
    assert max(run(2, peak_of_restores, tmp_path / "sharded", limit, True)) <= 1.1


class Own(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.master = torch.zeros(3, device="cuda")

    def step(self):
        for key in (*self.param_groups[0]["params"], "shared"):
            self.state[key] = {"step": torch.ones(1, device="cuda")}

    def state_dict(self):
        return {**super().state_dict(), "master": self.master}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.master = state["master"]


def test_tensors_that_torch_does_not_move_come_back_on_their_device(tmp_path):
    first, second = (Own([torch.nn.Parameter(torch.ones(3, device="cuda"))]) for _ in range(2))
    first.step()
    for each, call in ((first, "save"), (second, "restore")):
        weight = each.param_groups[0]["params"][0]
        getattr(safeckpt.CheckpointManager(tmp_path, model=weight, optimizer=each), call)()
    assert [each["step"].is_cuda for each in second.state.values()] == [True, True]
    assert second.master.is_cuda


class Counting(torch.utils.data.IterableDataset):
    def __init__(self):
        self.at = torch.zeros((), device="cpu")

    def __iter__(self):
        while self.at < 8:
            self.at += 1
            yield torch.rand(2, device="cpu").cuda()

    def state_dict(self):
        return {"at": self.at.clone()}

    def load_state_dict(self, state):
        assert state["at"].is_cpu
        self.at = state["at"]


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_run_under_a_default_device_resumes(tmp_path, is_stream):
    def train(root, stop=None):
        torch.manual_seed(0)
        with torch.device("cuda"):
            data = Counting() if is_stream else torch.rand(8, 2)
            model, loader = layers(1, 2), safeckpt.DataLoader(data, 2)
            optimizer = torch.optim.Adam(model.parameters())
            with safeckpt.CheckpointManager(
                root, model=model, optimizer=optimizer, loader=loader
            ) as ckpt:
                ckpt.restore()
                for _ in loader.epochs(1):
                    for x in loader:
                        model(x).sum().backward()
                        optimizer.step(), optimizer.zero_grad(), ckpt.step()
                        if ckpt.global_step == stop:
                            return None
        return model[0].weight.tolist()

    train(tmp_path / "a", 2)
    assert train(tmp_path / "a") == train(tmp_path / "b")
