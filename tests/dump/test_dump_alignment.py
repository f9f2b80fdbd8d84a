"""Whatever interrupts a pass, each site of a dump holds the same passes."""

import contextlib
import itertools
import sys
import warnings

import pytest
import torch
from support.helpers import skip_on_old_torch
from torch import nn

import accessmix as am


class Trap(nn.Module):
    """Raises when it is given the value 1."""

    def __init__(self, error=ValueError):
        super().__init__()
        self.error = error

    def forward(self, x):
        if x.flatten()[0] == 1:
            raise self.error
        return x


def three(error=ValueError):
    return nn.Sequential(nn.Identity(), Trap(error), nn.Identity())


def run_batches(function, size=1):
    for value in range(3):
        with contextlib.suppress(ValueError, KeyboardInterrupt, SystemExit):
            function(torch.full((size,), float(value)))


def values(folder):
    loaded = am.load(folder, partial=folder.name == "b")
    return {site: [int(call.max()) for call in loaded.calls(site)] for site in loaded}


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("size", [1, 9 * 2**20], ids=["waiting", "already written"])
def test_an_interrupt_that_is_caught_inside_the_scope(tmp_path, error, size):
    model = three(error)
    with am.dump(model, tmp_path, "0", "2"):
        run_batches(model, size)
    assert values(tmp_path) == {"0": [0, 2], "2": [0, 2]}


@pytest.mark.parametrize("site", ["", ":input"])
@pytest.mark.parametrize("dump_is_inside", [False, True])
def test_an_error_from_a_tap_on_the_root(tmp_path, site, dump_is_inside):
    model = nn.Sequential(nn.Identity())
    scopes = [am.dump(model, tmp_path, ":input", "0", ""), am.capture(model, site, reduce=Trap())]
    with scopes[dump_is_inside], scopes[not dump_is_inside]:
        run_batches(model)
    assert values(tmp_path) == {":input": [0, 2], "0": [0, 2], "": [0, 2]}


@pytest.mark.parametrize(
    ("called", "sites"), [("0", ["0.0", "0.2"]), ("0.1", ["0.1:input", "0.1"])]
)
def test_a_submodule_that_the_user_calls(tmp_path, called, sites):
    model = nn.Sequential(three())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with am.dump(model, tmp_path, sites):
            run_batches(model.get_submodule(called))
    assert values(tmp_path) == {site: [0, 2] for site in sites}


def test_submodules_that_are_called_one_by_one(tmp_path):
    model = three()
    with am.dump(model, tmp_path / "forward", "*"):
        run_batches(model.forward)
    assert values(tmp_path / "forward") == {site: [0, 2] for site in "012"}
    with am.dump(model, tmp_path / "a", "*"):
        run_batches(lambda x: nn.Sequential.forward(model, x))
    with pytest.raises(am.AccessError, match="is not whole"):
        am.load(tmp_path / "a")

    batches = [torch.zeros(1), torch.ones(1)]
    with pytest.raises(ValueError, match=r"^$"):
        am.dump_batches(model, batches, tmp_path / "b", "*", forward=nn.Sequential.forward)
    assert values(tmp_path / "b") == {"0": [0], "1": [0], "2": [0]}


class Recursive(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.first, self.last = nn.Identity(), last

    def forward(self, x, again=True):
        x = self.first(x)
        if again:
            self(x + 10, again=False)
        return self.last(x)


def test_a_model_that_calls_itself(tmp_path):
    model = Recursive(Trap())
    with am.dump(model, tmp_path, "*"):
        run_batches(model)
    assert values(tmp_path) == {"first": [0, 10, 2, 12], "last": [10, 0, 12, 2]}


def test_a_compiled_model_that_calls_itself_is_compiled_once(tmp_path):
    skip_on_old_torch()
    torch.compiler.reset()
    model, graphs = Recursive(nn.Identity()), []
    step = torch.compile(
        lambda x: model(x), backend=lambda g, _: graphs.append(g) or g, fullgraph=True
    )
    with am.dump(model, tmp_path, "*"):
        run_batches(step)
    assert values(tmp_path) == {"first": [0, 10, 1, 11, 2, 12], "last": [10, 0, 11, 1, 12, 2]}
    assert len(graphs) == 1


def test_a_compiled_model_with_a_graph_break(tmp_path):
    torch.compiler.reset()
    model = three(KeyboardInterrupt)
    with am.dump(model, tmp_path, "0", "2"):
        run_batches(torch.compile(model, backend="eager"))
    assert values(tmp_path) == {"0": [0, 2], "2": [0, 2]}


def test_a_pass_that_is_stopped_on_purpose_is_kept(tmp_path):
    model = three()
    with am.dump(model, tmp_path, "*", strict=False):
        for value in range(3):
            with am.capture(model, "0", stop=True):
                model(torch.tensor(value))
    with am.capture(model, "0", stop=True), am.dump(model, tmp_path, "*", append=True):
        model(torch.tensor(3))
    assert values(tmp_path) == {"0": [0, 1, 2, 3]}


def test_an_error_that_the_model_handles_leaves_its_pass_whole(tmp_path):
    class Fallback(nn.Sequential):
        def forward(self, x):
            with contextlib.suppress(ValueError):
                self[0](x)
            return x

    model = Fallback(three())
    with am.dump(model, tmp_path, "0.0", ""):
        run_batches(model)
    assert values(tmp_path) == {"0.0": [0, 1, 2], "": [0, 1, 2]}


def interrupt_at_line(count, function, *arguments):
    """Raise KeyboardInterrupt before the line with that count. Returns whether it was reached."""
    lines = itertools.count()

    def tracer(frame, event, argument):
        if event == "line" and "accessmix" in frame.f_code.co_filename and next(lines) == count:
            raise KeyboardInterrupt
        return tracer

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        function(*arguments)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def test_an_interrupt_at_every_line_of_a_pass(tmp_path):
    model = nn.Sequential(nn.Identity(), nn.Sequential(nn.Identity()))
    completed = []
    with am.dump(model, tmp_path, ":input", "0", "1.0", "") as scope:
        for count in itertools.count():
            was_reached = interrupt_at_line(count, model, torch.tensor(2 * count))
            completed.append(int(model(torch.tensor(2 * count + 1))))
            if not was_reached:
                break
        scope.flush()
        first, *others = values(tmp_path).values()
    assert count > 100
    assert others == [first] * 3
    assert [value for value in first if value % 2] == completed


def test_a_close_that_was_interrupted_can_be_finished(tmp_path):
    model = nn.Sequential(nn.Identity())
    waits = []

    def interrupt_the_wait(frame, event, argument):
        if frame.f_code.co_name == "flush" and not waits:
            waits.append(frame)
            raise KeyboardInterrupt

    scope = am.dump(model, tmp_path, "0").open()
    model(torch.tensor(5))
    before = sys.gettrace()
    sys.settrace(interrupt_the_wait)
    try:
        with pytest.raises(KeyboardInterrupt):
            scope.close()
    finally:
        sys.settrace(before)
    scope.close()
    assert values(tmp_path) == {"0": [5]}
