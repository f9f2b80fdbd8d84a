"""`LiveTeacher`: a teacher that is a model, which runs in each pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from accessmix import torch_private
from accessmix.capture.collector import Collector, Kwargs, SiteTensors
from accessmix.core.module_call import signature_of
from accessmix.core.sites.kinds import OUTPUT
from accessmix.core.sites.selectors import Selector
from accessmix.core.sites.tree import Tree, bare_model
from accessmix.core.state import here
from accessmix.engines import sharding
from accessmix.errors import AccessError, listed
from accessmix.losses.chunks import LazyLogits
from accessmix.model import adapters, logits
from accessmix.model.logit_sites import LogitSites, constant_logits
from accessmix.model.positions import MASK, Tokens, documents_of
from accessmix.model.survey import LanguageModel, Survey
from accessmix.model.towers import cache_of
from accessmix.training import devices
from accessmix.training.parallel import meshes
from accessmix.training.parallel.teachers import able_to_stop
from accessmix.training.teachers.arguments import Arguments
from accessmix.training.teachers.moving_average import MovingAverage, copy_of
from accessmix.training.teachers.teacher import Teacher, View
from accessmix.training.terms import heads
from accessmix.training.terms.term import Batch

T = TypeVar("T")


class LiveTeacher:
    def __init__(self, options: Teacher, student: nn.Module) -> None:
        self.options = options
        root = bare_model(student)
        model = root if options.model is None else options.model
        self.is_student = bare_model(model) is root
        self.average: MovingAverage | None = None
        if options.ema is not None:
            model = copy_of(root) if self.is_student else model
            self.average = MovingAverage(model, root, options, is_copy=self.is_student)
            self.is_student = False
        elif options.adapters is not True:
            model = bare_model(model)  # A call of DDP would take this pass for the student's.
            _check_adapters(model, options.adapters)
        elif self.is_student and not isinstance(options, View):
            raise AccessError(
                "The teacher is the model itself. To learn from one of the model's own sites, "
                "use the input {'site': selector, 'detach': True}; to learn from its past, "
                "am.Teacher(ema=0.999); from the model under its adapters, "
                "am.Teacher(adapters=False); from a second pass, am.View()."
            )
        self.collector = Collector({"model": model}, "model", [], detach=True)
        self.survey = Survey(model)
        self.logit_sites = LogitSites(self.survey, self.collector.add_like)
        self._unread: list[str] = []
        """The modules that may be the teacher's output layer, and haven't been looked at."""
        base = model.get_base_model() if adapters.is_peft_model(model) else model  # type: ignore[operator]
        named = signature_of(bare_model(base)).named
        self._has_cache = "use_cache" in named or hasattr(base, "can_generate")
        self._reads_across = logits.is_transformers_model(base) and "position_ids" not in named
        """Whether it can't be told where a packed document ends."""
        backbone = logits.backbone_of(base) if "logits_to_keep" in named else None
        self._backbone = set() if backbone is None else set(map(id, backbone.modules()))
        self._has_encoder = getattr(getattr(base, "config", None), "is_encoder_decoder", False)
        self._in_backbone: set[int] = set()
        """The positions of the selectors that need nothing of what comes after the backbone."""

    @property
    def model(self) -> nn.Module:
        return self.collector.model

    def _select(self, selector: Selector) -> tuple[Selector, list[tuple[str, nn.Module]]]:
        (inside,) = adapters.in_base_model(self.survey.tree, [selector])
        return inside, list(self.survey.tree.select(inside).values())

    def add_selector(self, selector: Selector, with_gaps: bool, optional: bool) -> int:
        inside, found = self._select(selector)
        self._unread += [path for path, _ in found if inside.kind is OUTPUT and not inside.pattern]
        (position,) = self.collector.add_selectors([inside], with_gaps, optional)
        self.logit_sites.note(inside, position)
        if all(id(module) in self._backbone for _, module in found):
            self._in_backbone.add(position)
        return position

    def modules_at(self, selector: Selector) -> list[nn.Module]:
        return [module for _, module in self._select(selector)[1]]

    def paths_of_head(self, selector: Selector) -> list[tuple[str, ...]]:
        if self.is_student:
            raise AccessError("a teacher that is the model itself has no heads. Give the path.")
        paths = heads.paths_of_head(Tree(self.model), [selector])
        self._unread.append(".".join(paths[-1]))
        return paths

    def read_model(self, may_wait: bool) -> None:
        """Make the probes that the selectors need. With `may_wait`, only those that can be made."""
        is_unread = self._unread or self.logit_sites.has_unread()
        if is_unread and not (may_wait and not self.survey.can_probe()):
            self.logit_sites.read_model()
            while self._unread:
                self.survey.read_if_output_layer(self._unread[-1])
                self._unread.pop()
        self.logit_sites.before_pass()

    @torch_private.no_graph_of_its_own
    def run(
        self, arguments: Arguments, given: Batch, chosen: tuple[int, ...], stop: bool
    ) -> dict[int, dict[str, list[Any]]]:
        """The teacher's sites at the `chosen` selectors. Its logits are lazy."""
        return self._as_teacher(self._collect, self.prepared(arguments, chosen), chosen, stop)

    @torch_private.no_graph_of_its_own
    def prepared(self, arguments: Arguments, chosen: tuple[int, ...]) -> Arguments:
        """`arguments`, so that the model keeps documents apart and makes no logits in vain."""
        args, kwargs = arguments
        if self._reads_across and kwargs.get(MASK) is None and "position_ids" in kwargs:
            _refuse_packed(kwargs["position_ids"], self.model)
        if self._has_cache and "position_ids" in kwargs and cache_of(kwargs) is None:
            # With a cache, transformers lets the documents of a packed row see each other.
            kwargs = {**kwargs, "use_cache": False}
        served = self.logit_sites.served
        if self._backbone and all([p in served or p in self._in_backbone for p in chosen]):
            kwargs = self._with_few_logits(kwargs)
        return Arguments(args, kwargs)

    def _with_few_logits(self, kwargs: Kwargs) -> Kwargs:
        """A teacher in an engine, or in compiled code, can't stop before its output layer."""
        if self._has_encoder:
            return kwargs  # Its decoder's inputs are made from the labels.
        own = {key: value for key, value in kwargs.items() if key not in ("labels", "shift_labels")}
        return {**own, "logits_to_keep": 1}

    @torch_private.no_graph_of_its_own
    def _as_teacher(self, function: Callable[..., T], *args: object) -> T:
        trains = self.options.mode == "train"
        if self.options.adapters is True:
            return in_mode(self.model, trains, function, *args)
        # Edits and captures that are open on the student are not meant for its teacher.
        state = here.state
        was_paused, state.paused = state.paused, state.paused or self.is_student
        try:
            with adapters.switched(self.model, self.options.adapters or None):
                return in_mode(self.model, trains, function, *args)
        finally:
            state.paused = was_paused

    @torch_private.no_graph_of_its_own
    def _collect(
        self, arguments: Arguments, chosen: tuple[int, ...], stop: bool
    ) -> dict[int, dict[str, list[Any]]]:
        positions = self.logit_sites.at(chosen)
        stops_shards = stop and not self.is_student and sharding.is_sharded(self.model)
        with torch.no_grad(), sharding.runnable(self.model):
            with able_to_stop(self.model) if stops_shards else contextlib.nullcontext():
                found = self.collector(*arguments, positions, stop).by_selector
            return {p: self._with_logits(p, found[positions[i]]) for i, p in enumerate(chosen)}

    def _with_logits(self, position: int, sites: SiteTensors) -> dict[str, list[Any]]:
        served = self.logit_sites.served.get(position)
        if served is None:
            return heads.with_final_logits(sites, self.survey.output_layers, self.model)
        calls = [each for tensors in sites.values() for each in tensors]
        return {served.site: [self._logits(served.model, hidden) for hidden in calls]}

    def _logits(self, model: LanguageModel, hidden: Tensor) -> LazyLogits:
        lazy = constant_logits(self.model, model, hidden, heads.call_fitted)
        layer = lazy.layer
        if layer is None:
            return lazy
        return lazy._replace(layer=lambda rows: self._as_teacher(layer, rows))


def _check_adapters(model: nn.Module, chosen: bool | str) -> None:
    names = list(adapters.configs_of(model))
    if not names:
        raise AccessError(
            f"adapters={chosen!r} needs a PEFT model, or one that has had add_adapter. This "
            f"{type(model).__name__} has no adapter, so add it before the terms."
        )
    if chosen is False:
        adapters.refuse_changed_base(model)
    elif chosen not in names:
        raise AccessError(
            f"adapters must be true, false or an adapter's name ({listed(names)}), not {chosen!r}."
        )


@torch_private.eager_only
def _refuse_packed(position_ids: object, teacher: nn.Module) -> None:
    documents = documents_of(Tokens(position_ids=position_ids))
    if documents is not None and (documents[:, 0] != documents[:, -1]).any():
        raise AccessError(
            f"A {type(teacher).__name__} takes no position_ids, so it would read across the "
            "documents of a packed row. Pad the batches, or store it with am.dump_teacher."
        )


@torch_private.no_graph_of_its_own
def in_eval_mode(model: nn.Module, function: Callable[..., T], *args: object) -> T:
    """Call `function` with `model` in eval mode, which the student's modules must not keep."""
    training = [module for module in devices.modules_of(model) if module.training]
    try:
        for module in training:
            module.training = False
        return function(*args)
    finally:
        for module in training:
            module.training = True


@torch_private.no_graph_of_its_own
def in_mode(model: nn.Module, trains: bool, function: Callable[..., T], *args: object) -> T:
    """Call `function` with `model` in eval mode, or in train mode on copies of its buffers."""
    if not trains:
        return in_eval_mode(model, function, *args)
    modules = list(devices.modules_of(model))
    before = [(each.training, dict(torch_private.own_buffers(each))) for each in modules]
    try:
        for module in modules:
            module.training, buffers = True, torch_private.own_buffers(module)
            buffers.update({name: b.clone() for name, b in buffers.items() if b is not None})
        return function(*args)
    finally:
        for index, module in enumerate(modules):
            module.training = before[index][0]
            torch_private.own_buffers(module).update(before[index][1])


def call_frozen(way: list[nn.Module], value: Any) -> Any:
    """Call the last module of `way`. The gradient passes through it, and leaves its weights out."""
    module = way[-1]
    value = heads.fitted_to(module, value)
    if sharding.needs_gathering(way):
        with torch.no_grad():
            parameters = {n: p.detach() for n, p in sharding.whole_parameters(way).items()}
        return in_eval_mode(module, sharding.call_with, module, parameters, value)
    frozen: dict[str, Tensor] = {name: p.detach() for name, p in module.named_parameters()}

    def call(value: object) -> object:
        return in_eval_mode(module, lambda: torch.func.functional_call(module, frozen, (value,)))

    return meshes.call(module, (value,), call)
