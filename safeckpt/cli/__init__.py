"""The command line: one module for each command.

A command's module has a docstring whose first line is its help, ``configure(parser)``, and
``run(args)``, which returns the exit status. It imports torch only inside ``run``.
"""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from safeckpt.cli.output import FAILED, complain, status_of
from safeckpt.errors import CheckpointError, CheckpointWarning
from safeckpt.version import __version__

#: Each command, and its module.
_COMMANDS = {
    "list": "listing",
    "show": "show",
    "verify": "verify",
    "diff": "diff",
    "export": "export",
    "import": "importing",
    "prune": "prune",
    "pin": "pin",
    "unpin": "unpin",
    "audit": "audit",
}
_INTERRUPTED, _CLOSED_PIPE = 130, 141  # what a shell reports for SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", CheckpointWarning)
            warnings.showwarning = _show_warning
            status = _run(argv)
        sys.stdout.flush()
    except KeyboardInterrupt:
        complain("interrupted")
        return _INTERRUPTED
    except Exception as error:
        if isinstance(error, BrokenPipeError) and error.filename is None:
            # Or the interpreter's last flush fails too, and says so.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _CLOSED_PIPE
        expected = isinstance(error, CheckpointError | OSError | ValueError | ImportError)
        complain(str(error) if expected else f"{type(error).__name__}: {error}")
        return status_of([error])
    return status


def _run(argv: Sequence[str] | None) -> int:
    try:
        args = _parser().parse_args(argv)
        status: int = args.run(args)
    except SystemExit as stop:  # argparse has printed the help, or what is wrong
        return stop.code if isinstance(stop.code, int) else FAILED
    return status


def _parser() -> argparse.ArgumentParser:
    # No abbreviations: each would be a promise that the next flag could break.
    style: dict[str, Any] = {
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
    parser = argparse.ArgumentParser(
        prog="safeckpt",
        description="Look into, check and convert PyTorch checkpoints.",
        epilog="Exit status: 0 good, 1 a finding (corrupt, different, diverged), 2 could not run.",
        **style,
    )
    parser.add_argument("--version", action="version", version=f"safeckpt {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, home in _COMMANDS.items():
        module = import_module(f"{__name__}.{home}")
        text = module.__doc__ or ""
        command = commands.add_parser(name, help=text.partition("\n")[0], description=text, **style)
        command.set_defaults(run=module.run)
        module.configure(command)
    return parser


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    complain(f"warning: {message}")
