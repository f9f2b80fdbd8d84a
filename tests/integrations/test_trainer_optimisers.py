"""The heads in a trainer's optimiser, its callbacks and its evaluation."""

import pytest
import torch
import transformers as hf
from support.tiny_llm import ONE_PLAIN_STEP, WIDTH, collate, dataset, llama
from torch import nn
from torch.testing import assert_close
from trl import BEMACallback

import accessmix as am
from accessmix.integrations.transformers import add_aux_losses


def trainer_of(model, folder, optimizer=None, **options):
    arguments = hf.TrainingArguments(folder, **ONE_PLAIN_STEP | options)
    return hf.Trainer(model, arguments, collate, dataset(), optimizers=(optimizer, None))


def probe(name="probe", site="model.layers.0", **options):
    return {name: am.Term(site, am.losses.L2(), head=nn.Linear(WIDTH, 2, **options))}


@pytest.mark.parametrize("name", ["bias_probe", "final_norm"])
@pytest.mark.parametrize("per_site", [False, True])
def test_no_name_keeps_a_head_from_weight_decay(name, per_site, tmp_path):
    trainer = trainer_of(llama(), tmp_path, weight_decay=0.1)
    site, head = "model.layers.0.input_layernorm", nn.Linear(WIDTH, 2)
    aux = add_aux_losses(
        trainer, {name: am.Term(site, am.losses.L2(), head=head, per_site=per_site)}
    )
    groups = trainer.create_optimizer().param_groups
    decays = {id(p): group["weight_decay"] for group in groups for p in group["params"]}
    assert [decays[id(p)] for p in aux.terms.parameters()] == [0.1, 0]


def test_the_heads_join_and_leave_an_optimiser_with_named_parameters(tmp_path):
    model = llama()
    optimizer = torch.optim.Adam(model.named_parameters())
    trainer = trainer_of(model, tmp_path, optimizer)
    aux = add_aux_losses(trainer, probe())
    trainer.train()
    for change in (lambda: None, aux.remove):
        change()
        (group,) = optimizer.param_groups
        assert list(zip(group["param_names"], group["params"], strict=True)) == [
            *model.named_parameters()
        ]
        assert len(optimizer.state) == len(group["params"])


def test_muon_takes_a_head_of_matrices_and_refuses_a_bias(tmp_path):
    model = llama()
    muon = torch.optim.Muon([p for p in model.parameters() if p.dim() == 2])
    trainer = trainer_of(model, tmp_path, muon)
    with pytest.raises(am.AccessError, match="bias=False"):
        add_aux_losses(trainer, probe())
    head = add_aux_losses(trainer, probe(bias=False)).terms.probe.head
    before = head.weight.detach().clone()
    trainer.train()
    assert not torch.equal(head.weight, before)


def test_trls_average_of_the_model_has_no_heads(tmp_path):
    trainer = trainer_of(llama(), tmp_path, max_steps=2, learning_rate=0.01)
    add_aux_losses(trainer, probe())
    trainer.add_callback(BEMACallback(update_freq=1))
    trainer.train()
    assert set(hf.LlamaForCausalLM.from_pretrained(tmp_path / "bema").state_dict()) == set(
        llama().state_dict()
    )


def test_a_loss_of_ones_own_is_logged_by_its_examples(tmp_path):
    model, ids = llama(), torch.randint(3, 30, (4, 5))
    trainer = trainer_of(model, tmp_path, per_device_eval_batch_size=3)
    add_aux_losses(trainer, {"t": am.Term("model.embed_tokens", torch.mean)})
    found = trainer.evaluate([{"input_ids": row} for row in ids])["eval_aux/t"]
    assert_close(torch.tensor(found), model.model.embed_tokens(ids).mean())


def test_generation_with_label_smoothing_is_logged(tmp_path):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
    ).eval()
    options = {"predict_with_generate": True, "label_smoothing_factor": 0.1}
    arguments = hf.Seq2SeqTrainingArguments(tmp_path, **ONE_PLAIN_STEP, **options)
    trainer = hf.Seq2SeqTrainer(model, arguments, collate, compute_metrics=lambda _: {})
    add_aux_losses(trainer, {"t": am.Term("decoder.final_layer_norm", am.losses.L1())})
    batch = collate(list(dataset()))
    hidden = model(**batch, output_hidden_states=True).decoder_hidden_states[-1]
    expected = hidden[batch["labels"] != -100].abs().mean().item()
    assert trainer.evaluate(dataset())["eval_aux/t"] == pytest.approx(expected)
