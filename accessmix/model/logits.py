"""A language model's own way from its last block to its logits, recorded from a pass.

Models of transformers are known by their methods, so it is never imported.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accessmix import torch_private
from accessmix.core.sites import nested
from accessmix.core.sites.selectors import split_path
from accessmix.core.sites.tree import Tree, bare_model
from accessmix.engines import sharding
from accessmix.engines.module_classes import inside_engine, inside_replicas
from accessmix.engines.tensors import whole
from accessmix.errors import AccessError, reworded
from accessmix.model.probing import probing

Call = Callable[[nn.Module, Tensor], Tensor]

_CASTS = ("to", "type", "type_as")
_RESHAPES = ("view", "reshape", "view_as", "reshape_as", "expand", "expand_as")


def is_transformers_model(module: nn.Module) -> bool:
    return hasattr(type(module), "can_generate")


def modules_around(root: nn.Module, path: str) -> list[Any]:
    """The module at `path` and those that hold it, from the inside out."""
    tree, names = Tree(root), split_path(path)
    matches = [tree.match(names[:length]) for length in range(len(names), -1, -1)]
    return [module for match in matches for _, module in match.values()]


def language_model(root: nn.Module, path: str) -> nn.Module | None:
    """The innermost transformers model with a language-model head that holds `path`."""
    models = filter(is_transformers_model, modules_around(root, path))
    return next((m for m in models if m.can_generate() or output_layer(m) is not None), None)


def output_layer(model: Any) -> nn.Module | None:
    layer = model.get_output_embeddings() if is_transformers_model(model) else None
    return layer if isinstance(layer, nn.Module) else None


def backbone_of(model: Any) -> nn.Module | None:
    """The part of a transformers model whose first output is the last hidden state."""
    if not is_transformers_model(model):
        return None
    has_decoder = getattr(model.config, "is_encoder_decoder", False) or model.base_model is model
    # OPT's head calls the decoder inside its backbone.
    is_skipped = [name for name, _ in model.base_model.named_children()] == ["decoder"]
    backbone = model.get_decoder() if has_decoder or is_skipped else model.base_model
    return None if backbone is model or backbone is None else Tree(backbone).root


def few_tokens(model: nn.Module, rows: int, length: int) -> Tensor:
    """Token ids for a probe: low, which any vocabulary has, but not the lowest, often padding."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    size = min([table.num_embeddings for table in tables if table.num_embeddings > 2], default=16)
    first = next(model.parameters()).device
    tokens = torch.arange(4, 4 + rows * length, device="cpu" if first.type == "meta" else first)
    return tokens.view(rows, length) % size


class _EncoderOutput(NamedTuple):
    last_hidden_state: Tensor
    hidden_states: None = None
    attentions: None = None
    attention_mask: None = None


def run_on(run: Callable[..., Any], model: Any, tokens: Tensor, **inputs: object) -> Any:
    if not is_transformers_model(model):
        return run(tokens, **inputs)
    if "use_cache" in inspect.signature(type(model).forward).parameters:
        inputs["use_cache"] = False
    if not getattr(model.config, "is_encoder_decoder", False):
        return run(input_ids=tokens, **inputs)
    if model.main_input_name == "input_ids":
        return run(input_ids=tokens, decoder_input_ids=tokens, **inputs)
    # An encoder of sound or images insists on shapes of its own, so it is left out.
    width = model.get_encoder().config.hidden_size
    encoded = _EncoderOutput(tokens.new_ones(*tokens.shape, width, dtype=model.dtype))
    return run(encoder_outputs=encoded, decoder_input_ids=tokens, **inputs)


@dataclass(frozen=True)
class StepResult:
    """What an earlier step returned."""

    number: int


@dataclass(frozen=True)
class ModelPath:
    """A module or a tensor of the model."""

    names: tuple[str, ...]

    def find(self, model: nn.Module) -> Any:
        found: Any = inside_engine(inside_replicas(model))
        for name in self.names:
            found = getattr(found, name)
        return found


@dataclass(frozen=True)
class WayStep:
    number: int
    action: Any
    """A module's path, a function, or a tensor method's name. None can't be replayed."""
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()
    is_in_place: bool = False

    def paths(self) -> list[ModelPath]:
        """The modules and the tensors of the model that the step uses."""
        values = [self.action, *self.args, *[value for _, value in self.kwargs]]
        for value in list(values):
            values += list(value) if isinstance(value, (tuple, list)) else []
        return [value for value in values if isinstance(value, ModelPath)]

    def apply(self, model: nn.Module, results: dict[int, Any], call: Call) -> Any:
        args = _filled(self.args, model, results)
        kwargs = dict(_filled(self.kwargs, model, results))
        if self.is_in_place:  # The caller's tensor has to stay as it is.
            args = (args[0].clone(), *args[1:])
        if isinstance(self.action, ModelPath):
            module = self.action.find(model)
            takes_one = len(args) == 1 and isinstance(args[0], Tensor) and not kwargs
            return call(module, args[0]) if takes_one else module(*args, **kwargs)
        if isinstance(self.action, str):
            result = getattr(args[0], self.action)(*args[1:], **kwargs)
            return args[0] if self.action == "__setitem__" else result
        return self.action(*args, **kwargs)


def _filled(value: Any, model: nn.Module, results: dict[int, Any]) -> Any:
    if isinstance(value, (tuple, list)):
        return type(value)([_filled(item, model, results) for item in value])
    if isinstance(value, StepResult):
        return results[value.number]
    if isinstance(value, ModelPath):
        tensors = [each for each in results.values() if isinstance(each, Tensor) and each.dim()]
        return value.find(model).to(tensors[-1].device)
    return value


def plain_call(module: nn.Module, tensor: Tensor) -> Any:
    return module(tensor)


Part = tuple[WayStep, ...] | str
"""Steps, of which the first stands for the input; or why they couldn't be read."""


def replay(part: Part, model: nn.Module, value: Tensor, call: Call) -> Tensor:
    if isinstance(part, str):
        raise AccessError(part)
    results = {part[0].number: value}
    for step in part[1:]:
        results[step.number] = value = step.apply(model, results, call)
    return value


@dataclass(frozen=True)
class WayToLogits:
    """A model's way to its logits, as paths, functions and constants.

    Modules are looked up and called at each use.
    """

    from_block: Part
    through_layer: Part
    """The functions just before the output layer, the layer, and all that follows it."""
    after_layer: Part
    from_backbone: Part
    last_block: tuple[str, ...]
    backbone: tuple[str, ...]
    """The path of the module that returns the last hidden state."""
    layer: tuple[str, ...] | None
    """The output layer's path, if the logits can be made from its result alone."""
    classes: int

    def after_output_layer(self, model: nn.Module, raw: Tensor) -> Tensor:
        return replay(self.after_layer, model, raw, plain_call)

    def before_layer(self, part: Part) -> Part | None:
        """The steps of `part` that make the output layer's input, if that is all that it takes."""
        if self.layer is None or isinstance(part, str):
            return None
        for place, step in enumerate(part):
            if isinstance(step.action, ModelPath) and step.action.names == self.layer:
                takes_last = place > 0 and step.args == (StepResult(part[place - 1].number),)
                return part[:place] if takes_last and not step.kwargs else None
        return None

    def parameters_after_layer(self, model: nn.Module) -> list[Tensor]:
        """The model's tensors that the steps after the output layer read."""
        steps = () if isinstance(self.after_layer, str) else self.after_layer
        found = [each.find(model) for step in steps for each in step.paths()]
        return [
            t for each in found for t in ([each] if isinstance(each, Tensor) else each.parameters())
        ]


class _RecordedStep(NamedTuple):
    step: WayStep
    needs: list[int]
    value: Any
    autocast: torch.autocast


class _Recording(TorchFunctionMode):
    """One pass as steps. The modules that hold a block or the output layer are looked into."""

    def __init__(self, model: nn.Module, run: Callable[..., Any], tokens: Tensor) -> None:
        super().__init__()
        self.model = model
        self.steps: list[_RecordedStep] = []
        self.known: dict[int, tuple[Tensor, int | None, StepResult | ModelPath]] = {}
        """By id: the tensor, its version when it was made, and where it comes from."""
        self.open_calls: list[Any] = []
        self.last_block: int | None = None
        self.layer_output: int | None = None
        self.backbone_output: int | None = None
        self.kinds_of_blocks: set[tuple[tuple[str, ...], str]] = set()
        self.blocks: list[tuple[str, ...]] = []
        self.has_read_numbers = False
        with contextlib.ExitStack() as stack:
            self._add_hooks(stack)
            with self:
                output = run_on(run, model, tokens)
        output = output["logits"] if isinstance(output, Mapping) else output
        self.logits = getattr(output, "logits", next(iter(nested.tensors(output))))
        if self.logits.shape[:-1] != tokens.shape:
            raise AccessError("it didn't return logits for each token")

    def _add_hooks(self, stack: contextlib.ExitStack) -> None:
        modules = {split_path(path): m for path, m in Tree(self.model).modules().values()}
        lists = {p for p, m in modules.items() if isinstance(m, (nn.ModuleList, nn.Sequential))}
        blocks = {p for p, m in modules.items() if p and p[:-1] in lists and list(m.children())}
        layer = output_layer(self.model)
        layer = None if layer is None else Tree(layer).root
        ends = [path for path, module in modules.items() if path in blocks or module is layer]
        holders = {(), *[path[:length] for path in ends for length in range(len(path))]}
        for path, module in modules.items():
            if path in blocks or path not in holders or module is layer:
                enter = functools.partial(self._enter, None if path in blocks else ModelPath(path))
                leave = functools.partial(self._leave, path, path in blocks, module is layer)
                hook = module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                stack.enter_context(hook)
                stack.enter_context(module.register_forward_hook(leave))

        def note_backbone(_: object, __: object, output: object) -> None:
            first = [leaf.tensor for leaf in nested.find(output, ())]
            source = self.known.get(id(first[0]), (None,) * 3)[2] if first else None
            self.backbone_output = source.number if isinstance(source, StepResult) else None

        if (backbone := backbone_of(self.model)) is not None:
            stack.enter_context(backbone.register_forward_hook(note_backbone))

        def note_own_tensors(*_: object) -> None:  # Sharded ones are gathered by now.
            for path, module in modules.items():
                own = (
                    *module.named_parameters(recurse=False),
                    *module.named_buffers(recurse=False),
                )
                for name, tensor in (*vars(module).items(), *own):
                    if isinstance(tensor, Tensor):
                        self.known[id(tensor)] = (tensor, None, ModelPath((*path, name)))

        stack.enter_context(self.model.register_forward_pre_hook(note_own_tensors))

    def _enter(self, action: Any, _: object, args: Any, kwargs: Any) -> None:
        self.open_calls.append(None)  # First, so that describing the call isn't recorded.
        if len(self.open_calls) == 1:
            self.open_calls[0] = self._begin(action, args, kwargs)

    def _leave(self, path: tuple[str, ...], is_block: bool, is_layer: bool, *call: Any) -> None:
        module, _, output = call
        if len(self.open_calls) == 1 and is_block:
            self.last_block, self.has_read_numbers = len(self.steps), False
            self.blocks.append(path)
            self.kinds_of_blocks.add((path[:-1], type(module).__name__))
            self._begin(None, (), {})(next(iter(nested.tensors(output)), None))
        elif len(self.open_calls) == 1:
            self.layer_output = len(self.steps) if is_layer else self.layer_output
            self.open_calls[0](output)
        self.open_calls.pop()

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        # A sharded model gathers whole layers before its first block, which a record would keep.
        if self.open_calls or self.last_block is None:
            return func(*args, **kwargs)
        action = name if getattr(Tensor, name, None) is func else func
        # A number that came out of a tensor would be replayed as a constant.
        self.has_read_numbers |= name in ("item", "tolist", "__float__")
        numbers = [each for each in nested.nodes((args, kwargs)) if isinstance(each, float)]
        finish = self._begin(None if self.has_read_numbers and numbers else action, args, kwargs)
        result = func(*args, **kwargs)
        if name == "__get__":
            finish = self._begin(getattr, (*args, func.__self__.__name__), {})
        elif action in _CASTS and isinstance(result, Tensor):
            finish = self._begin(*_as_cast(args[0], result), {})
        elif _changes_nothing(action, args, result):
            finish = self._begin(unchanged, args[:1], {})
        if name == "__setitem__" or nested.tensors(result):
            finish(args[0] if name == "__setitem__" else result)
        return result

    def _begin(self, action: Any, args: Any, kwargs: Any) -> Callable[[Any], None]:
        """Note a call's arguments. The function that is returned takes its result."""
        needs: list[int] = []
        described = self._describe((args, tuple(kwargs.items())), needs)
        first = args[0] if args and isinstance(args[0], Tensor) else torch.empty(0)
        version = torch_private.version(first)
        # An autograd function has a gradient of its own, which its steps wouldn't have.
        if not torch_private.outside_autograd_function() or "out" in kwargs:
            action = None

        def finish(value: Any) -> None:
            number, device = len(self.steps), first.device.type
            is_in_place = version != torch_private.version(first)
            dtype, is_on = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
            step = WayStep(number, action, described[0], described[1], is_in_place)
            copy = value.clone() if isinstance(value, Tensor) and (needs or not action) else None
            self.steps.append(
                _RecordedStep(step, needs, copy, torch.autocast(device, dtype, is_on))
            )
            if isinstance(value, Tensor):
                self.known[id(value)] = (value, torch_private.version(value), StepResult(number))
            elif isinstance(value, (tuple, list)):
                for index, item in enumerate(value):
                    self._begin(operator.getitem, (StepResult(number), index), {})(item)

        return finish

    def _describe(self, value: Any, needs: list[int]) -> Any:
        """`value` as plain data. `needs` gets the steps that made it, and -1 for what none did."""
        if isinstance(value, (tuple, list)):
            items = [self._describe(item, needs) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, Tensor) and id(value) in self.known:
            tensor, version, value = self.known[id(value)]
            if isinstance(value, StepResult) and version != torch_private.version(tensor):
                needs.append(-1)  # It has been changed through a view.
        if isinstance(value, StepResult):
            needs.append(value.number)
        elif not isinstance(
            value, (ModelPath, int, float, str, slice, torch.dtype, NoneType, EllipsisType)
        ):
            needs.append(-1)
        return value

    def steps_from(self, start: int | None) -> list[_RecordedStep]:
        """The steps from `start` to the logits; none if they need more than it and the model."""
        numbers, waiting = set[int](), list[int]()
        self._describe(self.logits, waiting)
        while waiting:
            if (number := waiting.pop()) != start and number not in numbers:
                if number < 0 or self.steps[number].step.action is None:
                    return []
                waiting += self.steps[number].needs
            numbers.add(number)
        if start is None or start not in numbers:
            return []
        return [self.steps[number] for number in (start, *sorted(numbers - {start}))]

    def recall(self, module: nn.Module, tensor: Tensor) -> Any:
        """Stand in for the output layer, which can't run alone if it is sharded with the norm."""
        step, needs, output, _ = self.steps[self.layer_output or 0]
        is_same = module is step.action.find(self.model) and torch.equal(
            tensor, self.steps[needs[0]].value
        )
        return output if is_same else module(tensor)

    def parts(self) -> list[list[_RecordedStep]]:
        """The steps of each part of the way, in the order of `WayToLogits`."""
        # In a model of one's own, only a single list of like modules is sure to be the blocks.
        has_blocks = is_transformers_model(self.model) or len(self.kinds_of_blocks) == 1
        # A term averages over a block's calls, of which only the last leads to the logits.
        has_blocks = (
            has_blocks and self.blocks[-1:] != [] and self.blocks.count(self.blocks[-1]) == 1
        )
        through_layer = []
        for start in range(self.last_block or 0, self.layer_output or 0):
            steps = self.steps_from(start)
            modules = [
                each.step.number for each in steps[1:] if isinstance(each.step.action, ModelPath)
            ]
            if modules[:1] == [self.layer_output]:
                through_layer = steps
                break
        from_block = self.steps_from(self.last_block if has_blocks else None)
        from_backbone = self.steps_from(self.backbone_output)
        return [from_block, through_layer, self.steps_from(self.layer_output), from_backbone]


def unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _as_cast(given: Tensor, result: Tensor) -> tuple[str, tuple[object, ...]]:
    """A cast as a step. One that widens, or changes the kind of number, is maths and no `to`."""
    are_floats = given.is_floating_point() and result.is_floating_point()
    if given.dtype == result.dtype or (are_floats and result.itemsize <= given.itemsize):
        return "to", (given, str(result.device), result.dtype)
    return "type", (given, result.dtype)


def _changes_nothing(action: object, args: Any, result: Any) -> bool:
    if action == "__getitem__":  # `[:, :512]` changes nothing on a few tokens, but does on many.
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        everything = (..., slice(None), slice(0, None))
        return all(isinstance(i, (slice, EllipsisType)) and i in everything for i in indices)
    return action in _RESHAPES and (result.shape, result.dtype) == (args[0].shape, args[0].dtype)


def _passes(steps: list[_RecordedStep], check: _Recording, value: Tensor, call: Call) -> bool:
    """Whether the steps, with the model's own casts, make the other pass's logits from `value`."""
    results = {steps[0].step.number: value}
    try:
        for step, _, _, autocast in steps[1:]:
            with autocast:
                value = results[step.number] = step.apply(check.model, results, call)
    except (RuntimeError, IndexError):  # A step holds the shape of the first tokens.
        return False
    # The same kernels ran on the same numbers, so half precision needs no wider margin.
    ours, theirs = whole(value), whole(check.logits)
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, 1e-5, 1e-6)


def _without_cast(step: WayStep) -> WayStep:
    """`step` with no cast, as dtypes and devices may change, and modules' callers see to them."""
    if step.action in ("to", "contiguous"):
        return WayStep(step.number, unchanged, step.args[:1])
    return step


def read_way(model: nn.Module, root: nn.Module | None = None) -> WayToLogits:
    """Record the way on a few tokens, and compare it with the model's logits on some others.

    Pass `root` if a module around `model`, such as PEFT's wrapper, may be sharded.
    """
    model = bare_model(model)
    name, root = type(model).__name__, model if root is None else root
    with probing(model, root) as run:
        try:
            made = _Recording(model, run, few_tokens(model, 2, 3))
            check = _Recording(model, run, few_tokens(model, 3, 5))
        except Exception as error:
            raise reworded(
                error,
                f"Can't read how {name} makes its logits, since a pass on a few tokens failed: "
                f"{error}. Write a module that makes them, and pass it as `head=`.",
            ) from None
        sharding.gather_around(model, root)
        parts: list[Part] = []
        starts = (
            "last block's output",
            "output layer's input",
            "output layer's output",
            "last hidden state",
        )
        calls = (plain_call, check.recall, plain_call, check.recall)
        for start, steps, again, call in zip(
            starts, made.parts(), check.parts(), calls, strict=True
        ):
            if steps and again and _passes(steps, check, again[0].value, call):
                first = WayStep(steps[0].step.number, None)
                parts.append((first, *[_without_cast(each.step) for each in steps[1:]]))
            else:
                parts.append(
                    f"The logits of {name} can't be made from its {start} alone. Write a module "
                    "that makes them, and pass it as `head=`."
                )
    paths = {key: split_path(path) for key, (path, _) in Tree(model).modules().items()}
    layer = None if isinstance(parts[2], str) else made.steps[made.layer_output or 0].step.action
    return WayToLogits(
        parts[0],
        parts[1],
        parts[2],
        parts[3],
        made.blocks[-1] if made.blocks else (),
        paths.get(id(backbone_of(model)), ()),
        None if layer is None else layer.names,
        made.logits.shape[-1],
    )
