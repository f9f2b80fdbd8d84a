"""Where `attach` keeps its heads: in the model's `parameters()`, and in its `state_dict()`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from torch import Tensor, nn

from accessmix import torch_private
from accessmix.core.sites.tree import ATTACHED_CHILD, Tree, only_holds_modules
from accessmix.errors import AccessError
from accessmix.pickling import Pickled, upgrades
from accessmix.training import devices
from accessmix.training.step import state
from accessmix.training.step.step import Step
from accessmix.training.terms.bound_term import BoundTerms

COUNT = "step/count"
"""The key of the number of steps. Checkpoints store it: never change it."""
_WAYS_TO_CHILDREN = {"children", "named_children", "_modules"}


class AttachedTerms(
    Pickled, BoundTerms, torch_private.FollowsConversions, torch_private.KeepsOwnEntries
):
    """A child of the model, with the terms' heads and state.

    In a copy of the model it has the same parameters and keys, but belongs to no step.
    """

    optional_entries = state.WEIGHT

    def __init__(self) -> None:
        super().__init__()
        self.owning_step: Step | None = None
        self.copied_entries: dict[str, Tensor] = {}
        self.is_hidden = False
        """Whether the model's `state_dict()` is the plain model's for now."""
        self._absent_prefix: str | None = None
        self.register_load_state_dict_post_hook(AttachedTerms._after_load)  # type: ignore[no-untyped-call]

    def state_entries(self) -> dict[str, Tensor]:
        if self.owning_step is None:
            return self.copied_entries
        return {
            COUNT: self.owning_step.count,
            **state.entries_of(self.owning_step.parts_with_state()),
        }

    def has_any_shape(self, key: str) -> bool:
        return super().has_any_shape(key) or key.startswith(state.AVERAGE)

    def saved_entries(self) -> dict[str, Tensor]:
        has_state = self.owning_step is None or self.owning_step.has_state()
        return self.state_entries() if has_state and not self.is_hidden else {}

    def load_entries(self, entries: dict[str, Tensor]) -> None:
        if self.owning_step is None:
            self.copied_entries = {
                k: entries.get(k, t).clone() for k, t in self.state_entries().items()
            }
        elif entries:
            self.owning_step.load_entries(entries)
            self.owning_step.set_count(int(entries.get(COUNT, self.owning_step.count)))
            self.owning_step.after_load()

    def state_dict(self, *args: Any, destination: Any = None, **kwargs: Any) -> Any:
        """Fill a parent's `destination` with all state, or else return the heads alone."""
        if destination is None:
            own = super().state_dict(*args, **kwargs)
            return type(own)((key, tensor) for key, tensor in own.items() if "." in key)
        return (
            destination
            if self.is_hidden
            else super().state_dict(*args, destination=destination, **kwargs)
        )

    def before_load(self, keys: list[str], prefix: str) -> bool:
        """Whether entries are expected. A plain model's checkpoint has none, and loads strictly."""
        self._absent_prefix = None if keys or not prefix else prefix
        if (
            self._absent_prefix
            and self.owning_step is not None
            and not (self.owning_step.was_loaded or self.is_hidden)
        ):
            for average in self.owning_step.evaluator.teachers.averages().values():
                average.start_again()
        return bool(keys and (prefix or any("." not in key for key in keys)))

    def _after_load(self, keys: Any) -> None:
        if (prefix := self._absent_prefix) is not None:
            keys.missing_keys[:] = [key for key in keys.missing_keys if not key.startswith(prefix)]

    @contextlib.contextmanager
    def left_out_of_state_dict(self) -> Iterator[None]:
        was_hidden, self.is_hidden = self.is_hidden, True
        try:
            yield
        finally:
            self.is_hidden = was_hidden

    def conversion_of_own(self, function: devices.Conversion) -> devices.Conversion:
        # Accelerate moves a model to the meta device, and then loads the plain model's weights.
        return devices.keeping_values(function)

    @contextlib.contextmanager
    def converting(self, function: devices.Conversion, recurse: bool) -> Iterator[None]:
        if recurse and self.owning_step is not None:
            self.owning_step.evaluator.follow(function)
        yield

    def __getstate__(self) -> dict[str, Any]:
        terms = {
            n: dict(torch_private.children(t)) for n, t in torch_private.children(self).items() if t
        }
        with_parameters = {
            n: {k: m for k, m in own.items() if m is not None} for n, own in terms.items()
        }
        return {
            "modules": with_parameters,
            "entries": self.saved_entries(),
            "training": self.training,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrades["AttachedTerms"](state)
        AttachedTerms.__init__(self)
        self.training, self.copied_entries = state["training"], state["entries"]
        for name, modules in state["modules"].items():
            is_whole = isinstance(modules, nn.Module)
            torch_private.children(self)[name] = modules if is_whole else nn.ModuleDict(modules)

    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        raise AccessError(
            "The model has called the heads of am.attach as if they were one of its layers, as it "
            "runs all of its children. Use WithAuxLosses for this model."
        )


class PlainSave(Pickled):
    """A model's `save_pretrained` that writes no head and no state of the terms."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is not None:
            kwargs["state_dict"] = without_terms(kwargs["state_dict"])
        with contextlib.ExitStack() as stack:
            for module in self.model.modules():
                if isinstance(module, AttachedTerms):
                    stack.enter_context(module.left_out_of_state_dict())
            return type(self.model).save_pretrained(self.model, *args, **kwargs)  # type: ignore[attr-defined]


def without_terms(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    return {k: each for k, each in state_dict.items() if ATTACHED_CHILD not in k.split(".")}


def _runs_all_children(module: nn.Module) -> bool:
    if isinstance(module, nn.Sequential) or only_holds_modules(module):
        return True
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and not _WAYS_TO_CHILDREN.isdisjoint(code.co_names)


def way_to_host(root: nn.Module) -> list[nn.Module]:
    """The modules from the root down to the nearest one that doesn't mind a further child."""
    if any(ATTACHED_CHILD in torch_private.children(module) for module in root.modules()):
        raise AccessError(
            "Terms are attached to this model already. Call remove() on what attach or "
            "add_aux_losses returned, or give all terms to one call. If an AuxLossesCallback has "
            "attached them, give that same callback to the next trainer."
        )
    ways = [[root]]
    for way in ways:
        if not _runs_all_children(way[-1]):
            return way
        ways += [[*way, Tree(child).root] for child in reversed(list(way[-1].children()))]
    raise AccessError("The model is an empty container, so it has nothing to put a loss on.")
