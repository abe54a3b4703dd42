"""The extra pass by which ``torch.distributed.pipelining`` learns a stage's shapes."""

import inspect

PACKAGE = "torch.distributed.pipelining"
_INFERRING = ("_shape_inference", "_forward_metadata_inference")


def is_inferring_shapes() -> bool:
    """Whether that pass has called this."""
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name in _INFERRING and frame.f_globals.get("__package__") == PACKAGE
    ):
        frame = frame.f_back
    return frame is not None
