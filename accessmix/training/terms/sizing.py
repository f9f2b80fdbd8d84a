"""`materialize`: make the heads that depend on the sites, and size the lazy ones."""

from __future__ import annotations

import contextlib

import torch
from torch import nn

from accessmix.capture.collector import Args, Kwargs
from accessmix.core.scope import paused
from accessmix.errors import AccessError, listed, warn
from accessmix.model.untouched import keeping_modes, untouched
from accessmix.training.terms import heads
from accessmix.training.terms.evaluator import Evaluator
from accessmix.training.terms.term import Given


def materialize(evaluator: Evaluator, args: Args, kwargs: Kwargs, given: Given) -> None:
    """Make and size every head from one batch, and leave the model as it was."""
    given = evaluator.selection.with_arguments(evaluator.all_names(), given, kwargs)
    evaluator.before_pass(training=False)
    _size_heads(evaluator, evaluator.all_names(), args, kwargs, given, in_eval_mode=False)
    if _unsized(evaluator) and evaluator.net.training:
        # LayerDrop skips no layer in eval mode. A site that needs training mode is missed.
        with contextlib.suppress(AccessError):
            _size_heads(evaluator, _unsized(evaluator), args, kwargs, given, in_eval_mode=True)
    if _unsized(evaluator):
        warn(
            f"Some heads of the terms {listed(_unsized(evaluator))} have no size yet, as their "
            "sites didn't fire. Call materialize with another batch, or give them sizes."
        )


def _unsized(evaluator: Evaluator) -> list[str]:
    names = evaluator.all_names()
    return [n for n in names if any(map(nn.parameter.is_lazy, evaluator.term(n).parameters()))]


def _size_heads(
    evaluator: Evaluator,
    names: list[str],
    args: Args,
    kwargs: Kwargs,
    given: Given,
    in_eval_mode: bool,
) -> None:
    net = evaluator.net
    with torch.no_grad(), paused(), untouched(net, keep_new_layers=True), keeping_modes(net):
        if in_eval_mode:
            net.eval()
        _, tensors = evaluator.run_pass(names, args, kwargs, given)
    # The heads are made outside that block, whose random numbers would be drawn again later.
    # In eval mode, no head learns statistics from the batch. One may be the model's.
    with torch.no_grad(), paused(), keeping_modes(evaluator.terms):
        with untouched(net, random_state=False):
            for name, (evaluations, _) in evaluator.selection.pair(tensors, given).items():
                bound = evaluator.term(name)
                for evaluation in evaluations if bound.term.per_site else []:
                    bound.add_head(evaluation.calls.site).to(evaluation.tensor.device)
                with heads.following_their_inputs(bound.eval().own_heads()):
                    evaluator.values(name, evaluations, tensors, given)
