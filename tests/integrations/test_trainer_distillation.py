"""`SFTTrainer` never calls `lm_head`, and yet a term on the logits distils there."""

import pytest
import torch
from support.ranks import on_ranks
from support.sft_distillation import check_one_step
from support.tiny_llm import ONE_PLAIN_STEP, allow_fsdp_on_the_cpu
from support.vocabulary import WIDTH
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from trl import SFTConfig

import accessmix as am

pytestmark = pytest.mark.filterwarnings("ignore")
either_teacher = pytest.mark.parametrize("is_dumped", [False, True])


@either_teacher
@pytest.mark.parametrize("options", [{}, {"padding_free": True, "max_length": None}], ids=str)
def test_one_step(options, is_dumped, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_one_step(lambda: SFTConfig("run", **ONE_PLAIN_STEP | options), is_dumped)


@on_ranks(2, setup=allow_fsdp_on_the_cpu)
@either_teacher
@pytest.mark.parametrize("options", [{}, {"fsdp": True, "fsdp_config": {"version": 2}}], ids=str)
def test_one_step_on_two_ranks(options, is_dumped):
    options = {**options, "gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
    teacher = check_one_step(lambda: SFTConfig("run", **ONE_PLAIN_STEP | options), is_dumped)
    if not is_dumped:
        assert all(isinstance(p, DTensor) == ("fsdp" in options) for p in teacher.parameters())


@pytest.mark.parametrize(
    ("options", "beta"),
    [({}, 0.0), ({"divergence": "reverse"}, 1.0), ({"divergence": "jsd", "beta": 0.3}, 0.3)],
)
def test_the_divergences_are_trls_times_the_squared_temperature(options, beta):
    trls = pytest.importorskip("trl.trainer.distillation_trainer")
    hidden, weights = torch.randn(2, 2, 5, WIDTH), torch.randn(2, 50, WIDTH)
    mask = torch.arange(5) < torch.tensor([[5], [2]])
    expected = trls._chunked_divergence_loss(*hidden, *weights, mask, beta, temperature=2.0)[0]
    logits = [each @ weight.T for each, weight in zip(hidden, weights, strict=True)]
    assert_close(am.losses.SoftTargets(2.0, **options)(*logits, mask), 4 * expected)
