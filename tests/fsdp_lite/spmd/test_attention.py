"""When attention is traced as one op, and what stands in for that op off the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fsdp_lite import ProcessMesh, Shard
from fsdp_lite.spmd import TensorSpec, trace
from fsdp_lite.spmd._graph import FUSED_ATTENTION
from fsdp_lite.spmd._rules.attention import attend, attend_backward


def self_attention(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


def gradient_penalty(x):
    return torch.autograd.grad(self_attention(x), x, x, create_graph=True)[0].square()


@pytest.mark.parametrize(
    ("function", "is_fused"),
    [
        (lambda x: checkpoint(self_attention, x, use_reentrant=False), True),
        (gradient_penalty, False),
        (lambda x: F.scaled_dot_product_attention(x, x, x[..., :2]), False),
    ],
)
def test_split_heads_need_no_collective_fused_or_not(function, is_fused):
    program = trace(function, ProcessMesh([0, 1]), x=TensorSpec((2, 3, 5, 4), [Shard(1)], True))
    assert bool(program.find(FUSED_ATTENTION)) == is_fused
    assert program.collectives == []


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("has_mask", [False, True])
def test_the_stand_in_equals_the_cpu_kernel(is_causal, has_mask):
    torch.manual_seed(0)
    qkv = [torch.randn(2, *sizes, 4, requires_grad=True) for sizes in [(6, 3), (2, 5), (2, 5)]]
    options = {"attn_mask": torch.randn(3, 5) if has_mask else None, "scale": 0.3}
    expected = FUSED_ATTENTION(*qkv, 0.0, is_causal, **options)[0]
    grad = torch.randn_like(expected)
    with torch.inference_mode():
        copies = [tensor.clone() for tensor in qkv]
        output = attend(*copies, is_causal, **options)
        grads = attend_backward(grad.clone(), *copies, is_causal, **options)
    assert_close(output, expected)
    assert_close(grads, torch.autograd.grad(expected, qkv, grad))
