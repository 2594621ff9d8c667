"""One program for each error that CUDA raises and the CPU does not. They hold on real GPUs too."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytestmark = pytest.mark.gpu


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def unscale(device):
    found, scale = torch.zeros(1, device=device), torch.ones(1, device=device)
    torch._amp_foreach_non_finite_check_and_unscale_([scale.bfloat16()], found, scale)


def through_lstm_in_eval(device):
    nn.LSTM(2, 2).to(device).eval()(torch.ones(3, 1, 2, device=device))[0].sum().backward()


def ones(device, *shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=device)


MIXED = "expected scalar type BFloat16 but found Float"
REFUSED = {
    "mm": (lambda d: ones(d, 2, 2).long().matrix_power(2), "\"addmm_cuda\" not .* for 'Long'"),
    "bmm": (lambda d: torch.bmm(*[ones(d, 1, 2, 2).int()] * 2), "\"baddbmm_cuda\" not .* 'Int'"),
    "mv": (lambda d: ones(d, 2, 2).long() @ ones(d, 2).long(), "not implemented for 'Long'"),
    "dot": (lambda d: ones(d, 2).long() @ ones(d, 2).long(), "not implemented for 'Long'"),
    "layer_norm": (lambda d: nn.LayerNorm(4, device=d)(ones(d, 2, 4).bfloat16()), MIXED),
    "group_norm": (lambda d: nn.GroupNorm(2, 4, device=d)(ones(d, 2, 4, 4).bfloat16()), MIXED),
    "equal_to_a_cpu_number": (lambda d: ones(d).equal(ones("cpu")), "on the same device"),
    "cpu_index": (lambda d: ones(d, 2).index_select(0, torch.tensor(0)), "on the same device"),
    "cat_with_nothing": (lambda d: torch.cat([ones("cpu", 0), ones(d, 2)]), "on the same device"),
    "unscale": (unscale, "not implemented for 'BFloat16'"),
    "histogram": (lambda d: torch.histogram(ones(d, 4), 2), "from the 'CUDA' backend"),
    "sparse_reduction": (
        lambda d: torch.sparse.mm(ones(d, 2, 2).to_sparse_csr(), ones(d, 2, 2), "amax"),
        "CUDA' backend",
    ),
    "long_assertion": (
        lambda d: [torch._assert_async(ones(d, 1), "x" * length) for length in (1, 255)],
        "Message length must be smaller than 255",
    ),
    "rnn_in_eval": (through_lstm_in_eval, "RNN backward can only be called in training mode"),
}

BYTES, LONGS, HALVES = torch.uint8, torch.int64, torch.float16
# Each gets ones of the dtype, in the shape (1, 1, 4, 4).
LACKING = {
    "addbmm": (LONGS, lambda x: torch.addbmm(x[0, 0], x[0], x[0])),
    "vdot": (LONGS, lambda x: torch.vdot(x.flatten(), x.flatten())),
    "convolution": (LONGS, lambda x: F.conv2d(x, x)),
    "avg_pool2d": (LONGS, lambda x: F.avg_pool2d(x, 2)),
    "avg_pool3d": (LONGS, lambda x: F.avg_pool3d(x, 1)),
    "max_pool2d": (BYTES, lambda x: F.max_pool2d(x, 2)),
    "max_pool3d": (BYTES, lambda x: F.max_pool3d(x, 1)),
    "bilinear": (BYTES, lambda x: F.interpolate(x, 2, mode="bilinear")),
    "bicubic": (BYTES, lambda x: F.interpolate(x, 2, mode="bicubic")),
    "bilinear_aa": (BYTES, lambda x: F.interpolate(x, 2, mode="bilinear", antialias=True)),
    "bicubic_aa": (BYTES, lambda x: F.interpolate(x, 2, mode="bicubic", antialias=True)),
    "dropout_backward": (LONGS, lambda x: torch.ops.aten.native_dropout_backward(x, x > 0, 2)),
    "angle": (HALVES, torch.angle),
    "histc": (HALVES, torch.histc),
    "igamma": (HALVES, lambda x: x.igamma(x)),
    "igammac": (HALVES, lambda x: x.igammac(x)),
    "scatter_reduce": (torch.bool, lambda x: x.scatter_reduce(3, x.long(), x, "amax")),
}


def ctc_loss(x):
    return F.ctc_loss(
        x.view(8, 1, 8), torch.ones(1, 1, dtype=torch.long, device=x.device), [8], [1]
    )


NONDETERMINISTIC = {
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x[0], 3),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(x, 3),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x[0], 3),
    "avg_pool3d": lambda x: F.avg_pool3d(x, 2),
    "fractional_max_pool2d": lambda x: F.fractional_max_pool2d(x[0], 2, 2),
    "fractional_max_pool3d": lambda x: F.fractional_max_pool3d(x, 2, 2),
    "upsample_linear1d": lambda x: F.interpolate(x[0, 0], 8, mode="linear"),
    "grid_sampler_2d": lambda x: F.grid_sample(x[0], x[0, ..., :2], align_corners=True),
    "ctc_loss": ctc_loss,
    "reflection_pad1d": lambda x: F.pad(x[0, 0], (1, 1), "reflect"),
    "upsample_bicubic2d_aa": lambda x: F.interpolate(x[0], 2, mode="bicubic", antialias=True),
    "nll_loss2d": lambda x: F.cross_entropy(x[0], x[0, :, 0].long()),
    "embedding_bag": lambda x: F.embedding_bag(x[0, 0, 0].long(), x[0, 0, 0], mode="max"),
    "histc": lambda x: x * x.detach().histc(4),
    "bincount": lambda x: x * x.flatten().long().bincount(x.detach().flatten()),
    "median": lambda x: x.median(2).values,
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_only_on_a_gpu(name):
    program, words = REFUSED[name]
    program("cpu")
    with pytest.raises(RuntimeError, match=words):
        program("cuda")


def test_elementwise_operators_take_a_cpu_number():
    x, two = ones("cuda", 1), torch.tensor(2.0)
    results = x * two, two - x, x.masked_fill(x > 0, two), torch.where(x > 0, two, x)
    assert [result.item() for result in results] == [2, 1, 2, 2]


@pytest.mark.parametrize("name", LACKING)
def test_a_dtype_that_cuda_lacks(name):
    dtype, program = LACKING[name]
    program(ones("cpu", 1, 1, 4, 4, dtype=dtype))
    program(ones("cuda", 1, 1, 4, 4))
    with pytest.raises(RuntimeError, match=r"not implemented for|not supported|unable to find"):
        program(ones("cuda", 1, 1, 4, 4, dtype=dtype))


def test_calls_that_need_no_kernel_for_such_a_dtype():
    image, half = ones("cuda", 1, 1, 4, 4, dtype=BYTES), ones("cuda", 1, dtype=HALVES)
    assert F.interpolate(image, 4, mode="bilinear").equal(image)
    assert half.igamma(half.bfloat16()).dtype == torch.float32
    with pytest.raises(RuntimeError, match="not implemented for 'Byte'"):
        F.interpolate(image, 2, mode="bilinear")


def test_only_the_maximum_of_a_bag_has_no_backward_in_bfloat16():
    weight = ones("cuda", 2, 2, dtype=torch.bfloat16).requires_grad_()
    bags = ones("cuda", 1, 2, dtype=torch.long)
    F.embedding_bag(bags, weight, mode="sum").sum().backward()
    F.embedding_bag(bags, weight.half(), mode="max").sum().backward()
    with pytest.raises(RuntimeError, match="not implemented for 'BFloat16'"):
        F.embedding_bag(bags, weight, mode="max").sum().backward()


@pytest.mark.parametrize("name", NONDETERMINISTIC)
def test_no_deterministic_backward(deterministic, name):
    x = torch.rand(1, 1, 4, 4, 4, requires_grad=True)
    NONDETERMINISTIC[name](x).sum().backward()
    with pytest.raises(RuntimeError, match=f"{name}.* does not have a deterministic"):
        NONDETERMINISTIC[name](x.cuda()).sum().backward()


def test_no_attention_kernel():
    x = torch.ones(1, 1, 2, 8, device="cuda")
    only_flash = nn.attention.sdpa_kernel(nn.attention.SDPBackend.FLASH_ATTENTION)
    with only_flash, pytest.raises(RuntimeError, match="No available kernel"):
        F.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize("kind", [torch.cuda.Event, torch.Event])
def test_elapsed_time_too_early(kind):
    start, end = kind(enable_timing=True), kind(enable_timing=True)
    start.record()
    torch.cuda.synchronize()
    x = torch.ones(512, 512, device="cuda")
    for _ in range(20):  # to keep a real GPU busy
        x = x.exp().log()
    end.record()
    with pytest.raises(RuntimeError, match="Both events must be completed"):
        start.elapsed_time(end)
