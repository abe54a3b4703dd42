"""Train with checkpoints in a bucket. Stop it at any point and run it again: it goes on.

    python examples/cloud.py s3://my-bucket/run-7
    python examples/cloud.py s3://my-bucket/run-7 --options '{"endpoint_url": "http://localhost:9000"}'

Credentials come from the places where the store's own tools look for them.
"""

import argparse
import json

import torch
from torch import nn

import safeckpt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", help="s3://, gs://, az:// or any other fsspec URL")
    parser.add_argument("--options", type=json.loads, help="storage_options, as JSON")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    torch.manual_seed(0)
    inputs = torch.randn(512, 8)
    targets = inputs.sin().sum(dim=1, keepdim=True)
    dataset = torch.utils.data.TensorDataset(inputs, targets)
    loader = safeckpt.DataLoader(dataset, batch_size=32, shuffle=True)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    with safeckpt.CheckpointManager(
        args.root,
        storage_options=args.options,
        model=model,
        optimizer=optimizer,
        loader=loader,
        save_every="10min",
        background=True,  # training goes on during the uploads that step() starts
        keep_last=2,
        keep_best=1,
        monitor="loss",
        mode="min",
    ) as ckpt:
        restored = ckpt.restore()  # a wrong bucket or key is an error here, not a fresh start
        print(f"Resumed from {restored.path}" if restored else "Starting a new run")
        for epoch in loader.epochs(args.epochs):
            for x, y in loader:
                optimizer.zero_grad()
                nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
                ckpt.step()
            with torch.no_grad():
                loss = nn.functional.mse_loss(model(inputs), targets).item()
            ckpt.async_save(metrics={"loss": loss})
            print(f"Epoch {epoch}: loss {loss:.6f}")

    # From any other machine: this downloads the best weights, and not the optimizer's state.
    best = safeckpt.open_checkpoint(args.root, "best", storage_options=args.options)
    safeckpt.load_weights(model, best)
    print(f"Best: step {best.step}, loss {best.metrics['loss']!r}")


if __name__ == "__main__":
    main()
