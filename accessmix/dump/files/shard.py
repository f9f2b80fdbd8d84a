"""A shard is a safetensors file of records, with a checksum for each block of their bytes.

The file is laid out here and not by the safetensors package, which can neither sync what it writes
nor read one block, and whose memory maps crash the process if a file shrinks.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import json
import math
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from accessmix.core.fields import CONTAINERS, Field
from accessmix.dump.files.manifest import Manifest, damaged
from accessmix.errors import AccessError

# Part of format 2. Reading one row checks only the blocks that it touches.
BLOCK_BYTES = 32 * 2**10
_CHECKSUM = struct.Struct("<I")
_HEADER_LENGTH = struct.Struct("<Q")

# Also part of format 2. A CRC takes longer than reading the data from the page cache, so each
# vector along a record's last dimension has a sum too, unless that would waste much space.
SUM_BYTES = 8
_LEAST_SUMMED_BYTES = 128

_HAS_PREADV = hasattr(os, "preadv")

# Any other dtype is stored as its bytes.
_SAFETENSORS_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class SiteTensor(NamedTuple):
    site: str
    tensor: Tensor
    field: Field | None = None


class Entry(NamedTuple):
    """Where one call of a site lies."""

    site: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    path: Path
    offset: int
    checksums_offset: int | None  # Format 1 has no checksums.
    seed: int  # The header's checksum. Each block's starts from it, which ties it to this shard.
    sums_offset: int | None = None
    field: Field | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def part_name(self) -> str:
        return self.path.name.rpartition("-")[0]


class Index(NamedTuple):
    """A shard's records, and the position of the first among those of its part."""

    entries: list[Entry]
    start: int | None  # In format 1, a shard always goes on where the one before it ended.


class Encoded(NamedTuple):
    """The bytes of a shard, in order. Most are views of `tensors`, which keeps them alive."""

    pieces: list[bytes | memoryview]
    tensors: list[Tensor]


def _stored_as(dtype: torch.dtype, shape: tuple[int, ...], start: int) -> dict[str, object]:
    """A tensor's item in a safetensors header."""
    size = math.prod(shape) * dtype.itemsize
    return {
        "dtype": _SAFETENSORS_NAMES.get(dtype, "U8"),
        "shape": list(shape) if dtype in _SAFETENSORS_NAMES else [size],
        "data_offsets": [start, start + size],
    }


def _header_checksum(metadata: dict[str, str]) -> int:
    return zlib.crc32("\n".join(metadata[k] for k in ("id", "file", "start", "records")).encode())


def _checksums(data: memoryview, seed: int) -> bytes:
    blocks = (data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES))
    return b"".join([_CHECKSUM.pack(zlib.crc32(block, seed)) for block in blocks])


def _summed_vectors(dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    """How many sums a record has."""
    size = shape[-1] * dtype.itemsize if len(shape) > 1 else 0
    return math.prod(shape[:-1]) if size >= _LEAST_SUMMED_BYTES and not size % SUM_BYTES else 0


def vector_sums(data: Tensor, vectors: int, seed: int | Tensor) -> Tensor:
    """Each vector's sum. The seed ties it to its shard, and tells zeros from a zeroed file."""
    words = torch.frombuffer(bytes_of(data), dtype=torch.int64)
    return words.view(vectors, -1).sum(dim=1).add_(seed)


def bytes_of(tensor: Tensor) -> memoryview:
    """A view of a contiguous CPU tensor. torch offers one only through numpy, which is optional."""
    if not tensor.nbytes:
        return memoryview(b"")
    if not (tensor.is_cpu and tensor.data_ptr()):
        raise ValueError(f"a {type(tensor).__name__} has no data in main memory")
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def encode_shard(part_id: str, name: str, start: int, records: list[SiteTensor]) -> Encoded:
    tensors = [tensor.resolve_conj().resolve_neg().contiguous() for _, tensor, _ in records]
    index = [
        [site, str(t.dtype).removeprefix("torch."), list(t.shape), *(field or ())]
        for site, t, field in records
    ]
    metadata = {"id": part_id, "file": name, "start": str(start), "records": json.dumps(index)}
    seed = _header_checksum(metadata)
    data = [bytes_of(tensor) for tensor in tensors]
    checksums = b"".join([_checksums(view, seed) for view in data])

    header: dict[str, object] = {"__metadata__": {**metadata, "checksum": str(seed)}}
    # The widest dtypes come first, so that each tensor is aligned for readers that map the file.
    order = sorted(range(len(tensors)), key=lambda number: -tensors[number].itemsize)
    offset = 0
    for number in order:
        header[str(number)] = _stored_as(tensors[number].dtype, tensors[number].shape, offset)
        offset += len(data[number])
    counts = [(tensor, _summed_vectors(tensor.dtype, tensor.shape)) for tensor in tensors]
    sums = [vector_sums(tensor, count, seed) for tensor, count in counts if count]
    if sums:
        size = sum(each.nbytes for each in sums)
        header["sums"] = _stored_as(torch.uint8, (size,), offset)
        offset += size
    header["checksums"] = _stored_as(torch.uint8, (len(checksums),), offset)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    prefix = _HEADER_LENGTH.pack(len(text)) + text
    pieces = [*(data[number] for number in order), *map(bytes_of, sums)]
    return Encoded([prefix, *pieces, checksums], tensors + sums)


def read_index(folder: Path, manifest: Manifest, number: int) -> Index:
    """Read and check a shard's header, and none of its data."""
    path = folder / manifest.part.shard_name(number)
    if path.is_symlink() and path.resolve().parent != folder.resolve():
        cause = f"it points to {str(path)!r}, a link that leads outside its folder"
        raise damaged(folder / manifest.part.manifest_name, cause)
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if manifest.version == 1:
                _check_size(path, size, manifest.sizes[number])
            (length,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
            if length > size:
                raise ValueError("it is longer than the file")
            return _parse_header(path, file.read(length), size, manifest)
    except OSError as error:
        raise damaged(path, error) from None
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        struct.error,
    ) as error:
        raise damaged(path, f"its header is not valid ({error!r})") from None


def _check_size(path: Path, size: int, written: int) -> None:
    if size != written:
        raise damaged(path, f"it has {size} bytes, but {written} were written")


def _parse_header(path: Path, text: bytes, size: int, manifest: Manifest) -> Index:
    header = json.loads(text)
    metadata = header.pop("__metadata__")
    data_offset = _HEADER_LENGTH.size + len(text)
    end = 0
    for first, last in sorted(stored["data_offsets"] for stored in header.values()):
        if first != end:
            raise ValueError("its tensors overlap or leave a gap")
        end = last
    _check_size(path, size, data_offset + end)

    start, checksums_offset, seed = None, None, 0
    if manifest.version > 1:
        seed = _header_checksum(metadata)
        if metadata["checksum"] != str(seed):
            raise damaged(path, "its header doesn't match its checksum")
        if (metadata["id"], metadata["file"]) != (manifest.id, path.name):
            cause = f"it is the {metadata['file']!r} of another part or dump, or was renamed"
            raise damaged(path, cause)
        start = int(metadata["start"])
        first = header["checksums"]["data_offsets"][0]
        if header["checksums"] != _stored_as(torch.uint8, (end - first,), first):
            raise ValueError("its checksums are not its last tensor")
        checksums_offset = data_offset + first

    entries = []
    sums_offset = data_offset + header["sums"]["data_offsets"][0] if "sums" in header else None
    for number, (site, name, sizes, *field) in enumerate(json.loads(metadata["records"])):
        dtype, shape, stored = vars(torch)[name], tuple(map(int, sizes)), header[str(number)]
        first = stored["data_offsets"][0]
        is_valid = isinstance(site, str) and isinstance(dtype, torch.dtype)
        if not is_valid or min(shape, default=0) < 0 or stored != _stored_as(dtype, shape, first):
            raise ValueError(f"record {number} doesn't match its tensor")
        entry = Entry(site, dtype, shape, path, data_offset + first, checksums_offset, seed)
        if field:
            if field[0] not in CONTAINERS:
                raise ValueError(f"record {number} is a field of an unknown container")
            entry = entry._replace(field=Field(*field))
        if sums_offset is not None and (vectors := _summed_vectors(dtype, shape)):
            entry = entry._replace(sums_offset=sums_offset)
            sums_offset += vectors * SUM_BYTES
        entries.append(entry)
        if checksums_offset is not None:
            checksums_offset += _CHECKSUM.size * math.ceil(entry.nbytes / BLOCK_BYTES)
    if sums_offset is not None and sums_offset != data_offset + header["sums"]["data_offsets"][1]:
        raise ValueError("its sums don't match its records")
    return Index(entries, start)


def read_tensor(entry: Entry, dims: int = 0, row: int = 0) -> Tensor:
    """Read and check one row of a record whose first `dims` dimensions count rows."""
    shape = entry.shape[dims:]
    size = math.prod(shape) * entry.dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=entry.dtype, device="cpu")
    start = row * size
    first_block = start // BLOCK_BYTES
    with opened(entry.path) as file:
        data = read_blocks(file, entry, first_block, math.ceil((start + size) / BLOCK_BYTES))
    # The copy owns its memory, so that it can be resized and doesn't keep whole blocks alive.
    wanted = torch.frombuffer(data, dtype=torch.uint8, count=size, offset=start % BLOCK_BYTES)
    return wanted.clone().view(entry.dtype).view(shape)


def verify(entry: Entry) -> None:
    """Check all of a record, against its sums too."""
    tensor = read_tensor(entry)
    if entry.sums_offset is not None:
        sums = vector_sums(tensor, _summed_vectors(entry.dtype, entry.shape), entry.seed)
        with opened(entry.path) as file:
            if bytes_of(sums) != _read(file, entry.sums_offset, sums.nbytes):
                raise mismatch(entry)


def read_blocks(file: io.FileIO, entry: Entry, first: int, end: int) -> bytearray:
    """Read and check a record's blocks from `first` up to `end`."""
    skipped = first * BLOCK_BYTES
    data = _read(file, entry.offset + skipped, min(end * BLOCK_BYTES, entry.nbytes) - skipped)
    if entry.checksums_offset is not None:
        crcs = _checksums(memoryview(data), entry.seed)
        if crcs != _read(file, entry.checksums_offset + first * _CHECKSUM.size, len(crcs)):
            raise mismatch(entry)
    return data


def mismatch(entry: Entry) -> AccessError:
    return damaged(entry.path, f"the data of {entry.site!r} doesn't match its checksum")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[io.FileIO]:
    try:
        with open(path, "rb", buffering=0) as file:
            yield file
    except (OSError, EOFError) as error:
        raise damaged(path, error) from None


def _read(file: io.FileIO, offset: int, size: int) -> bytearray:
    data = bytearray(size)
    read_into(file, offset, memoryview(data))
    return data


def read_into(file: io.FileIO, offset: int, place: memoryview) -> None:
    # Nearly always, this one system call does it. Windows lacks it.
    count = os.preadv(file.fileno(), [place], offset) if _HAS_PREADV else 0
    while count < len(place):
        file.seek(offset + count)
        more = file.readinto(place[count:])
        if not more:
            raise EOFError("it has become shorter since the dump was loaded")
        count += more
