"""What a mixture-of-experts router did in a pass: its logits, its scoring and its choice.

All three are read from further sites: the calls that score and choose, and the integers that are
returned, in the site's module and in its parent. Names and shapes say which of them belong to the
router. Their values are then compared with the site's on the device, so that nothing waits for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accessmix import torch_private
from accessmix.core.sites.kinds import FUNCTION, OUTPUT
from accessmix.core.sites.selectors import Selector, split_path
from accessmix.core.sites.tree import Tree, only_holds_modules
from accessmix.core.taps import TensorRecord
from accessmix.engines.tensors import whole
from accessmix.errors import AccessError

_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "softplus": "sqrtsoftplus"}
"""The name of each scoring, by the function that is given the logits."""
_BIASES = ("e_score_correction_bias", "expert_bias")
_CHOOSERS = ("topk", "argmax", "multinomial")

_SCORING_SITES = [f"{name}.*:input" for name in _SCORINGS] + ["softmax.*", "sigmoid.*", "sqrt.*"]
_CHOOSING_SITES = [f"{name}.*:input" for name in _CHOOSERS]
_CHOOSING_SITES += ["topk.*:output.1", "argmax.*", "multinomial.*"]

_SELECT_THE_LOGITS = (
    "Select the logits where they are scored, as in 'blocks.*.moe@softmax:input', or give the term "
    "a loss of your own."
)


class RouterCall(NamedTuple):
    """One call of a router."""

    logits: Tensor
    """The router's logits `[..., experts]`, shaped like the site."""
    scoring: str
    """The scoring, for `probabilities`: "softmax", "sigmoid" or "sqrtsoftplus"."""
    chosen: Tensor | None
    """A mask like the site, 1.0 where the token went to the expert; None if that is unknown."""
    top_k: int | None


class _Call(NamedTuple):
    function: str
    argument: Tensor
    result: Tensor


class _Work(NamedTuple):
    """What a module did in one call."""

    calls: list[_Call]
    outputs: list[Tensor]


class _Choice(NamedTuple):
    experts: Tensor
    """The chosen experts: `[tokens, k]` numbers, or else a boolean `[tokens, experts]`."""
    weights: list[Tensor]
    """The floating-point tensors that were returned in the same shape."""


def selectors_for(tree: Tree, selectors: list[Selector]) -> list[Selector]:
    """The further sites that `read` needs for a term's sites. Each may yield nothing."""
    routers = {path for selector in selectors for path, _ in tree.select(selector).values()}
    parents = {_parent(path) for path in routers} - routers
    parents = {path for path in parents if not only_holds_modules(_module_at(tree, path))}
    activations = {
        child_path
        for path in routers | parents
        for child_path, child in tree.match((*split_path(path), "*")).values()
        if _is_activation(child)
    }
    # Unlike `*`, `***` passes over a lone tensor, which spares a copy of each block's output.
    wanted = [
        (routers, OUTPUT, ["*"]),
        (parents, OUTPUT, ["***"]),
        (routers | parents, FUNCTION, _SCORING_SITES + _CHOOSING_SITES),
        (activations, FUNCTION, _SCORING_SITES),
    ]
    return [
        Selector(kind.site(path, key), split_path(path), kind, (key,))
        for paths, kind, keys in wanted
        for path in _with_wildcards(tree, paths)
        for key in keys
    ]


def _with_wildcards(tree: Tree, paths: set[str]) -> list[str]:
    """Fewer paths for the same modules, because each selector is matched in each pass."""
    found, left = [], set(paths)
    for path in sorted(paths):
        if path in left:
            starred = ["*" if name.isdecimal() else name for name in split_path(path)]
            by_class = [*starred[:-1], f"<{type(_module_at(tree, path)).__name__}>"]
            for segments in (starred, by_class, split_path(path)):
                reached = {each for each, _ in tree.match(tuple(segments)).values()}
                if path in reached and reached <= paths:
                    found.append(".".join(segments))
                    left -= reached
                    break
    return found


def _module_at(tree: Tree, path: str) -> nn.Module:
    return next(iter(tree.match(split_path(path)).values()))[1]


def _parent(path: str) -> str:
    return ".".join(path.split(".")[:-1])


def _is_activation(module: nn.Module) -> bool:
    """Whether `module` holds nothing, like `nn.Sigmoid`. Its work counts as its parent's."""
    return not (torch_private.children(module) or [*module.parameters(), *module.buffers()])


def bias_of(tree: Tree, path: str) -> Tensor:
    """The bias that the router at `path` adds to its scores when it chooses experts.

    It is put in float32 for good, because half precision would round its small changes away.
    """
    for module in (_module_at(tree, path), _module_at(tree, _parent(path))):
        tensors = [*module.named_buffers(), *module.named_parameters()]
        found = [tensor for name, tensor in tensors if name.split(".")[-1] in _BIASES]
        if len(found) == 1:
            if found[0].element_size() < 4:
                found[0].data = found[0].data.float()
            return found[0]
    raise AccessError(
        f"The router at {path!r} has no bias to move, which is one tensor named "
        f"{' or '.join(_BIASES)}. Use LoadBalance for this model."
    )


def probabilities(logits: Tensor, scoring: str) -> Tensor:
    """The router's scores, normalised over the experts, in float32 or wider."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    # Logarithms keep a row whose scores all underflow from being 0 / 0.
    if scoring == "sigmoid":
        logits = F.logsigmoid(logits)
    elif scoring == "sqrtsoftplus":
        logits = torch.where(logits < -40, logits, F.softplus(logits.clamp(min=-40)).log()) / 2
    return logits.softmax(-1)


def read(
    record: TensorRecord, tensor: Tensor, records: Sequence[TensorRecord], only_logits: bool = False
) -> RouterCall:
    """What the router did when `record` fired. The gradient goes through `tensor`, its copy."""
    own, parent = _work_around(record, records)
    deciding = own if _choosers(own, tensor) else parent
    chooser = _chooser(deciding, tensor)
    # A block may return any integers, such as a mask. They count only if they come with the
    # site, or if there is a call to compare them with.
    beside = _returned(own, tensor, chooser) if record.route.list_name == "outputs" else None
    returned = beside or (None if chooser is None else _returned(deciding, tensor, chooser))
    scorers = _scorers(record, own, parent, chooser or returned)
    if not scorers:  # The scoring happens further away, so the site has to hold the logits.
        is_normalised = (tensor >= 0).all() & ((tensor.detach().sum(-1) - 1).abs() < 0.02).all()
        _require(~is_normalised, f"{record.site!r} holds probabilities. {_SELECT_THE_LOGITS}")
        return RouterCall(tensor, "softmax", None, None)
    logits, fits = _logits(record, tensor, scorers, chooser or returned)
    scoring = _SCORINGS[scorers[0].function]
    if only_logits:  # These may be from before the router's noise or its temperature.
        return RouterCall(logits, scoring, None, None)
    _require(
        fits,
        f"{record.site!r} is neither what its router scores over the experts, nor those scores. "
        + _SELECT_THE_LOGITS,
    )
    if len(scorers) > 1:  # The module may hold a second router, and the choice be that one's.
        chooser, returned = None, beside
    choice = _agreed(record, chooser, returned)
    if choice is None:
        return RouterCall(logits, scoring, None, None)
    chosen = _as_mask(choice.experts, tensor).reshape(tensor.shape).float()
    is_mask = choice.experts.dtype == torch.bool
    return RouterCall(logits, scoring, chosen, None if is_mask else choice.experts.shape[-1])


def _work_around(record: TensorRecord, records: Sequence[TensorRecord]) -> tuple[_Work, _Work]:
    """The work of the module's call in which `record` fired, and that of its parent since."""
    path = record.route.path
    # Dynamo can be relied on to compare only tensors.
    at = [index for index, each in enumerate(records) if each.tensor is record.tensor][0]  # noqa: RUF015
    before: list[TensorRecord] = []
    is_at_end = _is_output(record, path)
    for each in reversed(records[:at]):
        if _owner(each) == path:
            is_at_end = is_at_end and _is_output(each, path)
            if each.site == record.site or (_is_output(each, path) and not is_at_end):
                break
            before.insert(0, each)
    own = [*before, record]
    outer: list[TensorRecord] = []
    for each in records[at + 1 :]:
        owner = _owner(each)
        if owner == path:
            has_ended = _is_output(own[-1], path) and not _is_output(each, path)
            if has_ended or outer or each.site == record.site:
                break
            own.append(each)
        elif owner == _parent(path):
            if outer and _is_output(outer[-1], owner) and not _is_output(each, owner):
                break
            outer.append(each)
    return _work(own), _work(outer)


def _owner(record: TensorRecord) -> str | None:
    """The path of the module whose work the record is."""
    route = record.route
    if route.kind is FUNCTION:
        return _parent(route.path) if _is_activation(route.module) else route.path
    return None if route.list_name == "inputs" else route.path


def _is_output(record: TensorRecord, path: str) -> bool:
    return record.route.list_name == "outputs" and record.route.path == path


def _work(records: Sequence[TensorRecord]) -> _Work:
    """The calls and outputs in `records`, without repeats under keys that other terms asked for."""
    work, arguments = _Work([], []), {}
    for record in records:
        key = record.key
        if record.route.kind is OUTPUT and "-" not in key:
            work.outputs.append(record.tensor)
        elif record.route.kind is FUNCTION and "." in key.split(":")[0]:
            function = key.split(".")[0]
            if key.endswith(":input"):
                arguments[function] = record.tensor
            elif key.endswith(":output.1") == (function == "topk") and function != "softplus":
                function = "softplus" if function == "sqrt" else function
                if function in arguments:
                    work.calls.append(_Call(function, arguments.pop(function), record.tensor))
    return work


def _has_rows_of(site: Tensor, other: Tensor) -> bool:
    """Whether `other` has one row for each token, however its tokens are laid out."""
    return other.dim() > 0 and other.shape[:-1].numel() == site.shape[:-1].numel()


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def _choosers(work: _Work, site: Tensor) -> list[_Call]:
    """The calls that choose experts. One that chooses a group has fewer scores, and is left out."""
    return [
        call
        for call in work.calls
        if call.function in _CHOOSERS
        and _has_rows_of(site, call.argument)
        and call.argument.shape[-1] == site.shape[-1]
    ]


def _chooser(work: _Work, site: Tensor) -> _Choice | None:
    calls = _choosers(work, site)
    if len(calls) != 1:
        return None
    _, scores, experts = calls[0]
    experts = experts[..., None] if experts.dim() < scores.dim() else experts
    # Where experts choose tokens, the result has other rows.
    return _Choice(_rows(experts), []) if experts.shape[:-1] == scores.shape[:-1] else None


def _returned(work: _Work, site: Tensor, chooser: _Choice | None) -> _Choice | None:
    """The one tensor among the outputs that can be a choice."""
    count, found = site.shape[-1], []
    for output in work.outputs:
        if output.is_floating_point():
            continue
        is_bool = output.dtype == torch.bool
        weights = [w for w in work.outputs if w.is_floating_point() and w.shape == output.shape]
        if output.dim() > 1 and _has_rows_of(site, output) and output.shape[-1] <= count:
            takes_all = chooser is not None and chooser.experts.shape[-1] == count and not is_bool
            is_mask = output.shape[-1] == count and not takes_all
            if is_mask or not is_bool:
                experts = _rows(output.bool() if is_mask else output)
                found.append(_Choice(experts, [_rows(each) for each in weights]))
        elif output.shape == site.shape[:-1] and weights and not is_bool and chooser is None:
            found.append(_Choice(output.reshape(-1, 1), []))
    return found[0] if len(found) == 1 else None


def _agreed(
    record: TensorRecord, chooser: _Choice | None, returned: _Choice | None
) -> _Choice | None:
    """The choice that counts. A router may return fewer experts than it chose, but no others."""
    if chooser is None or returned is None:
        return chooser or returned
    experts = returned.experts
    is_mask = experts.dtype == torch.bool
    for weights in [] if is_mask else returned.weights:
        experts = experts.masked_fill(weights == 0, -1)  # Such a number only fills its place.
    _require(
        (_as_mask(experts, record.tensor) <= _as_mask(chooser.experts, record.tensor)).all(),
        f"The router at {record.site!r} returns other experts than those that it chose from its "
        "scores. Give the term a loss of your own, with the site of the choice among its inputs.",
    )
    is_narrower = not is_mask and experts.shape[-1] < chooser.experts.shape[-1]
    return returned if is_narrower else chooser


def _as_mask(experts: Tensor, site: Tensor) -> Tensor:
    """The choice as a boolean `[tokens, experts]`. A number such as -1 stands for no expert."""
    if experts.dtype == torch.bool:
        return experts
    count = site.shape[-1]
    columns = experts.long().masked_fill((experts < 0) | (experts > count), count)
    mask = torch.zeros(experts.shape[0], count + 1, dtype=torch.bool, device=experts.device)
    return mask.scatter(-1, columns, True)[:, :count]


def _scorers(
    record: TensorRecord, own: _Work, parent: _Work, choice: _Choice | None
) -> list[_Call]:
    """The calls that score all experts, or the chosen ones, or all and some shared ones."""
    site = record.tensor
    count, top_k = site.shape[-1], 0 if choice is None else choice.experts.shape[-1]
    inner, outer = [
        [c for c in work.calls if c.function in _SCORINGS and _has_rows_of(site, c.argument)]
        for work in (own, parent)
    ]
    candidates = [
        [call for call in calls if call.argument.shape[-1] == width]
        for calls in (inner, outer)
        for width in (count, top_k)
    ]
    candidates += [[c for c in calls if c.argument.shape[-1] > count] for calls in (inner, outer)]
    for calls in candidates:
        if len({call.function for call in calls}) > 1:
            raise AccessError(
                f"The router at {record.site!r} scores its experts in more than one way. Move the "
                "scoring that doesn't route to another module, or give the term a loss of your own."
            )
        if calls:
            return calls
    return []


def _logits(
    record: TensorRecord, tensor: Tensor, scorers: list[_Call], choice: _Choice | None
) -> tuple[Tensor, Tensor]:
    """The router's logits, and whether the site is what one of the `scorers` took or gave."""
    site, logits, fits = _rows(record.tensor.detach()), _rows(tensor), []
    for function, argument, result in scorers:
        argument = _rows(argument)
        given, scores = argument.detach(), _rows(result.detach())
        if scores.shape != given.shape:
            continue
        # This finds a softmax over the tokens, so it needs no precision.
        is_scored = torch.isclose(scores.float(), _scores(function, given), 0.1, 1e-3, True).all()
        if given.shape[-1] >= site.shape[-1]:
            given = given[:, : site.shape[-1]]
            fits.append(is_scored & (_is_close(given, site) | given.isneginf()).all())
        elif choice is not None:
            taken = site.gather(-1, choice.experts.long().clamp(0, site.shape[-1] - 1))
            fits.append(is_scored & _is_close(given.sort().values, taken.sort().values).all())
        if scores.shape == site.shape:
            holds_scores = is_scored & _is_close(scores, site).all() & ~fits[-1]
            logits = torch.where(holds_scores, _through(function, _rows(tensor), argument), logits)
            fits.append(holds_scores)
    any_fits = torch.stack([site.new_zeros((), dtype=torch.bool), *fits]).any()
    return logits.reshape(tensor.shape), any_fits


def _scores(function: str, logits: Tensor) -> Tensor:
    logits = logits.float()
    if function == "softplus":
        return F.softplus(logits).sqrt()
    return logits.softmax(-1) if function == "softmax" else logits.sigmoid()


def _through(function: str, scores: Tensor, logits: Tensor) -> Tensor:
    """`logits`, whose gradient goes through `scores` as far as those determine them."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    is_invertible = (scores > max(1e-15, torch.finfo(scores.dtype).tiny)) & (scores < 1)
    safe, logits = torch.where(is_invertible, scores, 0.5).to(dtype), logits.to(dtype)
    if function == "softmax":  # Probabilities don't hold a shift of all logits.
        inverse = safe.log() + logits.logsumexp(-1, keepdim=True)
    else:
        inverse = safe.logit() if function == "sigmoid" else safe.square().expm1().log()
    return torch.where(is_invertible, logits.detach() + (inverse - inverse.detach()), logits)


def _is_close(first: Tensor, second: Tensor) -> Tensor:
    """Where two tensors are equal but for a cast, which a compiler may also leave out.

    An overflow is no mismatch.
    """
    formats = [torch.finfo(first.dtype), torch.finfo(second.dtype)]
    relative = max([1e-4, *[2 * each.eps for each in formats]])
    absolute = max([1e-30, *[each.tiny for each in formats]])
    return torch.isclose(first.float(), second.float(), relative, absolute, equal_nan=True)


def _require(condition: Tensor, message: str) -> None:
    """Fail unless `condition` holds: the CPU at once, an accelerator when it gets there."""
    try:
        torch_private.assert_on_device(whole(condition), message)
    except RuntimeError as error:
        if message in str(error):
            raise AccessError(message) from None
        raise
