"""Where shards lie, and what damaged or forged records of them lead to."""

import itertools
import json
import math
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import safeckpt
from safeckpt.format import shards
from safeckpt.format.manifest import Mesh, Sharded, checksum
from tests.distributed.training import Net, Run


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.integers(0, 9), min_size=1, max_size=3))
    mesh = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    axes = draw(st.lists(st.sampled_from(range(len(mesh))), unique=True))
    splits = [(axis, draw(st.sampled_from(range(len(shape))))) for axis in axes]
    ends = [sorted(draw(st.tuples(st.integers(0, n), st.integers(0, n)))) for n in shape]
    array = Sharded(
        dtype="F32", shape=shape, mesh=0, splits=splits, replica=draw(st.integers(0, 99))
    )
    ranks = draw(st.permutations(range(math.prod(mesh))))
    return array, Mesh(shape=mesh, ranks=ranks), tuple(range(*pair) for pair in ends)


def cut(tensor, box):
    return tensor[tuple(slice(at.start, at.stop) for at in box)]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(layouts())
def test_the_pieces_are_torchs_chunks_and_cover_what_is_wanted_once(layout):
    array, mesh, wanted = layout
    values = torch.arange(math.prod(array.shape)).view(array.shape)
    coordinates = dict(zip(mesh.ranks, itertools.product(*map(range, mesh.shape)), strict=True))
    covered = torch.zeros_like(values)

    for rank, box in shards.pieces(array, mesh, wanted):
        chunk = values
        for axis, dimension in array.splits:
            chunk = chunk.chunk(mesh.shape[axis], dimension)[coordinates[rank][axis]]
        assert torch.equal(cut(values, box), chunk)
        assert box == shards.box_at(array.shape, mesh.shape, array.splits, coordinates[rank])
        assert all(shards.overlap(box, wanted))
        cut(covered, box).add_(1)

    assert (cut(covered, wanted) == 1).all()


def save_hybrid(root):
    job = Run("hsdp").train(1)
    return safeckpt.CheckpointManager(root, model=job.model).save().path


@pytest.fixture(scope="module")
def original(run, tmp_path_factory):
    return run(4, save_hybrid, tmp_path_factory.mktemp("hybrid"))[0]


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def outcomes(directory):
    """The kind of error from each way to read it. Any that is not ours is raised."""
    readers = [
        lambda: safeckpt.open_checkpoint(directory).verify(),
        lambda: safeckpt.open_checkpoint(directory).load(),
        lambda: safeckpt.load_weights(Net(), directory),
        lambda: safeckpt.CheckpointManager(directory.parent / "run", model=Net()).restore(
            directory
        ),
    ]
    found = []
    for read in readers:
        try:
            read()
            found.append(None)
        except safeckpt.CheckpointError as error:
            found.append(type(error))
    return found


def test_damage_to_any_ranks_table_or_shards_is_found(directory):
    files = [*directory.glob("rank-*.json"), *directory.glob("model-r*")]
    assert len(files) == 8
    for file in files:
        data = file.read_bytes()
        flipped = [data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in (0, 30)]
        for damaged in [*flipped, data[:-1], data + b" ", b"", None]:
            file.unlink() if damaged is None else file.write_bytes(damaged)
            assert outcomes(directory) == [safeckpt.CorruptCheckpointError] * 4, file
        file.write_bytes(data)
    assert outcomes(directory) == [None] * 4


def write_manifest(path, summary, body):
    body = json.dumps(body).encode()
    head = json.dumps({**summary, "body": {"size": len(body), "xxh3": checksum(body)}}).encode()
    text = b'{"safeckpt":"%s",\n"summary":%s,\n"body":%s}\n'
    path.write_bytes(text % (checksum(head).encode(), head, body))


def mutations(node):
    """Copies of a JSON value with one thing changed."""
    yield from (None, [], "F64")
    if isinstance(node, int):
        yield from {-1, 0, node + 1, 5, 2**40, 2**70} - {node}
    elif isinstance(node, list):
        yield from (node[1:], node + node[:1], node[::-1])
        for at, item in enumerate(node):
            yield from ([*node[:at], new, *node[at + 1 :]] for new in mutations(item))
    elif isinstance(node, dict):
        for key, item in node.items():
            yield {k: v for k, v in node.items() if k != key}
            yield from ({**node, key: new} for new in mutations(item))


def test_forged_records_of_shards_give_only_our_own_errors(directory):
    path, name = directory / "manifest.json", "model/embed.weight"
    manifest = json.loads(path.read_text())
    summary, body = manifest["summary"], manifest["body"]
    write_manifest(path, summary, body)
    assert outcomes(directory) == [None] * 4
    forged = [
        *({"meshes": new} for new in mutations(body["meshes"])),
        *({"sharded": body["sharded"] | {name: new}} for new in mutations(body["sharded"][name])),
        *({"ranks": new} for new in ([], body["ranks"][1:], body["ranks"][::-1])),
        *({"per_rank": new} for new in mutations(body["per_rank"])),
    ]
    refused = 0
    for change in forged:
        write_manifest(path, summary, body | change)
        verified, *read = outcomes(directory)
        assert verified or safeckpt.CorruptCheckpointError not in read, change
        refused += bool(verified)
    assert refused > 0.8 * len(forged)


def test_forged_tables_of_ranks_give_only_our_own_errors(directory):
    path, file = directory / "manifest.json", directory / "rank-00001.json"
    manifest, table = json.loads(path.read_text()), json.loads(file.read_text())
    name = next(key for key, entry in table["tensors"].items() if len(entry[1]) == 2 and entry[2])
    for entry in mutations(table["tensors"][name]):
        text = json.dumps(table | {"tensors": table["tensors"] | {name: entry}}).encode()
        file.write_bytes(text)
        manifest["body"]["ranks"][1] = {"size": len(text), "xxh3": checksum(text)}
        write_manifest(path, manifest["summary"], manifest["body"])
        expected = None if entry == table["tensors"][name] else safeckpt.CorruptCheckpointError
        assert outcomes(directory) == [expected] * 4, entry
