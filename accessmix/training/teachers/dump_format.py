"""How a teacher lies on disk. docs/dump_format.md describes it; every later release has to read it.

The folder holds an ordinary dump with a row for each token, and one file that says what those rows
are, and has the teacher's way from its last hidden state to its logits.
"""

from __future__ import annotations

import json
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accessmix.dump.files.shard import bytes_of
from accessmix.errors import AccessError
from accessmix.losses.distillation import TopClasses

FORMAT = 1
DOCUMENTS, DESCRIPTION = "documents", "teacher.safetensors"
KEYS, LOGITS = "keys", "logits"
"""Two of the names of the rows. The others are those of `rows_name`."""
_KEY = "accessmix_teacher"
_BITS = 48
"""What one of the top classes takes: its number, and as many of a float32's bits as are left."""


def rows_name(number: int) -> str:
    return f"site{number}"


class Description(NamedTuple):
    sites: list[tuple[str, bool]]
    """For the rows of each number: their site, and whether it flattens the batch."""
    selectors: dict[str, list[str]]
    """The sites that each selector gave. The logits have all of their usual names here."""
    classes: int
    top_k: int | None
    temperature: float
    steps: list[Any]
    """What follows the output layer; see `stored_steps`."""


def write_description(folder: Path, description: Description, tensors: dict[str, Tensor]) -> None:
    from safetensors.torch import save

    path = folder / DESCRIPTION
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.{os.getpid()}.unfinished")
    text = json.dumps({"format": FORMAT, **description._asdict(), "checksum": _checksum(tensors)})
    with unfinished.open("wb") as file:  # `save_file` would let no other user read it.
        file.write(save(tensors, metadata={_KEY: text}))
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def read_description(folder: Path) -> tuple[Description, dict[str, Tensor]]:
    from safetensors import SafetensorError, safe_open

    path = folder / DESCRIPTION
    try:
        with safe_open(path, "pt") as file:
            fields = json.loads(file.metadata()[_KEY])
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise AccessError(
            f"There is no teacher in {str(folder)!r}: {error}. am.dump_teacher writes one."
        ) from None
    if fields.pop("format") > FORMAT:
        raise AccessError(f"{str(path)!r} needs a newer accessmix.")
    if fields.pop("checksum") != _checksum(tensors):
        raise AccessError(f"{str(path)!r} is damaged. Delete it, and call dump_teacher again.")
    return Description(**fields), tensors


def _checksum(tensors: dict[str, Tensor]) -> int:
    checksum = 0
    for key in sorted(tensors):
        checksum = zlib.crc32(bytes_of(tensors[key]), checksum)
    return checksum


def _dropped_bits(classes: int) -> int:
    return max((classes - 1).bit_length() + 32 - _BITS, 0)


def packed(top: TopClasses, classes: int) -> Tensor:
    """`[tokens, 6 * k + 4]` bytes: 48 bits for each class, and a float32 for all the rest."""
    dropped = _dropped_bits(classes)
    # Rounding must not reach infinity.
    values = top.log_probabilities.float().clamp(min=torch.finfo().min / 2)
    bits = values.contiguous().view(torch.int32).long() & 0xFFFFFFFF
    rounded = (bits[..., :-1] + ((1 << dropped) >> 1)) >> dropped
    entries = top.numbers << (32 - dropped) | rounded
    return torch.cat([_as_bytes(entries, 6), _as_bytes(bits[..., -1:], 4)], -1)


def unpacked(rows: Tensor, classes: int, temperature: float) -> TopClasses:
    dropped = _dropped_bits(classes)
    entries, rest = _from_bytes(rows[..., :-4], 6), _from_bytes(rows[..., -4:], 4)
    bits = torch.cat([(entries << dropped) & 0xFFFFFFFF, rest], -1)
    values = bits.to(torch.int32).view(torch.float32)
    return TopClasses(entries >> (32 - dropped), values, temperature)


def _as_bytes(numbers: Tensor, size: int) -> Tensor:
    shifts = 8 * torch.arange(size, device=numbers.device)
    return (numbers[..., None] >> shifts).to(torch.uint8).flatten(-2)


def _from_bytes(rows: Tensor, size: int) -> Tensor:
    shifts = 8 * torch.arange(size, device=rows.device)
    return (torch.unflatten(rows, -1, (-1, size)).long() << shifts).sum(-1)
