"""Trains a wrapped model beside a plain copy, for steps that `assert_parity` cannot express."""

import contextlib
import copy

import pytest
import torch

from fsdp_lite import full_state_dict, local_shard
from fsdp_lite._training.fsdp_tensor import FSDPTensor


def mean_square(model, x):
    model(x).square().mean().backward()


class Twins:
    """`plain` sees each whole batch and `wrapped` this rank's rows, both in float64."""

    def __init__(self, comms, build, wrap):
        self._comms = comms
        self._generator = torch.Generator().manual_seed(1)
        torch.default_generator.manual_seed(0)  # torch.manual_seed() formats three tracebacks
        self.plain = build().to(comms.device, torch.float64)
        self.wrapped = wrap(copy.deepcopy(self.plain))
        self.models = self.plain, self.wrapped
        # Momentum and decay move a parameter whose gradient is zero where it should be None.
        self.optimizers = [
            torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
            for model in self.models
        ]

    def batches(self, marked=True):
        """Rows of width 6. Column 0 is positive only in marked rows, which rank 0 gets."""
        x = torch.randn(12, 6, generator=self._generator, dtype=torch.float64)
        x[:, 0] = -x[:, 0].abs()
        x[:2, 0] *= -1 if marked else 1
        x = x.to(self._comms.device)
        return x, x.chunk(self._comms.world_size)[self._comms.rank].clone()

    def both(self, action=mean_square, *, marked=True, sync=True):
        whole, mine = self.batches(marked)
        expected = action(self.plain, whole)
        with contextlib.nullcontext() if sync else self.wrapped.no_sync():
            return expected, action(self.wrapped, mine)

    def step(self):
        """Compares the gradients, steps, and compares the weights."""
        self._compare_own_parts(lambda parameter: parameter.grad)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self._compare_own_parts(lambda parameter: parameter)

    def _compare_own_parts(self, pick):
        """Each rank checks what it holds, which is far quicker than gathering."""
        pairs = zip(self.plain.named_parameters(), self.wrapped.parameters(), strict=True)
        for (name, plain), wrapped in pairs:
            expected, found = pick(plain), pick(wrapped)
            assert (found is None) == (expected is None), name
            if found is None:
                continue
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype), name
            own = self._own_part(found, wrapped)
            part = self._own_part(expected, wrapped)
            assert torch.allclose(own, part, 1e-7, 1e-7), f"{name}: {own} is not {part}"

    def _own_part(self, tensor, parameter):
        if isinstance(tensor, FSDPTensor):
            return local_shard(tensor)
        whole = tensor.detach().to_dense().flatten()
        return whole[parameter._run.cut.edges.span] if isinstance(parameter, FSDPTensor) else whole

    def assert_same_state(self):
        torch.testing.assert_close(full_state_dict(self.wrapped), self.plain.state_dict())

    def train(self, action=mean_square):
        self.take_steps(action, action, action)

    def take_steps(self, *actions):
        """One for each action. Every other batch has marked rows, starting with the first."""
        for step, action in enumerate(actions):
            self.both(action, marked=step % 2 == 0)
            assert any(parameter.grad is not None for parameter in self.plain.parameters())
            self.step()
        self.assert_same_state()


@pytest.fixture
def twins(with_comms):
    return lambda build, wrap: Twins(with_comms, build, wrap)
