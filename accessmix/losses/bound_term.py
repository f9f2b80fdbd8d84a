"""A term bound to a model: its heads, and its value for the tensors of one pass."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from accessmix.collect import Found
from accessmix.core import torch_private
from accessmix.core.selectors import OUTPUT, REGISTERED, has_wildcard, parse_required, site_name
from accessmix.core.taps import Tap
from accessmix.core.tree import Tree, never_called
from accessmix.core.wiring import make_routes
from accessmix.errors import AccessError, nearest
from accessmix.losses.term import GIVEN, TEACHER, Term
from accessmix.untouched import keeping_modes


@torch_private.run_while_tracing
def _head_name(site: str) -> str:
    """A site as a module's name, which can't hold a dot. Checkpoints store it: never change it."""
    return "@" + quote(site, safe="/:").replace(".", ",")


def _merged(groups: list[Found]) -> Found:
    return {site: tensors for group in groups for site, tensors in group.items()}


class BoundTerm(nn.Module):
    def __init__(self, name: str, term: Term, net: nn.Module) -> None:
        super().__init__()
        self.name = name
        self.training = net.training
        self.term = copy.copy(term)
        tree = Tree(net)
        paths = {id(module): path for path, module in tree.modules().values()}
        self.head_path: tuple[str, ...] | None = None
        self.head: nn.Module | None = None
        self.heads = nn.ModuleDict()
        self.templates: list[nn.Module] = []  # A list doesn't register what it holds.
        self.loss = None if id(term.loss) in paths else term.loss
        if isinstance(term.head, str):
            self.head_path = self._check_path(tree, term.head)
        elif term.head is not None and term.per_site:
            self.templates.append(term.head)
            self._add_known_heads(tree)
        elif id(term.head) in paths:
            self.head_path = tuple(paths[id(term.head)].split("."))
        else:
            self.head = term.head

    def _check_path(self, tree: Tree, path: str) -> tuple[str, ...]:
        selectors = parse_required(path)
        found = [entry for selector in selectors for entry in tree.select(selector).values()]
        if (
            len(found) != 1
            or not found[0][0]
            or selectors[0].kind != OUTPUT
            or selectors[0].pattern
        ):
            raise AccessError(f"The head of {self.name!r} must be one module's path, not {path!r}.")
        return tuple(found[0][0].split("."))

    def _add_known_heads(self, tree: Tree) -> None:
        """Sites that a wildcard leaves open get their heads in `materialize`."""
        for selector, routes in make_routes(tree, Tap(), self.term._selectors)[1]:
            may_not_fire = selector.kind == REGISTERED and "*" in selector.text
            if not (may_not_fire or has_wildcard(selector.pattern)):
                for route in routes:
                    if not never_called(tree, route.path, route.module) or route.kind == REGISTERED:
                        self._add_head(
                            site_name(route.path, route.kind, ".".join(selector.pattern))
                        )

    def _add_head(self, site: str) -> nn.Module:
        name = _head_name(site)
        if name not in self.heads:
            self.heads[name] = copy.deepcopy(self.templates[0])
        return self.heads[name]

    def _head_for(self, net: nn.Module, site: str) -> nn.Module | None:
        if self.head_path is not None:
            # The wrappers of compile and checkpointing pass attributes on; DDP doesn't.
            head = net.module if isinstance(net, DistributedDataParallel) else net
            for name in self.head_path:
                head = getattr(head, name)
            return head
        if not self.term.per_site:
            return self.head
        if _head_name(site) not in self.heads:
            raise AccessError(
                f"The term {self.name!r} has no head for {site!r} yet. Call "
                "model.materialize(x, ...) once, before you build the optimiser."
            )
        return self.heads[_head_name(site)]

    def size_heads(
        self, net: nn.Module, own: list[Found], taught: list[Found], given: Mapping[str, Any]
    ) -> None:
        """Run the term in eval mode, so that no head learns statistics from the batch."""
        for site, tensors in _merged(own[: len(self.term._selectors)]).items():
            if self.term.per_site:
                self._add_head(site).to(tensors[0].device)
        with keeping_modes(self):
            self.eval().value(net, own, taught, given)

    def value(
        self,
        net: nn.Module,
        own: list[Found],
        taught: list[Found],
        given: Mapping[str, Any],
    ) -> tuple[Tensor, int]:
        """The unweighted loss, and how many times the weight counts in it.

        `own` and `taught` start with what this term's selectors found, and lose it.
        """
        term = self.term
        found = _merged([own.pop(0) for _ in term._selectors])
        others = [
            _merged([(taught if entry.source == TEACHER else own).pop(0) for _ in entry.selectors])
            for entry in term._inputs
        ]
        values = []
        for position, (site, tensors) in enumerate(found.items()):
            head = self._head_for(net, site)
            for call, tensor in enumerate(tensors):
                inputs, sources = [], []
                for index, entry in enumerate(term._inputs):
                    if entry.source == GIVEN:
                        source, value = (
                            f"aux_inputs[{entry.key!r}]",
                            self._given(site, given, entry.key),
                        )
                    else:
                        source, value = self._paired(found, position, call, others[index])
                        source = (
                            f"the teacher's {source!r}" if entry.source == TEACHER else repr(source)
                        )
                    inputs.append(value.detach() if entry.detach else value)
                    sources.append(source)
                value = self._one(site, tensor, head, inputs, sources)
                values.append(value / len(tensors) if term.reduction == "sum" else value)
        if len(values) == 1:
            return values[0], 1
        total = sum(values[1:], values[0])
        return (total, len(found)) if term.reduction == "sum" else (total / len(values), 1)

    def _given(self, site: str, given: Mapping[str, Any], key: str) -> Any:
        if key not in given:
            hint = "" if is_dynamo_compiling() else nearest(key, map(str, given))
            raise AccessError(
                f"The term {self.name!r} at {site!r} needs aux_inputs[{key!r}], which is missing."
                f"{hint} Call model(x, aux_inputs={{{key!r}: ...}}), or set training_only."
            )
        return given[key]

    def _paired(self, found: Found, position: int, call: int, other: Found) -> tuple[str, Tensor]:
        if len(other) not in (1, len(found)):
            raise AccessError(
                f"The term {self.name!r} can't pair its sites {list(found)} with the input sites "
                f"{list(other)}. Select one input site, or one for each."
            )
        site, source = list(found)[position], list(other)[position if len(other) > 1 else 0]
        if len(other[source]) not in (1, len(found[site])):
            raise AccessError(
                f"The term {self.name!r} can't pair the {len(found[site])} calls of {site!r} with "
                f"the {len(other[source])} calls of {source!r}. Select an input that fires once, "
                "or as often."
            )
        return source, other[source][call if len(other[source]) > 1 else 0]

    def _one(
        self,
        site: str,
        tensor: Tensor,
        head: nn.Module | None,
        inputs: list[Any],
        sources: list[str],
    ) -> Tensor:
        term = self.term
        where = f"The term {self.name!r} at {site!r}"
        must_train = self.training and torch.is_grad_enabled() and not term.detach
        if must_train and not tensor.requires_grad:
            raise AccessError(
                f"{where} would train nothing in the model: the tensor has no graph. It was "
                "detached or made under no_grad, or all before it is frozen. Select a later site, "
                "or set detach=True on the term to train only its head."
            )
        value: Any = tensor.detach() if term.detach else tensor
        loss = term.loss if self.loss is None else self.loss
        try:
            value = value if head is None else head(value)
            value = value if loss is None else loss(value, *inputs)
        except AccessError as error:
            partners = ", with " + " and ".join(sources) if sources else ""
            raise AccessError(f"{where}{partners}: {error.args[0]}") from error
        except Exception as error:
            if not is_dynamo_compiling() and hasattr(error, "add_note"):
                error.add_note(f"{where} raised this, on a tensor of shape {list(tensor.shape)}.")
            raise
        if not isinstance(value, Tensor) or value.numel() != 1:
            got = (
                f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            )
            raise AccessError(
                f"{where} must give a tensor of one number, but gave {got}. "
                "Give it a loss that reduces, such as torch.mean."
            )
        if must_train and not value.requires_grad:
            raise AccessError(
                f"{where} would train nothing: its head or loss returns a value with no graph. "
                "Remove the detach, item or argmax from it."
            )
        return value.reshape(()).to(torch.promote_types(value.dtype, torch.float32))
