import pytest
import torch
from support.helpers import Net, batch, by_hand
from torch.testing import assert_close

import accessmix as am


@pytest.mark.parametrize("sign", [True, False])
@pytest.mark.parametrize("maximize", [True, False])
def test_steps_equal_a_loop_by_hand(sign, maximize):
    model, start = Net(), batch().clamp(-1, 1)
    x = start.clone()
    for _ in range(4):
        x.requires_grad_()
        (gradient,) = torch.autograd.grad(by_hand(model, x)[1]["blocks.1/hidden"].sum(), x)
        x = x.detach() + (0.1 if maximize else -0.1) * (gradient.sign() if sign else gradient)
        x = (start + (x - start).clamp(-0.25, 0.25)).clamp(-1, 1)
    options = {"sign": sign, "maximize": maximize, "bounds": (-1, 1), "radius": 0.25}
    with torch.no_grad():
        found = am.pgd(
            model,
            start,
            "blocks.1/hidden",
            lambda run: run.stack().sum(),
            step_size=0.1,
            steps=4,
            **options,
        )
    assert_close(found, x)
    assert not found.requires_grad
    assert torch.equal(start, batch().clamp(-1, 1))
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    ("objective", "options", "message"),
    [
        (lambda run: run[""], {}, "one number"),
        (lambda run: run[""].detach().sum(), {}, "doesn't depend on the input"),
        (lambda run: run[""].sum() * float("nan"), {}, "NaN"),
        (lambda run: run[""].sum(), {"bounds": (1, 0)}, "lowest, highest"),
        (lambda run: run[""].sum(), {"step_size": -1}, "maximize=True"),
    ],
)
def test_bad_input(objective, options, message):
    with pytest.raises(am.AccessError, match=message):
        am.pgd(Net(), batch(), "", objective, **{"step_size": 0.1, "steps": 1, **options})
