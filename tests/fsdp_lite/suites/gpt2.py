"""GPT-2 from transformers, tiny and random: tied embeddings, and outputs that are dataclasses."""

import functools
import os
import re
import subprocess
import sys

import peft
import pytest
import torch
from transformers.models.gpt2 import modeling_gpt2 as gpt2

from fsdp_lite import (
    DDP,
    FSDP,
    ModuleWrapPolicy,
    ShardingStrategy,
    full_state_dict,
    load_checkpoint,
)
from pytest_distgpu import assert_parity


def tiny_gpt2():
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 24, "n_layer": 2, "n_head": 2}
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return gpt2.GPT2LMHeadModel(gpt2.GPT2Config(**sizes, **dropout, bos_token_id=0, eos_token_id=0))


def by_block(model, **options):
    return FSDP(model, auto_wrap_policy=ModuleWrapPolicy({gpt2.GPT2Block}), **options)


def by_tied_layer(model):
    return FSDP(model, auto_wrap_policy=ModuleWrapPolicy({torch.nn.Embedding, torch.nn.Linear}))


def recomputed(model):
    # transformers 5 renamed it.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return by_block(model)


WRAPPERS = {
    "by_block": by_block,
    "by_tied_layer": by_tied_layer,
    "recomputed": recomputed,
    "shard_grad_op": functools.partial(by_block, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "ddp": DDP,
}


@pytest.mark.parametrize(
    ("wrapper", "max_norm"),
    [
        *((name, 1.0 if name in ("by_tied_layer", "ddp") else None) for name in WRAPPERS),
        pytest.param("by_block", None, id="ws3", marks=pytest.mark.world_size(3)),
    ],
)
def test_gpt2_trains_as_in_one_process(with_comms, wrapper, max_norm):
    model = tiny_gpt2().to(with_comms.device)
    tokens = torch.randint(256, (4, 6, 10), device=with_comms.device)
    assert_parity(
        model,
        WRAPPERS[wrapper],
        [{"input_ids": t, "attention_mask": torch.ones_like(t), "labels": t} for t in tokens],
        lambda model, batch: model(**batch).loss,
        optimizer=torch.optim.AdamW,
        accumulate=2,
        max_norm=max_norm,
    )


def test_generate_runs_on_summoned_weights(with_comms):
    plain, model = tiny_gpt2().eval(), by_block(tiny_gpt2()).eval()
    prompt = torch.randint(1, 256, (1, 4))
    options = {"max_new_tokens": 5, "attention_mask": torch.ones_like(prompt), "pad_token_id": 0}
    with pytest.raises(RuntimeError, match="summon_full_params"):
        model.generate(prompt, **options)
    with FSDP.summon_full_params(model), torch.no_grad():
        assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))


def test_lora_merges_into_sharded_weights(with_comms):
    def adapted():
        options = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "init_lora_weights": False}
        return peft.get_peft_model(tiny_gpt2(), peft.LoraConfig(r=2, **options))

    plain, model = adapted(), by_block(adapted())
    plain.merge_adapter()
    model.merge_adapter()
    torch.testing.assert_close(full_state_dict(model), plain.state_dict())


def test_the_example_runs_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    done = subprocess.run(
        [*torchrun, *rendezvous, "finetune_gpt2.py", "--tiny", "--steps=3", f"--save={tmp_path}"],
        env={**os.environ, **loopback},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr
    assert "parity holds for 3 steps on 2 ranks" in done.stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert len(losses) == 3
    assert losses[-1] < losses[0]

    tuned = tiny_gpt2()
    load_checkpoint(tmp_path, tuned)
    assert tuned.lm_head.weight is tuned.transformer.wte.weight
    assert not torch.equal(tuned.lm_head.weight, tiny_gpt2().lm_head.weight)
