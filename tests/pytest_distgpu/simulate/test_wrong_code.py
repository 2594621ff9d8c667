"""What fails on GPUs fails on simulated ones, and what cannot be simulated skips."""

from pathlib import Path

import pytest

ERRORS = {
    "set_device_forgotten": "DistBackendError: NCCL error: invalid usage. Duplicate GPU detected",
    "set_device_forgotten_after_a_barrier": "rank 0 and rank 1 both on CUDA device cuda:0",
    "visible_devices_set_late": "Duplicate GPU detected",
    "race_in_another_library": "in total at careless.py:5: return x.sum().item()",
    "cpu_tensor": "RuntimeError: No backend type associated with device type cpu",
    "model_left_on_cpu": "RuntimeError: Expected all tensors to be on the same device",
    "no_such_device": "AcceleratorError: CUDA error: invalid device ordinal",
    "numpy": "TypeError: can't convert cuda:0 device type tensor to numpy",
    "mismatch": "collective mismatch in the shape of all_reduce",
    "both_receive": "on NCCL this raises or hangs: ranks 0-1 both receive first",
    "wait_forgotten": "wait()",
}
RACES = {
    "read_before_write_ends": "reads a tensor (float32 [3]) that the default stream of cuda:0 may",
    "write_before_read_ends": "the default stream of cuda:0 writes a tensor",
    "event_recorded_too_early": "may still be writing",
    "download_is_not_awaited": "the host reads a tensor",
    "pinned_buffer_is_refilled": "the host writes a tensor",
    "freed_while_in_use": "Call record_stream() on the freed tensor",
    "layer_on_a_side_stream": "in forward at torch/nn/modules/linear.py",
    "download_is_saved": "the host reads it in save",
    "offloaded_layer_is_used": "the host reads a tensor",
    "running_mean_is_read": "writes it in native_batch_norm",
    "race_is_caught": "may still be writing",
    "other_thread": "writes a tensor (float32 [4]) that the default stream of cuda:0 may",
    "collective_on_a_side_stream": "writes it in all_reduce",
}
UNSUPPORTED = {
    "bare_backend": "a call on ProcessGroupNCCL outside its group",
    "flight_recorder": "NCCL's flight recorder",
    "memory_pool": "CUDA memory pools",
    "pool_in_a_thread": "CUDA memory pools",
    "runtime_call": "the CUDA runtime's cudaStreamCreate()",
    "gpu_time": "a test of GPU time",
    "extension": "the CUDA extension fused",
    "symmetric_memory": "symmetric memory",
    "half_fft": "a Fourier transform in half precision",
    "shared_event": "CUDA IPC",
    "cuda_only_operator": "the CUDA-only kernel aten::_fused_dropout",
    "driver_call": "the driver call torch._C._cuda_getCurrentBlasHandle()",
}
LIBRARY = """\
import torch

def total(x):
    with torch.cuda.stream(torch.cuda.Stream()):
        return x.sum().item()
"""


@pytest.fixture(scope="module")
def wrong(make_suite):
    suite = make_suite(Path(__file__).parent / "suites" / "wrong")
    suite.write({f"site-packages/{name}.py": LIBRARY for name in ("careless", "forgiven")})
    options = ["-o", "pythonpath=site-packages", "-o", "distgpu_allow_races_in=forgiven"]
    return suite.run("--distgpu-simulate-gpus=2", *options, dynamo=True)


@pytest.mark.parametrize("name", ERRORS)
def test_error(wrong, name):
    outcome = wrong[f"test_{name}"]
    assert outcome.status == "failed"
    assert ERRORS[name] in outcome.text
    assert "_simulate/" not in outcome.text


@pytest.mark.parametrize("name", RACES)
def test_a_race_names_both_lines(wrong, name):
    outcome = wrong[f"test_{name}"]
    assert outcome.status == "failed"
    assert RACES[name] in outcome.text
    for which in ("first", "second"):
        assert f" at test_it.py:{wrong.line(f'{which} {name}')}\n" in outcome.text


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_skip_names_the_feature(wrong, name):
    outcome = wrong[f"test_{name}"]
    assert outcome.status == "skipped"
    assert f"simulated GPUs cannot run {UNSUPPORTED[name]}" in outcome.text


@pytest.mark.parametrize("name", ["in_an_allowed_library", "in_torch", "without_strict"])
def test_a_race_that_is_let_through(wrong, name):
    assert wrong[f"test_race_{name}"].status == "passed", wrong.output


def test_allowed_races_are_listed(wrong):
    listed = [line for line in wrong.output.splitlines() if "failed no test" in line]
    assert any("race in forgiven" in line and "sum at forgiven.py:5" in line for line in listed)
    assert any("race in torch" in line and "sharded_grad_scaler.py" in line for line in listed)


def test_a_rank_is_warned_off_the_gpu_of_another(wrong):
    assert wrong["test_checkpoint_lands_on_another_ranks_gpu"].status == "passed"
    line = wrong.line("load")
    assert f"test_it.py:{line}: UserWarning: rank 1 allocates on cuda:0" in wrong.output
