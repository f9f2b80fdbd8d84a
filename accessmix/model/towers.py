"""Which tokens a site holds: those of the innermost encoder, decoder or tower around it.

A *tower* is a model of transformers or diffusers, or any other module that takes a mask under one
of the listed names. `Towers` finds them before a pass, and reads their calls after it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from accessmix.core.module_call import signature_of
from accessmix.core.open_calls import Call
from accessmix.core.sites.kinds import FUNCTION, INPUT
from accessmix.core.sites.selectors import Selector, output_of
from accessmix.core.sites.tree import Tree
from accessmix.core.taps import TensorRecord
from accessmix.errors import AccessError
from accessmix.model.positions import MASK, PADDING_MASK, Tokens

PACKED_MASK = "accessmix_real_tokens"
"""The key under which a trainer gives the mask of packed rows, which the model isn't given."""

_DECODER_MASK = "decoder_attention_mask"
_MEMORY = ("encoder_hidden_states", "memory", "key_value_states", "context", "key")
_MEMORY_MASKS = ("encoder_attention_mask", "memory_key_padding_mask")
_TOKENS = ("input_ids", "inputs_embeds", "hidden_states")
_KEPT = (MASK, _DECODER_MASK, *_MEMORY_MASKS, "position_ids", "cu_seq_lens_q", "labels")


class Arguments(NamedTuple):
    """What is kept of one call."""

    named: dict[str, Any]
    shape: tuple[int, ...]
    """The shape of the call's tokens, or of its first tensor."""
    only: Tensor | None
    """The call's argument, if it has just one."""
    memory: Tensor | None
    """The other sequence that the call attends to."""
    has_cache: bool


def cache_of(inputs: Mapping[str, object]) -> object:
    """The cache among a call's arguments, under the name that transformers has, or had, for it."""
    return inputs.get("past_key_values") if inputs.get("cache") is None else inputs["cache"]


def describe(inputs: dict[str, object]) -> Arguments:
    # A trainer that has swapped `forward` passes other things in the places of its arguments.
    inputs = {
        k: v
        for k, v in inputs.items()
        if not (isinstance(v, Tensor) and v.dim() == 0 and k in _KEPT)
    }
    named = {k: v for k, v in inputs.items() if k in _KEPT or k.endswith(PADDING_MASK)}
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    first = ([tensors[name] for name in _TOKENS if name in tensors] + [*tensors.values()])[:1]
    memory = [tensors[name] for name in _MEMORY if name in tensors]
    # Prefix tuning has a cache that is no argument.
    width = tensors[MASK].shape[-1] if MASK in tensors else 0
    has_prefix = [
        width > tensors[n].shape[1] for n in _TOKENS[:2] if n in tensors and tensors[n].dim() > 1
    ]
    return Arguments(
        named,
        tuple(first[0].shape) if first else (),
        first[0] if first and len(inputs) == 1 else None,
        memory[0] if memory and memory[0] is not first[0] else None,
        cache_of(inputs) is not None or any(has_prefix),
    )


class _Role(NamedTuple):
    """How one module's calls are read."""

    masks: tuple[str, ...] = ()
    """The names of the masks of the module's own tokens. It has none if it is no tower."""
    is_attention: bool = False
    in_library_model: bool = False
    """Whether it is in a library's model, which reshapes masks, or drops one with no padding."""
    is_library_model: bool = False
    has_two_streams: bool = False


def _is_library_model(module: nn.Module) -> bool:
    return hasattr(module, "_no_split_modules") and bool(signature_of(module).named)


def _role(module: nn.Module, above: list[nn.Module]) -> _Role:
    names, is_model = signature_of(module).named, _is_library_model(module)
    # Before transformers 5, a vision tower is often a plain module.
    is_model |= names[:1] == ("pixel_values",) and any(map(_is_library_model, above))
    masks = [name for name in names if name == MASK or name.endswith(PADDING_MASK)]
    masks = [name for name in masks if name not in _MEMORY_MASKS]
    has_decoder = _DECODER_MASK in names or "decoder_input_ids" in names
    if is_model:
        masks = [_DECODER_MASK if has_decoder else MASK]
    elif isinstance(module, nn.Transformer):
        masks = ["tgt_" + PADDING_MASK]
    elif has_decoder and masks:
        masks.append(_DECODER_MASK)
    models = [index for index, each in enumerate(above) if _is_library_model(each)]
    if models and not is_model and any(isinstance(m, nn.ModuleList) for m in above[models[-1] :]):
        masks = []  # A block sees the tokens of its tower.
    name = type(module).__name__.lower()
    return _Role(
        tuple(masks),
        not is_model and name.endswith(("attention", "attn")),
        bool(models),
        is_model,
        "hidden_states" in names and "encoder_hidden_states" in names,
    )


class Towers:
    """The modules of one model whose calls have to be watched, and how to read those."""

    def __init__(self, tree: Tree) -> None:
        self._roles: dict[str, _Role] = {}
        modules = tree.modules()
        self._paths = {key: path for key, (path, _) in modules.items()}
        self._parents: dict[int, list[nn.Module]] = {}
        for _, module in modules.values():
            for child in module.children():
                self._parents.setdefault(id(Tree(child).root), []).append(module)

    def around(self, modules: Iterable[nn.Module]) -> list[Selector]:
        """The calls to watch for sites at `modules`. A shared one may be in several towers."""
        watched: dict[int, nn.Module] = {}
        for module in modules:
            parents = self._parents.get(id(module), [])
            attending = [m for m in (module, *parents) if {*_MEMORY} & {*signature_of(m).named}]
            waiting = [module]
            for each in waiting:
                waiting += [m for m in self._parents.get(id(each), []) if m not in waiting]
                if self._role_of(each).masks or (attending and each in (module, *attending)):
                    watched[id(each)] = each
        return [output_of(self._paths[key]) for key in watched]

    def _above(self, module: nn.Module) -> list[nn.Module]:
        """The modules on the way from the root to `module`."""
        found: list[nn.Module] = []
        while id(module) in self._parents and self._paths[id(module)]:
            module = self._parents[id(module)][0]
            found.insert(0, module)
        return found

    def _role_of(self, module: nn.Module) -> _Role:
        path = self._paths[id(module)]
        if path not in self._roles:
            self._roles[path] = _role(module, self._above(module))
        return self._roles[path]

    def tokens_at(self, record: TensorRecord, given: Mapping[str, Any]) -> Tokens:
        tokens, of_memory, labels = Tokens(), Tokens(), given.get("labels")
        for call in record.calls:
            role, arguments = self._roles[call.route.path], call.arguments
            labels = labels if arguments.named.get("labels") is None else arguments.named["labels"]
            if not role.masks:
                continue
            own = _own_tokens(role, arguments, call.route.path)
            if role.is_attention and arguments.memory is not None:
                of_memory = own  # The mask of cross-attention describes its keys and values.
            elif not _goes_on_with(tokens, own, role, arguments):
                tokens, of_memory = own, _memory_tokens(role, arguments)
                is_decoder = arguments.memory is not None or role.masks == (_DECODER_MASK,)
                has_labels = isinstance(labels, Tensor) and labels.dim() == 2
                if own.mask is None and is_decoder and has_labels and len(role.masks) == 1:
                    tokens = Tokens(labels, "labels")
                elif own.mask is None and own.position_ids is not None and PACKED_MASK in given:
                    tokens = Tokens(given[PACKED_MASK], PACKED_MASK, *own[2:])
        return (of_memory if self._holds_memory(record) else tokens)._replace(labels=labels)

    def _holds_memory(self, record: TensorRecord) -> bool:
        route, key = record.route, record.key
        if not record.calls or record.calls[-1].route.path != route.path:
            return False
        own = record.calls[-1].arguments
        if self._roles[route.path].masks == (_DECODER_MASK,):
            is_input = route.kind is INPUT and not key.startswith(("decoder_", "labels"))
            return is_input or key.startswith("encoder_")
        if own.memory is not None and route.kind is FUNCTION:
            return key.endswith((":input.key", ":input.value"))
        if own.memory is not None:
            return route.kind is INPUT and key in (*_MEMORY, "value")
        outer = record.calls[-2].arguments.memory if len(record.calls) > 1 else None
        return own.only is not None and outer is not None and own.only is outer

    def refuse_two_streams(self, record: TensorRecord) -> None:
        """Refuse a block's output of both text and image, of which neither is plainly first."""
        call: Call | None = record.calls[-1] if record.calls else None
        if call is None or call.route.path != record.site or len(call.shapes) != 2:
            return
        arguments, site = call.arguments, record.site
        if self._roles[site].has_two_streams and arguments.memory is not None:
            streams = (tuple(arguments.memory.shape), arguments.shape)
            if call.shapes in (streams, streams[::-1]):
                raise AccessError(
                    f"{site!r} returns both of its streams, hidden_states and "
                    f"encoder_hidden_states. Select one: '{site}:output.0' has the shape "
                    f"{list(call.shapes[0])}, and '{site}:output.1' has {list(call.shapes[1])}."
                )


def _own_tokens(role: _Role, arguments: Arguments, path: str) -> Tokens:
    named, name = arguments.named, role.masks[0]
    if len(role.masks) > 1 and any([named.get(each) is not None for each in role.masks]):
        return Tokens(doubt=f"{path or 'the model'} has the masks {' and '.join(role.masks)}")
    mask = named.get(name)
    length = arguments.shape[1] if arguments.has_cache and len(arguments.shape) > 1 else None
    # transformers tells documents apart by their positions only if it is given no mask.
    position_ids = named.get("position_ids") if mask is None else None
    return Tokens(
        mask, name, position_ids, named.get("cu_seq_lens_q"), length, size=arguments.shape[:2]
    )


def _memory_tokens(role: _Role, arguments: Arguments) -> Tokens:
    names = (MASK,) if role.masks == (_DECODER_MASK,) else _MEMORY_MASKS
    found = [Tokens(arguments.named[n], n) for n in names if arguments.named.get(n) is not None]
    return found[0] if found else Tokens()


def _goes_on_with(outer: Tokens, own: Tokens, role: _Role, arguments: Arguments) -> bool:
    """Whether a call has the tokens of the one around it, and only another form of their mask."""
    if role.is_attention and own.mask is None:
        return True
    is_table = isinstance(own.mask, Tensor) and own.mask.dim() == 2
    if is_table or not role.in_library_model or (role.is_library_model and own.mask is None):
        return False
    if outer.mask is None:
        return not isinstance(own.mask, Tensor)
    return isinstance(outer.mask, Tensor) and outer.shape() == arguments.shape[:2]
