"""`Connection`: terms that are attached to a model. It is what a trainer's integration works with.

Users get an `Attachment`, which is a front on it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accessmix import torch_private
from accessmix.core.sites.tree import ATTACHED_CHILD, Tree
from accessmix.engines import sharding
from accessmix.engines.module_classes import inside_engine
from accessmix.errors import AccessError, listed
from accessmix.model import adapters
from accessmix.training.attached import rehearsal
from accessmix.training.attached.child import AttachedTerms, PlainSave, way_to_host
from accessmix.training.attached.passes import BlockContext, Collection, Context
from accessmix.training.parallel import wrappers
from accessmix.training.step.logs import RunningMeans
from accessmix.training.step.state import SavedState
from accessmix.training.step.step import Step
from accessmix.training.terms import evaluator
from accessmix.training.terms.config import read_terms
from accessmix.training.terms.evaluator import Evaluator, bind
from accessmix.training.terms.term import Batch


class Connection:
    def __init__(
        self,
        model: nn.Module,
        terms: Mapping[str, Any] | None,
        teacher: Any,
        *args: Any,
        **options: Any,
    ) -> None:
        """Attach `terms` to `model`. The further arguments are those of `Step`."""
        with_wrappers = Tree(model)
        tree = Tree(inside_engine(with_wrappers.root))
        self.model, self.terms = tree.root, AttachedTerms()
        self._way = way_to_host(self.model)
        bind(read_terms(terms, self.model), self.model, self.terms, adapters.base_path(tree))
        wrappers.check_wrappers_inside(with_wrappers, self.terms, wrappers.ATTACH_FIRST)
        self._was_sharded = any(map(sharding.is_sharded, self._way))
        self.evaluator = Evaluator({"model": self.model}, "model", self.terms, teacher)
        self.step = self.terms.owning_step = Step(self.evaluator, *args, **options)
        self.call_comes_first = False
        """Whether an argument of the model's call replaces the batch's key of its name."""
        self.precision: Context = contextlib.nullcontext
        """The trainer's autocast."""
        self.labels_of: rehearsal.LabelsOf | None = None
        """A trainer's way to the labels of a call's tokens, if neither call nor batch has any."""
        self.stand_in = rehearsal.stand_in(tree)
        self.is_attached = True
        self.on_removal: list[Callable[[], object]] = []
        """Functions that undo the changes that were made elsewhere, as to a trainer."""
        self._trained = [name for name, p in self.terms.named_parameters() if p.requires_grad]
        torch_private.children(self._way[-1])[ATTACHED_CHILD] = self.terms
        for module in [each for each in self._way if hasattr(type(each), "save_pretrained")]:
            vars(module)["save_pretrained"] = PlainSave(module)

    def collect(
        self,
        given: Batch,
        names: list[str] | None = None,
        logs: RunningMeans | None = None,
        is_piecewise: bool = False,
    ) -> Collection:
        """A block for the terms of the model's mode, or for a trainer's `names` and `logs`."""
        if not self.is_attached:
            raise AccessError("These terms have been removed from the model. Attach them again.")
        trains = torch.is_grad_enabled()
        if trains:
            self._check_heads()
        if trains and names is None and not (self.model.training or self.terms.mode_was_chosen):
            self.step.refuse_eval_mode()
        self.step.before_pass(trains)
        setting = BlockContext(
            self.step,
            [*self._way, self.terms],
            self.call_comes_first,
            self.precision,
            None if logs is None else logs.metrics,
            self.stand_in,
            self.labels_of,
            is_piecewise,
        )
        return Collection(
            setting, self.step.names(self.model.training) if names is None else names, given
        )

    def _check_heads(self) -> None:
        wrappers.check_attached(self.model, self.terms, self._was_sharded)
        now = dict(self.terms.named_parameters()) if self._trained else {}
        if frozen := [
            name for name in self._trained if name in now and not now[name].requires_grad
        ]:
            raise AccessError(
                f"The heads' parameters {listed(frozen)} were frozen after they were attached, so "
                "they would never learn. Attach after get_peft_model, and after you freeze the "
                "model. To keep a head as it is, freeze it before you attach it."
            )
        self._trained = []

    def names_for_evaluation(self, batch: Batch, further: Container[str] = ()) -> list[str]:
        """The eval-mode terms whose inputs `batch` has. Data for prediction has no labels."""
        needs = {
            n: self.evaluator.selection.given_keys(n, required=True) for n in self.step.names(False)
        }
        return [
            name
            for name, keys in needs.items()
            if all(batch.get(key) is not None or key in further for key in keys)
        ]

    def has_unsized_heads(self) -> bool:
        terms = [self.evaluator.term(name) for name in self.evaluator.all_names()]
        tensors = [*self.terms.parameters(), *self.terms.buffers()]
        has_no_copies = any(each.term.per_site and not each.heads for each in terms)
        return has_no_copies or any(map(nn.parameter.is_lazy, tensors))

    def materialize(self, args: tuple[Any, ...], kwargs: dict[str, Any], given: Batch) -> None:
        # The model is put back as it was afterwards, and the new heads must not be.
        with self.without_heads(), sharding.runnable(self.model):
            evaluator.materialize(self.evaluator, args, kwargs, given)

    def predict(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], given: Batch
    ) -> dict[str, Any]:
        with self.precision():
            run_heads = evaluator.predict(self.evaluator, args, kwargs, given)
            return sharding.with_parameters_of([*self._way, self.terms], run_heads)

    @contextlib.contextmanager
    def without_heads(self) -> Iterator[None]:
        host = torch_private.children(self._way[-1])
        terms = host.pop(ATTACHED_CHILD, None)
        try:
            yield
        finally:
            if terms is not None:
                host[ATTACHED_CHILD] = terms

    def _as_module(self) -> nn.Module:
        """A module with all that is saved, under the keys that `WithAuxLosses` has for it."""
        terms, module = nn.Module(), nn.Module()
        torch_private.children(terms).update(torch_private.children(self.terms))
        module.terms, module.state = terms, SavedState(self.step, has_all_keys=True)
        module.register_buffer("step", self.step.count.clone())
        return module

    def state_dict(self) -> dict[str, Any]:
        state = self._as_module().state_dict(keep_vars=True)
        for key, tensor in state.items():
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
                state[key] = sharding.filled(tensor)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        module = self._as_module()
        own = module.state_dict(keep_vars=True)
        state = {key: sharding.loadable(own.get(key), each) for key, each in state_dict.items()}
        result = module.load_state_dict(state, strict)
        self.step.set_count(int(module.get_buffer("step")))
        return result

    def remove(self) -> None:
        if self.is_attached:
            self.is_attached = False
            while self.on_removal:
                self.on_removal.pop()()
            self.step.stop_following()
            take_out(self.model)


def take_out(model: nn.Module) -> None:
    for module in list(model.modules()):
        torch_private.children(module).pop(ATTACHED_CHILD, None)
        if isinstance(vars(module).get("save_pretrained"), PlainSave):
            del vars(module)["save_pretrained"]
