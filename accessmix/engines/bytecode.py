"""What a model's own code does with a tensor, read off its bytecode.

An edit can only reach the value that it returns. Nothing at run time tells whether the model goes
on with that value, or with another name for the old tensor, but its code does.
"""

from __future__ import annotations

import dis
import enum
import functools
import inspect
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private

_REGISTER = "register_accessible_tensor"
_PACKAGE = Path(__file__).parents[1]
_CORE = (f"{_PACKAGE / 'core'}{os.sep}", f"{_PACKAGE / 'engines'}{os.sep}", torch_private.__file__)
_TORCH = str(Path(torch.__file__).parent) + os.sep
IN_TORCH = os.path.join(os.path.dirname(nn.__file__), "<accessmix>")
"""The file name for those of our functions that Dynamo has to take for torch's own."""
_TORCH_MODULE = inspect.getfile(nn.Module)

Position = tuple[CodeType, int]
"""A function's code, and the offset of the call that it is in."""


class _Fate(enum.Enum):
    DROPPED = enum.auto()
    RETURNED = enum.auto()
    USED = enum.auto()


def result_is_discarded() -> bool:
    """Whether the model throws away what the site that is firing now returns to it."""
    if not is_dynamo_compiling():
        return _is_discarded((frame.f_code, frame.f_lasti) for frame in _frames())
    verdict = _is_discarded_in_trace()
    if verdict is None:
        raise torch_private.missing(
            "Dynamo's InstructionTranslator", "Replacing a tensor in compiled code"
        )
    return verdict


@torch_private.run_while_tracing
def _is_discarded_in_trace() -> bool | None:
    stack = torch_private.traced_stack()
    return None if stack is None else _is_discarded(stack)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_machinery(code: CodeType) -> bool:
    """Whether a frame lies between a model's code and a tap."""
    file = code.co_filename
    is_ours = file.startswith((*_CORE, IN_TORCH)) or code.co_name in (_REGISTER, "_register")
    return is_ours or file == _TORCH_MODULE or code.co_name == torch_private.ALLOW_SIDE_EFFECTS


def _is_discarded(stack: Iterable[Position]) -> bool:
    for code, offset in itertools.dropwhile(lambda position: _is_machinery(position[0]), stack):
        if code.co_filename.startswith((_TORCH, *_CORE)):
            return False  # A checkpoint drops what it recomputes, which says nothing of the model.
        fate = _fate(code, offset)
        # A returned tensor is followed out of a layer's helper methods, but not out of the layer.
        is_helper = code.co_name != "forward" and code.co_varnames[:1] == ("self",)
        if fate is not _Fate.RETURNED or not is_helper:
            return fate is _Fate.DROPPED
    return False


@functools.lru_cache(maxsize=4096)
def _fate(code: CodeType, call_offset: int) -> _Fate:
    instructions = list(dis.get_instructions(code))
    following = next(i for i in instructions if i.offset > call_offset)
    while following.opname in ("JUMP_FORWARD", "EXTENDED_ARG", "NOP"):
        jumps = following.opname == "JUMP_FORWARD"
        target = following.argval if jumps else following.offset + 1
        following = next(i for i in instructions if i.offset >= target)
    if following.opname == "POP_TOP":
        return _Fate.DROPPED
    if following.opname == "RETURN_VALUE":
        return _Fate.RETURNED
    for name in _stored(following):
        is_read = any(name in _loaded(instruction) for instruction in instructions)
        return _Fate.USED if is_read else _Fate.DROPPED
    return _Fate.USED


def caller_reads_later(memory: Tensor) -> bool:
    """Whether the code that called this module goes on to read a variable that views `memory`."""
    frame = next((frame for frame in _frames() if not _is_machinery(frame.f_code)), None)
    names = _read_later(frame.f_code, frame.f_lasti) if frame else ()
    values = [frame.f_locals.get(name) for name in names] if frame else []
    return any(isinstance(v, Tensor) and torch_private.base_of(v) is memory for v in values)


@functools.lru_cache(maxsize=4096)
def _read_later(code: CodeType, call_offset: int) -> frozenset[str]:
    """The variables that are read after a call before they are assigned again."""
    read: set[str] = set()
    assigned: set[str] = set()
    for instruction in dis.get_instructions(code):
        if instruction.offset > call_offset:
            assigned.update(_stored(instruction))
            read.update(set(_loaded(instruction)) - assigned)
    return frozenset(read)


def compares_identity(code: CodeType) -> bool:
    """Whether a function has a test such as `query is key`, between two of its parameters."""
    parameters = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    operands: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IS_OP" and len(parameters.intersection(operands[-2:])) == 2:
            return True
        operands += _loaded(instruction) or [""]
    return False


# Python 3.13 fuses two instructions on variables into one, whose `argval` is a pair of names.
def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _loaded(instruction: dis.Instruction) -> tuple[str, ...]:
    if "LOAD_FAST" not in instruction.opname:
        return ()
    return _names(instruction)[instruction.opname.startswith("STORE") :]


def _stored(instruction: dis.Instruction) -> tuple[str, ...]:
    return _names(instruction)[:1] if instruction.opname.startswith("STORE_FAST") else ()
