"""Each front gives the gradient of the whole batch, however that is padded, packed and split."""

import pytest
import random_steps_worker
import torch
import transformers as hf
from support import random_steps
from support.helpers import skip_on_old_torch
from support.random_steps import check, draw
from support.rank_cases import launch
from support.tiny_llm import ONE_PLAIN_STEP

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


def test_two_ranks(tmp_path):
    failures = launch(random_steps_worker, tmp_path)
    assert list(failures) == list(random_steps_worker.cases())
    assert not any(failures.values()), "\n".join(f"{n}\n{t}" for n, t in failures.items() if t)
