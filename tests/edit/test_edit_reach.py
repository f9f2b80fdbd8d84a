"""An edit reaches all that reads the tensor, however the model calls its modules."""

import copy
import functools

import pytest
import torch
import transformers
from support.helpers import assert_same_gradients, leaves_no_trace, skip_on_old_torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accessmix as am

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


def wrap_forward(module):
    """As Accelerate does it."""
    inner = module.forward
    module.forward = functools.wraps(inner)(lambda *args: inner(*args))


class Net(nn.Module):
    def __init__(self, call=lambda block, x: block(x)):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3))
        self.call = call

    def forward(self, x):
        return self.blocks[2](self.call(self.blocks[1], self.blocks[0](x)))


def compiled(model, how):
    skip_on_old_torch(how)
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True) if how else model


eager_and_compiled = pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])


@eager_and_compiled
@pytest.mark.parametrize("wrapped", ["never", "before", "inside"])
def test_forward_hooks_read_the_edited_output(compiles, wrapped):
    model, seen = Net(), []
    reference = copy.deepcopy(model)
    reference.blocks[1].register_forward_hook(lambda module, args, out: out + 1)
    for each in (model, reference):
        each.blocks[1].register_forward_hook(lambda module, args, out: seen.append(out))
        each.blocks[1].register_forward_hook(lambda module, args, out: out * 2)
    if wrapped == "before":
        wrap_forward(model.blocks[1])
    with am.edit(model, {"blocks.1": lambda h: h + 1}), am.capture(model, "blocks.1") as run:
        if wrapped == "inside":
            wrap_forward(model.blocks[1])
        out = compiled(model, compiles)(X)
    expected = reference(X)
    assert_close(out, expected)
    assert_close(seen[0], seen[1])
    assert_close(run["blocks.1"], seen[1] * 2)
    (out.sum() + seen[0].sum() + expected.sum() + seen[1].sum()).backward()
    assert_same_gradients(model, reference)


def test_a_global_forward_hook_reads_the_edited_output():
    model, seen = Net(), {}
    note = nn.modules.module.register_module_forward_hook
    with note(lambda module, args, out: seen.update({module: out})), leaves_no_trace(model):
        with am.edit(model, {"blocks.1": torch.zeros_like}):
            model(X)
    assert not seen[model.blocks[1]].any()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_an_edit_reaches_a_layer_that_llava_reads_through_hidden_states(checkpointed):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **sizes, num_hidden_layers=3, image_size=4, patch_size=2
        ),
        text_config=transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=9),
        image_token_index=8,
    )
    model = transformers.LlavaForConditionalGeneration(config)
    if checkpointed:
        model.gradient_checkpointing_enable()
    reference = copy.deepcopy(model)
    path = next(name for name, _ in model.named_modules() if name.endswith("encoder.layers.1"))
    inputs = {"input_ids": torch.tensor([[8, 8, 8, 8, 1]]), "pixel_values": torch.randn(1, 3, 4, 4)}
    plain = model(**inputs).logits
    reference.get_submodule(path).register_forward_hook(lambda m, a, out: -out, prepend=True)
    with am.edit(model, {path: torch.neg}):
        logits = model(**inputs).logits
    expected = reference(**inputs).logits
    assert_close(logits, expected)
    assert not torch.allclose(logits, plain)
    (logits.square().sum() + expected.square().sum()).backward()
    assert_same_gradients(model, reference)


DIRECT_CALLS = {
    "forward": lambda block, x: block.forward(x),
    "checkpoint": lambda block, x: checkpoint(block.forward, x, use_reentrant=False),
    "reentrant": lambda block, x: checkpoint(block.forward, x, use_reentrant=True),
}
direct_calls = pytest.mark.parametrize("call", DIRECT_CALLS.values(), ids=list(DIRECT_CALLS))


@eager_and_compiled
@direct_calls
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_module_that_is_called_by_its_forward_is_edited(compiles, call, is_wrapped):
    model = Net(call)
    reference = copy.deepcopy(model)
    if is_wrapped:
        wrap_forward(model.blocks[1])
    changes = {"blocks.*": torch.sin, "blocks.1:input": torch.neg}
    run = compiled(model, compiles)
    with leaves_no_trace(model), am.edit(model, changes):
        out = run(X)
    first, second, third = reference.blocks
    expected = third(second(-first(X).sin()).sin()).sin()
    assert_close(out, expected)
    (out.sum() + expected.sum()).backward()
    assert_same_gradients(model, reference)


@eager_and_compiled
@direct_calls
def test_a_term_covers_a_module_that_is_called_by_its_forward(compiles, call):
    net = Net(call)
    reference, h, expected = copy.deepcopy(net), X, 0
    for block in reference.blocks:
        h = block(h)
        expected += h.square().mean() / 3
    model = am.WithAuxLosses(net, {"t": am.Term("blocks.*", am.losses.L2())})
    total = compiled(model, compiles)(X)[1].total
    assert_close(total, expected)
    (total + expected).backward()
    assert_same_gradients(net, reference)


def test_both_ways_of_calling_count_as_calls():
    model = Net(lambda block, x: block(block.forward(x)))
    with am.capture(model, "blocks.1") as run:
        model.forward(X)
    once = model.blocks[1](model.blocks[0](X))
    assert_close(run.calls("blocks.1"), [once, model.blocks[1](once)])


class IsItsOwnDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class CopiesToAttributes(dict):
    def __init__(self, **items):
        super().__init__(**items)
        vars(self).update(items)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("cls", [IsItsOwnDict, CopiesToAttributes])
def test_an_item_that_is_an_attribute_too_is_edited_as_both(cls, compiles):
    class Returns(nn.Module):
        def forward(self, x):
            return cls(h=x + 1)

    class Reads(nn.Module):
        def forward(self, out):
            return out.h, out["h"]

    model = nn.Sequential(Returns(), Reads())
    torch.compiler.reset()
    with am.edit(model, {"0:output.h": torch.neg}):
        out = (torch.compile(model, backend="aot_eager") if compiles else model)(X)
    assert_close(out, (-X - 1, -X - 1))


@pytest.mark.filterwarnings("ignore")
def test_an_edit_goes_on_when_prepare_qat_swaps_the_module():
    from torch.ao import quantization

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    model.qconfig = quantization.get_default_qat_qconfig()
    reference = copy.deepcopy(model)
    reference[0].register_forward_hook(lambda module, args, out: -out, prepend=True)
    with am.edit(model, {"0": torch.neg}):
        assert_close(model(X), reference(X))
        for each in (model, reference):
            quantization.prepare_qat(each, inplace=True)
        assert type(model[0]) is not nn.Linear
        assert_close(model(X), reference(X), atol=0.02, rtol=0)  # One step of the quantiser.
