"""`capture`: keep the values, and the gradients, at sites."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from types import TracebackType

import torch
from torch import Tensor, nn

from accessmix.core.gradients import GradientTap
from accessmix.core.scope import Scope
from accessmix.core.selectors import Selector, Sites, parse_required
from accessmix.core.state import NOTHING, Log, Record, here
from accessmix.core.stopping import Stopper
from accessmix.core.taps import Keep, Reduce, Route
from accessmix.core.torch_private import eager_only
from accessmix.core.tree import Tree
from accessmix.core.wiring import Request, Wiring
from accessmix.errors import AccessError, check_flag
from accessmix.recording import Recording, describe


class _OfModel(Recording):
    """Records that a scope collects from a model."""

    _model: nn.Module
    _log: Log | None = None
    _stopper: Stopper | None = None
    _records: dict[str, list[Record]]

    def _sites(self) -> Mapping[str, Sequence[object]]:
        if self._log is not None and self._log.pending is not NOTHING:
            self._log.drain()
        return self._records

    def _routes(self) -> list[Route]:
        sinks = [records[0].sink for records in self._records.values()]
        return [sink for sink in sinks if isinstance(sink, Route)]

    def _paths(self, selector: Selector) -> set[str]:
        matched = Tree(self._model).match(selector.path)
        return {route.path for route in self._routes() if id(route.module) in matched}

    def _usual_path(self, path: str) -> str:
        """A module that sits at two paths is recorded under one."""
        segments = tuple(path.split(".")) if path else ()
        if "*" in path or "" in segments:
            return path
        return min(self._paths(Selector(path, segments, "", ())), default=path)


class Gradients(_OfModel):
    """The gradient at each site of a capture, read as its values are."""

    def __init__(self, model: nn.Module, keep: Keep) -> None:
        self._model = model
        self._keep = keep
        self._records = {}
        self._arrived: dict[tuple[int, str], Record] = {}  # By ticket and key.

    def deliver(self, site: str, record: Record) -> None:
        if self._stopper is None or not self._stopper.done:
            record.tensor = int(record.tensor)
            self._records.setdefault(site, []).append(record)

    def arrive(self, route: Route, key: str, ticket: int, gradient: Tensor) -> None:
        new = self._keep.record(route, key, gradient)
        old = self._arrived.setdefault((ticket, key), new)
        if old is new:
            return
        if self._keep.reduce is None:
            old.tensor = old.read("") + new.read("")
        else:
            old.extra = (
                "backward reached it twice, and a sum of reduced gradients is not the reduced sum. "
                "Leave out reduce, or open one capture for each backward pass"
            )

    def _read(self, site: str, call: int) -> Tensor:
        record = self._records[site][call]
        arrived = self._arrived.get((record.tensor, record.key))
        if arrived is not None and arrived.extra is None:
            return arrived.read(site)
        reason = (arrived or record).extra or (
            "backward has not run yet, the loss doesn't depend on this tensor, or "
            "autograd.grad was asked only for tensors after it"
        )
        which = f" in call {call}" if len(self._records[site]) > 1 else ""
        raise AccessError(f"There is no gradient at {site!r}{which}: {reason}.")

    def _summary(self, site: str) -> str:
        record = self._records[site][0]
        arrived = self._arrived.get((record.tensor, record.key))
        return describe(arrived.tensor.shape, arrived.tensor.dtype) if arrived else "not arrived"


class _KeepGradient(GradientTap):
    def __init__(self, gradients: Gradients) -> None:
        self._gradients = weakref.ref(gradients)
        self.report_to(gradients)
        self.keeps_graph = True

    def on_gradient(self, route: Route, key: str, ticket: int, gradient: Tensor) -> None:
        if (gradients := self._gradients()) is not None:
            gradients.arrive(route, key, ticket, gradient)


class Capture(Scope, _OfModel):
    """What `capture` returns: a scope, and a mapping from site to tensor."""

    def __init__(
        self,
        model: nn.Module,
        selectors: list[Selector],
        keep: tuple[bool, bool, bool, Reduce | None],
        grad: bool,
        stop: bool,
        strict: bool,
    ) -> None:
        super().__init__(model, strict)
        self._selectors = selectors
        self._keep = keep
        self._records = {}
        detach, to_cpu, _, reduce = keep
        self._gradients = Gradients(model, Keep(detach, to_cpu, True, reduce)) if grad else None
        self._stops = stop
        self._in_with = False

    @property
    def grad(self) -> Gradients:
        """The gradients, summed over backward passes as `.grad` is."""
        if self._gradients is None:
            raise AccessError("This capture keeps no gradients. Pass grad=True to capture.")
        return self._gradients

    def _wire(self, wiring: Wiring) -> list[Request]:
        if self._stops and not self._in_with:
            raise AccessError("stop=True needs a `with` statement, as it ends that block.")
        requests = wiring.add(Keep(*self._keep).report_to(self), self._selectors)
        self._stopper = Stopper(wiring, requests) if self._stops else None
        if self._gradients is not None:
            wiring.add(_KeepGradient(self._gradients), self._selectors)
            self._gradients._log, self._gradients._stopper = here.state.log, self._stopper
        return requests

    def deliver(self, site: str, record: Record) -> None:
        if self._stopper is not None:
            if self._stopper.done:  # A pass that can't be cut runs on, and adds nothing.
                return
            self._stopper.deliver(site, record)
        self._records.setdefault(site, []).append(record)

    def _finish(self) -> None:
        self._in_with = False
        if self._stopper is not None:
            self._stopper.cancel()

    def _read(self, site: str, call: int) -> Tensor:
        return self._records[site][call].read(site)

    def _summary(self, site: str) -> str:
        tensor = self._records[site][0].tensor
        shape = [] if tensor.is_nested and tensor.layout == torch.strided else tensor.shape
        return describe(shape, tensor.dtype)

    @eager_only
    def __enter__(self) -> Capture:
        self._in_with = True
        return self.open()

    @eager_only
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        super().__exit__(kind, error, traceback)
        if self._stopper is None or error is not self._stopper.stop:
            return False
        error.__traceback__ = None  # Its frames hold the activations.
        return True


@eager_only
def capture(
    model: nn.Module,
    *sites: Sites,
    detach: bool = False,
    convert_to_cpu: bool = False,
    copy: bool = True,
    reduce: Reduce | None = None,
    grad: bool = False,
    stop: bool = False,
    strict: bool = True,
) -> Capture:
    """Keep the tensors at `sites` while the scope is open.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> with am.capture(model, "1", "2:input", grad=True) as run:
    ...     out = model(torch.ones(3, 4))
    >>> out.sum().backward()
    >>> run["1"].shape, run.grad["1"].shape
    (torch.Size([3, 8]), torch.Size([3, 8]))

    Args:
        detach: Keep no graph.
        convert_to_cpu: Move what is kept to the CPU.
        copy: If off, keep the model's own tensor; reading it raises if it has changed since.
        reduce: A function of the tensor, and of its gradient. Only the result is kept.
        grad: Also keep the gradient at each site, in `.grad`.
        stop: End the forward pass, and the `with` block, once every site has fired.
        strict: Raise, when the scope ends, for a selector that yielded nothing.
    """
    flags = {"detach": detach, "convert_to_cpu": convert_to_cpu, "copy": copy}
    for name, flag in {**flags, "grad": grad, "stop": stop, "strict": strict}.items():
        check_flag(flag, name)
    if reduce is not None and not callable(reduce):
        raise AccessError(f"reduce must be a function of a tensor, not {reduce!r}.")
    keep = (detach, convert_to_cpu, copy, reduce)
    return Capture(model, parse_required(sites), keep, grad, stop, strict)
