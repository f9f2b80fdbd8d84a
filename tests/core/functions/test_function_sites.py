import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support.helpers import (
    Calls,
    assert_same_gradients,
    in_thread,
    leaves_no_trace,
    scale_gradient,
    skip_on_old_torch,
)
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accessmix as am


class Gate(nn.Module, am.AccessMixin):
    """`at` stands where each site is, so that a reference can be made without the library."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.linear, self.child = nn.Linear(4, 4), nn.Softmax(-1)
        self.reentrant = reentrant

    def middle(self, x, at):
        h = at("add.1", self.child(self.linear(x)) + x)
        return at("softmax", self.register_accessible_tensor("h", h).softmax(-1))

    def forward(self, x, at=lambda site, tensor: tensor):
        x = at("add.0", x + 1)
        if self.reentrant is None:
            h = self.middle(x, at)
        else:
            h = checkpoint(lambda x: self.middle(x, at), x, use_reentrant=self.reentrant)
        return at("add.2", torch.add(h * h, x))


def example():
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(0)).requires_grad_()


def by_hand(gate, x, edits=()):
    sites = {}

    def at(site, tensor):
        sites[site] = edits[site](tensor) if site in edits else tensor
        sites[site].retain_grad()
        return sites[site]

    return gate(x, at), sites


def compiled(model, backend="aot_eager", fullgraph=True):
    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=fullgraph)


def sites(model, *selectors, x=None):
    with am.capture(model, *selectors) as run:
        model(example() if x is None else x)
    return [site for site in run for _ in run.calls(site)]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("0@softmax", ["0@softmax"]),
        ("0@softmax:output", ["0@softmax"]),
        ("0@add", ["0@add"] * 3),
        ("0@__iadd__.1", ["0@add.1"]),
        ("0@add.*", ["0@add.0", "0@add.1", "0@add.2"]),
        ("0@add.{1..2}", ["0@add.1", "0@add.2"]),
        ("0@*", ["0@add"] * 3 + ["0@softmax", "0@mul"]),
        ("0@s*.0:input", ["0@softmax.0:input"]),
        ("0@add.2:input.*", ["0@add.2:input.input", "0@add.2:input.other"]),
        ("**@softmax", ["0.child@softmax", "0@softmax"]),
        ("-1.<Linear>@linear:input.weight", ["0.linear@linear:input.weight"]),
        (["0@mul", "**/*", "*"], ["0/h", "0@mul", "0"]),
    ],
)
def test_what_a_function_selector_yields(selector, expected):
    model = nn.Sequential(Gate())
    with leaves_no_trace(model):
        assert sites(model, selector) == expected


@pytest.mark.parametrize("how", ["eager", "whole graph", "module", "inductor", "graph breaks"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_values_gradients_and_edits_with_a_checkpoint_inside_the_module(reentrant, how):
    skip_on_old_torch(how != "eager")
    if how == "inductor" and reentrant is not False:
        pytest.skip("one case is enough, as inductor is slow")
    reference = Gate()
    model = call = nn.Sequential(copy.deepcopy(reference))
    model[0].reentrant = reentrant
    if how == "whole graph":
        call = compiled(model)
    elif how == "graph breaks":
        model[0].linear.forward = torch.compiler.disable(model[0].linear.forward)
        call = compiled(model, fullgraph=False)
    elif how != "eager":
        torch.compiler.reset()
        model[0].compile(backend="inductor" if how == "inductor" else "eager", fullgraph=True)

    out, expected = by_hand(
        reference, example(), {"add.1": torch.sin, "softmax": scale_gradient(3)}
    )
    (out.square().sum() + expected["add.1"].sum()).backward()
    with (
        am.edit(model, {"0@add.1": torch.sin}),
        am.edit(model, {"0@softmax": lambda gradient: 3 * gradient}, grad=True),
        am.capture(model, "0@add.*", grad=True) as run,
    ):
        out = call(example())
    in_thread((out.square().sum() + run["0@add.1"].sum()).backward)
    adds = {f"0@{site}": tensor for site, tensor in expected.items() if "add" in site}
    assert_close(dict(run), adds)
    assert_close(dict(run.grad), {site: tensor.grad for site, tensor in adds.items()})
    assert_same_gradients(model, reference)


def test_compiled_blocks_share_a_graph_and_scopes_add_none():
    skip_on_old_torch()
    counter = CompileCounter()
    model = nn.Sequential(*(Gate() for _ in range(4)))
    torch.compiler.reset()
    for gate in model:
        gate.compile(backend=counter, fullgraph=True)
    for _ in range(3):
        with am.capture(model, "*@add.1") as run:
            model(example())
    assert (counter.frame_count, len(run)) == (1, 4)


def test_compiled_blocks_with_other_selections_do_not_share_a_graph():
    skip_on_old_torch()
    model = nn.Sequential(*(Gate() for _ in range(3)))
    selectors = ("0@add.0", "1@add.2", "2.child@softmax")
    with am.capture(model, selectors) as expected:
        model(example())
    torch.compiler.reset()
    for gate in model:
        gate.compile(backend="eager", fullgraph=True)
    with am.capture(model, selectors) as run:
        model(example())
    assert_close(dict(run), dict(expected))


def test_numbers_run_on_across_graph_breaks_in_a_loop():
    skip_on_old_torch()

    def step(x):
        torch._dynamo.graph_break()
        return x + 1

    model = Calls(lambda x: [x := step(x) for _ in range(5)][-1])
    with am.edit(model, {"@add.3": torch.neg}), am.capture(model, "@add.*") as run:
        compiled(model, fullgraph=False)(torch.zeros(()))
    assert run.stack().tolist() == [1, 2, 3, -4, -3]


def test_only_the_selected_module_runs_under_a_mode():
    model, seen = nn.Sequential(Gate(), Gate()), {}
    for path, module in model.named_modules():
        module.register_forward_pre_hook(
            lambda _, args, path=path: seen.update({path: torch.overrides.has_torch_function(args)})
        )
    with am.capture(model, "0@add"):
        model(example())
        assert vars(model[1]).keys() == vars(nn.Sequential(Gate())[0]).keys()
    assert len(seen) == 7
    assert not any(seen.values())


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + x

    @staticmethod
    def backward(ctx, gradient):
        return gradient + gradient


class Borrows(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = Calls(lambda x: x + 1)

    def forward(self, x, other):
        x = Double.apply(self.child.forward(other(x)))
        return nn.Softmax(-1)(torch.vmap(lambda row: row + 1)(x)) + 100


class Lends(nn.Module):
    def __init__(self):
        super().__init__()
        self.borrows, self.other = Borrows(), Calls(lambda x: x + 1)

    def forward(self, x):
        return self.borrows(x, self.other)


@pytest.mark.parametrize("whole_graph", [False, True])
@pytest.mark.parametrize("more", [[], ["other@add", "other"]], ids=["alone", "with another site"])
def test_the_work_of_hooks_other_modules_and_autograd_functions_is_not_a_modules_own(
    more, whole_graph
):
    skip_on_old_torch(whole_graph)
    model = Lends()
    model.borrows.register_forward_pre_hook(lambda _, args: (args[0] + 1, args[1]))
    model.borrows.register_forward_hook(lambda _, args, out: out + 1)
    with am.capture(model, "borrows@*.*", more) as run:
        out = (compiled(model) if whole_graph else model)(example())
    assert [s for s in run if "borrows" in s] == ["borrows@softmax.0", "borrows@add.0"]
    assert_close(run["borrows@add.0"], out - 1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_in_another_modules_code_is_not_edited_when_it_is_recomputed(reentrant):
    gate, x, reference = Gate(reentrant), example(), example()
    model = Calls(lambda x: gate(x).softmax(-1))
    with am.edit(model, {"@softmax": torch.exp}):
        out = model(x)
    (out.sum() + gate(reference).softmax(-1).exp().sum()).backward()
    assert_close(x.grad, reference.grad)


def test_a_scripted_child_and_a_compiled_one_are_left_alone():
    model, counter = Gate(), CompileCounter()
    torch.compiler.reset()
    model.child = torch.jit.script(nn.Sequential(nn.Softmax(-1)))
    model.linear = torch.compile(Gate(), backend=counter, fullgraph=True)
    with am.capture(model, "@add.*", "@softmax") as run:
        model(example())
    assert_close(dict(run), {f"@{s}": t for s, t in by_hand(model, example())[1].items()})
    assert counter.frame_count > 0


def test_dynamic_shapes_need_one_graph():
    skip_on_old_torch()
    model, counter = nn.Sequential(Gate()), CompileCounter()
    torch.compiler.reset()
    call = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for rows in (3, 5, 7):
        x = torch.randn(rows, 4)
        with am.capture(model, "0@add.2") as run:
            call(x)
        assert_close(run["0@add.2"], model(x))
    assert counter.frame_count == 1


def test_a_frozen_model():
    model, reference = Gate().requires_grad_(False), example()
    with am.capture(model, "@add.0", grad=True) as run:
        model(example().detach()).square().sum().backward()
    model(reference).square().sum().backward()
    assert_close(run.grad["@add.0"], reference.grad)

    model = Calls(lambda x: work_in_place("add", x, lambda h: h))
    with am.capture(model, "@add", grad=True) as run:
        model(torch.ones(2))
    with pytest.raises(am.AccessError, match="works in place on a tensor that needs no gradient"):
        run.grad["@add"]


def test_another_thread_is_not_watched():
    model = Gate()
    with am.edit(model, {"@add.2": torch.zeros_like}):
        assert in_thread(lambda: model(example())).any()
        assert not model(example()).any()


def test_the_flag_and_taps_add_no_functions():
    model = Gate()
    am.AccessMixin.set_access_enabled(True)
    with am.edit(model, {("/h", "@add.0", "linear"): lambda h: h + 1}):
        assert set(sites(model, "@*")) == {"@add", "@softmax", "@mul"}
        assert len(sites(model, "@add")) == 3


SPELLINGS = {
    "sub": ["x - 1", "1 - x", "torch.subtract(x, x)", "x.clone().sub_(1)"],
    "div": ["x / 2", "2 / x", "torch.true_divide(x, 2)"],
    "pow": ["x**2", "2**x"],
    "matmul": ["x @ x.T", "torch.matmul(x, other=x.T)"],
    "getitem": ["x[0]", "x[:, None]"],
    "bitwise_and": ["(x > 0) & (x < 1)"],
    "sigmoid": ["F.sigmoid(x)", "x.sigmoid()"],
    "relu": ["F.relu(x)", "F.relu(x.clone(), True)", "F.relu_(x.clone())"],
    "pad": ["F.pad(x, (1, 1))"],
    "hardswish": ["F.hardswish(x)"],
    "unflatten": ["x.unflatten(1, (2, 2))"],
    "einsum": ["torch.einsum('ab,cb->ac', x, x)"],
    "linalg_norm": ["torch.linalg.norm(x)"],
    "add": ["torch.ops.aten.add.Tensor(x, x)", "sum([row for row in x][:1])"],
}


@pytest.mark.parametrize(("name", "code"), [(n, c) for n, all in SPELLINGS.items() for c in all])
def test_every_spelling_has_one_name_in_eager_and_in_compiled_code(name, code):
    model = Calls(eval(f"lambda x: {code}", {"torch": torch, "F": F}))
    with am.capture(model, f"@{name}", "@*.*", "@*.*:input.*") as eager:
        out = model(example())
    assert_close(eager[f"@{name}"], out, equal_nan=True)
    skip_on_old_torch()
    with am.capture(model, f"@{name}", "@*.*", "@*.*:input.*") as traced:
        compiled(model, "eager")(example())
    assert_close(dict(traced), dict(eager), equal_nan=True)


def work_in_place(kind, x, at):
    h = other_name = x * 2
    if kind == "add":
        h += x
    elif kind == "relu":
        F.relu(h, inplace=True)
    elif kind == "setitem":
        h[0] = 1
    else:
        h.exp_()
    return at(other_name).sin()


@pytest.mark.parametrize("whole_graph", [False, True])
@pytest.mark.parametrize("kind", ["add", "relu", "setitem", "exp"])
def test_an_edit_of_work_in_place_reaches_every_name_of_the_tensor(kind, whole_graph):
    skip_on_old_torch(whole_graph)
    model, x, reference = Calls(lambda x: work_in_place(kind, x, lambda h: h)), example(), example()
    with am.edit(model, {f"@{kind}": torch.cos}), am.capture(model, f"@{kind}", grad=True) as run:
        out = (compiled(model) if whole_graph else model)(x)
    expected = work_in_place(kind, reference, torch.cos)
    (out + expected).sum().backward()
    assert_close((out, x.grad), (expected, reference.grad))
    assert_close((run[f"@{kind}"].sin(), run.grad[f"@{kind}"]), (out, run[f"@{kind}"].cos()))


def test_an_edit_of_an_argument_reaches_that_call_alone():
    model = Calls(lambda x: torch.mul(x, other=x) + x)
    with am.edit(model, {"@mul:input.other": torch.ones_like}):
        with am.capture(model, "@mul:input", grad=True) as run:
            out = model(example())
    out.sum().backward()
    assert_close((out, run.grad["@mul:input"]), (2 * example(), torch.ones(3, 4)))


def test_calls_are_counted_for_each_site():
    model = Calls(lambda x: (x + 1 + 1) * 1)
    with am.edit(model, {("@add", "@mul"): lambda x: 10 * x}, calls=1):
        assert [model(torch.zeros(())).item() for _ in range(3)] == [20, 20, 2]
    with pytest.raises(am.AccessError, match="spell its functions out"):
        am.edit(model, {"@add.*": torch.neg}, calls=1).open()


def test_stopping_and_pausing():
    model = nn.Sequential(Gate(), Calls(lambda x: pytest.fail("the pass went on")))
    with leaves_no_trace(model), am.capture(model, "0@softmax", stop=True) as run:
        with am.paused():
            model[0](example())
        model(example())
    assert_close(run["0@softmax"], by_hand(model[0], example())[1]["softmax"])
    assert not torch.overrides.has_torch_function((example(),))


def test_an_error_takes_the_mode_off_and_a_mode_of_the_models_own_stays():
    class Negates(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return -func(*args) if func is torch.sin else func(*args, **(kwargs or {}))

    class Model(Gate):
        def forward(self, x):
            with Negates(), torch.device("cpu"):
                return torch.sin(self.child(x + 1)).softmax(0) @ x

    model, x = Model(), torch.randn(4, 4)
    with am.capture(model, "@softmax") as run:
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(3, 4))
        assert not torch.overrides.has_torch_function((x,))
        model(x)
    assert_close(run.calls("@softmax")[1:], [(-(x + 1).softmax(-1).sin()).softmax(0)])


def test_a_model_that_changes_or_is_copied_inside_the_scope():
    model = Gate()
    with am.edit(model, {"@softmax": torch.zeros_like}):
        model.child = nn.Sequential(nn.Softmax(0))
        twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        assert_close(model(example()), example() + 1)
        assert sites(model, "@softmax") == ["@softmax"]
    for twin in (model, *twins):
        assert not any("forward" in vars(module) for module in twin.modules())
        assert_close(twin(example()), model(example()))


def test_a_forward_on_the_instance_is_watched_and_left_in_place():
    model = nn.Identity()

    def forward(first):
        return first.exp()

    with am.capture(model, "@exp", ":input.first") as run:
        model.forward = forward
        with am.capture(model, ":input.first"):
            model(torch.zeros(()))
    assert run["@exp"] == 1
    assert model.forward is forward


@pytest.mark.parametrize("whole_graph", [False, True])
def test_terms_and_a_teacher(whole_graph):
    skip_on_old_torch(whole_graph)
    student, teacher = Gate(reentrant=False), Gate()
    reference = copy.deepcopy(student)
    term = am.Term("@add.1", F.mse_loss, inputs=[{"teacher": "@softmax"}])
    model = am.WithAuxLosses(student, {"match": term}, teacher=teacher)
    _, aux = (compiled(model) if whole_graph else model)(example())
    target = by_hand(teacher, example())[1]["softmax"].detach()
    expected = F.mse_loss(by_hand(reference, example())[1]["add.1"], target)
    (aux.total + expected).backward()
    assert_close(aux.total, expected)
    assert_same_gradients(student, reference)


def test_the_monitor_a_dump_and_an_export(tmp_path):
    model = nn.Sequential(Gate(), Gate())
    out, expected = by_hand(model[0], example())
    model[1](out).square().sum().backward()
    with am.monitor(model, "0@softmax") as monitor, am.dump(model, tmp_path, "*@add.*", "*"):
        model(example()).square().sum().backward()
    assert_close(monitor.series("0@softmax", "norm", grad=True)[0], expected["softmax"].grad.norm())
    dump = am.load(tmp_path)
    assert_close(dump["0@add.1:output"], expected["add.1"])
    assert_close(dump.stack("0@add.*"), torch.stack([expected[f"add.{n}"] for n in range(3)]))
    assert len(dump.stack("*")) == len(dump.stack("*@add.1")) == 2
    exported = torch.export.export(am.WithCaptures(model, "0@softmax"), (example(),)).module()
    assert_close(exported(example())[1], {"0@softmax": expected["softmax"]})


@pytest.mark.parametrize("name", ["acc@1", "recall@k", "loss@mean"])
def test_a_module_with_an_at_sign_in_its_name_is_still_found(name):
    model = nn.Sequential()
    model.add_module(name, nn.ReLU())
    model.add_module(name.partition("@")[0], Calls(torch.mean))
    assert sites(model, name) == sites(model, "*@*") == [name]
    assert sites(model, f"{name}:input", f"{name}@relu") == [f"{name}:input", f"{name}@relu"]
    with am.capture(model, name) as run:
        model(example())
    assert_close([run.stack("*"), run.stack("*@*")], 2 * [example().relu()[None]])
    assert list(am.WithCaptures(model, name)(example())[1]) == [name]


@pytest.mark.parametrize("whole_graph", [False, True])
@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("@sofmax", "It called 'add', 'softmax', 'mul'. Nearest: 'softmax'"),
        ("@linear", "didn't call 'linear' in its own forward"),
        ("@add.3", "not that often"),
        ("@add.-1", "not from the end"),
        ("@add/weights", "only sites inside a function"),
        ("@attention/weights", "other kernels can't be seen into"),
    ],
)
def test_a_miss_says_what_the_module_did_call(selector, message, whole_graph):
    skip_on_old_torch(whole_graph)
    model = Gate()
    with pytest.raises(am.AccessError, match=message), am.capture(model, selector):
        (compiled(model) if whole_graph else model)(example())


def test_a_miss_beside_a_selector_that_fires_says_what_the_module_did_call():
    model = Gate()
    with pytest.raises(am.AccessError, match="It called 'add'"), am.capture(model, "@add", "@sin"):
        model(example())


def test_a_reentrant_checkpoint_that_returns_its_input_adds_no_function():
    model = Calls(lambda x: checkpoint(lambda x: (x.sin(), x), x, use_reentrant=True))
    assert sites(model, "@*") == ["@sin"]
