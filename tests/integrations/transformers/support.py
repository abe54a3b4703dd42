"""Tests run in forks of one process that has imported transformers. pytest's never does."""

import functools
import importlib
import inspect

JOBS = "tests.integrations.transformers.jobs"
#: Evaluate and save every second step, and end with the best.
BEST = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}


class _Jobs:
    def __getattr__(self, name):
        if name.startswith("_") or name == "pytestmark":  # pytest looks at every global
            raise AttributeError(name)
        return getattr(importlib.import_module(JOBS), name)


jobs = _Jobs()


def forked(test):
    """The whole test runs in a new process."""

    @functools.wraps(test)
    def launch(trainer_launcher, **arguments):
        trainer_launcher.run(0, _call, test.__module__, test.__name__, arguments)

    launch.__signature__ = inspect.Signature(
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        for name in ("trainer_launcher", *inspect.signature(test).parameters)
    )
    return launch


def _call(module, name, arguments):
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def exported(folder):
    return sorted(int(each.name.split("-")[1]) for each in folder.glob("checkpoint-*"))
