import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest
import torch
import transformers as hf
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from omegaconf import OmegaConf
from support import causal_families
from support.helpers import ROOT, Net, batch, by_hand, run_python
from torch import nn

import accessmix as am


def options(group):
    return sorted(path.stem for path in (ROOT / "conf" / group).glob("*.yaml"))


def config(*overrides):
    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        return compose("config", list(overrides))


@pytest.mark.parametrize(
    ("option", "kept"),
    [("disabled", []), ("graph", [True]), ("detached", [False]), ("cpu", [False])],
)
def test_the_access_group(option, kept):
    model, cfg = Net(1), config("experiment=registry", f"access={option}")
    am.configure(cfg.access)
    model(batch())
    found = am.AccessMixin.get_module_registry(model).values()
    assert [names["hidden"][0].requires_grad for names in found] == kept
    assert model.blocks[0].access_cfg.convert_to_cpu == (option == "cpu")


ONLY_THE_USER_KNOWS = {
    "attention_transfer": {"sites": "resnet.encoder", "inputs[0].teacher": "resnet.encoder"},
    "deep_supervision": {"head.out_features": 96},
    "dispersive": {"sites": "**.0/hidden_states"},
    "hint": {"head.out_features": 32},
    "interctc": {"sites": "**.0/hidden_states", "head": "lm_head"},
}


def stock_model(name, seed):
    torch.manual_seed(seed)
    if name == "attention_transfer":
        sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
        return hf.ResNetForImageClassification(hf.ResNetConfig(**sizes))
    if name == "guided_attention":
        sizes = {
            "encoder_layers": 1,
            "decoder_layers": 1,
            "encoder_ffn_dim": 4,
            "decoder_ffn_dim": 4,
        }
        return hf.BartForConditionalGeneration(
            hf.BartConfig(vocab_size=96, d_model=32, dropout=0.0, **sizes)
        ).train()
    family = "mixtral" if name in ("load_balance", "router_z", "sequence_balance") else "llama"
    model = causal_families.build(family, hidden_size=32, vocab_size=96)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model.train()


# A router's bias has no gradient. It is tested with the other ways of balancing.
@pytest.mark.parametrize("name", [name for name in options("aux_loss") if name != "router_bias"])
def test_every_ready_term_trains_a_stock_model_and_ignores_its_padding(name):
    node = config(f"aux_loss={name}").aux_loss
    filled = ONLY_THE_USER_KNOWS.get(name, {})
    assert OmegaConf.missing_keys(node) == {f"aux_loss.{name}.{key}" for key in filled}
    for key, value in filled.items():
        OmegaConf.update(node[name], key, value)
    ids = torch.randint(3, 96, (3, 6))
    mask = (torch.arange(6) < torch.tensor([[6], [2], [4]])).long()
    lengths = {"input_lengths": mask.sum(1), "target_lengths": torch.ones(3).long()}
    totals, pixels = [], torch.randn(2, 3, 16, 16)
    for terms, padding in ((node, 1), (instantiate(node), 2)):
        call = {"input_ids": ids.where(mask == 1, padding), "attention_mask": mask}
        call["labels"] = ids.where(mask == 1, -100)
        call = {"pixel_values": pixels} if name == "attention_transfer" else call
        teacher = am.View() if name == "info_nce" else stock_model(name, 1)
        model = am.WithAuxLosses(stock_model(name, 0), terms, teacher=teacher)
        torch.manual_seed(0)
        call["aux_inputs"] = {"target": ids[:, :1], **lengths}
        totals.append(model.materialize(**call)(**call)[1].total)
        totals[-1].backward()
        assert next((model.terms if name == "eagle3" else model).parameters()).grad.any()
    assert totals[0] < 0 if name == "dispersive" else totals[0] > 0
    torch.testing.assert_close(*totals)


def test_one_ready_term_twice_under_two_names():
    twice = [f"+aux_loss/term@aux_loss.{name}=l2" for name in ("early", "late")]
    cfg = config(*twice, "aux_loss.early.sites=embed", "aux_loss.late.weight=0.5")
    cfg.aux_loss.late.sites = "blocks.*"
    model = am.WithAuxLosses(Net(1), cfg.aux_loss)
    aux, sites = model(batch())[1], by_hand(model.net, batch())[1]
    expected = 1e-3 * sites["embed"].square().mean() + 0.5 * sites["blocks.0"].square().mean()
    torch.testing.assert_close(aux.total, expected)


def test_every_loss_has_a_ready_term():
    text = "".join(path.read_text() for path in (ROOT / "conf/aux_loss").rglob("*.yaml"))
    assert all(
        f"accessmix.losses.{name}\n" in text for name in {*am.losses.__all__} - {"TokenLoss"}
    )


@pytest.mark.parametrize("name", options("experiment"))
def test_every_experiment_trains(name):
    cfg = config(f"experiment={name}")
    net, rows = instantiate(cfg.model), instantiate(cfg.data)[1][:4]
    model = am.WithAuxLosses(net, cfg.aux_loss, teacher=instantiate(cfg.teacher))
    out, aux = model.materialize(rows["x"], aux_inputs=rows)(rows["x"], aux_inputs=rows)
    aux.combine(net.loss(out, rows)).backward()
    assert set(aux.parts) == set(cfg.aux_loss or {})
    assert all(p.grad.isfinite().all() for p in model.parameters())
    assert net.score(out, rows)[0] >= 0


def test_the_short_forms():
    terms = OmegaConf.create("""
        size: {sites: 0, loss: torch.mean, weight: 1e-3, inputs: null, schedule: null}
        text: {sites: ["0"], loss: torch.dist, weight: "1e-3", inputs: target,
               schedule: {hold: "2", decay: 1e3}}
        off_here: null
    """)
    x = torch.ones(1, requires_grad=True)
    aux = am.WithAuxLosses(nn.Sequential(nn.ReLU()), terms)(x, aux_inputs={"target": 3 * x})[1]
    assert aux.total.item() == pytest.approx(3e-3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+aux_loss.load_balance.wieght=1", "'load_balance'.*'wieght'.*Nearest: 'weight'"),
        ("aux_loss.load_balance.weight=heavy", "weight must be a finite number"),
        ("+aux_loss.load_balance.loss.topk=1", "'topk'.*Nearest: 'top_k'"),
        ("aux_loss.load_balance.loss.top_k=1.5", "top_k must be a whole number"),
        ("aux_loss.load_balance.loss._target_=accessmix.losses.Balance", "losses.LoadBalance"),
        ("+aux_loss.load_balance.schedule.warm_up=5", "Nearest: 'warmup'"),
        ("+aux_loss.load_balance.detach=maybe", "detach must be true or false"),
        ("aux_loss.load_balance.sites=1.5", "quotes"),
        ("+aux_loss.weight=1", "'weight': expected a Term"),
        ("aux_loss=attention_transfer", "Missing mandatory value: sites"),
    ],
)
def test_a_mistake_in_a_term_is_named(override, message):
    with pytest.raises(am.AccessError, match=message):
        am.WithAuxLosses(Net(), config("aux_loss=load_balance", override).aux_loss)


def test_the_monitor_and_dump_groups(tmp_path):
    model, cfg = Net(), config("monitor=default", "dump=default", f"dump.folder='{tmp_path}'")
    with am.monitor(model, **cfg.monitor) as monitor, am.dump(model, **cfg.dump):
        for _ in range(11):
            model(batch())
    assert monitor.steps("head") == [0, 10]
    assert list(am.load(tmp_path)) == ["blocks.0", "blocks.1", "blocks.2"]
    with pytest.raises(am.AccessError, match=r"'evrey'.*Nearest: 'every'"):
        am.monitor(model, **config("monitor=debug", "+monitor.evrey=2").monitor)
    with pytest.raises(am.AccessError, match="append must be true or false"):
        am.dump(model, **{**cfg.dump, "append": "no"})


def test_importing_loads_nothing_optional_and_patches_nothing():
    script = """
import sys, torch
classes = [torch.nn.Module, torch.Tensor, torch.utils.checkpoint.CheckpointFunction,
           torch.nn.parallel.DistributedDataParallel, torch, torch.nn.functional]
before, loaded = [dict(vars(c)) for c in classes], set(sys.modules)
import accessmix
assert all(vars(c)[name] is value for c, b in zip(classes, before) for name, value in b.items())
assert all(len(vars(c)) == len(b) for c, b in zip(classes[:4], before))
new = set(sys.modules) - loaded
print(sorted({name.split(".")[0] for name in new} - sys.stdlib_module_names - {"torch"}),
      "torch._dynamo" in new)
"""
    assert run_python("-c", script).stdout.strip() == "['accessmix'] False"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_users_app_composes_the_installed_groups(source, tmp_path):
    checkout = tmp_path / "checkout"
    for name in ("accessmix", "conf"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    if source == "wheel":
        run_python("-m", "build", "--outdir", tmp_path, checkout)
        (target,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(target).namelist()
        assert "accessmix/py.typed" in names
        assert all(name.startswith("accessmix") and "experiment" not in name for name in names)
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
            subprocess.run(["git", *command], cwd=checkout, check=True, capture_output=True)
        target = f"git+{checkout.as_uri()}"

    # A new environment that borrows the dependencies, but not the editable install.
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    run_python("-m", "pip", "--python", python, "install", "--no-deps", target)
    installed = next((tmp_path / "env").rglob("site-packages"))
    (installed / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    app = shutil.copytree(ROOT / "examples/own_app", tmp_path / "app")
    outside = {"cwd": app, "python": python, "env": {"PYTHONPATH": ""}}
    where = "import importlib.util as u; print(u.find_spec('accessmix').origin)"
    assert run_python("-c", where, **outside).stdout.startswith(str(installed))

    first, last, flag = run_python("app.py", "access=cpu", **outside).stdout.splitlines()
    assert first.startswith("step 0: deep_supervision")
    assert float(last.split()[-1]) < float(first.split()[-1]) / 2
    assert flag == "flag: True"
