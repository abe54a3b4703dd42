"""A tiny GPT-2 under Trainer. Stop it at any point, and run it again."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments, set_seed

from safeckpt.integrations.transformers import Trainer  # in place of transformers'

set_seed(0)
rows = (torch.arange(16) * step % 64 for step in range(256))
config = GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=1, n_head=2)
trainer = Trainer(
    model=GPT2LMHeadModel(config),
    args=TrainingArguments("runs/trainer", save_steps=20, save_total_limit=2, report_to="none"),
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
)
print("loss", trainer.train().training_loss)
