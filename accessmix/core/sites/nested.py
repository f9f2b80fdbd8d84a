"""Find and replace tensors in tuples, lists, mappings and dataclasses. Dynamo traces all of it.

A key that is written out also follows an attribute of a plain object. Nothing else looks into one,
as it may lead to anything, so a caller that has such an address passes it on as `known`.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accessmix.core.sites.wildcards import Pattern, counts_from_end, glob, has_wildcard
from accessmix.errors import AccessError
from accessmix.torch_private import OLD_DYNAMO

_MOST_NODES_FOR_ADVICE = 500
MAX_DEPTH = 100
MAX_CONTAINERS = 250_000

Address = tuple[object, ...]
"""The indices, keys and field names that lead to a tensor."""
Parents = tuple[object, ...]


class Leaf:
    """A tensor in a nested value. `key` is its address as a site spells it, such as `hx.0`."""

    def __init__(self, key: str, address: Address, tensor: Tensor) -> None:
        self.key = key
        self.address = address
        self.tensor = tensor


def _children(value: Any) -> list[tuple[str, object, object]]:
    """The name, the index or key, and the value of each child."""
    if isinstance(value, (tuple, list)):
        names = getattr(type(value), "__match_args__", ())
        named = len(names) == len(value)
        return [(names[i] if named else str(i), i, child) for i, child in enumerate(value)]
    if isinstance(value, (dict, Mapping)):
        return [(str(key), key, child) for key, child in value.items()]
    if hasattr(type(value), "__dataclass_fields__"):
        return [(f.name, f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return []


class _Walk:
    """One search through a value. A container that is reached in two ways counts twice."""

    def __init__(self) -> None:
        self.containers = 0

    def children(self, value: object, parents: Parents) -> list[tuple[str, object, object]]:
        """The children of `value`, or none for a container that is inside itself."""
        children = _children(value)
        if not children or (not is_dynamo_compiling() and id(value) in map(id, parents)):
            return []
        self.containers += 1
        if len(parents) > MAX_DEPTH or self.containers > MAX_CONTAINERS:
            raise AccessError(
                f"A module's input or output nests more than {MAX_DEPTH} containers deep, or has "
                f"over {MAX_CONTAINERS:,} of them. Select a key that leads to a flatter part of it."
            )
        return children

    def leaves(self, value: object, key: str, address: Address, parents: Parents) -> list[Leaf]:
        if isinstance(value, Tensor):
            return [Leaf(key, address, value)]
        found = []
        for name, index, child in self.children(value, parents):
            found += self.leaves(child, _join(key, name), (*address, index), (*parents, value))
        return found

    def first(self, value: object, key: str, address: Address, parents: Parents) -> list[Leaf]:
        if isinstance(value, Tensor):
            return [Leaf(key, address, value)]
        for name, index, child in self.children(value, parents):
            if "loss" in name and _is_loss_field(value, name):
                continue
            found = self.first(child, key, (*address, index), (*parents, value))
            if found:
                return found
        return []

    def nodes(self, value: object, parents: Parents) -> list[object]:
        found = [value]
        if not isinstance(value, Tensor):
            for _, _, child in self.children(value, parents):
                found += self.nodes(child, (*parents, value))
        return found

    def find(
        self,
        value: object,
        key: str,
        address: Address,
        keys: Pattern,
        every: bool,
        parents: Parents,
    ) -> list[Leaf]:
        if not keys:
            return (self.leaves if every else self.first)(value, key, address, parents)
        wanted, children = keys[0], self.children(value, ())
        chosen = [child for child in children if _is_named(child[0], keys, every)]
        is_position = wanted.isdecimal() or counts_from_end(wanted)
        if not chosen and is_position and -len(children) <= int(wanted) < len(children):
            _, index, child = children[int(wanted)]  # A position works for named children too.
            chosen = [(wanted, index, child)]
        if not chosen and wanted.isidentifier() and _has_attributes(value):
            chosen = [(wanted, wanted, getattr(value, wanted, None))]
        found = []
        for name, index, child in chosen:
            rest = keys[name.count(".") + 1 :]
            found += self.find(
                child, _join(key, name), (*address, index), rest, every, (*parents, value)
            )
        return found


def _is_named(name: str, keys: Pattern, every: bool) -> bool:
    """Whether `keys` select `name`. A dotted one, as `layer1.0`, takes a key for each part."""
    parts = name.split(".")
    fits = all([glob(keys[i], part) for i, part in enumerate(parts[: len(keys)])])
    return fits and (every or len(parts) <= len(keys))


def _has_attributes(value: object) -> bool:
    """Whether a key may name an attribute of `value`."""
    return not isinstance(value, (tuple, list, dict, Mapping, Tensor, nn.Module, type))


def is_plain_object(value: object) -> bool:
    is_dataclass = hasattr(type(value), "__dataclass_fields__")
    return _has_attributes(value) and not is_dataclass


def attributes(value: object) -> list[object]:
    """What a plain object holds."""
    slots = [name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, n, None) for n in slots)]


def _join(key: str, name: str) -> str:
    return key + "." + name if key else name


def leaves(value: object) -> list[Leaf]:
    """Every tensor in `value`, depth first."""
    return _Walk().leaves(value, "", (), ())


def tensors(value: object) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [leaf.tensor for leaf in leaves(value)]


def _is_loss_field(value: object, name: str) -> bool:
    """Whether `name` is a loss. A transformers model puts those first, but only with labels."""
    is_model_output = any([cls.__name__ == "ModelOutput" for cls in type(value).__mro__])
    return is_model_output and any([word in ("loss", "losses") for word in name.split("_")])


def find(value: object, pattern: Pattern) -> list[Leaf]:
    """The tensors that `pattern` selects: the first under plain keys, or all with a wildcard."""
    if isinstance(value, Tensor) and pattern in ((), ("*",), ("**",)):
        return [Leaf("", (), value)]
    if len(pattern) > MAX_DEPTH:
        raise AccessError(f"A selector has at most {MAX_DEPTH} keys. Leave some out.")
    return _Walk().find(value, "", (), pattern, has_wildcard(pattern), ())


def attribute_keys(value: object) -> set[str]:
    """The keys of the nearest tensors, also those inside plain objects, for an error's advice."""
    keys, queue = set(), [("", value)]
    for key, node in itertools.islice(queue, _MOST_NODES_FOR_ADVICE):  # The queue grows meanwhile.
        if isinstance(node, Tensor):
            keys.add(key)
        elif is_plain_object(node):
            held = getattr(node, "__dict__", {}).items()
            queue += [(_join(key, n), child) for n, child in held if str(n)[:1].isalpha()]
        else:
            queue += [(_join(key, name), child) for name, _, child in _children(node)]
    return keys


def nodes(value: object) -> list[object]:
    """`value` and everything in it, tensor or not."""
    return _Walk().nodes(value, ())


def is_same(first: object, second: object) -> bool:
    """Whether the two are one object. Traced code can rely only on comparing their tensors."""
    if not is_dynamo_compiling():
        return first is second
    ours, theirs = tensors(first), tensors(second)
    return len(ours) == len(theirs) and all([t is theirs[i] for i, t in enumerate(ours)])


def get(value: Any, address: Address) -> Any:
    for index in address:
        is_indexed = isinstance(value, (tuple, list, dict, Mapping))
        value = value[index] if is_indexed else getattr(value, str(index))
    return value


def containers(value: object, address: Address) -> list[Any]:
    """`value`, and each container in it on the way to `address`."""
    return [get(value, address[:end]) for end in range(len(address))]


def addresses_of(tensor: Tensor, value: object, known: Sequence[Address] = ()) -> list[Address]:
    """Where `tensor` is in `value`. Plain objects are looked into at the `known` addresses."""
    addresses = [leaf.address for leaf in leaves(value) if leaf.tensor is tensor]
    for address in known:
        if address not in addresses and _is_at(tensor, value, address):
            addresses.append(address)
    return addresses


def _is_at(tensor: Tensor, value: object, address: Address) -> bool:
    for index in address:
        value = child_at(value, index)
    return isinstance(value, Tensor) and value is tensor


def child_at(value: object, index: object) -> object:
    """The child of `value` at `index`, or None, as when the model has changed `value` meanwhile."""
    if _has_attributes(value):
        return getattr(value, str(index), None)
    found = [child for _, each, child in _children(value) if each == index]
    return found[0] if found else None


def _is_read_only(value: object, index: object) -> bool:
    if _has_attributes(value):
        # What a property returns may be made anew each time, or be stored anywhere.
        return isinstance(getattr(type(value), str(index), None), property)
    return isinstance(value, Mapping) and not hasattr(type(value), "__setitem__")


def can_replace(value: object, address: Address) -> bool:
    on_the_way = containers(value, address)
    return not any([_is_read_only(each, address[i]) for i, each in enumerate(on_the_way)])


def replace(value: Any, address: Address, tensor: Tensor, in_place: bool = False) -> Any:
    """`value` with `tensor` at `address`. Containers keep their types and all else that they hold.

    The containers on the way are copied. With `in_place`, only those that can't be changed are.
    """
    if not address:
        return tensor
    index: Any = address[0]
    old = get(value, (index,))
    new = replace(old, address[1:], tensor, in_place)
    if isinstance(value, tuple):
        return _tuple_with(value, index, new)
    if _is_read_only(value, index):
        raise AccessError(
            f"A tensor in a {type(value).__name__} can't be replaced, as that is read-only. "
            "Select the site that the tensor comes from."
        )
    if not isinstance(value, (list, dict, Mapping)):
        # `dataclasses.replace` would run `__post_init__` a second time.
        value = value if in_place else _copy_of_object(value)
        object.__setattr__(value, index, new)
        return value
    # A TensorDict can be locked.
    is_locked = hasattr(type(value), "lock_") and getattr(value, "is_locked", False)
    twin: Any = _copy_of_container(value) if is_locked or not in_place else value
    twin[index] = new
    if isinstance(value, dict) and type(value) is not dict:
        _keep_attribute_in_step(value, twin, index, old)
    return twin.lock_() if is_locked else twin


def _keep_attribute_in_step(value: object, twin: Any, key: Any, old: object) -> None:
    """Update the attribute that mirrors a replaced item, as many classes of dicts have one."""
    if not is_dynamo_compiling() and getattr(value, "__dict__", None) is value:
        object.__setattr__(twin, "__dict__", twin)
    elif key in getattr(value, "__dict__", ()) and is_same(getattr(value, key), old):
        object.__setattr__(twin, key, twin[key])


def _tuple_with(value: Any, index: int, new: object) -> object:
    items = list(value)
    items[index] = new
    cls = type(value)
    if cls is tuple or hasattr(cls, "n_fields"):  # The results of torch.max and the like.
        return cls(items)
    # A subclass's own constructor may take any arguments, so it is bypassed.
    twin = cls._make(items) if hasattr(cls, "_make") else tuple.__new__(cls, items)
    if not is_dynamo_compiling():
        for name, attribute in getattr(value, "__dict__", {}).items():
            vars(twin)[name] = new if attribute is value[index] else attribute
    return twin


def _copy_of_object(value: object) -> object:
    if not is_dynamo_compiling():
        return copy.copy(value)
    twin = object.__new__(type(value))
    # Old versions of Dynamo can't list attributes, and a plain dataclass has only its fields.
    is_plain = hasattr(value, "__dataclass_fields__") and not hasattr(value, "__post_init__")
    if not (OLD_DYNAMO and is_plain):
        for name, child in getattr(value, "__dict__", {}).items():
            object.__setattr__(twin, name, child)
    for name, _, child in _children(value):
        object.__setattr__(twin, name, child)
    return twin


def _copy_of_container(value: Any) -> Any:
    if hasattr(type(value), "__dataclass_fields__"):
        # Hugging Face's ModelOutput is a dict too, and may hold keys that aren't among its fields.
        twin = dataclasses.replace(value) if is_dynamo_compiling() else copy.copy(value)
        for key, child in value.items():
            twin[key] = child
        return twin
    # The `copy` that a subclass inherits from dict or list would give the base class.
    keeps_type = getattr(type(value), "copy", None) not in (None, dict.copy, list.copy)
    return value.copy() if type(value) in (dict, list) or keeps_type else copy.copy(value)
