"""A program written against the first release. Never edit it: it must keep working as it is.

``python -m tests.compatibility.first_program DIRECTORY`` wrote ``v1/runs`` with that release.
Its arithmetic is exact on any machine.
"""

import hashlib
import json
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

import safeckpt

#: In the middle of the second of three epochs.
STOP = 9


def noise():
    return random.getrandbits(2) + int(np.random.randint(4)) + int(torch.randint(4, ()))


class Samples(data.Dataset):
    def __len__(self):
        return 18

    def __getitem__(self, index):
        return torch.tensor([index, noise()], dtype=torch.float64)


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        shard = list(range(18))[worker.id :: worker.num_workers]
        random.shuffle(shard)
        return (Samples()[index] for index in shard)


RUNS = {
    "mapped": (Samples, {"shuffle": True, "num_workers": 2}, {"background": True}),
    "streamed": (Stream, {"num_workers": 2, "persistent_workers": True}, {}),
    "incremental": (Samples, {"shuffle": True}, {"incremental": True}),
}


def train(name, root, stop=None):
    """Returns the step that it started at, and a digest of the state that it ends with."""
    dataset, loading, saving = RUNS[name]
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Dropout(), torch.nn.Linear(3, 1))
    for parameter in model.double().parameters():
        parameter.data.copy_(torch.randint(1, 5, parameter.shape))
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model[2].parameters(), lr=1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    loader = safeckpt.DataLoader(dataset(), batch_size=3, **loading)
    ckpt = safeckpt.CheckpointManager(
        root,
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        loader=loader,
        config={"run": name},
        save_every=3,
        keep_last=3 if name == "incremental" else 1,
        **saving,
    )
    try:
        with ckpt:
            ckpt.restore()
            start = ckpt.global_step
            for _ in loader.epochs(3):
                for batch in loader:
                    optimizer.zero_grad()
                    (model(batch).sum() * noise()).backward()
                    optimizer.step()
                    ckpt.extra.setdefault("seen", []).append(batch.tolist())
                    ckpt.step()
                    if ckpt.global_step == stop:
                        raise InterruptedError
                scheduler.step()
    except InterruptedError:
        return start, None
    weights = [tensor.tolist() for tensor in model.state_dict().values()]
    return start, hashlib.sha256(repr([weights, ckpt.extra, noise()]).encode()).hexdigest()


if __name__ == "__main__":
    import shutil
    import tempfile

    directory, digests = Path(sys.argv[1]), {}
    for name in RUNS:
        train(name, directory / name, STOP)
        with tempfile.TemporaryDirectory() as scratch:
            digests[name] = train(name, f"{scratch}/unbroken")[1]
            resumed = train(name, shutil.copytree(directory / name, f"{scratch}/resumed"))
            assert resumed == (STOP, digests[name])
    (directory / "digests.json").write_text(json.dumps(digests, indent=2) + "\n")
