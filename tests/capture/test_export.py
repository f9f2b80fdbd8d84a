"""`WithCaptures` under `torch.export` and in ONNX, against tensors that are computed by hand."""

import copy
import io
import pickle

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers
from support.helpers import skip_on_old_torch
from torch import nn
from torch.export import Dim, ShapesCollection
from torch.testing import assert_close

import accessmix as am

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

BATCH, TIME = Dim("batch"), Dim("time")
BOTH = {0: BATCH, 1: TIME}
SITES = ["linear", "relu", "@softmax", "output:input"]


class Tagger(nn.Module):
    """Its layers have the names that torch gives to values in an ONNX graph."""

    def __init__(self):
        super().__init__()
        self.linear, self.relu, self.output = nn.Linear(4, 6), nn.ReLU(True), nn.Linear(6, 3)

    def forward(self, x, mask, *, scale=None):
        hidden = self.relu(self.linear(x.relu())) * mask[..., None]
        return self.output(hidden if scale is None else hidden * scale).softmax(-1)


def by_hand(net, x, mask, scale=1):
    linear = F.linear(x.relu(), net.linear.weight, net.linear.bias).detach()
    hidden = linear.relu() * mask[..., None] * scale
    output = F.linear(hidden, net.output.weight, net.output.bias).softmax(-1).detach()
    return output, dict(zip(SITES, [linear, linear.relu(), output, hidden], strict=True))


def inputs(batch=2, time=5):
    return torch.randn(batch, time, 4), torch.rand(batch, time)


def collection(x, mask):
    shapes = ShapesCollection()
    shapes[x], shapes[mask] = BOTH, BOTH
    return shapes


def run_onnx(path, **feed):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    results = session.run(None, {name: tensor.numpy() for name, tensor in feed.items()})
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(torch.from_numpy, results), strict=True))


FORMS = {
    "dict": lambda x, mask: {"x": BOTH, "mask": BOTH},
    "tuple": lambda x, mask: (BOTH, BOTH),
    "automatic": lambda x, mask: {"x": (Dim.AUTO, Dim.AUTO, None), "mask": (Dim.AUTO, Dim.AUTO)},
    "collection": collection,
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_export_takes_the_shapes_of_the_plain_model(form, strict):
    skip_on_old_torch(strict)
    net, example, other = Tagger(), inputs(), inputs(3, 7)
    shapes = FORMS[form](*example)
    program = am.WithCaptures(net, SITES).export(example, dynamic_shapes=shapes, strict=strict)
    assert_close(program.module()(*other), by_hand(net, *other))


@pytest.mark.parametrize("strict", [False, True])
def test_keywords_in_any_order(strict):
    skip_on_old_torch(strict)
    net, (x, mask) = Tagger(), inputs()
    program = am.WithCaptures(net, SITES).export(
        (x,),
        {"scale": torch.rand(6), "mask": mask},
        dynamic_shapes={"x": BOTH, "scale": None, "mask": BOTH},
        strict=strict,
    )
    (x, mask), scale = inputs(3, 7), torch.rand(6)
    assert_close(program.module()(x, scale=scale, mask=mask), by_hand(net, x, mask, scale))


@pytest.mark.parametrize("shapes", [((BOTH, BOTH),), {"args": (BOTH, BOTH)}])
def test_torch_takes_the_nested_shapes_also_after_an_export(shapes):
    skip_on_old_torch()  # In torch 2.9, such a program fails for any module that takes `*args`.
    net, other = Tagger(), inputs(3, 7)
    model = am.WithCaptures(net, SITES)
    model.export(inputs())
    program = torch.export.export(model, inputs(), dynamic_shapes=shapes)
    assert_close(program.module()(*other), by_hand(net, *other))


def test_the_wrapper_is_copied_and_compiled_after_an_export():
    net, other = Tagger(), inputs(3, 7)
    model = am.WithCaptures(net, SITES)
    model.export(inputs())
    compiled = torch.compile(model, backend="aot_eager")
    assert_close(compiled(*other), by_hand(net, *other))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.model.linear.reset_parameters()
        program = twin.export(inputs(), dynamic_shapes=(BOTH, BOTH))
        assert_close(program.module()(*other), by_hand(twin.model, *other))


def test_a_saved_program_has_the_keys_of_the_wrapper(tmp_path):
    net, other = Tagger(), inputs(3, 7)
    model = am.WithCaptures(net, SITES)
    torch.export.save(model.export(inputs(), dynamic_shapes=(BOTH, BOTH)), tmp_path / "m.pt2")
    program = torch.export.load(tmp_path / "m.pt2")
    assert set(program.state_dict) == set(model.state_dict())
    assert_close(program.module()(*other), by_hand(net, *other))


@pytest.mark.parametrize("optimize", [True, False])
def test_onnx_has_an_output_for_each_site(optimize, tmp_path):
    net, path = Tagger().eval(), tmp_path / "m.onnx"
    both = {0: "batch", 1: "time"}
    am.WithCaptures(net, SITES, "").export_onnx(
        inputs(), path, dynamic_shapes={"x": both, "mask": both}, optimize=optimize
    )
    for x, mask in (inputs(3, 7), inputs(1, 1)):
        output, sites = by_hand(net, x, mask)
        assert_close(run_onnx(path, x=x, mask=mask), {"output": output, **sites, ":output": output})


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3)
        self.norm.running_mean.normal_()

    def forward(self, x):
        hidden = self.norm(self.conv(x))
        return hidden, None, {"again": hidden, "x": x}


def test_onnx_with_shared_outputs_and_a_site_between_layers_that_get_fused(tmp_path):
    skip_on_old_torch()  # torch 2.9 renames an input that any model returns as it is.
    net, x, path = Several().eval(), torch.randn(4, 2, 5), tmp_path / "m.onnx"
    model = am.WithCaptures(net, "*", "conv:input")
    model.export_onnx((x,), path, input_names=["signal"], external_data=False)
    with torch.no_grad():
        conv, hidden = net.conv(x), net.norm(net.conv(x))
    outputs = {"output.0": hidden, "output.1": hidden, "output.2": x}
    assert_close(
        run_onnx(path, signal=x), {**outputs, "conv:input": x, "conv": conv, "norm": hidden}
    )
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("site", "options", "message"),
    [
        ("output", {}, "'output' would be the name of more than one"),
        ("relu", {"input_names": ["relu"]}, "'relu' would be the name of more than one"),
        ("relu", {"output_names": ["a", "b"]}, "of which there are 1"),
        ("relu", {"output_names": "a"}, "must be a list"),
        ("relu", {"dynamo": False}, "leave out dynamo=False"),
        ("relu", {"dynamic_axes": {"maks": [0]}}, "'maks', which is neither"),
        ("@tanh", {}, "'@tanh' yielded nothing"),
    ],
)
def test_onnx_refusals_write_no_file(site, options, message, tmp_path):
    with pytest.raises(am.AccessError, match=message):
        am.WithCaptures(Tagger().eval(), site).export_onnx(inputs(), tmp_path / "m.onnx", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("names", [None, ["signal", "weights"]])
def test_dynamic_axes_may_list_outputs_and_sites(names, tmp_path):
    net, path, other = Tagger().eval(), tmp_path / "m.onnx", inputs(3, 7)
    feed = dict(zip(names or ["x", "mask"], other, strict=True))
    axes = {name: {0: "batch", 1: "time"} for name in ["tags", *feed, *SITES]}
    am.WithCaptures(net, SITES).export_onnx(
        inputs(), path, input_names=names, output_names=["tags"], dynamic_axes=axes
    )
    output, sites = by_hand(net, *other)
    assert_close(run_onnx(path, **feed), {"tags": output, **sites})


def test_onnx_into_a_buffer():
    net, buffer, (x, mask) = Tagger().eval(), io.BytesIO(), inputs()
    am.WithCaptures(net, SITES).export_onnx(inputs(), buffer)
    output, sites = by_hand(net, x, mask)
    assert_close(run_onnx(buffer.getvalue(), x=x, mask=mask), {"output": output, **sites})


class Twice(nn.Module):
    """It calls its activation twice, as the blocks of torchvision's ResNet do."""

    def __init__(self):
        super().__init__()
        self.relu, self.linear = nn.ReLU(), nn.Linear(4, 4)

    def forward(self, x):
        return self.relu(self.linear(self.relu(x + 1)) + x)


@pytest.mark.parametrize("method", ["export", "export_onnx"])
@pytest.mark.parametrize("site", ["relu", "@add"])
def test_a_site_that_fires_twice_is_refused_with_a_fix_for_exports(site, method):
    model = am.WithCaptures(Twice().eval(), site)
    with pytest.raises(am.AccessError, match=r"fired more than once.*next layer.*'@add\.0'"):
        getattr(model, method)((torch.randn(2, 4),))


def test_the_fixes_for_a_site_that_fires_twice(tmp_path):
    net, x, path = Twice().eval(), torch.randn(2, 4), tmp_path / "m.onnx"
    am.WithCaptures(net, "linear:input", "@add.1").export_onnx((torch.randn(2, 4),), path)
    first = (x + 1).relu()
    total = (net.linear(first) + x).detach()
    expected = {"output": total.relu(), "linear:input": first, "@add.1": total}
    assert_close(run_onnx(path, x=x), expected)


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=2, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def tokens(batch, time):
    mask = torch.ones(batch, time, dtype=torch.long)
    mask[0, -2:] = 0
    return {"input_ids": torch.randint(20, (batch, time)), "attention_mask": mask}


WEIGHTS = "model.layers.1.self_attn@attention/weights"


def from_transformers(net, batch):
    """The logits and the two sites, as the model's own options return them."""
    net = copy.deepcopy(net)
    net.set_attn_implementation("eager")
    with torch.no_grad():
        out = net(**batch, output_hidden_states=True, output_attentions=True)
    return {
        "logits": out.logits,
        "model.layers.0": out.hidden_states[1],
        WEIGHTS: out.attentions[1],
    }


@pytest.mark.parametrize("strict", [False, True])
def test_export_of_a_hugging_face_model(strict):
    skip_on_old_torch(strict)
    net, other = llama(), tokens(3, 7)
    shapes = dict.fromkeys(other, (Dim.DYNAMIC, Dim.DYNAMIC))
    model = am.WithCaptures(net, "model.layers.0", WEIGHTS)
    out, captured = model.export((), tokens(2, 5), dynamic_shapes=shapes, strict=strict).module()(
        **other
    )
    assert_close({"logits": out.logits, **captured}, from_transformers(net, other))


def test_onnx_of_a_hugging_face_model(tmp_path):
    net, other, path = llama(), tokens(3, 7), tmp_path / "m.onnx"
    shapes = {name: {0: "batch", 1: "time"} for name in other}
    am.WithCaptures(net, "model.layers.0", WEIGHTS).export_onnx(
        (), path, kwargs=tokens(2, 5), dynamic_shapes=shapes, output_names=["logits"]
    )
    assert_close(run_onnx(path, **other), from_transformers(net, other))
