"""Several teachers, teachers with inputs of their own, and moving averages."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from support.fronts import Front, all_fronts, eager_fronts, evaluating_fronts
from support.helpers import WIDTH, Net, assert_same_gradients, batch, by_hand
from torch import nn
from torch.testing import assert_close

import accessmix as am


def hint(partner="blocks.1", **entry):
    return am.Term("blocks.0", F.mse_loss, inputs=[{"teacher": partner, **entry}])


@all_fronts
def test_several_teachers_and_one_with_inputs_of_its_own(kind):
    net, a, b = Net(), Net(), Net()
    reference = copy.deepcopy(net)
    terms = {"one": hint("a.blocks.-1"), "both": hint("{a,b}.embed", reduction="mean")}
    teachers = {"a": a, "b": am.Teacher(b, inputs={"x": "clean"})}
    front = Front(kind, net, terms, teacher=teachers)
    front(batch(0), clean=batch(1))[1].total.backward()
    own, of_a, of_b = (by_hand(m, batch(seed))[1] for m, seed in ((reference, 0), (a, 0), (b, 1)))
    targets = (of_a["blocks.2"], (of_a["embed"] + of_b["embed"]) / 2)
    sum(F.mse_loss(own["blocks.0"], target.detach()) for target in targets).backward()
    assert_same_gradients(net, reference)
    assert front.aux.teacher == {"a": a, "b": b}


@evaluating_fronts
def test_a_teachers_modules_as_a_head(kind):
    """The gradient passes through them, in eval mode, and they are not trained."""
    net = Net()
    teacher = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Tanh(), nn.Linear(4, 1))
    reference, target = copy.deepcopy(net), torch.randn(4, 2, 3)
    term = am.Term("", F.mse_loss, head={"teacher": "{0..2}"}, inputs=[{"teacher": "2"}])
    front = Front(kind, net, {"t": term}, teacher=am.Teacher(teacher, inputs=["target"]))
    teacher.train()
    front(batch(), target=target)[1].total.backward()
    assert teacher[0].weight.grad is None
    teacher.eval()
    F.mse_loss(teacher[:3](reference(batch())), teacher[:3](target).detach()).backward()
    assert_same_gradients(net, reference)


def normed():
    net = Net()
    net.embed = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(2))
    net.blocks[1].up.weight = net.blocks[0].up.weight
    return net


def train(front, steps, first=0):
    optimizer = torch.optim.SGD(front.module.parameters(), lr=0.1)
    for step in range(first, first + steps):
        out, losses = front(batch(step))
        optimizer.zero_grad()
        losses.combine(out.square().mean()).backward()
        optimizer.step()
        front.aux.after_optimizer_step()


@all_fronts
@pytest.mark.parametrize("is_separate", [False, True])
def test_a_moving_average(kind, is_separate):
    net, start = normed(), normed()
    average = copy.deepcopy(start).eval()
    teacher = am.Teacher(copy.deepcopy(start) if is_separate else net, ema=0.8)
    front = Front(kind, net, {"t": hint()}, teacher=teacher)
    net.load_state_dict(start.state_dict())  # The copy has to be of the student that trains.
    train(front, 3)

    optimizer = torch.optim.SGD(start.parameters(), lr=0.1)
    for step in range(3):
        hidden = start.blocks[0](start.embed(batch(step)))
        target = average.blocks[1](average.blocks[0](average.embed(batch(step)))).detach()
        out = start.head(start.blocks[2](start.blocks[1](hidden)))
        optimizer.zero_grad()
        (out.square().mean() + F.mse_loss(hidden, target)).backward()
        optimizer.step()
        for own, students in zip(average.parameters(), start.parameters(), strict=True):
            own.data = 0.8 * own.data + 0.2 * students.data
        for own, students in zip(average.buffers(), start.buffers(), strict=True):
            own.copy_(students)
    assert_close({key: net.state_dict()[key] for key in start.state_dict()}, start.state_dict())
    assert_close(front.aux.teacher.state_dict(), average.state_dict())
    assert len([*front.module.parameters()]) == len([*start.parameters()])


@eager_fronts
def test_a_moving_average_is_saved(kind):
    def make():
        return Front(kind, normed(), {"t": hint()}, teacher=OmegaConf.create({"ema": 0.8}))

    whole, resumed = make(), make()
    train(whole, 2)
    resumed.module.load_state_dict(whole.module.state_dict())
    resumed.aux.load_state_dict(whole.aux.state_dict())
    for front in (whole, resumed):
        train(front, 2, first=2)
    assert_close(resumed.aux.teacher.state_dict(), whole.aux.teacher.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"Missing key.*teacher"):
        resumed.aux.load_state_dict(Front(kind, normed(), {}).aux.state_dict())


def test_a_wrapper_with_all_kinds_of_state_can_be_copied():
    terms = {"t": hint(), "share": am.Term("embed", am.losses.L1(), gradient_share=0.1)}
    front = Front("module", normed(), terms, teacher={"ema": 0.5})
    train(front, 2)
    twin = copy.copy(front)
    twin.aux = twin.module = twin.model = pickle.loads(pickle.dumps(copy.deepcopy(front.aux)))
    for each in (front, twin):
        train(each, 2)
    assert_close(twin.aux.state_dict(), front.aux.state_dict(), rtol=0, atol=0)


@eager_fronts
def test_a_moving_average_in_half_precision_moves(kind):
    net = nn.Sequential(nn.Linear(1, 1, bias=False)).bfloat16()
    nn.init.ones_(net[0].weight)
    term = am.Term("0", F.mse_loss, inputs=[{"teacher": "0"}])
    front = Front(kind, net, {"t": term}, teacher={"ema": 0.999})
    front(torch.ones(1, dtype=torch.bfloat16))
    nn.init.constant_(net[0].weight, 2.0)
    for _ in range(200):
        front.aux.after_optimizer_step()
    assert front.aux.teacher[0].weight.item() == pytest.approx(2 - 0.999**200, abs=0.005)


@eager_fronts
def test_a_teacher_follows_the_students_conversions(kind):
    front = Front(kind, Net(), {"t": hint()}, teacher=Net())
    front.module.double()
    assert front(batch().double())[1].total.dtype == torch.float64


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        ({"ema": 1.5}, "teacher: ema must be between 0 and 1"),
        ({"ema": 0.9, "input": ["x"]}, "Unknown key 'input'.*Nearest: 'inputs'"),
        ({"emma": 0.9}, "Unknown key 'emma'.*Nearest: 'ema'"),
        ({"adapters": False}, "This Net has no adapter"),
        ({"inputs": ["x"]}, "The teacher is the model itself"),
        ({"model": Net(depth=4), "ema": 0.9}, "needs the student's architecture"),
        ({"big": Net()}, "has to start with a teacher's name. Nearest: 'big'"),
        ({"big": 3}, "In the teacher 'big': expected an nn.Module"),
    ],
)
def test_a_wrong_teacher(teacher, message):
    with pytest.raises(am.AccessError, match=message):
        am.attach(Net(), {"t": hint()}, teacher)
