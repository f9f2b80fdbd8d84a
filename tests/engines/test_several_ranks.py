"""The assertions are in the workers, on every rank."""

import devices_worker
import pytest
import tensor_parallel_worker
import two_dimensions_worker
from support.rank_cases import launch, needs_two_gpus


def assert_all_pass(failures, names):
    assert list(failures) == list(names)
    failed = {name: text for name, text in failures.items() if text}
    assert not failed, "\n".join(f"=== {name}\n{text}" for name, text in failed.items())


@pytest.mark.parametrize(
    "worker", [tensor_parallel_worker, two_dimensions_worker], ids=["1-D", "2-D"]
)
def test_tensor_parallel(worker, tmp_path):
    assert_all_pass(launch(worker, tmp_path), worker.cases())


@needs_two_gpus
def test_tensor_parallel_on_cuda(tmp_path):
    names = [name for name in tensor_parallel_worker.cases() if name.startswith("terms: ")]
    assert_all_pass(launch(tensor_parallel_worker, tmp_path, *names, device="cuda"), names)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_two_gpus)])
def test_devices_under_ddp_and_fsdp2(device, tmp_path):
    assert_all_pass(launch(devices_worker, tmp_path, device=device), devices_worker.cases())
