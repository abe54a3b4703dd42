"""Errors and warnings. Storage failures are not here: they stay ``OSError``."""

import os
import sys
import warnings
from collections.abc import Sequence


class CheckpointError(Exception):
    """Base of every error that safeckpt defines."""


class CorruptCheckpointError(CheckpointError, ValueError):
    """Stored bytes are damaged, cut short, missing or malformed."""


class MismatchError(CheckpointError, ValueError):
    """A checkpoint does not fit the live objects, or ranks do not fit each other."""


class NonFiniteError(CheckpointError, FloatingPointError):
    """The state holds a NaN or an infinity, so it was not saved."""


class ConflictError(CheckpointError, RuntimeError):
    """The root belongs to another run or to another writer."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """The checkpoint that was asked for does not exist."""


class FormatVersionError(CheckpointError, ValueError):
    """The checkpoint is in a format newer than this release reads."""


class UnsupportedTypeError(CheckpointError, TypeError):
    """A value cannot be stored and read back exactly."""


class Preempted(SystemExit):
    """A signal came and the state is saved. The exit status is 128 plus the signal's number."""


class CheckpointWarning(UserWarning):
    """Base of every warning that safeckpt gives."""


class CorruptCheckpointWarning(CheckpointWarning):
    """A corrupt checkpoint was passed over for an older one."""


class DataChangedWarning(CheckpointWarning):
    """The dataset gives other samples than it did in the run that is being resumed."""


class ResumeWarning(CheckpointWarning):
    """The first steps after a resume are not those that the saved run took."""


_PACKAGE = os.path.dirname(__file__) + os.sep


def warn(message: str, category: type[Warning] = CheckpointWarning) -> None:
    """Give a warning that points at the nearest caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def bullets(lines: Sequence[str], most: int = 12) -> str:
    """Indent findings for a message, one to a line, and count those that do not fit."""
    shown = [f"  {line}" for line in lines[:most]]
    if len(lines) > most:
        shown.append(f"  ... and {len(lines) - most} more")
    return "\n".join(shown)
