"""``save`` and ``load``, where ``torch.save`` and ``torch.load`` stood."""

import errno
import fractions
import gzip
import io
import os
import pickle
import threading
import types
import warnings
from argparse import Namespace

import pytest
import safetensors.torch
import torch

import safeckpt
from tests.format.support import assert_identical

STATE = {"model": {"w": torch.arange(6.0).view(2, 3)}, "epoch": 3}


def test_a_flat_state_dict_opens_in_safetensors_under_its_own_keys(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    model[1].weight = model[0].weight
    safeckpt.save(model.state_dict(), tmp_path / "m.safetensors")
    plain = safetensors.torch.load_file(tmp_path / "m.safetensors")
    assert plain.keys() == {"0.weight", "1.bias"}
    assert torch.equal(plain["0.weight"], model[0].weight)
    assert_identical(safeckpt.load(tmp_path / "m.safetensors"), model.state_dict())


def test_paths_are_taken_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for path in ("bare.pt", "~/home.pt", "new/dir/[é]*.pt", f"file://{tmp_path}/url.pt"):
        safeckpt.save(STATE, path)
        assert_identical(safeckpt.load(path), STATE)
    assert sorted(os.listdir()) == ["bare.pt", "home.pt", "new", "url.pt"]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    safeckpt.save(1, tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert safeckpt.load(tmp_path / "real") == 1


def test_what_is_no_regular_file_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(OSError, match="no regular file"):
            safeckpt.save(1, path)
    assert (tmp_path / "pipe").is_fifo()


def test_a_failed_save_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    safeckpt.save(STATE, tmp_path / "f")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        safeckpt.save("new", tmp_path / "f")
    assert os.listdir(tmp_path) == ["f"]
    assert_identical(safeckpt.load(tmp_path / "f"), STATE)


@pytest.mark.parametrize("opener", [open, gzip.open])
def test_open_files_work_from_their_position(tmp_path, opener):
    with opener(tmp_path / "f", "wb") as file:
        file.write(b"prefix")
        safeckpt.save(STATE, file)
    with opener(tmp_path / "f", "rb") as file:
        file.read(6)
        assert_identical(safeckpt.load(file), STATE)


def test_a_pipe_works():
    def send(descriptor):
        with open(descriptor, "wb", buffering=0) as file:
            safeckpt.save(big, file)

    big, (reading, writing) = torch.rand(100_000), os.pipe()
    threading.Thread(target=send, args=[writing]).start()
    with open(reading, "rb") as file:
        assert torch.equal(safeckpt.load(file), big)


def test_mistakes_are_named(tmp_path):
    file = io.BytesIO()
    safeckpt.save(1, file)
    with pytest.raises(ValueError, match=r"seek\(0\)"):
        safeckpt.load(file)
    with pytest.raises(TypeError, match="text mode"):
        safeckpt.save(1, io.StringIO())
    with pytest.raises(TypeError, match="path or a URL"):
        safeckpt.save("path.pt", STATE)
    with pytest.raises(IsADirectoryError, match="slash"):
        safeckpt.save(1, f"{tmp_path}/new/")
    with pytest.raises(safeckpt.CheckpointNotFoundError, match="absent"):
        safeckpt.load(tmp_path / "absent")
    with pytest.raises(safeckpt.UnsupportedTypeError, match=r"state_dict\(\)"):
        safeckpt.save(torch.nn.Linear(1, 1), tmp_path / "f")


@pytest.mark.parametrize(
    "where",
    ["meta", torch.device("meta"), {"cpu": "meta"}, lambda *_: torch.empty(0, device="meta")],
)
def test_map_location_takes_the_forms_of_torch(tmp_path, where):
    weight = torch.nn.Parameter(torch.ones(2))
    safeckpt.save([weight, weight], tmp_path / "f")
    a, b = safeckpt.load(tmp_path / "f", where)
    assert a is b and a.is_meta and a.is_leaf and isinstance(a, torch.nn.Parameter)


def test_a_default_device_does_not_move_what_is_saved_or_loaded(tmp_path):
    tensor = torch.rand(3, 4).T[1:]
    with torch.device("meta"):
        safeckpt.save(tensor, tmp_path / "f")
        back = safeckpt.load(tmp_path / "f", map_location=lambda storage, location: storage)
    assert torch.equal(back, tensor)


WRITERS = {
    "zip": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("as_stream", [False, True])
def test_a_foreign_file_loads_with_a_warning(tmp_path, write, as_stream):
    path = tmp_path / "safeckpt.checksum"
    write(STATE["model"], path)
    with pytest.warns(safeckpt.CheckpointWarning, match="no checksums") as caught:
        back = safeckpt.load(io.BytesIO(path.read_bytes()) if as_stream else path)
    assert caught[0].filename == __file__
    path.write_bytes(b"")  # nothing loaded may still be mapped
    assert_identical(back, STATE["model"])


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_cut_foreign_file_is_reported_as_damaged(tmp_path, write):
    write(STATE["model"], tmp_path / "f")
    whole = (tmp_path / "f").read_bytes()
    for length in range(0, len(whole), 7):
        (tmp_path / "f").write_bytes(whole[:length])
        with pytest.raises(safeckpt.CheckpointError, match=r"damaged|is empty"):
            safeckpt.load(tmp_path / "f")


def test_pickled_objects_load_only_when_asked_for(tmp_path):
    torch.save(Namespace(a=1), tmp_path / "f")
    with pytest.raises(safeckpt.UnsupportedTypeError, match="weights_only=False"):
        safeckpt.load(tmp_path / "f")
    with pytest.warns(safeckpt.CheckpointWarning):
        assert safeckpt.load(tmp_path / "f", weights_only=False) == Namespace(a=1)


def test_weights_that_were_once_assigned_are_still_copied_in_place(tmp_path):
    model, state = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2).state_dict()
    torch.nn.Linear(2, 2).load_state_dict(state, assign=True)
    safeckpt.save(state, tmp_path / "f")
    weight = model.weight
    safeckpt.load_weights(model, tmp_path / "f")
    assert model.weight is weight and torch.equal(weight, state["weight"])


def test_a_name_that_only_starts_a_key_loads_no_other_model(tmp_path):
    model = torch.nn.Linear(1, 1)
    safeckpt.save({"model": model.state_dict()}, tmp_path / "f")
    with pytest.raises(safeckpt.MismatchError, match="No key"):
        safeckpt.load_weights(model, tmp_path / "f", name="mod")


def test_a_manifests_path_stands_for_its_checkpoint(tmp_path):
    path = safeckpt.CheckpointManager(tmp_path, objects={"log": [1]}).save().path
    assert safeckpt.load(f"{path}/manifest.json")["log"] == [1]


def test_torchscript_is_named_and_not_called_damaged(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(tmp_path / "f")
        with pytest.raises(safeckpt.UnsupportedTypeError, match=r"torch\.jit\.load"):
            safeckpt.load(tmp_path / "f")


def test_urls_of_other_file_systems_are_literal_and_never_directories(tmp_path):
    safeckpt.save(1, url := f"dir://r[1]/f::memory://{tmp_path}")
    assert safeckpt.load(url) == 1
    with pytest.raises(IsADirectoryError):
        safeckpt.save(1, f"memory://{tmp_path}/r[1]")


def test_the_arguments_of_torchs_save_and_load_are_taken(tmp_path):
    path, value = tmp_path / "a.pt", {"x": torch.ones(2)}
    safeckpt.save(value, path, pickle, 4, _use_new_zipfile_serialization=False)
    safeckpt.save(obj=value, f=path, pickle_protocol=5, _disable_byteorder_record=True)
    options = {"mmap": True, "weights_only": None, "encoding": "latin1"}
    assert_identical(safeckpt.load(path, "cpu", pickle, **options), value)
    with pytest.raises(TypeError, match="map_locaton"):
        safeckpt.load(path, map_locaton="cpu")


def test_a_pickle_module_reads_a_foreign_file_only_once_that_is_trusted(tmp_path):
    class Renaming(pickle.Unpickler):
        def find_class(self, module, name):
            return str if name == "Fraction" else super().find_class(module, name)

    module = types.SimpleNamespace(Unpickler=Renaming, __name__="renaming")
    torch.save(fractions.Fraction, tmp_path / "a.pt")
    with pytest.raises(safeckpt.UnsupportedTypeError, match="weights_only=False"):
        safeckpt.load(tmp_path / "a.pt", pickle_module=module)
    with pytest.warns(safeckpt.CheckpointWarning, match="no checksums"):
        assert safeckpt.load(tmp_path / "a.pt", None, module, weights_only=False, mmap=True) is str


class Trickle:
    """A pipe: it cannot seek, and gives less than it is asked for."""

    def __init__(self, data):
        self._file = io.BytesIO(data)

    def read(self, size=-1):
        return self._file.read(min(size, 100))


@pytest.mark.parametrize("opened", [io.BytesIO, Trickle])
def test_several_saves_in_one_stream_load_in_turn(opened):
    values, file = [{"weight": torch.ones(1, 1)}, "no tensors", torch.arange(1000)], io.BytesIO()
    for value in values:
        safeckpt.save(value, file)
    stream = opened(file.getvalue() + b"the script's own")
    safeckpt.load_weights(torch.nn.Linear(1, 1, bias=False), stream)
    assert_identical([safeckpt.load(stream) for _ in values[1:]], values[1:])
    assert stream.read(99) == b"the script's own"
    with pytest.raises(EOFError, match="at its end"):
        safeckpt.load(stream)

    stream = opened(file.getvalue()[:-1])
    assert [safeckpt.load(stream) for _ in range(2)][1] == values[1]
    with pytest.raises(safeckpt.CorruptCheckpointError, match="was written with"):
        safeckpt.load(stream)


def test_saves_in_torchs_old_format_are_read_from_a_stream_one_by_one():
    stream = io.BytesIO()
    for at in range(2):
        torch.save(torch.tensor(at), stream, _use_new_zipfile_serialization=False)
    safeckpt.save(torch.tensor(2), stream)
    stream.seek(0)
    with pytest.warns(safeckpt.CheckpointWarning, match="not written by safeckpt"):
        assert [safeckpt.load(stream).item() for _ in range(3)] == [0, 1, 2]
