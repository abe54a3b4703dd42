"""Train on several ranks. Stop it in any way, and run it again on any number of ranks to resume.

torchrun --standalone --nproc-per-node=4 examples/distributed.py runs/ranks --fsdp
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import safeckpt


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("root", help="a directory or URL that all ranks share")
    parser.add_argument("--fsdp", action="store_true", help="shard with FSDP2, in place of DDP")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")

    torch.manual_seed(0)
    inputs = torch.randn(1536, 32)
    dataset = torch.utils.data.TensorDataset(inputs, (inputs @ torch.randn(32, 1)).tanh())
    sampler = torch.utils.data.DistributedSampler(dataset)
    loader = safeckpt.DataLoader(dataset, batch_size=32, sampler=sampler)

    model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 1))
    model.to(device)
    if args.fsdp:
        fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    torch.manual_seed(1 + dist.get_rank())  # each rank its own dropout

    # Every rank builds the manager, and every rank calls restore(), step() and save().
    with safeckpt.CheckpointManager(
        args.root,
        model=model,
        optimizer=optimizer,
        loader=loader,
        save_every=20,  # steps; a real job would say "10min"
        keep_last=3,
        background=True,
    ) as ckpt:
        ckpt.restore()
        for epoch in loader.epochs(args.epochs):
            for x, y in loader:
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
                loss.backward()
                optimizer.step()
                ckpt.extra["loss"] = loss.item()
                ckpt.step()
            if dist.get_rank() == 0:
                print(f"epoch {epoch}: step {ckpt.global_step}, loss {ckpt.extra['loss']:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
