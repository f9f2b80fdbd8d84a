"""`mask`, `keep`, `dtype`, `stop`, `metadata` and `reduce`, for dumps that are trained on."""

import functools
import math

import pytest
import torch
from omegaconf import OmegaConf
from support.helpers import Calls, leaves_no_trace, skip_on_old_torch
from support.small_models import gpt2
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import accessmix as am

dump_batches = functools.partial(am.dump_batches, progress=False)
TEXTS = [torch.tensor(ids) for ids in ([5, 9, 2], [3], [7, 7, 1, 4, 8], [2, 6], [9, 1, 1, 3])]
SITE = "transformer.h.1"
MASK = torch.tensor([[1, 1, 0], [1, 0, 0]])


def padded(label="label"):
    for first in (0, 3):
        ids = pad_sequence(TEXTS[first : first + 3], batch_first=True)
        labels = torch.arange(first, first + len(ids))
        yield {"input_ids": ids, "attention_mask": (ids > 0).long(), label: labels}


def masked(folder, function, **options):
    """Dumps what `function` makes of a tensor of the shape [2, 3, 4]."""
    batch = {"value": torch.arange(24.0).view(2, 3, 4), "mask": MASK, **options.pop("more", {})}
    return dump_batches(Calls(function), [batch], folder, "", **{"mask": "mask", **options})


@pytest.mark.parametrize(("stop", "label"), [(False, "label"), (True, "label"), (False, "labels")])
def test_a_row_for_each_real_token(tmp_path, stop, label):
    model = gpt2()
    alone = [model(text[None], output_hidden_states=True).hidden_states[2][0] for text in TEXTS]
    sites = (SITE, ":input.input_ids", "transformer.wpe")
    options = {"mask": "attention_mask", "keep": [label, "input_ids"], "stop": stop}
    with leaves_no_trace(model):
        acts = dump_batches(model, padded(label), tmp_path, *sites, **options)
    (rows,) = acts.batches(size=100)
    expected = {
        SITE: torch.cat(alone),
        "transformer.wpe": torch.cat([model.transformer.wpe.weight[: len(t)] for t in TEXTS]),
        ":input.input_ids": torch.cat(TEXTS),
        ":batch.input_ids": torch.cat(TEXTS),
        f":batch.{label}": torch.cat([torch.full_like(t, n) for n, t in enumerate(TEXTS)]),
    }
    assert_close(rows, expected)
    assert list(next(iter(acts.batches("**.h.*", ":batch.l*", size=1)))) == [
        SITE,
        f":batch.{label}",
    ]


def test_a_mask_that_is_a_function_picks_the_last_token(tmp_path):
    def last(batch):
        mask = batch["attention_mask"]
        return mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))

    acts = dump_batches(gpt2(), padded(), tmp_path, ":input.input_ids", mask=last, keep="label")
    assert acts.cat(":input.input_ids", 0).tolist() == [text[-1] for text in TEXTS]
    assert acts.cat(":batch.label", 0).tolist() == [0, 1, 2, 3, 4]


def test_flat_tokens_and_a_reduce_are_masked(tmp_path):
    expected = torch.arange(24.0).view(6, 4)[[0, 1, 3]]
    assert_close(masked(tmp_path / "a", lambda x: x.flatten(0, 1))[""], expected)
    acts = masked(tmp_path / "b", lambda x: x.transpose(0, 1), reduce=lambda x: x.transpose(0, 1))
    assert_close(acts[""], expected)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x.transpose(0, 1), {}, r"\[3, 2, 4\].*mask of shape \[2, 3\]"),
        (lambda x: x.mean(1), {}, "another folder without mask"),
        (torch.neg, {"mask": lambda b: (b["mask"] - 1) * 1e9}, "0 or false at padding"),
        (torch.neg, {"mask": lambda b: b["mask"] / 2}, "0 or false at padding"),
        (torch.neg, {"mask": MASK}, "mask must be a key"),
        (torch.neg, {"keep": ["lable"]}, "keep names 'lable'.*'value', 'mask'"),
        (torch.neg, {"keep": "y", "more": {"y": ["a", "b"]}}, "holds only tensors"),
        (torch.neg, {"keep": "y", "more": {"y": torch.ones(5)}}, "one for each example"),
        (torch.neg, {"dtype": torch.int8}, "floating-point"),
        (torch.neg, {"dtype": "flaot16"}, "floating-point"),
        (torch.neg, {"metadata": {"a": torch.ones(1)}}, "JSON.*Tensor"),
        (torch.neg, {"maks": "mask"}, "Nearest: 'mask'"),
    ],
)
def test_what_would_be_wrong_is_refused_and_leaves_the_folder_usable(
    tmp_path, function, options, message
):
    with pytest.raises(am.AccessError, match=message):
        masked(tmp_path, function, **options)
    assert len(masked(tmp_path, torch.neg)[""]) == 3


@pytest.mark.parametrize("examples", [3, 4], ids=["longer than many", "as long as many"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_own_layouts_and_padding_mask(tmp_path, batch_first, examples):
    model = nn.TransformerEncoderLayer(8, 4, 16, batch_first=batch_first).eval()
    texts = [torch.randn(length, 8) for length in (4, 1, 3, 2)[:examples]]
    padding = pad_sequence([torch.zeros(len(t)) for t in texts], True, 1).bool()
    batch = {"src": pad_sequence(texts, batch_first), "src_key_padding_mask": padding}
    weights = "self_attn@attention/weights"
    acts = dump_batches(model, [batch], tmp_path, "", weights, mask="src_key_padding_mask")
    assert_close(acts[""], torch.cat([model(text) for text in texts]))
    normed = model.self_attn(*[texts[2]] * 3, average_attn_weights=False)[1]
    assert_close(acts[weights][5:8, :, :3], normed.transpose(0, 1))


class Pools(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.pooler, self.lstm = nn.Embedding(9, 4), nn.Linear(4, 4), nn.LSTM(4, 5)
        self.between, self.maps = nn.Identity(), nn.Conv1d(4, 4, 1)

    def forward(self, ids):
        hidden = self.embed(ids)
        self.between(self.lstm(hidden.transpose(0, 1))[0])
        return self.pooler(hidden.mean(1)), self.maps(hidden.mT)


@pytest.mark.parametrize(
    ("site", "reduce", "examples"),
    [
        ("pooler", None, 2),
        ("embed", lambda t: t.mean(1), 2),
        ("maps", None, 2),
        ("between", None, 4),
        ("lstm", lambda t: t.half(), 4),
    ],
)
def test_sizes_that_are_equal_by_chance_are_refused(tmp_path, site, reduce, examples):
    batch = {"ids": torch.randint(9, (examples, 4)), "mask": torch.ones(examples, 4).tril()}
    with pytest.raises(am.AccessError, match=r"mask of shape \[\d, 4\]"):
        dump_batches(Pools(), [batch], tmp_path, site, mask="mask", reduce=reduce)


def test_an_earlier_batch_tells_where_the_tokens_are(tmp_path):
    model = Pools()
    batches = [{"ids": torch.randint(9, (4, n)), "mask": torch.ones(4, n).tril()} for n in (3, 4)]
    options = {"mask": "mask", "reduce": {"embed": lambda t: t.norm(dim=-1)}}
    acts = dump_batches(model, batches, tmp_path, "between", "embed", **options)
    hidden, real = model.embed(batches[1]["ids"]), batches[1]["mask"].bool()
    assert_close(acts.calls("embed")[1], hidden.norm(dim=-1)[real])
    states = model.lstm(hidden.transpose(0, 1))[0].transpose(0, 1)
    assert_close(acts.calls("between")[1], states[real])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.head = nn.MultiheadAttention(8, 2), nn.Linear(8, 2)

    def forward(self, x, padding_mask):
        out, _ = self.attention(x, x, x, key_padding_mask=padding_mask)
        return self.head(out.flatten(0, 1))


def tagged(examples):
    padding = torch.ones(examples, 4).triu(1).bool()
    tags = torch.arange(4 * examples).view(4, examples)
    return {"x": torch.randn(4, examples, 8), "padding_mask": padding, "tags": tags}


def dump_tagger(folder, batches, site, **options):
    options = {"mask": lambda batch: ~batch["padding_mask"], **options}
    forward = lambda model, batch: model(batch["x"], batch["padding_mask"])  # noqa: E731
    torch.manual_seed(0)
    return dump_batches(Tagger(), batches, folder, site, forward=forward, **options)


@pytest.mark.parametrize(
    ("site", "examples", "options", "message"),
    [
        ("attention:output.1", 4, {}, "two ways"),
        ("attention", 4, {"keep": "tags"}, "time first or second"),
        ("head", 3, {}, "another order"),
        ("attention", 3, {"mask": "padding_mask"}, "other tokens"),
    ],
)
def test_what_a_time_first_model_leaves_open_is_refused(tmp_path, site, examples, options, message):
    with pytest.raises(am.AccessError, match=message):
        dump_tagger(tmp_path, [tagged(examples)], site, **options)


def test_a_resume_knows_what_the_first_batch_settled(tmp_path):
    batches, site = [tagged(3), tagged(4), tagged(4)], "attention:output.1"
    dump_tagger(tmp_path, batches[:2], site, keep="tags")
    acts = dump_tagger(tmp_path, batches, site, keep="tags", resume=True)
    torch.manual_seed(0)
    x, padding, tags = batches[2].values()
    weights = Tagger().attention(x, x, x, key_padding_mask=padding)[1]
    assert_close(acts.calls(site)[2], weights[~padding])
    assert_close(acts.calls(":batch.tags")[2], tags.T[~padding])


def test_attention_weights_with_and_without_their_heads(tmp_path):
    model, batch = gpt2(), next(padded())
    model.set_attn_implementation("eager")
    weights, real = (
        model(**{**batch, "label": None}, output_attentions=True).attentions[0],
        batch["attention_mask"] > 0,
    )
    sites = ["transformer.h.0.attn:output.1", "**.0.attn/attentions"]
    options = {"mask": "attention_mask", "reduce": {sites[1]: lambda t: t.mean(1)}}
    by_head, mean = dump_batches(model, [batch], tmp_path, sites, **options).values()
    assert_close((by_head, mean), (weights.transpose(1, 2)[real], weights.mean(1)[real]))


def test_a_vector_of_labels_that_is_as_long_as_a_batch_by_chance(tmp_path):
    y = torch.tensor([[1, 2], [3, 4]])
    batches = [{"value": torch.ones(2, n), "mask": MASK[:, :n], "y": y} for n in (3, 2)]
    acts = dump_batches(Calls(torch.neg), batches, tmp_path, "", mask="mask", keep="y")
    assert_close(acts.calls(":batch.y"), [y[[0, 0, 1]]] * 2)


def test_kept_items_of_a_tuple_are_as_the_loader_gave_them(tmp_path):
    x, y = torch.full((2, 3), -1.0), torch.tensor([0.1, 1e6])
    model = nn.ReLU(inplace=True)
    acts = dump_batches(model, [(x.clone(), y)], tmp_path, "", keep=[0, 1], dtype=torch.float16)
    expected = {"": torch.zeros(2, 3).half(), ":batch.0": x, ":batch.1": y}
    assert_close(dict(acts), expected, rtol=0, atol=0)


def test_a_forward_that_takes_any_keyword_gets_the_mask(tmp_path):
    class Wrapper(nn.Module):
        def forward(self, **inputs):
            return inputs["value"] * inputs.get("mask", torch.ones(1)).sum()

    batch = {"value": torch.ones(2, 3), "mask": MASK}
    assert dump_batches(Wrapper(), [batch], tmp_path, "", mask="mask")[""].tolist() == [3] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, "float16", torch.float8_e4m3fn, torch.float64])
def test_dtype_casts_floats_alone(tmp_path, dtype):
    model, ids = nn.Embedding(70002, 2), torch.tensor([70001, 2049])
    with am.dump(model, tmp_path, ":input", "", dtype=dtype):
        out = model(ids)
    cast = out.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    assert_close(dict(am.load(tmp_path)), {":input": ids, "": cast}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (torch.float16, [1, -7e4]),
        (torch.float16, [math.nan, math.inf, 7e4]),
        (torch.float8_e4m3fn, [500.0]),
        (torch.float8_e4m3fn, [math.inf]),
    ],
)
def test_a_cast_that_overflows_is_refused(tmp_path, dtype, values):
    with pytest.raises(am.AccessError, match=f"{dtype} ends at"):
        dump_batches(nn.Identity(), [torch.tensor(values)], tmp_path, "", dtype=dtype)


def test_padding_and_infinities_are_no_overflow(tmp_path):
    value = torch.tensor([[1, -math.inf, 1e9], [math.nan, 1e9, 1e9]])
    acts = masked(tmp_path, lambda _: value, dtype=torch.float16)
    assert_close(acts[""], torch.tensor([1, -math.inf, math.nan]).half(), equal_nan=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_stop_ends_every_batch_after_its_last_site(tmp_path, compiled):
    skip_on_old_torch(compiled)
    torch.compiler.reset()
    blocks = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model, batches, late = nn.Sequential(blocks, nn.Tanh()), list(torch.randn(3, 4, 2)), []
    if not compiled:
        model[1].register_forward_pre_hook(lambda *_: late.append(1))
    run = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    acts = dump_batches(run, batches, tmp_path, "0.*", stop=True, mask=lambda x: x[:, 0] > 0)
    assert not late
    assert_close(acts.calls("0.0"), [blocks[0](x[x[:, 0] > 0]) for x in batches])
    assert_close(acts.calls("0.1"), [blocks(x[x[:, 0] > 0]) for x in batches])
    with am.capture(model, "1") as after:  # No stop is left waiting.
        model(batches[0])
    assert list(after) == ["1"]


def test_a_reduce_for_one_site_that_returns_several_tensors(tmp_path):
    model = gpt2()
    reduce = {"lm_head": lambda logits: logits.topk(2)}
    options = {"mask": "attention_mask", "reduce": reduce, "dtype": torch.float64}
    acts = dump_batches(model, padded(), tmp_path, SITE, "lm_head", **options)
    top = torch.cat([model(text[None]).logits[0] for text in TEXTS]).topk(2)
    values, indices = acts.cat("lm_head", 0)
    assert_close((values.float(), indices), tuple(top))
    (rows,) = acts.batches("lm_head", SITE, size=100)
    assert list(rows) == ["lm_head#values", "lm_head#indices", SITE]
    assert_close(acts.dataset("lm_head#indices")[3], top.indices[3])
    with pytest.raises(am.AccessError, match="Choose one of 'lm_head#values'"):
        acts.dataset("lm_head")


def test_ids_in_a_field_are_not_rounded(tmp_path):
    ids, reduce = torch.tensor([2049]), lambda t: {"cast": t.half(), "sum": t.sum()}
    acts = dump_batches(nn.Identity(), [ids], tmp_path, "", reduce=reduce)
    assert_close(acts[""], {"cast": ids, "sum": ids[0]})


def test_metadata(tmp_path):
    def write(metadata):
        options = {"metadata": metadata, "append": True}
        return dump_batches(nn.Identity(), [torch.ones(1)], tmp_path, "", **options)

    assert write(None).metadata == {}
    write(OmegaConf.create({"model": "é", "of": {"name": "${model}", "layers": [1, 2]}}))
    acts = write({"model": "é", "split": ("a", None)})
    acts.metadata["of"].clear()
    expected = {"model": "é", "of": {"name": "é", "layers": [1, 2]}, "split": ["a", None]}
    assert acts.metadata == expected
    with pytest.raises(am.AccessError, match="both 'é' and 'other' for 'model'"):
        write({"model": "other"})
    assert len(am.load(tmp_path).calls("")) == 3


def test_the_scope_points_to_dump_batches(tmp_path):
    with pytest.raises(am.AccessError, match=r"mask needs.*dump_batches"):
        am.dump(nn.Identity(), tmp_path, "", mask="attention_mask")
