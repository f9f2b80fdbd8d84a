"""The comparison with stock NeMo runs only where nemo-toolkit[asr] is installed."""

import importlib.util
import json

import pytest
from support.helpers import ROOT, run_python

import accessmix as am


@pytest.fixture
def package_like_nemo(tmp_path):
    folder = tmp_path / "nemo/core/classes/mixins"
    folder.mkdir(parents=True)
    for package in (folder, *folder.parents[:3]):
        (package / "__init__.py").touch()
    (folder / "access_mixins.py").write_text("AccessMixin = set_access_cfg = object")
    (folder / "__init__.py").write_text("from .access_mixins import AccessMixin, set_access_cfg")
    return tmp_path


def test_install_replaces_the_module(package_like_nemo):
    script = """
import accessmix as am
am.integrations.nemo.install()
from nemo.core.classes import mixins
am.integrations.nemo.install()
print(mixins.AccessMixin is mixins.access_mixins.AccessMixin is am.AccessMixin,
      mixins.set_access_cfg is am.set_access_cfg)
"""
    assert run_python("-c", script, cwd=package_like_nemo).stdout.split() == ["True", "True"]


def test_install_too_late_raises(package_like_nemo):
    script = "import nemo.core.classes.mixins, accessmix; accessmix.integrations.nemo.install()"
    done = run_python("-c", script, cwd=package_like_nemo, check=False)
    assert "AccessError: NeMo is imported already" in done.stderr


@pytest.mark.skipif(importlib.util.find_spec("nemo") is None, reason="needs nemo-toolkit[asr]")
def test_interctc_trains_to_the_losses_of_stock_nemo():
    stock, ours = (
        json.loads(
            run_python(ROOT / "tests/support/nemo_interctc.py", mixin).stdout.splitlines()[-1]
        )
        for mixin in ("stock", "accessmix")
    )
    assert (stock["mixin"].split(".")[0], ours["mixin"]) == ("nemo", am.AccessMixin.__module__)
    assert ours["losses"] == stock["losses"]
    assert ours["losses"][-1]["inter_ctc_loss_l0"] < ours["losses"][0]["inter_ctc_loss_l0"]
    assert ours["captured"] == stock["registered"]
