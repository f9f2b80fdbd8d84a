"""Terms and scopes under tensor and sequence parallelism, on two ranks, against the whole model."""

import contextlib
import copy
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.helpers import (
    OLD_TORCH,
    assert_same_gradients,
    skip_on_old_python,
    skip_on_old_torch,
)
from support.parallel_models import (
    CLASSES,
    HIDDEN,
    WIDTH,
    Mlp,
    Model,
    assert_alike,
    batch,
    both,
    features,
    gathering,
    main_loss,
    mesh,
    parallel,
    partial_sums,
    sequence,
    train,
    whole,
)
from support.ranks import on_ranks, rank_device
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.testing import assert_close

import accessmix as am
from accessmix import losses
from accessmix.integrations.pipelining import CarryAuxLosses, with_aux_loss

pytestmark = on_ranks(2)
UP, ACT, DOWN = "blocks.1.mlp.up", "blocks.1.mlp.act", "blocks.1.mlp.down"
INSIDE = [UP, ACT, f"{DOWN}:input", "blocks.1.mlp@sin"]
AROUND = [DOWN, f"{UP}:input", "blocks.1.mlp", "blocks.1.norm", "blocks.0", "blocks.1@add", "embed"]
PLANS = {
    "features, local": (features(True), INSIDE),
    "features, DTensors": (features(False), []),
    "sequence, local": (sequence(True), [*INSIDE, DOWN, "blocks.1.mlp", *AROUND[4:]]),
    "sequence, DTensors": (sequence(False), []),
    "partial sums, local": (partial_sums(True), [*INSIDE, DOWN]),
    "partial sums, DTensors": (partial_sums(False), INSIDE),
}
"""Each with the sites at which it has local shards."""
L2_AT_UP = am.Term(UP, losses.L2())
refused = functools.partial(pytest.raises, am.AccessError, match="use_local_output=False")


def plan_and_shards(name):
    # There, torch's own gradient through a local partial sum is too small.
    skip_on_old_torch(name.startswith("partial sums"))
    return PLANS[name]


def masked_square(h, mask):
    return (h.square() * mask.unsqueeze(-1)).sum() / mask.sum()


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_ranks(2, device="cuda"))])
def test_terms_at_every_site(name, device):
    assert rank_device() == device
    plan, shards = plan_and_shards(name)

    def terms_at(site):
        return [
            am.Term(site, losses.L2()),
            am.Term(site, losses.L2(), inputs=["mask"]),
            am.Term(site, masked_square, inputs=["mask"]),
        ]

    right = [term for site in INSIDE + AROUND if site not in shards for term in terms_at(site)]
    reference, model = both(plan, lambda _: {f"t{i}": term for i, term in enumerate(right)})
    assert_alike(reference, model)
    for site in shards:
        for term in terms_at(site):
            with refused() as caught:
                train(am.WithAuxLosses(model.net, {"own": term}))
            assert repr(site) in str(caught.value)


@pytest.mark.parametrize("name", PLANS)
def test_scopes_at_every_site(name):
    """Values and gradients are the whole model's, or the scope is refused."""
    plan, shards = plan_and_shards(name)
    reference, (ids, given) = Model(), batch()
    model = parallel(copy.deepcopy(reference), plan)
    for site in [*INSIDE, *AROUND, "blocks.1.mlp:input", "head:input"]:
        if site in shards:
            with refused(), am.capture(model, site):
                model(ids)
            with am.capture(model, site, strict=False) as run:
                model(ids)
            assert type(run[site]) is torch.Tensor
            continue
        runs = []
        for net in (reference, model):
            with am.capture(net, site, grad=True) as run:
                main_loss(net(ids), given).backward()
            runs.append(run)
        assert_close(whole(runs[1][site]), runs[0][site])
        assert_close(whole(runs[1].grad[site]), runs[0].grad[site])


def test_a_term_written_by_hand():
    net, (ids, given) = Model(), batch()
    term = am.Term("blocks.0.mlp.up", losses.L2(), inputs=["mask"], weight=3.0)
    model = am.WithAuxLosses(parallel(copy.deepcopy(net), features(False)), {"l2": term})
    train(model)
    hidden = net.blocks[0].mlp.up(net.blocks[0].norm(net.embed(ids)))
    (main_loss(net(ids), given) + 3 * hidden[given["mask"]].square().mean()).backward()
    assert_same_gradients(model, net)


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.randn(WIDTH))

    def forward(self, h):
        return h * self.mix + torch.arange(WIDTH)


def labelled(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def many_terms(is_parallel):
    """For a model whose sites are all DTensors, or whole."""
    deep = functools.partial(am.Term, loss=losses.DeepSupervision(shift=1), inputs=["labels"])
    split = nn.Linear(HIDDEN, CLASSES)
    if is_parallel:
        parallel(split, ColwiseParallel(use_local_output=False))
    return {
        "plain head": deep("blocks.*", head=nn.Linear(WIDTH, CLASSES), per_site=True),
        "parallel head": deep(UP, head=split),
        "model's head": deep("blocks.0", head=["norm", "head"], recompute=True),
        "chain": deep("blocks.0", head=[nn.Linear(WIDTH, WIDTH), "norm", "head"]),
        "own head": am.Term("blocks.0", masked_square, head=Pooling(), inputs=["mask"]),
        "own loss": am.Term(DOWN, labelled, head=nn.Linear(WIDTH, CLASSES), inputs=["labels"]),
        "late": am.Term(UP, losses.L1(), head=nn.Linear(HIDDEN, 2), schedule={"start": 1}),
        "torch's loss": am.Term(UP, F.mse_loss, inputs=[{"site": "blocks.0.mlp.up"}]),
        "balance": am.Term(UP, losses.LoadBalance(2), inputs=["mask"]),
        "global": am.Term(UP, losses.LoadBalance(2, sync=True), inputs=["mask"]),
        "z": am.Term(UP, losses.RouterZ(), inputs=["mask"]),
        "cka": am.Term(UP, losses.LinearCKA(), inputs=[{"site": "blocks.0"}, "mask"]),
    }


@pytest.mark.parametrize(
    ("plan", "reentrant"), [(features, None), (sequence, None), (sequence, False), (sequence, True)]
)
def test_heads_and_losses(plan, reentrant):
    assert_alike(*both(plan(False), many_terms, functools.partial(Model, reentrant=reentrant)))


def test_uneven_shards():
    def terms(_):
        return {
            "ready": am.Term(UP, losses.L2(), head=nn.Linear(7, 2), inputs=["mask"]),
            "own": am.Term(ACT, lambda h: h.square().mean()),
        }

    assert_alike(*both(features(False), terms, functools.partial(Model, hidden=7)))
    plan = {"head": ColwiseParallel()}
    model = am.WithAuxLosses(
        parallel(nn.ModuleDict({"head": nn.Linear(WIDTH, 3)}), plan)["head"],
        {"l2": am.Term("", losses.L2())},
    )
    with refused():
        model(torch.randn(2, WIDTH))


def test_lazy_heads():
    models = both(
        features(False), lambda _: {"l2": am.Term(UP, losses.L2(), head=nn.LazyLinear(2))}
    )
    for model in models:
        torch.manual_seed(0)
        model.materialize(batch()[0])
    assert_alike(*models)


def test_a_gathering_head_is_the_fix():
    def terms(is_parallel):
        def gather(dim, local=False):
            return gathering(dim, local) if is_parallel else nn.Identity()

        return {
            "features": am.Term(
                ACT, losses.L2(), head=[gather(-1, local=True), nn.Linear(HIDDEN, 2)]
            ),
            "lens": am.Term(
                "blocks.0",
                losses.RouterZ(),
                head=[gather(1), nn.Linear(WIDTH, WIDTH), "norm", "head"],
            ),
            "sequence": am.Term(
                "blocks.1",
                losses.Hint(),
                head=gather(1),
                inputs=[{"site": "blocks.0", "fn": gather(1)}, "mask"],
            ),
            "model's head": am.Term(
                "blocks.0", losses.DeepSupervision(), head=["norm", "head"], inputs=["labels"]
            ),
        }

    assert_alike(*both(sequence(True), terms))


def test_a_loss_that_gathers_by_itself_keeps_working():
    def from_shards(h):
        return DTensor.from_local(h, mesh(), [Shard(-1)]).full_tensor().square().mean()

    def from_dtensor(h, mask):
        return masked_square(h.full_tensor(), mask)

    def local(is_parallel):
        return {"own": am.Term(UP, from_shards if is_parallel else lambda h: h.square().mean())}

    def sharded(is_parallel):
        return {"own": am.Term(UP, from_dtensor if is_parallel else masked_square, inputs=["mask"])}

    assert_alike(*both(features(True), local))
    assert_alike(*both(features(False), sharded))


def test_other_ways_to_differ_are_refused():
    lens = [nn.Linear(WIDTH, WIDTH), "norm", "head"]
    for plan, term in [
        (sequence(True), am.Term("blocks.0", losses.RouterZ(), head=lens)),
        (features(True), am.Term("blocks.0", losses.LinearCKA(), inputs=[{"site": ACT}])),
        (features(True), am.Term(UP, losses.L2(), head=nn.Linear(HIDDEN, 2))),
        (
            features(False),
            am.Term(UP, losses.L2(), head=parallel(nn.Linear(HIDDEN, 4), ColwiseParallel())),
        ),
        (features(True), am.Term(UP, lambda h: am.gather(h, dim=-1).square().mean())),
        (features(False), am.Term(UP, lambda h: h.to_local().square().mean())),
        (
            {},
            am.Term("blocks.0", losses.L2(), head=parallel(nn.Linear(WIDTH, 4), ColwiseParallel())),
        ),
    ]:
        model = am.WithAuxLosses(parallel(Model(), plan) if plan else Model(), {"term": term})
        with refused():
            train(model)


def test_heads_from_other_seeds_become_the_first_ranks():
    def terms(is_parallel):
        torch.manual_seed(dist.get_rank() if is_parallel else 0)
        return {"l2": am.Term("blocks.0", losses.L2(), head=nn.Linear(WIDTH, 2))}

    assert_alike(*both(features(True), terms))


def test_a_whole_tensor_is_not_taken_for_a_shard():
    """The head would join two copies of it, and each rank would get half of the gradient."""

    def sharded_norm():
        return parallel(nn.LayerNorm(WIDTH), SequenceParallel())

    heads = [
        gathering(-1),
        gathering(1, True),
        sharded_norm(),
        nn.Sequential(sharded_norm(), nn.Tanh()),
        [nn.Linear(WIDTH, WIDTH), gathering(-1)],
        nn.Sequential(nn.ReLU(), gathering(-1)),
        {"teacher": "norm"},
    ]
    teacher = parallel(Model(), sequence(False))
    for head in heads:
        term = am.Term("blocks.0", losses.L2(), head=head)
        options = {"teacher": teacher} if isinstance(head, dict) else {}
        model = am.WithAuxLosses(parallel(Model(), features(True)), {"l2": term}, **options)
        with pytest.raises(am.AccessError, match=r"'blocks\.0'.* takes a plain tensor for a local"):
            train(model)

    term = am.Term("blocks.0", losses.L2(), head=gathering(-1))
    model = am.WithAuxLosses(parallel(Model(), features(True)), {"l2": term})
    with pytest.raises(am.AccessError, match="takes a plain tensor for a local"):
        train(torch.compile(model, backend="aot_eager"))

    def with_the_fix(is_parallel):
        head = [nn.Identity(), nn.LayerNorm(WIDTH)]
        if is_parallel:
            layouts = {"output_layouts": Replicate(), "desired_output_layouts": Replicate()}
            parallel(head[0], PrepareModuleOutput(**layouts, use_local_output=False))
            parallel(head[1], SequenceParallel())
        return {"z": am.Term("blocks.0", losses.RouterZ(), head=head)}

    assert_alike(*both(features(True), with_the_fix))


def test_equal_shards_of_one_repeated_token_may_be_gathered():
    def terms(is_parallel):
        return {"l2": am.Term("blocks.0", losses.L2(), head=gathering(1) if is_parallel else None)}

    ids = torch.tensor([[1] * 4, [2] * 4])
    reference, model = both(sequence(True), terms)
    assert_close(whole(model(ids)[1].total), reference(ids)[1].total)


def test_an_operation_that_dtensors_lack_names_its_fix():
    def terms(gather):
        return {"own": am.Term(UP, lambda h, mask: square(gather(h)[mask]), inputs=["mask"])}

    with pytest.raises(am.AccessError, match=r"call full_tensor\(\)"):
        train(both(features(False), lambda _: terms(lambda h: h))[1])
    assert_alike(*both(features(False), lambda _: terms(whole)))


def test_evaluation_is_refused_too():
    model = both(features(True), lambda _: {"l2": am.Term(UP, losses.L2())})[1].eval()
    with torch.no_grad(), refused():
        model(batch()[0])


def test_shards_that_are_alike_are_refused_at_once():
    model = both(sequence(True), lambda _: {"l2": am.Term("blocks.0", losses.L2())})[1]
    with refused():
        model(torch.ones(1, 2, dtype=torch.int64))


class SummedInput(nn.Module):
    """Each rank uses a part of its input, as the experts of a mixture do."""

    def __init__(self):
        super().__init__()
        self.first, self.router = nn.Linear(WIDTH, WIDTH), nn.Identity()

    def forward(self, x):
        x = DTensor.from_local(self.first(x), mesh(), [Replicate()])
        return self.router(x.to_local(grad_placements=[Partial()]).tanh())


def test_a_summed_gradient_is_refused():
    net = parallel(SummedInput(), {"first": ColwiseParallel(output_layouts=Replicate())})
    am.WithAuxLosses(net, {"l2": am.Term("first", losses.L2())})(torch.randn(2, WIDTH))
    with pytest.raises(am.AccessError, match="count once for each rank"):
        am.WithAuxLosses(net, {"l2": am.Term("router", losses.L2())})(torch.randn(2, WIDTH))


def test_teachers():
    def terms(_):
        return {
            "hint": am.Term(UP, losses.Hint(), inputs=[{"teacher": UP}, "mask"]),
            "own": am.Term("blocks.0", lambda s, t: (s * t).mean(), inputs=[{"teacher": DOWN}]),
            "head": am.Term(
                "blocks.0", losses.RouterZ(), head=[{"teacher": "norm"}, {"teacher": "head"}]
            ),
        }

    assert_alike(*both(features(False), terms, teacher_plan={}))
    assert_alike(*both(sequence(False), terms, teacher_plan={}))
    assert_alike(*both(sequence(False), terms, teacher_plan=sequence(False)))
    cka = am.Term("blocks.0", losses.LinearCKA(), inputs=[{"teacher": ACT}])
    model = am.WithAuxLosses(Model(), {"cka": cka}, teacher=parallel(Model(), features(True)))
    with refused():
        train(model)


def test_a_moving_average():
    terms = {"hint": am.Term(UP, losses.Cosine(), inputs=[{"teacher": "blocks.0.mlp.up"}])}
    reference = am.WithAuxLosses(Model(), terms, teacher=am.Teacher(ema=0.5))
    net = copy.deepcopy(reference.net)
    model = am.WithAuxLosses(net, terms, teacher=am.Teacher(ema=0.5))
    parallel(net, features(False))
    for _ in range(2):
        assert_alike(reference, model)
        for each in (reference, model):
            torch.optim.SGD(each.parameters(), lr=0.1, foreach=False).step()
            each.after_optimizer_step()
    with pytest.raises(am.AccessError, match="before you call parallelize_module"):
        am.WithAuxLosses(net, terms, teacher=am.Teacher(ema=0.5))


def square(h):
    return h.square().mean()


def test_a_loss_that_returns_a_dtensor_gives_dtensors():
    terms = {
        "own": am.Term(UP, square, weight=0.5),
        "ready": am.Term(ACT, losses.L2()),
        "plain": am.Term("blocks.0", square),
    }
    (reference, model), (ids, given) = both(features(False), lambda _: terms), batch()
    expected = train(reference)
    for loss_of in (
        lambda main, aux: main + aux.total.full_tensor(),
        lambda main, aux: main + aux.total.to_local(),
        lambda main, aux: aux.combine(main),
        lambda main, aux: aux.combine(main).full_tensor(),
    ):
        model.zero_grad()
        logits, aux = model(ids, aux_inputs=given)
        loss = loss_of(main_loss(logits, given), aux)
        loss.backward()
        assert_same_gradients(model, reference, rtol=1e-4, atol=1e-5)
        assert loss.item() == pytest.approx((main_loss(logits, given) + expected.total).item())
    for name in ("own", "ready"):
        assert_close(aux.parts[name].full_tensor(), expected.parts[name])
        assert_close(aux.parts[name].to_local(), expected.parts[name])
        assert not aux.parts[name].requires_grad
    assert type(aux.parts["plain"]) is torch.Tensor


def test_a_pipeline_carries_plain_tensors():
    (reference, model), (ids, given) = both(features(False), lambda _: {"l2": L2_AT_UP}), batch()
    stage = CarryAuxLosses(model.net, {"l2": L2_AT_UP}, first=True)
    with_aux_loss(main_loss)(stage(ids), given).backward()
    train(reference)
    assert_same_gradients(model, reference, rtol=1e-4, atol=1e-5)


def test_torchs_losses_inside_your_own():
    skip_on_old_torch()  # torch 2.9 has no `mse_loss` for DTensors.

    def term(function, reduction):
        def loss(h, other):
            return function(h, other, reduction=reduction).mean()

        return am.Term(UP, loss, inputs=[{"site": "blocks.0.mlp.act"}])

    def bce(h, other, **options):
        return F.binary_cross_entropy(h.sigmoid(), other.detach().sigmoid(), **options)

    functions = (F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.l1_loss, bce)
    terms = {f"{f.__name__}_{r}": term(f, r) for f in functions for r in ("mean", "sum", "none")}
    assert_alike(*both(features(False), lambda _: terms))


def test_torchs_losses_on_uneven_shards():
    def term(function):
        def loss(h, other):
            return function(h.sigmoid(), other.detach().sigmoid(), reduction="mean")

        return am.Term(UP, loss, inputs=[{"site": "blocks.0.mlp.up"}])

    functions = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.kl_div)
    terms = {function.__name__: term(function) for function in functions}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "reduction: 'mean' divides")
        assert_alike(*both(features(False), lambda _: terms, functools.partial(Model, hidden=7)))


def test_a_local_shard_beside_a_dtensor_is_refused():
    """The result is a sum over the ranks, and so is the same on all of them."""

    def beside(h, other):
        return (h.square().sum() + other.square().sum()) / 100

    def pooled(h, other):
        return (h * other.mean(1, keepdim=True)).mean()

    def marked_as_shards(h, other):
        return beside(h, DTensor.from_local(other, mesh(), [Shard(1)]))

    def terms(loss, **options):
        return {"own": am.Term("blocks.1.norm", loss, inputs=[{"site": "blocks.0"}], **options)}

    for loss, recompute in ((beside, False), (pooled, False), (pooled, True)):
        model = am.WithAuxLosses(
            parallel(Model(), sequence(True)), terms(loss, recompute=recompute)
        )
        compiles = recompute and not OLD_TORCH  # torch 2.9 can't compile this plan.
        for run in [model] + [torch.compile(model, backend="aot_eager")] * compiles:
            with refused():
                train(run)
    assert_alike(*both(sequence(True), lambda on: terms(marked_as_shards if on else beside)))


def test_a_module_as_an_inputs_fn():
    def terms(_):
        partner = {"site": "blocks.0.mlp.up", "fn": nn.Linear(HIDDEN, HIDDEN).requires_grad_(False)}
        return {"hint": am.Term(UP, losses.Hint(), inputs=[partner])}

    assert_alike(*both(features(False), terms))


def test_a_new_head_under_loss_parallel():
    def terms(_):
        return {"own": am.Term(DOWN, labelled, head=nn.Linear(WIDTH, CLASSES), inputs=["labels"])}

    with loss_parallel():
        assert_alike(*both(sequence(False), terms))


def test_dropout_with_a_seed_for_each_rank():
    seen = []

    def loss(h):
        seen.append(h)
        return square(h)

    term = am.Term(UP, loss, head=nn.Dropout())
    reference, model = both(features(False), lambda _: {"l2": term})
    ids, _ = batch()
    torch.manual_seed(dist.get_rank())
    model(ids)[1].total.backward()
    assert seen[0].placements == (Shard(2),)
    with am.capture(reference.net, UP) as run:
        reference.net(ids)
    square(2 * run[UP] * (seen[0].full_tensor() != 0)).backward()
    found, expected = (each.net.blocks[1].mlp.up.weight.grad for each in (model, reference))
    assert_close(found.full_tensor(), expected)


def test_one_rank_evaluates_without_its_parallel_teacher():
    hint = am.Term(DOWN, losses.Hint(), inputs=[{"teacher": DOWN}], training_only=True)
    teacher, ids = parallel(Model(), features(True)), batch(dist.get_rank())[0]
    model = am.WithAuxLosses(Model(), {"hint": hint, "l2": L2_AT_UP}, teacher=teacher).eval()
    for _ in range(1 + dist.get_rank()):
        with torch.no_grad(), am.capture(model.net, UP) as run:
            total = model(ids)[1].total
        assert_close(total, square(run[UP]))


def test_fsdp_on_a_mesh_named_tp_is_left_alone():
    model = am.WithAuxLosses(Model(), {"l2": L2_AT_UP})
    reference = copy.deepcopy(model)
    named = init_device_mesh(rank_device(), (2,), mesh_dim_names=("tp",))
    for module in (*model.net.blocks, model):
        fully_shard(module, mesh=named)
    assert_close(train(model, dist.get_rank()).total, train(reference, dist.get_rank()).total)


def test_a_main_loss_that_is_a_dtensor():
    def terms(_):
        return {
            "own": am.Term("blocks.0", labelled, head=["norm", "head"], inputs=["labels"]),
            "l2": am.Term(UP, losses.L2(), weight=0.25, takes_from_main=True),
        }

    reference, model = both(sequence(False), terms)
    ids, given = batch()
    with loss_parallel():
        logits, aux = model(ids, aux_inputs=given)
        loss = aux.combine(labelled(logits, given["labels"]))
        loss.backward()
    assert isinstance(loss, DTensor)
    train(reference)
    assert_same_gradients(model, reference, rtol=1e-4, atol=1e-5)
    logits, aux = model(ids, aux_inputs=given)
    main = DTensor.from_local(main_loss(logits, given), mesh(), [Replicate()])
    (aux.main_weight * main + aux.total).backward()
    train(reference)
    assert_same_gradients(model, reference, rtol=1e-4, atol=1e-5)
    # This one is a partial sum on each rank.
    losses_of = [each(ids, aux_inputs=given) for each in (reference, model)]
    totals = [aux.combine(logits.square().sum()) for logits, aux in losses_of]
    assert_close(totals[1].full_tensor(), totals[0])
    for total in totals:
        total.backward()
    assert_same_gradients(model, reference, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("plan", [features, sequence])
def test_counts_and_measured_gradients(plan):
    def terms(_):
        return {
            "l2": am.Term(UP, losses.L2(), inputs=["mask"]),
            "own": am.Term(DOWN, masked_square, inputs=["mask"], count="mask"),
            "share": am.Term("blocks.0", losses.L1(), head=nn.Linear(WIDTH, 2), gradient_share=0.1),
        }

    reference, model = both(plan(False), terms, measure_gradients=True)
    for _ in range(2):
        for each in (reference, model):
            each.begin_step([batch(seed)[1] for seed in range(2)])
        assert_alike(reference, model)
        assert len(model.gradient_stats()) == 3
        assert_close(model.gradient_stats(), reference.gradient_stats(), rtol=1e-4, atol=1e-5)
        for each in (reference, model):
            each.after_optimizer_step()


def test_attached():
    reference, model = both(sequence(False), many_terms)
    torch.manual_seed(1)
    aux, (ids, given) = am.attach(model.net, many_terms(True)), batch()
    with aux.collect(**given) as found:
        logits = model.net(ids)
    found.combine(main_loss(logits, given)).backward()
    assert_close(found.parts, train(reference).parts)
    assert_same_gradients(model.net.blocks, reference.net.blocks, rtol=1e-4, atol=1e-5)
    net = parallel(Model(), features(True))
    with refused(), am.attach(net, {"l2": am.Term(ACT, losses.L2())}).collect():
        net(ids)


def test_compiled():
    def terms(_):
        return {
            "deep": am.Term(
                UP,
                losses.DeepSupervision(),
                head=nn.Linear(HIDDEN, CLASSES),
                inputs=["labels"],
                recompute=True,
            ),
            "own": am.Term(ACT, masked_square, inputs=["mask"], recompute=True),
            "whole": am.Term("blocks.0", losses.L2()),
        }

    options = {"backend": "aot_eager", "fullgraph": not OLD_TORCH}
    reference, model = both(features(False), terms)
    assert_alike(reference, model, run=torch.compile(model, **options))
    model = both(features(True), lambda _: {"l2": am.Term(ACT, losses.L2())})[1]
    with refused():
        train(torch.compile(model, fullgraph=not OLD_TORCH))


def test_compiled_blocks():
    def terms(_):
        return {"l2": am.Term(["blocks.*.mlp.act", "blocks.*"], losses.L2(), inputs=["mask"])}

    models = [both(features(local), terms) for local in (False, True)]
    for _, model in models:
        for block in model.net.blocks:
            block.compile(backend="aot_eager")
    assert_alike(*models[0])
    with refused():
        train(models[1][1])


def test_reduce_and_edits():
    reference, (ids, given) = Model(), batch()
    model, runs = parallel(copy.deepcopy(reference), sequence(False)), []
    for net in (reference, model):
        with (
            am.edit(net, {ACT: lambda h: h / h.square().mean(-1, keepdim=True).sqrt()}),
            am.edit(net, {UP: lambda g: 2 * g}, grad=True),
            am.capture(net, UP, "blocks.0", grad=True, reduce=lambda h: h.square().sum(1)) as run,
        ):
            main_loss(net(ids), given).backward()
        runs.append(run)
    assert_same_gradients(model, reference, rtol=1e-4, atol=1e-5)
    for site in (UP, "blocks.0"):
        assert_close(whole(runs[1][site]), runs[0][site])
        assert_close(whole(runs[1].grad[site]), runs[0].grad[site])


def test_monitor_dump_and_edit(tmp_path):
    reference, (ids, given), folder = Model(), batch(), tmp_path
    model, monitors = parallel(copy.deepcopy(reference), sequence(False)), []
    for net in (reference, model):
        with am.monitor(net, UP, "blocks.0") as monitor:
            main_loss(net(ids), given).backward()
        monitors.append(
            [monitor.series(s, "norm", grad=g) for s in (UP, "blocks.0") for g in (False, True)]
        )
    assert_close(monitors[1], monitors[0])
    with pytest.raises(am.AccessError, match="distributed"), am.dump(model, folder / "a", UP):
        model(ids)
    with am.dump(model, folder / "whole", UP, reduce=whole), am.capture(reference, UP) as run:
        model(ids), reference(ids)
    dist.barrier()
    assert_close(am.load(folder / "whole", rank=0)[UP], run[UP])
    local = parallel(Model(), features(True))
    for scope in (
        am.monitor(local, UP),
        am.dump(local, folder / "b", UP),
        am.edit(local, {ACT: abs}),
    ):
        with refused(), scope:
            local(ids)
    with am.monitor(local) as monitor:
        local(ids)
    assert [site for site in monitor.sites if "blocks.1" in site] == ["blocks.1.norm", DOWN]
    with (
        local.get_submodule(DOWN).register_forward_hook(lambda *_: None),
        pytest.raises(am.AccessError, match="completes the output"),
    ):
        with am.edit(local, {DOWN: abs}):
            local(ids)


def test_inputs_and_outputs_that_are_prepared():
    """The MLP's own code has the whole sequence, and its callers have shards."""
    style = PrepareModuleInputOutput(
        input_layouts=Shard(1),
        desired_input_layouts=Replicate(),
        use_local_input=True,
        output_layouts=Replicate(),
        desired_output_layouts=Shard(1),
    )
    net, x = parallel(Mlp(HIDDEN), style), torch.randn(2, 4, WIDTH)
    own = x.chunk(2, dim=1)[dist.get_rank()]
    total = am.WithAuxLosses(net, {"l2": am.Term("up", losses.L2())})(own)[1].total
    assert_close(whole(total), net.up(x).square().mean())
    for site in ("", ":input"):
        with refused():
            am.WithAuxLosses(
                net, {"l2": am.Term(site, losses.L2(), head=nn.Linear(WIDTH, 1), detach=True)}
            )(own)
        with refused(), am.capture(net, site):
            net(own)


def test_ranks_with_their_own_data_are_left_alone():
    """Expert parallelism hooks its modules as tensor parallelism does."""
    from torch.distributed.tensor import distribute_module

    net = Model()
    distribute_module(net.blocks[0].mlp.act, mesh(), input_fn=lambda module, args, mesh: args)
    model = am.WithAuxLosses(net, {"l2": am.Term(UP, losses.L2())})
    both_ranks = am.gather(train(model, seed=dist.get_rank()).total.detach()[None])
    assert both_ranks[0] != both_ranks[1]


def test_own_batches_and_a_shared_classifier():
    """Each rank's term is on its own rows, as in a model that returns that layer's output."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 4))
    style = ColwiseParallel(input_layouts=Shard(0), output_layouts=Shard(0))
    net, reference = (
        parallelize_module(copy.deepcopy(plain), mesh(), {"2": style}) for _ in range(2)
    )
    x = torch.randn(2, 3, WIDTH)[dist.get_rank()]
    out, aux = am.WithAuxLosses(net, {"l2": am.Term("1", losses.L2(), weight=0.5)})(x)
    aux.combine(out.mean()).backward()
    hidden = reference[:2](x)
    (reference[2](hidden).mean() + 0.5 * hidden.square().mean()).backward()
    assert_close(aux.parts["l2"], hidden.square().mean())
    for ours, theirs in zip(net.parameters(), reference.parameters(), strict=True):
        assert_close(whole(ours.grad), whole(theirs.grad))


def test_own_batches_and_local_classes_are_refused():
    net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4))
    parallelize_module(net, mesh(), {"1": ColwiseParallel(input_layouts=Shard(0))})
    x = torch.randn(3, WIDTH)
    _, aux = am.WithAuxLosses(net, {"own": am.Term("0", square)})(x)
    assert_close(aux.total, square(net[0](x)))
    for term in (am.Term("1", square), am.Term("0", square, head="1")):
        with refused():
            am.WithAuxLosses(net, {"own": term})(x)


def test_a_sharded_sequence_that_comes_first_is_refused():
    net = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4))
    norm = SequenceParallel(sequence_dim=0, use_local_output=True)
    parallelize_module(net, mesh(), {"0": norm, "1": ColwiseParallel(input_layouts=Shard(0))})
    torch.manual_seed(0)
    with refused():
        am.WithAuxLosses(net, {"l1": am.Term("0", losses.L1())})(
            torch.randn(2, 3, WIDTH)[dist.get_rank()]
        )


def test_transformers_own_plan(tmp_path):
    skip_on_old_python()
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.distributed import DistributedConfig

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 10}
    config = LlamaConfig(**sizes, num_hidden_layers=2, num_key_value_heads=2)
    reference, folder = LlamaForCausalLM(config), tmp_path / "llama"
    reference.save_pretrained(folder)
    dist.barrier()
    net = LlamaForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    layer, (ids, given) = "model.layers.0", batch()
    head = ["model.norm", "lm_head"]
    models = []
    for each, gather in ((reference, nn.Identity()), (net.train(), gathering(-1))):
        terms = {
            "exit": am.Term(layer, losses.DeepSupervision(shift=1), head=head, inputs=["labels"]),
            "mlp": am.Term(f"{layer}.mlp.down_proj:input", losses.L1(), head=gather, weight=100),
        }
        models.append(am.WithAuxLosses(each, terms))
        out, aux = models[-1](ids, labels=given["labels"])
        aux.combine(out.loss).backward()
    assert_same_gradients(models[1], models[0], rtol=1e-4, atol=1e-5)
    shards = ["mlp.up_proj", "mlp.act_fn", "self_attn.o_proj:input", "self_attn@attention/weights"]
    for site in [f"{layer}.{each}" for each in shards]:
        for context in (contextlib.nullcontext(), torch.no_grad()):
            with context, refused():
                am.WithAuxLosses(net, {"l2": am.Term(site, losses.L2())})(ids)
        with refused(), am.capture(net, site):
            net(ids)
    config.num_key_value_heads = 1  # Both ranks then have the one head, and sum its gradient.
    LlamaForCausalLM(config).save_pretrained(folder / "one")
    dist.barrier()
    plan = {f"model.layers.*.self_attn.{each}_proj": "unit_colwise" for each in "kv"}
    options = {"distributed_config": DistributedConfig(tp_size=2, tp_plan=plan)}
    shared = LlamaForCausalLM.from_pretrained(folder / "one", **options)
    with pytest.raises(am.AccessError, match="count once for each rank"):
        am.WithAuxLosses(shared, {"l2": am.Term(f"{layer}.self_attn.k_proj", losses.L2())})(ids)
    with am.capture(net, layer, f"{layer}.mlp", f"{layer}.input_layernorm", "lm_head"):
        net(ids)
