"""Which positions a term counts, and what the model itself does. See `test_random_steps.py` too."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from peft import LoraConfig, PrefixTuningConfig, get_peft_model
from support import causal_families, tiny_llm
from support.fronts import Front, eager_fronts
from support.helpers import WIDTH, Net, batch, by_hand
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import accessmix as am
from accessmix.losses import L2, DeepSupervision, Hint, SoftTargets


def total(model, term, teacher=None, **inputs):
    return am.WithAuxLosses(model, {"t": term}, teacher=teacher)(**inputs)[1].total


def padded():
    return tiny_llm.padded(tiny_llm.sequences())


def packed():
    rows = [{"input_ids": row} for row in tiny_llm.sequences()]
    return dict(hf.DataCollatorWithFlattening(return_tensors="pt")(rows))


def test_a_teacher_with_a_cache_keeps_documents_apart():
    student, teacher = tiny_llm.llama(), tiny_llm.llama(seed=1)
    teacher.config.use_cache = True
    term = am.Term("model.layers.1", Hint(), inputs=[{"teacher": "model.layers.1"}])
    assert_close(
        total(student, term, teacher, **packed()), total(student, term, teacher, **padded())
    )


@pytest.mark.parametrize("inputs", [padded, packed])
def test_a_head_with_attention_sees_one_document(inputs):
    model = tiny_llm.llama()
    head = nn.TransformerEncoderLayer(tiny_llm.WIDTH, 2, 8, dropout=0.0, batch_first=True)
    rows = [model.model.embed_tokens(torch.tensor([row])) for row in tiny_llm.sequences()]
    expected = torch.cat([head(row)[0] for row in rows]).square().mean()
    assert_close(total(model, am.Term("model.embed_tokens", L2(), head=head), **inputs()), expected)


def test_no_mask_and_a_mask_by_its_key():
    model, inputs = tiny_llm.llama(), padded()
    hidden, chosen = model.model.embed_tokens(inputs["input_ids"]), inputs["input_ids"] > 20
    everywhere = am.Term("model.embed_tokens", L2(), mask=None)
    assert_close(total(model, everywhere, **inputs), hidden.square().mean())
    term = am.Term("model.embed_tokens", L2(), mask="chosen")
    found = total(model, term, **inputs, aux_inputs={"chosen": chosen})
    assert_close(found, hidden[chosen].square().mean())


def test_a_vision_tower_never_gets_the_mask_of_the_text():
    small = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    vision = small | {"image_size": 4, "patch_size": 2}
    model = hf.CLIPModel(hf.CLIPConfig(text_config=small, vision_config=vision, projection_dim=4))
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])  # As many tokens as there are patches.
    inputs = {
        "input_ids": mask * 3,
        "attention_mask": mask,
        "pixel_values": torch.randn(2, 3, 4, 4),
    }
    hidden = model.vision_model(inputs["pixel_values"], output_hidden_states=True).hidden_states[1]
    term = am.Term("vision_model.encoder.layers.0", L2())
    assert_close(total(model, term, **inputs), hidden.square().mean())


class Downsamples(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.pool = nn.Linear(2, 2), nn.Identity()

    def forward(self, x, attention_mask):
        return self.pool(self.layer(x)[:, ::2])


def test_a_site_that_the_mask_does_not_fit_is_refused_even_without_padding():
    inputs = {"x": torch.randn(3, 4, 2), "attention_mask": torch.ones(3, 4)}
    with pytest.raises(am.AccessError, match="doesn't fit the positions"):
        total(Downsamples(), am.Term("pool", L2()), **inputs)


def test_a_mask_on_a_function_of_ones_own_is_refused():
    with pytest.raises(am.AccessError, match=r"Subclass am\.losses\.TokenLoss"):
        am.attach(Net(), {"t": am.Term("embed", torch.mean, mask="labels")})


@pytest.mark.parametrize("name", ["gemma2", "granite", "cohere"])
def test_the_output_layer_means_the_final_logits(name):
    scales = {"final_logit_softcapping": 0.1, "logits_scaling": 8.0, "logit_scale": 0.0625}
    known = vars(hf.AutoConfig.for_model(name))
    model = causal_families.build(name, **{k: v for k, v in scales.items() if k in known})
    inputs, teacher = padded(), copy.deepcopy(model)
    output, real = model(**inputs), inputs["attention_mask"].bool()
    head = ["model.norm", "lm_head"]
    term = am.Term("model.layers.-1", DeepSupervision(), head=head, inputs=["labels"])
    assert_close(total(model, term, **inputs), output.loss)
    assert_close(
        total(model, am.Term("lm_head", L2()), **inputs), output.logits[real].square().mean()
    )
    same = am.Term("", Hint(), inputs=[{"teacher": "lm_head"}])
    assert total(model, same, teacher, **inputs) == 0


def test_soft_targets_on_a_model_that_is_given_labels():
    student, teacher, inputs = tiny_llm.llama(), tiny_llm.llama(seed=1), padded()
    real = inputs["attention_mask"].bool()
    own, other = (model(**inputs).logits[real].log_softmax(-1) for model in (student, teacher))
    expected = F.kl_div(own, other, reduction="batchmean", log_target=True)
    term = am.Term("", SoftTargets(1.0), inputs=[{"teacher": ""}])
    assert_close(total(student, term, teacher, **inputs), expected)


def test_the_models_labels_under_another_key_are_shifted_too():
    model, inputs = tiny_llm.llama(), padded()
    term = am.Term(
        "**.-1/hidden_states", DeepSupervision(), head=am.heads.ModelHead(), inputs=["y"]
    )
    found = total(model, term, **inputs, aux_inputs={"y": inputs["labels"]})
    assert_close(found, model(**inputs).loss)


def test_the_models_head_is_refused_on_an_encoder():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
    )
    term = am.Term(
        "**/hidden_states", DeepSupervision(), head=am.heads.ModelHead(), inputs=["labels"]
    )
    with pytest.raises(am.AccessError, match=r"'encoder\.block\.0.*such as 'decoder\.block\.0'"):
        total(model, term, **padded())


def test_the_last_columns_of_a_mask_count_under_prefix_tuning():
    config = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, inputs = get_peft_model(tiny_llm.llama(), config), padded()
    hidden = model(**inputs, output_hidden_states=True).hidden_states[1]
    expected = hidden[inputs["attention_mask"].bool()].square().mean()
    assert_close(total(model, am.Term("**.0/hidden_states", L2()), **inputs), expected)


def test_a_block_with_two_streams_is_refused():
    from diffusers import FluxTransformer2DModel

    sizes = {"attention_head_dim": 8, "num_attention_heads": 1, "axes_dims_rope": (2, 2, 4)}
    widths = {"in_channels": 4, "joint_attention_dim": 4, "pooled_projection_dim": 4}
    model = FluxTransformer2DModel(num_layers=1, num_single_layers=0, **sizes, **widths)
    inputs = {
        "hidden_states": torch.randn(1, 5, 4),
        "encoder_hidden_states": torch.randn(1, 3, 4),
        "pooled_projections": torch.randn(1, 4),
        "timestep": torch.ones(1),
        "img_ids": torch.zeros(5, 3),
        "txt_ids": torch.zeros(3, 3),
    }
    with pytest.raises(am.AccessError, match=r"output\.0.*output\.1"):
        total(model, am.Term("transformer_blocks.0", L2()), **inputs)


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_adapters_that_have_changed_the_base_weights_are_refused(start):
    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=start)
    with pytest.raises(am.AccessError, match="is not the original one"):
        am.attach(get_peft_model(tiny_llm.llama(), config), {}, am.Teacher(adapters=False))


def test_an_edit_of_the_student_leaves_its_teacher_alone():
    model, inputs, site = tiny_llm.llama(lora=True), padded(), "base_model.model.model.layers.0"
    with model.disable_adapter():
        original = model(**inputs, output_hidden_states=True).hidden_states[1]
    term = am.Term(site, Hint(), inputs=[{"teacher": site}])
    with am.edit(model, {site: lambda hidden: 0 * hidden}):
        found = total(model, term, am.Teacher(adapters=False), **inputs)
    assert_close(found, original[inputs["attention_mask"].bool()].square().mean())


@eager_fronts
def test_a_recomputed_batch_norm_learns_once(kind):
    net, head = Net(), nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(WIDTH))
    reference = copy.deepcopy(head)
    front = Front(kind, net, {"t": am.Term("embed", L2(), head=head, recompute=True)})
    front(batch())[1].total.backward()
    reference(by_hand(net, batch())[1]["embed"])
    assert_close(head.state_dict(), reference.state_dict())


@pytest.mark.parametrize("site", ["blocks.0/hiden", "blocks.0@rleu"])
def test_an_optional_site_that_is_misspelt(site):
    with pytest.raises(am.AccessError, match=r"hiden|rleu"):
        total(Net(), am.Term(site, L2(), optional=True), x=batch())


class Waits(TorchDispatchMode):
    """Counts what would make a GPU wait. `tolist` is no operator, so the test counts that."""

    def __init__(self):
        super().__init__()
        self.count, self.dtypes = 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        words = ("scalar_dense", "nonzero", "equal", "masked_select", "accessmix.checked")
        self.count += any(word in str(function) for word in words)
        result = function(*args, **(kwargs or {}))
        self.dtypes.add(getattr(result, "dtype", None))
        return result


@eager_fronts
@pytest.mark.parametrize("parts", [0, 1, 3], ids=["not announced", "one", "three"])
def test_a_micro_batch_waits_once_and_makes_no_float64(kind, parts, monkeypatch):
    def count(terms):
        model, waits, tolist = tiny_llm.llama(), Waits(), torch.Tensor.tolist
        aux = (am.attach if kind == "attach" else am.WithAuxLosses)(model, terms, teacher=teacher)
        batches = [tiny_llm.padded(tiny_llm.sequences()[i::3]) for i in range(parts or 1)]

        def counted(tensor):
            waits.count += 1
            return tolist(tensor)

        with waits, monkeypatch.context() as patches:
            patches.setattr(torch.Tensor, "tolist", counted)
            if parts:
                aux.begin_step(batches)
            for each in batches:
                if kind == "module":
                    aux(**each)
                    continue
                with aux.collect(**each):
                    model(**each)
            aux.after_optimizer_step()
        assert torch.float64 not in waits.dtypes
        return waits.count

    teacher = nn.Sequential(nn.Embedding(tiny_llm.VOCABULARY, tiny_llm.WIDTH))
    teacher = am.Teacher(teacher, inputs=["input_ids"])
    terms = {
        "hint": am.Term("**/hidden_states", Hint(), inputs=[{"teacher": "0"}]),
        "exit": am.Term("**/hidden_states", DeepSupervision(), head="lm_head", inputs=["labels"]),
        "l2": am.Term("model.layers.*.mlp", L2()),
    }
    assert 0 < count(terms) - count({}) <= (parts or 1)


def test_xlnets_layers_have_the_time_first():
    import transformers

    config = transformers.XLNetConfig(vocab_size=9, d_model=8, n_layer=1, n_head=2, d_inner=8)
    net, mask = transformers.XLNetModel(config).eval(), torch.ones(4, 4).tril().long()
    model = am.WithAuxLosses(net, {"t": am.Term("layer.0.ff.layer_2", am.losses.L2())})
    with am.capture(net, "layer.0.ff.layer_2") as run:
        total = model(torch.randint(9, (4, 4)), attention_mask=mask)[1].total
    assert_close(total, run["layer.0.ff.layer_2"].transpose(0, 1)[mask.bool()].square().mean())


def test_flattened_time_first_tokens_are_refused():
    class Flattens(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(2, 2), nn.Linear(2, 2)

        def forward(self, x, attention_mask):
            return self.head(self.lstm(x)[0].flatten(0, 1))

    model = am.WithAuxLosses(Flattens(), {"t": am.Term("head", am.losses.L2())})
    with pytest.raises(am.AccessError, match="in one clear way"):
        model(torch.randn(3, 2, 2), torch.ones(2, 3).tril())
