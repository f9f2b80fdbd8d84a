"""Each block of docs/recipes.md, on its architecture built tiny, against the formula by hand."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from omegaconf import OmegaConf
from support import tiny_llm
from support.helpers import ROOT
from support.vocabulary import language_model, padded
from torch.testing import assert_close

import accessmix as am

pytestmark = pytest.mark.filterwarnings("error:.*micro-batches")
PAGE = (ROOT / "docs/recipes.md").read_text("utf-8")
BLOCKS = dict(re.findall(r"^## ([^\n]*)\n.*?```yaml\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
SMALL = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
WIDE = {**SMALL, "hidden_size": 24}


class Recipe:
    """Attaches a block. `check` compares a pass with the loss that was computed by hand."""

    def __init__(self, title, model, arguments, given=None, teacher=None, folder=None):
        text = BLOCKS[title]
        if teacher is not None:
            teacher.eval().save_pretrained(folder)
            text = text.replace("my-teacher", repr(str(folder)))
        cfg, self.model, self.arguments = OmegaConf.create(text), model.train(), arguments
        self.given = {**arguments, **(given or {})}
        self.aux = am.attach(model, cfg.aux_loss, cfg.get("teacher"))
        self.aux.materialize(aux_inputs=self.given, **arguments)

    def check(self, by_hand, main=lambda output: 0.0, seed=0):
        """`by_hand` is a function, so that both passes draw the same random numbers."""
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        torch.manual_seed(seed)
        self.aux.begin_step([self.given])
        with self.aux.collect(**self.given) as losses:
            output = self.model(**self.arguments)
        loss = losses.combine(main(output))
        torch.manual_seed(seed)
        expected = by_hand()
        gradients = [torch.autograd.grad(x, trained, allow_unused=True) for x in (loss, expected)]
        assert_close((loss, gradients[0]), (expected, gradients[1]), rtol=1e-4, atol=1e-5)
        self.aux.after_optimizer_step()
        return losses.parts


def test_every_block_has_a_test():
    assert len(BLOCKS) == sum(name.startswith("test_") for name in globals()) - 1


def test_early_exit():
    model, batch = tiny_llm.llama(), tiny_llm.padded(tiny_llm.sequences())
    model.config.num_hidden_layers = 4
    model = hf.LlamaForCausalLM(model.config)

    def by_hand():
        output = model(**batch, output_hidden_states=True)
        logits = [model.lm_head(model.model.norm(hidden)) for hidden in output.hidden_states[1:4]]
        exits = [tiny_llm.next_token_loss(each, batch["labels"]) for each in logits]
        return 0.4 * output.loss + 0.1 * exits[0] + 0.2 * exits[1] + 0.3 * exits[2]

    Recipe("Early exit, as in LayerSkip", model, batch).check(by_hand, lambda output: output.loss)


def test_interctc():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    options = {"layerdrop": 0.4, "mask_time_prob": 0.0, "ctc_loss_reduction": "mean"}
    config = hf.Wav2Vec2Config(
        vocab_size=6, num_hidden_layers=3, **SMALL, **convolutions, **positions, **options
    )
    model, outputs = hf.Wav2Vec2ForCTC(config), []
    mask = (torch.arange(120) < torch.tensor([[120], [70]])).long()
    labels = torch.tensor([[1, 2, 3], [4, -100, -100]])
    batch = {"input_values": torch.randn(2, 120), "attention_mask": mask, "labels": labels}
    for layer in model.wav2vec2.encoder.layers[:2]:
        layer.register_forward_hook(lambda _, __, output: outputs.append(output))

    def ctc(hidden):
        scores = model.lm_head(hidden).log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(scores, labels[labels >= 0], torch.tensor([14, 7]), torch.tensor([3, 1]))

    def by_hand():
        outputs.clear()
        main = model(**batch).loss
        return 0.7 * main + 0.3 * sum(map(ctc, outputs)) / len(outputs) if outputs else main

    recipe, fired = Recipe("InterCTC", model.eval(), batch), set()
    for seed in range(12):
        recipe.check(by_hand, lambda output: output.loss, seed)
        fired.add(len(outputs))
    assert fired == {0, 1, 2}


def test_load_balance_and_z_loss():
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    options = {"num_local_experts": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    model = hf.MixtralForCausalLM(
        hf.MixtralConfig(vocab_size=32, num_hidden_layers=2, **SMALL, **options)
    )
    batch = tiny_llm.padded(tiny_llm.sequences())
    mask = batch["attention_mask"]

    def by_hand():
        routers = model(**batch, output_router_logits=True).router_logits
        balance = sum(load_balancing_loss_func((logits,), 4, 2, mask) for logits in routers) / 2
        z = torch.stack(routers)[:, mask.flatten().bool()].logsumexp(-1).square().mean()
        return 0.01 * balance + 0.001 * z

    Recipe("Load balance and z-loss", model, batch).check(by_hand)


def test_hidden_state_distillation(tmp_path):
    model = hf.BertForMaskedLM(hf.BertConfig(vocab_size=32, num_hidden_layers=2, **SMALL))
    teacher = hf.BertModel(hf.BertConfig(vocab_size=32, num_hidden_layers=4, **WIDE))
    batch = tiny_llm.padded(tiny_llm.sequences())
    recipe = Recipe("Hidden-state distillation", model, batch, teacher=teacher, folder=tmp_path)

    def by_hand():
        own = model(**batch, output_hidden_states=True).hidden_states[1:]
        taught = teacher(**batch, output_hidden_states=True).hidden_states[2::2]
        triples = zip(recipe.aux.terms.hidden.heads.values(), own, taught, strict=True)
        real = batch["attention_mask"].bool()
        return sum(F.mse_loss(head(a)[real], b[real].detach()) for head, a, b in triples) / 2

    recipe.check(by_hand)


def test_repa(tmp_path):
    from diffusers import DiTTransformer2DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8}
    model, outputs = DiTTransformer2DModel(**sizes, num_embeds_ada_norm=10), []
    teacher = hf.Dinov2Model(
        hf.Dinov2Config(num_hidden_layers=1, image_size=16, patch_size=4, **WIDE)
    )
    conditions = {"timestep": torch.tensor([3, 7]), "class_labels": torch.tensor([1, 2])}
    batch, clean = (
        {"hidden_states": torch.randn(2, 4, 8, 8), **conditions},
        torch.rand(2, 3, 16, 16),
    )
    recipe = Recipe("REPA", model, batch, {"clean": clean}, teacher, tmp_path)
    model.transformer_blocks[0].register_forward_hook(lambda _, __, output: outputs.append(output))

    def by_hand():
        main = model(**batch).sample.square().mean()
        projected = torch.nn.Sequential(*recipe.aux.terms.repa.head)(outputs[-1])
        patches = teacher(clean).last_hidden_state[:, 1:].detach()
        return main + 0.5 * (1 - F.cosine_similarity(projected, patches, dim=-1).mean())

    recipe.check(by_hand, lambda output: output.sample.square().mean())


def test_data2vec():
    options = {"image_size": 8, "patch_size": 4, "use_mask_token": True, "drop_path_rate": 0.0}
    model = hf.Data2VecVisionModel(hf.Data2VecVisionConfig(num_hidden_layers=2, **SMALL, **options))
    hidden = torch.tensor([[True, False, True, False], [False, False, False, True]])
    batch = {"pixel_values": torch.randn(2, 3, 8, 8), "bool_masked_pos": hidden}
    teacher, masked = copy.deepcopy(model).eval(), F.pad(hidden, (1, 0))
    recipe = Recipe("data2vec", model, batch, {"masked": masked})

    def by_hand():
        layers = teacher(batch["pixel_values"], output_hidden_states=True).hidden_states[1:]
        target = F.layer_norm(torch.stack(layers), (16,)).mean(0).detach()
        predicted = recipe.aux.terms.data2vec.head(model(**batch).last_hidden_state)
        return F.mse_loss(predicted[masked], target[masked])

    recipe.check(by_hand)


def test_a_perceptual_loss(tmp_path):
    from diffusers import AutoencoderKL

    model = AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)
    teacher = hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]))
    images = torch.rand(2, 3, 16, 16)
    batch = {"sample": images}
    recipe = Recipe("A perceptual loss", model, batch, {"target": images}, teacher, tmp_path)

    def by_hand():
        both = (model(images).sample, images)
        made, target = (teacher(x, output_hidden_states=True).hidden_states[1] for x in both)
        return F.mse_loss(made, target.detach())

    recipe.check(by_hand)


def test_balance_without_a_loss():
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
    model = language_model("glm4_moe", classes=50, first_k_dense_replace=0, **experts)
    ids, routed = torch.randint(3, 50, (3, 5)), []
    for block in model.model.layers:
        block.mlp.gate.register_forward_hook(lambda _, __, output: routed.append(output))

    def by_hand():
        routed.clear()
        model(ids)
        total = 0
        for logits, _, chosen in routed:
            scores = F.normalize(logits.sigmoid(), 1, -1).view(3, 5, 4).mean(1)
            loads = F.one_hot(chosen, 4).view(3, -1, 4).sum(1) * 4 / (2 * 5)
            total += 1e-4 * (loads * scores).sum(-1).mean()
        return total

    parts = Recipe("Balance without a loss", model, {"input_ids": ids}).check(by_hand)
    assert_close(1e-4 * parts["sequence"], by_hand(), rtol=0.05, atol=0)
    load = F.one_hot(routed[0][2], 4).sum((0, 1))
    assert_close(model.model.layers[0].mlp.gate.e_score_correction_bias, 1e-3 * (7.5 - load).sign())


def test_r_drop():
    config = hf.BertConfig(vocab_size=32, num_hidden_layers=1, initializer_range=0.5, **SMALL)
    model = hf.BertForSequenceClassification(config)
    batch = padded(list(torch.arange(3, 12).split(4))) | {"labels": torch.tensor([0, 1, 1])}

    def by_hand():
        first, second = model(**batch), model(**batch)
        p, q = first.logits.log_softmax(-1), second.logits.log_softmax(-1)
        both = [F.kl_div(a, b, reduction="batchmean", log_target=True) for a, b in ((p, q), (q, p))]
        return (first.loss + second.loss) / 2 + sum(both) / 2

    assert (
        Recipe("R-Drop", model, batch).check(by_hand, lambda output: output.loss)["agreement"] > 0
    )


def test_llm_jepa():
    model, rows = tiny_llm.llama(), tiny_llm.sequences()
    batch, text, code = (tiny_llm.padded(rows[start : start + 2]) for start in (0, 2, 4))
    given = {"text_ids": text["input_ids"], "text_mask": text["attention_mask"]}
    given |= {"code_ids": code["input_ids"], "code_mask": code["attention_mask"]}

    def by_hand():
        last = torch.stack([model.model(torch.tensor([row]))[0][0, -1] for row in rows[2:6]])
        return model(**batch).loss + 0.1 * (1 - F.cosine_similarity(last[:2], last[2:]).mean())

    Recipe("LLM-JEPA", model, batch, given).check(by_hand, lambda output: output.loss)


def resnet(width=16):
    return hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, width], depths=[1, 1]))


def test_byol():
    model, (images, other) = resnet(), torch.rand(2, 4, 3, 16, 16)
    target = copy.deepcopy(model).train()
    recipe = Recipe("BYOL", model, {"pixel_values": images}, {"other": other})
    head = torch.nn.Sequential(*recipe.aux.terms.byol.head).train()
    projector = copy.deepcopy(head[:5])

    def by_hand():
        predicted, projected = (
            head(model(images).pooler_output),
            projector(target(other).pooler_output),
        )
        return (F.normalize(predicted) - F.normalize(projected.detach())).square().sum(-1).mean()

    recipe.check(by_hand)


def test_moco():
    model, (images, other) = resnet(), torch.rand(2, 4, 3, 16, 16)
    target = copy.deepcopy(model).train()
    recipe = Recipe("MoCo", model, {"pixel_values": images}, {"other": other})
    head = torch.nn.Sequential(*recipe.aux.terms.moco.head)
    keys = F.normalize(head(target(other).pooler_output)).detach()
    queue = recipe.aux.terms.moco.loss.queue.clone()

    def by_hand():
        queries = F.normalize(head(model(images).pooler_output))
        logits = torch.cat([(queries * keys).sum(-1, True), queries @ queue.T], 1)
        return F.cross_entropy(logits / 0.07, torch.zeros(4, dtype=torch.long))

    recipe.check(by_hand)
    assert_close(recipe.aux.state_dict()["terms.moco.loss.queue"], torch.cat([queue[4:], keys]))


def test_masked_generative_distillation(tmp_path):
    model, teacher, images = resnet(), resnet(24), torch.rand(2, 3, 32, 32)
    recipe = Recipe(
        "Masked generative distillation", model, {"pixel_values": images}, None, teacher, tmp_path
    )
    align, _, first, _, second = recipe.aux.terms.mgd.head

    def by_hand():
        maps = align(model(images).last_hidden_state)
        made = second(first(maps * (torch.rand(2, 1, 4, 4) >= 0.5)).relu())
        return 7 * F.mse_loss(made, teacher(images).last_hidden_state.detach())

    recipe.check(by_hand)


def test_gram_anchoring(tmp_path):
    config = hf.Dinov2Config(num_hidden_layers=1, image_size=16, patch_size=4, **SMALL)
    model, teacher, images = (
        hf.Dinov2Model(config),
        hf.Dinov2Model(config),
        torch.rand(2, 3, 16, 16),
    )

    def by_hand():
        x, g = (F.normalize(m(images).last_hidden_state[:, 1:], dim=-1) for m in (model, teacher))
        return 2 * F.mse_loss(x @ x.mT, (g @ g.mT).detach())

    Recipe("Gram anchoring", model, {"pixel_values": images}, None, teacher, tmp_path).check(
        by_hand
    )


def test_the_dispersive_loss():
    from diffusers import DiTTransformer2DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8}
    model, outputs = DiTTransformer2DModel(**sizes, num_embeds_ada_norm=10), []
    batch = {
        "hidden_states": torch.randn(3, 4, 8, 8),
        "timestep": torch.arange(3),
        "class_labels": torch.arange(3),
    }
    model.transformer_blocks[0].register_forward_hook(lambda _, __, output: outputs.append(output))

    def by_hand():
        model(**batch)
        flat = outputs[-1].flatten(1)
        return 0.25 * (-(flat[:, None] - flat).square().mean(-1)).exp().mean().log()

    Recipe("The dispersive loss", model, batch).check(by_hand)


def test_guided_attention():
    sizes = {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 8))
    }
    config = hf.BartConfig(
        vocab_size=32, d_model=16, dropout=0.0, init_std=0.5, pad_token_id=0, **sizes
    )
    model, rows = hf.BartForConditionalGeneration(config), tiny_llm.sequences()
    batch = tiny_llm.padded(rows[:2]) | {"labels": tiny_llm.padded(rows[3:5][::-1])["labels"]}

    def by_hand():
        model.set_attn_implementation("eager")
        costs = []
        for source, target in zip(rows[:2], rows[3:5][::-1], strict=True):
            output = model(
                torch.tensor([source]), labels=torch.tensor([target]), output_attentions=True
            )
            t, n = (torch.arange(len(each)) / len(each) for each in (target, source))
            guide = 1 - torch.exp(-((n - t[:, None]) ** 2) / (2 * 0.2**2))
            costs.append((torch.cat(output.cross_attentions) * guide).mean((0, 1, 3)))
        return torch.cat(costs).mean()

    Recipe("Guided attention", model, batch).check(by_hand)
