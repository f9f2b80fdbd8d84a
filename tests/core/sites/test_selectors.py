import collections
import dataclasses
import fnmatch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.helpers import Net, batch, leaves_no_trace
from torch import nn
from torch.testing import assert_close

import accessmix as am

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def sites(model, *selectors, x=None):
    with am.capture(model, *selectors) as run:
        model(batch() if x is None else x)
    return list(run)


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("", [""]),
        ("blocks.1:output", ["blocks.1"]),
        ("blocks.*", ["blocks.0", "blocks.1", "blocks.2"]),
        ("blocks.{2, 0}", ["blocks.0", "blocks.2"]),
        ("blocks.0.{up,down}:input", ["blocks.0.up:input", "blocks.0.down:input"]),
        ("blocks.0.*o*", ["blocks.0.down"]),
        ("blocks.0.**", ["blocks.0.up", "blocks.0.act", "blocks.0.down", "blocks.0"]),
        ("**.act", ["blocks.0.act", "blocks.1.act", "blocks.2.act"]),
        ("**/hidden", ["blocks.0/hidden", "blocks.1/hidden", "blocks.2/hidden"]),
        ("blocks.1/*", ["blocks.1/hidden"]),
        ("blocks.1.**.<Linear>", ["blocks.1.up", "blocks.1.down"]),
        ("blocks.1.<Module>", ["blocks.1.up", "blocks.1.act", "blocks.1.down"]),
        ("<Linear>", ["embed", "head"]),
        (nn.ReLU, ["blocks.0.act", "blocks.1.act", "blocks.2.act"]),
        ("blocks.0:input.*", ["blocks.0:input.x"]),
        (["head", ("embed", "embed:output")], ["embed", "head"]),
    ],
)
def test_what_a_selector_yields(selector, expected):
    assert sites(Net(), selector) == expected


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("block.1", r"'block.1' matches no module.*Nearest: 'blocks.1'"),
        ("blocks.{1,7}", "'blocks.7' matches no module"),
        ("**.<Liner>", r"Nearest: '\*\*.<Linear>'"),
        ("head/hidden", "inherits from AccessMixin"),
        ("head:inptu", "Nearest: 'input'"),
        ("blocks..1", "empty part"),
        ("blocks.{1", "braces"),
        ("blocks**", "whole segment"),
        ("a" * 2001, "longer than 2000"),
        ("{a,b}" * 11, "more than 1024 alternatives"),
        (1.5, "quotes"),
        (nn.ReLU(), "an instance of ReLU"),
        ([], "No site"),
    ],
)
def test_a_bad_selector_is_refused_before_the_model_runs(selector, message):
    model = Net()
    with leaves_no_trace(model), pytest.raises(am.AccessError, match=message):
        am.capture(model, "embed" if selector else [], selector).open()


@seeded
@given(
    st.text()
    | st.lists(st.sampled_from([*".*{},:/<>0", "**", "blocks", "input", "output"])).map("".join)
)
def test_any_text_selects_or_gets_a_clear_error(text):
    try:
        found = sites(Net(1), text)
    except am.AccessError as error:
        assert "'" in str(error) or '"' in str(error)  # noqa: PT017 - either outcome is fine.
    else:
        assert found


def test_selectors_at_the_limits_finish():
    model = nn.Sequential(collections.OrderedDict({"a" * 500: nn.Identity()}))
    assert len(sites(model, "**." * 600 + "*")) == 1
    with pytest.raises(am.AccessError, match="matches no module"):
        sites(model, "*a" * 400 + "*b")


@seeded
@given(
    st.sets(st.text("ab", min_size=1, max_size=4), min_size=1),
    st.from_regex(r"(\*?[ab])*\*?", fullmatch=True),
)
def test_a_wildcard_agrees_with_fnmatch(names, pattern):
    model = nn.Sequential(collections.OrderedDict((n, nn.Identity()) for n in sorted(names)))
    expected = [name for name in sorted(names) if fnmatch.fnmatchcase(name, pattern)]
    if expected:
        assert sites(model, pattern) == expected
    elif pattern:
        with pytest.raises(am.AccessError):
            sites(model, pattern)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    left: object
    right: object


class Returns(nn.Module):
    def forward(self, value):
        return value


values = st.recursive(
    st.integers(0, 99).map(lambda n: torch.tensor(float(n))) | st.none() | st.just("text"),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.sampled_from("abc"), inner)
        | st.dictionaries(st.sampled_from("abc"), inner).map(collections.OrderedDict)
        | st.dictionaries(st.sampled_from("abc"), inner).map(collections.UserDict)
        | st.builds(Pair, inner, inner)
        | st.builds(Box, inner, inner)
    ),
    max_leaves=8,
)


def flatten(value, key=":output"):
    """Every node, containers included."""
    yield key, value
    if isinstance(value, (Pair, Box)):
        items = [("left", value.left), ("right", value.right)]
    elif isinstance(value, (list, tuple)):
        items = enumerate(value)
    else:
        items = value.items() if hasattr(value, "items") else []
    for name, child in items:
        yield from flatten(child, f"{key}.{name}")


@seeded
@given(st.tuples(values, st.just(torch.tensor(0.5))), st.data())
def test_nested_values_are_found_and_rebuilt(value, data):
    model = Returns()
    before = dict(flatten(value))
    tensors = {key: node for key, node in before.items() if torch.is_tensor(node)}
    with am.capture(model, ":output.*", "") as run:
        model(value)
    assert_close(dict(run), {"": next(iter(tensors.values())), **tensors})

    chosen = data.draw(st.sampled_from(list(tensors)))
    with am.edit(model, {chosen: lambda t: t + 1000}):
        after = dict(flatten(model(value)))
    assert {k: type(v) for k, v in after.items()} == {k: type(v) for k, v in before.items()}
    assert_close({k: after[k] for k in tensors}, {**tensors, chosen: tensors[chosen] + 1000})
    assert all(node is before[key] for key, node in flatten(value))


def test_the_work_of_matching_does_not_multiply():
    """A thousand alternatives, each with hundreds of segments, look at each module a few times."""

    class Counts(dict):
        def items(self):
            visits.append(1)
            return super().items()

    model, visits = nn.Sequential(*(nn.Sequential(nn.ReLU(), nn.ReLU()) for _ in range(110))), []
    for module in model.modules():
        module._modules = Counts(module._modules)
    selector = "{**,**.**}." * 10 + "**." * 579 + "*"
    am.capture(model, selector, strict=False).open().close()
    assert len(visits) < 20 * 331


def test_nesting_has_limits():
    selectors, value = "0", torch.ones(1)
    for _ in range(2000):
        selectors, value = [selectors], [value]
    with pytest.raises(am.AccessError, match="nest at most 32 deep"):
        am.capture(Net(), selectors)
    model = nn.Identity()
    with pytest.raises(am.AccessError, match="more than 100 containers"), am.capture(model, ""):
        model(value)
