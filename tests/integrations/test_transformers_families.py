"""Each tool on each family of transformers, against references that use plain hooks alone."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Mapping

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.families import FAMILIES, noise
from torch import nn
from torch.testing import assert_close

import accessmix as am


def those_with(feature):
    names = [name for name, family in FAMILIES.items() if getattr(family, feature)]
    return pytest.mark.parametrize("family", names, indirect=True)


@pytest.fixture(params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


def tensors(value):
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def with_first(output, tensor):
    return (tensor, *output[1:]) if isinstance(output, tuple) else tensor


def forward(family, model, extras=True, **more):
    """One seeded pass. With `extras`, it returns hidden states, attentions and router logits."""
    if extras:
        more["output_hidden_states"] = True
        more |= {"output_attentions": True} if family.attention else {}
        more |= {"output_router_logits": True} if family.router else {}
    transformers.set_seed(0)  # wav2vec2 draws its masks from NumPy.
    return model(**family.inputs(), **more)


def loss_of(out):
    """Reads all that the model returned, and weights each element differently."""
    return sum((tensor * noise(*tensor.shape)).sum() for tensor in tensors(out))


def step(family, model, extras=True):
    out = forward(family, model, extras)
    loss_of(out).backward()
    return out


def leaves(model):
    """The layers with no children. A parametrization belongs to its layer."""
    return [
        path
        for path, module in model.named_modules()
        if "parametrizations" not in path
        and all(name == "parametrizations" for name, _ in module.named_children())
    ]


class ByHand:
    """One training step of a new model, with the value and the gradient of each call of `sites`."""

    def __init__(self, family, sites=None, extras=True):
        self.model = family.build()
        self.values, self._gradients = defaultdict(list), defaultdict(dict)
        for site in leaves(self.model) if sites is None else sites:
            self._watch(site)
        self.out = step(family, self.model, extras)
        self.gradients = {
            site: [by_call[call] for call in sorted(by_call)]
            for site, by_call in self._gradients.items()
        }

    def _watch(self, site):
        path, _, part = site.partition(":")
        module = self.model.get_submodule(path)

        def at_input(module, args):
            # The copy gets only the gradient that flows through the module.
            return (self._keep(site, args[0].clone()), *args[1:])

        def at_output(module, args, output):
            if part:
                self._keep(site, output[int(part.removeprefix("output."))])
                return None
            if not tensors(output):
                return None
            tensor = tensors(output)[0]
            # A tensor that is handed through counts the uses of the returned value alone. A Linear
            # returns a view that nothing else holds, whose hook an in-place operation would bypass.
            if any(tensor is arg for arg in args) or isinstance(module, nn.Linear):
                return with_first(output, self._keep(site, tensor.clone()))
            self._keep(site, tensor)
            return None

        if part == "input":
            module.register_forward_pre_hook(at_input)
        else:
            module.register_forward_hook(at_output)

    def _keep(self, site, tensor):
        call = len(self.values[site])
        self.values[site].append(tensor.detach().clone())
        if tensor.requires_grad:
            # Unlike retain_grad, a hook stays with this value if the tensor is changed in place.
            tensor.register_hook(lambda g: self._gradients[site].update({call: g.clone()}))
        return tensor


def assert_matches(actual, expected, name):
    """Equal within rounding, at the scale of the reference, which must not be all zeros."""
    scale = max(tensor.abs().max().item() for tensor in tensors(expected))
    assert scale > 0, f"The reference for {name} is all zeros."
    assert_close(actual, expected, rtol=1e-4, atol=1e-5 * scale, msg=lambda m: f"{name}: {m}")


def assert_same_calls(run, expected):
    assert expected
    for site, calls in expected.items():
        assert_matches(list(run.calls(site)), calls, site)


def parameter_gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_step(model, out, reference, expected):
    assert type(out) is type(expected)
    assert list(out) == list(expected)
    for key, value in expected.items():
        if tensors(value):  # GPT-2 returns an empty tuple of cross-attentions.
            assert_matches(out[key], value, key)
    assert_matches(parameter_gradients(model), parameter_gradients(reference), "parameters")
    assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))


def assert_as_if_unwatched(family, model, out):
    plain = family.build()
    assert_same_step(model, out, plain, step(family, plain))


def check_gradients(family, sites):
    expected, model = ByHand(family, sites), family.build()
    with am.capture(model, sites, grad=True) as run:
        out = step(family, model)
    assert set(expected.gradients) == set(sites)
    assert_same_calls(run, expected.values)
    assert_same_calls(run.grad, expected.gradients)
    assert_as_if_unwatched(family, model, out)


def test_the_reference_changes_nothing(family):
    reference = ByHand(family, [*leaves(family.build()), family.block, f"{family.block}:input"])
    assert_as_if_unwatched(family, reference.model, reference.out)


def test_the_reference_equals_retain_grad_on_what_the_model_returns(family):
    sites = [family.block]
    sites += [f"{family.block}.{family.attention}:output.1"] if family.attention else []
    sites += [f"{family.block}.{family.router}"] if family.router else []
    reference = ByHand(family, sites)
    out = forward(family, family.build())
    for tensor in tensors(out):
        tensor.retain_grad()
    loss_of(out).backward()
    for site in sites:
        [value] = reference.values[site]
        [returned] = [tensor for tensor in tensors(out) if torch.equal(tensor, value)]
        assert_matches(reference.gradients[site], [returned.grad], site)


def test_values_at_a_block_its_input_and_every_leaf(family):
    model = family.build()
    sites = [family.block, f"{family.block}:input", *leaves(model)]
    expected = ByHand(family, sites).values
    with am.capture(model, sites, strict=False) as run:
        out = step(family, model)
    assert list(run) == list(expected)
    assert_same_calls(run, expected)
    assert_as_if_unwatched(family, model, out)


def test_the_gradient_at_a_block_includes_its_use_as_a_hidden_state(family):
    check_gradients(family, [family.block])


def test_the_gradient_at_an_input_is_the_part_through_the_module(family):
    check_gradients(family, [f"{family.block}:input"])


@those_with("attention")
def test_the_gradient_at_attention_weights(family):
    check_gradients(family, [f"{family.block}.{family.attention}:output.1"])


@those_with("router")
def test_the_gradient_at_router_logits(family):
    check_gradients(family, [f"{family.block}.{family.router}"])


def test_the_gradient_at_every_leaf(family):
    check_gradients(family, list(ByHand(family).gradients))


def test_the_gradient_in_a_frozen_model(family):
    expected = ByHand(family, [family.block], extras=False)
    model = family.build().requires_grad_(False)
    with am.capture(model, family.block, grad=True) as run:
        step(family, model, extras=False)
    assert_same_calls(run.grad, expected.gradients)
    assert not any(p.requires_grad or p.grad is not None for p in model.parameters())
    assert not any(buffer.requires_grad for buffer in model.buffers())


def test_the_gradient_at_a_frozen_hidden_state_is_whole_or_refused(family):
    expected = ByHand(family, [family.block])
    model = family.build().requires_grad_(False)
    # A frozen tensor has to be replaced, which may be too late for the list of hidden states.
    with contextlib.suppress(am.AccessError):
        with am.capture(model, family.block, grad=True) as run:
            step(family, model)
        assert_same_calls(run.grad, expected.gradients)


def test_an_edit_of_a_value(family):
    def change(h):
        return h.flip(-1) * 0.5 + h.sin()

    model, reference = family.build(), family.build()
    block = reference.get_submodule(family.block)

    class Rewritten(type(block)):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            return with_first(output, change(tensors(output)[0]))

    block.__class__ = Rewritten
    with am.edit(model, {family.block: change}):
        out = step(family, model, extras=False)
    assert_same_step(model, out, reference, step(family, reference, extras=False))
    unedited = forward(family, family.build(), extras=False)
    assert not torch.allclose(out[0], unedited[0], atol=1e-3)
    assert_close(forward(family, model, extras=False)[0], unedited[0])


def test_an_edit_that_zeroes_a_gradient(family):
    def zero(module, args, output):
        tensors(output)[0].register_hook(torch.zeros_like)

    model, reference, plain = family.build(), family.build(), family.build()
    reference.get_submodule(family.block).register_forward_hook(zero)
    with am.edit(model, {family.block: torch.zeros_like}, grad=True):
        out = step(family, model)
    assert_same_step(model, out, reference, step(family, reference))
    step(family, plain)
    with pytest.raises(AssertionError, match="not close"):
        assert_matches(parameter_gradients(model), parameter_gradients(plain), "parameters")


def inner_layer(family, model):
    """A checkpoint may begin within the block's call, so only a site deeper in is surely inside."""
    inside = [path for path in leaves(model) if path.startswith(f"{family.block}.")]
    return next(path for path in inside if hasattr(model.get_submodule(path), "weight"))


def check_terms(family, model):
    sites = {"block": family.block, "inner": inner_layer(family, model)}
    reference, kept = family.build(), {}
    for name, site in sites.items():
        reference.get_submodule(site).register_forward_hook(
            lambda module, args, output, name=name: kept.update({name: tensors(output)[0].clone()})
        )
    expected = forward(family, reference, extras=False)
    heads = {name: nn.Linear(hidden.shape[-1], 3) for name, hidden in kept.items()}
    targets = {name: noise(*hidden.shape[:-1], 3) for name, hidden in kept.items()}
    real = (
        family.inputs().get("attention_mask")
        if "decoder" not in family.block or family.model_class.startswith("OPT")
        else None
    )
    if real is not None and family.model_class.startswith("Wav2Vec2"):
        real = reference._get_feature_vector_attention_mask(kept["block"].shape[1], real)
    parts = {}
    for name in sites:
        errors = (heads[name](kept[name]) - targets[name]).square()
        parts[name] = errors.mean() if real is None else errors[real.bool()].mean()
    terms = {
        name: am.Term(site, F.mse_loss, weight=30.0, head=copy.deepcopy(heads[name]), inputs=[name])
        for name, site in sites.items()
    }
    (loss_of(expected) + 30.0 * sum(parts.values())).backward()

    wrapper = am.WithAuxLosses(model, terms)
    out, aux = forward(family, wrapper, extras=False, aux_inputs=targets)
    aux.combine(loss_of(out)).backward()
    assert_matches(dict(aux.parts), parts, "the terms")
    assert_same_step(model, out, reference, expected)
    for name, head in heads.items():
        trained = parameter_gradients(wrapper.get_submodule(f"terms.{name}.head"))
        assert_matches(trained, parameter_gradients(head), f"the head of {name}")


def test_terms_with_heads(family):
    check_terms(family, family.build())


@pytest.mark.parametrize("reentrant", [False, True])
@those_with("checkpoints")
def test_terms_under_gradient_checkpointing(family, reentrant):
    model, calls = family.build(), []
    # Later releases of transformers renamed the method, and warn about the old name.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": reentrant})
    layer = model.get_submodule(inner_layer(family, model))
    layer.register_forward_pre_hook(lambda *_: calls.append(None))
    check_terms(family, model)
    assert len(calls) == 2, "The layer has to be recomputed, or this tests no checkpoint."


def statistics(calls):
    pooled = torch.cat([call.flatten() for call in calls]).double()
    return {
        "rms": pooled.square().mean().sqrt(),
        "norm": pooled.norm(),
        "mean": pooled.mean(),
        "std": pooled.std(),
        "absmax": pooled.abs().max(),
        "zeros": (pooled == 0).double().mean(),
    }


def test_the_default_monitor(family):
    expected, model = ByHand(family), family.build()
    with am.monitor(model) as mon:
        out = step(family, model)
    assert_as_if_unwatched(family, model, out)
    assert mon.sites == list(expected.values)
    assert expected.gradients
    for grad, sites in [(False, expected.values), (True, expected.gradients)]:
        for site, calls in sites.items():
            wanted = statistics(calls)
            assert wanted["rms"] > 0, site
            for name, value in wanted.items():
                # A mean can cancel to nearly 0, so its rounding is judged against the rms.
                floor = 1e-6 if name == "zeros" else 1e-5 * wanted["rms"].item()
                close = pytest.approx([value.item()], rel=1e-4, abs=floor)
                assert mon.series(site, name, grad).tolist() == close, (site, name, grad)


def test_a_trace(family):
    reference, expected, stack = family.build(), [], []
    paths = {module: path for path, module in reference.named_modules()}

    def enter(module, args):
        expected.append({"path": paths[module], "depth": len(stack)})
        stack.append(expected[-1])

    def leave(module, args, output):
        stack.pop()["outputs"] = [tensor.shape for tensor in tensors(output)]

    for module in paths:
        module.register_forward_pre_hook(enter)
        module.register_forward_hook(leave)
    forward(family, reference, extras=False)

    model = family.build()
    random_state = torch.get_rng_state()
    rows = am.trace(model, **family.inputs())
    assert [{"path": r.path, "depth": r.depth, "outputs": r.outputs} for r in rows] == expected
    assert sorted(rows[0].inputs) == sorted(t.shape for t in tensors(family.inputs()))
    assert set(rows.not_called) == set(paths.values()) - {row["path"] for row in expected}
    counts = {row.path: row.parameters for row in rows}
    for path in ["", family.block]:
        assert counts[path] == sum(p.numel() for p in model.get_submodule(path).parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training for module in model.modules())
    assert_close(model.state_dict(), family.build().state_dict(), rtol=0, atol=0)


def test_a_dump(family, tmp_path):
    model = family.build()
    sites = [family.block, f"{family.block}:input", *leaves(model)]
    expected = ByHand(family, sites).values
    with am.dump(model, tmp_path / "acts", list(expected)):
        out = step(family, model)
    acts = am.load(tmp_path / "acts")
    assert list(acts) == list(expected)
    assert_same_calls(acts, expected)
    assert_as_if_unwatched(family, model, out)
