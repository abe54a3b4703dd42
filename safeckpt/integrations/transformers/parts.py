"""What TRL and PEFT change in training, outside the trainer's model and its state dict."""

from typing import Any

from torch import nn

ADALORA = "adalora"
_SCORES = "ipt", "exp_avg_ipt", "exp_avg_unc"


def of(trainer: Any) -> dict[str, Any]:
    """As objects of a manager. A reference model changes only if a callback holds it."""
    held = (getattr(each, "ref_model", None) for each in trainer.callback_handler.callbacks)
    models = dict.fromkeys(each for each in held if isinstance(each, nn.Module))
    found: dict[str, Any] = {f"ref_model{at or ''}": each for at, each in enumerate(models)}
    for module in trainer.model.modules():
        if allocator := vars(module).get("rankallocator"):
            found[ADALORA] = _Ranks(allocator)
    return found


class _Ranks:
    """AdaLoRA's importance scores, and the ranks that it has chosen by them."""

    def __init__(self, allocator: Any) -> None:
        self._allocator = allocator

    def state_dict(self) -> dict[str, Any]:
        scores = {name: getattr(self._allocator, name) for name in _SCORES}
        return scores | {"rank_pattern": self._allocator.peft_config.rank_pattern}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._allocator).update({name: state[name] for name in _SCORES})
        self._allocator.peft_config.rank_pattern = state["rank_pattern"]
