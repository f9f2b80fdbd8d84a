"""The balance within each sequence, and a router's bias that moves without a loss."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.drafts import ROWS, option
from support.fronts import Run
from support.ranks import on_ranks
from support.vocabulary import language_model, packed, padded
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import accessmix as am


def glm():
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
    model = language_model("glm4_moe", classes=50, first_k_dense_replace=0, **experts)
    for gate in gates(model):
        gate.weight.data.normal_()
        gate.e_score_correction_bias.copy_(torch.tensor([0.5, 0.25, 0.0, 0.5]))
    return model


def gates(model):
    return [block.mlp.gate for block in model.model.layers]


def routings(model, row):
    """Each router's scores, and how often it chose each expert, on one document alone."""
    found = []
    hooks = [
        each.register_forward_hook(lambda *call: found.append(call[2])) for each in gates(model)
    ]
    model(row[None])
    [each.remove() for each in hooks]
    return [(logits.sigmoid(), F.one_hot(chosen, 4).sum((0, 1))) for logits, _, chosen in found]


LAYOUTS = {
    "padded": lambda rows: [padded(rows[:3], "left"), padded(rows[3:])],
    "packed": lambda rows: [packed(rows[:3]), packed(rows[3:])],
    "unpadded": lambda rows: [{"input_ids": torch.stack(rows[:3])}, {"input_ids": rows[3][None]}],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_balance_of_each_sequence(layout):
    rows = [*ROWS[0].split(3), ROWS[3]] if layout == "unpadded" else ROWS
    run, batches = (
        Run("attach", model := glm(), option("sequence_balance", weight=1)),
        LAYOUTS[layout](rows),
    )
    run.aux.begin_step(batches)
    total = sum(run(**batch).total for batch in batches) / 2
    values = [
        (4 / (2 * len(row)) * load * (scores / scores.sum(-1, True)).mean(0)).sum()
        for row in rows
        for scores, load in routings(model, row)
    ]
    run.check(total, torch.stack(values).mean())
    run.aux.after_optimizer_step()


def moved_by_hand(model, steps, rate):
    for _ in range(steps):
        loads = torch.stack(
            [torch.stack([load for _, load in routings(model, row)]) for row in ROWS]
        ).sum(0)
        for gate, load in zip(gates(model), loads, strict=True):
            gate.e_score_correction_bias += rate * (load.float().mean() - load).sign()
    return biases(model)


def biases(model):
    return torch.stack([gate.e_score_correction_bias for gate in gates(model)])


def train(aux, module, batches, steps):
    optimizer = torch.optim.SGD(module.parameters(), 0.0)
    for _ in range(steps):
        aux.begin_step(batches)
        for batch in batches:
            with aux.collect() as losses:
                main = module(**batch).logits.mean()
            assert losses.total == 0
            losses.combine(main).backward()
        optimizer.step()


def with_rate(rate):
    return {"bias": am.Term("**/router_logits", am.losses.RouterBias(rate))}


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_the_bias_follows_the_whole_steps_load(layout):
    model = glm()
    model.activation_checkpointing_enable()
    aux = am.attach(model, with_rate(0.125))
    with torch.no_grad(), aux.collect():
        model(ROWS[0][None])  # An evaluation doesn't count.
    train(aux, model, LAYOUTS[layout](ROWS), 4)
    assert_close(biases(model), moved_by_hand(glm(), 4, 0.125))
    assert not torch.equal(biases(model), biases(glm()))


def test_the_overload_is_known_and_half_precision_loses_no_change():
    model = glm()
    for gate in gates(model):
        gate.e_score_correction_bias = torch.tensor([4.0, 4.0, 1.0, 1.0], dtype=torch.bfloat16)
    aux = am.attach(model, with_rate(2**-9))
    train(aux, model, [padded(ROWS)], 8)
    assert aux.terms.bias.loss.overload == 1
    assert biases(model).tolist() == [[4 - 2**-6] * 2 + [1 + 2**-6] * 2] * 2


@on_ranks(2)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_the_bias_follows_all_ranks(wrapper):
    aux = am.attach(model := glm(), with_rate(0.125))
    module = DistributedDataParallel(model) if wrapper == "ddp" else fully_shard(model)
    train(aux, module, [padded([row]) for row in ROWS[dist.get_rank() :: 2]], 4)
    assert_close(biases(model), moved_by_hand(glm(), 4, 0.125))


def test_a_router_without_a_bias_is_refused():
    run = Run("attach", language_model("mixtral", classes=50), option("router_bias"))
    with pytest.raises(am.AccessError, match="has no bias to move"):
        run(ROWS[0][None])
