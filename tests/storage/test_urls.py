"""Every function that takes a path takes a URL."""

import io

import pytest
import torch
from safetensors.torch import load as load_safetensors
from safetensors.torch import save as save_safetensors
from torch import nn

import safeckpt
from safeckpt.storage.cloud import objects
from tests.storage.contents import SMALL_PART
from tests.storage.jobs import Job, damage
from tests.storage.places import on_servers


def test_a_single_file_is_saved_replaced_loaded_and_verified(place, monkeypatch):
    monkeypatch.setattr(objects, "PART_SIZE", SMALL_PART)
    url, given = place.url("new/model[1].safetensors"), {"storage_options": place.options}
    safeckpt.save({"old": torch.ones(1)}, url, **given)
    state = {"large": torch.arange(SMALL_PART // 8 + 1), "small": torch.eye(2)}
    safeckpt.save(state, url, **given)
    assert place.files("new") == ["model[1].safetensors"]
    data = place.read("new/model[1].safetensors")
    for loaded in (safeckpt.load(url, **given), load_safetensors(data)):
        torch.testing.assert_close(loaded, state, rtol=0, atol=0)

    place.write("cut", data[:5000])
    with pytest.raises(safeckpt.CorruptCheckpointError):
        safeckpt.load(place.url("cut"), **given)
    with pytest.raises(FileNotFoundError):
        safeckpt.load(place.url("absent"), **given)


def test_foreign_files_load(place):
    trained, pickled = nn.Linear(3, 2), io.BytesIO()
    torch.save({"state_dict": trained.state_dict()}, pickled)
    place.write("model.pt", pickled.getvalue())
    place.write("model.safetensors", save_safetensors(trained.state_dict()))
    for name in ("model.pt", "model.safetensors"):
        model = nn.Linear(3, 2)
        with pytest.warns(safeckpt.CheckpointWarning, match="checksums"):
            safeckpt.load_weights(model, place.url(name), storage_options=place.options)
        assert torch.equal(model.weight, trained.weight)


def test_a_root_is_listed_opened_verified_and_warm_started_from(place):
    url, given = place.url(), {"storage_options": place.options}
    assert safeckpt.checkpoints(url, **given) == []
    job = Job.at(place, config={"lr": 0.1})
    saved = [job.save(step, loss=1 / step) for step in (1, 2)]
    assert safeckpt.checkpoints(url, **given) == saved
    assert safeckpt.open_checkpoint(url, 1, **given) == saved[0]
    opened = safeckpt.open_checkpoint(saved[1].path, **given)
    assert (opened.step, opened.config, opened.metrics) == (2, {"lr": 0.1}, {"loss": 0.5})
    assert (opened.load("table") == 2).all()
    for source, step in [(saved[0].path, 1), (url, 2)]:
        safeckpt.load_weights(job.model, source, **given)
        assert (job.model.weight == step).all()
    opened.verify()
    damage(place, opened)
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"\.safetensors"):
        opened.verify()


@on_servers
def test_weights_alone_are_fetched_and_frozen_files_are_copied_by_the_server(place, proxy):
    job = Job.at(place, incremental=True, keep_last=2)
    job.model.large = nn.Parameter(torch.ones(500_000), requires_grad=False)
    with pytest.warns(safeckpt.CheckpointWarning, match="changed in structure"):
        job.save(1)
    job.save(2)
    proxy.requests.clear()
    job.save(3)
    assert sum(request.size for request in proxy.requests) < 100_000
    proxy.requests.clear()
    job.model.large.zero_()
    safeckpt.load_weights(job.model, place.url(), storage_options=place.options)
    assert job.model.large.all()
    assert not [request for request in proxy.requests if "table" in request.target]
