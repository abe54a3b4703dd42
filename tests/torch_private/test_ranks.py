"""DDP, FSDP2 and the process group, on real ranks, with a private name gone."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard

import safeckpt
from tests.distributed.test_ddp import Branching
from tests.distributed.training import DDP, Run, train
from tests.torch_private.renaming import renamed
from tests.torch_private.test_one_process import refusal

IN_ACCUMULATION = {"every": 3, "steps": 6}


def resume(root, layout, **options):
    """Checks a run that is stopped between two optimizer steps. Gives each half's warnings."""
    options |= IN_ACCUMULATION
    said = []
    for half in ({"stop": 4, "manager": {"save_every": 1}}, {"seed": 1}):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = train(root / "stopped", layout, **half, **options)
        said.append([str(w.message) for w in caught if w.category is safeckpt.CheckpointWarning])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert result == (4, train(root / "whole", layout, **options)[1])
    return said


def ddp_without_buckets(root):
    with renamed(DDP, name := "_get_ddp_logging_data"):
        # Two ranks sum alike in any order, so all the rest must be exact.
        first, second = resume(root, "ddp", net=Branching, find_unused_parameters=True)
    said = [text.split(" without")[0] for text in first + second]
    assert said == ["model is saved", "model is restored", "model is saved"]
    assert all(name in text and torch.__version__ in text for text in first + second)
    with pytest.warns(safeckpt.CheckpointWarning, match="model was saved under a torch that"):
        Run("ddp", net=Branching).manager(root / "stopped").restore(skip=["loader"])

    reducer = dist.Reducer
    Run("ddp").train(2).manager(root / "buckets").save()
    for owner, name in [
        (DDP, "_has_rebuilt_buckets"),
        (reducer, "_rebuild_buckets"),
        (reducer, "_get_zeros_like_grad_buckets"),
        (reducer, "_update_process_group"),
        (reducer, "_push_all_rebuilt_params"),
        (torch.Tensor, "_is_view"),
        (torch._C._distributed_c10d, "_create_work_from_future"),
    ]:
        with renamed(owner, name):
            job = Run("ddp")
            with pytest.warns(safeckpt.CheckpointWarning, match=f"is restored .*{name}"):
                job.manager(root / "buckets").restore()
            ckpt = job.manager(root / name)
            with pytest.warns(safeckpt.CheckpointWarning, match=f"is saved .*{name}"):
                ckpt.save()
            ckpt.save()  # a second warning would raise
    with renamed(DDP, name := "_static_graph_delay_allreduce_enqueued"):
        ckpt = Run("ddp", static_graph=True).manager(root / "static")
        with pytest.warns(safeckpt.CheckpointWarning, match=name):
            ckpt.save()


def test_ddp_s_bucket_order_is_skipped_with_one_warning_at_save_and_at_restore(run, tmp_path):
    run(2, ddp_without_buckets, tmp_path)


def refusals(root):
    unused = {"find_unused_parameters": True}
    for layout, options, owner, name in [
        ("ddp", {}, DDP, "require_forward_param_sync"),
        ("ddp", unused, DDP, "_build_params_for_reducer"),
        ("ddp", unused, dist.Reducer, "_autograd_hook"),
        ("fsdp", {}, FSDPModule, "_get_fsdp_state"),
        ("fsdp", {}, FSDPParamGroup, "fsdp_params"),
        ("fsdp", {}, FSDPParamGroup, "_partial_reduce_output"),
        ("fsdp", {}, FSDPParam, "unsharded_accumulated_grad"),
        ("fsdp", {}, FSDPParam, "unsharded_param"),
    ]:
        with renamed(owner, name):
            job = Run(layout, **options)
            with refusal("model", name):
                job.manager(root)
    with renamed(FSDPState, "_fsdp_param_groups"), renamed(FSDPState, "_fsdp_param_group"):
        job = Run("fsdp")
        with refusal("model", "_fsdp_param_group"):
            job.manager(root)

    job = Run("fsdp")
    ckpt = job.manager(root)
    job.backward(sync=False)
    job.model.block.reshard()
    del job.model.block._get_fsdp_state()._fsdp_param_group.fsdp_params[0]._unsharded_param
    with refusal("model", "unsharded_param"):
        ckpt.save()


def test_what_gradients_depend_on_is_refused_as_early_as_it_is_known(run, tmp_path):
    run(2, refusals, tmp_path)
    assert safeckpt.checkpoints(tmp_path) == []


def strided(root):
    job = Run("fsdp+tp")
    with renamed(_StridedShard, "split_factor"), refusal(r"model\.block", "split_factor"):
        job.manager(root)


def test_a_strided_shard_is_never_taken_for_a_plain_one(run, tmp_path):
    run(4, strided, tmp_path)


def public_ways(root):
    for owner, name in [
        (FSDPParam, "_unsharded_param"),
        (DTensor, "_local_tensor"),
        (DTensor, "_spec"),
        (dist.distributed_c10d, "_get_process_group_store"),
    ]:
        with renamed(owner, name):
            assert resume(root / name, "fsdp") == [[], []]


def test_fsdp2_resumes_with_its_unreduced_gradients_the_public_way(run, tmp_path):
    run(2, public_ways, tmp_path)


def group_without_its_parts(root):
    with renamed(dist.ProcessGroup, "_get_backend"):
        with pytest.warns(safeckpt.CheckpointWarning, match="wait up to 10 minutes"):
            ckpt = safeckpt.CheckpointManager(root)
        assert ckpt.save().step == 0
    with (
        renamed(dist.distributed_c10d, "_get_process_group_store"),
        renamed(dist.ProcessGroup, "get_group_store"),
        refusal("The process group", "get_group_store"),
    ):
        safeckpt.CheckpointManager(root)


def test_a_group_is_refused_without_its_store_and_warned_of_without_its_timeout(run, tmp_path):
    run(2, group_without_its_parts, tmp_path)
