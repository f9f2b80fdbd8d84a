"""Each private torch name does what the library relies on, and its absence is contained."""

import contextlib
import re

import pytest
import torch
from support.helpers import ROOT, run_python, skip_on_old_torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

from accessmix import torch_private


def test_private_names_stand_in_one_file():
    private = re.compile(r"torch(\.\w+)*\._[a-zA-Z]|\._(modules|version|apply|is_view|call_impl)\b")
    files = [p for p in (ROOT / "accessmix").rglob("*.py") if private.search(p.read_text("utf-8"))]
    assert [file.name for file in files] == ["torch_private.py"]


def test_the_attributes_of_a_module():
    module = nn.ReLU()
    vars(module)[torch_private.CALL_OVERRIDE] = lambda x: (
        getattr(module, torch_private.CALL_WITH_HOOKS)(x) + 1
    )
    module.register_forward_hook(lambda *_: 10)
    assert module(torch.ones(())) == 11
    assert torch_private.is_replica(getattr(module, torch_private.REPLICATE)())
    assert not torch_private.is_replica(module)
    assert list(torch_private.children(nn.Sequential(module, module))) == ["0", "1"]


def test_the_children_of_wrappers():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    module = nn.ReLU()
    for name, wrap in (
        ("OptimizedModule", torch.compile),
        ("DataParallel", nn.DataParallel),
        ("ActivationWrapper", checkpoint_wrapper),
    ):
        wrapper = wrap(module)
        assert name in [base.__name__ for base in type(wrapper).__mro__]
        assert getattr(wrapper, torch_private.WRAPPED_CHILD[name]) is module
    assert torch_private.WRAPPED_CHILD["FullyShardedDataParallel"] == FSDP_WRAPPED_MODULE


def test_the_names_in_ddp_and_fsdp():
    """What they do is tested on two ranks."""
    from torch.distributed.fsdp import FSDPModule

    ddp = nn.parallel.DistributedDataParallel
    assert all(callable(getattr(ddp, name)) for name in torch_private.DDP_METHODS)
    assert all(
        callable(getattr(torch_private.fsdp_state_class(), name))
        for name in torch_private.FSDP_METHODS
    )
    assert callable(FSDPModule._get_fsdp_state)
    assert not torch_private.inside_ddp()


def test_the_names_in_checkpoints():
    frame = torch_private.checkpoint_frame_class()(print, True, None, None)
    assert getattr(frame, torch_private.RECOMPUTE) is print
    out = checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=True)
    assert getattr(out.grad_fn, torch_private.RECOMPUTE_REENTRANT) is torch.sin


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("probe", "situation"),
    [
        ("backward_id", lambda f, x: (x.register_hook(f), x.sum().backward())),
        ("transform_level", lambda f, x: torch.vmap(f)(x)),
        ("outside_autograd_function", lambda f, x: checkpoint(f, x, use_reentrant=True)),
        ("is_jit_tracing", lambda f, x: torch.jit.trace(f, x, check_trace=False)),
    ],
)
def test_a_probe_notices_its_situation(probe, situation):
    probe, seen = getattr(torch_private, probe), []
    situation(lambda x: seen.append(probe()) or x * 1, torch.ones(1, requires_grad=True))
    with torch.no_grad():
        assert seen[0] != probe()


def test_version_view_and_conversion():
    x = torch.ones(2)
    assert (torch_private.version(x), torch_private.version(x.add_(1))) == (0, 1)
    assert (torch_private.is_view(x), torch_private.is_view(x[0])) == (False, True)

    class Follows(torch_private.FollowsConversions):
        def converting(self, function, recurse):
            torch_private.convert(other, function)
            return contextlib.nullcontext()

    other = nn.Linear(1, 1)
    nn.Sequential(Follows()).double()
    assert other.weight.dtype == torch.float64


@pytest.mark.parametrize(
    ("mark", "alone", "inlined"),
    [
        ("no_graph_of_its_own", (False, True), (True, True)),
        ("no_graph_from_here", (False, False), (True, True)),
        ("eager_only", (False, False), (False, False)),
    ],
)
def test_marks_on_frames(mark, alone, inlined):
    torch.compiler.reset()
    names = {"torch": torch}
    # Compiled anew, as a mark stays on the code object.
    source = """
def callee(x): return x + 1, torch.compiler.is_dynamo_compiling()
def marked(x): return x + 1, torch.compiler.is_dynamo_compiling(), callee(x)[1]
def caller(x): return marked(x + 1)
"""
    exec(source, names)
    getattr(torch_private, mark)(names["marked"])
    assert torch.compile(names["caller"], backend="eager")(torch.ones(1))[1:] == inlined
    torch.compiler.reset()

    @torch.compiler.disable(recursive=False)
    def uncompiled(x):
        return names["marked"](x)

    assert torch.compile(lambda x: uncompiled(x), backend="eager")(torch.ones(1))[1:] == alone


def test_running_while_tracing_and_its_stack():
    @torch_private.run_while_tracing
    def callers():
        return " ".join(code.co_name for code, _ in torch_private.traced_stack())

    def inner():
        return callers()

    def outer(x):
        return x + 1, inner()

    assert torch.compile(outer, backend="eager", fullgraph=True)(torch.ones(1))[1] == "inner outer"


def test_side_effects_inside_a_traced_checkpoint():
    skip_on_old_torch()
    seen, counter = [], CompileCounter()

    def block(x):
        torch_private.with_side_effects(seen.append, "ran")
        return x.sin()

    compiled = torch.compile(
        lambda x: checkpoint(block, x, use_reentrant=False), backend=counter, fullgraph=True
    )
    compiled(torch.ones(1, requires_grad=True))
    assert (seen, counter.frame_count) == (["ran"], 1)


def test_ctc_with_its_gradient():
    log_probs = torch.randn(4, 1, 3).log_softmax(-1).requires_grad_()
    arguments = (torch.tensor([[1, 2]]), [4], [2])
    expected = nn.functional.ctc_loss(log_probs, *arguments, reduction="none")
    found = torch_private.ctc_with_gradient(log_probs.detach(), *arguments, 0, False)
    torch.testing.assert_close(found, (expected, *torch.autograd.grad(expected, log_probs)))


def test_a_missing_name_fails_only_what_needs_it():
    script = """
import pytest, torch
del torch.utils.checkpoint._CheckpointFrame, torch._ctc_loss
del torch.nn.parallel.DistributedDataParallel._post_forward
del torch._C._dynamo.eval_frame.set_code_exec_strategy
import accessmix as am

model, x = torch.nn.Sequential(torch.nn.ReLU()), torch.ones(1)
with torch.no_grad(), am.capture(model, "0") as run, am.edit(model, {"0": torch.neg}):
    model(x)
assert run["0"] == -1
with pytest.raises(am.AccessError, match="An edit with gradients enabled needs"):
    am.edit(model, {"0": torch.neg}).open()
with pytest.raises(am.AccessError, match="InterCTC in compiled code needs"):
    torch.ops.accessmix.ctc(x, x, x, x, 0, True)

store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
am.capture(model, "0", detach=True, strict=False).open().close()
with pytest.raises(am.AccessError, match="distributed training needs"):
    am.capture(model, "0").open()
torch.distributed.destroy_process_group()
assert "forward" not in vars(model[0])
print("contained")
"""
    assert "contained" in run_python("-c", script).stdout


def test_the_version_of_a_traced_tensor():
    def changes(x):
        tensor = x + 1
        before = torch_private.version(tensor)
        return tensor.add_(1), torch_private.version(tensor) - before

    assert torch.compile(changes, backend="eager", fullgraph=True)(torch.ones(1))[1] == 1


@pytest.mark.parametrize(("version", "is_old"), [("2.13.0a0+git1234", False), ("2.9.1+cpu", True)])
def test_a_build_from_source_has_the_dynamo_of_its_version(version, is_old):
    script = f"""
import torch
torch.__version__ = torch.torch_version.TorchVersion({version!r})
import accessmix as am
model = torch.nn.ReLU()
with am.capture(model, "", strict=False):
    print("__call__" in vars(model))
"""
    assert run_python("-c", script).stdout.strip() == str(is_old)


def test_the_names_of_autograds_graph():
    x, events = torch.ones(2, requires_grad=True), []
    number = torch_private.next_node_number()
    used, unused = x * 2, x * 3
    assert torch_private.node_number(used.grad_fn) == number
    assert torch_private.base_of(used[0]) is torch_private.base_of(used) is used
    assert (
        torch_private.storage_id(used[0])
        == torch_private.storage_id(used)
        != torch_private.storage_id(x)
    )
    assert not torch_private.call_after_backward(print)

    def hook(_):
        torch_private.call_after_backward(lambda: events.append("end"))
        events.extend(torch_private.will_run(t.grad_fn) for t in (used, unused))

    loss = used.sum()
    loss.register_hook(hook)
    loss.backward()
    assert events == [True, False, "end"]
    assert callable(getattr(torch.autograd, torch_private.RUN_BACKWARD))


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_hook_can_find_its_node_and_whether_that_will_last(retain_graph):
    loss, seen = torch.ones((), requires_grad=True) * 2, []
    loss.register_hook(
        lambda _: seen.extend([torch_private.running_node(), torch_private.retains_graph()])
    )
    loss.backward(retain_graph=retain_graph)
    assert seen == [loss.grad_fn, retain_graph]
    assert torch_private.running_node() is None


def test_writes_are_announced_and_versions_can_be_put_back():
    x, seen = torch.ones(2), []
    with torch_private.BeforeWrites(lambda tensor: seen.append(tensor.tolist())):
        torch.add(x + 1, 1, out=x)
    with torch_private.keeping_version(x):
        x.add_(1)
    assert (seen, torch_private.version(x)) == ([[1, 1]], 1)
    torch_private.set_version(x, 0)
    assert torch_private.version(x) == 0


def test_a_call_that_is_kept_whole_in_a_graph():
    seen = set()

    def look(x):
        phase = (torch_private.in_shape_propagation(), torch_private.in_autograd_trace())
        seen.add((*phase, torch_private.is_traced_input(x)))
        return x

    def negate(inputs, outputs):
        return [-output for output in outputs]

    @torch_private.run_while_tracing
    def prepare():
        torch_private.keep_whole_in_graphs(look)
        torch_private.end_traced_graph_with(negate)

    def function(x):
        prepare()
        return look(x) + 1

    x = torch.ones(1, requires_grad=True) * 1
    assert torch.compile(function, backend="aot_eager", fullgraph=True)(x) == -2
    assert seen == {(True, False, True), (True, True, True)}


def test_the_stack_of_function_modes():
    mode = torch.overrides.BaseTorchFunctionMode()
    torch_private.push_function_mode(mode)
    modes, is_on = torch_private.function_modes(), torch.overrides.has_torch_function((1,))
    torch_private.pop_function_mode()
    assert (modes, is_on, torch_private.function_modes()) == ([mode], True, [])


def test_dynamos_set_of_functions_is_as_before_after_a_scope_and_after_a_trace():
    import accessmix as am

    skip_on_old_torch()
    shown, model, x = torch_private.functions_shown_to_modes(), nn.Hardswish(), torch.ones(1)
    before = set(shown)
    with am.capture(model, "@hardswish"):
        assert shown > before
        model(x)
    wrapped = torch.compile(am.WithCaptures(model, "@hardswish"), backend="eager", fullgraph=True)
    assert wrapped(x)[1] == {"@hardswish": model(x)}
    assert shown == before
