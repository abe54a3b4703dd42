"""With this folder on PYTHONPATH, every Python has pretend GPUs, unless its torch has CUDA."""

import tests.site.sitecustomize
from tests.gpus.pretend import build

if build.is_wanted():
    import tests.gpus.pretend.bindings  # noqa: F401
