"""What `tests/stored/write_state.py` wrote opens whole, and trains on as it did then."""

import runpy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from support.helpers import ROOT
from torch.testing import assert_close

import accessmix as am

STORED = ROOT / "tests/stored"
WRITER = runpy.run_path(str(STORED / "write_state.py"))


@pytest.mark.parametrize("kind", ["checkpoint", "pickle", "attached"])
def test_it_trains_on(kind):
    _, model = WRITER["make"](am.WithAuxLosses)
    checkpoint = load_file(STORED / "with_aux_losses_v2.safetensors")
    if kind == "pickle":
        model = torch.load(STORED / "with_aux_losses_v3.pt", weights_only=False)
    elif kind == "checkpoint":
        model.load_state_dict(checkpoint)
    else:
        _, aux = WRITER["make"](am.attach)
        aux.load(STORED / "attached_v1.safetensors")
        net = {key: value for key, value in checkpoint.items() if key.startswith("net.")}
        model.load_state_dict({**net, **aux.state_dict()})
    expected = load_file(STORED / "two_steps_later.safetensors")["total"]
    assert_close(WRITER["train"](model, 2), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", ["pickle", "file", "distributed", "trainer", "lightning"])
def test_attached_terms_train_on(version, kind, tmp_path):
    """`write_attached.py` wrote each folder, the first with release 417cfc4."""
    writer, folder = (
        runpy.run_path(str(STORED / "write_attached.py")),
        STORED / f"attached_run_v{version}",
    )
    expected, (net, aux) = torch.load(folder / "two_steps_later.pt"), writer["attached"]()
    if kind == "trainer":
        assert_close(writer["under_trainer"](tmp_path, str(folder / "trainer")), expected[kind])
        return
    if kind == "lightning":
        assert_close(writer["under_lightning"](5, folder / "lightning.ckpt"), expected[kind])
        return
    if kind == "pickle":
        net.load_state_dict(torch.load(folder / "whole.pt", weights_only=False)[0].state_dict())
    elif kind == "file":
        aux.load(folder / "aux.safetensors")
        net.load_state_dict(torch.load(folder / "state_dict.pt"))
    else:
        planner = dcp.DefaultLoadPlanner(allow_partial_load=version == 1)
        state = {"model": net.state_dict(), "aux": aux}
        dcp.load(state, checkpoint_id=folder / "distributed", planner=planner)
        net.load_state_dict(state["model"])
    assert_close(writer["train"](net, aux, 2), expected["loop"])
