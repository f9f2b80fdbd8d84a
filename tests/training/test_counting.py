"""After `begin_step`, the mean of the micro-batches' losses is the loss of the big batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from fronts import Front, all_fronts, eager_fronts
from helpers import WIDTH, Net, assert_same_gradients, by_hand
from torch import nn

import accessmix as am

pytestmark = pytest.mark.filterwarnings("error:.*micro-batches")
SPLITS = (slice(0, 1), slice(1, 2), slice(2, 7))


def data():
    x, labels = torch.randn(7, 4, WIDTH), torch.randint(3, (7, 4))
    mask = torch.arange(4) < torch.tensor([1, 0, 4, 2, 3, 4, 4])[:, None]  # One is all padding.
    return {"x": x, "mask": mask, "labels": labels.masked_fill(~mask, -100), "y": labels[:, 0]}


def split(whole):
    return [{key: value[part] for key, value in whole.items()} for part in SPLITS]


def masked_mean(hidden, mask):
    return (hidden.sin().mean(-1) * mask).sum() / mask.sum()  # It is NaN for all padding.


def terms():
    return {
        "ready": am.Term("blocks.0", am.losses.DeepSupervision(), head="head", inputs=["labels"]),
        "masked": am.Term("blocks.0", am.losses.L1(), inputs=["mask"]),
        "unmasked": am.Term("blocks.1", am.losses.L2()),
        "key": am.Term("blocks.1", masked_mean, inputs=["mask"], count="mask"),
        "examples": am.Term("embed", lambda hidden: hidden.cos().mean(), count="examples"),
        "function": am.Term("embed", masked_mean, inputs=["mask"], count=lambda b: b["mask"].sum()),
    }


def big_batch_by_hand(net, whole):
    out, sites = by_hand(net, whole["x"])
    first, second, mask = sites["blocks.0"], sites["blocks.1"], whole["mask"]
    total = F.cross_entropy(out[:, 0], whole["y"]) + first[mask].abs().mean()
    total = total + F.cross_entropy(net.head(first)[mask], whole["labels"][mask])
    total = total + second.square().mean() + second[mask].sin().mean()
    (total + sites["embed"].cos().mean() + sites["embed"][mask].sin().mean()).backward()


@all_fronts
def test_uneven_micro_batches(kind):
    net, whole = Net(), data()
    reference = copy.deepcopy(net)
    front = Front(kind, net, terms(), main_count="examples")
    for _ in range(2):
        net.zero_grad()
        front.aux.begin_step(split(whole))
        for part in split(whole):
            out, losses = front(part["x"], **part)
            (losses.combine(F.cross_entropy(out[:, 0], part["y"])) / len(SPLITS)).backward()
        front.aux.after_optimizer_step()
    big_batch_by_hand(reference, whole)
    assert_same_gradients(net, reference)


@all_fronts
@pytest.mark.parametrize("given", [{}, {"class_weights": torch.ones(32)}], ids=["nothing", "other"])
def test_micro_batches_that_only_the_model_is_given(kind, given):
    net, whole = Net(), data()
    reference = copy.deepcopy(net)

    def by_rows(hidden):
        return hidden.sin().mean()

    own = {
        "inferred": am.Term("blocks.1", am.losses.L2()),
        "examples": am.Term("embed", by_rows, count="examples"),
        "key": am.Term("blocks.0", by_rows, count="rows"),
        "function": am.Term("blocks.2", by_rows, count=lambda batch: len(batch["y"])),
    }
    front, parts = (
        Front(kind, net, own, main_count="examples"),
        split(whole | {"rows": torch.ones(7)}),
    )
    front.aux.begin_step(parts)
    for part in parts:
        out, losses = front(part["x"], **given)
        assert losses.combine(out.sum()).dtype == torch.float32
        (losses.combine(F.cross_entropy(out[:, 0], part["y"])) / len(SPLITS)).backward()
    front.aux.after_optimizer_step()
    out, sites = by_hand(reference, whole["x"])
    total = F.cross_entropy(out[:, 0], whole["y"]) + sites["blocks.1"].square().mean()
    (total + sum(by_rows(sites[site]) for site in ("embed", "blocks.0", "blocks.2"))).backward()
    assert_same_gradients(net, reference)


class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 2)

    def forward(self, input_ids, attention_mask):
        return self.embed(input_ids)


@all_fronts
def test_tokens_and_a_mask_that_only_the_model_is_given(kind):
    net, ids = Embedded(), [torch.randint(9, shape) for shape in ((2, 3), (1, 8))]
    parts = [{"input_ids": each, "attention_mask": each != each[0, 0]} for each in ids]
    masked = am.Term("embed", am.losses.L1(), inputs=[{"site": ":input.attention_mask"}])
    front = Front(kind, net, {"all": am.Term("embed", am.losses.L2()), "masked": masked})
    front.aux.begin_step(parts)
    total = sum(front(*part.values())[1].total for part in parts) / 2
    front.aux.after_optimizer_step()
    tokens, mask = (torch.cat([part[key].flatten() for part in parts]) for key in parts[0])
    expected = net.embed(tokens).square().mean() + net.embed(tokens[mask]).abs().mean()
    torch.testing.assert_close(total, expected)


@eager_fronts
def test_micro_batches_that_the_terms_are_given_may_come_in_any_order(kind):
    net, whole = Net(), data()
    reference = copy.deepcopy(net)
    front = Front(kind, net, terms(), main_count="examples")
    front.aux.begin_step(split(whole))
    for part in reversed(split(whole)):
        out, losses = front(part.pop("x"), **part)
        (losses.combine(F.cross_entropy(out[:, 0], part["y"])) / len(SPLITS)).backward()
    front.aux.after_optimizer_step()
    big_batch_by_hand(reference, whole)
    assert_same_gradients(net, reference)


@eager_fronts
def test_other_numbers_of_examples_than_were_announced_are_an_error(kind):
    front, x = Front(kind, Net(), {"l2": am.Term("embed", am.losses.L2())}), torch.ones(4, WIDTH)
    front.aux.begin_step([{"x": x}])
    front(x[:2], x=x[:2])
    with pytest.raises(am.AccessError, match=r"a count of 2 .* and not 4"):
        front.aux.after_optimizer_step()


@all_fronts
@pytest.mark.parametrize("with_labels", [0, 1])
def test_labels_that_were_not_announced_under_their_key(kind, with_labels):
    net, x, y = Net(), torch.randn(7, WIDTH), torch.randint(3, (7,))
    term = am.Term("blocks.0", F.cross_entropy, head="head", inputs=["labels"])
    front, parts = Front(kind, net, {"deep": term}), split({"x": x, "y": y})
    for part in parts[:with_labels]:
        part["labels"] = part["y"]
    front.aux.begin_step(parts)
    total = sum(front(part["x"], labels=part["y"])[1].total for part in parts) / len(parts)
    front.aux.after_optimizer_step()
    expected = F.cross_entropy(net.head(by_hand(net, x)[1]["blocks.0"]), y)
    torch.testing.assert_close(total, expected)


@eager_fronts
def test_a_mask_that_was_not_announced_is_weighted_by_examples_and_reported(kind):
    front = Front(kind, Net(), {"l1": am.Term("embed", am.losses.L1(), inputs=["mask"])})
    whole = data()
    front.aux.begin_step(split({"x": whole["x"]}))
    losses = front(whole["x"][SPLITS[0]], mask=whole["mask"][SPLITS[0]])[1]
    torch.testing.assert_close(losses.total, losses.parts["l1"] * 3 / 7)
    for part in split(whole)[1:]:
        assert front(part["x"], mask=part["mask"])[1].total.isfinite()
    with pytest.warns(UserWarning, match="Give begin_step the labels and masks"):
        front.aux.after_optimizer_step()


@pytest.mark.parametrize(
    "batch_of",
    [
        lambda n: {"images": [torch.ones(3, 2)] * n, "y": torch.ones(n)},
        lambda n: {"images": [torch.ones(3, 2)] * n, "boxes": [{"at": torch.ones(2, 4)}] * n},
        lambda n: {"views": [torch.ones(n, 3), torch.ones(n, 3)]},
    ],
    ids=["beside a tensor", "lists alone", "two views"],
)
def test_the_examples_of_a_batch_that_starts_with_a_list(batch_of):
    front = Front("attach", Net(), {"t": am.Term("embed", torch.mean, count="examples")})
    front.aux.begin_step([batch_of(1), batch_of(7)])
    losses = front(torch.ones(WIDTH), **batch_of(1))[1]
    torch.testing.assert_close(losses.total, losses.parts["t"] / 4)


def test_a_count_function_whose_key_the_terms_are_not_given():
    term = am.Term("embed", torch.mean, count=lambda batch: batch.get("x").shape[0])
    front, x = Front("attach", Net(), {"t": term}), torch.ones(3, WIDTH)
    front.aux.begin_step([{"x": x}, {"x": x[:1]}])
    losses = front(x)[1]
    torch.testing.assert_close(losses.total, losses.parts["t"] * 1.5)
    with torch.no_grad(), pytest.raises(am.AccessError, match=r"term 't'.*in evaluation too"):
        front(x)


def test_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    net, whole = Net(), data()
    reference = copy.deepcopy(net)
    aux = am.attach(net, terms(), main_count="examples")
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=len(SPLITS))
    model = accelerator.prepare(net)
    aux.begin_step(split(whole))
    for part in split(whole):
        with accelerator.accumulate(model):
            with aux.collect(**part) as losses:
                out = model(part["x"])
            accelerator.backward(losses.combine(F.cross_entropy(out[:, 0], part["y"])))
    big_batch_by_hand(reference, whole)
    assert_same_gradients(net, reference)


def test_accelerate_saves_the_terms_that_are_registered_with_it(tmp_path):
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, head = Accelerator(cpu=True), nn.Linear(WIDTH, 1)
    aux = am.attach(net := Net(), {"t": am.Term("embed", torch.mean, head=head)})
    accelerator.prepare(net)
    accelerator.register_for_checkpointing(aux)
    saved = copy.deepcopy(aux.state_dict())
    accelerator.save_state(tmp_path)
    nn.init.zeros_(head.weight)
    aux.set_step(3)
    accelerator.load_state(tmp_path)
    torch.testing.assert_close(aux.state_dict(), saved)


def test_the_examples_of_a_batch_without_padding_are_counted():
    aux = am.attach(net := Net(), {"t": am.Term("embed", torch.mean, count="examples")})
    three = {"position_ids": [[0, 1, 0, 1, 0, 1, 0]], "labels": [[-100, 1, -100, 1, -100, 1, -100]]}
    rows = [three, {"position_ids": [[0, 1, 2]], "labels": [[-100, 1, 1]]}]
    batches = [{key: torch.tensor(value) for key, value in row.items()} for row in rows]
    aux.begin_step(batches)
    with aux.collect(**batches[0]) as losses:
        net(torch.ones(WIDTH))
    assert (losses.total / losses.parts["t"]).item() == pytest.approx(1.5)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.flatten, self.pool = nn.Embedding(9, 3), nn.Flatten(0, 1), nn.Identity()

    def forward(self, input_ids, attention_mask=None):
        hidden = self.embed(input_ids)
        return self.flatten(hidden), self.pool(hidden.mean(1))


@eager_fronts
def test_a_loss_with_no_mask_counts_the_rows_of_its_site(kind):
    net = Tokens()
    reference = copy.deepcopy(net)
    batches = [{"input_ids": torch.randint(9, shape)} for shape in ((1, 7), (3, 2))]
    both = {"flat": am.Term("flatten", am.losses.L2()), "pooled": am.Term("pool", am.losses.L1())}
    front = Front(kind, net, both)
    front.aux.begin_step(batches)
    for part in batches:
        (front(part["input_ids"], **part)[1].total / 2).backward()
    front.aux.after_optimizer_step()
    flat, pooled = map(torch.cat, zip(*(reference(**part) for part in batches), strict=True))
    (flat.square().mean() + pooled.abs().mean()).backward()
    assert_same_gradients(net, reference)


@eager_fronts
@pytest.mark.parametrize("inputs", [[], [{"site": ":input.attention_mask"}]])
def test_a_count_that_was_inferred_wrongly_is_reported(kind, inputs):
    """The batches don't show the lengths."""
    front = Front(kind, Tokens(), {"l2": am.Term("embed", am.losses.L2(), inputs=inputs)})
    front.aux.begin_step([{"y": torch.ones(2)}] * 2)
    for length in (2, 5):
        front(torch.randint(9, (2, length)), torch.ones(2, length), y=torch.ones(2))
    with pytest.warns(UserWarning, match="'l2' were means over other numbers of tokens"):
        front.aux.after_optimizer_step()


@eager_fronts
def test_other_batches_than_were_announced_are_an_error(kind):
    front, parts = Front(kind, Net(), terms()), split(data())
    for ran, message in ((parts[:2], "2 of them, and not 3"), (parts[:1] * 3, "a count of 3 ")):
        front.aux.begin_step(parts)
        for part in ran:
            front(part["x"], **part)
        with pytest.raises(am.AccessError, match=message):
            front.aux.after_optimizer_step()


def test_accumulating_without_begin_step_warns():
    front = Front("attach", Net(), terms())
    for part in split(data()):
        front(part["x"], **part)
    with pytest.warns(UserWarning, match=r"Call aux\.begin_step"):
        front.aux.after_optimizer_step()


@pytest.mark.parametrize(
    ("count", "message"),
    [
        ("labels", "count needs a mask, but 'labels' holds a negative"),
        ("msak", "no tensor there. Nearest: 'mask'"),
        (lambda batch: batch["mask"], "count must return one number"),
        (lambda batch: -1, "count must be 0 or more"),
    ],
)
def test_a_wrong_count(count, message):
    aux = am.attach(Net(), {"mine": am.Term("embed", torch.mean, count=count)})
    with pytest.raises(am.AccessError, match=f"In the term 'mine': .*{message}"):
        aux.begin_step([data()])
    with pytest.raises(am.AccessError, match="a list with a dict for each"):
        aux.begin_step(data())
