"""What compiled code gets as `access_cfg`.

Dynamo can't trace OmegaConf's own methods. These classes give the same answers from OmegaConf's
nodes in plain Python, and Dynamo guards on what they read, so a changed value recompiles.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from omegaconf import MISSING, DictConfig, ListConfig, Node
from omegaconf.errors import ConfigKeyError, MissingMandatoryValue

from accessmix.core.state import here
from accessmix.errors import AccessError
from accessmix.mixin.config import DEFAULT_GUID, INITIAL_CONFIG
from accessmix.torch_private import eager_only

# Eager code makes a guid's config when it is first read. Traced code can't, and reads these.
_INITIAL = DictConfig(INITIAL_CONFIG)
_EMPTY = DictConfig({})


def traced_config(guid: str) -> TracedConfig:
    config = here.state.flags.configs.get(guid)
    if config is None:
        config = _INITIAL if guid == DEFAULT_GUID else _EMPTY
    return TracedConfig(config)


@eager_only
def _refuse_write(*_: object, **__: object) -> NoReturn:
    raise AccessError("Compiled code can't write to access_cfg. Set it before the forward pass.")


class _ReadOnlyView:
    """What the views of a `DictConfig` and of a `ListConfig` share.

    Each view also inherits from the class that it imitates, so that `isinstance` agrees.
    """

    _content: Any

    def __init__(self, config: DictConfig | ListConfig) -> None:
        # With these attributes, OmegaConf's functions work on the view after a graph break.
        object.__setattr__(self, "_content", config._content)
        object.__setattr__(self, "_metadata", config._metadata)
        object.__setattr__(self, "_parent", config._parent)
        object.__setattr__(self, "_flags_cache", None)

    def __len__(self) -> int:
        return len(self._content)

    def __bool__(self) -> bool:
        return len(self._content) > 0

    def __eq__(self, other: object) -> bool:
        return _plain(self) == _plain(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(str(self))

    __setitem__ = __setattr__ = __delitem__ = __delattr__ = _refuse_write


class TracedConfig(_ReadOnlyView, DictConfig):
    """A read-only view of a `DictConfig`."""

    pop = _refuse_write

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._content))

    def __contains__(self, key: object) -> bool:
        return key in self._content and not _is_missing(self._content[key])

    def __getitem__(self, key: Any) -> Any:
        if key not in self._content:
            raise ConfigKeyError(f"Missing key {key}")
        return _read(self._content[key], key)

    def __getattr__(self, key: str) -> Any:
        if key not in self._content:
            # Dynamo's `getattr` and `hasattr` don't catch OmegaConf's subclass of this error.
            raise AttributeError(f"Missing key {key}")
        return self[key]

    def get(self, key: Any, default_value: Any = None) -> Any:
        return self[key] if key in self else default_value  # noqa: SIM401 - this is `get`.

    def keys(self) -> Any:
        return dict.fromkeys(self._content).keys()

    def values(self) -> Any:
        return [self[key] for key in self._content]

    def items(self) -> Any:
        return {key: self[key] for key in self._content}.items()


class TracedList(_ReadOnlyView, ListConfig):
    """A read-only view of a `ListConfig`."""

    append = insert = pop = sort = _refuse_write

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self[:]))

    def __contains__(self, item: object) -> bool:
        return any([_plain(node) == _plain(item) for node in self._content])

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [_read(node, index) for node in self._content[index]]
        return _read(self._content[index], index)

    def __add__(self, other: Any) -> Any:
        return [*self, *other]

    def __radd__(self, other: Any) -> Any:
        return [*other, *self]

    def index(self, x: object, start: int | None = None, end: int | None = None) -> int:
        for position in range(len(self))[start:end]:
            if _plain(self._content[position]) == _plain(x):
                return position
        raise ValueError("Item not found in ListConfig")

    def count(self, x: object) -> int:
        return sum([_plain(node) == _plain(x) for node in self._content])

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Give torch real lists, as in `torch.tensor(cfg.weights)`: a graph can't hold a view."""
        keywords = {name: _with_lists(value) for name, value in (kwargs or {}).items()}
        return function(*_with_lists(args), **keywords)


def _with_lists(value: Any) -> Any:
    if isinstance(value, TracedList) or type(value) is list:
        return [_with_lists(item) for item in value]
    if type(value) is tuple:
        return tuple([_with_lists(item) for item in value])
    return value


def _stored(node: Any) -> Any:
    """What a node holds: a value, or the nodes of its children, or `???`, `${...}` or None."""
    return node._content if isinstance(node, (DictConfig, ListConfig)) else node._val


def _is_missing(node: Node) -> bool:
    stored = _stored(node)
    return isinstance(stored, str) and stored == MISSING


def _read(node: Node, key: object) -> Any:
    stored = _stored(node)
    if _is_missing(node):
        raise MissingMandatoryValue(f"Missing mandatory value: {key}")
    if isinstance(stored, str) and "${" in stored:
        return _resolve(node)
    if stored is not None and isinstance(node, DictConfig):
        return TracedConfig(node)
    if stored is not None and isinstance(node, ListConfig):
        # Dynamo takes only a real list in `x[:, cfg.channels]`.
        return _plain(node) if _can_be_index(node) else TracedList(node)
    return stored


def _can_be_index(node: Node) -> bool:
    """Whether `node` is a whole number, or a list of them at any depth."""
    stored = _stored(node)
    if isinstance(stored, list):
        return all([_can_be_index(item) for item in stored])
    return isinstance(stored, int)


@eager_only
def _resolve(node: Any) -> Any:
    """The value of an interpolation, read outside the graph because it may call any resolver."""
    return node._get_parent()[node._key()]


def _plain(value: object) -> object:
    """`value` as dicts and lists. As in OmegaConf, a tuple equals a list and `???` equals `???`."""
    if isinstance(value, Node):
        stored = _stored(value)
        value = _resolve(value) if isinstance(stored, str) and "${" in stored else stored
        return _plain(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value
