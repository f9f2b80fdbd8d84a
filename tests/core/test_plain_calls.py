"""A hook runs `forward` itself only where torch would do nothing else."""

import inspect

import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_module

import accessmix as am
from accessmix import torch_private

HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


def test_torchs_call_is_the_one_that_is_known():
    assert torch_private.KNOWN_CALL is nn.Module._call_impl


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_that_is_added_inside_a_scope_runs(kind, is_global, monkeypatch):
    monkeypatch.setattr(torch_module, "_global_is_full_backward_hook", None)  # torch sets it.
    layer, seen = nn.Tanh(), []
    owner, name = (torch_module, f"module_{kind}") if is_global else (layer, kind)
    with am.capture(layer, ""), getattr(owner, f"register_{name}")(lambda m, *_: seen.append(m)):
        layer(torch.ones(1, requires_grad=True)).backward()
    assert seen == [layer]


@pytest.mark.parametrize("where", ["instance", "class", "torch"])
def test_a_call_that_is_overridden_inside_a_scope_runs(where, monkeypatch):
    layer = nn.Tanh()
    with am.capture(layer, "") as run:
        owner = {"instance": layer, "class": nn.Tanh, "torch": nn.Module}[where]
        monkeypatch.setattr(owner, "_call_impl", lambda *args: args[-1] + 5)
        layer(torch.ones(()))
    assert run[""] == 6


def test_a_forward_that_is_replaced_inside_a_scope_runs():
    layer = nn.Tanh()
    with am.capture(layer, "") as run:
        layer.forward = torch.neg
        layer(torch.ones(()))
    assert run[""] == -1


@pytest.mark.parametrize("kind", [staticmethod, classmethod])
def test_a_forward_that_is_no_plain_method(kind):
    layer = type("Layer", (nn.Module,), {"forward": kind(lambda *args: args[-1] * len(args))})()
    with am.capture(layer, "") as run:
        layer(torch.ones(()))
    assert run[""] == (1 if kind is staticmethod else 2)


def test_a_class_that_is_patched_between_scopes_shows_its_new_signature(monkeypatch):
    layer = nn.Tanh()
    for forward, name in [(nn.Tanh.forward, "input"), (lambda self, other: other, "other")]:
        monkeypatch.setattr(nn.Tanh, "forward", forward)
        with am.capture(layer, f":input.{name}"):
            assert list(inspect.signature(layer.forward).parameters) == [name]
            layer(torch.ones(()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_jit_trace_keeps_its_scope_names():
    model = nn.Sequential(nn.Tanh())
    with am.capture(model, "0", strict=False), am.paused():
        traced = torch.jit.trace(model, torch.ones(1), check_trace=False)
    assert [node.scopeName() for node in traced.inlined_graph.nodes()][-1] == "__module.0"
