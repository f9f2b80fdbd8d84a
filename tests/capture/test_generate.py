"""`calls=` in captures and edits, which each `generate` counts anew."""

import copy
import inspect

import pytest
import torch
from support.helpers import Net, batch, by_hand, in_thread, leaves_no_trace, skip_on_old_torch
from support.small_models import IDS, gpt2
from torch import nn
from torch.testing import assert_close
from transformers import GenerationMixin

import accessmix as am

SITE = "transformer.h.1"
OPTIONS = {"max_new_tokens": 4, "pad_token_id": 0, "output_logits": True}


def generate(model, ids=IDS, **options):
    return model.generate(ids, **OPTIONS, return_dict_in_generate=True, **options)


class Counter(nn.Module):
    """A model with a `generate` of its own. Its layer sees `start`, `start + 1` and so on."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Identity()

    def forward(self, x):
        return self.layer(x)

    def generate(self, start, fail=False):
        steps = [self(torch.tensor(start + step)) for step in range(3)]
        return 1 / 0 if fail else torch.stack(steps)


class InTwoGoes(Counter):
    def generate(self, start):
        return torch.cat([super().generate(start), super().generate(start + 3)])


class Streams(Counter):
    def generate(self, start):
        for step in range(3):
            yield self(torch.tensor(start + step))


@pytest.mark.parametrize(
    ("calls", "kept"),
    [(1, [1]), ([3, 0], [0, 3]), (slice(2, None), [2, 3]), (range(0, 9, 2), [0, 2])],
)
@pytest.mark.parametrize("how", ["eager", "reentrant", "compiled"])
def test_a_capture_keeps_the_chosen_calls_and_their_gradients(calls, kept, how):
    skip_on_old_torch(how == "compiled")
    torch.compiler.reset()
    model = Net(1, reentrant=True if how == "reentrant" else None)
    step = torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
    with am.capture(model, "blocks.0/hidden", calls=calls, grad=True) as run:
        losses = [(step if how == "compiled" else model)(batch(n)).square().sum() for n in range(4)]
    sum(losses).backward()
    expected = []
    for n in kept:
        out, sites = by_hand(model, batch(n))
        out.square().sum().backward()
        expected.append(sites["blocks.0/hidden"])
    assert_close(run.calls("blocks.0/hidden"), expected)
    assert_close(run.grad.calls("blocks.0/hidden"), [tensor.grad for tensor in expected])


@pytest.mark.parametrize(
    ("site", "options", "message"),
    [
        ("embed", {"calls": 1}, "too few times"),
        ("embed", {"calls": -1}, "whole number"),
        ("embed", {"calls": 0, "stop": True}, "can't go with"),
        ("blocks.0/*", {"calls": 0}, "spell its names out"),
    ],
)
def test_calls_that_cannot_be_kept(site, options, message):
    model = Net()
    with pytest.raises(am.AccessError, match=message), am.capture(model, site, **options):
        model(batch())


def test_the_steps_of_generate_join_into_one_pass():
    model = gpt2()
    with am.capture(model, SITE) as run:
        tokens = generate(model).sequences
    assert_close(
        run.cat(SITE, 1), model(tokens[:, :-1], output_hidden_states=True).hidden_states[2]
    )


@pytest.mark.parametrize("on_a_part", [False, True])
def test_call_0_is_the_prompt_of_each_generate(on_a_part):
    model, prompts = gpt2(), [IDS, IDS[:, :2], IDS[:1]]
    root, site = (model.transformer, "h.1") if on_a_part else (model, SITE)
    with leaves_no_trace(model), am.capture(root, site, calls=0) as run:
        for ids in prompts:
            generate(model, ids)
    expected = [model(ids, output_hidden_states=True).hidden_states[2] for ids in prompts]
    assert_close(run.calls(site), expected)


@pytest.mark.parametrize("calls", [0, slice(1, None)])
def test_an_edit_treats_each_generate_alike(calls):
    model = gpt2()
    with am.edit(model, {SITE: lambda h: h * -3}, calls=calls):
        first, second = generate(model).logits, generate(model).logits
    assert_close(second, first)
    assert not torch.allclose(first[1], generate(model).logits[1])


def test_calls_outside_generate_have_a_count_of_their_own():
    model, other = Counter(), Counter()
    with am.capture(model, "layer", calls=1) as run:
        model(torch.tensor(0))
        model.generate(10)
        with pytest.raises(ZeroDivisionError):
            model.generate(20, fail=True)
        assert in_thread(lambda: model.generate(30)).tolist() == [30, 31, 32]
        other.generate(40)
        model(torch.tensor(1))
    assert run.calls("layer") == [11, 21, 1]


def test_the_generate_of_another_model_starts_no_count():
    model = Counter()

    class Caller(nn.Module):
        def generate(self):
            model.generate(10), model.generate(20)

    both = nn.ModuleList([model, Caller()])
    with am.capture(both, "0.layer", calls=0) as run:
        both[1].generate()
    assert run.calls("0.layer") == [10, 20]


@pytest.mark.parametrize(("make", "kept"), [(InTwoGoes, [1, 4, 11, 14]), (Streams, [1, 11])])
def test_a_generate_that_calls_another_or_yields(make, kept):
    model = make()
    with am.capture(model, "layer", calls=[1, 4]) as run:
        list(model.generate(0)), list(model.generate(10))
    assert run.calls("layer") == kept


@pytest.mark.parametrize("whole", [False, True])
def test_compiled(whole):
    skip_on_old_torch()
    torch.compiler.reset()
    model = Counter()
    if whole:
        run = torch.compile(lambda n: model.generate(n), backend="eager", fullgraph=True)
    else:
        model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
        run = lambda n: model.generate(n)  # noqa: E731
    with am.edit(model, {"layer": torch.neg}, calls=1):
        assert [run(10).tolist() for _ in range(3)] == [[10, -11, 12]] * 3


def test_generate_is_as_it_was_for_copies_and_afterwards():
    model = Counter()
    before = (Counter.generate, GenerationMixin.generate, inspect.signature(model.generate))
    first = am.edit(model, {"layer": torch.neg}, calls=0).open()
    with am.capture(model, "layer", calls=0) as run:
        assert inspect.signature(model.generate) == before[2]
        assert copy.deepcopy(model).generate(1).tolist() == [1, 2, 3]
        model.generate(1)
        first.close()
        model.generate(5)
    assert run.calls("layer") == [-1, 5]
    with pytest.raises(am.AccessError, match="matches no module"):
        am.edit(model, {"typo": torch.neg}, calls=0).open()
    assert (Counter.generate, GenerationMixin.generate) == before[:2]


def test_function_sites_count_their_calls_apart_and_are_dumped(tmp_path):
    model, sites = gpt2(), [f"{SITE}.attn@attention/weights", f"{SITE}.attn@attention:input.query"]
    with am.capture(model, sites, f"{SITE}@add") as every:
        generate(model)
    with am.capture(model, sites, f"{SITE}@add", calls=1) as run:
        generate(model), generate(model)
    assert_close({s: run.calls(s) for s in run}, {s: [every.calls(s)[1]] * 2 for s in every})

    reduce = {sites[0]: lambda weights: weights.transpose(1, 2).max(-1)}
    options = {"mask": lambda ids: ids > 2, "stop": True, "progress": False}
    acts = am.dump_batches(model, [IDS] * 2, tmp_path, reduce=reduce, **options)
    rows = next(iter(acts.batches("**.attn@attention/weights#values", size=7)))
    expected = every.calls(sites[0])[0].amax(-1).transpose(1, 2)[IDS > 2]
    assert_close(rows, {f"{sites[0]}#values": expected})


def test_a_generate_inside_another_has_its_own_count():
    class Probes(Counter):
        """As Whisper does, which finds the language and then decodes each segment."""

        def generate(self, start):
            self(torch.tensor(-1))
            super().generate(start), super().generate(start + 10)
            self(torch.tensor(-2))

    model = Probes()
    with am.capture(model, "layer", calls=0) as first, am.capture(model, "layer", calls=1) as then:
        model.generate(10)
    assert (first.calls("layer"), then.calls("layer")) == ([-1, 10, 20], [11, 21, -2])


def test_streams_that_take_turns_count_apart():
    model = Streams()
    with am.edit(model, {"layer": torch.neg}, calls=1):
        unfinished = model.generate(30)
        next(unfinished)
        steps = list(zip(model.generate(10), model.generate(20), strict=True))
        outside = [model(torch.tensor(n)) for n in (1, 2)]
        unfinished.close()
    assert (steps, outside) == ([(10, 20), (-11, -21), (12, 22)], [1, -2])


def test_a_stream_takes_values_and_errors():
    class Listens(Counter):
        def generate(self):
            try:
                yield self((yield))
            except KeyError:
                return self(torch.tensor(7))

    model = Listens()
    with am.edit(model, {"layer": torch.neg}, calls=1):
        stream = model.generate()
        next(stream)
        assert stream.send(torch.tensor(5)) == 5
        with pytest.raises(StopIteration) as end:
            stream.throw(KeyError())
    assert end.value.value == -7
