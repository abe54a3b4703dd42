"""What a TensorBoard ``SummaryWriter`` keeps to itself."""

from typing import Any

from safeckpt.torch_private.probe import require


def file_writer(writer: Any) -> Any:
    """What all its events go through. A closed writer opens a new file."""
    require("TensorBoardCallback", "purge the repeated steps", writer, "_get_file_writer")
    return writer._get_file_writer()
