"""One call that NCCL refuses and gloo does not, in tests that ask for different things."""

import pytest
import torch
import torch.distributed as dist

size = pytest.mark.world_size


def bitwise(group=None):
    dist.all_reduce(torch.ones(1, dtype=torch.int32), dist.ReduceOp.BOR, group)


def read_early():
    work = dist.all_reduce(x := torch.ones(1), async_op=True)
    x.clone()
    work.wait()


def test_plain(with_comms):
    bitwise()


def test_subgroup(with_comms):
    bitwise(dist.new_group())


@size(2)
def test_own_group_with_no_backend():
    dist.init_process_group()
    bitwise()


@pytest.mark.gpu
def test_asks_for_gpus(with_comms):
    bitwise()


@size(2, device="cpu", strict=True)
def test_asks_for_strict(with_comms):
    bitwise()


@size(2, device="cpu")
def test_asks_for_the_cpu(with_comms):
    bitwise()


@size(2, backend="gloo")
def test_asks_for_gloo(with_comms):
    bitwise()


@size(2)
def test_own_gloo_group():
    dist.init_process_group("gloo")
    bitwise(dist.new_group())


def test_gloo_subgroup(with_comms):
    bitwise(dist.new_group(backend="gloo"))


@size(2, strict=False)
def test_opts_out(with_comms):
    bitwise()


@size(2, check=False)
def test_unchecked(with_comms):
    bitwise()


@size(2, device="cpu")
def test_a_missing_wait_on_gloo(with_comms):
    read_early()


@size(2, strict=False)
def test_a_missing_wait_that_opts_out(with_comms):
    read_early()
