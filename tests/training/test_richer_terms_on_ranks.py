"""Draft heads, views, averaged heads and a queue on two ranks, against one process."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.drafts import ROWS, option, randomise
from support.ranks import on_ranks
from support.vocabulary import WIDTH, labels_of, language_model, padded
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import accessmix as am
from accessmix.losses import InfoNCE, SoftTargets


def setting(kind):
    if kind == "view":
        term = am.Term("", SoftTargets(divergence="symmetric"), inputs=[{"teacher": ""}])
        inner = am.Term({"teacher": "model.layers.0"}, am.losses.L2(), head=nn.Linear(WIDTH, 3))
        return {"t": term, "inner": inner}, am.View(
            {"input_ids": "other", "attention_mask": "attention_mask"}
        )
    if kind == "queue":
        head = [{"module": am.heads.MeanOfTokens(), "inputs": ["attention_mask"]}, nn.LazyLinear(3)]
        term = am.Term(
            "model.norm", InfoNCE(0.5, 4), head=head, inputs=[{"term": "t", "teacher": True}]
        )
        return {"t": term}, am.Teacher(ema=0.5)
    return option(kind, depth=2), None


def batch_of(rows):
    batch = padded(rows)
    return batch | {"labels": labels_of(batch), "other": batch["input_ids"] // 2}


def arguments(batch):
    return {key: each for key, each in batch.items() if key != "other"}


def build(kind, front):
    model, (terms, teacher) = language_model(classes=50), setting(kind)
    aux = (
        am.attach(model, terms, teacher)
        if front == "attach"
        else am.WithAuxLosses(model, terms, teacher=teacher)
    )
    aux.materialize(aux_inputs=batch_of(ROWS), **arguments(batch_of(ROWS)))
    randomise(aux)
    return model, aux


def train(aux, module, batches, group=None):
    optimizer = torch.optim.SGD(module.parameters(), 0.02)
    for _ in range(3):
        aux.begin_step(batches, group)
        for batch in batches:
            if isinstance(aux, nn.Module):
                output, losses = module(**arguments(batch), aux_inputs=batch)
            else:
                with aux.collect(**batch) as losses:
                    output = module(**arguments(batch))
            (losses.combine(0 * output.logits.sum()) / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()


def values(model, aux):
    parameters = {id(p): p for each in (model, aux.terms) for p in each.parameters()}.values()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in parameters]


@on_ranks(2)
@pytest.mark.parametrize("front", ["attach", "wrapper"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize("kind", ["mtp", "medusa", "eagle3", "view", "queue"])
def test_three_steps_are_those_of_the_whole_batch(kind, wrapper, front, tmp_path):
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    twin, expected = build(kind, "attach")
    if kind == "queue":
        expected.terms.t.loss.group = alone
    train(expected, twin, [batch_of(ROWS)], alone)

    model, aux = build(kind, front)
    root = model if front == "attach" else aux
    for block in model.model.layers if wrapper == "fsdp2" else ():
        fully_shard(block)
    module = fully_shard(root) if wrapper == "fsdp2" else DistributedDataParallel(root)
    train(aux, module, [batch_of([row]) for row in ROWS[dist.get_rank() :: 2]])
    assert_close(values(model, aux), values(twin, expected), rtol=1e-3, atol=1e-5)
    batch = batch_of(ROWS)
    with torch.no_grad():
        found = [each.predict(aux_inputs=batch, **arguments(batch)) for each in (aux, expected)]
    assert_close(*found, rtol=1e-3, atol=1e-3)
    if kind in ("mtp", "medusa", "eagle3"):
        for name, each in (("ours", aux), ("expected", expected)):
            am.drafts.export(each, kind, tmp_path / name)
        dist.barrier()
        files = [load_file(tmp_path / name / "model.safetensors") for name in ("ours", "expected")]
        assert_close(*files, rtol=1e-3, atol=1e-5)
