"""Several runs side by side: their steps, their best, and how their configs differ."""

from collections.abc import Mapping
from typing import Any

from safeckpt.cli import inventory
from safeckpt.cli.inventory import Item
from safeckpt.cli.outline import leaves
from safeckpt.cli.output import brief, table
from safeckpt.storage.base import split


def facts(runs: Mapping[str, list[Item]]) -> list[dict[str, Any]]:
    configs = {root: _config(items) for root, items in runs.items() if items}
    keys = dict.fromkeys(key for config in configs.values() for key in config)
    differing = [key for key in keys if len({repr(c.get(key, ...)) for c in configs.values()}) > 1]
    rows = []
    for root, items in runs.items():
        monitor, mode = inventory.saved_ranking(items) or (None, None)
        best, config = next((item for item in items if item.best), None), configs.get(root, {})
        rows.append(
            {
                "root": root,
                "checkpoints": len(items),
                "step": next((i.step for i in items[::-1] if i.status != "corrupt"), None),
                "monitor": monitor,
                "mode": mode,
                "best": best and monitor and best.metrics[monitor],
                "best_step": best and best.step,
                "config": {key: config[key] for key in differing if key in config},
            }
        )
    return rows


def _config(items: list[Item]) -> dict[str, Any]:
    config = next((item.stored.config for item in items[::-1] if item.stored), None)
    return {".".join(map(str, path)): value for path, value in leaves(config or {}) if path}


def overview(runs: list[dict[str, Any]]) -> str:
    keys = list(dict.fromkeys(key for run in runs for key in run["config"]))
    parents = {split(run["root"])[0] for run in runs}
    rows = [["RUN", "CHECKPOINTS", "STEP", "BEST", *keys]]
    for run in runs:
        step, best = "-" if run["step"] is None else run["step"], "-"
        if run["best"] is not None:
            best = f"{run['monitor']}={run['best']:.6g} at {run['best_step']}"
        values = [brief(run["config"][key], 32) if key in run["config"] else "-" for key in keys]
        name = split(run["root"])[1] if len(parents) == 1 else run["root"]
        rows.append([name, run["checkpoints"], step, best, *values])
    return table(rows, right=(1, 2))
