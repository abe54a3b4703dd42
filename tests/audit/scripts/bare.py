"""No loader and no optimizer, so that it starts quickly. Its second argument picks a behaviour."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

import safeckpt

root, behaviour = sys.argv[1:3]
weights = torch.randn(5)
ckpt = safeckpt.CheckpointManager(root, objects={"weights": weights})
if behaviour != "never-restores":
    ckpt.restore()

for step in range(ckpt.global_step, 4 if behaviour == "short" else 1000):
    weights += torch.randn(5)
    if behaviour == "crashes" and step == 2:
        raise RuntimeError("the loss \x1b[31mexploded")
    if behaviour == "hangs":
        stray = [sys.executable, "-c", "import time; time.sleep(600)"]
        child = subprocess.Popen(stray, start_new_session=True)
        Path(sys.argv[3] + "~").write_text(f"{os.getpid()} {child.pid}")
        os.replace(sys.argv[3] + "~", sys.argv[3])
        time.sleep(600)
    if behaviour != "only-saves":
        ckpt.step()
    elif step % 5 == 4:
        ckpt.async_save(step + 1)
