"""What `dump_batches` gives the model, and the batches and settings that would give wrong rows."""

import contextlib
import functools
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support.helpers import Calls
from torch import nn
from torch.testing import assert_close

import accessmix as am

dump_batches = functools.partial(am.dump_batches, progress=False)
IDS = torch.tensor([[0, 0, 5], [7, 3, 4]])
MASK = (IDS > 0).long()
LAYER = "encoder.layer.0"
CROSS = "model.decoder.layers.0.encoder_attn"


def bert():
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=10, num_hidden_layers=1, **sizes)
    return transformers.BertModel(config).eval()


def bart():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()}
    config = transformers.BartConfig(vocab_size=10, d_model=8, **sizes)
    return transformers.BartForConditionalGeneration(config).eval()


def with_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora])
@pytest.mark.parametrize(
    ("batch", "mask"),
    [
        ((IDS, MASK), 1),
        ([IDS, MASK], lambda batch: batch[1]),
        ((IDS, MASK.bool()), None),
        ({"input_ids": IDS, "mask": MASK}, "mask"),
    ],
)
def test_a_mask_that_would_not_reach_the_model_is_refused(tmp_path, wrap, batch, mask):
    model, site = wrap(bert()).eval(), f"**.{LAYER}"
    with pytest.raises(am.AccessError, match=r"attend to the padding.*forward="):
        dump_batches(model, [batch], tmp_path, site, mask=mask)
    forward = lambda model, batch: model(IDS, attention_mask=MASK)  # noqa: E731
    (rows,) = dump_batches(model, [batch], tmp_path, site, mask=mask, forward=forward).values()
    assert_close(rows[0] if mask else rows[0, 2], model(IDS, MASK).last_hidden_state[0, 2])


def test_torchs_own_padding_mask_is_not_left_out_either(tmp_path):
    model = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    with pytest.raises(am.AccessError, match="src_key_padding_mask"):
        dump_batches(model, [(torch.ones(2, 3, 4), MASK)], tmp_path, "", mask=1)


@pytest.mark.parametrize(
    ("batch", "mask", "rows"),
    [
        ((IDS, torch.ones_like(IDS)), 1, 6),
        ((IDS, torch.tensor([0, 1])), 1, 1),
        ((IDS, IDS.flip(1)), None, 2),
        ({"input_ids": IDS, "attention_mask": MASK, "last": IDS > 4}, "last", 2),
    ],
)
def test_a_batch_that_loses_no_mask_runs(tmp_path, batch, mask, rows):
    assert len(dump_batches(bert(), [batch], tmp_path, LAYER, mask=mask)[LAYER]) == rows


@pytest.mark.parametrize(
    ("mask", "right", "wrong"),
    [
        ("attention_mask", "model.encoder.layers.0", "model.decoder.layers.0"),
        ("attention_mask", "model.encoder", "lm_head"),
        ("decoder_attention_mask", "lm_head", "model.encoder.layers.0"),
        ("attention_mask", ":output.encoder_last_hidden_state", ":output.logits"),
        ("attention_mask", ":input.input_ids", ":input.decoder_input_ids"),
        ("attention_mask", "model.encoder:output.0", "model:output.last_hidden_state"),
        ("decoder_attention_mask", ":output.logits", ":output.encoder_last_hidden_state"),
        ("decoder_attention_mask", "model.decoder:input.input_ids", ":input.input_ids"),
        ("attention_mask", ":input", ""),
        ("attention_mask", "model.encoder", "model:output.0"),
        ("decoder_attention_mask", "", ":input"),
        ("attention_mask", f"{CROSS}.k_proj", f"{CROSS}.q_proj"),
        ("decoder_attention_mask", f"{CROSS}.q_proj", f"{CROSS}.v_proj"),
        ("attention_mask", "model.decoder:input.encoder_hidden_states", "model.decoder"),
        ("decoder_attention_mask", f"{CROSS}:input", f"{CROSS}:input.key_value_states"),
    ],
)
def test_the_mask_of_the_other_half_is_refused(tmp_path, mask, right, wrong):
    model, batch = bart(), {"input_ids": IDS, "attention_mask": MASK}
    batch |= {"decoder_input_ids": IDS.flip(1), "decoder_attention_mask": MASK.flip(1)}
    with pytest.raises(am.AccessError, match=f"'{wrong}.* has other tokens"):
        dump_batches(model, [batch], tmp_path / "a", wrong, mask=mask)
    (rows,) = dump_batches(model, [batch], tmp_path / "a", right, mask=mask).values()
    meant = dump_batches(model, [batch], tmp_path / "b", wrong, mask=lambda batch: batch[mask])
    assert len(rows) == len(meant[wrong]) == 4


def test_any_head_after_the_decoder_has_its_tokens(tmp_path):
    model = transformers.BartForQuestionAnswering(bart().config)
    batch = {"input_ids": IDS, "attention_mask": MASK, "decoder_input_ids": IDS.flip(1)}
    for site in ("qa_outputs", ":output.start_logits"):
        with pytest.raises(am.AccessError, match="has other tokens"):
            dump_batches(model, [batch], tmp_path, site, mask="attention_mask")


def test_kept_tokens_of_the_other_half_are_refused(tmp_path):
    model, batch = bart(), {"input_ids": IDS, "attention_mask": MASK, "labels": IDS.flip(1)}
    options = {"mask": "attention_mask"}
    with pytest.raises(am.AccessError, match=r"':batch\.labels' has other tokens"):
        dump_batches(model, [batch], tmp_path, "model.encoder", keep="labels", **options)
    acts = dump_batches(model, [batch], tmp_path, "model.encoder", keep="input_ids", **options)
    assert acts[":batch.input_ids"].tolist() == IDS[MASK.bool()].tolist()


def test_kept_numbers_are_not_rounded(tmp_path):
    batch = {"value": torch.ones(2), "y": [2.0**24 + 1, 0.1], "z": np.ones(2, np.float32)}
    acts = dump_batches(Calls(torch.neg), [batch], tmp_path, "", keep=["y", "z"])
    assert (acts[":batch.y"].tolist(), acts[":batch.z"].dtype) == (batch["y"], torch.float32)


def test_a_list_that_the_default_collate_made_names_its_fix(tmp_path):
    batch = torch.utils.data.default_collate([{"value": 1, "y": [1, 2]}] * 2)
    with pytest.raises(am.AccessError, match=r"list of tensors.*collate"):
        dump_batches(Calls(torch.neg), [batch], tmp_path, "", keep="y")


def test_a_resume_reads_kept_keys_as_the_first_batch_did(tmp_path):
    y = torch.tensor([[1, 2], [3, 4]])
    batches = [{"value": torch.ones(2, n), "mask": torch.ones(2, n), "y": y} for n in (3, 2)]
    options = {"mask": "mask", "keep": "y", "resume": True}
    dump_batches(Calls(torch.neg), batches[:1], tmp_path, "", **options)
    acts = dump_batches(Calls(torch.neg), batches, tmp_path, "", **options)
    assert_close(acts.calls(":batch.y"), [y.repeat_interleave(n, 0) for n in (3, 2)])


def scaling(factor):
    return lambda model: am.edit(model, {f"**.{LAYER}": lambda h: h * factor})


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (contextlib.nullcontext, scaling(2)),
        (scaling(2), contextlib.nullcontext),
        (scaling(2), scaling(3)),
        (lambda model: torch.autocast("cpu"), contextlib.nullcontext),
        (lambda model: model.disable_adapter(), contextlib.nullcontext),
    ],
)
def test_a_resume_in_other_surroundings_is_refused(tmp_path, before, now):
    model = with_lora(bert())
    write = functools.partial(dump_batches, model, resume=True)
    with before(model):
        write([IDS], tmp_path, f"**.{LAYER}")
    with pytest.raises(am.AccessError, match="was run again"), now(model):
        write([IDS] * 2, tmp_path, f"**.{LAYER}")
    with before(model), am.edit(nn.ReLU(), {"": torch.neg}, strict=False):
        (site,) = acts = write([IDS] * 2, tmp_path, f"**.{LAYER}")
    assert_close(*acts.calls(site))


def test_metadata_of_the_usual_kinds(tmp_path):
    config = bert().config
    metadata = {"config": config, "dtype": torch.bfloat16, "n": np.int64(3), "data": Path("a")}
    stored = dump_batches(nn.ReLU(), [IDS], tmp_path / "a", "", metadata=metadata).metadata
    assert stored.pop("config")["hidden_size"] == 8
    assert stored == {"dtype": "bfloat16", "n": 3, "data": "a"}
    stored = dump_batches(nn.ReLU(), [IDS], tmp_path / "b", "", metadata=config).metadata
    assert stored["model_type"] == "bert"


def test_errors_give_only_advice_that_works(tmp_path):
    acts = dump_batches(nn.ReLU(), [torch.ones(2, 3), torch.ones(4, 5)], tmp_path / "a", "")
    with pytest.raises(am.AccessError, match=r"\]\. Fill up"):
        acts.cat("", 0)
    acts = dump_batches(nn.ReLU(), [torch.ones(2), torch.ones(2).half()], tmp_path / "b", "")
    with pytest.raises(am.AccessError, match="with dtype="):
        acts.batches(size=1)
