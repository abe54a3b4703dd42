"""Reads mutated manifests and headers under a memory cap. Prints any error that is not ours."""

import collections
import copy
import io
import json
import random
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import torch

import safeckpt
from tests.format import samples, support
from tests.format.test_codec import LAYOUTS, VALUES

ABSURD = [
    *(None, True, -1, 0, 1, 3, 2**31, 2**40, 2**62, 2**64, 10**300, 0.5, "", "F64", "x" * 5000),
    *("../../outside.safetensors", "/etc/passwd", "a\0b", "\ud800", "_dynamo", "qint8", "O"),
    *([], [[]], [2**40], [2**31, 2**31], [0, 2**62, 2**62], [1] * 200, [-1, -1], {}),
    *({"tensor": "absent"}, {"object": "model"}, {"object": "absent"}, {"set": [[]]}),
    *({"range": [0, 2**52, 1]}, {"bytes": 2**40}, {"numpy.dtype": "V2000000000"}),
    *("tensor", "shard", "reduced", "os.system", "tests.format.samples.Box", {"packed": {}}),
]


def places(tree):
    """Every slot in a JSON value, taking just the first few of a long list."""
    keys = list(tree) if isinstance(tree, dict) else range(min(len(tree), 60))
    for key in keys:
        yield tree, key
        if isinstance(tree[key], dict | list) and len(tree[key]) < 600:
            yield from places(tree[key])


def mutated(manifest, chance):
    manifest = copy.deepcopy(manifest)
    slots = [slot for part in manifest for slot in places(part)]
    parent, key = chance.choice(slots)
    how = chance.random()
    if how < 0.15:
        del parent[key]
    elif how < 0.35:
        donor, at = chance.choice(slots)
        parent[key] = copy.deepcopy(donor[at])
    else:
        parent[key] = chance.choice(ABSURD)
    return manifest


def nested(manifest):
    summary, body = manifest
    for depth in (150, 900, 100_000):
        for opening, closing in (("[", "]"), ('{"tuple":[', "]}"), ('{"timezone":', "}")):
            deep = opening * depth + "0" + closing * depth
            name = next(iter(body["objects"]))
            objects = {**body["objects"], name: {**body["objects"][name], "state": "DEEP"}}
            yield summary, json.dumps({**body, "objects": objects}).replace('"DEEP"', deep).encode()


def main(root, rounds):
    warnings.simplefilter("ignore")
    chance, outcomes = random.Random(0), collections.Counter()
    values = [*VALUES[1:], *(convert(torch.ones(4, 4)) for convert in LAYOUTS.values())]
    values += [*samples.instances(), [row[:-1] for row in samples.rows(600)]]
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    manager = safeckpt.CheckpointManager(
        root, model=model, optimizer=optimizer, scheduler=scheduler, config={"a": [1]}
    )
    manager.extra["instances"] = samples.instances()
    directory = manager.save(metrics={"loss": 1.0}).path
    Path(root).parent.joinpath("outside.safetensors").write_bytes(b"outside")
    file = io.BytesIO()
    safeckpt.save(values, file)
    safeckpt.load(io.BytesIO(file.getvalue()))
    header, data = support.split_file(file.getvalue())
    inner = json.loads(header["__metadata__"]["safeckpt.manifest"])

    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (1 << 30),) * 2)

    def attempt(read):
        signal.alarm(60)  # a hang ends the process
        try:
            read()
            outcomes["read"] += 1
        except safeckpt.CheckpointError as error:
            outcomes[type(error).__name__] += 1
        except Exception:
            outcomes["foreign"] += 1
            traceback.print_exc(limit=-4)

    manifest = support.read_manifest(directory)
    for summary, body in [*nested(manifest), *(mutated(manifest, chance) for _ in range(rounds))]:
        support.write_manifest(directory, summary, body)
        attempt(lambda: safeckpt.open_checkpoint(directory).verify())
        attempt(lambda: safeckpt.open_checkpoint(directory).load())
        attempt(lambda: safeckpt.load_weights(model, directory))
        attempt(lambda: manager.restore(directory))

    manifest = inner["summary"], inner["body"]
    for summary, body in [*nested(manifest), *(mutated(manifest, chance) for _ in range(rounds))]:
        header["__metadata__"]["safeckpt.manifest"] = support.manifest_text(summary, body).decode()
        attempt(lambda: safeckpt.load(io.BytesIO(support.sealed_file(header, data)), "cpu"))
    for absurd in ABSURD:
        header["__metadata__"]["safeckpt.manifest"] = absurd
        attempt(lambda: safeckpt.load(io.BytesIO(support.sealed_file(header, data))))
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
