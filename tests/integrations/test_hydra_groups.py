"""The groups `capture`, `edit`, `monitor`, `dump` and `teacher`, as a command line sets them."""

import hydra
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.helpers import skip_on_old_python
from torch import nn
from torch.testing import assert_close

import accessmix as am

X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
VECTOR = torch.tensor([1.0, -2.0, 3.0])


@pytest.fixture(autouse=True)
def _in_a_folder_with_vectors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(VECTOR.double(), "v.pt")
    torch.save(torch.ones(4), "long.pt")
    np.save("v.npy", VECTOR.numpy())
    save_file({"joy": VECTOR, "fear": -VECTOR}, "v.safetensors")


def config(*overrides):
    with hydra.initialize_config_module("accessmix.conf", version_base="1.3"):
        return hydra.compose(overrides=[each for line in overrides for each in line.split()])


def net():
    return nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))


@pytest.mark.parametrize(
    ("line", "change"),
    [
        ("+edit=zero", lambda h: 0 * h),
        ("+edit=scale edit.change.scale=-0.5", lambda h: -0.5 * h),
        ("+edit=scale edit.change.scale='1e-1'", lambda h: 0.1 * h),
        ("+edit=add edit.change.add=v.pt", lambda h: h + VECTOR),
        ("+edit=add edit.change.add=v.npy edit.change.strength=2", lambda h: h + 2 * VECTOR),
        ("+edit=add edit.change.add=v.safetensors edit.change.key=fear", lambda h: h - VECTOR),
        ("+edit=call edit.change.fn=torch.neg", lambda h: -h),
        ("+edit=call edit.change.fn={_target_:torch.clamp,_partial_:true,min:0}", torch.relu),
        ("+edit=default edit.change={scale:3}", lambda h: 3 * h),
        ("+edit=disabled edit.change=zero", lambda h: h),
    ],
)
def test_an_edit(line, change):
    model = net()
    with am.edit(model, **config(line, "edit.sites=0").edit):
        out = model(X)
    assert_close(out, model[1](change(model[0](X))))


def test_several_edits_and_a_convolutions_channels():
    model, images = nn.Sequential(nn.Conv2d(1, 3, 1), nn.Tanh()), torch.randn(2, 1, 3, 3)
    with am.edit(model, {"0": {"add": "v.pt", "dim": 1}, "1": {"scale": 2}}):
        out = model(images)
    assert_close(out, 2 * (model[0](images) + VECTOR[:, None, None]).tanh())
    with pytest.raises(am.AccessError, match="dim: 1"), am.edit(model, {"0": {"add": "v.pt"}}):
        model(images)


def test_a_capture():
    model = net()
    line = "+capture=default capture.sites=[0,1] capture.detach=true capture.reduce=torch.mean"
    with am.capture(model, **config(line).capture) as run:
        out = model(X)
    assert_close(dict(run), {"0": model[0](X).mean().detach(), "1": out.mean().detach()})
    assert not run["0"].requires_grad


@pytest.mark.parametrize("group", ["capture", "edit", "monitor", "dump"])
def test_a_disabled_scope_does_nothing(group, tmp_path):
    model, files = net(), set(tmp_path.iterdir())
    attributes = [set(vars(each)) for each in model.modules()]
    with getattr(am, group)(
        model, **config(f"+{group}=disabled {group}.sites=none")[group]
    ) as scope:
        assert attributes == [set(vars(each)) for each in model.modules()]
        model(X).sum().backward()
    assert set(tmp_path.iterdir()) == files
    assert group != "capture" or list(scope) == []
    assert group != "monitor" or (scope.latest(), list(scope.summary())) == ({}, [])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("+capture=default +capture.detatch=true", "'detatch'.*Nearest: 'detach'"),
        ("+capture=disabled +capture.detatch=true", "'detatch'"),
        ("+capture=default capture.detach=yes", "detach must be true or false"),
        ("+capture=default capture.reduce=torch.maen", "reduce: can't import"),
        ("+capture=default +capture.enabled=no", "enabled must be true or false"),
        ("+monitor=disabled monitor.every=often", "every must be"),
        ("+dump=disabled +dump.dtyep=bfloat16", "Nearest: 'dtype'"),
        ("+edit=default +edit.site=0", "Nearest: 'sites'"),
        ("+edit=default edit.sites=0", "sites and change go together"),
        ("+edit=default edit.sites=0 edit.change=zeros", "'zero'"),
        ("+edit=default edit.sites=0 edit.change={sacle:2}", "Nearest: 'scale'"),
        ("+edit=default edit.sites=0 edit.change={scale:2,add:v.pt}", "write strength"),
        ("+edit=scale edit.sites=0", "change.scale"),
        ("+edit=scale edit.sites=0 edit.change.scale=half", "scale must be a finite number"),
        ("+edit=add edit.sites=0 edit.change.add=w.pt", "can't read .*w.pt"),
        ("+edit=add edit.sites=0 edit.change.add=v.safetensors", "set key .*'joy'"),
        ("+edit=add edit.sites=0 edit.change.add=1.5", "add must be the path"),
        ("+edit=call edit.sites=0 edit.change.fn=torch.pi", "fn must be a function"),
    ],
)
def test_a_mistake_is_named_before_the_scope_opens(line, message):
    ((group, node),) = config(line).items()
    with pytest.raises(am.AccessError, match=message):
        getattr(am, group)(net(), **node)


def test_a_vector_of_another_width_is_refused():
    model = net()
    with (
        pytest.raises(am.AccessError, match=r"\[4\], which doesn't fit"),
        am.edit(model, {"0": {"add": "long.pt"}}),
    ):
        model(X)


@pytest.mark.parametrize("option", ["ema", "view"])
def test_a_teacher(option):
    model = net()
    term = am.Term("0", am.losses.Hint(), inputs=[{"teacher": "0"}])
    aux = am.attach(
        model, {"hint": term}, config(f"+teacher={option}", "teacher.inputs=[other]").teacher
    )
    with aux.collect(other=2 * X) as losses:
        model(X)
    assert_close(losses.total, (model[0](X) - model[0](2 * X)).square().mean())


def test_no_teacher():
    assert am.attach(net(), {}, config("+teacher=disabled").teacher).teacher is None


@pytest.mark.parametrize("option", ["base", "pretrained", "dump", "trainer"])
def test_a_teacher_that_is_a_language_model(option, tmp_path):
    skip_on_old_python()
    from support import tiny_llm, trl_trainers

    from accessmix.integrations.transformers import add_aux_losses

    model, teacher = tiny_llm.llama(lora=True), tiny_llm.llama(seed=0 if option == "base" else 3)
    ids, lines = torch.tensor(tiny_llm.sequences([5, 5])), [f"+teacher={option}"]
    if option == "pretrained":
        teacher.save_pretrained("big")
        lines.append("teacher.model.pretrained_model_name_or_path=big")
    elif option == "dump":
        am.dump_teacher(teacher, [{"input_ids": ids}], "big")
        lines.append("teacher.dump=big")
    terms = {"soft": am.Term("", am.losses.SoftTargets(), inputs=[{"teacher": ""}])}
    if option == "trainer":
        trainer = trl_trainers.make_trainer("Distillation", model, tmp_path)
        aux = add_aux_losses(trainer, terms, config(*lines).teacher)
    else:
        aux = am.attach(model, terms, config(*lines).teacher)
    with aux.collect() as losses:
        own = model(input_ids=ids).logits.log_softmax(-1)
    target = teacher(ids).logits.log_softmax(-1)
    assert_close(losses.total, (target.exp() * (target - own)).sum(-1).mean())
