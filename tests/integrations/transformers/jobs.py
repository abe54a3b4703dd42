"""A small language model under Trainer, and the ways to stop it. An epoch has 7 batches."""

import gc
import itertools
import os
import random
import signal
import tempfile

import datasets
import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate.state import AcceleratorState
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments
from transformers.trainer_callback import ExportableState

import safeckpt
from safeckpt.integrations.transformers import SafeCheckpointMixin, Trainer
from tests import no_hub_kernels  # noqa: F401
from tests.state.jobs import bits, random_state

SAMPLES, WORDS = 26, 32


def sample(index, *, augment=False, uneven=False):
    """Its first token is its index."""
    tokens = (torch.arange(3 + index % 5 if uneven else 6) * (1 + index % 3) + index) % WORDS
    if augment:
        tokens[1:4] = torch.tensor(
            [random.randrange(9), np.random.randint(9), torch.randint(9, ())]
        )
    return {"input_ids": tokens}


class Texts(torch.utils.data.Dataset):
    def __init__(self, size=SAMPLES, **kind):
        self.size, self.kind = size, kind

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index >= self.size:
            raise IndexError(index)
        READ.append(index)
        return sample(index, **self.kind)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (sample(index, augment=True) for index in random.sample(range(SAMPLES), SAMPLES))


READ = []
DATA = {
    "plain": Texts,
    "augmented": lambda: Texts(augment=True),
    "uneven": lambda: Texts(uneven=True),
    "stream": Stream,
    "hub stream": lambda: (
        datasets.Dataset.from_list([sample(index) for index in range(SAMPLES)])
        .to_iterable_dataset(2)
        .shuffle(seed=1, buffer_size=8)
        .with_format("torch")
    ),
}


def collate(samples):
    tokens = torch.nn.utils.rnn.pad_sequence([each["input_ids"] for each in samples], True)
    return {"input_ids": tokens, "labels": tokens}


def gpt(seed=0, dropout=0.1):
    torch.manual_seed(seed)
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": WORDS, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0))


def lora(model, **more):
    config = peft.LoraConfig(
        r=2, target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1, **more
    )
    return peft.get_peft_model(model, config)


class Fault(TrainerCallback):
    """Sends this process a signal at the first ``event`` of a step."""

    def __init__(self, step, name="SIGTERM", event="on_step_end", rank=None):
        def send(args, state, control, **_):
            if state.global_step == step and rank in (None, args.process_index):
                os.kill(os.getpid(), signal.Signals[name])

        setattr(self, event, send)


class Restless(TrainerCallback, ExportableState):
    """Draws, counts and changes the run wherever a callback can."""

    def __init__(self):
        self.epochs, self.first = 0, None

    def on_train_begin(self, args, state, control, **_):
        self.chosen = random.random()

    def on_epoch_begin(self, args, state, control, optimizer, **_):
        self.epochs += 1
        self.scale = 1 + torch.rand(()).item() * self.chosen * self.epochs + state.epoch
        self.scale += state.global_step + len(state.log_history)
        optimizer.param_groups[0]["weight_decay"] += 0.1

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        next(model.parameters()).grad *= self.scale

    def on_epoch_end(self, args, state, control, **_):
        self.epochs += random.random()

    def on_save(self, args, state, control, **_):
        torch.rand(())

    def state(self):
        return {"args": {}, "attributes": {"epochs": self.epochs}}


def arguments(folder, kind=TrainingArguments, **changes):
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        os.environ.update(MASTER_ADDR="127.0.0.1")
    usual = {"num_train_epochs": 3, "per_device_train_batch_size": 4, "learning_rate": 0.02}
    usual |= {"save_steps": 2, "logging_steps": 3, "per_device_eval_batch_size": 8}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    return kind(output_dir=str(folder), **usual | quiet | changes)


def build(folder, *, kind=Trainer, data="augmented", model=None, callbacks=(), **changes):
    own = ("checkpoint_options", "model_init", "compute_metrics")
    given = {key: changes.pop(key) for key in own if key in changes}
    return kind(
        model=None if "model_init" in given else model or gpt(),
        args=arguments(folder, **changes),
        train_dataset=DATA[data](),
        eval_dataset=[sample(index + 2) for index in range(8)],
        data_collator=collate,
        callbacks=list(callbacks),
        **given,
    )


def outcome(trainer):
    """All that two runs must agree on."""
    timed = ("runtime", "per_second")
    logs = [
        {k: v for k, v in x.items() if not k.endswith(timed)} for x in trainer.state.log_history
    ]
    return {
        "weights": bits(dict(trainer.model.state_dict())),
        "optimizer": bits(trainer.optimizer.state_dict()),
        "logs": logs,
        "best": (trainer.state.best_global_step, trainer.state.best_metric),
        "random": random_state(),
    }


def finish(trainer, resume=None):
    trainer.train(resume)
    return outcome(trainer)


def preempt(trainer, step, resume=None):
    trainer.add_callback(Fault(step))
    with pytest.raises(safeckpt.Preempted):
        trainer.train(resume)


def die_at_sync(step, count):
    """A callback that has the process killed at an ``fsync`` of a step's save, or after it."""

    class Trap(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == step:
                calls, sync = itertools.count(1), os.fsync
                os.fsync = lambda fd: os.kill(os.getpid(), 9) if next(calls) == count else sync(fd)

        def on_save(self, args, state, control, **_):
            if state.global_step == step:
                os.kill(os.getpid(), 9)

    return Trap()


def train(
    folder, *, seed=0, fault=None, sync=None, restless=False, warns=None, adapted=False, **changes
):
    """``seed`` is that of the first weights, which a resume must replace."""
    callbacks = [Fault(*fault)] if fault else [die_at_sync(*sync)] if sync else []
    trainer = build(
        folder,
        model=lora(gpt(seed)) if adapted else gpt(seed),
        callbacks=callbacks + [Restless()] * restless,
        **changes,
    )
    seen = []

    def note(model, _, batch):
        if model.training:
            seen.append(batch["input_ids"][:, 0].tolist())

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    if warns:
        with pytest.warns(safeckpt.CheckpointWarning, match=warns):
            trainer.train()
    else:
        trainer.train()
    return {"outcome": outcome(trainer), "seen": seen, "read": READ}


class SFT(SafeCheckpointMixin, trl.SFTTrainer):
    pass


def fine_tune(folder, *, fault=None, seed=0):
    """distilgpt2 with LoRA, for two epochs of three steps."""
    transformers.set_seed(seed)
    texts = [{"text": f"{a} times {a + 3} makes {a * (a + 3)}." + "!" * (a % 3)} for a in range(6)]
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "bf16": False}
    settings |= {"num_train_epochs": 2, "learning_rate": 1e-3, "save_steps": 100}
    trainer = SFT(
        model="distilbert/distilgpt2",
        args=arguments(folder, trl.SFTConfig, **settings),
        train_dataset=datasets.Dataset.from_list(texts),
        peft_config=peft.LoraConfig(
            r=4, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM"
        ),
        callbacks=[Fault(*fault)] if fault else [],
    )
    trainer.train()
    return outcome(trainer)["logs"]


def nothing():
    pass


def _warm_up():
    """What the libraries import on first use, so that no fork has to."""
    transformers.logging.disable_progress_bar()
    if torch.cuda.device_count():  # a step would start CUDA, which no fork could then use
        return
    with tempfile.TemporaryDirectory() as folder:
        build(folder, kind=transformers.Trainer, max_steps=1, data="plain").train()
    AcceleratorState._reset_state(True)  # or Accelerate's jobs would see one rank
    READ.clear()
    gc.freeze()


_warm_up()
