"""Torch's Transformer encoder gives the same output whether or not anything watches it."""

import contextlib
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import accessmix as am

PADDINGS = {
    "none": None,
    "right": torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]).bool(),
    "left": torch.tensor([[0, 0, 0, 0], [1, 1, 0, 0]]).bool(),
    "added": torch.tensor([[0, 0, 0, -torch.inf], [0, 0, -torch.inf, -torch.inf]]),
}


def encoder(norm=True, nests=True):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8) if norm else None, nests)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


@contextlib.contextmanager
def flag_on(model):
    am.AccessMixin.set_access_enabled(True)
    yield
    am.AccessMixin.set_access_enabled(False)


WATCHERS = {
    "capture": lambda model: am.capture(model, "layers.*.linear1"),
    "functions": lambda model: am.capture(model, "**@attention/weights"),
    "monitor": am.monitor,
    "flag": flag_on,
    "another model's capture": lambda model: am.capture(encoder(), "layers.0", strict=False),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("padding", PADDINGS.values(), ids=list(PADDINGS))
@pytest.mark.parametrize("watch", WATCHERS.values(), ids=list(WATCHERS))
def test_watching_changes_no_output(watch, padding):
    x = torch.randn(2, 4, 8)
    for norm, nests, trains, frozen, with_grad in itertools.product([True, False], repeat=5):
        model = encoder(norm, nests).train(trains).requires_grad_(not frozen)
        with torch.set_grad_enabled(with_grad):
            expected = model(x, src_key_padding_mask=padding)
            with watch(model):
                assert_close(model(x, src_key_padding_mask=padding), expected)


@pytest.mark.filterwarnings("ignore")
def test_an_encoder_can_be_scripted_while_the_flag_is_on():
    model, x = encoder().eval(), torch.randn(2, 4, 8)
    with flag_on(model):
        scripted = torch.jit.script(model)
    assert_close(scripted(x), model(x))
