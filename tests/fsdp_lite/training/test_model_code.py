"""Ordinary model code gives the plain result under each wrapper."""

import collections
import dataclasses
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fsdp_lite import DDP, FSDP, ModuleWrapPolicy, ShardingStrategy, SizeWrapPolicy

pytestmark = [pytest.mark.world_size(2), pytest.mark.cpu_suffices]


class Block(nn.Module):
    """Two layers and a scale, and a forward that the test supplies."""

    def __init__(self, forward=None):
        super().__init__()
        self.a, self.b = nn.Linear(6, 6), nn.Linear(6, 6)
        self.scale = nn.Parameter(torch.rand(6) + 0.5)
        self.code = forward or (lambda m, x: m.b(m.a(x).tanh()) * m.scale)

    def forward(self, *args, **kwargs):
        return self.code(self, *args, **kwargs)


class Net(nn.Module):
    def __init__(self, outer=None, inner=None):
        super().__init__()
        self.first = nn.Linear(6, 6)
        self.u, self.v, self.w = Block(), Block(inner), Block()
        self.code = outer or (lambda m, x: m.w(m.v(m.u(m.first(x)))))

    def forward(self, x):
        return self.code(self, x)


def by_block(strategy):
    policy = ModuleWrapPolicy({Block})
    return functools.partial(FSDP, auto_wrap_policy=policy, sharding_strategy=strategy)


WRAPPERS = {
    "full_shard": by_block(ShardingStrategy.FULL_SHARD),
    "shard_grad_op": by_block(ShardingStrategy.SHARD_GRAD_OP),
    "no_shard": by_block(ShardingStrategy.NO_SHARD),
    "ddp": functools.partial(DDP, find_unused_parameters=True, bucket_cap_mb=1e-4),
}


def cases(**named):
    return pytest.mark.parametrize("case", named.values(), ids=list(named))


def one_backward(model, x):
    model(x).square().mean().backward()


# What only marked rows reach is used, then unused, and then used again.
THREE_STEPS = 3 * [one_backward]


@pytest.fixture
def train(twins):
    """All wrappers share one launch. A second step meets what the first has left and predicted."""

    def train(build, action=one_backward, *later):
        for name, wrap in WRAPPERS.items():
            print("wrapper:", name)
            twins(build, wrap).take_steps(action, *later or [action])

    return train


def where_marked(raw, layer, x):
    marked = raw[:, :1] > 0
    return torch.where(marked, layer(x), x) if marked.any() else x


def discard(_, kept):
    return kept


def without_grad(module, x):
    with torch.no_grad():
        return module(x)


@cases(
    twice=lambda m, x: m.v(m.u(m.v(m.v(x)))),
    not_at_all=lambda m, x: m.w(x),
    reversed=lambda m, x: m.first(m.u(m.v(m.w(x)))),
    parallel=lambda m, x: m.u(x) * m.v(x) + m.w(x),
    output_dropped=lambda m, x: discard(m.v(x), m.u(x)) + discard(m.v(x), m.w(x)),
    detached=lambda m, x: m.w(m.u(x).detach()) + m.v(x),
    under_no_grad=lambda m, x: m.u(x) - without_grad(m.u, x.flip(1)) * without_grad(m.v, x),
    in_place_on_output=lambda m, x: m.w(m.u(x).relu_().add(1)).mul_(2),
    reads_weight_of_unit=lambda m, x: F.linear(m.w(m.u(x)), m.u.a.weight, m.v.b.bias),
    calls_layer_of_unit=lambda m, x: m.u(m.v.a(m.v(m.u.b(x)))),
    penalty_in_forward=lambda m, x: m.w(m.u(x)) + sum(p.norm() for p in m.parameters()) / 50,
    keyword_input=lambda m, x: m.w(x=m.u(x=x)),
)
def test_ways_to_call_units(train, case):
    train(lambda: Net(outer=case))


def test_an_output_that_only_one_rank_uses(train):
    train(lambda: Net(lambda m, x: m.w(where_marked(x, m.v(x).mul, m.u(x)))), *THREE_STEPS)


def clamps_through_data(m, x):
    m.a.weight.data.clamp_(-0.2, 0.2)
    m.b.weight.data = torch.renorm(m.b.weight.data, 2, 0, 0.3)
    with torch.no_grad():
        m.scale.mul_(0.9)
    return m.b(m.a(x)) * m.scale


@cases(
    identity=lambda m, x: x,
    one_layer_unused=lambda m, x: m.a(x),
    returns_a_weight=lambda m, x: m.scale.expand_as(x),
    returns_a_view=lambda m, x: m.a(x).view(-1, 2, 3).flatten(1),
    weight_twice=lambda m, x: m.a(m.a(x)) @ m.a.weight[:, :].t(),
    detached_weight=lambda m, x: m.a(x) @ m.b.weight.detach(),
    asks_for_parameters=lambda m, x: m.a(x) * isinstance(m.scale, nn.Parameter) * m.scale.numel(),
    writes_to_weights=clamps_through_data,
)
def test_code_inside_a_unit(train, case):
    train(lambda: Net(inner=case))


@cases(
    some_layers=lambda m, x, raw: m.b(where_marked(raw, m.a, x)),
    all_layers=lambda m, x, raw: where_marked(raw, m.a, x),
    checkpointed=lambda m, x, raw: where_marked(
        raw, lambda x: checkpoint(m.a, x, use_reentrant=False), x
    ),
)
def test_parameters_that_only_one_rank_uses(train, case):
    train(lambda: Net(lambda m, x: m.w(m.v(m.u(x), x)), case), *THREE_STEPS)
    train(lambda: Net(lambda m, x: m.w(m.v(x, x)), case))


@pytest.mark.world_size(3)
def test_parameters_that_two_ranks_leave_unused(train):
    def inner(m, x, raw):
        return where_marked(raw, m.a, x)

    train(lambda: Net(lambda m, x: m.w(m.v(m.u(x), x)), inner), *THREE_STEPS)


@cases(
    recomputed_later=lambda m, x, raw: m.v(m.w(m.u(m.u(x))), raw),
    recomputed_less=lambda m, x, raw: where_marked(raw, torch.sin, m.v(m.w(m.u(x)), raw)),
    output_unused=lambda m, x, raw: where_marked(raw, m.v(m.w(m.u(x)), raw).mul, x),
    no_grad_inside=lambda m, x, raw: m.v(m.w(x) + without_grad(m.u, x), raw),
)
def test_ranks_that_recompute_several_units_differently(train, case):
    def outer(m, x):
        return checkpoint(case, m, m.first(x), x, use_reentrant=False)

    train(lambda: Net(outer, lambda m, x, raw: where_marked(raw, m.a, x)), *THREE_STEPS)


def test_a_checkpointed_unit_that_passes_its_input_on(train):
    def outer(m, x):
        return checkpoint(lambda y: m.u(m.v(y).sin()), x, use_reentrant=False)

    train(lambda: Net(outer, lambda m, x: x))


@pytest.mark.parametrize("input_needs_grad", [False, True])
def test_a_rank_that_uses_no_parameter_at_all(twins, input_needs_grad):
    for wrap in WRAPPERS.values():
        pair = twins(lambda: Block(lambda m, x: where_marked(x, m.a, x)), wrap)
        pair.both(lambda m, x: m(x.requires_grad_(input_needs_grad)).square().mean().backward())
        pair.step()


Pair = collections.namedtuple("Pair", "value count")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    value: torch.Tensor


@cases(
    nested=(lambda y: {"a": [None, (y, 3)], "b": "text"}, lambda out: out["a"][1][0]),
    named_tuple=(lambda y: Pair(y, y.argmax()), lambda out: out.value),
    dataclass=(Record, lambda out: out.value),
    distribution=(lambda y: torch.distributions.Normal(y, 1.0), lambda out: out.mean),
    closure=(lambda y: lambda: y, lambda out: out()),
    view_changed_in_place=(lambda y: (y + 0)[:, :], lambda out: out.mul_(2)),
)
def test_outputs_of_any_structure(train, case):
    pack, unpack = case

    def build():
        return Net(
            lambda m, x: pack(m.w(unpack(m.v(m.u(x))))), lambda m, x: pack(m.b(m.a(x).tanh()))
        )

    train(build, lambda model, x: unpack(model(x)).square().mean().backward())


@pytest.mark.parametrize("with_output", [True, False])
def test_a_loss_kept_on_a_module(train, with_output):
    def stashes(m, x):
        y = m.a(x)
        m.extra = (m.b(y) * m.scale).square().mean()
        return y

    def action(model, x):
        loss = model(x).square().mean()
        extra = getattr(model, "module", model).v.extra
        (loss + extra if with_output else extra).backward()

    train(lambda: Net(inner=stashes), action)


def test_a_view_of_a_weight_outlives_its_unit(train):
    def stashes(m, x):
        m.kept = m.b.weight.t()
        return m.a(x)

    train(lambda: Net(lambda m, x: m.w(m.v(x)) @ m.v.kept, stashes))


def two_forwards_one_backward(model, x):
    (model(x) * model(x.flip(1))).mean().backward()


def two_forwards_two_backwards(model, x):
    one, other = model(x).square().mean(), model(x.flip(1)).mean()
    one.backward()
    other.backward()


def forward_without_backward(model, x):
    before = model(x * 2)
    loss = model(x).square().mean()
    after = model(x * 3)
    loss.backward()
    return before, after


def backward_twice(model, x):
    y = model(x)
    y.mean().backward(retain_graph=True)
    y.square().mean().backward()


def evaluates_between(model, x):
    loss = model(x).square().mean()
    with torch.no_grad():
        model(x)
    with torch.inference_mode():
        model(x)
    loss.backward()


def gradient_penalty(model, x):
    y = model(x.requires_grad_())
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (y.mean() + slope.square().mean()).backward()


def some_inputs(model, x):
    model(x).square().mean().backward(inputs=list(model.parameters())[3:9:2])


def failed_backward_first(model, x):
    def fail(grad):
        raise OverflowError

    start = x.clone().requires_grad_() * 1
    start.register_hook(fail)
    with pytest.raises(OverflowError):
        model(start).mean().backward()
    model.zero_grad()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(x[:, :5])
    model(x).square().mean().backward()


def offloads_activations(model, x):
    with torch.autograd.graph.save_on_cpu():
        loss = model(x).square().mean()
    loss.backward()


@cases(
    feeds_itself=lambda model, x: model(model(x)).square().mean().backward(),
    **{
        action.__name__: action
        for action in (
            two_forwards_one_backward,
            two_forwards_two_backwards,
            forward_without_backward,
            backward_twice,
            evaluates_between,
            gradient_penalty,
            some_inputs,
            failed_backward_first,
            offloads_activations,
        )
    },
)
def test_training_loops(train, case):
    train(Net, case)


def test_a_derivative_taken_inside_forward(train):
    def force(m, x):
        energy = m.v(m.u(x.requires_grad_())).sum()
        return m.w(torch.autograd.grad(energy, x, create_graph=True)[0])

    train(lambda: Net(force))


@pytest.mark.parametrize("reentrant", [False, True])
@cases(
    each_unit=lambda ck: Net(lambda m, x: ck(m.w, ck(m.v, ck(m.u, m.first(x))))),
    two_units=lambda ck: Net(lambda m, x: m.w(ck(lambda y: m.v(m.u(y)).sin(), m.first(x)))),
    unit_twice=lambda ck: Net(lambda m, x: ck(m.u, m.u(ck(m.u, m.first(x))))),
    unit_and_parent=lambda ck: Net(lambda m, x: ck(lambda y: m.first(m.u(y)), m.first(x))),
    inside_unit=lambda ck: Net(inner=lambda m, x: m.b(ck(lambda y: m.a(y).tanh() * m.scale, x))),
    weight_as_input=lambda ck: Net(inner=lambda m, x: ck(F.linear, m.a(x), m.b.weight)),
    nested=lambda ck: Net(
        lambda m, x: m.w(ck(m.v, m.u(x))), lambda m, x: ck(lambda y: m.b(ck(m.a, y).tanh()), x)
    ),
    borrowed=lambda ck: Net(lambda m, x: m.w(ck(lambda y: m.v.a(y).tanh(), m.u(x)))),
)
def test_activation_checkpointing(train, case, reentrant):
    def build():
        return case(functools.partial(checkpoint, use_reentrant=reentrant))

    train(build, one_backward, two_forwards_one_backward)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_wrapper(train, reentrant):
    def action(model, x):
        checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).square().mean().backward()

    train(Net, action)


def tied():
    net = Net()
    net.w.a.weight = net.u.b.weight
    net.v.scale = net.first.bias
    return net


def shared_unit():
    net = Net()
    net.w = net.u
    return net


def shared_layer():
    net = Net()
    net.w.a = net.u.a
    return net


def partly_frozen():
    net = Net()
    net.v.requires_grad_(False)
    net.u.a.weight.requires_grad_(False)
    net.first.requires_grad_(False)
    return net


def odd_parameters():
    net = Net(inner=lambda m, x: (m.a(x) * m.gain * m.phase).abs() + m.none.sum() + m.count)
    net.v.gain = nn.Parameter(torch.tensor(1.5))
    net.v.none = nn.Parameter(torch.empty(0, 3))
    net.v.phase = nn.Parameter(torch.randn(6))
    net.v.count = nn.Parameter(torch.tensor(3), requires_grad=False)
    net.v.a.weight = nn.Parameter(torch.randn(6, 6).t())
    return net


@cases(**{f.__name__: f for f in (tied, shared_unit, shared_layer, partly_frozen, odd_parameters)})
def test_kinds_of_parameter(train, case):
    train(case)


def test_freezing_and_thawing_between_steps(twins):
    for wrap in WRAPPERS.values():
        pair = twins(partly_frozen, wrap)
        for index in (0, 2, 4, 7, 8):
            for model in pair.models:
                parameter = list(model.parameters())[index]
                parameter.requires_grad_(not parameter.requires_grad)
            pair.both()
            pair.step()
        pair.take_steps(one_backward)


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 6, padding_idx=0)
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(1, 3, 3, padding=1))
        self.rnn = nn.LSTM(6, 6, batch_first=True)
        layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.gains = nn.ParameterList([torch.rand(6), torch.rand(6)])
        self.heads = nn.ModuleDict({"a": nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 2))})
        self.last = nn.utils.spectral_norm(nn.Linear(2, 2))

    def forward(self, x):
        y = self.conv(x[:, None]) + self.table(x[:, :3].abs().long().clamp(max=4))
        padding = torch.tensor([False, False, True], device=x.device).expand(len(x), 3)
        y = self.encoder(self.rnn(y)[0], src_key_padding_mask=padding)[:, :2]
        for gain in self.gains:
            y = y * gain
        return self.last(self.heads["a"][1](self.heads["a"][0](y)))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("min_params", [1, 100, 10**6])
def test_torch_layers_under_any_wrapping(twins, min_params):
    pair = twins(Zoo, lambda model: FSDP(model, auto_wrap_policy=SizeWrapPolicy(min_params)))
    pair.train()
    whole, _ = pair.batches()
    with torch.no_grad():
        torch.testing.assert_close(pair.wrapped.eval()(whole), pair.plain.eval()(whole))
