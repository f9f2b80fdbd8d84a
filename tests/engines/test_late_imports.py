"""A library that is imported while a scope is open, or the flag is on, is served all the same."""

import pytest
from support.helpers import run_python

SCRIPT = """
import sys, torch, torch.distributed as dist, accessmix as am
from torch import nn

class Layer(nn.Linear, am.AccessMixin):
    def forward(self, x):
        return self.register_accessible_tensor("h", super().forward(x))

torch.manual_seed(0)
model, x = nn.Sequential(Layer(2, 2), nn.Linear(2, 2)), torch.ones(1, 2)
(expected,) = torch.autograd.grad(model[0](x).square().sum(), model[0].weight)
if sys.argv[1] == "flag":
    am.AccessMixin.set_access_enabled(True)
    read = lambda: am.AccessMixin.get_module_registry(model)["0"]["h"][0]
    close = lambda: am.AccessMixin.set_access_enabled(False)
else:
    run = am.capture(model, "0").open()
    read, close = lambda: run["0"], run.close
assert "torch.distributed.fsdp" not in sys.modules
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)))(x)
read().square().sum().backward()
torch.testing.assert_close(model[0].weight.grad.full_tensor(), expected)
close()
assert not [each for each in sys.meta_path if "accessmix" in type(each).__module__]
"""


@pytest.mark.parametrize("first", ["flag", "scope"])
def test_fsdp_is_imported_later(first):
    run_python("-c", SCRIPT, first)
