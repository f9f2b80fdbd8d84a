"""After `begin_step`, the mean of the micro-batches' losses is the loss of the big batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from support.fronts import Front, all_fronts, eager_fronts, evaluating_fronts
from support.helpers import WIDTH, Net, assert_same_gradients, by_hand
from torch import nn

import accessmix as am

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
    front = Front(kind, net, {"auto": am.Term("embed", am.losses.L2()), "masked": masked})
    front.aux.begin_step(parts)
    total = sum(front(*part.values())[1].total for part in parts) / 2
    front.aux.after_optimizer_step()
    tokens, mask = (torch.cat([part[key].flatten() for part in parts]) for key in parts[0])
    expected = net.embed(tokens[mask]).square().mean() + net.embed(tokens[mask]).abs().mean()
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
    front.aux.begin_step([{"x": x}, {"x": x}])
    front(x, x=x)
    front(x[:2], x=x[:2])
    with pytest.raises(am.AccessError, match=r"a count of 6 .* and not 8"):
        front.aux.after_optimizer_step()


@evaluating_fronts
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
def test_a_mask_that_was_not_announced_is_refused(kind):
    front = Front(kind, Net(), {"l1": am.Term("embed", am.losses.L1(), inputs=["mask"])})
    whole = data()
    front.aux.begin_step(split({"x": whole["x"]}))
    with pytest.raises(
        am.AccessError, match=r"'mask' is not in each of them.*Set the term's count"
    ):
        front(whole["x"][SPLITS[0]], mask=whole["mask"][SPLITS[0]])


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
def test_batches_that_hide_their_lengths_are_refused_before_the_update(kind):
    front = Front(kind, Tokens(), {"l2": am.Term("embed", am.losses.L2())})
    optimizer = torch.optim.SGD(front.module.parameters(), lr=1)
    before = copy.deepcopy(list(front.module.parameters()))
    front.aux.begin_step([{"y": torch.ones(2)}] * 2)
    for length in (2, 5):
        front(torch.randint(9, (2, length)), y=torch.ones(2))[1].total.backward()
    with pytest.raises(am.AccessError, match=r"a count of 14 \(In the term 'l2'\), and not 8"):
        optimizer.step()
    torch.testing.assert_close(list(front.module.parameters()), before)


@eager_fronts
def test_other_batches_than_were_announced_are_an_error(kind):
    front, parts = Front(kind, Net(), terms()), split(data())
    for ran, message in ((parts[:2], "2 of them, and not 3"), (parts[:1] * 3, "a count of 3 ")):
        front.aux.begin_step(parts)
        for part in ran:
            front(part["x"], **part)
        with pytest.raises(am.AccessError, match=message):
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


def accumulated(front, parts, call=lambda part: part["x"]):
    front.aux.begin_step(parts)
    total = sum(front(call(part), **part)[1].total for part in parts) / len(parts)
    front.aux.after_optimizer_step()
    return total


def of_lengths(*lengths):
    return [{"x": torch.randn(2, length, WIDTH)} for length in lengths]


def rows_at(net, parts, site="embed"):
    return torch.cat([by_hand(net, part["x"])[1][site].flatten(0, 1) for part in parts])


@evaluating_fronts
def test_a_function_of_ones_own_is_a_mean_over_examples_or_a_sum(kind):
    net, parts = Net(), split({"x": data()["x"]})
    own = {"mean": am.Term("embed", torch.mean), "sum": am.Term("embed", torch.sum, summed=True)}
    rows = rows_at(net, parts)
    torch.testing.assert_close(accumulated(Front(kind, net, own), parts), rows.mean() + rows.sum())


@evaluating_fronts
@pytest.mark.parametrize("why", ["differ in shape", "have padding"])
def test_a_function_of_ones_own_on_unlike_examples_needs_a_count(kind, why):
    parts = of_lengths(3, 5 if why == "differ in shape" else 3)
    for part in parts if why == "have padding" else []:
        part["attention_mask"] = torch.tensor([[1, 1, 1], [1, 0, 0]])
    with pytest.raises(am.AccessError, match=f"examples {why}.*count"):
        accumulated(Front(kind, Net(), {"t": am.Term("embed", torch.mean)}), parts)


@eager_fronts
def test_a_written_count_that_is_wrong_is_an_error(kind):
    front = Front(kind, Net(), {"t": am.Term("embed", am.losses.L2(), count="examples")})
    accumulated(front, of_lengths(3, 3))
    with pytest.raises(am.AccessError, match=r"count gives 2 and 2.*over 6 and 10"):
        accumulated(front, of_lengths(3, 5))


@eager_fronts
def test_soft_labels_with_the_classes_in_the_middle(kind):
    net = nn.Sequential(nn.Conv1d(2, 3, 1))
    parts = [{"x": torch.randn(2, 2, n), "y": torch.rand(2, 3, n).softmax(1)} for n in (9, 2)]
    found = accumulated(Front(kind, net, {"t": am.Term("0", F.cross_entropy, inputs=["y"])}), parts)
    x, y = (torch.cat([part[key] for part in parts], -1) for key in "xy")
    torch.testing.assert_close(found, F.cross_entropy(net(x), y))


@eager_fronts
def test_a_main_loss_with_no_label_in_one_micro_batch(kind):
    net, whole = Net(), data()
    reference, parts = copy.deepcopy(net), split(whole)
    front = Front(kind, net, {}, main_count="mask")
    front.aux.begin_step(parts)
    total = 0
    for part in parts:
        out, losses = front(part["x"], **part)
        total = total + losses.combine(F.cross_entropy(out.mT, part["labels"])) / len(parts)
    expected = F.cross_entropy(reference(whole["x"]).mT, whole["labels"])
    torch.testing.assert_close(total, expected)
    (total + expected).backward()
    assert_same_gradients(net, reference)


class Selects(nn.Module):
    """How many rows reach `chosen`, and how often `again` runs, depends on the batch."""

    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(WIDTH), nn.Dropout(0.5)
        self.chosen, self.again, self.calls = nn.Linear(WIDTH, 2), nn.Linear(WIDTH, 2), 0

    def forward(self, x):
        self.calls += 1
        self.drop(self.norm(x.mT))
        return self.chosen(x[x[..., 0] > 0]), [self.again(each) for each in x.unbind(1)]


@eager_fronts
def test_counts_that_need_a_pass_which_leaves_no_trace(kind):
    net, parts = Selects(), of_lengths(4, 2, 5)
    reference = copy.deepcopy(net)
    front = Front(kind, net, {name: am.Term(name, am.losses.L2()) for name in ("chosen", "again")})
    torch.manual_seed(1)
    found = accumulated(front, parts), torch.rand(3)
    torch.manual_seed(1)
    chosen, again = zip(*(reference(part["x"]) for part in parts), strict=True)
    calls = [torch.cat([each[t] for each in again if t < len(each)]) for t in range(5)]
    expected = torch.cat(chosen).square().mean() + sum(each.square().mean() for each in calls) / 5
    torch.testing.assert_close(found, (expected, torch.rand(3)))
    torch.testing.assert_close(dict(net.named_buffers()), dict(reference.named_buffers()))
    assert net.calls == 3


@eager_fronts
def test_counts_that_are_random_never_stop_a_run(kind):
    class Random(nn.Sequential):
        def forward(self, x):
            self[0](x[torch.rand(x.shape[:2]) < 0.7])
            return self[1](x) if torch.rand(()) < 0.5 else x

    net = Random(nn.Linear(WIDTH, 2), nn.Linear(WIDTH, 2))
    own = {
        "rows": am.Term("0", am.losses.L2()),
        "drop": am.Term("1", am.losses.L2(), optional=True),
    }
    front = Front(kind, net, own)
    totals = torch.stack([accumulated(front, of_lengths(4, 4, 6)) for _ in range(20)])
    rows = torch.randn(4000, WIDTH)
    expected = net[0](rows).square().mean() + net[1](rows).square().mean() / 2
    assert totals.mean().item() == pytest.approx(expected.item(), rel=0.25)


def test_where_the_batches_tell_there_is_no_further_pass():
    net, calls = Embedded(), []
    ids = [torch.randint(9, shape) for shape in ((2, 3), (1, 8), (4, 2))]
    parts = [{"input_ids": each, "attention_mask": each != each[0, 0]} for each in ids]
    net.embed.register_forward_hook(lambda *_: calls.append(1))
    model = am.WithAuxLosses(net, {"t": am.Term("embed", am.losses.L2())})
    model.begin_step(parts)
    for part in parts:
        model(**part)
    assert len(calls) == 3


def test_in_evaluation_a_reference_pass_without_gradients_is_left_out():
    aux = am.attach(net := Net(), {"t": am.Term("embed", am.losses.L2())})
    x = data()["x"]
    with torch.no_grad(), aux.collect() as losses:
        net(x)
        with torch.set_grad_enabled(False):
            net(5 * x)
    torch.testing.assert_close(losses.total, net.embed(x).square().mean())
