"""A loop under Accelerate, for `python` or `accelerate launch`. Stop it, and run it again."""

import torch
from accelerate import Accelerator

import safeckpt
from safeckpt.integrations.accelerate import prepare

accelerator = Accelerator(gradient_accumulation_steps=2)
points = torch.linspace(0, 1, 1280).view(256, 5)
data = torch.utils.data.TensorDataset(points[:, :4], points[:, 4:])
loader = torch.utils.data.DataLoader(data, batch_size=8, shuffle=True)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters())
model, optimizer, loader = prepare(accelerator, model, optimizer, loader)

with safeckpt.CheckpointManager(
    "runs/accelerate",
    model=model,
    optimizer=optimizer,
    loader=loader,
    objects={"accelerator": accelerator},
    save_every=20,
    keep_last=2,
) as ckpt:
    ckpt.restore()
    for _ in loader.epochs(3):
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
            ckpt.step()
accelerator.print("steps", ckpt.global_step)
