"""Terms that are read from YAML, and the overrides that docs/reference/hydra.md advises."""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from omegaconf import OmegaConf
from support.helpers import ROOT, Net, batch, run_python
from torch import nn
from torch.testing import assert_close

import accessmix as am


def terms_of(folder, *overrides):
    with initialize_config_dir(str(folder), version_base="1.3"):
        cfg = compose("config", list(overrides))
    return [name for name, _ in am.WithAuxLosses(Net(), cfg.aux_loss).terms.named_children()]


@pytest.fixture
def page(tmp_path):
    """A folder with the first config of docs/reference/hydra.md."""
    text = (ROOT / "docs/reference/hydra.md").read_text("utf-8")
    (tmp_path / "config.yaml").write_text(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])
    return tmp_path


@pytest.mark.parametrize(
    ("override", "left"),
    [
        ("~aux_loss", []),
        ("aux_loss=[]", []),
        ("aux_loss=[l1,l2]", ["l1", "l2"]),
        ("~aux_loss.router_z", ["load_balance"]),
        ("aux_loss.load_balance.weight=1e-3", ["load_balance", "router_z"]),
    ],
)
def test_overrides_of_the_documented_config(page, override, left):
    assert terms_of(page, override) == left


@pytest.mark.parametrize("override", ["~aux_loss", "aux_loss=[]"])
def test_the_example_app_runs_with_no_terms(override, tmp_path):
    app = ROOT / "examples/own_app/app.py"
    result = run_python(app, override, "steps=1", cwd=tmp_path)
    assert result.stdout.splitlines() == ["step 0:", "flag: False"]


def test_an_empty_list_is_no_terms():
    aux = am.WithAuxLosses(Net(), OmegaConf.create("aux_loss: []").aux_loss)(batch())[1]
    assert aux.parts == {}


def wrap(keys):
    return am.WithAuxLosses(Net(), OmegaConf.create(f"mine: {{{keys}}}"))


LINEAR = "_target_: torch.nn.LazyLinear"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("_target_: nonsense", "_target_: can't import 'nonsense'"),
        ("_target_: accessmix.losses.L2", "_target_ must be accessmix.Term"),
        ("_args_: [1]", "_args_ is not read"),
        (f"head: {{{LINEAR}, out_features: '10'}}", "head.out_features must be a whole number"),
        (f"head: {{{LINEAR}, out_features: 2.5}}", "head.out_features must be a whole number"),
        (f"head: {{{LINEAR}, out_features: null}}", "head.out_features must be a whole number"),
        (f"head: {{{LINEAR}, out_features: 2, bias: 'false'}}", "head.bias must be true or false"),
        (f"head: {{{LINEAR}, _args_: ['10']}}", r"head._args_\[0\] \(out_features\) must be"),
        (
            f"head: {{_target_: torch.nn.Sequential, _args_: [{{{LINEAR}, out_features: '1'}}]}}",
            r"head._args_\[0\].out_features must be",
        ),
        (
            f"head: {{_target_: torch.nn.Sequential, _args_: [{{{LINEAR}, out_feature: 1}}]}}",
            r"'out_feature' in head._args_\[0\]. Nearest: 'out_features'",
        ),
        ("head: {out_features: 2}", "head needs a _target_.*move the adjustments"),
        ("head: none", "head is the text 'none'.*write null"),
        ("head: None", "head is the text 'None'.*write null"),
        ("loss: none", "loss is the text 'none'.*write null"),
        ("loss: torch.dist, inputs: none", "inputs is the text 'none'.*write null"),
        ("loss: accessmix.losses.L2", r"loss must be.*loss\._target_"),
        ("loss: {_target_: accessmix.losses.L2, _partial_: true}", "loss must be.*no _partial_"),
        ("loss: {_target_: torch.nn.functional.mse_loss}", "loss: .*add _partial_: true"),
        ("loss: {_target_: accessmix.losses.L2, _partial_: maybe}", "loss: .*_partial_"),
        ("loss: torch.dist, inputs: [y, {site: 'a:outptu'}]", "inputs: .*Nearest: 'output'"),
    ],
)
def test_a_mistake_names_the_term_and_the_key(keys, message):
    with pytest.raises(am.AccessError, match=f"In the term 'mine'.*{message}"):
        wrap(f"sites: embed, {keys}")


def test_a_wrong_selector_names_its_key():
    with pytest.raises(am.AccessError, match="In the term 'mine': sites: "):
        wrap("sites: 'embed:outptu'")


def test_forms_that_are_right():
    node = OmegaConf.create("""
        mine:
          _target_: accessmix.Term
          sites: embed
          head: {_target_: torch.nn.Linear, in_features: 6, out_features: 1e1, bias: 0}
          loss: {_target_: accessmix.losses.SoftTargets, temperature: "2"}
          inputs: [y]
    """)
    net, x, y = Net(), batch(), torch.randn(4, 2, 10)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = am.WithAuxLosses(net, node)
    logits = model.terms.mine.head(net.embed(x))
    divergence = F.kl_div((logits / 2).log_softmax(-1), (y / 2).softmax(-1), reduction="sum")
    assert_close(model(x, aux_inputs={"y": y})[1].total, 4 * divergence / 8)
    node.mine.head.out_features = 10
    assert am.WithAuxLosses(net, instantiate(node)).terms.mine.head.out_features == 10


class Converts(nn.Linear):
    def __init__(self, width: int):
        super().__init__(6, int(width))


def test_text_for_a_number_is_refused_in_a_class_of_the_user_too():
    with pytest.raises(am.AccessError, match=r"'mine'.*head.width must be a whole number"):
        wrap(f"sites: embed, head: {{_target_: {__name__}.Converts, width: '3'}}")
    model = wrap(f"sites: embed, head: {{_target_: {__name__}.Converts, width: 3}}")
    assert model.terms.mine.head.out_features == 3
