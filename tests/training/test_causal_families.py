"""The way from the last block to the logits, and the labels' shift, against each model's own."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import causal_families
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import accessmix as am
from accessmix.model.labels import label_shift, owner_of_labels
from accessmix.model.logits import language_model, output_layer, read_way, replay

transformers = pytest.importorskip("transformers")
build = causal_families.build

REFUSED = {
    "cpmant": "It makes its mask anew, for a prompt that it adds.",
    "dory": "Its last block runs several times.",
    "hrm_text": "The same.",
    "git": "Its own loss can't be computed without an image.",
    "inkling2_loop_text": "Its head reads the outputs of earlier blocks too.",
    "inkling2_text": "The same.",
    "prophetnet": "It picks the streams that predict by the batch's shape.",
    "reformer": "Its head reads both of the last block's outputs.",
    "xlm": "It has no blocks, and masks after the last norm.",
}


def batch():
    ids = torch.randint(3, 60, (4, 8), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(8) < torch.tensor([[8], [5], [7], [3]])).long()
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}


def call(module, tensor):
    matrices = [parameter for parameter in module.parameters() if parameter.dim() > 1]
    return module(tensor.to(matrices[0].dtype) if matrices else tensor)


def last_block(model, inputs):
    """The module in a list of two that returns last. Each tiny model has two blocks."""
    returned = []
    lists = {p: m for p, m in model.named_modules() if isinstance(m, nn.ModuleList) and len(m) == 2}
    handles = [
        block.register_forward_hook(lambda *_, path=f"{path}.{i}": returned.append(path))
        for path, blocks in lists.items()
        for i, block in enumerate(blocks)
    ]
    with torch.no_grad():
        model(**inputs)
    for handle in handles:
        handle.remove()
    return returned[-1]


def both_losses(root, site, inputs):
    """The model's own loss, and that of its head on `site`, from one pass."""
    term = am.Term(site, am.losses.DeepSupervision(), head=am.heads.ModelHead(), inputs=["labels"])
    output, aux = am.WithAuxLosses(root, {"exit": term})(**inputs)
    return output.loss, aux.total


def assert_exact(root, site, inputs):
    own, ours = both_losses(root, site, inputs)
    torch.testing.assert_close(ours, own)
    parameters = [parameter for parameter in root.parameters() if parameter.requires_grad]
    options = {"retain_graph": True, "allow_unused": True, "materialize_grads": True}
    expected = torch.autograd.grad(own, parameters, **options)
    assert any(gradient.any() for gradient in expected)
    torch.testing.assert_close(torch.autograd.grad(ours, parameters, **options), expected)


BUILT = [name for name in causal_families.NAMES if name not in causal_families.CANNOT_BE_BUILT]


@pytest.mark.parametrize("name", BUILT)
def test_the_head_on_the_last_block_gives_the_models_own_loss(name):
    model, inputs = build(name), batch() | {"use_cache": False}
    site = last_block(model, inputs | {"labels": None})
    if name in REFUSED:
        with pytest.raises(am.AccessError, match=r"head=|shift|custom autograd|term's mask"):
            both_losses(model, site, inputs | {"labels": None, "aux_inputs": inputs})
    else:
        assert_exact(model, site, inputs)


def tiny_encoder_decoder(name):
    sizes = {"vocab_size": 96, "d_model": 16, "decoder_start_token_id": 1, "pad_token_id": 0}
    if name == "t5":
        sizes |= {"d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    else:
        for part in ("encoder", "decoder"):
            sizes |= {f"{part}_layers": 2, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 16}
    if name == "whisper":
        sizes |= {"num_mel_bins": 4, "max_source_positions": 6, "bos_token_id": 1}
    auto = "AutoModelForSpeechSeq2Seq" if name == "whisper" else "AutoModelForSeq2SeqLM"
    return getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(name, **sizes))


@pytest.mark.parametrize("name", ["t5", "bart", "whisper"])
def test_encoder_decoders(name):
    model, inputs = tiny_encoder_decoder(name), batch()
    if name == "bart":
        model.final_logits_bias = torch.randn(1, 96)
    if name == "whisper":
        inputs = {"input_features": torch.randn(4, 4, 12), "labels": inputs["labels"]}
    assert_exact(model, last_block(model, inputs), inputs)


def test_a_decoder_that_is_a_causal_model_has_the_shift_of_the_model_around_it():
    encoder, decoder = build("bert", is_decoder=False).bert, build("bert", add_cross_attention=True)
    model = transformers.EncoderDecoderModel(encoder=encoder, decoder=decoder)
    assert owner_of_labels(model, "decoder.bert.encoder.layer.1") is model


def test_a_masked_language_model():
    model = transformers.BertForMaskedLM(build("bert", is_decoder=False).config)
    assert_exact(model, "bert.encoder.layer.1", batch())


def test_a_projection_after_the_final_norm():
    assert_exact(build("opt", word_embed_proj_dim=16), "model.decoder.layers.1", batch())


def test_the_functions_around_the_output_layer():
    model, hidden = tiny_encoder_decoder("t5"), torch.randn(2, 7, 16)
    way, raw = read_way(model), output_layer(model)(hidden)
    torch.testing.assert_close(replay(way.through_layer, model, hidden, call), raw / 4)
    assert way.after_output_layer(model, raw) is raw


@pytest.mark.parametrize("name", ["gemma2", "inkling2_text"])
def test_the_output_layer_is_served_even_where_the_last_block_is_not(name):
    model = build(name)
    way = read_way(model)
    with am.capture(model, "lm_head", "model.norm") as run:
        logits = model(batch()["input_ids"]).logits
    assert not torch.equal(run["lm_head"], logits)
    assert torch.equal(way.after_output_layer(model, run["lm_head"]), logits)
    assert torch.equal(replay(way.through_layer, model, run["model.norm"], call), logits)


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **inputs):
        return self.inner(**inputs)


def with_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def test_wrappers_are_looked_through():
    model = build("granite")
    root, site = Holder(with_lora(model)), "inner.base_model.model.model.layers.1"
    assert language_model(root, site) is owner_of_labels(root, site) is model
    assert owner_of_labels(root.inner, "") is model
    assert language_model(root, "") is language_model(model.model, "layers.1") is None
    assert owner_of_labels(model.model, "layers.1") is None
    assert_exact(root, site, batch())


def test_a_way_outlasts_changes_to_the_model():
    model = build("falcon_h1")
    way = pickle.loads(pickle.dumps(read_way(model)))
    model.model.final_layernorm = checkpoint_wrapper(model.model.final_layernorm)
    root = with_lora(model).to(torch.bfloat16)
    with am.capture(model, "model.layers.1") as run:
        logits = root(input_ids=batch()["input_ids"], use_cache=False).logits
    assert torch.equal(replay(way.from_block, model, run["model.layers.1"], call), logits)


@pytest.mark.parametrize("name", ["gemma2", "mamba", "bart", "beam"])
def test_half_precision_is_not_refused(name):
    model, inputs = build(name).to(torch.bfloat16), batch()
    own, ours = both_losses(model, last_block(model, inputs), inputs)
    torch.testing.assert_close(ours.to(own.dtype), own)


def test_the_shift_is_read_where_all_logits_are_equal():
    model = build("llama")
    nn.init.zeros_(model.lm_head.weight)
    assert label_shift(model) == 1


def test_a_forward_that_trl_has_replaced():
    model = build("cohere")
    pytest.importorskip("trl.trainer.utils").add_fused_lm_head(model)
    assert_exact(model, "model.layers.1", batch())


def test_a_forward_that_accelerate_has_put_under_autocast():
    to_float32 = pytest.importorskip("accelerate.utils").convert_outputs_to_fp32
    model = build("gemma2")
    model.forward = to_float32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    with torch.autocast("cpu", torch.bfloat16):
        own, ours = both_losses(model, "model.layers.1", batch())
    torch.testing.assert_close(ours, own)
    ours.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model, plain = build("granite"), build("granite")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    both_losses(model, "model.layers.1", batch())[1].backward()
    plain(**batch()).loss.backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("wrap", [lambda model: model, with_lora, Holder])
def test_fsdp_trains_on_after_a_probe_at_any_time(wrap):
    model = build("granite")
    root = wrap(model)
    plain = copy.deepcopy(root)
    for module in (*model.model.layers, root):
        fully_shard(module)
    way = read_way(model, root)
    assert all(hasattr(parameter, "placements") for parameter in root.parameters())
    with am.capture(model, "model.layers.1") as run:
        output = root(**batch())
    read_way(model, root)
    assert label_shift(model, root) == 1
    assert torch.equal(replay(way.from_block, model, run["model.layers.1"], call), output.logits)
    output.loss.backward()
    plain(**batch()).loss.backward()
    for ours, theirs in zip(root.parameters(), plain.parameters(), strict=True):
        if theirs.requires_grad:
            torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)


@pytest.mark.usefixtures("one_rank")
def test_fsdp_whose_root_frees_its_parameters_after_each_pass():
    model = fully_shard(build("granite"), reshard_after_forward=True)
    logits = read_way(model).after_output_layer(model, torch.ones(1, 1, 96))
    assert (logits == 0.5).all()


@pytest.mark.usefixtures("one_rank")
def test_fsdp_with_the_norm_and_the_output_layer_in_one_group():
    model = build("granite")
    expected = model(**batch()).loss
    fully_shard([model.model.norm, model.lm_head])
    read_way(fully_shard(model))
    assert label_shift(model) == 1
    assert torch.equal(model(**batch()).loss, expected)


@pytest.mark.usefixtures("one_rank")
def test_fsdp_trains_on_after_a_probe_that_failed():
    class Regression(nn.Sequential):
        def forward(self, features, labels):
            return F.mse_loss(super().forward(features), labels)

    plain = Regression(nn.Linear(2, 2), nn.Linear(2, 2))
    model = copy.deepcopy(plain)
    fully_shard(model[0])
    assert label_shift(fully_shard(model)) is None
    for each in (plain, model):
        each(torch.ones(3, 2), torch.ones(3, 2)).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)


def test_a_probe_leaves_no_trace():
    model = build("gpt2", resid_pdrop=0.5)
    model.transformer.ln_f.register_forward_hook(lambda *_: torch.rand(1) * 0 + _[2])
    state = torch.get_rng_state()
    with am.capture(model, "lm_head") as run:
        read_way(model), label_shift(model)
        assert torch.equal(torch.get_rng_state(), state)
        model(batch()["input_ids"])
    assert len(run.calls("lm_head")) == 1
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("name", ["gemma3n_text", "roberta", "bart"])
def test_a_way_is_traced_whole(name):
    model = tiny_encoder_decoder(name) if name == "bart" else build(name)
    way = read_way(model)

    def head(hidden):
        raw = replay(way.through_layer, model, hidden, call)
        return replay(way.from_block, model, hidden, call), way.after_output_layer(model, raw)

    hidden = torch.randn(4, 2, 7, model.config.hidden_size)
    compiled = torch.compile(head, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(hidden), head(hidden))


class OwnModel(nn.Module):
    def __init__(self, finish, shift=1):
        super().__init__()
        self.embedding, self.scale = nn.Embedding(96, 8), nn.Parameter(torch.tensor(0.5))
        self.blocks = nn.Sequential(*[nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)])
        self.norm, self.finish, self.shift = nn.LayerNorm(8), finish, shift

    def forward(self, tokens, labels=None):
        hidden = self.blocks(self.embedding(tokens))
        logits = self.norm(self.finish(self, hidden)) @ self.embedding.weight.T
        if labels is None:
            return logits
        predicting = logits[:, : labels.shape[1] - self.shift]
        return logits, F.cross_entropy(predicting.mT, labels[:, self.shift :])


def set_first_feature(model, hidden):
    hidden[..., 0] = 3.0
    return hidden


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda context, hidden: hidden.round())
    backward = staticmethod(lambda context, gradient: gradient)


@pytest.mark.parametrize(
    "finish",
    [
        lambda model, hidden: hidden * torch.sigmoid(hidden * model.scale),
        lambda model, hidden: hidden.clamp(max=5.0).view(hidden.shape),
        lambda model, hidden: torch.cat(hidden.chunk(2, -1)[::-1], -1),
        lambda model, hidden: F.relu(hidden.add_(0.1), inplace=True),
        lambda model, hidden: hidden + hidden.detach(),
        set_first_feature,
    ],
)
def test_a_model_of_ones_own(finish):
    model = OwnModel(finish)
    way = read_way(model)
    nn.init.constant_(model.scale, 2.0)
    hidden = (9 * torch.randn(5, 11, 8)).requires_grad_()
    before = hidden.clone()
    ours = replay(way.from_block, model, hidden, call)
    assert torch.equal(hidden, before)
    theirs = model.norm(finish(model, before)) @ model.embedding.weight.T
    assert torch.equal(ours, theirs)
    gradients = [torch.autograd.grad(each.square().sum(), hidden) for each in (ours, theirs)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "finish",
    [
        lambda model, hidden: hidden + model.scale.item(),
        lambda model, hidden: hidden * hidden.shape[1] ** -0.5,
        lambda model, hidden: hidden.view(-1, 8).view(hidden.shape),
        lambda model, hidden: hidden[:, -1:],
        lambda model, hidden: hidden + torch.randn_like(hidden),
        lambda model, hidden: (hidden[..., :2].clamp_(max=5.0), hidden)[1],
        lambda model, hidden: StraightThrough.apply(hidden),
    ],
)
def test_what_would_be_replayed_wrongly_is_refused(finish):
    model = OwnModel(finish)
    with pytest.raises(am.AccessError, match="head="):
        replay(read_way(model).from_block, model, torch.randn(2, 3, 8), call)


def test_a_model_of_ones_own_with_two_lists_of_blocks_is_refused():
    model = OwnModel(lambda model, hidden: hidden)
    model.norm = nn.Sequential(nn.Sequential(nn.Linear(8, 8)), nn.LayerNorm(8))
    with pytest.raises(am.AccessError, match="head="):
        replay(read_way(model).from_block, model, torch.randn(2, 3, 8), call)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shift", [0, 1, 2])
def test_the_shift_of_a_model_of_ones_own(shift, dtype):
    model = OwnModel(lambda model, hidden: hidden, shift).to(dtype)
    nn.init.normal_(model.embedding.weight, std=0.002)
    assert label_shift(model) == shift


def test_a_shift_that_cant_be_read():
    assert label_shift(nn.Linear(2, 2)) is None
    assert label_shift(OwnModel(lambda model, hidden: hidden + torch.randn_like(hidden))) is None
