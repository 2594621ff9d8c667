"""What fails on GPUs fails on simulated ones, and what cannot be simulated skips."""

from pathlib import Path

import pytest

ERRORS = {
    "set_device_forgotten": "DistBackendError: NCCL error: invalid usage. Duplicate GPU detected",
    "set_device_forgotten_after_a_barrier": "rank 0 and rank 1 both on CUDA device cuda:0",
    "cpu_tensor": "RuntimeError: No backend type associated with device type cpu",
    "model_left_on_cpu": "RuntimeError: Expected all tensors to be on the same device",
    "no_such_device": "AcceleratorError: CUDA error: invalid device ordinal",
    "numpy": "TypeError: can't convert cuda:0 device type tensor to numpy",
    "mismatch": "collective mismatch in the shape of all_reduce",
    "both_receive": "on NCCL this hangs: ranks 0-1 both receive first",
    "wait_forgotten": "wait()",
}
RACES = {
    "read_before_write_ends": "reads a tensor (float32 [3]) that the default stream of cuda:0 may",
    "write_before_read_ends": "the default stream of cuda:0 writes a tensor",
    "event_recorded_too_early": "may still be writing",
    "download_is_not_awaited": "the host reads a tensor",
    "pinned_buffer_is_refilled": "the host writes a tensor",
    "other_thread": "writes a tensor (float32 [4]) that the default stream of cuda:0 may",
    "collective_on_a_side_stream": "writes it in all_reduce",
}
UNSUPPORTED = {
    "cuda_graph": "CUDA graphs",
    "graph_in_a_thread": "CUDA graphs",
    "graph_pool": "CUDA graphs",
    "runtime_call": "the CUDA runtime's cudaHostRegister()",
    "shared_event": "CUDA IPC",
    "custom_kernel": "the CUDA-only kernel suite::fused",
    "cuda_only_operator": "the CUDA-only kernel aten::_fused_dropout",
    "driver_call": "torch.cuda.current_blas_handle()",
    "compile": "torch.compile, which makes Triton kernels",
}


@pytest.fixture(scope="module")
def wrong(make_suite):
    return make_suite(Path(__file__).parent / "suites" / "wrong").run("--distgpu-simulate-gpus=2")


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
