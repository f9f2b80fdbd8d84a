import copy
import gc
import io
import itertools
import linecache
import sys
import threading
import weakref

import pytest
import torch
from support.helpers import Net, assert_same_gradients, batch, by_hand, in_thread, leaves_no_trace
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

import accessmix as am


def test_values_equal_the_model_written_by_hand():
    model = Net()
    out, expected = by_hand(model, batch())
    with leaves_no_trace(model), am.capture(model, list(expected)) as run:
        assert_close(model(batch()), out)
    assert list(run) == list(expected)
    assert_close(dict(run), expected)
    assert run["blocks.1:output"] is run["blocks.1"]
    assert_close(run.stack("blocks.*"), torch.stack([expected[f"blocks.{i}"] for i in range(3)]))
    assert_close(run.stack("blocks.{2,0}")[0], expected["blocks.2"])
    assert len(run.stack(nn.ReLU)) == 3


def test_reading_explains_itself():
    model = Net()
    with am.capture(model, "blocks.*", "head") as run:
        model(batch(0))
        model(batch(1))
    assert_close(run.stack("head"), torch.stack([model(batch(0)), model(batch(1))]))
    assert "'head'      float32[4, 2, 3], 2 calls" in repr(run)
    assert "head" in run
    assert run.get("embed") is None
    with pytest.raises(am.AccessError, match=r"'head' fired 2 times.*calls"):
        run["head"]
    with pytest.raises(am.AccessError, match="fired 2 times"):
        run.stack("blocks.*")
    with pytest.raises(KeyError, match="Nearest: 'head'"):
        run["haed"]
    with pytest.raises(am.AccessError, match="grad=True"):
        _ = run.grad


class Takes(nn.Module):
    def forward(self, flag, x=None, *rest, mask=None, **more):
        return x


@pytest.mark.parametrize("by_keyword", [False, True])
def test_inputs_have_their_names_however_they_are_passed(by_keyword):
    model, x, mask, extra = Takes(), torch.tensor(1), torch.tensor(2), torch.tensor(3)
    with am.capture(model, ":input", ":input.*") as run:
        if by_keyword:
            model(self_made=extra, mask=mask, x=x, flag=True)
        else:
            model(True, x, self_made=extra, mask=mask)
    assert dict(run) == {":input": 1, ":input.x": 1, ":input.mask": 2, ":input.self_made": 3}


def test_a_module_at_two_paths_is_one_site():
    shared = nn.Linear(2, 2)
    model = nn.Sequential(nn.Sequential(shared), shared)
    x = torch.ones(2)
    with am.capture(model, nn.Linear, "1") as run, am.capture(model, "1") as second:
        model(x)
    assert list(run) == ["0.0"]
    for calls in (run.calls("0.0"), run.calls("1"), second.calls("1")):
        assert_close(calls, [shared(x), shared(shared(x))])


def test_without_a_copy():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True))
    with am.capture(model, "*", copy=False) as run:
        out = model(torch.ones(2))
    assert run["1"] is out
    with pytest.raises(am.AccessError, match="'0' was changed in place"):
        run["0"]
    with torch.inference_mode(), am.capture(model, "0", copy=False) as run:
        model(torch.ones(2))
    assert_close(run["0"], model[0](torch.ones(2)))


@pytest.mark.parametrize("copy", [True, False])
def test_reduce_pins_no_larger_storage(copy):
    model = Net()
    with am.capture(model, "blocks.0.up", reduce=lambda h: h[0, 0], detach=True, copy=copy) as run:
        model(batch())
    kept = run["blocks.0.up"]
    assert_close(kept, by_hand(model, batch())[1]["blocks.0.up"][0, 0])
    assert kept.untyped_storage().nbytes() == kept.nbytes
    assert not kept.requires_grad


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_reduce_that_saves_tensors_and_draws_numbers_is_safe_to_train_on(reentrant):
    model = Net(reentrant=reentrant)
    reference = copy.deepcopy(model)

    def reduce(h):
        return (h * torch.rand(())).square().sum()

    torch.manual_seed(1)
    with am.capture(model, "blocks.1.up", reduce=reduce) as run:
        model(batch())
    run["blocks.1.up"].backward()
    torch.manual_seed(1)
    reduce(by_hand(reference, batch())[1]["blocks.1.up"]).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ("layers", r"ModuleList only holds.*'layers\.\*'"),
        ("layers.0.self_attn.out_proj", "Select 'layers.0.self_attn'"),
        ("layers.0:input.scr", "Nearest: 'layers.0:input.src'"),
        ("layers.0:output.logits", "had no tensor there"),
    ],
)
def test_a_site_that_never_fires(site, message):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 1)
    with leaves_no_trace(model), pytest.raises(am.AccessError, match=message):
        with am.capture(model, "layers.0", site):
            model(batch())
    with am.capture(model, site, strict=False) as run:
        model(batch())
    assert len(run) == 0


def test_a_mistyped_registered_name():
    model = Net()
    with pytest.raises(am.AccessError, match=r"Nearest: 'blocks.0/hidden'"):
        with am.capture(model, "blocks.0/hiden"):
            model(batch())


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_the_pass_leaves_no_trace(error):
    def fail(tensor):
        raise error

    model = Net()
    with leaves_no_trace(model), pytest.raises(error):
        with am.capture(model, "**", "**/*", grad=True), am.edit(model, {"blocks.1": fail}):
            model(batch())


def test_an_interrupt_at_any_line_of_opening_leaves_no_trace():
    model = Net(1)
    for line in itertools.count():
        scope, lines = am.capture(model, "blocks.0", "**/hidden", strict=False), itertools.count()

        def interrupt(frame, event, _, line=line, lines=lines):
            if frame.f_code.co_name in ("connect", "add_routes", "attach", "acquire"):
                # A trace function, unlike a signal, could strike between a block and its exit.
                text = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
                if event == "line" and "with lock" not in text and next(lines) == line:
                    raise KeyboardInterrupt
                return interrupt

        with leaves_no_trace(model):
            sys.settrace(interrupt)
            try:
                scope.open()
            except KeyboardInterrupt:
                continue
            finally:
                sys.settrace(None)
            scope.close()
        break
    assert line > 20


def test_scopes_close_in_any_order_and_from_any_thread():
    model = Net()
    with leaves_no_trace(model):
        first, second = am.capture(model, "head").open(), am.capture(model, "head").open()
        with pytest.raises(am.AccessError, match="open already"):
            first.open()
        model(batch())
        first.close()
        model(batch())
        in_thread(second.close)
        model(batch())
        second.close()
    assert (len(first.calls("head")), len(second.calls("head"))) == (1, 2)


def test_threads_on_one_model_see_their_own_passes():
    model = Net()
    together, results = threading.Barrier(4), {}

    def work(seed):
        for _ in range(30):
            with (
                am.capture(model, "**/hidden") as run,
                am.edit(model, {"embed": lambda h: h * seed}),
            ):
                together.wait()
                model(batch(seed))
            results[seed] = dict(run)

    with leaves_no_trace(model):
        threads = [threading.Thread(target=work, args=(seed,), daemon=True) for seed in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    for seed in range(4):
        expected = by_hand(model, batch(seed), {"embed": lambda h, seed=seed: h * seed})[1]
        assert_close(results[seed], {s: t for s, t in expected.items() if "/" in s})


def test_copies_made_inside_a_scope_are_clean():
    model = Net()
    attributes = [set(vars(module)) for module in model.modules()]
    with am.capture(model, "**", "**/*") as run, am.edit(model, {"head": torch.zeros_like}):
        file = io.BytesIO()
        torch.save(model, file)
        file.seek(0)
        ema = torch.optim.swa_utils.AveragedModel(model)
        ema.update_parameters(model)
        for twin in (copy.deepcopy(model), ema.module, torch.load(file, weights_only=False)):
            assert [set(vars(module)) for module in twin.modules()] == attributes
            assert_close(twin(batch()), by_hand(model, batch())[0])
        assert not model(batch()).any()
    assert len(run.calls("head")) == 1


def test_a_module_that_copies_itself_is_not_tied_to_the_original():
    model = nn.Sequential(weight_norm(nn.Linear(2, 2)))
    with am.capture(model, "0") as run:
        twin = copy.deepcopy(model)
        twin[0].bias.data += 1
        assert_close(twin(torch.ones(2)), model(torch.ones(2)) + 1)
    with am.capture(twin, "0") as second:
        twin(torch.ones(2))
    assert_close(second["0"], run["0"] + 1)


@pytest.fixture
def no_garbage_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_garbage_collector")
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("options", [{}, {"grad": True}, {"stop": True}])
def test_dropping_a_capture_frees_its_tensors(reentrant, options):
    model = Net(reentrant=reentrant)
    with am.capture(model, "blocks.1.up", **options) as run:
        out = model(batch())  # noqa: F841 - the graph stays alive.
    kept = weakref.ref(run["blocks.1.up"])
    del run
    assert kept() is None


def test_memory_is_flat_over_ten_thousand_steps():
    model = Net(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    x = batch()

    def objects_after(steps):
        for _ in range(steps):
            with am.capture(model, "blocks.0", "**/hidden", grad=True) as run:
                model(x)
            optimizer.zero_grad()
            run.stack().square().mean().backward()
            optimizer.step()
        gc.collect()
        return len(gc.get_objects()), sys.getallocatedblocks()

    before, after = objects_after(100), objects_after(10_000)
    assert after[0] - before[0] < 200
    assert after[1] - before[1] < 2000


class Swallows(Net):
    def forward(self, x):
        try:
            return super().forward(x)
        except Exception:
            return None


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    ("selector", "last"),
    [
        ("blocks.1.up", "blocks.1.up"),
        ("blocks.{0,1}/*", "blocks.1/hidden"),
        ("blocks.1.**", "blocks.1"),
    ],
)
def test_stop_skips_later_layers(selector, last, reentrant):
    model = Swallows(reentrant=reentrant)
    reference = copy.deepcopy(model)
    model.blocks[2].register_forward_pre_hook(lambda *_: pytest.fail("a later layer ran"))
    with leaves_no_trace(model), am.capture(model, selector, stop=True) as run:
        model(batch())
        pytest.fail("the block went on")
    run[last].sum().backward()
    by_hand(reference, batch())[1][last].sum().backward()
    assert_same_gradients(model, reference)


def test_stop_needs_a_with_statement():
    with pytest.raises(am.AccessError, match="`with`"):
        am.capture(Net(), "head", stop=True).open()


def test_with_captures_returns_the_sites():
    net = Net()
    model = am.WithCaptures(net, "blocks.0/hidden", "embed")
    out, expected = by_hand(net, batch())
    with leaves_no_trace(net), am.paused():
        assert_close(model(batch()), (out, {s: expected[s] for s in ("embed", "blocks.0/hidden")}))
    shared = nn.ReLU()
    with pytest.raises(am.AccessError, match="'0' fired more than once"):
        am.WithCaptures(nn.Sequential(shared, shared), "0")(batch())
