import abc
import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from omegaconf import DictConfig, OmegaConf
from support.helpers import Block, Net, batch, by_hand, in_thread, leaves_no_trace
from torch import nn
from torch.testing import assert_close

import accessmix as am
from accessmix import AccessMixin


class Registers(AccessMixin, nn.Module):
    def __init__(self, name="x"):
        super().__init__()
        self.name = name

    def forward(self, x):
        return self.register_accessible_tensor(self.name, x)


def registry(model):
    return AccessMixin.get_module_registry(model)


def test_with_the_flag_off_nothing_is_stored():
    model, x = Registers(), torch.ones(1)
    assert model(x) is x
    assert registry(model) == {}


def test_the_registry_is_flat_and_keeps_the_graph():
    model = Net(2)
    with leaves_no_trace(model):
        AccessMixin.set_access_enabled(True)
        model(batch(0))
        model(batch(1))
        found = registry(model)
        AccessMixin.reset_registry(model)
    sites = [by_hand(model, batch(seed))[1] for seed in (0, 1)]
    paths = ("blocks.0", "blocks.1")
    assert_close(found, {p: {"hidden": [s[f"{p}/hidden"] for s in sites]} for p in paths})
    assert found["blocks.0"]["hidden"][0].requires_grad
    assert registry(model) == {}
    assert not AccessMixin.is_access_enabled()


def test_a_write_to_the_config_takes_effect_at_once():
    model = Registers("a/b")
    assert model.access_cfg == {"detach": False, "convert_to_cpu": False}
    AccessMixin.set_access_enabled(True)
    x = torch.ones(1, requires_grad=True)
    model(x)
    model.access_cfg["detach"] = True
    model(x)
    model.access_cfg.detach = "${mine}"
    model.access_cfg["mine"] = False
    model(x)
    assert [t.requires_grad for t in registry(model)[""]["a/b"]] == [True, False, True]
    model.access_cfg["detach"] = "false"
    with pytest.raises(am.AccessError, match="'detach' must be true or false"):
        model(x)


def test_flag_and_config_are_kept_by_guid():
    ours, other = Registers(), Registers()
    ours.model_guid = "ours"
    ours.propagate_model_guid = lambda: calls.append(1)
    calls = []
    assert not AccessMixin.is_access_enabled("unknown")
    am.configure({"enabled": True, "detach": True}, guid="ours")
    x = torch.ones(1, requires_grad=True)
    ours(x), other(x)
    assert not registry(ours)[""]["x"][0].requires_grad
    assert registry(other) == {}
    assert ours.access_cfg.detach
    assert not other.access_cfg.detach
    assert calls == [1]
    ours.reset_registry()
    assert not AccessMixin.is_access_enabled(guid="ours")

    AccessMixin.set_access_enabled(access_enabled=True)  # The default flag counts for every guid.
    ours(x)
    assert len(registry(ours)[""]["x"]) == 1


def test_a_keyed_reset_takes_the_key_from_every_module_that_has_it():
    model = nn.Sequential(Registers("a"), Registers("b"), Registers("a"))
    AccessMixin.set_access_enabled(True)
    model(torch.ones(1))
    with pytest.raises(KeyError, match=r"'c'.*\['a', 'b'\]"):
        AccessMixin.reset_registry(model, registry_key="c")
    AccessMixin.reset_registry(model, registry_key="a")
    assert list(registry(model)) == ["1"]


def test_another_registry_attribute_is_left_alone():
    model = Registers()
    model._registry = {"theirs": [1]}
    AccessMixin.set_access_enabled(True)
    model(torch.ones(1))
    assert list(registry(model)[""]) == ["x"]
    model.reset_registry()
    assert model._registry == {"theirs": [1]}


def test_stored_tensors_reach_no_copy_and_go_with_the_model():
    model = Block()
    size, keys = len(pickle.dumps(model)), list(model.state_dict())
    AccessMixin.set_access_enabled(True)
    model(batch())
    assert registry(copy.deepcopy(model)) == {}
    assert len(pickle.dumps(model)) == size
    assert list(model.state_dict()) == keys
    stored = weakref.ref(registry(model)[""]["hidden"][0])
    del model
    gc.collect()
    assert stored() is None


@pytest.mark.parametrize("options", [{}, {"detach": True}, {"convert_to_cpu": True}])
def test_a_later_in_place_operation_changes_nothing(options):
    model = Registers()
    am.configure({"enabled": True, **options})
    model(torch.ones(1)).zero_()
    assert registry(model)[""]["x"] == [1]


def test_without_a_copy_a_change_is_an_error():
    model, x = Registers(), torch.ones(1)
    am.configure({"enabled": True, "copy": False})
    model(x)
    assert registry(model)[""]["x"][0] is x
    x.zero_()
    with pytest.raises(am.AccessError, match=r"'/x' was changed in place"):
        registry(model)


def test_a_struct_node_with_interpolations_is_a_config():
    root = OmegaConf.create(
        {"on": 1, "keep": True, "access": {"detach": "${keep}", "own": {"k": "${keep}"}}},
        flags={"struct": True},
    )
    am.set_access_cfg(root.access)
    AccessMixin.update_access_cfg({"interctc": {"capture_layers": [1]}, "own": {"j": 2}})
    config = Registers().access_cfg
    assert isinstance(config, DictConfig)
    assert config == {"detach": True, "own": {"j": 2}, "interctc": {"capture_layers": [1]}}
    assert "interctc" not in root.access
    am.configure({"enabled": False})
    assert config.interctc.capture_layers == [1]
    with pytest.raises(TypeError, match="DictConfig"):
        am.set_access_cfg({"detach": True})


def test_the_mixin_works_on_other_objects_and_beside_an_abc():
    class Strategy(abc.ABC, AccessMixin):
        @abc.abstractmethod
        def run(self): ...

    class Concrete(Strategy):
        def run(self):
            self.register_accessible_tensor(name="x", tensor=torch.ones(1))

    strategy = Concrete()
    AccessMixin.set_access_enabled(True)
    strategy.run()
    assert registry(strategy) == {"": {"x": [1]}}
    strategy.reset_registry()
    assert registry(strategy) == {}


def test_a_growing_registry_warns_once():
    model = nn.Sequential(Registers(), Registers())
    AccessMixin.reset_registry(model)
    AccessMixin.set_access_enabled(True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2500):
            model(torch.ones(1))
    assert ["reset_registry" in str(warning.message) for warning in caught] == [True]


def test_a_guarded_registration_works_in_a_scope_of_this_thread():
    class Guarded(Registers):
        def forward(self, x):
            return super().forward(x) if self.is_access_enabled() else x

    model = Guarded()
    with am.capture(model, "/x") as run:
        model(torch.ones(1))
        assert not in_thread(AccessMixin.is_access_enabled)
    assert run["/x"] == 1
    assert registry(model) == {}
    with am.capture(model, "", strict=False):
        assert not AccessMixin.is_access_enabled()


def test_paused_stops_the_registry():
    model = Registers()
    AccessMixin.set_access_enabled(True)
    with am.paused():
        model(torch.ones(1))
    assert registry(model) == {}


def test_a_non_tensor_is_refused():
    model = nn.Sequential(Registers())
    with pytest.raises(am.AccessError, match="'0/x' was registered with a list"):
        with am.capture(model, "**/x"):
            model([1])
    AccessMixin.set_access_enabled(True)
    with pytest.raises(am.AccessError, match="'Registers/x' was registered with a float"):
        model(1.0)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"detatch": True}, "'detatch'.*Nearest: 'detach'"),
        ({"enabled": "yes"}, "'enabled' must be true or false"),
        ({"enabled": True, "copy": 2}, "'copy' must be true or false"),
        ("cpu", "pkg://accessmix.conf"),
        (OmegaConf.create({"enabled": "${nowhere}"}), "nowhere"),
    ],
)
def test_configure_refuses_bad_input_and_changes_nothing(node, message):
    with pytest.raises(am.AccessError, match=message):
        am.configure(node)
    assert not AccessMixin.is_access_enabled()
    assert Registers().access_cfg == {"detach": False, "convert_to_cpu": False}
