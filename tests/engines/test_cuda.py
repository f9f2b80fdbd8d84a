import copy

import pytest
import torch
from support.combinations import bend, compile_blocks, penalty
from support.helpers import Net, assert_same_gradients, batch, by_hand
from torch.testing import assert_close

import accessmix as am

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SITE = "blocks.1.up"


@pytest.fixture
def stalls_raise():
    yield lambda on: torch.cuda.set_sync_debug_mode("error" if on else "default")
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_backward_on_autograds_own_thread(reentrant, compiled):
    torch.compiler.reset()
    model, x = Net(reentrant=reentrant).cuda(), batch().cuda()
    reference = copy.deepcopy(model)
    if compiled:
        compile_blocks(model, model)
    with am.edit(model, {SITE: bend}), am.capture(model, SITE, grad=True) as run:
        loss = penalty(model(x)) + penalty(run[SITE])
    loss.backward()
    out, sites = by_hand(reference, x, {SITE: bend})
    (penalty(out) + penalty(sites[SITE])).backward()
    assert_same_gradients(model, reference)
    assert_close(run.grad[SITE], sites[SITE].grad)


def test_convert_to_cpu_without_a_stall_for_each_site(stalls_raise):
    model, x = Net().cuda(), batch().cuda()
    expected = by_hand(model, x)[1][SITE].cpu()
    am.configure({"enabled": True, "convert_to_cpu": True})
    stalls_raise(True)
    with am.capture(model, "**.up", convert_to_cpu=True, detach=True) as run:
        model(x)
    stalls_raise(False)
    assert_close(run[SITE], expected)
    assert am.AccessMixin.get_module_registry(model)["blocks.1"]["hidden"][0].is_cpu


def test_a_monitor_does_not_stall(stalls_raise):
    model, x = Net().cuda(), batch().cuda()
    stalls_raise(True)
    with am.monitor(model) as monitor:
        penalty(model(x)).backward()
    stalls_raise(False)
    assert_close(monitor.series(SITE, "norm")[0], by_hand(model, x)[1][SITE].norm().cpu())


def test_a_dump_waits_for_its_copies(tmp_path):
    model, x = Net().cuda(), batch(size=100_000).cuda()
    with am.dump(model, tmp_path, SITE):
        model(x)
    assert_close(am.load(tmp_path)[SITE], by_hand(model, x)[1][SITE].cpu())
