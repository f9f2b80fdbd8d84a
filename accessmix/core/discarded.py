"""Whether a layer throws away what `register_accessible_tensor` returns, read off its bytecode."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType

from torch.compiler import is_dynamo_compiling

from accessmix.core import torch_private
from accessmix.errors import AccessError

_REGISTER = "register_accessible_tensor"
_DROPPED, _RETURNED, _USED = range(3)


def is_discarded() -> bool:
    """Call it from a tap on a registered name."""
    if not is_dynamo_compiling():
        return _discards(_stack())
    verdict = _is_discarded_in_trace()
    if verdict is None:
        raise torch_private.missing(
            "Dynamo's InstructionTranslator", "Replacing a registered tensor in compiled code"
        )
    return verdict


def discarded_error(site: str, lost: str) -> AccessError:
    return AccessError(
        f"The layer that registers {site!r} throws the returned tensor away, so {lost}. In its "
        "forward, write `x = self.register_accessible_tensor(name, x)` and go on with that x."
    )


@torch_private.run_while_tracing
def _is_discarded_in_trace() -> bool | None:
    stack = torch_private.traced_stack()
    return None if stack is None else _discards(stack)


def _stack() -> Iterator[tuple[CodeType, int]]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_code, frame.f_lasti
        frame = frame.f_back


def _discards(stack: Iterable[tuple[CodeType, int]]) -> bool:
    callee = None
    for code, offset in stack:
        if callee is None:
            callee = code if code.co_name == _REGISTER else None
            continue
        # Follow a returned tensor through the layer's own helper methods, but not out of the layer.
        is_helper = code.co_filename == callee.co_filename and code.co_varnames[:1] == ("self",)
        if callee.co_name != _REGISTER and (callee.co_name == "forward" or not is_helper):
            return False
        fate = _fate(code, offset)
        if fate != _RETURNED:
            return fate == _DROPPED
        callee = code
    return False


@functools.lru_cache(maxsize=4096)
def _fate(code: CodeType, call_offset: int) -> int:
    instructions = list(dis.get_instructions(code))
    following = next(i for i in instructions if i.offset > call_offset)
    while following.opname in ("JUMP_FORWARD", "EXTENDED_ARG", "NOP"):
        jumps = following.opname == "JUMP_FORWARD"
        target = following.argval if jumps else following.offset + 1
        following = next(i for i in instructions if i.offset >= target)
    if following.opname == "POP_TOP":
        return _DROPPED
    if following.opname == "RETURN_VALUE":
        return _RETURNED
    if following.opname.startswith("STORE_FAST"):
        read = {name for i in instructions if "LOAD_FAST" in i.opname for name in _loaded(i)}
        stored = following.argval[0] if isinstance(following.argval, tuple) else following.argval
        return _USED if stored in read else _DROPPED
    return _USED


def _loaded(instruction: dis.Instruction) -> tuple[str, ...]:
    """Python 3.13 fuses two instructions into one, with two names."""
    if not isinstance(instruction.argval, tuple):
        return (instruction.argval,)
    return instruction.argval[1:] if instruction.opname.startswith("STORE") else instruction.argval
