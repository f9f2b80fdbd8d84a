"""Each front gives the gradient of the whole batch, however that is padded, packed and split."""

import functools

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from support import random_steps
from support.helpers import skip_on_old_torch
from support.random_steps import check, draw
from support.ranks import on_ranks
from support.tiny_llm import ONE_PLAIN_STEP
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from accessmix.integrations.transformers import add_aux_losses


@pytest.mark.parametrize("front", ["module", "attach", "stage"])
@pytest.mark.parametrize("seed", range(40))
def test_one_process(seed, front):
    check(draw(seed), front)


@pytest.mark.parametrize("seed", range(5))
def test_a_compiled_wrapper(seed):
    skip_on_old_torch()
    torch.compiler.reset()
    options = {"backend": "aot_eager", "fullgraph": True}
    check(draw(seed, steps=1), "module", wrap=lambda module: torch.compile(module, **options))


@pytest.mark.parametrize("seed", range(8))
def test_a_trainer(seed, tmp_path):
    drawn = draw(seed, kinds=(random_steps.Decoder, random_steps.EncoderDecoder), steps=1)
    (((batches,), expected),) = drawn.steps
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(batches)}
    arguments = hf.TrainingArguments(
        tmp_path, **ONE_PLAIN_STEP | options, remove_unused_columns=False
    )

    class TermsAlone(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            return 0 * model(**inputs).logits.sum()

    trainer = TermsAlone(drawn.model, arguments, lambda rows: rows[0], train_dataset=batches)
    add_aux_losses(trainer, drawn.terms, drawn.teacher)
    before = [parameter.detach().clone() for parameter in drawn.parameters]
    trainer.train()
    changes = [old - new for old, new in zip(before, drawn.parameters, strict=True)]
    random_steps.assert_gradients(changes, expected)


def sharded(model):
    for module in [each for each in model.modules() if isinstance(each, nn.ModuleList)]:
        for block in [each for each in module if hasattr(each, "self_attn")]:
            fully_shard(block)
    return fully_shard(model)


WRAPPERS = {
    "ddp": functools.partial(DistributedDataParallel, find_unused_parameters=True),
    "fsdp2": sharded,
}


@on_ranks(2)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("front", ["module", "attach"])
@pytest.mark.parametrize("seed", range(100, 110))
def test_two_ranks(seed, front, wrapper):
    check(draw(seed, ranks=2), front, dist.get_rank(), WRAPPERS[wrapper])
