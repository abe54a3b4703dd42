"""Compiles the pretend GPUs, once for each state of their source. It takes g++ under a minute."""

import hashlib
import importlib.metadata
import importlib.util
import subprocess
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).parent
TORCH = Path(importlib.util.find_spec("torch").origin).parent  # which must not be imported yet


def is_wanted():
    """Only a build with no CUDA of its own can pretend."""
    return not any((TORCH / "lib").glob("*torch_cuda*"))


def library():
    texts = [path.read_text() for path in sorted(SOURCE.glob("*.[ch]*"))]
    key = hashlib.sha1(repr([texts, TORCH, importlib.metadata.version("torch")]).encode())
    target = Path.home() / ".cache" / "safeckpt-tests" / f"gpus-{key.hexdigest()[:12]}.so"
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            staged = target.with_suffix(".tmp")
            options = ["-std=c++20", "-w", "-shared", "-fPIC", f"-I{TORCH}/include", "-o", staged]
            links = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *options, SOURCE / "library.cpp", *links], check=True)
            staged.replace(target)
    return target
