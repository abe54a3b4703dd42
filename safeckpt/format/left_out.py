"""What a checkpoint records of the frozen tensors that ``save_frozen=False`` leaves out."""

from collections.abc import Iterable
from typing import Annotated, NamedTuple

from pydantic import Field, StrictStr, TypeAdapter, ValidationError

from safeckpt.errors import CorruptCheckpointError, bullets, warn
from safeckpt.format.decode import StateDecoder
from safeckpt.format.fetch import fetch
from safeckpt.format.manifest import Shape
from safeckpt.format.stored import View
from safeckpt.format.tree import children, references

#: The key in a module's notes.
LEFT_OUT = "left_out"


class LeftOut(NamedTuple):
    dtype: StrictStr  # as torch prints it
    shape: Shape
    checksum: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]


def left_out(view: View, name: str) -> dict[str, LeftOut]:
    """By their keys in the state dict of the object ``name``."""
    item, where = view.objects[name], view.stored.location
    if item.kind != "module" or (node := children(item.notes).get(LEFT_OUT)) is None:
        return {}
    arrays = fetch(view, references(node), {}, False)  # a large model's record is packed
    try:
        return TypeAdapter(dict[StrictStr, LeftOut]).validate_python(
            StateDecoder(where, arrays, {}, "unused").decode(node)
        )
    except ValidationError:
        raise CorruptCheckpointError(f"{where} misstates what it leaves out of {name}.") from None


def warn_of_left_out(view: View, names: Iterable[str]) -> None:
    """For a reader that has no model to find them in."""
    if keys := [f"{name}.{key}" for name in names for key in left_out(view, name)]:
        warn(
            f"{view.stored.location} was saved with save_frozen=False, so these frozen tensors "
            f"are left out:\n{bullets(keys, 4)}\n"
            "For the whole model, build it as that run did and call safeckpt.load_weights."
        )
