"""``checkpoint_options`` and the training arguments, as arguments of a manager."""

import glob
import json
import os
from collections.abc import Mapping
from typing import Any

import xxhash
from transformers.integrations.integration_utils import hp_params

from safeckpt.integrations.options import split_options

ROOT = "safeckpt"
#: The metric that only the checkpoints have which were the best when they were saved.
BEST = "best_metric"

_FINDING = ("mirror", "storage_options", "process_group", "progress")


class Options:
    def __init__(self, given: Mapping[str, Any] | None) -> None:
        if given is not None and not isinstance(given, Mapping):
            raise TypeError(
                f'checkpoint_options is {given!r}. Pass a dict, such as {{"save_every": "10min"}}.'
            )
        self._given, self.restoring = split_options(given or {}, "checkpoint_options")

    def place(self, folder: str, trial: Any) -> dict[str, Any]:
        """The arguments that say where a run's checkpoints are."""
        place: dict[str, Any] = {key: self._given.get(key) for key in _FINDING}
        place["root"] = self._given.get("root") or os.path.join(folder, ROOT)
        if trial is not None:
            # Neither a trial's folder nor its number is its own: a second search has them too.
            trait = [os.path.basename(folder), getattr(trial, "number", None), hp_params(trial)]
            digest = xxhash.xxh3_64_hexdigest(
                json.dumps(trait, sort_keys=True, default=str).encode()
            )
            for key in ("root", "mirror"):
                place[key] = place[key] and f"{os.fspath(place[key]).rstrip('/')}-{digest}"
        return place

    def for_manager(self, args: Any, *, is_peft: bool) -> dict[str, Any]:
        defaults: dict[str, Any] = {"save_frozen": not is_peft}
        limit = 1 if args.save_only_model else max(args.save_total_limit or 0, 0)
        if limit:
            defaults["keep_last"] = limit
        if args.metric_for_best_model and "monitor" not in self._given:
            defaults.update(monitor=BEST, mode="max" if args.greater_is_better else "min")
            if limit or self._given.get("keep_last") or self._given.get("keep_every"):
                defaults["keep_best"] = 1
        return defaults | self._given

    def patterns(self, args: Any) -> list[str]:
        """The files of every root that may lie in ``output_dir``, those of trials too."""
        roots = [self._given.get("root") or os.path.join(args.output_dir, ROOT)]
        roots += filter(None, [self._given.get("mirror")])
        near = [glob.escape(os.path.relpath(root, args.output_dir)) for root in roots]
        trial = "-" + "[0-9a-f]" * 16
        return [f"*/{ROOT}{trial}/*", *(f"{each}{end}/*" for each in near for end in ("", trial))]
