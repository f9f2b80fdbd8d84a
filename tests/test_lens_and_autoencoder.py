"""The examples on reducing and on dumps. They download GPT-2."""

import re

import pytest
from support.helpers import ROOT, run_python


def output_of(name, folder):
    return run_python(ROOT / "examples" / name, cwd=folder).stdout


@pytest.mark.xdist_group("gpt2")
def test_the_logit_lens_ends_at_what_the_model_writes(tmp_path):
    *layers, written = output_of("logit_lens.py", tmp_path).splitlines()
    guesses = [re.findall(r"'(.*?)' +\d+%", line) for line in layers]
    assert written.endswith(f"'{''.join(guesses[11])}'")
    assert guesses[0][0] != guesses[11][0] == " Tokyo"


@pytest.mark.xdist_group("gpt2")
def test_the_sparse_autoencoder_learns(tmp_path):
    out = output_of("sparse_autoencoder.py", tmp_path)
    first, _, last = map(int, re.findall(r"explains (\d+)%", out))
    assert last > max(first, 70)
