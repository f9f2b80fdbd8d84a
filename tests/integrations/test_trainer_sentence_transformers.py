"""sentence-transformers calls its model with a dict, once for each column or for some together."""

import copy

import pytest
import torch
from datasets import Dataset
from support import tiny_llm
from support.ranks import on_ranks
from support.tiny_llm import ONE_PLAIN_STEP, sequences
from support.trl_trainers import of_all_ranks, text, weights
from torch import nn
from torch.testing import assert_close
from transformers import BertConfig, BertModel

import accessmix as am
from accessmix.integrations.transformers import add_aux_losses

st = pytest.importorskip("sentence_transformers")
losses = pytest.importorskip("sentence_transformers.sentence_transformer.losses")
pytestmark = pytest.mark.filterwarnings("ignore")

COLUMNS = {"anchor": [row[:3] for row in sequences()], "positive": sequences()[::-1]}
SITE = "**.encoder.layer.0"


def encoder(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    BertModel(BertConfig(vocab_size=32, num_hidden_layers=2, **sizes, **still)).save_pretrained(
        folder
    )
    tiny_llm.tokenizer().save_pretrained(folder)
    of_all_ranks([])  # The first rank alone has written, and the others wait for that.
    model = st.SentenceTransformer(str(folder), device="cpu")
    of_all_ranks([])
    return model


def make_trainer(model, folder, loss="MultipleNegativesRankingLoss", around=None, **options):
    arguments = st.SentenceTransformerTrainingArguments(
        str(folder), **{**ONE_PLAIN_STEP, **options}
    )
    data = Dataset.from_dict({name: [text(row) for row in rows] for name, rows in COLUMNS.items()})
    loss = getattr(losses, loss)(model)
    if around == "Matryoshka":
        loss = losses.MatryoshkaLoss(model, loss, [16, 8])
    elif around == "AdaptiveLayer":
        loss = losses.AdaptiveLayerLoss(model, loss, n_layers_per_step=-1)
    return st.SentenceTransformerTrainer(model, arguments, data, data, loss)


def assert_exact(folder, **options):
    plain, model = encoder(folder), encoder(folder)
    start = copy.deepcopy(model)
    make_trainer(plain, folder, **options).train()
    trainer = make_trainer(model, folder, **options)
    aux = add_aux_losses(trainer, {"l1": am.Term(SITE, am.losses.L1(), head=nn.LazyLinear(3))})
    head = copy.deepcopy(aux.terms.l1.head)
    trainer.train()
    evaluator = make_trainer(encoder(folder), folder, **options)
    add_aux_losses(evaluator, {"l1": am.Term(SITE, am.losses.L1(), head=copy.deepcopy(head))})
    evaluated = evaluator.evaluate()["eval_aux/l1"]

    rows = [torch.tensor([row]) for column in COLUMNS.values() for row in column]
    hidden = [
        start[0].auto_model(row, output_hidden_states=True).hidden_states[1][0] for row in rows
    ]
    value = head(torch.cat(hidden)).abs().mean()
    value.backward()
    expected = {
        n: p.grad
        for n, p in (*start.named_parameters(), *head.named_parameters())
        if p.grad is not None
    }
    without, made = weights(plain, head), weights(model, aux.terms.l1.head)
    assert_close(
        {key: without[key] - made[key] for key in expected}, expected, rtol=2e-4, atol=2e-5
    )
    logged = next(each["aux/l1"] for each in trainer.state.log_history if "aux/l1" in each)
    assert [logged, evaluated] == pytest.approx([value.item()] * 2, rel=1e-5)


@pytest.mark.parametrize("around", [None, "Matryoshka", "AdaptiveLayer"])
def test_a_term_is_a_mean_over_the_tokens_of_all_columns(around, tmp_path):
    """The losses around it call the model again, for results that they have cached."""
    assert_exact(tmp_path, around=around)


@on_ranks(2)
def test_on_two_ranks():
    options = {
        "ddp_backend": "gloo",
        "gradient_accumulation_steps": 2,
        "per_device_eval_batch_size": 2,
    }
    assert_exact("run", **options)


def test_a_run_resumes(tmp_path):
    def run(**resume):
        model = encoder(tmp_path / "start")
        trainer = make_trainer(model, tmp_path, max_steps=2, save_strategy="steps", save_steps=1)
        add_aux_losses(trainer, {"l1": am.Term(SITE, am.losses.L1(), head=nn.Linear(16, 3))})
        trainer.train(**resume)
        return model.state_dict()

    assert_close(run(), run(resume_from_checkpoint=str(tmp_path / "checkpoint-1")))


def test_a_loss_that_makes_its_passes_during_backward_is_refused(tmp_path):
    trainer = make_trainer(encoder(tmp_path), tmp_path, "CachedMultipleNegativesRankingLoss")
    add_aux_losses(trainer, {"l1": am.Term(SITE, am.losses.L1())})
    with pytest.raises(am.AccessError, match="cached loss"):
        trainer.train()
    assert trainer.state.global_step == 0
