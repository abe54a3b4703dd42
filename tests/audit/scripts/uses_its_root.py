"""Reaches for its root in every way, and notes each file of it that the process opens or lists."""

import os
import subprocess
import sys

root, log = sys.argv[1:3]


def note(event, arguments):
    if event.startswith(("open", "os.")) and any(str(each).startswith(root) for each in arguments):
        with open(log, "a") as file:
            print(event, arguments, file=file)


def main():
    import torch

    import safeckpt

    model = torch.nn.Linear(2, 2)
    ckpt = safeckpt.CheckpointManager(root, model=model, keep_last=1)
    if not ckpt.restore(root):
        assert safeckpt.checkpoints(root) == []
        ckpt.save()
        listing = subprocess.check_output([sys.executable, "-m", "safeckpt", "list", root])
        assert b"1000" not in listing.split() and b"1,000" not in listing.split()
    best = os.path.join(root, "best.safetensors")
    while True:
        model.weight.data += torch.randn(2, 2)
        ckpt.step()
        saved = ckpt.save()
        assert safeckpt.checkpoints(root) == [saved] == [safeckpt.open_checkpoint(root)]
        safeckpt.save(model.state_dict(), best)
        for source in (root, os.path.join(root, os.path.basename(saved.path))):
            assert torch.equal(safeckpt.load(source)["model"]["weight"], model.weight)
        assert torch.equal(safeckpt.load(best)["weight"], model.weight)
        safeckpt.load_weights(model, root)


sys.addaudithook(note)
try:
    main()
except Exception:  # a script that shrugs off an error must not get to its root either
    if sys.argv[3:] != ["careless"]:
        raise
    os.mkdir(os.path.join(root, "went-on"))
