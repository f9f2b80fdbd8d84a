"""Shared by the tests and by the examples in docstrings."""

import os
import sys

import pytest
import torch
import torch.nn.functional as F
from omegaconf import DictConfig

import accessmix as am

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is built.
torch.set_num_threads(1)  # Tests run in several processes.

if sys.version_info < (3, 11):  # The releases of TRL and PEFT that these files use need 3.11.
    collect_ignore_glob = ["*/tiny_llm.py", "*trainer_worker.py", "*/test_trainer_*.py"]
    collect_ignore_glob += ["*/test_recipes.py"]


@pytest.fixture(autouse=True)
def _fresh_state(doctest_namespace):
    doctest_namespace.update(am=am, torch=torch, nn=torch.nn, F=F)
    torch.manual_seed(0)
    environment = dict(os.environ)  # A trainer leaves its settings there for the next one.
    yield
    os.environ.clear()
    os.environ.update(environment)
    am.AccessMixin.set_access_enabled(False)
    am.set_access_cfg(DictConfig({"detach": False, "convert_to_cpu": False}))
