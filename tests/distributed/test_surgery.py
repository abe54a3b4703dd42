"""``skip``, ``rename`` and submodules between sharded models."""

from pathlib import Path

import pytest
import torch
from torch import nn

import safeckpt
from safeckpt import CheckpointManager, MismatchError
from safeckpt.format import values
from tests.distributed.training import Net, holds, parallel, seed_all, whole


class Changed(Net):
    """Its ``norm`` has another name, and its head another size."""

    def __init__(self):
        super().__init__()
        self.head, self.scale = nn.Linear(7, 5), self.norm
        self.inner, self.block = self.block, nn.Sequential(nn.Linear(7, 7))
        del self.norm

    def forward(self, x):
        return self.head(self.block(self.inner(self.scale(self.embed(x)))) + self.back(x))


def build(kind, root, layout):
    seed_all(kind is Net)
    bare = kind()
    model = parallel(bare, layout)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    return bare, model, optimizer, CheckpointManager(root, model=model, optimizer=optimizer)


def save(root):
    bare, model, optimizer, ckpt = build(Net, root, "fsdp")
    model(torch.randn(4, 13)).sum().backward()
    optimizer.step()
    ckpt.save()
    moments = {key: optimizer.state[each] for key, each in bare.block.named_parameters()}
    return whole(dict(bare.block.state_dict())), whole(moments)


def take_over(root, layout, block, moments):
    fetched, fetch = {}, values.fetch
    values.fetch = lambda *args: (found := fetch(*args), fetched.update(found))[0]
    bare, model, optimizer, ckpt = build(Changed, root / layout, layout)
    head = whole(dict(bare.head.state_dict()))
    with pytest.raises(MismatchError, match=r'"model\.norm": "model\.scale"'):
        ckpt.restore(root)
    rename = {"model.norm": "model.scale", "model.block": "model.inner"}
    ckpt.restore(root, rename=rename, skip=["model.head", "model.block"])
    holds(dict(bare.inner.state_dict()), block)
    holds(dict(bare.head.state_dict()), head)
    holds({key: optimizer.state[each] for key, each in bare.inner.named_parameters()}, moments)
    assert bare.head.weight not in optimizer.state
    model(torch.randn(4, 13)).sum().backward()
    optimizer.step()

    rename = {"norm": "scale", "block": "inner"}
    safeckpt.load_weights(model, root, rename=rename, skip=["head", "block"])
    holds(dict(bare.inner.state_dict()), block)
    bare, *_ = build(Changed, root / "unused", layout)
    fetched.clear()
    safeckpt.load_weights(bare.inner, root, name="model.block")
    holds(dict(bare.inner.state_dict()), block)
    bare, *_ = build(Changed, root / "unused", layout)
    safeckpt.load_weights(bare.inner, block)
    holds(dict(bare.inner.state_dict()), block)
    return sum(each.numel() for each in fetched.values())


def test_a_changed_model_takes_over_in_any_layout_and_reads_only_its_shards(run, tmp_path):
    block, moments = run(2, save, tmp_path)[0]
    size = sum(each.numel() for each in block.values())
    assert sum(run(3, take_over, tmp_path, "fsdp", block, moments)) == size
    assert run(2, take_over, tmp_path, "ddp", block, moments) == [size, size]


def save_twice(root, layout):
    import torch.distributed.checkpoint as dcp

    bare, model, optimizer, _ = build(Net, root, layout)
    ckpt = CheckpointManager(root / "run", model=model, optimizer=optimizer, keep_full=1)
    for _ in range(2):
        optimizer.step()
        model(torch.randn(4, 13)).sum().backward()
    first = whole(dict(bare.state_dict()))
    dcp.save({"model": bare.state_dict()}, checkpoint_id=root / "dcp")
    ckpt.save(1)
    optimizer.step()
    ckpt.save(2)
    ckpt.restore(1, skip="optimizer")
    holds(dict(bare.state_dict()), first)
    return dict(first)


@pytest.mark.filterwarnings("ignore:.*no checksums")
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_the_shards_of_a_slim_checkpoint_and_of_dcp_give_the_whole_model(run, tmp_path, layout):
    expected = run(2, save_twice, tmp_path, layout)[0]
    (slim := safeckpt.open_checkpoint(tmp_path / "run", 1)).verify()
    assert not list(Path(slim.path).glob("optimizer*")) + list(Path(slim.path).glob("*gradients*"))
    for source in (slim, tmp_path / "dcp"):
        safeckpt.load_weights(model := Net(), source)
        holds(
            dict(model.block.state_dict(prefix="block.")),
            {k: v for k, v in expected.items() if "block" in k},
        )
