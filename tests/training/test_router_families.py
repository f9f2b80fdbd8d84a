"""The balance of each mixture of experts, against what its experts are really given."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from models import Experts
from support import causal_families
from support.helpers import OLD_TORCH
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.auto.configuration_auto import model_type_to_module_name

import accessmix as am
from accessmix.capture.collector import Collector
from accessmix.core.sites.selectors import parse_required
from accessmix.core.sites.tree import Tree
from accessmix.model import routers

COUNT, WIDTH = 8, 6
IDS = torch.randint(3, 90, (2, 9), generator=torch.Generator().manual_seed(0))


def balance(model, x, sites="**/router_logits", compiled=False):
    wrapper = am.WithAuxLosses(model, {"balance": am.Term(sites, am.losses.LoadBalance())})
    torch.compiler.reset()
    return (torch.compile(wrapper, backend="eager", fullgraph=True) if compiled else wrapper)(x)[
        1
    ].total


def reader(model, sites, compiled=False, others=()):
    own = parse_required(sites)
    collector = Collector({"model": model}, "model", parse_required([sites, others]))
    collector.add_selectors(routers.selectors_for(Tree(model), own), optional=True)

    def read(x):
        _, records, by_selector, _ = collector((x,), {})
        return [
            routers.read(record, record.tensor, records)
            for record in records
            if record.site in by_selector[0]
        ]

    return torch.compile(read, backend="eager", fullgraph=True) if compiled else read


def by_formula(scores, chosen):
    scores, chosen = scores.flatten(0, -2), chosen.flatten(0, -2)
    shares = (scores / scores.sum(-1, keepdim=True)).mean(0)
    return len(shares) * (shares * chosen.sum(0) / chosen.sum()).sum()


def assert_same_with_gradients(found, expected, model):
    parameters = [each for each in model.parameters() if each.requires_grad]
    assert_close(found, expected, rtol=1e-4, atol=1e-6)
    gradients = [
        torch.autograd.grad(each, parameters, retain_graph=True, materialize_grads=True)
        for each in (found, expected)
    ]
    assert any(each.any() for each in gradients[1])
    assert_close(*gradients, rtol=1e-3, atol=1e-5)


def has_routers(name):
    folder = Path(transformers.__file__).parent / "models" / model_type_to_module_name(name)
    return any('"router_logits":' in f.read_text("utf-8") for f in folder.glob("modeling_*.py"))


FAMILIES = [name for name in causal_families.NAMES if has_routers(name) and name != "doge"]
SETTINGS = {
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "flint": {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 4},
    "gemma4": {"enable_moe_block": True},
    "gemma4_text": {"enable_moe_block": True},
    "longcat_flash": {"zero_expert_num": 2},
}
SOFTMAX = """aria_text cohere2_moe dbrx deepseek_v2 ernie4_5_moe flex_olmo gemma4 gemma4_text
gpt_oss
    granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe jamba jetmoe
    lara_mini longcat_flash mellum minimax mixtral olmoe phimoe zaya""".split()  # noqa: SIM905


def scores_of(name, logits):
    if name == "deepseek_v4":
        return F.softplus(logits).sqrt()
    return logits.softmax(-1) if name in SOFTMAX or name.startswith("qwen") else logits.sigmoid()


def build(name, **settings):
    """With groups and biases, so that the choice is not the largest logits."""
    default = transformers.AutoConfig.for_model(name).get_text_config()
    groups = {"n_group": 4, "num_expert_group": 4, "topk_group": 1}
    groups = {key: value for key, value in groups.items() if key in vars(default)}
    model = causal_families.build(
        name, use_cache=False, **groups, **SETTINGS.get(name, {}), **settings
    )
    torch.manual_seed(0)
    for key, tensor in model.state_dict().items():
        if key.endswith(("correction_bias", "expert_bias", "balancing_biases")):
            tensor.normal_(std=0.3)
        elif key.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), COUNT).argsort()[:, : tensor.shape[1]])
    if name == "zaya":
        model.model.layers[0].mlp.gate.balancing_biases[-1] = 2  # Its last class skips the experts.
    return model


def by_hooks(name, model):
    """Lists that each pass fills with the routers' logits, and with what the experts are given."""
    logits, chosen = [], []

    def on_router(module, args, output):
        position = {"llama4": 1, "llama4_text": 1, "jetmoe": 4}.get(name, 0)
        logits.append(output[position] if isinstance(output, tuple) else output)
        if name == "jetmoe":  # Its experts get the tokens of `output[1]`, in runs.
            experts = torch.arange(COUNT).repeat_interleave(torch.tensor(output[3]))
            chosen.append(
                torch.zeros_like(logits[-1]).index_put((output[1], experts), torch.ones(()))
            )

    def on_experts(module, args):
        count = logits[-1].shape[-1]
        if name.startswith("llama4"):  # Each expert gets all tokens, and zeros for the others'.
            chosen.append(args[0].unflatten(0, (count, -1)).any(-1).T.float())
        else:
            experts = args[1].masked_fill(args[2] == 0, count - 1) if name == "zaya" else args[1]
            chosen.append(F.one_hot(experts, count).sum(-2).float())

    for path, block in model.named_modules():
        router = getattr(block, "router", getattr(block, "gate", None))
        has_experts = hasattr(block, "experts") or name == "jetmoe"
        if isinstance(router, nn.Module) and has_experts and "vis" not in path:
            (router.proj if name.startswith("gemma4") else router).register_forward_hook(on_router)
            if name != "jetmoe":
                block.experts.register_forward_pre_hook(on_experts)
    return logits, chosen


def expected_balance(name, logits, chosen):
    pairs = zip(logits, chosen, strict=True)
    return torch.stack([by_formula(scores_of(name, each.float()), c) for each, c in pairs]).mean()


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family(name):
    model = build(name)
    logits, chosen = by_hooks(name, model)
    # DeepSeek-V4 doesn't declare the routers that choose by a hash of the token.
    found = balance(model, IDS, "**.mlp.gate" if name == "deepseek_v4" else "**/router_logits")
    assert_same_with_gradients(found, expected_balance(name, logits, chosen), model)


def test_product_keys_have_no_logit_for_each_expert():
    model = causal_families.build("doge", is_moe=True, num_experts=16)
    with pytest.raises(am.AccessError, match="can't see which experts"):
        balance(model, IDS)


@pytest.mark.parametrize(
    ("name", "site", "settings"),
    [
        ("deepseek_v3", "model.layers.*.mlp.gate:output.0", {}),
        ("deepseek_v3", "**.mlp.gate@sigmoid:input", {}),
        ("afmoe", "**.router.gate", {}),
        ("gemma4_text", "**.router.proj", {}),
        ("jetmoe", "**/router_logits", {"num_experts_per_tok": 1}),
        ("qwen2_moe", "**/router_logits", {"num_experts_per_tok": 1}),
        ("mixtral", "**/router_logits", {"num_experts_per_tok": COUNT - 1}),
    ],
)
def test_other_sites_and_settings(name, site, settings):
    model = build(name, **settings)
    logits, chosen = by_hooks(name, model)
    found = balance(model, IDS, site)
    assert_same_with_gradients(found, expected_balance(name, logits, chosen), model)


@pytest.mark.parametrize("way", ["bfloat16", "autocast", "checkpointed", "reentrant", "peft"])
@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4_text", "gpt_oss"])
def test_other_ways_to_run(name, way):
    model = build(name).to(torch.bfloat16 if way == "bfloat16" else torch.float32)
    twin = copy.deepcopy(model)
    logits, chosen = by_hooks(name, twin)
    if way in ("checkpointed", "reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    if way == "peft":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"]))
    with torch.autocast("cpu", enabled=way == "autocast"):
        found = balance(model, IDS)
        twin(IDS)
    expected = expected_balance(name, logits, chosen)
    assert_close(found, expected)
    if way in ("checkpointed", "reentrant"):
        (found + expected).backward()
        assert_close(*[each.get_input_embeddings().weight.grad for each in (model, twin)])


@pytest.mark.skipif(OLD_TORCH, reason="An older Dynamo can't trace a collector.")
def test_a_model_in_one_graph():
    settings = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    model = build("gemma4_text", **settings)
    model.set_experts_implementation("batched_mm")
    assert_same_with_gradients(balance(model, IDS, compiled=True), balance(model, IDS), model)


class Block(nn.Module):
    """`route(self, logits)` returns the scores and the experts. The gate runs `calls` times."""

    def __init__(self, route, calls=1):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.act = nn.Linear(WIDTH, COUNT), nn.Sigmoid()
        self.route, self.calls, self.bias = route, calls, torch.randn(COUNT)

    def forward(self, x):
        self.seen = []
        for call in range(self.calls):
            logits = self.gate(x + call)
            self.seen.append((logits, *self.route(self, logits)))
        return self.seen[-1][1:]

    def expected(self):
        masks = [F.one_hot(e.reshape(*s.shape[:-1], -1), COUNT).sum(-2) for _, s, e in self.seen]
        return torch.stack(
            [by_formula(s[1], m) for s, m in zip(self.seen, masks, strict=True)]
        ).mean()


def biased(block, logits):
    scores = logits.softmax(-1)
    return scores, (scores + block.bias).topk(2).indices


def by_a_child(block, logits):
    scores = block.act(logits)
    return scores, (scores + block.bias).argmax(-1)


def sampled(block, logits):
    scores = logits.softmax(-1)
    return scores, torch.multinomial(scores.flatten(0, 1), 3)


def hashed(block, logits):
    return logits.softmax(-1), torch.arange(20).reshape(2, 5, 2) % 3


def two_of_four(block, logits):
    return logits.softmax(-1), logits.topk(4).indices[..., 1::2]


def all_of_them(block, logits):
    return logits.softmax(-1), logits.topk(COUNT).indices


X = torch.randn(2, 5, WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("site", ["0.gate", "0"], ids=["logits", "probabilities"])
@pytest.mark.parametrize("route", [biased, by_a_child, sampled, two_of_four])
def test_routers_written_by_hand(route, site):
    model = nn.Sequential(Block(route))
    assert_same_with_gradients(balance(model, X, site), model[0].expected(), model)


def test_a_choice_by_a_hash_is_read_from_what_is_returned_with_the_site():
    model = Block(hashed)
    assert_same_with_gradients(balance(model, X, ""), model.expected(), model)


def test_a_choice_by_max_is_read_from_what_is_returned_with_its_weights():
    model = Block(lambda block, z: (z, *(z.softmax(-1) + block.bias).max(-1)))
    (routed,) = reader(model, "")(X)
    assert_close(routed.chosen, F.one_hot(model(X)[2], COUNT).float())


def test_indices_of_all_experts_are_no_mask():
    (routed,) = reader(Block(all_of_them), "gate")(X)
    assert routed.top_k == COUNT
    assert routed.chosen.all()


@pytest.mark.parametrize("compiled", [False, True][: 1 if OLD_TORCH else 2])
def test_a_gate_that_is_called_again(compiled):
    model = Block(biased, calls=3)
    found = balance(model, X, "gate", compiled)
    model(X)
    assert_same_with_gradients(found, model.expected(), model)


def test_a_router_that_is_called_again_beside_the_sites_of_other_terms():
    class Twice(nn.Sequential):
        def forward(self, x):
            return [self[0](each)[0] for each in (x, x * 2)]

    model = Twice(Block(biased))
    others = ["0:output.-1", "0@softmax", "0@topk:output.*", "0:input", "0.gate"]
    both = reader(model, "0:output.0", others=others)(X)
    for routed, x in zip(both, (X, X * 2), strict=True):
        assert_close(routed.chosen, F.one_hot(model[0](x)[1], COUNT).sum(-2).float())
        assert_close(routed.logits, model[0].gate(x))


@pytest.mark.parametrize("compiled", [False, True][: 1 if OLD_TORCH else 2])
def test_a_registered_name(compiled):
    torch.manual_seed(0)
    model = Experts(WIDTH, COUNT, top_k=3)
    logits = model.router(X)
    expected = by_formula(logits.softmax(-1), F.one_hot(logits.topk(3).indices, COUNT).sum(-2))
    assert_same_with_gradients(balance(model, X, compiled=compiled), expected, model)


@pytest.mark.parametrize("route", [biased, by_a_child])
@pytest.mark.parametrize("scale", [1, 300], ids=["usual", "saturated"])
def test_logits_behind_probabilities_have_their_own_value_and_gradient(route, scale):
    model = nn.Sequential(Block(route))
    (routed,) = reader(model, "0")(X * scale)
    found, expected = (z.logsumexp(-1).mean() for z in (routed.logits, model[0].seen[0][0]))
    assert_same_with_gradients(found / scale, expected / scale, model)


@pytest.mark.parametrize("site", ["0.gate", "0"])
def test_the_gradient_goes_through_the_copy_and_nothing_waits_for_the_device(site):
    class NoWaiting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert not any(word in str(function) for word in ("scalar_dense", "nonzero"))
            return function(*args, **(kwargs or {}))

    model, own = nn.Sequential(Block(biased)), parse_required(site)
    collector = Collector({"model": model}, "model", list(own))
    collector.add_selectors(routers.selectors_for(Tree(model), own), optional=True)
    records = collector((X,), {}).records
    (record,) = [each for each in records if each.site == site]
    with NoWaiting():
        routed = routers.read(record, record.tensor.detach(), records)
    by_formula(routers.probabilities(routed.logits, routed.scoring), routed.chosen).backward()
    assert model[0].gate.weight.grad.abs().max() < 1e-6


def test_an_overflow_is_not_refused():
    (routed,) = reader(Block(biased), "gate")(X * float("inf"))
    assert routed.logits.isnan().any()


@pytest.mark.parametrize(
    "route",
    [
        lambda block, z: (z.softmax(-1),),
        lambda block, z: (z.softmax(-1), z.topk(2).values, (z + block.bias).topk(2).values),
        lambda block, z: (z.softmax(-1), z.topk(2, dim=1).values),
        lambda block, z: (z.softmax(-1), torch.ones(2, 5, 1, dtype=torch.long)),
    ],
    ids=["no choice", "two choices", "experts choose", "a mask of tokens"],
)
def test_a_choice_that_cant_be_read(route):
    (routed,) = reader(Block(route), "gate")(X)
    assert (routed.chosen, routed.top_k) == (None, None)


@pytest.mark.parametrize(
    ("route", "message"),
    [
        (lambda block, z: (z.relu(),), "can't see which experts"),
        (lambda block, z: (z.softmax(-1), z.sigmoid()), "more than one way"),
        (lambda block, z: biased(block, z / 2), "neither what its router scores"),
        (lambda block, z: (z.softmax(1),), "neither what its router scores"),
        (lambda block, z: (z.softmax(-1), z.topk(2).indices % 4), "returns other experts"),
    ],
    ids=["unknown", "two scorings", "temperature", "over the tokens", "renumbered"],
)
def test_refusals(route, message):
    with pytest.raises(am.AccessError, match=message):
        balance(Block(route), X, "gate")


def test_a_top_k_that_contradicts_the_model_is_refused():
    term = am.Term("**/router_logits", am.losses.LoadBalance(top_k=2))
    with pytest.raises(am.AccessError, match="sends each token to 1"):
        am.WithAuxLosses(build("mixtral", num_experts_per_tok=1), {"b": term})(IDS)


def test_the_z_loss_takes_logits_from_before_a_temperature():
    model = Block(lambda block, z: biased(block, z / 2))
    total = am.WithAuxLosses(model, {"z": am.Term("gate", am.losses.RouterZ())})(X)[1].total
    assert_close(total, model.gate(X).logsumexp(-1).square().mean())


def test_the_site_that_a_refusal_names_is_served():
    model = Block(lambda block, z: biased(block, z / 2))
    assert_same_with_gradients(balance(model, X, "@softmax:input"), model.expected(), model)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_probabilities_of_scores_that_underflow(scoring):
    logits = torch.tensor([-500.0, -504.0], dtype=torch.float16, requires_grad=True)
    shares = routers.probabilities(logits, scoring)
    assert_close(shares, torch.tensor([0.0, -2.0 if scoring == "sqrtsoftplus" else -4]).softmax(0))
    assert torch.autograd.grad(shares[0], logits)[0].isfinite().all()


def test_the_number_of_selectors_doesnt_grow_with_the_depth():
    def count(depth):
        model = causal_families.build("deepseek_v3", num_hidden_layers=depth)
        return len(routers.selectors_for(Tree(model), parse_required("**/router_logits")))

    assert count(3) == count(6)
