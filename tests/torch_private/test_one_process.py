"""With a private name gone, safeckpt goes the public way or refuses the object."""

import re

import pytest
import torch
from torch import nn
from torch._dynamo import eval_frame
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
from torch.optim import lr_scheduler
from torchdata.stateful_dataloader import StatefulDataLoader

import safeckpt
from safeckpt.torch_private.modules import EXTRA_STATE, METADATA
from tests.distributed.training import Run, bits
from tests.torch_private.renaming import renamed


def refusal(subject, name, version=torch.__version__):
    pattern = rf"{subject}.* {re.escape(version)} has no \S*{name}, .* Upgrade safeckpt"
    return pytest.raises(safeckpt.UnsupportedTypeError, match=pattern)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch, "_foreach_copy_"),
        (torch._utils, "_flatten_dense_tensors"),
        (torch.optim.Optimizer, "_optimizer_step_post_hooks"),
    ],
    ids=["copy", "join", "step hooks"],
)
def test_a_run_resumes_exactly_the_public_way(tmp_path, owner, name):
    with renamed(owner, name):
        job = Run("plain").train(2)
        with job.manager(tmp_path) as ckpt:
            ckpt.async_save()
        expected, again = bits(job.train(1).state()), Run("plain", 1)
        with again.manager(tmp_path) as ckpt:
            saved = ckpt.restore().load()
            assert "model.head.weight" in saved["optimizer"]["state"]  # not taken for an imitation
            assert bits(again.train(1).state()) == expected
            again.model.head.bias.data.fill_(torch.nan)
            with pytest.raises(safeckpt.NonFiniteError, match=r"head\.bias"):
                ckpt.save()


def test_a_loading_hook_runs_when_it_cannot_be_seen(tmp_path):
    def double(module, state, *_):
        state["weight"] = 2 * state.pop("old" if "old" in state else "weight")

    with renamed(nn.Module, "_load_state_dict_pre_hooks"):
        for key in ("weight", "old"):
            model = nn.Linear(1, 1, bias=False)
            model.register_load_state_dict_pre_hook(double)
            safeckpt.save({key: torch.ones(1, 1), "bias": torch.ones(1)}, tmp_path / key)
            model.bias = nn.Parameter(torch.zeros(1))
            safeckpt.load_weights(model, tmp_path / key)
            assert model.weight.item() == 2


@pytest.mark.parametrize("change", ["moved", "class renamed", "child renamed"])
@pytest.mark.parametrize("wrapper", ["compile", "checkpoint"])
def test_a_wrapper_is_known_after_a_rename(tmp_path, monkeypatch, wrapper, change):
    if wrapper == "compile":
        wrapped, home, name = torch.compile(nn.Linear(2, 2)), eval_frame, "OptimizedModule"
    else:
        home, name = checkpoint_wrapper, "ActivationWrapper"
        wrapped = home.checkpoint_wrapper(nn.Linear(2, 2))
    kind = getattr(home, name)
    if change == "child renamed":
        monkeypatch.setattr(kind, "__getattr__", nn.Module.__getattr__)
        wrapped._modules["_other"] = wrapped._modules.popitem()[1]
    elif change == "moved":
        monkeypatch.delattr(home, name)
        monkeypatch.setattr(kind, "__module__", "torch.elsewhere")
    kind.__name__ = "Other" if change == "class renamed" else name
    try:
        saved = safeckpt.CheckpointManager(tmp_path, model=nn.Sequential(wrapped)).save()
    finally:
        kind.__name__ = name
    assert list(saved.load()["model"]) == ["0.weight", "0.bias"]


def test_what_a_module_needs_is_refused_when_the_manager_is_built(tmp_path):
    with renamed(torch.Tensor, "_version"), refusal("model", "_version"):
        safeckpt.CheckpointManager(tmp_path, model=nn.Linear(1, 1))
    for name in ("_parameters", "_buffers", "_modules"):
        model = nn.Linear(1, 1)
        del vars(model)[name]
        with refusal("model", name):
            safeckpt.CheckpointManager(tmp_path, model=model)


@pytest.mark.parametrize("name", ["_schedulers", "_last_lr"])
def test_a_scheduler_that_hides_its_parts_is_refused(tmp_path, name):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    with renamed(lr_scheduler.LRScheduler, name):
        scheduler = lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optimizer, 1)])
        with refusal("scheduler", name):
            safeckpt.CheckpointManager(tmp_path, optimizer=optimizer, scheduler=scheduler)


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_torchdata_s_loader_is_refused_if_it_cannot_say_whether_it_has_started(tmp_path):
    import torchdata

    loader = StatefulDataLoader(range(4))
    del loader._iterator
    with refusal("loader: torchdata", "_iterator", torchdata.__version__):
        safeckpt.CheckpointManager(tmp_path, loader=loader)


@pytest.mark.filterwarnings("ignore:.*(quantize|Sparse)")
def test_a_tensor_that_could_not_be_read_back_is_refused(tmp_path):
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,))
    with renamed(torch.Tensor, "_values"):
        with refusal("table", "_values"):
            safeckpt.save({"table": sparse}, tmp_path / "sparse")
        safeckpt.save(sparse.coalesce(), tmp_path / "sparse")
        assert safeckpt.load(tmp_path / "sparse").to_dense().tolist() == [0, 5, 0]

    state = {"table": torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)}
    safeckpt.save(state, tmp_path / "quantized")
    with renamed(torch, name := "_make_per_tensor_quantized_tensor"):
        with refusal("table", name):
            safeckpt.save(state, tmp_path / "other")
        with refusal("quantized", name):
            safeckpt.load(tmp_path / "quantized")


def test_state_dicts_have_the_names_that_old_files_have():
    class Extra(nn.Module):
        def get_extra_state(self):
            return 1

    state = Extra().state_dict()
    assert (list(state), list(vars(state))) == ([EXTRA_STATE], [METADATA])
