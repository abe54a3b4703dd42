"""Train a small CNN on handwritten digits. Stop it in any way, and run it again to resume.

python examples/train_digits.py runs/digits

docs/tutorial.md walks through it.
"""

import argparse
import os
import signal

import torch
from sklearn.datasets import load_digits
from torch import nn

import safeckpt


class Digits(torch.utils.data.Dataset):
    """Images of 8 by 8 pixels, shifted and noised at random."""

    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index].roll(torch.randint(-1, 2, (2,)).tolist(), dims=(1, 2))
        return image + 0.05 * torch.randn_like(image), self.labels[index]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("root", help="a directory or URL for the checkpoints")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--crash-at", type=int, metavar="STEP", help="die of SIGKILL at this step")
    args = parser.parse_args()
    torch.manual_seed(args.seed)

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = pixels.float().view(-1, 1, 8, 8) / 16
    train_set = Digits(images[300:], labels[300:])
    loader = safeckpt.DataLoader(train_set, batch_size=64, shuffle=True, num_workers=2)

    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)
    scaler = torch.amp.GradScaler("cpu", growth_interval=100)

    with safeckpt.CheckpointManager(
        args.root,
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        scaler=scaler,
        loader=loader,
        save_every=10,  # steps; a real job would say "10min"
        keep_last=3,
        keep_best=1,
        monitor="accuracy",
        mode="max",
    ) as ckpt:
        ckpt.restore()
        print(f"starting at step {ckpt.global_step}", flush=True)
        for epoch in loader.epochs(args.epochs):
            model.train()
            for x, y in loader:
                optimizer.zero_grad()
                scaler.scale(nn.functional.cross_entropy(model(x), y)).backward()
                scaler.step(optimizer)
                scaler.update()
                ckpt.step()
                if ckpt.global_step == args.crash_at:
                    os.kill(os.getpid(), signal.SIGKILL)
            scheduler.step()

            model.eval()
            with torch.no_grad():
                accuracy = (model(images[:300]).argmax(1) == labels[:300]).float().mean().item()
            ckpt.save(metrics={"accuracy": accuracy})
            print(f"epoch {epoch}: step {ckpt.global_step}, accuracy {accuracy:.3f}", flush=True)


if __name__ == "__main__":
    main()
