"""Imports bitsandbytes, which on some CPUs would fetch a kernel from a hub through ``kernels``."""

import sys

_kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None
import bitsandbytes as bitsandbytes  # noqa: E402

del sys.modules["kernels"]
sys.modules.update({"kernels": _kernels} if _kernels else {})
