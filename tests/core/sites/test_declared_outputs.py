"""The names that transformers declares, against what the model itself records under them."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from support.helpers import OLD_TORCH
from torch import nn
from torch.testing import assert_close
from transformers import modeling_outputs

import accessmix as am

IDS = torch.tensor([[5, 9, 2, 7], [1, 3, 8, 4]])
SIZES = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.3, "use_cache": False}
BOTH = ("**.1/hidden_states", "**/router_logits")
BY_PATH = ("**.layers.1", "**.mlp.gate:output.0")


def mixtral(attention="eager", seed=0, layers=3):
    torch.manual_seed(seed)
    sizes = SIZES | {"num_hidden_layers": layers}
    config = transformers.MixtralConfig(**sizes, num_key_value_heads=2, num_local_experts=4)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, experts_implementation="batched_mm"
    )


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    found = {name: each for name, each in found.items() if each.any()}  # Compile gives zeros.
    model.zero_grad()
    return found


def test_the_names_are_what_the_model_records():
    model = mixtral()
    with am.capture(model, "**/{hidden_states,router_logits,attentions}") as run:
        model(IDS)
    own = model(IDS, output_hidden_states=True, output_router_logits=True, output_attentions=True)
    assert_close(run.stack("**/router_logits"), torch.stack(own.router_logits))
    assert_close(run.stack("**/attentions"), torch.stack(own.attentions))
    assert_close(run.stack("**.1/hidden_states")[0], own.hidden_states[2])
    assert_close(model.model.norm(run["model.layers.-1/hidden_states"]), own.hidden_states[-1])
    assert list(run)[:3] == [
        "model.layers.0.self_attn/attentions",
        "model.layers.0.mlp.gate/router_logits",
        "model.layers.0/hidden_states",
    ]


def test_each_inner_model_has_its_own_rules_whatever_the_modules_around_it_are_called():
    config = transformers.BertConfig(**SIZES, is_decoder=True, add_cross_attention=True)
    bert = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    model, memory = nn.ModuleDict({"attention": bert, "other": mixtral()}), torch.randn(2, 5, 8)
    with am.capture(model, "**/{attentions,cross_attentions}") as run:
        own = bert(IDS, encoder_hidden_states=memory, output_attentions=True)
        model.other(IDS)
    assert_close(run.stack("attention.**/attentions"), torch.stack(own.attentions))
    assert_close(run.stack("**/cross_attentions"), torch.stack(own.cross_attentions))
    assert len(run.stack("other.**/attentions")) == 3


def test_a_declaration_by_the_end_of_a_path_and_two_names_of_one_module():
    class Model(nn.ModuleDict):
        _can_record_outputs = {"hidden_states": "rnn", "state": [nn.GRU]}  # noqa: RUF012

    model = Model({"first_rnn": nn.GRU(2, 3), "head": nn.Linear(3, 3)})
    with am.capture(model, "**/{hidden_states,state}") as run:
        states, last = model.first_rnn(torch.randn(4, 2))
        model.head(states)
    assert_close(dict(run), {"first_rnn/hidden_states": states, "first_rnn/state": last})


def test_beside_a_mixin_layer_and_not_by_a_wildcard():
    class Own(nn.Module, am.AccessMixin):
        def forward(self, x):
            return self.register_accessible_tensor("router_logits", x + 1) * 2

    model = mixtral()
    model.model.norm = Own()
    with am.capture(model, "**/router_logits") as run, am.capture(model, "**/*") as every:
        model(IDS)
    assert list(every) == ["model.norm/router_logits"]
    assert list(run) == [*(f"model.layers.{n}.mlp.gate/router_logits" for n in range(3)), *every]
    with pytest.raises(am.AccessError, match="declares"), am.capture(mixtral(), "**/hidden*"):
        pass


def test_fused_attention_has_no_weights_to_return():
    model = mixtral("sdpa")
    with pytest.raises(am.AccessError, match='attn_implementation="eager"'):
        with am.capture(model, "**/attentions"):
            model(IDS)


@pytest.mark.parametrize("way", ["eager", "compiled", "checkpointed", "reentrant", "peft"])
def test_edits_and_gradients_are_those_of_the_output(way):
    model = mixtral()
    if way in ("checkpointed", "reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    if way == "peft":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"]))
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if way == "compiled" else model

    def step(sites, call):
        with am.edit(model, {sites[0]: lambda h: h * 2}, calls=0):
            with am.capture(model, sites, grad=True) as run:
                logits = call(IDS).logits
        (logits.sin().sum() + sum(each.square().sum() for each in run.values())).backward()
        return logits, list(run.values()), run.grad.stack(sites[0]), gradients(model)

    assert_close(step(BOTH, call), step(BY_PATH, model), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_terms_teachers_and_with_captures(compiled):
    model, teacher = mixtral(layers=2), mixtral(seed=1, layers=2)

    def step(hidden, router, compiled=False):
        terms = {
            "hidden": am.Term(hidden, F.mse_loss, inputs=[{"teacher": hidden}]),
            "z": am.Term(router, am.losses.RouterZ()),
        }
        net = am.WithAuxLosses(model, terms, teacher=copy.deepcopy(teacher))
        captures = am.WithCaptures(model, hidden, router)
        if compiled:
            net.compile(backend="aot_eager", fullgraph=not OLD_TORCH)
            captures.compile(backend="aot_eager", fullgraph=not OLD_TORCH)
        total = net(IDS)[1].total
        total.backward()
        return total, gradients(model), list(captures(IDS)[1].values())

    assert_close(step(*BOTH, compiled), step(*BY_PATH))


def test_a_dump_with_a_reduce_for_one_name(tmp_path):
    model = mixtral()
    with am.dump(model, tmp_path, "**/hidden_states"):
        with am.capture(model, BOTH, reduce={"**/router_logits": torch.sum}) as run:
            model(IDS)
    assert_close(am.load(tmp_path).stack(BOTH[0]), run.stack(BOTH[0]))
    assert run.stack("**/router_logits").shape == (3,)


@pytest.mark.parametrize("compiled", [False, True])
def test_labels_dont_change_the_first_tensor(compiled):
    model = mixtral(layers=1)
    model(IDS, output_router_logits=True)  # Dynamo can't trace how the model installs its hooks.
    call = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    with am.capture(model, "", ":output.loss") as run:
        own = call(IDS, labels=IDS, output_router_logits=True)
    assert own.aux_loss is not None
    assert_close((run[""], run[":output.loss"]), (own.logits, own.loss))


def test_only_the_losses_of_a_model_output_are_skipped():
    loss, logits, model = torch.ones(2), torch.zeros(2, 3), nn.Identity()
    with am.capture(model, "") as run:
        model(modeling_outputs.CausalLMOutput(loss=loss, logits=logits))
        model({"loss": loss, "logits": logits})
    assert_close(run.calls(""), [logits, loss])
