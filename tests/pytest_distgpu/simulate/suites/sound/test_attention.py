"""Each fused kernel against attention that autograd differentiates on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

pytestmark = pytest.mark.gpu
FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


def with_gradients(attend, inputs, device):
    dtype = torch.float16 if device == "cuda" else torch.float32
    leaves = [each.half().to(device, dtype).requires_grad_() for each in inputs]
    out = attend(*leaves)
    return [each.float().cpu() for each in (out, *torch.autograd.grad(out.sin().sum(), leaves))]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    ("backend", "shapes", "options"),
    [
        (
            FLASH,
            [(2, 4, 6, 8), (2, 2, 6, 8), (2, 2, 6, 8)],
            {"enable_gqa": True, "is_causal": True},
        ),
        (FLASH, [(1, 2, 3, 5), (1, 2, 6, 5), (1, 2, 6, 5)], {"scale": 0.3}),
        (EFFICIENT, [(1, 2, 3, 8), (1, 2, 6, 8), (1, 2, 6, 16)], {"is_causal": True}),
        (EFFICIENT, [(2, 2, 3, 8), (2, 2, 6, 8), (2, 2, 6, 8), (1, 2, 3, 6)], {}),
        (SDPBackend.CUDNN_ATTENTION, [(1, 2, 6, 8)] * 3, {"is_causal": True}),
    ],
    ids=["grouped", "padded", "wide_values", "bias", "cudnn"],
)
def test_fused_kernel(backend, shapes, options):
    def attend(*tensors):
        return F.scaled_dot_product_attention(*tensors, **options)

    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in shapes]
    with sdpa_kernel(backend):
        found = with_gradients(attend, inputs, "cuda")
    with sdpa_kernel(SDPBackend.MATH):
        assert_same(found, with_gradients(attend, inputs, "cpu"))


@pytest.mark.parametrize("backend", [FLASH, EFFICIENT], ids=["flash", "efficient"])
def test_backward_repeats_the_dropout(backend):
    torch.manual_seed(0)
    inputs = [torch.randn(1, 1, 8, 8), torch.randn(1, 1, 8, 8), torch.eye(8)[None, None]]
    with sdpa_kernel(backend):
        found = with_gradients(
            lambda *each: F.scaled_dot_product_attention(*each, dropout_p=0.5), inputs, "cuda"
        )
    kept = found[0] != 0  # the values are the identity, so the output is the weights

    def attend(query, key, value):
        return ((query @ key.mT / 8**0.5).softmax(-1) * kept * 2) @ value

    assert 16 < kept.sum() < 48
    assert_same(found, with_gradients(attend, inputs, "cpu"))


def test_memory_is_linear_in_the_length():
    x = torch.ones(1, 1, 512, 8, device="cuda", dtype=torch.float16, requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 10 * x.nbytes


@pytest.mark.parametrize("left", [-1, 1])
def test_packed_sequences(left):
    torch.manual_seed(0)
    inputs, starts = [torch.randn(7, 2, 8) for _ in range(3)], torch.tensor([0, 3, 7]).int().cuda()
    seen = (
        torch.block_diag(torch.ones(3, 3), torch.ones(4, 4)).tril().triu(-left if left > 0 else -7)
    )

    def packed(*tensors):
        return varlen_attn(*tensors, starts, starts, 4, 4, window_size=(left, 0))

    def masked(*tensors):
        heads_first = (each.transpose(0, 1) for each in tensors)
        return F.scaled_dot_product_attention(*heads_first, seen.bool()).transpose(0, 1)

    assert_same(with_gradients(packed, inputs, "cuda"), with_gradients(masked, inputs, "cpu"))
