import pytest
import torch
from support.helpers import Block, Net, batch, by_hand, leaves_no_trace, skip_on_old_torch
from torch import nn
from torch.testing import assert_close

import accessmix as am

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

TRANSFORMS = {
    "export": lambda model: torch.export.export(model, (batch(),)).module(),
    "strict export": lambda model: torch.export.export(model, (batch(),), strict=True).module(),
    "fx": torch.fx.symbolic_trace,
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, batch(), strict=False),
    "vmap": torch.vmap,
}


class Guarded(nn.Module, am.AccessMixin):
    def forward(self, x):
        if self.is_access_enabled():
            x = self.register_accessible_tensor("x", x)
        return x + 1


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_with_capture_off_a_mixin_model_passes(transform):
    model = nn.Sequential(Block(), Guarded())
    assert_close(TRANSFORMS[transform](model)(batch(1)), model(batch(1)))


@pytest.mark.parametrize("transform", ["export", "fx", "trace", "vmap"])
@pytest.mark.parametrize("site", ["0", "0/hidden", None])
def test_a_scope_or_the_flag_outside_a_transform_is_refused(transform, site):
    model = nn.Sequential(Block())
    with leaves_no_trace(model):
        am.AccessMixin.set_access_enabled(site is None)
        with pytest.raises(am.AccessError, match="stand-ins"):
            with am.capture(model, site) if site else torch.enable_grad():
                TRANSFORMS[transform](model)(batch())
        am.AccessMixin.set_access_enabled(False)


def test_a_scope_outside_a_strict_export_is_refused():
    model = nn.Sequential(Block())
    with pytest.raises(Exception, match="stand-ins"), am.capture(model, "0"):
        TRANSFORMS["strict export"](model)


@pytest.mark.parametrize("transform", ["export", "strict export", "trace", "vmap"])
def test_with_captures_passes(transform):
    skip_on_old_torch(transform == "strict export")
    net = Net(2)
    sites = ("blocks.0.up", "blocks.1/hidden")
    with leaves_no_trace(net):
        found = TRANSFORMS[transform](am.WithCaptures(net, sites))(batch(1))
    out, expected = by_hand(net, batch(1))
    assert_close(found, (out, {site: expected[site] for site in sites}))


def test_data_parallel_is_refused():
    model = Net()
    with pytest.raises(am.AccessError, match="Use DistributedDataParallel"):
        am.capture(nn.DataParallel(model), "head").open()
    # What DataParallel does to each module when it has two devices.
    with am.capture(model, "head", strict=False):
        with pytest.raises(am.AccessError, match="Use DistributedDataParallel"):
            model.head._replicate_for_data_parallel()
    am.AccessMixin.set_access_enabled(True)
    with pytest.raises(am.AccessError, match="Use DistributedDataParallel"):
        Guarded()._replicate_for_data_parallel()(batch())


def test_inference_mode():
    model = Net(reentrant=None)
    expected = by_hand(model, batch(), {"embed": torch.sin})[1]["blocks.0.up"]
    with am.capture(model, "blocks.0.up") as outside, am.edit(model, {"embed": torch.sin}):
        with torch.inference_mode(), am.capture(model, "blocks.0.up") as inside:
            model(batch())
    assert_close([outside["blocks.0.up"], inside["blocks.0.up"]], [expected, expected])
