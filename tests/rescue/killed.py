"""A script with one fault of a choice, which kills itself: ROOT FAULT [STEP]."""

import os
import sys
import threading

import torch

import safeckpt

root, fault, *last = sys.argv[1:]
torch.manual_seed(0)
words = [f"word{number}" for number in range(60)]
vocabulary = list(set(words)) if fault == "set" else words
generator = torch.Generator().manual_seed(os.getpid() if fault == "split" else 0)
ids = [vocabulary.index(word) for word in words]
samples = torch.utils.data.random_split(ids, [50, 10], generator)[0]
loader = safeckpt.DataLoader(samples, batch_size=2, shuffle=True)
model = torch.nn.Embedding(60, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def ahead(batches):
    batches = iter(batches)
    upcoming = next(batches)
    for batch in batches:
        yield upcoming
        upcoming = batch
    yield upcoming


objects = {"model": model, "optimizer": optimizer, "loader": loader}
objects |= {} if fault == "scheduler" else {"scheduler": scheduler}
with safeckpt.CheckpointManager(root, **objects, save_every=10) as ckpt:
    ckpt.restore()
    for x in ahead(loader) if fault == "prefetcher" else loader.track(ahead(loader)):
        model(x).square().mean().backward()
        optimizer.step(), optimizer.zero_grad(), scheduler.step(), ckpt.step()
        if last == [str(ckpt.global_step)]:
            for thread in threading.enumerate():  # real steps would outlast the note's writing
                if thread.name == "safeckpt-note":
                    thread.join()
            os.kill(os.getpid(), 9)
