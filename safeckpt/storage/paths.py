"""The path that a ``file://`` URL stands for."""

import os
import re
from urllib.parse import unquote

_STRAY = re.compile(r"%(?![0-9a-f]{2})|%2f|%00", re.IGNORECASE)


def unescape(path: str) -> str:
    """Decode ``%20`` and the like, unless the path is meant as it is written.

    Scripts put ``file://`` before any path, and release 0.1.0 decoded none. So the spelling that
    leads further into what exists is the one meant.
    """
    if "%" not in path or _STRAY.search(path):
        return path
    decoded = unquote(path, errors="surrogateescape")
    missing, missing_decoded = _missing_parts(path), _missing_parts(decoded)
    if missing != missing_decoded:
        return path if missing < missing_decoded else decoded
    is_text = decoded == unquote(path)  # "top5%acc" decodes to none
    return decoded if missing and is_text else path


def _missing_parts(path: str) -> int:
    path, count = os.path.abspath(os.path.expanduser(path)), 0
    while not os.path.lexists(path) and path != os.path.dirname(path):
        path, count = os.path.dirname(path), count + 1
    return count
