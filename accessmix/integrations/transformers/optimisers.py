"""The heads in a trainer's optimiser, whether it builds that or was given it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from accessmix import torch_private
from accessmix.engines.optimizer_steps import parameter_ids
from accessmix.errors import AccessError
from accessmix.integrations.trainers import WrappedMethods
from accessmix.training.attached.connection import Connection
from accessmix.training.parallel.trainers import TrainerEngine
from accessmix.training.step import learning_rates


def join_optimisers(trainer: Any, connection: Connection, methods: WrappedMethods) -> None:
    def decayed(method: Callable[[nn.Module], list[str]], model: nn.Module) -> list[str]:
        """The decayed parameters. A "bias" or "norm" in a term's name must not exempt a head."""
        terms = [each for each in torch_private.children(connection.terms).values() if each]
        ids = {id(t.get_parameter(name)) for t in terms for name in _of_term(method, t)}
        own = {id(parameter) for parameter in connection.terms.parameters()}
        heads = {name: id(p) in ids for name, p in model.named_parameters() if id(p) in own}
        return [n for n in method(model) if n not in heads] + [n for n in heads if heads[n]]

    def with_rates(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_new = trainer.optimizer is None
        optimizer = method(*args, **kwargs)
        if is_new:
            learning_rates.split_groups(trainer.optimizer, [], connection.evaluator)
        return optimizer

    if learning_rates.rates_of(connection.evaluator):
        TrainerEngine(trainer).refuse_optimizer_without_groups()
        methods.wrap(trainer, "create_optimizer", with_rates)
    methods.wrap(trainer, "get_decay_parameter_names", decayed)
    connection.on_removal.append(lambda: _take_heads_out(trainer.optimizer, connection))
    if trainer.optimizer is not None:
        _add_heads(trainer.optimizer, connection)
        schedulers = [] if trainer.lr_scheduler is None else [trainer.lr_scheduler]
        learning_rates.split_groups(trainer.optimizer, schedulers, connection.evaluator)


def _of_term(method: Callable[[nn.Module], list[str]], term: Any) -> list[str]:
    """A term's decayed parameters. The site's path in a per-site head's name must not count."""
    of_sites = [
        f"heads.{site}.{name}" for site, head in term.heads.items() for name in method(head)
    ]
    return [name for name in method(term) if not name.startswith("heads.")] + of_sites


def _add_heads(optimizer: Optimizer, connection: Connection) -> None:
    """Add the heads to the group that learns fastest. A scheduler wouldn't know of a new one."""
    missing = {id(p) for p in connection.terms.parameters() if p.requires_grad} - parameter_ids(
        [optimizer]
    )
    heads = {name: p for name, p in connection.model.named_parameters() if id(p) in missing}
    for name, parameter in heads.items():
        if type(optimizer).__name__ == "Muon" and parameter.dim() != 2:
            raise AccessError(
                f"Muon trains only matrices, and the head's {name!r} is none. Make the head with "
                "bias=False, or build an optimiser that takes all parameters."
            )
    fastest = max(optimizer.param_groups, key=lambda g: g.get("initial_lr", g.get("lr")) or 0.0)
    fastest["params"] += heads.values()
    if "param_names" in fastest:
        fastest["param_names"] += heads


def _take_heads_out(optimizer: Optimizer | None, connection: Connection) -> None:
    heads = {id(parameter): parameter for parameter in connection.terms.parameters()}
    for group in getattr(optimizer, "param_groups", ()):
        stays = [id(parameter) not in heads for parameter in group["params"]]
        for key in {"params", "param_names"} & set(group):
            group[key][:] = [each for each, kept in zip(group[key], stays, strict=True) if kept]
    for parameter in heads.values():
        getattr(optimizer, "state", {}).pop(parameter, None)
