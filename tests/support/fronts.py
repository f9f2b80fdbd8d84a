"""`WithAuxLosses` and `attach` behind one interface, so that each test covers both."""

import pytest
import torch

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
