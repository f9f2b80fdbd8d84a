"""Compiled code reads `access_cfg` as OmegaConf does in eager code."""

from collections.abc import Mapping

import pytest
import torch
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue
from support.helpers import run_python, skip_on_old_torch
from torch import nn

import accessmix as am

VALUES = {
    "empty": {},
    "unset": "???",
    "null": None,
    "zero": 0,
    "no_layers": [],
    "layers": [1, 2, 3],
    "node": {"a": 1, "b": 2},
    "partly": {"a": 1, "b": "???"},
    "partial_list": [1, "???"],
    "matrix": [[1.5, 2], [3, 4]],
    "names": ["b", "a"],
    "nested": [{"a": [1]}, {}],
}


class Reader(nn.Module, am.AccessMixin):
    def __init__(self, read):
        super().__init__()
        self.read = read

    def forward(self, x):
        return x + 1, self.read(self.access_cfg)


def compiled(model, fullgraph=True):
    torch.compiler.reset()
    run = torch.compile(model, backend="aot_eager", fullgraph=fullgraph)
    return lambda: run(torch.ones(1))[1]


def catching(error, read):
    def attempt(cfg):
        try:
            return read(cfg)
        except error:
            return "caught"

    return attempt


READS = {
    "truth": lambda c: [1 if c.get(key) else 0 for key in [*VALUES, "absent"]],
    "bool": lambda c: (bool(c), bool(c.empty), not c.node, not c.no_layers, not c.layers),
    "len": lambda c: (len(c), len(c.empty), len(c.partly), len(c.layers)),
    "in": lambda c: [key in c for key in [*VALUES, "absent", 3]],
    "iteration": lambda c: ([key for key in c.partly], list(c.node), sorted(c.node)),  # noqa: C416
    "keys": lambda c: (list(c.partly.keys()), "b" in c.partly.keys()),  # noqa: SIM118
    "values": lambda c: (list(c.node.values()), sum(c.node.values())),
    "items": lambda c: [(key, value + 1) for key, value in c.node.items()],
    "dict": lambda c: dict(c.node),
    "unpacking": lambda c: {**c.node},
    "keywords": lambda c: (lambda a, b: a + b)(**c.node),
    "get": lambda c: [c.get(key, 7) for key in ("unset", "null", "zero", "absent")],
    "get by keyword": lambda c: c.get("absent", default_value=7),
    "attributes": lambda c: (c.node.a, c.null, getattr(c, "absent", 7), hasattr(c, "absent")),
    "absent item": catching(KeyError, lambda c: c["absent"]),
    "absent attribute": catching(AttributeError, lambda c: c.absent),
    "unset item": catching(MissingMandatoryValue, lambda c: c["unset"]),
    "unset attribute": catching(MissingMandatoryValue, lambda c: c.unset),
    "unset among items": catching(MissingMandatoryValue, lambda c: list(c.partly.items())),
    "lists": lambda c: (c.layers[-1], list(c.layers[1:]), 2 in c.layers, c.layers.index(2)),
    "lists of text": lambda c: (c.names[-1], c.names[1:], c.names.index("a"), "-".join(c.names)),
    "list functions": lambda c: (max(c.layers), tuple(c.layers), [0, *c.layers]),
    "nested lists": lambda c: (c.nested[0].a[0], bool(c.nested[1]), {} in c.nested),
    "list as tensor": lambda c: torch.tensor(c.layers).sum(),
    "nested list as tensor": lambda c: torch.tensor(c.matrix, dtype=torch.float32).sum(),
    "list as index": lambda c: torch.arange(5)[c.layers].sum(),
    "list in a tuple index": lambda c: torch.arange(5)[None][:, c.layers].sum(),
    "list as shape": lambda c: torch.arange(6).view(*c.layers).shape,
    "joined lists": lambda c: (list(c.names + ["c"]), list(["c"] + c.names)),  # noqa: RUF005
    "reordered lists": lambda c: (list(reversed(c.names)), sorted(c.names), set(c.names)),
    "enumerated lists": lambda c: (list(enumerate(c.names)), c.names.count("a")),
    "list with unset": lambda c: (len(c.partial_list), c.partial_list[0], 1 in c.partial_list),
    "list types": lambda c: (isinstance(c.names, ListConfig), isinstance(c.names, list)),
    "equal from the right": lambda c: ({} == c.empty, ("b", "a") == c.names),  # noqa: SIM300
    "equal nodes": lambda c: (c.empty == {}, c.node == {"b": 2, "a": 1}, c.node == c.node),
    "unequal nodes": lambda c: (c.node != {"a": 1, "b": 2}, c.node == c.partly, c.node == 3),
    "equal with unset": lambda c: c.partly == {"a": 1, "b": "???"},
    "equal lists": lambda c: (c.layers == [1, 2, 3], c.layers != [1], c.nested == VALUES["nested"]),
    "equal tuples": lambda c: (c.names == ("b", "a"), c.names != ("b", "a")),
    "types": lambda c: (isinstance(c.node, DictConfig), isinstance(c, Mapping)),
}
NEED_NEW_DYNAMO = (
    *("bool", "nested lists", "nested list as tensor", "joined lists", "reordered lists"),
    *("equal from the right", "unequal nodes"),
)


@pytest.mark.parametrize("name", READS)
def test_a_read_agrees_with_omegaconf(name):
    skip_on_old_torch(name in NEED_NEW_DYNAMO)
    am.set_access_cfg(OmegaConf.create(VALUES))
    assert compiled(Reader(READS[name]))() == READS[name](OmegaConf.create(VALUES))


def test_a_change_of_the_config_is_seen():
    model = Reader(lambda c: len(c.interctc) if c.get("interctc") else -1)
    run = compiled(model)
    assert run() == -1
    for value, expected in [({}, -1), ({"a": 1}, 1), ("???", -1), ([1, 2], 2), (None, -1)]:
        model.update_access_cfg({"interctc": value})
        assert run() == expected
    model.update_access_cfg({"interctc": {"a": 1}})
    assert run() == 1
    model.access_cfg.interctc.b = 2
    assert run() == 2


def test_the_default_config_before_any_eager_read():
    script = """
import torch, accessmix as am
class Reader(torch.nn.Module, am.AccessMixin):
    def forward(self, x):
        return x + 1, self.access_cfg.get("detach", "absent"), list(self.access_cfg)
print(torch.compile(Reader(), backend="eager", fullgraph=True)(torch.ones(1))[1:])
"""
    assert run_python("-c", script).stdout.strip() == "(False, ['detach', 'convert_to_cpu'])"


def test_reads_that_break_the_graph():
    def read(cfg):
        return cfg.link, cfg.node == {"a": 3}, OmegaConf.to_container(cfg.node, resolve=True)

    model = Reader(read)
    model.update_access_cfg({"scale": 3, "link": "${scale}", "node": {"a": "${scale}"}})
    assert compiled(model, fullgraph=False)() == (3, True, {"a": 3})


def test_an_unset_value_raises():
    am.set_access_cfg(OmegaConf.create(VALUES))
    with pytest.raises(MissingMandatoryValue, match="unset"):
        compiled(Reader(lambda c: c.unset), fullgraph=False)()


@pytest.mark.parametrize(
    "write",
    [
        lambda c: setattr(c, "zero", 1),
        lambda c: c.update({"zero": 1}),
        lambda c: c.pop("zero"),
        lambda c: c.names.append("c"),
    ],
)
def test_a_write_is_refused(write):
    am.set_access_cfg(OmegaConf.create(VALUES))
    model = Reader(write)
    with pytest.raises(am.AccessError, match="can't write"):
        compiled(model, fullgraph=False)()
    assert model.access_cfg == VALUES
