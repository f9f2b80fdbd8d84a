"""The process-wide flag and config, kept per guid."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from accessmix.core.keep import KeepOptions
from accessmix.core.state import global_flags, here, lock
from accessmix.engines import patches
from accessmix.errors import AccessError, check_flag, check_keys
from accessmix.nodes import plain
from accessmix.torch_private import eager_only

if TYPE_CHECKING:
    from omegaconf import DictConfig

# omegaconf is imported where it is used: it would double the time that `import accessmix` takes.

DEFAULT_GUID = "default"
OPTIONS = {"detach": False, "convert_to_cpu": False, "copy": True}
INITIAL_CONFIG = {"detach": False, "convert_to_cpu": False}  # Other guids start empty.


# Each registration reads the options, and looking them up is faster than making a named tuple.
_BOTH = (False, True)
_ALL_OPTIONS = [[[KeepOptions(a, b, c) for c in _BOTH] for b in _BOTH] for a in _BOTH]


@eager_only
def set_enabled(enabled: bool, guid: str | None) -> None:
    with lock:
        if enabled:
            get_config(guid)
            for patch in patches.for_the_flag():
                patch.acquire(global_flags)
        global_flags.enabled[guid or DEFAULT_GUID] = enabled
        global_flags.any_enabled = any(global_flags.enabled.values())
        if not global_flags.any_enabled:
            patches.release_all(global_flags)


def is_enabled(guid: str | None) -> bool:
    current = here.state.flags
    return current.any_enabled and current.enabled.get(guid or DEFAULT_GUID, False)


@eager_only
def get_config(guid: str | None) -> DictConfig:
    guid = guid or DEFAULT_GUID
    if guid not in global_flags.configs:
        from omegaconf import DictConfig

        start = INITIAL_CONFIG if guid == DEFAULT_GUID else {}
        global_flags.configs.setdefault(guid, DictConfig(start))
    config: DictConfig = global_flags.configs[guid]
    return config


def guid_of(owner: object) -> str:
    # A plain `getattr` that misses on a module costs as much as the rest of a registration.
    if "model_guid" in owner.__dict__ or hasattr(type(owner), "model_guid"):
        return getattr(owner, "model_guid", None) or DEFAULT_GUID
    return DEFAULT_GUID


def get_options(config: Any) -> KeepOptions:
    """`detach`, `convert_to_cpu` and `copy`, as a live config has them now."""
    # This reads OmegaConf's nodes directly, as `config[key]` is slow and Dynamo can't trace it.
    nodes = {} if config is None else config._content
    detach = getattr(nodes["detach"], "_val", None) if "detach" in nodes else False
    to_cpu = getattr(nodes["convert_to_cpu"], "_val", None) if "convert_to_cpu" in nodes else False
    copy = getattr(nodes["copy"], "_val", None) if "copy" in nodes else True
    if not (type(detach) is type(to_cpu) is type(copy) is bool):
        detach, to_cpu, copy = [_checked_option(key, config.get(key)) for key in OPTIONS]
    # Dynamo 2.9 takes no bool as an index.
    return _ALL_OPTIONS[1 if detach else 0][1 if to_cpu else 0][1 if copy else 0]


def _checked_option(key: str, value: object) -> bool:
    return OPTIONS[key] if value is None else check_flag(value, f"The access option {key!r}")


def _checked(values: Mapping[str, object]) -> dict[str, object]:
    for key in OPTIONS:
        _checked_option(key, values.get(key))
    return dict(values)


@eager_only
def set_access_cfg(cfg: DictConfig, guid: str | None = None) -> None:
    """Replace the config of `guid` with a resolved, writable copy of `cfg`. Any key is allowed."""
    from omegaconf import DictConfig

    if not isinstance(cfg, DictConfig):
        raise TypeError(
            f"cfg must be a DictConfig, not {type(cfg).__name__}. Wrap it in OmegaConf.create, "
            "or call AccessMixin.update_access_cfg."
        )
    values = _checked(plain(cfg, "the access config", required=False))
    global_flags.configs[guid or DEFAULT_GUID] = DictConfig(values, flags={"allow_objects": True})


@eager_only
def update_config(values: Mapping[str, Any], guid: str | None) -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f"cfg must be a dict, not {type(values).__name__}.")
    config = get_config(guid)
    for key, value in _checked(plain(values, "the access config", required=False)).items():
        config[key] = plain(value, f"the access config's {key!r}", required=False)


@eager_only
def configure(node: Mapping[str, Any] | DictConfig | None, guid: str | None = None) -> None:
    """Set the flag and the config from `enabled`, `detach`, `convert_to_cpu` and `copy`.

    A key that is left out takes its default, so `None` turns the flag off. Keys that you added to
    the config yourself stay.

    >>> am.configure({"enabled": True, "detach": True})
    >>> am.AccessMixin.is_access_enabled()
    True
    >>> am.configure(None)
    """
    values = plain({} if node is None else node, "the access config")
    if not isinstance(values, Mapping):
        raise AccessError(
            f"configure takes a dict or a DictConfig, not {values!r}. Hydra gives a group's option "
            "as plain text when it can't find the group: add pkg://accessmix.conf to "
            "hydra.searchpath."
        )
    check_keys(values, ["enabled", *OPTIONS], "the access config")
    enabled = check_flag(values.get("enabled", False), "The access option 'enabled'")
    update_config({key: values.get(key, default) for key, default in OPTIONS.items()}, guid)
    set_enabled(enabled, guid)
