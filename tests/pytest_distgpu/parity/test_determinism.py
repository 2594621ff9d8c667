"""On GPUs, TF32 and nondeterministic kernels are off while assert_parity runs.

Each test has ranks of its own, so the settings that it changes end with it.
"""

import contextlib
import warnings

import pytest
import torch
from torch import nn

from pytest_distgpu import assert_parity

pytestmark = pytest.mark.world_size(1, device="cpu")

SETTINGS = {
    "matmul": lambda: torch.backends.cuda.matmul.allow_tf32,
    "cudnn": lambda: torch.backends.cudnn.allow_tf32,
    "benchmark": lambda: torch.backends.cudnn.benchmark,
    "any_algorithm": lambda: not torch.are_deterministic_algorithms_enabled(),
    "any_convolution": lambda: not torch.backends.cudnn.deterministic,
    "precision": torch.get_float32_matmul_precision,
    "mode": torch.get_deterministic_debug_mode,
    "fill": lambda: torch.utils.deterministic.fill_uninitialized_memory,
    "new_matmul": lambda: torch.backends.cuda.matmul.fp32_precision,
    "new_conv": lambda: torch.backends.cudnn.conv.fp32_precision,
    "new_rnn": lambda: torch.backends.cudnn.rnn.fp32_precision,
}


def settings():
    found = {}
    for name, read in SETTINGS.items():
        with contextlib.suppress(RuntimeError, AttributeError):  # mixed interfaces; an old torch
            found[name] = read()
    return found


@pytest.fixture(autouse=True)
def gpu_generator(with_comms, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: torch.zeros(1))


class SeemsOnGpu(nn.Parameter):
    is_cuda = True


def run(during, kind=SeemsOnGpu):
    model = nn.Linear(2, 2)
    model.marker = kind(torch.zeros(1), requires_grad=False)

    def loss_fn(model, batch):
        during()
        return model(batch).square().mean()

    assert_parity(model, lambda model: model, [torch.randn(2, 2)], loss_fn)


CHOICES = {
    "defaults": lambda: None,
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "fp32_precision": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "strictly_deterministic": lambda: torch.set_deterministic_debug_mode("error"),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_they_are_off_during_the_run_and_restored_after_it(with_comms, choice):
    torch.backends.cudnn.benchmark = True
    CHOICES[choice]()
    before, seen = settings(), []
    run(lambda: seen.append(settings()))
    assert settings() == before
    assert len(seen) == 2
    for during in seen:
        assert [during[name] for name in list(SETTINGS)[:5]] == [False] * 5
        assert "tf32" not in during.values()
        assert during["mode"] == max(before["mode"], 1)


def test_they_are_restored_after_a_failure(with_comms):
    before = settings()
    with pytest.raises(ZeroDivisionError):
        run(lambda: 1 / 0)
    assert settings() == before


def test_an_op_with_no_deterministic_kernel_still_runs(with_comms):
    warnings.simplefilter("error")
    target = torch.zeros(1)
    run(lambda: target.put_(torch.tensor([0]), torch.ones(1)))
    assert target == 1


def test_nothing_changes_on_the_cpu(with_comms):
    seen = []
    run(lambda: seen.append(settings()), nn.Parameter)
    assert seen == [settings()] * 2
