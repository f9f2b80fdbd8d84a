"""`WithAuxLosses` and `attach` behind one interface, so that each test covers both."""

import pytest
import torch
from torch.testing import assert_close

import accessmix as am
from support.helpers import skip_on_old_torch

EAGER = ["module", "attach"]
ALL = [*EAGER, "compiled module", "attach, compiled model"]
eager_fronts = pytest.mark.parametrize("kind", EAGER)
all_fronts = pytest.mark.parametrize("kind", ALL)
# Attached terms are evaluated after the pass, in eager code, whether or not the model is compiled.
# So this is enough for a test of what a term does with a plain site, and it saves a compilation.
evaluating_fronts = pytest.mark.parametrize("kind", [*EAGER, "compiled module"])


class Front:
    def __init__(self, kind, net, terms, wrap=lambda model: model, **options):
        self.is_attached = kind.startswith("attach")
        self.aux = (am.attach if self.is_attached else am.WithAuxLosses)(net, terms, **options)
        self.module = net if self.is_attached else self.aux
        self.model = wrap(self.module)
        if "compiled" in kind:
            skip_on_old_torch()
            torch.compiler.reset()
            self.model = torch.compile(self.model, backend="aot_eager", fullgraph=True)

    def __call__(self, *args, **given):
        if not self.is_attached:
            return self.model(*args, aux_inputs=given)
        with self.aux.collect(**given) as losses:
            output = self.model(*args)
        return output, losses


class Run:
    """A front whose call takes the model's keywords too, and gives the losses alone."""

    def __init__(self, front, model, terms, teacher=None, **options):
        self.model, self.front = model, front
        if front == "attach":
            self.aux, self.module = am.attach(model, terms, teacher, **options), model
        else:
            self.aux = self.module = am.WithAuxLosses(model, terms, teacher=teacher, **options)
        if front == "compiled":
            skip_on_old_torch()
            torch.compiler.reset()
            self.module = torch.compile(self.aux, backend="aot_eager", fullgraph=True)

    def __call__(self, *args, given=None, **kwargs):
        if self.front != "attach":
            return self.module(*args, aux_inputs=given, **kwargs)[1]
        with self.aux.collect(**given or {}) as losses:
            self.model(*args, **kwargs)
        return losses

    def check(self, total, expected):
        trained = [each for each in self.module.parameters() if each.requires_grad]
        found, wanted = (
            torch.autograd.grad(each, trained, materialize_grads=True) for each in (total, expected)
        )
        assert any(each.any() for each in wanted)
        assert_close((total, found), (expected, wanted), rtol=1e-4, atol=1e-5)

    def step(self, total):
        total.backward()
        self.optimizer = getattr(self, "optimizer", None) or torch.optim.SGD(
            self.aux.param_groups(), 0.1
        )
        self.optimizer.step()
        self.optimizer.zero_grad()
