"""The arguments of one call of a module, under the names that selectors use."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from accessmix.engines import bytecode


class Signature(NamedTuple):
    """What is known of a module's `forward`. Traced code can't inspect it, so it is read before."""

    positional: tuple[str, ...] = ()
    named: tuple[str, ...] = ()
    """All parameters but `*args` and `**kwargs`, in order."""
    compares_identity: bool = False
    """Whether `forward` may ask if two of its arguments are the same object."""


UNKNOWN_SIGNATURE = Signature()

# The keys are weak, because a class made for one module, and so its methods, may hold that module.
_signatures: weakref.WeakKeyDictionary[Callable[..., object], Signature] = (
    weakref.WeakKeyDictionary()
)


def signature_of(module: nn.Module) -> Signature:
    forward = module.forward
    if inspect.ismethod(forward):
        signature = _of_method(getattr(forward.__func__, "__wrapped__", forward.__func__))
    else:
        signature = _read(forward, skip=0)
    if not signature.named:  # A wrapper on the instance often takes only *args and **kwargs.
        signature = _of_method(type(module).forward)
    if isinstance(module, nn.MultiheadAttention):
        # It asks `query is key` only to choose a faster way to the same numbers.
        signature = signature._replace(compares_identity=False)
    return signature


def _of_method(function: Callable[..., object]) -> Signature:
    if not inspect.isfunction(function):
        return _read(function, skip=1)
    if function not in _signatures:
        _signatures[function] = _read(function, skip=1)
    return _signatures[function]


def _read(function: Callable[..., object], skip: int) -> Signature:
    try:
        parameters = list(inspect.signature(function).parameters.values())[skip:]
    except (TypeError, ValueError):
        parameters = []
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    code = getattr(inspect.unwrap(function), "__code__", None)
    return Signature(
        tuple(p.name for p in named if p.kind != p.KEYWORD_ONLY),
        tuple(p.name for p in named),
        code is not None and bytecode.compares_identity(code),
    )


class ModuleCall:
    def __init__(
        self, signature: Signature, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        self.signature = signature
        self.args = args
        self.kwargs = kwargs

    def _positional_names(self) -> list[str]:
        parameters = self.signature.positional
        names = []
        for index in range(len(self.args)):
            # `forward(x, /, **more)` may get a keyword `x` as well, which then keeps that name.
            has_name = index < len(parameters) and parameters[index] not in self.kwargs
            name = parameters[index] if has_name else str(index)
            names.append("_" + name if name in self.kwargs else name)
        return names

    def inputs(self) -> dict[str, object]:
        """The arguments in the order of the signature, however they were passed."""
        inputs = {name: self.args[index] for index, name in enumerate(self._positional_names())}
        inputs.update({n: self.kwargs[n] for n in self.signature.named if n in self.kwargs})
        inputs.update(self.kwargs)
        return inputs

    def set_inputs(self, inputs: dict[str, object]) -> None:
        self.args = tuple([inputs[name] for name in self._positional_names()])
        self.kwargs = {name: inputs[name] for name in self.kwargs}
