"""Shared by the tests and by the examples in docstrings."""

import functools
import inspect
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from support.helpers import fresh_state, set_aside_the_heap, spend_less_time
from support.ranks import close_shared_ranks, run_on_ranks

import accessmix as am

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is built.
os.environ["OMP_NUM_THREADS"] = "1"  # Tests run in several processes.
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # A pool of compilers would import torch again.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # Scalar kernels build sooner, and need no probes.
spend_less_time()

if sys.version_info < (3, 11):  # The releases of TRL and PEFT that these files use need 3.11.
    collect_ignore_glob = ["*/tiny_llm.py", "*/test_trainer_*.py", "*/test_recipes.py"]


def pytest_addoption(parser):
    parser.addoption("--no-compile", action="store_true", help="skip tests at their torch.compile")


@pytest.fixture(autouse=True, scope="session")
def _no_compile(pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("--no-compile"):
            patch.setattr(torch, "compile", lambda *_, **__: pytest.skip("it compiles"))
        yield


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    set_aside_the_heap()


@pytest.fixture(autouse=True)
def _fresh_state(doctest_namespace):
    doctest_namespace.update(am=am, torch=torch, nn=torch.nn, F=F)
    with fresh_state():
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One xdist worker has all the ranks. Groups are handed out first, so short tests end a run."""
    for item in items:
        if item.get_closest_marker("on_ranks"):
            item.add_marker(pytest.mark.xdist_group("ranks"))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    __tracebackhide__ = True
    mark = pyfuncitem.get_closest_marker("on_ranks")
    if mark is None:
        return None
    test, folder = pyfuncitem.obj, pyfuncitem._request.getfixturevalue("tmp_path")
    names = inspect.signature(test).parameters.keys() & pyfuncitem.funcargs.keys()
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    run_on_ranks(functools.partial(test, **arguments), folder, *mark.args, **mark.kwargs)
    return True


def pytest_sessionfinish():
    close_shared_ranks()
