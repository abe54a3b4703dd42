"""A wrapper holds the next batch while the loop works on this one."""

from parts import ROOT, learn, loader_of, network

import safeckpt


def prefetched(batches):
    batches = iter(batches)
    ahead = next(batches, None)
    while ahead is not None:
        batch, ahead = ahead, next(batches, None)
        yield batch


model, loader = network(), loader_of()

with safeckpt.CheckpointManager(ROOT, model=model, loader=loader) as ckpt:
    ckpt.restore()
    for _ in loader.epochs(50):
        for x, y in prefetched(loader):
            learn(model, x, y)
            ckpt.step()
