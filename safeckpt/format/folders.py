"""Folders that others wrote: Hugging Face's, sharded or not, and DCP's."""

import json
from typing import Any

from safeckpt.errors import CorruptCheckpointError
from safeckpt.storage.base import Store, join
from safeckpt.storage.root import Name, is_data_file

#: In the order in which ``from_pretrained`` looks for them.
HUB_WEIGHTS = [
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.safetensors.index.json"),
]


def foreign_entry(store: Store, path: str) -> str | None:
    """The file that shows a directory to be such a folder, and neither a root nor a checkpoint."""
    names = [] if store.is_file(path) else store.names(path)
    if any(Name.parse(name) or is_data_file(name) for name in names):
        return None
    entries = [
        *(n for n in HUB_WEIGHTS if n in names),
        *(n for n in names if n.endswith(".distcp")),
    ]
    return entries[0] if entries else None


def read_folder(store: Store, folder: str, entry: str, trust: Any) -> Any:
    """On the CPU. A DCP folder's values are ``Deferred``."""
    from safeckpt.format.dcp import read_dcp  # only reading needs torch
    from safeckpt.format.foreign import read_foreign

    if entry.endswith(".distcp"):
        return read_dcp(store, folder, trust)
    if not entry.endswith(".json"):
        return read_foreign(store, join(folder, entry), "cpu", trust)
    files = _weight_map(store, join(folder, entry))
    state: dict[str, Any] = {}
    for file in dict.fromkeys(files.values()):
        shard = read_foreign(store, join(folder, file), "cpu", trust)
        if missing := [key for key, home in files.items() if home == file and key not in shard]:
            raise CorruptCheckpointError(
                f"{store.describe(join(folder, file))} lacks {missing[0]}, which {entry} puts "
                "there. Are the two from different versions of the model?"
            )
        state |= {key: value for key, value in shard.items() if files.get(key) == file}
    return state


def _weight_map(store: Store, path: str) -> dict[str, str]:
    try:
        files: dict[str, str] = json.loads(store.read(path, 0, store.size(path)))["weight_map"]
        if any("/" in file or "\\" in file for file in files.values()):
            raise ValueError("it names a file outside its folder")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CorruptCheckpointError(f"{store.describe(path)} is damaged: {error!r}") from None
    return files
