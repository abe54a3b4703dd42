"""The manifest: its models, its checksummed text, and its limits. It is untrusted input."""

import json
import math
import platform
import re
import sys
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, TypeVar

import xxhash
from pydantic import AwareDatetime, BaseModel, Field, StrictStr, ValidationError, model_validator

from safeckpt.errors import CorruptCheckpointError, FormatVersionError, UnsupportedTypeError, warn
from safeckpt.format.collector import collector_paused
from safeckpt.version import __version__

#: The newest that this release reads. A checkpoint is written in the lowest that can hold it.
FORMAT_VERSION = 2
MAX_MANIFEST_BYTES = 100_000_000  # what the safetensors package allows a header
MAX_DIMENSIONS = 64

#: The safetensors dtypes that we write, and their sizes in bytes.
ITEM_SIZES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 8),
}

Count = Annotated[int, Field(strict=True, ge=0, lt=2**63)]
Shape = Annotated[tuple[Count, ...], Field(max_length=MAX_DIMENSIONS + 1)]
M = TypeVar("M", bound=BaseModel)


def checksum(data: bytes | bytearray | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


class Chunk(NamedTuple):
    file: Count  # an index into the table's files
    offset: Count  # from the end of the file's header
    size: Count
    xxh3: StrictStr


class Entry(NamedTuple):
    """A dense array, whose row-major bytes are its chunks in order."""

    dtype: StrictStr
    shape: Shape
    chunks: tuple[Chunk, ...]


class Digest(BaseModel):
    size: Annotated[Count, Field(le=MAX_MANIFEST_BYTES)]
    xxh3: StrictStr

    @classmethod
    def of(cls, data: bytes) -> "Digest":
        return cls(size=len(data), xxh3=checksum(data))


class File(BaseModel):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,200}\.safetensors$")]
    header: Digest
    data_size: Count
    #: The checkpoint that first wrote these bytes, if this file is a link to them or a copy.
    origin: StrictStr | None = None


class StoredObject(BaseModel):
    kind: StrictStr
    state: Any  # a tree: what `Checkpoint.load` gives
    notes: Any = None  # a tree: what else an exact resume needs


class Table(BaseModel):
    """Objects, and where their tensors are: a manifest's body, or the file of one rank."""

    objects: dict[str, StoredObject]
    files: list[File]
    tensors: dict[str, Entry]

    @model_validator(mode="after")
    def _chunks_tile_the_files(self) -> "Table":
        """So every byte has a checksum, and no table asks for more memory than its files hold."""
        if len({file.name for file in self.files}) < len(self.files):
            raise ValueError("a file is listed twice")
        spans: list[list[tuple[int, int]]] = [[] for _ in self.files]
        for name, (dtype, shape, chunks) in self.tensors.items():
            missing = byte_size(name, dtype, shape)
            for file, offset, size, _ in chunks:
                if file >= len(spans) or not size:
                    raise ValueError(f"a chunk of {name!r} is empty or in no file")
                spans[file].append((offset, size))
                missing -= size
            if missing:
                raise ValueError(f"the chunks of {name!r} do not add up to its shape")
        for listed, found in zip(self.files, spans, strict=True):
            end = 0
            for offset, size in sorted(found):
                end = end + size if offset == end else -1
            if end != listed.data_size:
                raise ValueError(f"the chunks in {listed.name} overlap or leave holes")
        return self


class Mesh(BaseModel):
    shape: Shape
    ranks: list[Count]  # row-major


class Sharded(BaseModel):
    """An array whose pieces are in the ranks' own tables, under its name."""

    dtype: StrictStr
    shape: Shape
    mesh: Count  # an index into the body's meshes
    splits: list[tuple[Count, Count]]  # (mesh dimension, array dimension), applied in order
    replica: Count  # which of the ranks that hold a piece wrote it


class Body(Table):
    ranks: list[Digest] = []  # the ranks' own files, if there was more than one rank or any shard
    per_rank: list[StrictStr] = []  # the objects that differ between ranks
    meshes: list[Mesh] = []
    sharded: dict[str, Sharded] = {}
    #: The objects that are here the union of the ranks' parts. Each rank's table has its own.
    unions: list[StrictStr] = []
    #: Those of them that are optimizers whose ranks hold the same parameters.
    dealt: list[StrictStr] = []
    #: The dotted names of the parameters that are meant to differ between the ranks.
    local: list[StrictStr] = []

    @model_validator(mode="after")
    def _shards_have_writers(self) -> "Body":
        for mesh in self.meshes:
            ranks = set(mesh.ranks)
            if not 0 < math.prod(mesh.shape) == len(mesh.ranks) == len(ranks):
                raise ValueError("a mesh does not have the ranks that its shape needs")
            if max(ranks) >= len(self.ranks):
                raise ValueError("a mesh names a rank that has no file")
        for name, array in self.sharded.items():
            byte_size(name, array.dtype, array.shape)
            axes = dict(array.splits)
            if (
                name in self.tensors
                or array.mesh >= len(self.meshes)
                or len(axes) < len(array.splits)
                or any(axis >= len(self.meshes[array.mesh].shape) for axis in axes)
                or any(dimension >= len(array.shape) for dimension in axes.values())
            ):
                raise ValueError(f"the shards of {name!r} do not fit its mesh")
        return self


def _versions() -> dict[str, str]:
    loaded = {name: sys.modules[name] for name in ("torch", "numpy") if name in sys.modules}
    libraries: dict[str, str] = {name: str(module.__version__) for name, module in loaded.items()}
    return {"safeckpt": __version__, "python": platform.python_version(), **libraries}


class Summary(BaseModel):
    """What listing and retention need. It can be read without the body."""

    format_version: Annotated[Count, Field(ge=1)] = 1
    created: AwareDatetime
    step: Count | None = None  # a single file has none
    size: Count  # of the tensor data, in bytes
    world_size: Annotated[Count, Field(ge=1)] = 1
    monitor: StrictStr | None = None
    mode: Literal["min", "max"] | None = None
    #: The same in all checkpoints of one run, and the mirror that the run had.
    run: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")] | None = None
    mirror: StrictStr | None = None
    #: The optimizers whose state it has lost, with all gradients, to ``keep_full``.
    slimmed: list[StrictStr] = []
    #: Spans of the root's names, without the first, that a rollback left behind before this save.
    abandoned: list[tuple[StrictStr, StrictStr]] = []
    #: Whether ``save_on_error`` has made it.
    rescue: bool = False
    versions: dict[str, StrictStr]
    metrics: Any = None  # a tree of plain values
    config: Any = None  # likewise
    body: Digest = Digest(size=0, xxh3="")

    @classmethod
    def now(cls, **fields: Any) -> "Summary":
        return cls(created=datetime.now(timezone.utc), versions=_versions(), **fields)


def byte_size(name: str, dtype: str, shape: tuple[int, ...]) -> int:
    if dtype not in ITEM_SIZES:
        raise ValueError(f"{name!r} has an unknown dtype")
    count = math.prod(shape)
    if (count or math.prod(filter(None, shape))) >= 2**60:
        raise ValueError(f"{name!r} has an absurd shape")
    return count * ITEM_SIZES[dtype]


# The first line and `format_version` are the same in every version, so that a newer checkpoint is
# never taken for a damaged one, nor a damaged one for a newer one.
PREFIX = b'{"safeckpt":'
_FIRST_LINE = re.compile(rb'\{"safeckpt":"([0-9a-f]{32})",\n"summary":')
_SUMMARY_START = len(PREFIX + b'"' + b"0" * 32 + b'",\n"summary":')
_BETWEEN = b',\n"body":'
_END = b"}\n"


def dump_table(table: Table) -> bytes:
    return _within_limit(_dumps(table))


def dump_manifest(summary: Summary, body: Body) -> bytes:
    table = dump_table(body)
    head = _dumps(summary.model_copy(update={"body": Digest.of(table)}))
    first = PREFIX + f'"{checksum(head)}",\n"summary":'.encode()
    return _within_limit(b"".join([first, head, _BETWEEN, table, _END]))


def parse_summary(read: Callable[[int], bytes], size: int, where: str) -> Summary:
    """Check and parse a manifest's summary. ``read(n)`` gives its first ``n`` of ``size`` bytes."""
    if size > MAX_MANIFEST_BYTES:
        raise CorruptCheckpointError(f"{where} is larger than a manifest may be.")
    wanted = 1 << 14
    text = read(min(wanted, size))
    first = _FIRST_LINE.match(text)
    while first and _BETWEEN not in text and wanted < size:
        wanted *= 16
        text = read(min(wanted, size))
    head, between, _ = text[_SUMMARY_START:].partition(_BETWEEN)
    if not first or not between or checksum(head) != first[1].decode():
        _changed(where)
    fields = _loads(head, where)
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if type(version) is not int:
        raise CorruptCheckpointError(f"{where} is malformed: it states no format version.")
    if version > FORMAT_VERSION:
        raise FormatVersionError(
            f"{where} is in format version {version}, and this release of safeckpt reads up to "
            f"version {FORMAT_VERSION}. Upgrade safeckpt to open it."
        )
    summary = _validate(Summary, fields, where)
    if size != _SUMMARY_START + len(head) + len(_BETWEEN) + summary.body.size + len(_END):
        _changed(where)
    return summary


def parse_body(manifest: bytes, summary: Summary, where: str) -> Body:
    if not manifest.endswith(_END):
        _changed(where)
    text = manifest[-summary.body.size - len(_END) : -len(_END)]
    return parse_table(Body, text, summary.body, where)


@collector_paused()
def parse_table(model: type[M], text: bytes, digest: Digest, where: str) -> M:
    if checksum(text) != digest.xxh3:
        _changed(where)
    return _validate(model, _loads(text, where), where)


def _changed(where: str) -> NoReturn:
    raise CorruptCheckpointError(
        f"{where} has changed since it was written: it does not match its checksum. It was "
        "damaged, cut short, or edited (reformatting it or converting its line endings counts)."
    )


def _dumps(model: BaseModel) -> bytes:
    def plain(value: Any) -> Any:
        return vars(value) if isinstance(value, BaseModel) else value.isoformat()

    return json.dumps(
        model, default=plain, separators=(",", ":"), allow_nan=False, check_circular=False
    ).encode()


def _within_limit(text: bytes) -> bytes:
    check_size("a manifest", len(text))
    return text


def check_size(what: str, size: int) -> None:
    """Refuse a manifest or a header that no reader would take, and warn while there is time."""
    remedy = (
        "Keep many tensors in a list rather than a dict, or stack them; and store long text as "
        "bytes."
    )
    if size > MAX_MANIFEST_BYTES:
        raise UnsupportedTypeError(
            f"The state needs {what} of {size:,} bytes, and the limit is {MAX_MANIFEST_BYTES:,}. "
            f"{remedy} Nothing was saved."
        )
    if size > MAX_MANIFEST_BYTES // 2:
        # In tenths, so that Python shows it again as the state grows, and not at every save.
        warn(
            f"The state's description takes over {size * 10 // MAX_MANIFEST_BYTES}0% of the "
            f"{MAX_MANIFEST_BYTES:,} bytes that it may. If it grows past that, no save will "
            f"succeed. {remedy}"
        )


def _loads(text: bytes, where: str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON")

    try:
        return json.loads(text.decode("ascii"), parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"{where} is malformed: {error}") from None


def _validate(model: type[M], fields: Any, where: str) -> M:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = "".join(f"{part!s:.200}: " for part in first["loc"])
        raise CorruptCheckpointError(f"{where} is malformed: {place}{first['msg']}") from None
