"""Chunks and teachers on two ranks that have other numbers of tokens, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.ranks import on_ranks
from support.vocabulary import (
    assert_same_gradients,
    distilled,
    documents,
    labels_of,
    language_model,
    never_whole,
    next_token_loss,
    padded,
    with_twin,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import accessmix as am
from accessmix.losses import DeepSupervision, SoftTargets

pytestmark = on_ranks(2)
ROWS = documents()


def own_batch():
    """One rank has three chunks, and the other too few tokens for any."""
    return padded(ROWS[2:3] if dist.get_rank() else [ROWS[0], ROWS[1], ROWS[3]])


def soft_targets(**options):
    return {"soft": am.Term("", SoftTargets(**options), inputs=[{"teacher": ""}])}


def wrapped(layout, net, root):
    if layout == "ddp":
        return DistributedDataParallel(root)
    for block in net.model.layers:
        fully_shard(block)
    base = net.get_base_model() if hasattr(net, "peft_config") else net
    if layout == "head":
        fully_shard(base.lm_head)
    if layout == "norm and head":
        fully_shard([base.model.norm, base.lm_head])
    if layout == "model" and root is not net:
        fully_shard(net)
    return fully_shard(root)


def train_step(front, model, terms, teacher, layout, prepare=wrapped):
    batch = own_batch()
    if front == "wrapper":
        aux = am.WithAuxLosses(model, terms, teacher=teacher)
        module = prepare(layout, model, aux)
    else:
        aux, module = am.attach(model, terms, teacher), None
        module = prepare(layout, model, model)

    def step():
        aux.begin_step([batch])
        if front == "wrapper":
            output, losses = module(**batch, logits_to_keep=1)
        else:
            with aux.collect() as losses:
                output = module(**batch, logits_to_keep=1)
        losses.combine(0 * output.logits.sum()).backward()

    return aux, module, step


@pytest.mark.parametrize("front", ["wrapper", "attach"])
@pytest.mark.parametrize("layout", ["ddp", "root", "head", "norm and head", "model"])
def test_distillation(front, layout):
    options = {"tie_word_embeddings": layout in ("root", "model")}
    model, twin = with_twin(language_model("gemma2", **options))
    teacher, own_teacher = with_twin(language_model(seed=1, **options))
    _, _, step = train_step(front, model, soft_targets(), teacher, layout)
    for _ in range(2):
        with never_whole():
            step()
        distilled(twin, own_teacher, padded()).backward()
    assert_same_gradients(model, twin)
    assert all(isinstance(p, DTensor) == (layout != "ddp") for p in teacher.parameters())


def test_lora_on_a_sharded_output_layer():
    from peft import LoraConfig, get_peft_model

    base = language_model()
    config = LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    model, twin = with_twin(get_peft_model(copy.deepcopy(base), config))

    def shard(layout, net, root):
        fully_shard(net.get_base_model().lm_head)
        return fully_shard(root)

    *_, step = train_step("attach", model, soft_targets(), am.Teacher(adapters=False), "", shard)
    with never_whole():
        step()
    distilled(twin, base, padded()).backward()
    assert_same_gradients(model, twin)


def test_a_sharded_teacher_stops_after_its_last_site():
    model, teacher, calls = language_model(), language_model(seed=1), []
    teacher.model.layers[1].register_forward_pre_hook(lambda *_: calls.append(1))
    hint = am.Term("model.layers.1", am.losses.Hint(), inputs=[{"teacher": "model.layers.0"}])
    *_, step = train_step("attach", model, {"hint": hint}, teacher, "root")
    calls.clear()
    step(), step()
    assert not calls
    assert all(isinstance(each, DTensor) for each in teacher.parameters())


@pytest.mark.parametrize("front", ["wrapper", "attach"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_moving_average_is_sharded_saved_and_loaded(front, dtype, tmp_path):
    def run(seed):
        model = language_model(seed=seed).to(dtype)
        term = am.Term("model.norm", am.losses.Hint(), inputs=[{"teacher": "model.layers.0"}])
        return model, *train_step(front, model, {"hint": term}, am.Teacher(ema=0.75), "root")

    def whole(module):
        return [p.detach().full_tensor().float() for n, p in module.named_parameters()]

    model, aux, module, step = run(0)
    optimizer, expected = torch.optim.SGD(model.parameters(), lr=0.05), whole(model)
    for _ in range(2):
        step(), optimizer.step(), optimizer.zero_grad()
        expected = [a.lerp(b, 0.25) for a, b in zip(expected, whole(model), strict=True)]
    assert_close(whole(aux.teacher), [each.to(dtype).float() for each in expected])
    dcp.save(module.state_dict(), checkpoint_id=tmp_path / "state")

    _, other, module, step = run(1)
    state = module.state_dict()
    dcp.load(state, checkpoint_id=tmp_path / "state")
    module.load_state_dict(state)
    step()
    assert_close(whole(other.teacher), whole(aux.teacher))


class Gathers(torch.utils._python_dispatch.TorchDispatchMode):
    """The most elements that went into one collective."""

    most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in str(function):
            tensors = torch.utils._pytree.tree_leaves(args)
            self.most = max([self.most, *(t.numel() for t in tensors if torch.is_tensor(t))])
        return function(*args, **kwargs or {})


def with_parallel_classes(model):
    style = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    return parallelize_module(model, init_device_mesh("cpu", (2,)), {"lm_head": style})


@pytest.mark.parametrize("is_teacher_parallel", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"divergence": "jsd", "temperature": 0.5, "classes": 2000}, {"top_k": 5}],
    ids=str,
)
def test_parallel_classes_are_not_gathered_for_soft_targets(options, is_teacher_parallel):
    (model, twin), (teacher, own_teacher) = (with_twin(language_model(seed=n)) for n in (0, 1))
    teacher = with_parallel_classes(teacher) if is_teacher_parallel else teacher
    wrapper = am.WithAuxLosses(
        with_parallel_classes(model), soft_targets(**options), teacher=teacher
    )
    wrapper(**padded())
    with Gathers() as gathers:
        total = wrapper(**padded())[1].total
        total.backward()
    expected = distilled(twin, own_teacher, padded(), **options)
    expected.backward()
    assert_close(total.full_tensor(), expected, rtol=1e-4, atol=0)
    assert_same_gradients(model, twin)
    assert 0 < gathers.most <= 360 * 16  # That is the gradient of the hidden states.


def test_parallel_classes_are_not_gathered_for_labels():
    (model, twin), batch = with_twin(language_model()), padded()
    loss = DeepSupervision(label_smoothing=0.1, shift=1)
    term = am.Term("model.norm", loss, head="lm_head", inputs=["y"])
    wrapper = am.WithAuxLosses(with_parallel_classes(model), {"exit": term})
    wrapper(**batch, aux_inputs={"y": labels_of(batch)})
    with Gathers() as gathers:
        wrapper(**batch, aux_inputs={"y": labels_of(batch)})[1].total.backward()
    next_token_loss(twin(**batch).logits, batch, label_smoothing=0.1).backward()
    assert_same_gradients(model, twin)
    assert 0 < gathers.most <= 360 * 16
