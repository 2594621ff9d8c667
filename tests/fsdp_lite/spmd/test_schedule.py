"""The order in which a program's steps run."""

import torch
import torch.nn.functional as F

from fsdp_lite import ProcessMesh, Shard
from fsdp_lite.spmd import TensorSpec, trace
from fsdp_lite.spmd._listing import Move, Op
from fsdp_lite.spmd._schedule import Wait, schedule


def mlp_steps(activation):
    program = trace(
        lambda x, up, down: F.linear(activation(F.linear(x, up)), down).square().sum(),
        ProcessMesh([0, 1]),
        x=TensorSpec((4, 6), requires_grad=True),
        up=TensorSpec((8, 6), [Shard(0)], requires_grad=True),
        down=TensorSpec((6, 8), [Shard(1)], requires_grad=True),
    )
    return program._listing.steps


def test_the_weights_gradients_are_computed_while_that_of_the_input_is_summed():
    order = list(schedule(mlp_steps(F.relu)))
    start = max(index for index, step in enumerate(order) if isinstance(step, Move))
    beside = order[start + 1 : order.index(Wait(order[start]))]
    assert sorted(op.output.shape for op in beside if op.name == "mm") == [(6, 8), (8, 6)]


def most_values_alive(depth, order):
    def loss(x, **weights):
        for weight in weights.values():
            x = F.linear(x, weight).tanh()
        return x.sum()

    weights = {f"w{i}": TensorSpec((6, 6), requires_grad=True) for i in range(depth)}
    program = trace(loss, ProcessMesh([0, 1]), x=TensorSpec((4, 6), [Shard(0)]), **weights)
    steps = [step for step in order(program._listing.steps) if not isinstance(step, Wait)]
    made = {value: index for index, step in enumerate(steps) for value in step.outputs}
    used = {value: index for index, step in enumerate(steps) for value in step.inputs}
    spans = [range(made[value], used[value]) for value in made.keys() & used.keys()]
    return max(sum(index in span for span in spans) for index in range(len(steps)))


def test_what_is_kept_alive_for_the_overlap_does_not_grow_with_depth():
    extra = [most_values_alive(n, schedule) - most_values_alive(n, list) for n in (6, 18)]
    assert extra[1] <= extra[0]


def test_each_step_follows_its_inputs_and_what_communicates_keeps_its_order():
    steps = mlp_steps(lambda h: h.cumprod(1) * torch.rand_like(h))
    order = list(schedule(steps))
    missing = {value for step in steps for value in step.outputs if value}
    for step in order:
        if isinstance(step, Wait):
            missing.difference_update(step.move.outputs)
        else:
            assert missing.isdisjoint(step.inputs)
            missing.difference_update(step.outputs if isinstance(step, Op) else ())
    assert not missing

    def communicating(steps):
        return [s for s in steps if isinstance(s, Move) or (isinstance(s, Op) and s.is_random)]

    assert {type(step) for step in communicating(steps)} == {Move, Op}
    assert communicating(order) == communicating(steps)
