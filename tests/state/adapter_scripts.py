"""LoRA with PEFT, on bases that bitsandbytes has quantized and on distilgpt2."""

import contextlib
import tempfile
from functools import partial

import peft
import torch
import transformers
from torch import optim

from tests.no_hub_kernels import bitsandbytes

LLAMA = transformers.LlamaConfig(
    hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2, vocab_size=32
)
NESTED = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@contextlib.contextmanager
def seeded(seed):
    with torch.random.fork_rng(enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield


def quantized(options, seed=None):
    """With no seed, each process has a base of its own, and the checkpoint must replace it."""
    with tempfile.TemporaryDirectory() as folder, seeded(seed):
        transformers.LlamaForCausalLM(LLAMA).save_pretrained(folder)
        config = transformers.BitsAndBytesConfig(**options)
        base = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=config, device_map="cpu"
        )
    kinds = bitsandbytes.nn.Linear4bit, bitsandbytes.nn.Linear8bitLt
    assert isinstance(base.model.layers[0].mlp.up_proj, kinds)
    return with_lora(base, target_modules=["q_proj", "up_proj"])


def with_lora(base, **options):
    return peft.get_peft_model(base, peft.LoraConfig(r=8, lora_dropout=0.1, **options)).train()


def distilgpt2():
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return with_lora(base, target_modules=["c_attn"], fan_in_fan_out=True)


def giving_only_its_adapter():
    """As many fine-tuning scripts do. PEFT renames the keys, and nothing reads those."""
    model = quantized(NESTED, seed=0)
    whole = model.state_dict
    model.state_dict = lambda: peft.get_peft_model_state_dict(model, whole())
    return model


def train(model, optimizer):
    tokens = torch.randint(32, (1, 8))
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def tune(build, save_frozen, job):
    model = build()
    optimizer = optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    ckpt = job.start(save_frozen, model=model, optimizer=optimizer)
    for _ in job.steps(4):
        ckpt.extra.setdefault("losses", []).append(train(model, optimizer))


SCRIPTS = {
    "nf4-nested": partial(tune, partial(quantized, NESTED), True),
    "fp4-in-bfloat16": partial(
        tune, partial(quantized, {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"}), True
    ),
    "int8": partial(tune, partial(quantized, {"load_in_8bit": True}), True),
    "nf4-left-out": partial(tune, partial(quantized, NESTED, 0), False),
    "int8-left-out": partial(tune, partial(quantized, {"load_in_8bit": True}, 0), False),
    "only-its-adapter": partial(tune, giving_only_its_adapter, True),
    "distilgpt2-left-out": partial(tune, distilgpt2, False),
}
