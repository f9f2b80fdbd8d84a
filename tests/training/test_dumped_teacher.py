"""A teacher on disk gives what the live one gives on each document alone."""

import pickle
import shutil

import pytest
import torch
import torch.distributed as dist
from support.helpers import ROOT
from support.ranks import on_ranks
from support.vocabulary import (
    WIDTH,
    assert_same_gradients,
    distilled,
    documents,
    language_model,
    never_whole,
    packed,
    padded,
    with_twin,
)
from torch.testing import assert_close

import accessmix as am
from accessmix.losses import Hint, SoftTargets

ROWS = documents()
LOADER = [padded(ROWS[:2], "left"), packed(ROWS[2:])]


def dump(teacher, folder, *sites, loader=LOADER, **options):
    return am.dump_teacher(teacher, loader, folder, *sites, progress=False, **options)


def total_of(model, teacher, batch, loss=None, site="", own_site=""):
    term = am.Term(own_site, loss or SoftTargets(), inputs=[{"teacher": site}])
    wrapper = am.WithAuxLosses(model, {"term": term}, teacher=teacher)
    return wrapper(**batch, logits_to_keep=1)[1].total


@pytest.mark.parametrize("layout", [padded, packed])
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "phi", "cohere"])
def test_exact_logits_in_another_order_and_layout(family, layout, tmp_path):
    (model, twin), teacher = with_twin(language_model()), language_model(family, seed=1)
    dump(teacher, tmp_path)
    assert teacher.training
    with never_whole():
        value = total_of(model, {"dump": str(tmp_path)}, layout(ROWS[::-1]), site="lm_head")
        value.backward()
    expected = distilled(twin, teacher.eval(), padded())
    expected.backward()
    assert_close(value, expected, rtol=1e-4, atol=0)
    assert_same_gradients(model, twin, 1e-3)


@pytest.mark.parametrize("classes", [4099, 152_000])
@pytest.mark.parametrize("options", [{"top_k": 64}, {"top_k": 9, "divergence": "jsd"}], ids=str)
def test_the_top_classes(options, classes, tmp_path):
    rows = ROWS if classes < 5000 else ROWS[2:3]
    model, twin = with_twin(language_model(classes=classes))
    teacher = language_model(seed=1, classes=classes)
    stored = dump(teacher, tmp_path, loader=[padded(rows)], top_k=64, temperature=2)
    value = total_of(model, stored, padded(rows), SoftTargets(2.0, **options))
    expected = distilled(twin, teacher, padded(rows), temperature=2.0, **options)
    for each in (value, expected):
        each.backward()
    assert_close(value, expected, rtol=1e-4, atol=0)
    assert_same_gradients(model, twin, 1e-3)


def test_64_classes_take_at_most_400_bytes_a_token(tmp_path):
    dump(language_model(), tmp_path, loader=[padded(documents([128] * 4))], top_k=64)
    assert sum(each.stat().st_size for each in tmp_path.rglob("*") if each.is_file()) <= 400 * 512


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (SoftTargets(), r"Write SoftTargets\(2, top_k=8\)"),
        (SoftTargets(2.0, top_k=9), r"Write SoftTargets\(2, top_k=8\)"),
        (SoftTargets(2.0, top_k=8, classes=4000), "Pass classes=4000 to dump_teacher"),
        (Hint(), "holds only its top 8 classes"),
        (lambda student, teacher: student.sum(), "holds only its top 8 classes"),
    ],
)
def test_the_top_classes_serve_nothing_else(loss, message, tmp_path):
    stored = dump(language_model(), tmp_path, top_k=8, temperature=2)
    with pytest.raises(am.AccessError, match=message):
        total_of(language_model(), stored, padded(), loss)


@pytest.mark.parametrize("site", ["**.-1/hidden_states", "model.layers.1/hidden_states"])
def test_hidden_states(site, tmp_path):
    model, teacher, batch = language_model(), language_model(seed=1), padded(ROWS[1:])
    stored = pickle.loads(pickle.dumps(dump(teacher, tmp_path, "**.-1/hidden_states", "")))
    with am.capture(teacher, "model.layers.1") as theirs, am.capture(model, "model.norm") as ours:
        teacher(**batch), model(**batch)
    errors = (ours["model.norm"] - theirs["model.layers.1"])[batch["attention_mask"] != 0]
    assert errors.shape[1] == WIDTH
    value = total_of(model, stored, batch, Hint(), site, "model.norm")
    assert_close(value, errors.square().mean(), rtol=1e-4, atol=0)


def test_a_dump_among_several_teachers(tmp_path):
    model, teacher = language_model(), language_model(seed=1)
    teachers = {"big": dump(teacher, tmp_path), "small": language_model(seed=2)}
    value = total_of(model, teachers, padded(), site="big")
    assert_close(value, distilled(model, teacher, padded()), rtol=1e-4, atol=0)


def test_a_dump_goes_on_after_an_error(tmp_path):
    model, teacher = language_model(), language_model(seed=1)

    def failing():
        yield LOADER[0]
        raise OSError("The data is gone.")

    with pytest.raises(OSError, match="gone"):
        dump(teacher, tmp_path, loader=failing())
    with pytest.raises(am.AccessError, match="resume"):
        total_of(model, am.Teacher(dump=tmp_path), padded())
    with pytest.raises(am.AccessError, match="differs in its output layer"):
        dump(model, tmp_path)
    with pytest.raises(am.AccessError, match="differs in its top_k"):
        dump(teacher, tmp_path, top_k=4)
    value = total_of(model, dump(teacher, tmp_path), padded())
    assert_close(value, distilled(model, teacher, padded()), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("batch", "site", "message"),
    [
        (padded([ROWS[0][:-1]]), "", "lacks a document of 89 tokens"),
        (padded() | {"pixel_values": torch.ones(1)}, "", "is given 'pixel_values' too"),
        (padded(), "model.norm", "has no site 'model.norm'"),
    ],
)
def test_what_the_dump_lacks_is_refused(batch, site, message, tmp_path):
    with pytest.raises(am.AccessError, match=message):
        total_of(language_model(), dump(language_model(), tmp_path), batch, site=site)


@pytest.mark.parametrize(
    ("sites", "options", "message"),
    [
        (["model.layers.0.self_attn@attention"], {}, "one row for each token"),
        (["model.norm"], {"top_k": 4}, "top_k is for the logits"),
        ([], {"temperature": 2}, "temperature and classes are for top_k"),
        ([], {"loader": [padded() | {"inputs_embeds": torch.ones(1)}]}, "'inputs_embeds' too"),
    ],
)
def test_what_cannot_be_dumped_is_refused(sites, options, message, tmp_path):
    with pytest.raises(am.AccessError, match=message):
        dump(language_model(), tmp_path, *sites, **options)


def test_whoever_can_read_one_file_can_read_all(tmp_path):
    dump(language_model(), tmp_path)
    assert len({each.stat().st_mode for each in tmp_path.rglob("*.safetensors")}) == 1


def test_a_damaged_output_layer_is_refused(tmp_path):
    stored, path = dump(language_model(), tmp_path), tmp_path / "teacher.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(am.AccessError, match="is damaged"):
        total_of(language_model(), stored, padded())


@on_ranks(2)
def test_each_rank_reads_what_the_other_has_dumped(tmp_path):
    model, teacher, rank = language_model(), language_model(seed=1), dist.get_rank()
    stored = dump(teacher, tmp_path / "teacher", loader=[padded(ROWS[rank::2])])
    batch = padded(ROWS[1 - rank :: 2])
    assert_close(
        total_of(model, stored, batch), distilled(model, teacher, batch), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("kind", ["exact", "top"])
def test_a_stored_teacher_of_format_1_opens(kind, tmp_path):
    """It is a tiny Gemma 2, and `logits.pt` has its logits for the first of its documents."""
    folder = shutil.copytree(ROOT / "tests/stored/teacher_v1" / kind, tmp_path / kind)
    table = torch.load(ROOT / "tests/stored/teacher_v1/logits.pt")
    model, ids = language_model(classes=11), torch.tensor([[1, 2, 3]])
    loss = SoftTargets(top_k=3)
    value = total_of(model, am.Teacher(dump=folder), {"input_ids": ids}, loss)
    assert_close(value, loss(model(ids).logits, table))
