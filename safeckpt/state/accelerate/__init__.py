"""An ``Accelerator`` as a registered object. Nothing here imports Accelerate."""
