"""Multi-token prediction, Medusa and EAGLE-3, from their configs to their exported files."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from support.drafts import ROWS, Drafter, logits_of, medusa_logits, mtp_losses, option, randomise
from support.fronts import Run
from support.helpers import skip_on_old_python
from support.vocabulary import documents, labels_of, language_model, never_whole, packed, padded
from torch.testing import assert_close

import accessmix as am

families = pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gemma3_text"])
layouts = pytest.mark.parametrize("layout", ["right", "left", "packed"])
KINDS = ["mtp", "medusa", "eagle3"]


def model_of(family="llama", classes=50, **options):
    sizes = {"num_hidden_layers": 4, "num_key_value_heads": 1, "rms_norm_eps": 1e-6}
    return language_model(family, classes=classes, **sizes | options)


def batch_of(rows, layout="right"):
    if layout != "packed":
        return (batch := padded(rows, layout)) | {"labels": labels_of(batch)}
    batch = packed(rows)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)}


def whole_step(run, layout):
    batches = [batch_of(ROWS[:3], layout), batch_of(ROWS[3:], layout)]
    run.aux.begin_step(batches)
    total = sum(run(**batch).total for batch in batches) / 2
    run.aux.after_optimizer_step()
    return total


def modules_of(run, name, depth):
    return [getattr(run.aux.terms, f"{name}{k}").head[0] for k in range(1, depth + 1)]


@families
@layouts
def test_mtp(family, layout):
    run = Run("attach", model := model_of(family), option("mtp", depth=3))
    randomise(run.aux)
    modules = modules_of(run, "mtp", 3)
    assert type(modules[0].block.decoder.layers[0]) is type(model.model.layers[0])
    run.check(whole_step(run, layout), 0.1 * sum(mtp_losses(model, modules, ROWS)))


@families
@layouts
def test_medusa(family, layout):
    run = Run("wrapper", model := model_of(family), option("medusa"))
    randomise(run.aux)
    expected, accuracies = 0, {}
    for k, module in enumerate(modules_of(run, "medusa", 3), 1):
        logits = torch.cat([medusa_logits(model, module.linear.weight, r)[: -k - 1] for r in ROWS])
        target = torch.cat([row[k + 1 :] for row in ROWS])
        expected += 0.2 * 0.8**k * F.cross_entropy(logits, target)
        accuracies[f"medusa{k}/accuracy"] = (logits.argmax(-1) == target).float().mean()
    parts = run(**batch_of(ROWS, layout)).parts
    assert_close({key: parts[key] for key in accuracies}, accuracies)
    run.check(whole_step(run, layout), expected)


@families
@layouts
def test_eagle3_trains_what_an_engine_drafts(family, layout, tmp_path):
    run = Run("attach", model := model_of(family), option("eagle3"))
    randomise(run.aux)
    total = whole_step(run, layout)
    total.backward()
    am.drafts.export(run.aux, "eagle3", tmp_path)
    drafter, by_step = Drafter(tmp_path), [[], [], []]
    assert drafter.numbers == [1, 2, 3]
    for row in ROWS:
        targets = model(row[None]).logits[0].detach().softmax(-1)
        for last in range(len(row) - 2):
            for k, hidden in enumerate(drafter.drafts(model, row[:-1], last, 3)):
                log_q = logits_of(copy.deepcopy(model), hidden).log_softmax(-1)
                by_step[k].append(F.kl_div(log_q, targets[last + k + 1], reduction="sum"))
    expected = sum(0.8**k * torch.stack(each).mean() for k, each in enumerate(by_step))
    expected.backward()
    assert_close(total, expected, rtol=1e-4, atol=0)
    head = dict(run.aux.terms.eagle3_1.head[0].named_parameters())
    assert_close(
        {k: p.grad for k, p in head.items()},
        {k: drafter.get_parameter(k).grad for k in head},
        rtol=1e-3,
        atol=1e-5,
    )
    assert all(p.grad is None for name, p in model.named_parameters() if "_aux_" not in name)


@pytest.mark.parametrize("kind", KINDS)
def test_no_later_token_leaks_in(kind):
    """Depth k at position t may read up to token t + k, and Medusa only up to t."""
    run, ids = Run("attach", model_of(), option(kind, depth=3)), ROWS[0][None]
    randomise(run.aux)
    before, after = (run.aux.predict(each) for each in (ids, ids.index_fill(1, torch.tensor(6), 2)))
    assert len(before) == 3
    for depth, name in enumerate(before, 1):
        first = 6 if kind == "medusa" else 6 - depth
        assert_close(before[name][0, :first], after[name][0, :first])
        assert (before[name][0, first] - after[name][0, first]).abs().max() > 1e-3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("how", ["frozen", "detached", "bfloat16"])
def test_only_the_heads_train_and_never_on_whole_logits(kind, how):
    model, batch = model_of(classes=4099).requires_grad_(how == "detached"), batch_of(documents())
    model.to(torch.bfloat16 if how == "bfloat16" else torch.float32)
    changes = {"detach": True} if how == "detached" and kind != "eagle3" else {}
    aux = am.attach(model, option(kind, depth=2, accuracy=True, **changes))
    with never_whole():
        with aux.collect(**batch) as losses:
            model.model(batch["input_ids"], batch["attention_mask"])
        losses.total.backward()
    for name, parameter in model.named_parameters():
        assert (parameter.grad is not None and bool(parameter.grad.any())) == ("_aux_" in name), (
            name
        )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("how", ["checkpointed", "reentrant", "compiled", "lora"])
def test_the_same_gradients(kind, how):
    def gradients(is_plain):
        model = model_of(num_hidden_layers=2)
        if how == "lora":
            skip_on_old_python()
            from peft import LoraConfig, get_peft_model

            wrapped = get_peft_model(model, LoraConfig(r=2, init_lora_weights=False))
            model = model if is_plain else wrapped
        front = "compiled" if how == "compiled" and not is_plain else "attach"
        run = Run(front, model, option(kind, depth=2, accuracy=False))
        randomise(run.aux)
        if how in ("checkpointed", "reentrant") and not is_plain:
            model.activation_checkpointing_enable({"use_reentrant": how == "reentrant"})
        run(**batch_of(ROWS)).total.backward()
        found = [each.grad for each in run.aux.param_groups()[0]["params"]]
        return [each for each in found if each is not None and each.any()]

    assert_close(gradients(False), gradients(True), rtol=1e-3, atol=1e-5)


def test_mtp_with_learnt_positions_ignores_the_padding_before(tmp_path):
    run = Run("attach", language_model("gpt2", classes=50).eval(), option("mtp"))
    left, right = batch_of(ROWS, "left"), batch_of(ROWS)
    left["position_ids"] = (left["attention_mask"].cumsum(1) - 1).clamp(min=0)
    run.check(run(**left).total, run(**right).total)
    with pytest.raises(am.AccessError, match="no layout"):
        am.drafts.export(run.aux, "mtp", tmp_path)


def test_a_z_loss_on_a_draft_heads_logits_is_chunked():
    z = am.Term({"term": "medusa1"}, am.losses.RouterZ())
    run = Run(
        "attach", model := model_of(classes=4099), option("medusa", depth=1, weight=0) | {"z": z}
    )
    batch = batch_of(documents())
    with never_whole():
        total = run(
            **{k: v for k, v in batch.items() if k != "labels"}, logits_to_keep=1, given=batch
        ).total
    values = [
        medusa_logits(model, run.aux.terms.medusa1.head[0].linear.weight, row)
        for row in documents()
    ]
    run.check(total, torch.cat(values).logsumexp(-1).square().mean())


def test_medusas_files(tmp_path):
    run = Run("attach", model := model_of(tie_word_embeddings=True), option("medusa", depth=2))
    randomise(run.aux)
    am.drafts.export(run.aux, "medusa", tmp_path)
    config, weights = (
        json.loads((tmp_path / "config.json").read_text()),
        load_file(tmp_path / "model.safetensors"),
    )
    assert (config["model_type"], config["num_heads"], config["original_lm_head"]) == (
        "medusa",
        2,
        True,
    )
    assert_close(weights.pop("lm_heads.0.weight"), model.lm_head.weight)
    found = [
        medusa_logits(model, weights.pop(f"blocks.{k}.layers.0.weight"), ROWS[0]) for k in (0, 1)
    ]
    assert_close(found, [each[0] for each in run.aux.predict(ROWS[0][None]).values()])
    assert not weights
    with pytest.raises(am.AccessError, match="'medusa'"):
        am.drafts.export(run.aux, "medusas", tmp_path)


def test_transformers_generates_with_the_exported_mtp_modules(tmp_path):
    """It looks for GLM's modules only after 46 or 92 blocks."""
    from transformers.modeling_layers import MtpModel

    experts = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 4}
    model = model_of(
        "glm4_moe",
        num_hidden_layers=46,
        first_k_dense_replace=45,
        initializer_range=0.05,
        **experts,
    )
    run, ids = Run("attach", model.eval(), option("mtp")), ROWS[0][None]
    randomise(run.aux)
    am.drafts.export(run.aux, "mtp", tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    hidden = loaded.model(ids[:, :-1])[0]
    drafted = MtpModel.from_pretrained(loaded)(
        ids[:, 1:], hidden, None, torch.arange(1, 9)[None], None
    )[1]
    assert_close(drafted[0, 0], run.aux.predict(ids)["mtp1"][0, -2], rtol=1e-4, atol=1e-5)
    options = {"max_new_tokens": 4, "use_cache": True}
    assert_close(loaded.generate(ids, use_mtp=True, **options), model.generate(ids, **options))


def test_a_model_that_is_no_causal_language_model_is_refused():
    with pytest.raises(am.AccessError, match="Medusa needs a causal language model"):
        am.attach(model_of().model, option("medusa"))
