"""Real layers get the plans that one would write by hand, and one process's results."""

import pytest
import torch
from torch.testing import assert_close

from fsdp_lite import ProcessMesh, Replicate, Shard
from fsdp_lite.spmd import TensorSpec, trace
from pytest_distgpu import record_collectives, run

R = Replicate()
LENGTH, WIDTH = 48, 16  # activations outweigh weights, which tempts a planner to gather those


def planned(layer, mesh, data, placements, call):
    """The program of a layer's loss, its inputs, and one process's answers."""

    def loss(**inputs):
        weights = {name: inputs.pop(name) for name, _ in layer.named_parameters()}
        output = call(lambda *a, **kw: torch.func.functional_call(layer, weights, a, kw), **inputs)
        return output.square().mean()

    inputs = {**data, **dict(layer.named_parameters())}
    specs = {
        name: TensorSpec(x.shape, placements(name), x.requires_grad, dtype=x.dtype)
        for name, x in inputs.items()
    }
    leaves = {name: x for name, x in inputs.items() if x.requires_grad}
    value = loss(**inputs)
    grads = dict(zip(leaves, torch.autograd.grad(value, list(leaves.values())), strict=True))
    return trace(loss, ProcessMesh(mesh), **specs), inputs, {"loss": value.detach(), **grads}


def check(comms, program, inputs, expected):
    inputs = {name: x.to(comms.device) for name, x in inputs.items()}
    with record_collectives() as records:
        value, grads = program.run(**inputs)
    assert [record.op for record in records] == [c.op for c in program.collectives]
    found = {name: tensor.full_tensor().cpu() for name, tensor in {"loss": value, **grads}.items()}
    assert_close(found, expected, rtol=1e-4, atol=1e-6)


def llama_block(attention, key_heads, mesh, batch_placements=()):
    # Ranks import this module too, and need no transformers.
    from transformers.models.llama import modeling_llama as llama

    torch.manual_seed(0)
    config = llama.LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=21,
        num_attention_heads=4,
        num_key_value_heads=key_heads,
        attn_implementation=attention,
    )
    x = torch.randn(3, LENGTH, WIDTH, requires_grad=True)
    cos, sin = llama.LlamaRotaryEmbedding(config)(x, torch.arange(LENGTH)[None])
    mask = torch.full((1, 1, LENGTH, LENGTH), -torch.inf).triu(1)

    def placements(name):
        if "proj" not in name:
            return [*batch_placements, R] if name == "x" else None
        is_row_split = "o_proj" in name or "down_proj" in name
        return [R] * len(batch_placements) + [Shard(int(is_row_split))]

    def call(layer, x, cos, sin, mask):
        mask = mask if attention == "eager" else None
        return layer(x, attention_mask=mask, position_embeddings=(cos, sin))

    data = {"x": x, "cos": cos, "sin": sin, "mask": mask}
    return planned(llama.LlamaDecoderLayer(config, 0), mesh, data, placements, call)


def phases(program, mesh_dim=0):
    """When the program all-reduces along that mesh dim. It must need no other collective."""
    assert {collective.op for collective in program.collectives} == {"all_reduce"}
    return [c.phase for c in program.collectives if mesh_dim in c.mesh_dims]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_tensor_parallel_llama_block_needs_four_all_reduces(attention):
    program, *rest = llama_block(attention, 2, [0, 1])
    assert phases(program) == ["forward"] * 2 + ["backward"] * 2
    assert bool(program.find("bmm")) == (attention == "eager")
    run(check, world_size=2, args=(program, *rest))


def test_splitting_the_batch_too_adds_the_all_reduces_of_the_loss_and_the_weights():
    program, *rest = llama_block("eager", 4, [[0, 1], [2, 3]], [Shard(0)])
    assert phases(program, 0) == ["forward"] + ["backward"] * 9
    assert phases(program, 1) == ["forward"] * 2 + ["backward"] * 2
    run(check, world_size=4, args=(program, *rest))


@pytest.mark.parametrize(("batch_first", "batch"), [(True, 4), (False, 3)])
def test_a_batch_split_encoder_layer_reduces_only_its_loss_and_gradients(batch_first, batch):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 4, 8, 0.0, batch_first=batch_first)
    shape = (batch, 5, WIDTH) if batch_first else (5, batch, WIDTH)
    data = {"x": torch.randn(shape, requires_grad=True), "padding": torch.zeros(batch, 5).bool()}
    data["padding"][1:, -2:] = True
    split = {"x": [Shard(0 if batch_first else 1)], "padding": [Shard(0)]}

    def call(layer, x, padding):
        # The mean square of a normalised output alone would have no gradient to speak of.
        return layer(x, src_key_padding_mask=padding) + x

    program, *rest = planned(layer, [0, 1], data, split.get, call)
    assert phases(program) == ["forward"] + ["backward"] * len(list(layer.parameters()))
    run(check, world_size=2, args=(program, *rest))
