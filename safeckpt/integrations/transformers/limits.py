"""What cannot be resumed exactly, named before training starts."""

from typing import Any

from packaging.specifiers import SpecifierSet

from safeckpt.errors import UnsupportedTypeError, warn
from safeckpt.integrations.transformers import private

#: The same as in the extra.
VERSIONS = ">=5.27,<5.28"
#: Callbacks of TRL.
_AVERAGING = "BEMACallback", "PEFTAdapterEMACallback"
_INSTALL = f"Install a version that it knows: pip install 'transformers{VERSIONS}'"


def check_version(version: str, stock: type) -> None:
    if changed := private.changed_in(stock):
        raise ImportError(
            f"safeckpt cannot resume the Trainer of transformers {version}, which lacks or has "
            f"changed {', '.join(changed)}. {_INSTALL}"
        )
    if not SpecifierSet(VERSIONS).contains(version, prereleases=True):
        warn(
            f"safeckpt was not tested with transformers {version}, so a resume may not be exact. "
            + _INSTALL
        )


def check_setup(trainer: Any) -> None:
    args, state = trainer.args, trainer.accelerator.state
    fsdp = getattr(state, "fsdp_plugin", None)
    refused = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP1": fsdp is not None and fsdp.fsdp_version != 2,
        "XLA": args.device.type == "xla",
        "a model that is sharded as it is loaded": trainer.is_distributed_loading_by_transformers,
    }
    for name in (name for name, is_used in refused.items() if is_used):
        raise UnsupportedTypeError(
            f"safeckpt cannot store the state of training with {name}. Use DDP or FSDP2 "
            '(fsdp_config={"version": 2}), or transformers\' own Trainer.'
        )
    if fsdp is not None and "FULL_STATE_DICT" not in str(fsdp.state_dict_type):
        warn(
            "With this state_dict_type of FSDP the checkpoint-N folders have no weights. Choose "
            "FULL_STATE_DICT, or make a folder from the root with `safeckpt export`."
        )
    if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
        warn(
            f"hub_strategy={args.hub_strategy.value!r} uploads checkpoint-N folders, which have "
            "no optimizer state, so no run can resume from them. To survive the loss of this "
            'disk, pass checkpoint_options={"mirror": url}.'
        )
    if "layerwise" in args.optim:
        warn(
            f"optim={args.optim.value!r} keeps its state in hooks, where no checkpoint gets it, "
            "so a resume will not be exact. Choose the optimizer that is not layerwise."
        )
    if getattr(collator := trainer.data_collator, "seed", None) and hasattr(collator, "create_rng"):
        warn(
            f"With a seed, {type(collator).__name__} makes a generator that no checkpoint has, so "
            "a resume will not be exact. Leave its seed out: the trainer's decides the masks."
        )
    for callback in trainer.callback_handler.callbacks:
        if any(kind.__name__ in _AVERAGING for kind in type(callback).__mro__):
            warn(
                f"{type(callback).__name__} keeps an average of the weights that no checkpoint "
                "has. A resume starts the average anew, so it will not be exact."
            )
    if private.buffers_batches(trainer):
        warn(
            f"{type(trainer).__name__} keeps generated batches for later steps, and no checkpoint "
            "has them. A resume generates new ones, so it may not be exact."
        )
