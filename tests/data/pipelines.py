"""Real pipelines under the manager. As a program, it resumes all that a folder holds."""

import json
import sys
import warnings
from pathlib import Path

import torch

import safeckpt
from tests.data import samples, wrappers
from tests.data.jobs import Killed

EPOCHS = 3


def write_data(folder):
    import webdataset

    for part in range(4):
        lines = [f"{part}{line}" for line in range(3)]
        (folder / f"{part}.txt").write_text("".join(f"{line}\n" for line in lines))
        with webdataset.TarWriter(str(folder / f"{part}.tar")) as shard:
            for line in lines:
                shard.write({"__key__": line, "txt": line})


def web(folder):
    import webdataset

    urls = [str(folder / f"{part}.tar") for part in range(4)]
    shards = webdataset.WebDataset(urls, shardshuffle=4, detshuffle=True, seed=1)
    return shards.compose(webdataset.detshuffle(5, 3)).map(
        lambda row: {"text": row["txt"].decode()}
    )


def hugging_face(folder, streaming):
    import datasets

    files = [str(folder / f"{part}.txt") for part in range(4)]
    if streaming:
        return datasets.IterableDataset.from_text(files)
    return datasets.Dataset.from_text(files, cache_dir=str(folder))


#: The dataset, the loader's options, and how far a prefetcher reads ahead.
PIPELINES = {
    "webdataset": (web, {}, 0),
    "webdataset, one ahead": (web, {}, 1),
    "datasets, map-style, three ahead": (lambda at: hugging_face(at, False), {"shuffle": True}, 3),
    "datasets, streaming, one ahead": (lambda at: hugging_face(at, True), {}, 1),
    "datasets, a shuffled stream": (
        lambda at: hugging_face(at, True).shuffle(1, buffer_size=5),
        {},
        0,
    ),
}
CASES = [(name, workers) for name in PIPELINES for workers in (0, 2)]


def arguments(folder, name, workers):
    dataset, options, _ = PIPELINES[name]
    settings = {"batch_size": 3, "num_workers": workers, "persistent_workers": workers > 0}
    return {"dataset": dataset(folder), **settings, **options}


def train(folder, name, workers, *, kill_at=None, seed=0):
    """Each batch, with a draw of the loop's. An epoch has four."""
    samples.seed_all(seed)
    loader, depth = safeckpt.DataLoader(**arguments(folder, name, workers)), PIPELINES[name][2]
    with safeckpt.CheckpointManager(folder / f"{name}, {workers}", loader=loader) as ckpt:
        ckpt.restore()
        log = ckpt.extra.setdefault("log", [])
        for _ in loader.epochs(EPOCHS):
            for batch in loader.track(wrappers.ahead(loader, depth)) if depth else loader:
                log.append([batch["text"], torch.rand(()).item()])
                ckpt.step()
                if ckpt.global_step == kill_at:
                    ckpt.save()
            if kill_at and ckpt.global_step == 4 * EPOCHS:
                raise Killed(log)  # so that the save in the middle stays the latest
    return log


if __name__ == "__main__":
    warnings.simplefilter("error", safeckpt.CheckpointWarning)
    print(json.dumps([train(Path(sys.argv[1]), *case, seed=1) for case in CASES]))
