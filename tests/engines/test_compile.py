import copy
import gc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.combinations import (
    FEATURES,
    Setup,
    Trial,
    bend,
    compile_blocks,
    compile_whole,
    outcome,
    penalty,
)
from support.helpers import (
    OLD_TORCH,
    WIDTH,
    Block,
    Calls,
    Net,
    assert_same_gradients,
    batch,
    by_hand,
    in_thread,
    leaves_no_trace,
    scale_gradient,
    skip_on_old_torch,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import accessmix as am


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("reentrant", [None, False], ids=["plain", "checkpoint"])
def test_sixteen_blocks_share_their_graphs(feature, reentrant, counter):
    def wrap(model, net):
        for index, block in enumerate(net.blocks):
            net.blocks[index] = torch.compile(block, backend=counter, fullgraph=True)
        return model

    sites = [f"blocks.{i}{site}" for i in (2, 7, 15) for site in ("/hidden", ".up")]
    trial = Trial(feature, Setup(wrap, reentrant, depth=16, sites=(*sites, "blocks.4")))
    for step in range(5):
        trial.step(step, "after")
        assert_close(trial.net(batch()), by_hand(trial.reference[0], batch())[0])
    assert counter.frame_count <= 2


@pytest.mark.parametrize("feature", FEATURES)
def test_a_whole_model_needs_one_graph_for_a_selection(feature, counter):
    trial = Trial(feature, Setup(compile_whole(counter), depth=2))
    with leaves_no_trace(trial.net):
        for step in range(5):
            trial.step(step, "after")
            trial.model(batch())
    assert counter.frame_count <= 2


def test_with_capture_off_the_graph_is_that_of_a_model_without_the_mixin(counter):
    class Bare(Block):
        def forward(self, x):
            return x + self.down(self.act(self.up(x)).sin()).tanh()

    for block in (Block(), Bare()):
        with am.capture(block, "up"):
            block(batch())
        torch.compile(block, backend=counter, fullgraph=True)(batch())
    with_mixin, without = ([(n.op, n.target) for n in g.graph.nodes] for g in counter.graphs)
    assert with_mixin == without


def test_inductor_returns_tensors_that_share_no_memory():
    torch.compiler.reset()
    model = nn.Sequential(nn.ReLU(), nn.Identity())
    x = torch.ones(3, requires_grad=True)
    with am.capture(model, "*") as run, am.capture(model, "0", detach=True) as detached:
        out = torch.compile(model, fullgraph=True)(x)
    (out + run["0"] + run["1"]).sum().backward()
    out.detach().zero_()
    assert x.grad.tolist() == [3, 3, 3]
    assert run.stack().all()
    assert detached["0"].all()


def test_a_gradient_edit_outlives_a_dropped_scope(counter):
    model = Net(1)
    reference = copy.deepcopy(model)
    with am.edit(model, {"blocks.0": torch.neg}, grad=True):
        out = torch.compile(model, backend=counter, fullgraph=True)(batch())
    gc.collect()
    out.sum().backward()
    by_hand(reference, batch(), {"blocks.0": scale_gradient(-1)})[0].sum().backward()
    assert_same_gradients(model, reference)


def test_many_calls_in_one_scope_with_changing_shapes(counter):
    model = Net(1)
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    batches = [batch(size, size) for size in range(7, 19)]
    with (
        am.edit(model, {"embed": bend}, calls=[3, 8]),
        am.capture(model, "blocks.0", grad=True) as run,
    ):
        sum(compiled(x).sum() for x in batches).backward()
    for call, x in enumerate(batches):
        out, sites = by_hand(model, x, {"embed": bend} if call in (3, 8) else {})
        out.sum().backward()
        assert_close(run.calls("blocks.0")[call], sites["blocks.0"])
        assert_close(run.grad.calls("blocks.0")[call], sites["blocks.0"].grad)
    assert counter.frame_count <= 3


def test_compile_called_inside_the_scope_stays_after_it(counter):
    model = Net(1)
    with am.capture(model, "blocks.0", "blocks.0.up") as run:
        model.blocks[0].compile(backend=counter, fullgraph=True)
        model(batch())
    assert_close(run["blocks.0.up"], by_hand(model, batch())[1]["blocks.0.up"])
    model(batch())
    assert counter.frame_count == 2


def test_another_thread_is_not_seen_in_a_compiled_model(counter):
    model = Net(1)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    with am.capture(model, "blocks.0") as run, am.edit(model, {"head": torch.zeros_like}):
        assert not compiled(batch()).any()
        assert_close(in_thread(lambda: compiled(batch())), by_hand(model, batch())[0])
    assert len(run.calls("blocks.0")) == 1
    am.AccessMixin.set_access_enabled(True)
    in_thread(lambda: compiled(batch()))
    in_thread(lambda: model.head(batch()))
    assert len(am.AccessMixin.get_module_registry(model)["blocks.0"]["hidden"]) == 1


def test_a_layer_reads_the_flag_and_the_config_in_a_full_graph(counter):
    class Guarded(nn.Module, am.AccessMixin):
        def forward(self, x):
            if self.is_access_enabled(getattr(self, "model_guid", None)):
                for layer in self.access_cfg.get("interctc", {}).get("capture_layers", []):
                    self.register_accessible_tensor(f"layer/{layer}", x * self.access_cfg.scale)
            return x + 1

    model, x = Guarded(), torch.ones(1, requires_grad=True)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for layers, detach in (([1], False), ([2, 3], True)):
        am.configure({"enabled": True, "detach": detach})
        model.update_access_cfg({"interctc": {"capture_layers": layers}, "scale": 5})
        compiled(x)
        found = model.get_module_registry(model)[""]
        model.reset_registry()
        assert found == {f"layer/{layer}": [5] for layer in layers}
        assert found[f"layer/{layers[0]}"][0].requires_grad is not detach


class Breaks(Net):
    def forward(self, x):
        x = self.blocks[0](self.embed(x))
        torch._dynamo.graph_break()
        return self.head(self.blocks[1](x))


@pytest.mark.parametrize("feature", FEATURES)
def test_a_model_with_a_graph_break(feature, counter):
    def wrap(model, net):
        net.__class__ = Breaks
        return torch.compile(model, backend=counter)

    trial = Trial(feature, Setup(wrap, depth=2))
    with leaves_no_trace(trial.net):
        trial.step(0, "after")
        graphs = counter.frame_count
        for step in range(3):
            trial.step(step, "after")
    assert 2 <= graphs == counter.frame_count


def test_a_scope_inside_a_compiled_function(counter):
    model = Net(1)

    @torch.compile(backend=counter)
    def step(x):
        with am.capture(model, "blocks.0.up") as run:
            out = model(x)
        return out.sum() + run["blocks.0.up"].sum()

    for seed in range(3):
        out, sites = by_hand(model, batch(seed))
        assert_close(step(batch(seed)), out.sum() + sites["blocks.0.up"].sum())


def test_stop_ends_the_block_after_a_full_graph(counter):
    model = Net(2)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    with am.capture(model, "blocks.0", stop=True) as run:
        compiled(batch())
        pytest.fail("the block went on")
    assert_close(run["blocks.0"], by_hand(model, batch())[1]["blocks.0"])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_errors_in_a_full_graph_are_access_errors(backend):
    torch.compiler.reset()
    model = Net(1)
    with pytest.raises(am.AccessError, match="'embed' gave the shape"):
        with am.edit(model, {"embed": lambda h: h[0]}):
            torch.compile(model, backend=backend, fullgraph=True)(batch())
    skip_on_old_torch()
    for term, message in (
        (am.Term("embed", torch.dist, inputs=["y"]), r"aux_inputs\['y'\]"),
        (am.Term("blocks", penalty), "only holds modules"),
    ):
        wrapped = am.WithAuxLosses(model, {"bad": term})
        with leaves_no_trace(model), pytest.raises(am.AccessError, match=message):
            torch.compile(wrapped, backend=backend, fullgraph=True)(batch())


def test_a_schedule_and_a_teacher_in_one_graph(counter):
    term = am.Term(
        "blocks.*/hidden",
        am.losses.Hint(),
        head=nn.Linear(WIDTH, WIDTH),
        per_site=True,
        inputs=[{"teacher": "blocks.{0,1}"}],
        schedule=am.Schedule(start=1, warmup=3),
    )
    model = am.WithAuxLosses(Net(2), {"hint": term}, teacher=Net(3)).materialize(batch())
    reference = copy.deepcopy(model)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for step in range(6):
        totals = [each(batch(step))[1].total for each in (compiled, reference)]
        assert_close(*totals)
        sum(totals).backward()
        torch.optim.SGD([*model.parameters(), *reference.parameters()], lr=0).step()
    assert_same_gradients(model, reference)
    assert counter.frame_count <= 4


SITE_KINDS = ("", "/hidden", ".up", ".up:input", ".act", ".down")


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.data())
def test_random_models_and_selections(data):
    depth = data.draw(st.integers(1, 4))
    everything = ["embed", *(f"blocks.{i}{kind}" for i in range(depth) for kind in SITE_KINDS)]
    # Compiling is slow, so it is drawn less often.
    wraps = [*[Setup().wrap] * 6, compile_blocks, compile_blocks if OLD_TORCH else compile_whole()]
    setup = Setup(
        wrap=data.draw(st.sampled_from(wraps)),
        reentrant=data.draw(st.sampled_from([None, False, True])),
        side=data.draw(st.booleans()),
        main=data.draw(st.sampled_from([0, 0.5, 1])),
        depth=depth,
        sites=data.draw(st.lists(st.sampled_from(everything), min_size=1, max_size=4, unique=True)),
        timings=[data.draw(st.sampled_from(["after", "inside", "thread"]))],
    )
    assert outcome(data.draw(st.sampled_from(FEATURES)), setup, warm_up=False) == "right"


def test_the_choice_of_calls_costs_no_graphs(counter):
    model = Net(1)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for call in range(4):
        with am.edit(model, {"head": torch.zeros_like}, calls=call):
            assert [not compiled(batch()).any() for _ in range(5)].index(True) == call
    assert counter.frame_count == 2


@pytest.mark.parametrize("site", ["", "0"])
def test_one_of_torchs_layers_can_be_compiled_inside_a_scope(site):
    torch.compiler.reset()
    model, x = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(2)
    with am.capture(model, "", site) as run:
        torch.compile(model, backend="aot_eager", fullgraph=True)(x)
    assert torch.equal(run[site], model(x))


def test_one_of_torchs_layers_can_be_compiled_inside_a_scope_on_its_functions(counter):
    skip_on_old_torch()
    layer, x = nn.Linear(2, 2), torch.ones(2)
    with am.capture(layer, "@linear", ":input.input") as run:
        assert vars(copy.deepcopy(layer)).keys() == vars(nn.Linear(2, 2)).keys()
        torch.compile(layer, backend=counter, fullgraph=True)(x)
    assert counter.frame_count == 1
    assert_close(run["@linear"], layer(x))
    assert "forward" not in vars(layer)


def test_two_wrappers_whose_models_break_the_graph():
    """The library's own functions are then compiled alone, and Dynamo sees both in one place."""

    def breaks(x):
        torch._dynamo.graph_break()
        return x

    x = torch.ones(2, 4)
    for _ in range(3):
        net, teacher = (nn.Sequential(nn.Linear(4, 4), Calls(breaks)) for _ in range(2))
        term = am.Term("0", am.losses.Hint(), inputs=[{"teacher": "0"}])
        model = am.WithAuxLosses(net, {"hint": term}, teacher=teacher)
        total = torch.compile(model, backend="eager")(x)[1].total
        assert_close(total, (net(x) - teacher(x)).square().mean())
