"""`Teachers`: runs the teachers of one student, and finds their sites."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix import torch_private
from accessmix.capture.collector import Args, Collector, Kwargs, SiteTensors
from accessmix.core.module_call import signature_of
from accessmix.core.sites import nested
from accessmix.core.sites.kinds import OUTPUT
from accessmix.core.sites.selectors import Selector, parse_required
from accessmix.core.sites.tree import Tree, bare_model
from accessmix.core.state import here
from accessmix.engines import graphs, sharding
from accessmix.engines.tensors import is_on_mesh
from accessmix.errors import AccessError, add_note, errors_start_with, nearest, reworded
from accessmix.model import adapters
from accessmix.model.probing import keeping_modes
from accessmix.model.survey import Survey
from accessmix.training import devices
from accessmix.training.parallel import meshes
from accessmix.training.parallel.teachers import follow_to_accelerator
from accessmix.training.teachers.moving_average import MovingAverage, copy_of
from accessmix.training.teachers.teacher import UNNAMED, Teacher
from accessmix.training.terms import heads
from accessmix.training.terms.term import Batch


class Arguments(NamedTuple):
    args: Args
    kwargs: Kwargs


@torch_private.no_graph_from_here
def copy_arguments(args: Args, kwargs: Kwargs) -> Arguments:
    """A copy of the arguments, as the student may change an image in place, or a cache."""
    both = (args, kwargs)
    if not is_dynamo_compiling() or any([_is_opaque(node) for node in nested.nodes(both)]):
        return _deep_copy(Arguments(args, kwargs))
    for leaf in nested.leaves(both):
        both = nested.replace(both, leaf.address, leaf.tensor.detach().clone())
    return Arguments(*both)


def _is_opaque(node: object) -> bool:
    plain = (Tensor, nn.Module, tuple, list, dict, str, int, float, torch.dtype, torch.device)
    return not (
        node is None or isinstance(node, plain) or hasattr(type(node), "__dataclass_fields__")
    )


@torch_private.eager_only
def _deep_copy(arguments: Arguments) -> Arguments:
    nodes = nested.nodes(arguments)
    ready: dict[int, object] = {id(node): node for node in nodes if isinstance(node, nn.Module)}
    ready.update({id(node): node.detach().clone() for node in nodes if isinstance(node, Tensor)})
    try:
        return copy.deepcopy(arguments, ready)
    except (RuntimeError, TypeError) as error:
        raise reworded(
            error,
            f"The teacher needs its own copy of the model's arguments, and one can't be copied: "
            f"{error}. Pass tensors and plain values.",
        ) from None


_HALVES = (torch.float16, torch.bfloat16)


def fitted(arguments: Arguments, teacher: nn.Module, student: nn.Module, casts: bool) -> Arguments:
    """The student's `arguments`, on the teacher's device and in its dtype.

    Half precision is widened for a teacher that is wider. With `casts`, floats are narrowed too.
    Only what is on the student's device moves, as a model may want some inputs on the CPU.
    """
    source = devices.device_of(devices.first_parameter(student))
    device = devices.input_device(teacher, source)
    both: Any = (arguments.args, arguments.kwargs)
    for leaf in nested.leaves(both):
        tensor = leaf.tensor
        if device is not None and tensor.device == source and not is_on_mesh(tensor):
            tensor = tensor.to(device)
        if tensor.dtype in _HALVES or (casts and tensor.is_floating_point()):
            tensor = _in_dtype_of(teacher, tensor, casts)
        if tensor is not leaf.tensor:
            both = nested.replace(both, leaf.address, tensor)
    return Arguments(*both)


def _in_dtype_of(teacher: nn.Module, tensor: Tensor, casts: bool) -> Tensor:
    """`tensor` in the teacher's dtype. One with several dtypes, or with shards, casts itself."""
    first = devices.first_parameter(teacher)
    if first is None or first.dtype == tensor.dtype or sharding.is_sharded(teacher):
        return tensor
    widens = tensor.dtype in _HALVES and first.dtype in (torch.float32, torch.float64)
    if not (widens or (casts and first.dtype in _HALVES)):
        return tensor
    has_one_dtype = all([each.dtype == first.dtype for each in devices.parameters_of(teacher)])
    return tensor.to(first.dtype) if has_one_dtype else tensor


T = TypeVar("T")
Indices = tuple[int, ...]
"""Positions among the selectors of a collector, or of all teachers."""


class _BoundTeacher:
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
        elif not options.adapters:
            model = bare_model(model)  # A call of DDP would take this pass for the student's.
            if not adapters.is_peft_model(model):
                raise AccessError(
                    f"adapters=False needs a PEFT model, not a {type(model).__name__}."
                )
            adapters.refuse_changed_base(model)
        elif self.is_student:
            raise AccessError(
                "The teacher is the model itself. To learn from one of the model's own sites, "
                "use the input {'site': selector, 'detach': True}; to learn from its past, "
                "am.Teacher(ema=0.999); from the model under its adapters, "
                "am.Teacher(adapters=False)."
            )
        self.collector = Collector({"model": model}, "model", [], detach=True)
        self.survey = Survey(model)
        self.unread: list[str] = []
        """The modules that may be the teacher's output layer, and haven't been looked at."""
        base = model.get_base_model() if adapters.is_peft_model(model) else model  # type: ignore[operator]
        self._has_cache = "use_cache" in signature_of(bare_model(base)).named or hasattr(
            base, "can_generate"
        )

    def read_model(self) -> None:
        while self.unread:
            self.survey.read_if_output_layer(self.unread[-1])
            self.unread.pop()

    @property
    def model(self) -> nn.Module:
        return self.collector.model

    @torch_private.no_graph_from_here
    def arguments(self, students: Arguments | None, given: Batch, copies: bool) -> Arguments:
        inputs = self.options.inputs
        if inputs is None:
            if students is None:
                raise AccessError(
                    "The teacher gets the arguments of the model's call, but only parts of the "
                    "model were called. Give it its own, with am.Teacher(model, inputs=...)."
                )
            return copy_arguments(students.args, students.kwargs) if copies else students
        for key in self.options.given_keys():
            if key not in given:
                raise AccessError(
                    f"The teacher needs the input {key!r}, which is missing. Give it in "
                    "aux_inputs, to collect(), or in the trainer's batches."
                )
        if isinstance(inputs, dict):
            return copy_arguments((), {keyword: given[key] for keyword, key in inputs.items()})
        return copy_arguments(tuple([given[key] for key in inputs]), {})

    @torch_private.no_graph_of_its_own
    def run(self, arguments: Arguments, chosen: Indices, stop: bool) -> dict[int, SiteTensors]:
        args, kwargs = arguments
        if self._has_cache and "position_ids" in kwargs and kwargs.get("past_key_values") is None:
            # With a cache, transformers lets the documents of a packed row see each other.
            arguments = Arguments(args, {**kwargs, "use_cache": False})
        if self.options.adapters:
            return _in_eval_mode(self.model, self._collect, arguments, chosen, stop)
        # Edits and captures that are open on the student are not meant for its teacher.
        state = here.state
        was_paused, state.paused = state.paused, state.paused or self.is_student
        try:
            with self.model.disable_adapter():  # type: ignore[operator]
                return _in_eval_mode(self.model, self._collect, arguments, chosen, stop)
        finally:
            state.paused = was_paused

    @torch_private.no_graph_of_its_own
    def _collect(self, arguments: Arguments, chosen: Indices, stop: bool) -> dict[int, SiteTensors]:
        with torch.no_grad(), sharding.runnable(self.model):
            found = self.collector(arguments.args, arguments.kwargs, chosen, stop).by_selector
            layers = self.survey.output_layers
            return {p: heads.with_final_logits(g, layers, self.model) for p, g in found.items()}


@torch_private.no_graph_of_its_own
def _in_eval_mode(model: nn.Module, function: Callable[..., T], *args: object) -> T:
    """Call `function` with `model` in eval mode, which the student's modules must not keep."""
    training = [module for module in devices.modules_of(model) if module.training]
    try:
        for module in training:
            module.training = False
        return function(*args)
    finally:
        for module in training:
            module.training = True


class _Place(NamedTuple):
    """Where one of all the teachers' selectors stands."""

    teacher: str
    position: int


class Teachers:
    in_sharded_wrapper = False
    """Whether a module around the student is sharded."""

    def __init__(self, declared: Mapping[str, Teacher], student: nn.Module) -> None:
        self._by_name = {name: _BoundTeacher(each, student) for name, each in declared.items()}
        self._places: list[_Place] = []
        self._heads: dict[str, list[tuple[str, tuple[str, ...]]]] = {}
        self._student = {"model": bare_model(student)}
        self.number = graphs.number_of(self)

    def declared(self) -> Teacher | dict[str, Teacher] | None:
        """The teachers as they would be written to make these again."""
        options = {name: copy.copy(teacher.options) for name, teacher in self._by_name.items()}
        for name, average in self.averages().items():
            options[name].ema = average.decay
        return options.get(UNNAMED, options or None)

    def set_student(self, student: nn.Module) -> None:
        self._student["model"] = bare_model(student)

    def set_eval_mode(self) -> None:
        with keeping_modes(self._student["model"]):  # The modules that both have keep their mode.
            for model in self.separate_models():
                model.eval()

    def models(self) -> nn.Module | dict[str, nn.Module] | None:
        """The teachers' models, as users read them in `.teacher`."""
        models = {name: teacher.model for name, teacher in self._by_name.items()}
        return models.get(UNNAMED, models or None)

    def separate_models(self) -> list[nn.Module]:
        return [teacher.model for teacher in self._by_name.values() if not teacher.is_student]

    def with_student(self) -> list[nn.Module]:
        return [self._student["model"], *self.separate_models()]

    def averages(self) -> dict[str, MovingAverage]:
        return {n: t.average for n, t in self._by_name.items() if t.average is not None}

    def given_keys(self, positions: Indices) -> list[str]:
        return [key for name in self._chosen(positions) for key in self._options(name).given_keys()]

    def _options(self, name: str) -> Teacher:
        return self._by_name[name].options

    def _owner(self, selector: Selector) -> tuple[str, Selector]:
        """The name of the teacher that `selector` is about, and the selector inside that one."""
        if not self._by_name:
            raise AccessError(f"{selector.text!r} is a teacher's site. Pass teacher=.")
        if UNNAMED in self._by_name:
            return UNNAMED, selector
        name = str(selector.path[0]) if selector.path else ""
        if name not in self._by_name:
            raise AccessError(
                f"{selector.text!r} has to start with a teacher's name."
                + nearest(name, self._by_name)
            )
        return name, selector._replace(path=selector.path[1:])

    def add_selectors(self, selectors: list[Selector], with_gaps: bool, optional: bool) -> Indices:
        start = len(self._places)
        for name, selector in map(self._owner, selectors):
            teacher = self._by_name[name]
            tree = teacher.survey.tree
            inside = adapters.in_base_model(tree, [selector])
            paths = [path for path, _ in tree.select(inside[0]).values()]
            teacher.unread += paths if selector.kind is OUTPUT and not selector.pattern else []
            (position,) = teacher.collector.add_selectors(inside, with_gaps, optional)
            self._places.append(_Place(name, position))
        return tuple(range(start, len(self._places)))

    def modules_at(self, selector: Selector) -> list[nn.Module]:
        name, selector = self._owner(selector)
        tree = self._by_name[name].survey.tree
        return [m for _, m in tree.select(adapters.in_base_model(tree, [selector])[0]).values()]

    def add_head(self, text: str) -> None:
        with errors_start_with("head"):
            self._heads[text] = [
                (name, path)
                for name, selector in map(self._owner, parse_required(text))
                for path in heads.paths_of_head(Tree(self._by_name[name].model), [selector])
            ]
            owner, last = self._heads[text][-1]
            self._by_name[owner].unread.append(".".join(last))
            if any(self._by_name[name].is_student for name, _ in self._heads[text]):
                raise AccessError("a teacher that is the model itself has no heads. Give the path.")

    def modules_of_head(self, text: str) -> list[nn.Module]:
        places = self._heads[text]
        return [heads.module_at(self._by_name[name].model, path) for name, path in places]

    def run_as_head(self, text: str, value: object, ends_the_head: bool) -> object:
        """Run a teacher's modules as a head. The gradient passes, and leaves their weights out."""
        *first, last = self.modules_of_head(text)
        for module in first:
            value = _call_frozen(module, value)
        name, path = self._heads[text][-1]
        teacher = self._by_name[name]
        ending = teacher.survey.output_layers.get(".".join(path)) if ends_the_head else None
        if ending is None:
            return _call_frozen(last, value)
        model = heads.module_at(teacher.model, ending.path)
        return ending.way.through_output_layer(model, value, _call_frozen)  # type: ignore[arg-type]

    def read_models(self, may_wait: bool = False) -> None:
        for teacher in self._by_name.values():
            if teacher.unread and not (may_wait and not teacher.survey.can_probe()):
                teacher.read_model()

    def _chosen(self, positions: Indices) -> dict[str, list[int]]:
        chosen: dict[str, list[int]] = {}
        for position in positions:
            chosen.setdefault(self._places[position].teacher, []).append(position)
        return chosen

    def before_pass(self, training: bool) -> None:
        student = self._student["model"]
        for model in self.separate_models() if self._is_sharded() else []:
            follow_to_accelerator(model, student)
        for average in self.averages().values():
            average.start(student, training)
        self.read_models()

    def _is_sharded(self) -> bool:
        return self.in_sharded_wrapper or sharding.is_sharded(self._student["model"])

    def needs_arguments(self, positions: Indices) -> bool:
        return any([self._options(name).inputs is None for name in self._chosen(positions)])

    def any_takes_arguments(self) -> bool:
        """Whether any teacher is called with the student's arguments."""
        return any(teacher.options.inputs is None for teacher in self._by_name.values())

    @torch_private.no_graph_from_here
    def keep_arguments(self, positions: Indices, args: Args, kwargs: Kwargs) -> Arguments | None:
        """Copy the arguments if a teacher needs them, before the student's pass changes them."""
        return copy_arguments(args, kwargs) if self.needs_arguments(positions) else None

    @torch_private.no_graph_of_its_own
    def run(
        self, positions: Indices, students: Arguments | None, given: Batch, stop: bool
    ) -> dict[int, SiteTensors]:
        """Run the teachers for their sites. With `stop`, only each site's first call is wanted."""
        chosen, sites = self._chosen(positions), {}
        for name, own in chosen.items():
            teacher = self._by_name[name]
            arguments = teacher.arguments(students, given, copies=len(chosen) > 1)
            if not teacher.is_student:
                student, casts = self._student["model"], self._is_sharded()
                arguments = fitted(arguments, teacher.model, student, casts)
            try:
                found = teacher.run(arguments, tuple([self._places[p].position for p in own]), stop)
            except Exception as error:
                add_note(error, f"The teacher {name!r} raised this.".replace(" ''", ""))
                raise
            prefix = name + "." if name else ""
            for position in own:
                group = found[self._places[position].position]
                sites[position] = {prefix + site: calls for site, calls in group.items()}
        return sites


def _call_frozen(module: nn.Module, value: object) -> object:
    if sharding.has_empty_parameters(module):
        with sharding.replacing_parameters(module, sharding.filled):
            return _in_eval_mode(module, lambda: module(heads.fitted_to(module, value)))
    frozen: dict[str, Tensor] = {name: p.detach() for name, p in module.named_parameters()}

    def call(value: object) -> object:
        return _in_eval_mode(module, lambda: torch.func.functional_call(module, frozen, (value,)))

    return meshes.call(module, (heads.fitted_to(module, value),), call)
