"""Mixed precision: what is sent and stored in which dtype, and where an argument is rounded."""

import copy
import functools
import itertools

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fsdp_lite import FSDP, MixedPrecision, ModuleWrapPolicy, ShardingStrategy, full_state_dict
from pytest_distgpu import record_collectives

by_layer = functools.partial(FSDP, auto_wrap_policy=ModuleWrapPolicy({nn.Linear}))
BFLOAT16 = MixedPrecision(torch.bfloat16)


def test_dtypes_of_traffic_weights_and_gradients(with_comms):
    strategies = [ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD]
    for strategy, reduce_dtype in itertools.product(strategies, [None, torch.float32, torch.half]):
        print(strategy, reduce_dtype)
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.LayerNorm(7), nn.Linear(7, 1))
        plain, x = plain.to(with_comms.device), torch.randn(2, 4, 6, device=with_comms.device)
        precision = MixedPrecision(torch.bfloat16, reduce_dtype)
        model = by_layer(
            copy.deepcopy(plain), mixed_precision=precision, sharding_strategy=strategy
        )
        with record_collectives() as calls:
            output = model(x[with_comms.rank])
            output.sum().backward()
        sent = {call.dtype for call in calls if call.dtype.is_floating_point}
        assert sent - {torch.bfloat16} == {reduce_dtype} - {None}
        torch.testing.assert_close(full_state_dict(model), plain.state_dict(), rtol=0, atol=0)

        low = plain.bfloat16()
        assert torch.equal(output, low(x[with_comms.rank].bfloat16()))
        grads = [torch.autograd.grad(low(rows.bfloat16()).sum(), low.parameters()) for rows in x]
        dtype = reduce_dtype or torch.bfloat16
        with FSDP.summon_full_params(model, with_grads=True):
            for parameter, one, other in zip(model.parameters(), *grads, strict=True):
                expected = (one.to(dtype) + other.to(dtype)).float() / 2
                torch.testing.assert_close(parameter.grad, expected)


def test_buffers_and_batch_norm(with_comms):
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    model.register_buffer("table", torch.ones(3))
    model = FSDP(model, mixed_precision=MixedPrecision(torch.bfloat16, None, torch.bfloat16))
    model(torch.randn(5, 6)).sum().backward()
    dtypes = [buffer.dtype for buffer in model.buffers()]
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32, torch.int64]
    assert model[1].running_mean.any()
    assert all(parameter.grad.dtype == torch.float32 for parameter in model.parameters())


class TimeEmbedding(nn.Linear):
    def forward(self, t):
        return super().forward(torch.stack([t.sin(), t.cos()], -1).to(self.weight.dtype))


def test_time_steps_keep_their_value(with_comms):
    steps = torch.tensor([997.0, 999.0, 1001.0])
    for casts in (True, False):
        torch.manual_seed(0)
        plain = nn.Sequential(TimeEmbedding(2, 2))
        precision = MixedPrecision(torch.bfloat16, cast_forward_inputs=casts)
        model = by_layer(copy.deepcopy(plain), mixed_precision=precision)
        assert torch.equal(model(steps), plain.bfloat16()(steps))


class Layers(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.linear, self.conv, self.rnn = nn.Linear(4, 4), nn.Conv1d(3, 3, 1), nn.LSTM(4, 4)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.code = code

    def forward(self, x):
        return self.code(self, x)


def assigns_rows(m, x):
    y = m.linear(x).clone()
    y[torch.tensor([1], device=x.device)] = x[:1]
    return y


USES = {
    "functional": lambda m, x: F.linear(x, m.linear.weight.tril(), bias=m.linear.bias),
    "operator": lambda m, x: (
        x @ m.linear.weight.T + torch.einsum("bij,j", x, m.linear.bias)[..., None]
    ),
    "conv": lambda m, x: m.conv(x),
    "rnn": lambda m, x: m.rnn(x)[0],
    "transformer": lambda m, x: m.block(x, src_mask=x[0, :, :3]),
    "mask_on_scores": lambda m, x: (m.linear(x) @ x.mT + x[..., :3]).softmax(-1) @ m.conv(x),
    "assignment": assigns_rows,
    "loss": lambda m, x: (
        F.mse_loss(m.linear(x), x) + F.smooth_l1_loss(m.conv(x), x) + F.huber_loss(m.conv(x), x)
    ),
    "recomputed": lambda m, x: checkpoint(m.linear, x, use_reentrant=False).sin(),
    "reentrant": lambda m, x: checkpoint(m.conv, x, use_reentrant=True).sin(),
}


def test_a_wide_argument_is_rounded_where_it_meets_a_weight(with_comms):
    for name, code in USES.items():
        print("case:", name)
        torch.manual_seed(0)
        plain = Layers(code).to(with_comms.device)
        x = torch.randn(2, 3, 4, device=with_comms.device, requires_grad=True)
        found = []
        for model in (FSDP(copy.deepcopy(plain), mixed_precision=BFLOAT16), plain):
            output = model(x).float()
            output.square().mean().backward()
            found.append((output, x.grad))
            x.grad = None
        torch.testing.assert_close(*found, atol=0.05, rtol=0.05)
    assert not torch.overrides.has_torch_function((x,))  # no mode has stayed on


def test_a_compiled_block_rounds_too(with_comms):
    graphs, layers = [], Layers(USES["operator"])
    low, x = copy.deepcopy(layers).bfloat16(), torch.randn(2, 3, 4)
    layers.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    model = FSDP(layers, mixed_precision=BFLOAT16)
    low.load_state_dict(full_state_dict(model))
    for _ in range(2):
        assert torch.equal(model(x), low(x.bfloat16()))
    assert len(graphs) == 1
