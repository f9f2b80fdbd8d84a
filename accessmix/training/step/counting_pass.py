"""A short pass without gradients, for the counts that a batch doesn't tell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from accessmix.model.probing import leaving_no_trace
from accessmix.model.untouched import untouched
from accessmix.training.teachers.arguments import Arguments
from accessmix.training.terms.criteria import Number
from accessmix.training.terms.evaluator import Evaluator
from accessmix.training.terms.masking import Basis
from accessmix.training.terms.pairing import Evaluation
from accessmix.training.terms.term import Given

Key = tuple[str, str, str]
"""A term, one of its sites, and the number of that site's call."""


class Part(NamedTuple):
    """What one evaluation of a term has counted."""

    key: Key
    count: Number  # type: ignore[assignment]
    shape: Sequence[int] = ()
    """The site's, if the loss doesn't count."""
    basis: Callable[[], Basis] | None = None


def key_of(name: str, evaluation: Evaluation) -> Key:
    return name, f"{evaluation.position} {evaluation.calls.site}", f"{evaluation.call}"


def run(
    evaluator: Evaluator,
    names: list[str],
    calls: Sequence[tuple[Arguments, Given]],
    like: Sequence[Part],
) -> list[list[Part]]:
    """`like` is from a whole pass, and shows whether one may stop at the last site."""
    is_optional = any(evaluator.term(name).term.optional for name in names)
    stop = not is_optional and all(part.key[2] == "0" for part in like if part.key[0] in names)
    found: list[list[Part]] = []
    with untouched(evaluator.terms), leaving_no_trace(evaluator.net):
        for call, given in calls:
            _, tensors = evaluator.run_pass(names, *call, given, only_counts=True, stop=stop)
            found.append([])
            for name, (evaluations, _) in evaluator.selection.pair(tensors, given).items():
                values = evaluator.values(name, evaluations, tensors, given, only_counts=True)
                for evaluation, value in zip(evaluations, values, strict=True):
                    # The basis is made now, as its function holds the site's tensor.
                    basis = None if value.basis is None else _returning(value.basis())
                    found[-1].append(Part(key_of(name, evaluation), value.count, (), basis))
    return found


def _returning(basis: Basis) -> Callable[[], Basis]:
    return lambda: basis
