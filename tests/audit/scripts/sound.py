"""Resumes exactly, amid much that differs between runs and does not matter.

It starts warm from the root in its second argument, and keeps its best model under another manager.
"""

import logging
import sys
import time

import torch
from parts import ROOT, dataset, learn, loader_of, network
from tqdm import tqdm

import safeckpt


class AverageMeter:
    def __init__(self):
        self.sum = self.count = 0

    def add(self, value):
        self.sum, self.count = self.sum + value, self.count + 1


def main():
    model, loader = network(), loader_of(num_workers=1)
    validation = torch.utils.data.DataLoader(dataset(8), batch_size=4, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    best = safeckpt.CheckpointManager(f"{ROOT}/best", model=model, keep_last=1)
    best.restore(skip=["model", "rng"])
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    with safeckpt.CheckpointManager(ROOT, **parts, save_every=2, keep_last=1) as ckpt:
        others = ["optimizer", "scheduler", "loader", "rng"]
        assert ckpt.restore() or ckpt.restore(sys.argv[2], skip=others)
        assert ckpt.extra["warm"]
        first_step, started, meter, losses = ckpt.global_step, time.time(), AverageMeter(), []
        print(next(iter(loader))[0].shape)
        for _ in loader.epochs(50):
            running, seen = 0.0, 0
            for index, (x, y) in enumerate(bar := tqdm(loader)):
                tick = time.perf_counter_ns()
                loss = learn(model, x, y, optimizer)
                running += loss.item()
                seen += len(x)
                meter.add(loss.item())
                losses.append(loss.item())
                rate = (ckpt.global_step - first_step) / (time.time() - started)
                bar.set_postfix(index=index, loss=running / seen, rate=rate)
                ckpt.extra["spent"] = ckpt.extra.get("spent", 0) + time.perf_counter_ns() - tick
                ckpt.step()
            scheduler.step()
            with torch.no_grad():
                error = sum((model(x) - y).abs().sum() for x, y in validation)
            logging.getLogger("train").warning("error %s", error)
            best.save(ckpt.global_step)
            ckpt.save(metrics={"error": error})
            safeckpt.save(model.state_dict(), f"{ROOT}/weights.safetensors")
            assert safeckpt.open_checkpoint(ROOT).step == ckpt.global_step


if __name__ == "__main__":
    main()
