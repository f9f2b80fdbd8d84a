import itertools
import math

import pytest
import torch
import transformers
from hydra import compose, initialize_config_dir
from support.helpers import ROOT
from torch.testing import assert_close

import accessmix as am
from accessmix.losses import AttentionRelations, AttentionScores

LENGTHS = (4, 2)
MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])


def scores_by_hand(student, teacher):
    """Each example is cut to its length, so no mask is needed."""
    groups = math.gcd(student.shape[1], teacher.shape[1])
    differences = [
        (ours.mean(0) - theirs.mean(0))[:length, :length].flatten()
        for row, length in enumerate(LENGTHS)
        for ours, theirs in zip(student[row].chunk(groups), teacher[row].chunk(groups), strict=True)
    ]
    return torch.cat(differences).square().mean()


def relations_by_hand(student, teacher, heads, causal=False):
    """The arguments are [batch, tokens, features]."""

    def relation(vectors, row, head, token):
        own = vectors[row, : token + 1 if causal else LENGTHS[row]].chunk(heads, -1)[head]
        return torch.distributions.Categorical(logits=own @ own[token] / own.shape[1] ** 0.5)

    places = [
        (r, h, t) for r, h in itertools.product((0, 1), range(heads)) for t in range(LENGTHS[r])
    ]
    kl = torch.distributions.kl_divergence
    return torch.stack([kl(relation(teacher, *p), relation(student, *p)) for p in places]).mean()


def assert_same_with_gradient(found, expected, tensor):
    assert_close(found, expected)
    assert_close(
        *(torch.autograd.grad(loss, tensor, retain_graph=True) for loss in (found, expected))
    )


@pytest.mark.parametrize("heads", [(2, 2), (2, 6), (4, 6), (3, 2)])
@pytest.mark.parametrize("low", [-math.inf, torch.finfo(torch.float32).min, -10000.0])
def test_scores(heads, low):
    student, teacher = (torch.randn(2, count, 4, 4, requires_grad=True) for count in heads)
    added = torch.where(MASK == 1, 0, low)[:, None, None]
    found = AttentionScores()(student + added, teacher + added, MASK)
    assert_same_with_gradient(found, scores_by_hand(student, teacher), student)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("heads", [None, 3])
def test_relations_between_other_heads_and_widths(heads, causal):
    student, teacher = torch.randn(2, 4, 6, requires_grad=True), torch.randn(2, 4, 12)
    by_head = [
        torch.stack(torch.where(MASK[..., None] == 1, vectors, math.nan).chunk(count, -1), 1)
        for vectors, count in ((student, 2), (teacher, 4))
    ]
    found = AttentionRelations(heads, causal)(*by_head, MASK)
    assert_same_with_gradient(
        found, relations_by_hand(student, teacher, heads or 2, causal), student
    )
    assert_close(AttentionRelations(heads or 2, causal)(student, teacher, MASK), found)


@pytest.mark.parametrize("loss", [AttentionScores(), AttentionRelations(causal=True)], ids=repr)
def test_all_padding_half_precision_and_compile(loss):
    student, teacher = torch.randn(2, 2, 4, 4, requires_grad=True), 50 * torch.randn(2, 2, 4, 4)
    nothing = loss(student, teacher, 0 * MASK)
    assert_close((nothing, *torch.autograd.grad(nothing, student)), (0 * nothing, 0 * student))
    assert loss(teacher, teacher, MASK.flip(1)) == 0
    halves = student.half(), teacher.half()
    with torch.autocast("cpu"):
        found = loss(*halves, MASK)
    assert_close(found, loss(*(half.float() for half in halves), MASK))
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_close(compiled(student, teacher, MASK), loss(student, teacher, MASK))
    assert loss(student * math.nan, teacher).isnan()


@pytest.mark.parametrize(
    ("loss", "teacher", "mask", "message"),
    [
        (AttentionScores(), (2, 2, 4, 5), None, "differ only in their heads"),
        (AttentionScores(), (2, 2, 4, 4), MASK[:1], "never broadcast"),
        (AttentionRelations(), (2, 2, 5, 4), None, "same batch and tokens"),
        (AttentionRelations(), (2, 3, 4, 3), None, "can't split 9 features into 2 heads"),
    ],
)
def test_shapes_that_do_not_fit(loss, teacher, mask, message):
    with pytest.raises(am.AccessError, match=message):
        loss(torch.ones(2, 2, 4, 4), torch.ones(teacher), mask)


def bert(layers, width, heads):
    config = transformers.BertConfig(
        vocab_size=20,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        intermediate_size=8,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        initializer_range=0.3,
    )
    return transformers.BertForSequenceClassification(config)


BATCH = {"input_ids": torch.tensor([[5, 9, 2, 7], [3, 8, 0, 0]]), "attention_mask": MASK}


def projections(model, index):
    hidden = model(**BATCH, output_hidden_states=True).hidden_states[index]
    attention = model.bert.encoder.layer[index].attention.self
    return attention.query(hidden), attention.key(hidden), attention.value(hidden)


def scores_of(model, index):
    heads = model.config.num_attention_heads
    query, key, _ = (torch.stack(p.chunk(heads, -1), 1) for p in projections(model, index))
    return query @ key.mT / query.shape[-1] ** 0.5


@pytest.mark.parametrize("recipe", ["tinybert", "minilm"])
def test_a_recipe_has_the_value_of_its_formula_and_trains(recipe):
    student, teacher = bert(4, 8, 2), bert(12, 12, 6)
    if recipe == "tinybert":
        name, size = "attention_scores", "aux_loss.hint.head.out_features=12"
        pairs = [(scores_of(student, n), scores_of(teacher, 3 * n + 2)) for n in range(4)]
        expected = sum(scores_by_hand(*pair) for pair in pairs)
    else:
        name, size = "attention_relations", "aux_loss.attention_relations.loss.heads=4"
        pairs = zip(projections(student, 3), projections(teacher, 11), strict=True)
        expected = sum(relations_by_hand(*pair, heads=4) for pair in pairs)
    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        terms = compose("config", [f"aux_loss=sets/{recipe}", size]).aux_loss
    model = am.WithAuxLosses(student, terms, teacher=teacher).materialize(**BATCH)
    optimizer, seen = torch.optim.Adam(model.parameters(), lr=0.02), []
    for _ in range(15):
        aux = model(**BATCH)[1]
        optimizer.zero_grad(), aux.total.backward(), optimizer.step()
        seen.append(aux.parts[name])
    assert_close(seen[0], expected)
    assert seen[-1] < 0.7 * seen[0]
