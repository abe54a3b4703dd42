"""Any flipped bit, cut or missing file is caught, and before a live object changes."""

import io
import json
import random
from pathlib import Path

import pytest
import safetensors.torch
import torch

import safeckpt
from tests.format.support import assert_identical, read_manifest, write_manifest


class Run:
    def __init__(self, root):
        self.model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.manager = safeckpt.CheckpointManager(root, model=self.model, optimizer=self.optimizer)

    def train(self):
        self.model(torch.randn(5, 3)).square().sum().backward()
        self.optimizer.step()
        self.manager.step()

    def state(self):
        values = [self.model.state_dict(), self.optimizer.state_dict(), torch.get_rng_state()]
        file = io.BytesIO()
        torch.save([values, self.manager.global_step], file)
        return torch.load(io.BytesIO(file.getvalue()))


@pytest.fixture
def run(tmp_path):
    run = Run(tmp_path)
    run.train()
    run.checkpoint = run.manager.save()
    run.train()
    return run


def flipped(data, bit):
    return data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]


def damages(data):
    """Every bit of the start and the end, a sample of the rest, cuts, and growth."""
    size, chance = len(data) * 8, random.Random(0)
    for bit in [*range(8 * 60), *range(size - 16, size), *chance.sample(range(size), 150)]:
        yield flipped(data, bit)
    for length in [0, 1, 8, len(data) - 1, *chance.sample(range(len(data)), 10)]:
        yield data[:length]
    yield data + b"\n"
    yield bytes(len(data))


@pytest.mark.slow
def test_damage_to_any_file_is_caught_and_nothing_changes(run):
    before, files = run.state(), sorted(Path(run.checkpoint.path).iterdir())
    assert len(files) == 4
    for file in files:
        whole = file.read_bytes()
        for damaged in damages(whole):
            file.write_bytes(damaged)
            with pytest.raises(safeckpt.CorruptCheckpointError, match=file.name):
                run.checkpoint.verify()
            with pytest.raises(safeckpt.CorruptCheckpointError, match=file.name):
                run.manager.restore()
        file.unlink()
        with pytest.raises(safeckpt.CorruptCheckpointError, match=f"{file.name} is missing"):
            run.manager.restore(run.checkpoint.path)
        file.write_bytes(whole)
    assert_identical(run.state(), before)
    assert run.manager.restore() == run.checkpoint


def test_the_error_names_the_damaged_tensor(run):
    file = Path(run.checkpoint.path, "model-00000.safetensors")
    data = file.read_bytes()
    weight = run.checkpoint.load("model")["0.weight"].numpy().tobytes()
    file.write_bytes(flipped(data, 8 * data.index(weight)))
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"tensor 'model/0\.weight'"):
        run.checkpoint.load("model")
    assert run.checkpoint.load("optimizer")["state"]


def test_a_flip_in_any_chunk_of_a_large_tensor_is_caught(tmp_path):
    safeckpt.save(torch.rand(5_000_000), tmp_path / "f")
    whole = (tmp_path / "f").read_bytes()
    for byte in (3_000, 9_000_000, len(whole) - 1):
        with pytest.raises(safeckpt.CorruptCheckpointError, match="does not match"):
            safeckpt.load(io.BytesIO(flipped(whole, 8 * byte)))


def test_a_corrupt_latest_gives_a_warning_and_the_one_before(run):
    latest = run.manager.save()
    Path(latest.path, "optimizer-00000.safetensors").unlink()
    with pytest.warns(safeckpt.CorruptCheckpointWarning, match="step 2.*is missing"):
        assert run.manager.restore() == run.checkpoint
    for named in (latest, latest.path, 2):
        with pytest.raises(safeckpt.CorruptCheckpointError, match="is missing"):
            run.manager.restore(named)


def test_every_bit_and_every_cut_of_a_single_file_is_caught(tmp_path):
    file = io.BytesIO()
    safeckpt.save({"w": torch.arange(3.0)}, file)
    whole = file.getvalue()
    cases = [flipped(whole, bit) for bit in range(len(whole) * 8)]
    cases += [whole[:length] for length in range(len(whole))]
    cases += [bytes(length) + whole[length:] for length in range(1, 200)]
    for damaged in set(cases) - {whole}:  # a warning that the file is foreign would be an error
        with pytest.raises(safeckpt.CorruptCheckpointError):
            safeckpt.load(io.BytesIO(damaged))
    (tmp_path / "longer").write_bytes(whole + b"\0")  # in a stream, another save may follow
    with pytest.raises(safeckpt.CorruptCheckpointError, match="was written with"):
        safeckpt.load(tmp_path / "longer")


@pytest.mark.parametrize("marks", [1, 2])
def test_a_single_file_that_lost_its_marks_does_not_pass_for_foreign(marks):
    file = io.BytesIO()
    safeckpt.save({"w": torch.arange(3.0)}, file)
    damaged = file.getvalue().replace(b"safeckpt.", b"safeckqt.", marks)
    assert safetensors.torch.load(damaged).keys() == {"w"}
    with pytest.raises(safeckpt.CorruptCheckpointError):
        safeckpt.load(io.BytesIO(damaged))


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: json.dumps(json.loads(text), indent=2),
        lambda text: json.dumps(json.loads(text), sort_keys=True),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace('"kind":', '"kind": '),
        lambda text: "\ufeff" + text,
        str.strip,
    ],
)
def test_a_reformatted_manifest_is_reported_as_changed(run, edit):
    manifest = Path(run.checkpoint.path, "manifest.json")
    manifest.write_bytes(edit(manifest.read_text()).encode())
    with pytest.raises(safeckpt.CorruptCheckpointError, match=r"has changed.*reformatting"):
        safeckpt.open_checkpoint(run.checkpoint.path).verify()


def test_a_newer_format_always_raises(run, tmp_path):
    latest = run.manager.save()
    write_manifest(latest.path, {"format_version": 3, "all": "new"}, {})
    for use in (run.manager.restore, lambda: safeckpt.checkpoints(tmp_path), latest.verify):
        with pytest.raises(safeckpt.FormatVersionError, match=r"version 3.*Upgrade"):
            use()


def test_fields_that_a_later_release_adds_are_passed_over(run):
    summary, body = read_manifest(run.checkpoint.path)
    write_manifest(run.checkpoint.path, {**summary, "note": 1}, {**body, "note": 2})
    assert run.manager.restore().step == 1


def test_an_io_error_never_leads_to_an_older_checkpoint(run, monkeypatch):
    latest = run.manager.save()

    def failing(file, offset, buffers, read=safeckpt.storage.local._read_into):
        if latest.path in file.name and "model" in file.name:
            raise OSError(5, "Input/output error")
        read(file, offset, buffers)

    monkeypatch.setattr("safeckpt.storage.local._read_into", failing)
    monkeypatch.setattr("safeckpt.storage.retries.PATIENCE", 0.2)
    with pytest.raises(OSError, match="Input/output"):
        run.manager.restore()
