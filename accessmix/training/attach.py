"""`attach`: auxiliary losses on a model that stays itself."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from accessmix.core.compat import torch_private, zero
from accessmix.core.compat.module_classes import inside_engine, is_fully_sharded
from accessmix.core.compat.tensors import is_dtensor
from accessmix.core.sites.tree import ATTACHED_CHILD, Tree
from accessmix.errors import AccessError, check_count, check_number, listed, warn
from accessmix.training import adapters, sizing, state_file, synchronised
from accessmix.training.attached_terms import AttachedTerms, way_to_host
from accessmix.training.collection import Collection, Context, Setting
from accessmix.training.controls import Controls
from accessmix.training.evaluator import Evaluator, bind
from accessmix.training.optimised import OptimiserCheck
from accessmix.training.passes import CallRules
from accessmix.training.saved_state import SavedState
from accessmix.training.term import Count, Given
from accessmix.training.term_config import read_terms


def attach(
    model: nn.Module,
    terms: Mapping[str, Any] | None,
    teacher: Any = None,
    *,
    main_weight: float = 1.0,
    main_count: Count | None = None,
    measure_gradients: bool = False,
) -> Attachment:
    """Put auxiliary losses on `model`, whose class, output and `state_dict()` stay as they are.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> deep = am.Term("1", F.cross_entropy, head=nn.Linear(8, 2), inputs=["target"])
    >>> aux = am.attach(model, {"deep": deep})
    >>> x, y = torch.ones(3, 4), torch.tensor([0, 1, 0])
    >>> with aux.collect(target=y) as losses:
    ...     out = model(x)
    >>> losses.combine(F.cross_entropy(out, y)).backward()

    The heads join `model.parameters()`, so attach before you build the optimiser or apply DDP or
    FSDP, and after PEFT. The arguments are those of `WithAuxLosses`.
    """
    return Attachment(model, terms, teacher, main_weight, main_count, measure_gradients)


class Attachment(Controls):
    """What `attach` returns. It is a `Stateful` for distributed checkpoints."""

    def __init__(
        self,
        model: nn.Module,
        terms: Mapping[str, Any] | None,
        teacher: Any,
        main_weight: float,
        main_count: Count | None,
        measure_gradients: bool,
    ) -> None:
        with_wrappers = Tree(model)
        tree = Tree(inside_engine(with_wrappers.root))
        root, self.terms = tree.root, AttachedTerms()
        self._way = way_to_host(root)
        bind(read_terms(terms), root, self.terms, adapters.base_path(tree))
        synchronised.check_wrappers_inside(with_wrappers, self.terms, synchronised.ATTACH_FIRST)
        self._was_sharded = any(map(is_fully_sharded, self._way))
        main_weight = check_number(main_weight, "main_weight")
        self._evaluator = Evaluator(
            {"model": root},
            "model",
            self.terms,
            teacher,
            main_weight,
            main_count,
            measure_gradients,
        )
        self._evaluator.share_registry()
        self._step = torch.zeros((), dtype=torch.int64, device="cpu")
        self._rules = CallRules()
        self._precision: Context = contextlib.nullcontext
        self._is_attached = True
        self._on_removal: list[Callable[[], object]] = []
        """What undoes the changes that were made elsewhere, as to a trainer."""
        self._blocks_in_step = 0
        self._optimisers = OptimiserCheck(root, self.terms)
        self._on_removal.append(self._optimisers.stop)
        self.terms.on_conversion = weakref.WeakMethod(self._evaluator.follow)
        torch_private.children(self._way[-1])[ATTACHED_CHILD] = self.terms

    @property
    def teacher(self) -> nn.Module | dict[str, nn.Module] | None:
        return self._evaluator.teachers.models()

    @teacher.setter
    def teacher(self, teacher: Any) -> None:
        self._evaluator.set_teacher(teacher)
        self._evaluator.share_registry()

    @property
    def main_weight(self) -> float | Tensor:
        return self._evaluator.main_weight

    @main_weight.setter
    def main_weight(self, weight: float | Tensor) -> None:
        is_tensor = isinstance(weight, Tensor)
        self._evaluator.main_weight = weight if is_tensor else check_number(weight, "main_weight")

    @property
    def step(self) -> int:
        """What the schedules see: the number of optimiser steps so far."""
        return int(self._step)

    def set_step(self, step: int) -> None:
        self._step = torch.tensor(check_count(step, "step"), device="cpu")
        self._evaluator.note_step(self._step)

    def collect(self, /, **given: Any) -> Collection:
        """A block in which the model runs. The keywords are what the terms' `inputs` name."""
        return self._collect(self._evaluator.names(self._evaluator.net.training), given)

    def _collect(self, names: list[str], given: Given) -> Collection:
        evaluator = self._evaluator
        if not self._is_attached:
            raise AccessError("These terms have been removed from the model. Attach them again.")
        if torch.is_grad_enabled():
            self._check_training(names)
            self._blocks_in_step += 1
            evaluator.remind(schedules_wait=True)
        setting = Setting(evaluator, self._way, self._step, self._rules, self._precision)
        return Collection(setting, names, given)

    def _check_training(self, names: list[str]) -> None:
        if self._was_sharded:
            synchronised.refuse_loose_heads(self.terms, "fully_shard", synchronised.ATTACH_FIRST)
        synchronised.check_under_zero(self._evaluator.net, self.terms, synchronised.ATTACH_FIRST)
        self._optimisers.before_pass()
        if left_out := [name for name in self._evaluator.names(training=True) if name not in names]:
            warn(
                f"The model runs with gradients but is in eval mode, so the training_only terms "
                f"{listed(left_out)} are left out. Call model.train()."
            )

    def after_optimizer_step(self) -> None:
        """Advance the schedules, move the averages, adjust the shares, start the next batch."""
        evaluator, blocks = self._evaluator, self._blocks_in_step
        self._blocks_in_step = 0
        if blocks > 1 and not evaluator.counting.has_begun:
            warn(
                "Several micro-batches made one step, and counted alike, whatever their sizes. "
                "Call aux.begin_step(batches) before the first of them."
            )
        evaluator.after_optimizer_step(self._step)
        self.set_step(self.step + 1)

    def materialize(self, *args: Any, aux_inputs: Given | None = None, **kwargs: Any) -> Self:
        """Make and size every head from one call of the model, and leave the model as it was.

        Call it before you build the optimiser, wrap the model or load a checkpoint.
        """
        # The model is put back as it was afterwards, and the new heads must not be.
        with self._without_heads(), zero.runnable(self._evaluator.net):
            sizing.materialize(self._evaluator, args, kwargs, aux_inputs or {})
        return self

    @contextlib.contextmanager
    def _without_heads(self) -> Iterator[None]:
        host = torch_private.children(self._way[-1])
        terms = host.pop(ATTACHED_CHILD, None)
        try:
            yield
        finally:
            if terms is not None:
                host[ATTACHED_CHILD] = terms

    def _as_module(self) -> nn.Module:
        """All that is saved, under the keys that `WithAuxLosses` has for it."""
        terms, module = nn.Module(), nn.Module()
        torch_private.children(terms).update(torch_private.children(self.terms))
        module.terms, module.state = terms, SavedState(self._evaluator.parts_with_state())
        module.register_buffer("step", self._step.clone())
        return module

    def state_dict(self) -> dict[str, Any]:
        """The heads, the step, the shares, and the teachers that are moving averages.

        Under ZeRO-3 it gathers the heads, so call it on all ranks.
        """
        state = self._as_module().state_dict(keep_vars=True)
        for key, tensor in state.items():
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
                state[key] = zero.whole(tensor)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Whole tensors are sharded as the heads are, so call it on all ranks."""
        module = self._as_module()
        own = module.state_dict(keep_vars=True)
        state = {key: _placed_as(own.get(key), tensor) for key, tensor in state_dict.items()}
        for key in [key for key in own if key in state and _belongs_to_zero(own[key])]:
            if state[key].shape == zero.shape_of(own[key]):
                zero.overwrite(own[key], state[key])
                state[key] = own[key].detach()
        result = module.load_state_dict(state, strict)
        self.set_step(int(module.get_buffer("step")))
        self.terms.was_loaded = True
        return result

    def save(self, path: str | os.PathLike[str], write: bool = True) -> None:
        """Write `state_dict()` as safetensors. If the heads are sharded, call it on all ranks, with
        `write=False` on those that only give their shards.
        """
        state_file.save(self.state_dict(), path, write)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Read what `save` wrote."""
        try:
            self.load_state_dict(state_file.load(path))
        except AccessError:
            raise
        except RuntimeError as error:
            raise AccessError(
                f"{os.fspath(path)!r} was saved with other terms or teachers than these. {error}"
            ) from error

    def remove(self) -> None:
        """Take the heads out of the model. They stay in `terms`. Removing twice does nothing."""
        if self._is_attached:
            self._is_attached = False
            while self._on_removal:
                self._on_removal.pop()()
            del torch_private.children(self._way[-1])[ATTACHED_CHILD]


def _belongs_to_zero(own: Any) -> bool:
    return zero.is_partitioned(own) or zero.is_trained_by_zero(own)


def _placed_as(own: Any, tensor: Any) -> Any:
    if own is None or not is_dtensor(own) or is_dtensor(tensor) or own.shape != tensor.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, own.device_mesh, own.placements, src_data_rank=None)
