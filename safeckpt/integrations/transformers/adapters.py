"""Which frozen tensors of a PEFT model a new process would not build again."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

#: The starts of LoRA that leave the base as it is. Others, such as PiSSA, take a part out of it.
_HARMLESS = (True, False, "gaussian", "eva", "orthogonal")


def is_peft(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def made_by_script(model: Any, was_loaded: Any) -> list[tuple[nn.Module, str]]:
    """Its parameters that are not as a file has them: by module and name, which outlast sharding.

    ``was_loaded`` says of a parameter whether ``from_pretrained`` read it.
    """
    changed = {id(each) for module in _changed_in_place(model) for each in module.parameters()}
    return [
        (module, name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if id(parameter) in changed or not was_loaded(parameter)
    ]


def _changed_in_place(model: Any) -> Iterator[nn.Module]:
    base: Any = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)
    if base is not None and _may_be_resized(base.config):
        yield from filter(None, [base.get_input_embeddings(), base.get_output_embeddings()])
    starts = [getattr(each, "init_lora_weights", True) for each in model.peft_config.values()]
    if any(start not in _HARMLESS for start in starts):
        yield from (each.base_layer for each in model.modules() if hasattr(each, "base_layer"))


def _may_be_resized(config: Any) -> bool:
    if (size := _vocabulary(config)) is None:
        return False
    try:
        stored = type(config).from_pretrained(config.name_or_path, local_files_only=True)
    except (OSError, ValueError):  # such as a model from another revision or cache
        return True
    return size != _vocabulary(stored)


def _vocabulary(config: Any) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None)
