"""The examples, run as a user runs them. Those on pretrained models download them."""

import contextlib
import csv
import io
import json
import os
import re
import runpy

import pytest
import torch
from safetensors.torch import load_file
from support.helpers import (
    ROOT,
    run_python,
    skip_on_old_python,
    skip_on_old_torch,
)
from support.ranks import on_ranks
from torch.testing import assert_close

import accessmix as am

EXAMPLES = ROOT / "examples"
QUICK = ("trainer.enable_progress_bar=false", "trainer.accelerator=cpu")


def train(folder, *overrides, epochs=1):
    return run_python(
        EXAMPLES / "train.py", *overrides, *QUICK, f"trainer.max_epochs={epochs}", cwd=folder
    ).stdout


def losses(folder):
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    return [(float(r["loss"]), float(r["aux/deep_supervision"])) for r in rows if r["loss"]]


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """In this process, which has paid for the imports."""

    def run(name):
        monkeypatch.chdir(tmp_path)
        with torch.enable_grad():
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_a_sweep_its_report_and_the_flag(tmp_path):
    sweep = (
        "--multirun",
        "hydra.sweep.dir=runs",
        "monitor=default",
        "dump=default",
        "aux_loss=null",
    )
    out = train(tmp_path, *sweep, "experiment=registry", "access=graph,disabled")
    assert re.findall(r"registry held (\d+)", out) == ["12", "0"]
    assert len(am.load(tmp_path / "runs/0/activations")) == 12
    assert "monitor/grad_rms/classifier" in (tmp_path / "runs/0/metrics.csv").read_text()

    import report

    scores = [json.loads((tmp_path / f"runs/{n}/result.json").read_text())["test"] for n in (0, 1)]
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- table -->\nold\n<!-- end of table -->\n")
    report.table(tmp_path / "runs", page)
    assert f"| `registry` | accuracy | {sum(scores) / 2:.3f} ±" in page.read_text("utf-8")
    assert "old" not in page.read_text("utf-8")
    report.curves(tmp_path / "runs")
    assert (tmp_path / "runs/curves.png").stat().st_size > 0


def test_a_sweep_over_captures_and_edits(tmp_path):
    sites = ("capture.sites=blocks.3", "edit.sites=blocks.3", "edit.change=zero", "dump=default")
    sweep = (
        "--multirun",
        "hydra.sweep.dir=runs",
        "capture=default,disabled",
        "edit=default,disabled",
    )
    out = train(tmp_path, *sweep, *sites)
    assert len(re.findall(r"'blocks.3'  float32", out)) == 2
    dumps = [am.load(tmp_path / f"runs/{n}/activations").cat("blocks.3", 0) for n in range(4)]
    assert [bool(each.any()) for each in dumps] == [False, True, False, True]


def test_a_sweep_over_teachers(tmp_path):
    term = ("aux_loss=soft_targets", "+aux_loss.soft_targets.loss.divergence=reverse")
    train(tmp_path, "--multirun", "hydra.sweep.dir=runs", *term, "teacher=ema,view")
    rows = [
        [*csv.DictReader((tmp_path / f"runs/{n}/metrics.csv").read_text().splitlines())]
        for n in (0, 1)
    ]
    from_average, from_view = (float(each[0]["aux/soft_targets"]) for each in rows)
    assert abs(from_view) < 1e-6 < from_average  # With no dropout, a second pass is the first.


def test_an_app_gains_a_loss_from_its_configs_alone(tmp_path):
    app = EXAMPLES / "lightning_app"
    assert not any(
        re.search(r"import accessmix|from accessmix", each.read_text()) for each in app.glob("*.py")
    )
    sweep = ("--multirun", "hydra.sweep.dir=runs", "experiment=baseline,deep_supervision,watched")
    out = run_python(
        app / "train.py", *sweep, "trainer.max_epochs=2", "trainer.accelerator=cpu", cwd=tmp_path
    ).stdout
    plain, with_loss, watched = re.findall(r"test/accuracy .*", out)
    assert plain == watched != with_loss
    assert "aux/deep_supervision/blocks.5" in (tmp_path / "runs/1/metrics.csv").read_text()
    assert "monitor/rms/classifier" in (tmp_path / "runs/2/metrics.csv").read_text()
    (tested,) = tmp_path.glob("runs/2/activations/test-*")
    assert am.load(tested).cat("blocks.7", 0).shape == (359, 64)


def test_repa_resumes_and_takes_five_lines(tmp_path, capsys):
    import repa

    assert (EXAMPLES / "repa.py").read_text().count("  # REPA\n") == 5
    straight = repa.main(10, tmp_path / "straight").state_dict()
    first, last = map(float, re.findall(r"repa (\S+)", capsys.readouterr().out))
    assert last < 0.7 * first
    repa.main(3, tmp_path / "resumed")
    assert_close(repa.main(10, tmp_path / "resumed", resume=True).state_dict(), straight)


def test_compile_checkpointing_and_precision_change_no_loss(tmp_path):
    skip_on_old_torch()
    small = ("--multirun", "hydra.sweep.dir=runs", "experiment=deep_supervision", "model.depth=8")
    train(
        tmp_path,
        *small,
        "compile=false,aot_eager",
        "checkpointing=true",
        "trainer.precision=32-true,bf16-mixed",
    )
    plain, half, compiled, compiled_half = (losses(tmp_path / f"runs/{n}") for n in range(4))
    assert plain
    assert_close(compiled, plain, rtol=1e-4, atol=0)
    assert_close([half, compiled_half], [plain, plain], rtol=0.02, atol=0)


def test_two_process_ddp_and_resume(tmp_path):
    ddp = ("experiment=deep_supervision", "trainer.devices=2", "trainer.strategy=ddp")
    assert "test accuracy" in train(tmp_path, *ddp, "hydra.run.dir=first")
    (saved,) = tmp_path.glob("first/checkpoints/*step=18.ckpt")  # 36 batches over two ranks.
    train(tmp_path, ddp[0], f"ckpt_path='{saved}'", "hydra.run.dir=second", epochs=2)
    assert [path.name for path in tmp_path.glob("second/checkpoints/*")] == ["epoch=1-step=54.ckpt"]


@on_ranks(2, fresh=True)
def test_fsdp2():
    with contextlib.redirect_stdout(io.StringIO()) as out:
        runpy.run_path(str(EXAMPLES / "fsdp2.py"), run_name="__main__")
    if os.environ["RANK"] == "0":
        deep = [float(value) for value in re.findall(r"deep (\S+)", out.getvalue())]
        assert deep[-1] < deep[0] / 2


def test_the_demo_prints_its_progress_and_its_result(tmp_path):
    quiet = ("--multirun", "hydra/hydra_logging=disabled", "trainer.accelerator=cpu")
    options = ("experiment=gradient_share", "unit=1e3", "trainer.max_epochs=2")
    done = run_python(EXAMPLES / "train.py", *quiet, *options, cwd=tmp_path)
    assert re.fullmatch(r"gradient_share, unit 1000.0, seed 0: test accuracy \S+\n", done.stdout)
    assert all("epoch" in line for line in done.stderr.split("\n") if line.strip())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.xdist_group("gpt2")
def test_early_exit(tmp_path):
    skip_on_old_python()
    from early_exit import main

    before, after = main([str(tmp_path), "--steps=10", "--held-out=4"])
    assert after[0] < before[0] / 2
    assert after[1] < 1.5 * before[1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.xdist_group("gpt2")
def test_distillation_under_sft_is_the_same_from_disk(tmp_path):
    skip_on_old_python()
    from distil_sft import main

    options = ["--steps=2", "--held-out=2"]
    live, disk = (main([str(tmp_path), "--teacher", each, *options]) for each in ("live", "disk"))
    assert abs(disk[1] - live[1]) < 0.05 * abs(live[1] - live[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.xdist_group("gpt2")
def test_draft_heads_leave_the_greedy_output_unchanged(tmp_path, capsys):
    skip_on_old_python()
    import draft_heads

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(draft_heads, "NEW", 4)
        _, after = draft_heads.main([str(tmp_path), "--steps=1", "--held-out=2"])
    assert capsys.readouterr().out.count("is unchanged") == 2
    assert all(1 <= rate <= 3 for rate in after.values())
    assert (tmp_path / "eagle3/model.safetensors").exists()


def test_the_monitor_finds_the_planted_fault(run_example):
    assert re.findall(r"(\w+) +(?:value|gradient) +(\w+):", run_example("find_fault.py")) == [
        ("outlying", "linear6")
    ]


def test_linear_probes(run_example):
    accuracies = re.findall(r"probe accuracy (\S+)", run_example("linear_probe.py"))
    assert [float(accuracy) > 0.85 for accuracy in accuracies] == [True] * 4


@pytest.mark.xdist_group("gpt2")
def test_patching(run_example):
    out = run_example("patching.py")
    assert "Layer 0: patching position 9 restores 100%" in out
    assert "Layer 11: patching position 13 restores 100%" in out


@pytest.mark.xdist_group("gpt2")
def test_steering(run_example):
    plain, steered = run_example("steering.py").splitlines()
    assert [bool(re.search("wedding|bride", text)) for text in (plain, steered)] == [False, True]


@pytest.mark.xdist_group("gpt2")
def test_the_logit_lens_ends_at_what_the_model_writes(run_example):
    *layers, written = run_example("logit_lens.py").splitlines()
    guesses = [re.findall(r"'(.*?)' +\d+%", line) for line in layers]
    assert written.endswith(f"'{''.join(guesses[11])}'")
    assert guesses[0][0] != guesses[11][0] == " Tokyo"


@pytest.mark.xdist_group("gpt2")
def test_the_sparse_autoencoder_learns(run_example):
    out = run_example("sparse_autoencoder.py")
    first, _, last = map(int, re.findall(r"explains (\d+)%", out))
    assert last > max(first, 70)


def test_grad_cam_points_at_the_palace(run_example):
    across = re.match(r"palace: strongest at (\d+)% across", run_example("gradcam.py"))[1]
    assert 15 < int(across) < 45


@pytest.mark.filterwarnings("ignore")
@pytest.mark.xdist_group("gpt2")
def test_distillation_with_the_trainer_resumes_exactly(tmp_path):
    from distil_gpt2 import main, make_data, make_models

    whole = main(["trainer", str(tmp_path / "whole"), "--steps=4"])
    main(["trainer", str(tmp_path), "--steps=2"])
    resumed = main(["trainer", str(tmp_path), "--steps=4", f"--resume={tmp_path / 'checkpoint-2'}"])
    assert_close(resumed, whole)
    logs = json.loads((tmp_path / "checkpoint-4/trainer_state.json").read_text())["log_history"]
    # The text differs between versions of Python, so two batches' logs can't be compared.
    untrained, teacher = make_models()
    trained, ids = type(untrained).from_pretrained(tmp_path / "student"), make_data()[:8]["labels"]
    with torch.no_grad():
        after, before, target = (m.eval()(ids).logits / 2 for m in (trained, untrained, teacher))
    distances = [-(target.softmax(-1) * each.log_softmax(-1)).sum() for each in (after, before)]
    assert distances[0] < distances[1]
    assert {"main_loss", "aux/hidden", "aux/soft"} < set(logs[0])
    bare = load_file(tmp_path / "student/model.safetensors")
    assert all(key.startswith(("transformer.", "lm_head.")) for key in bare)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.xdist_group("gpt2")
def test_distillation_with_lightning_resumes(tmp_path):
    from distil_gpt2 import main

    first = main(["lightning", str(tmp_path), "--steps=2"])
    assert {"main_loss", "aux/hidden", "aux/soft"} < set(
        (tmp_path / "metrics.csv").read_text().split()[0].split(",")
    )
    resume = f"--resume={tmp_path / 'checkpoint-2.ckpt'}"
    assert_close(main(["lightning", str(tmp_path / "same"), "--steps=2", resume]), first)
    assert main(["lightning", str(tmp_path / "on"), "--steps=3", resume])["step"] == 3
