"""Fine-tunes distilgpt2 under fsdp_lite's FSDP, after checking that it trains as in one process.

    torchrun --nproc-per-node 2 examples/finetune_gpt2.py           # downloads the model, 350 MB
    torchrun --nproc-per-node 2 examples/finetune_gpt2.py --tiny    # random weights, no download

GPT-2 ties its output layer to its embeddings and returns a dataclass. Neither needs special care.
"""

import argparse
import functools
import os

import torch
import torch.distributed as dist
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from fsdp_lite import FSDP, ModuleWrapPolicy, save_checkpoint
from pytest_distgpu import assert_parity

TEXT = (
    "Each rank keeps one shard of every weight. Before a layer runs, the ranks gather its weights, "
    "and afterwards they let them go. In the backward pass they gather them again, compute the "
    "gradients, and keep the average of their own shard. The optimizer sees only that shard. "
)
# Dropout has no single-process equal, so a parity check needs it off.
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
SEQUENCE_LENGTH = 32
SAMPLES_PER_RANK = 2


def tiny_gpt2():
    """The same architecture with random weights, and the text as its bytes."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 24, "n_layer": 2, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **NO_DROPOUT)
    return GPT2LMHeadModel(config), list(TEXT.encode())


def pretrained_gpt2(name):
    model = GPT2LMHeadModel.from_pretrained(name, **NO_DROPOUT)
    return model.train(), AutoTokenizer.from_pretrained(name).encode(TEXT)


def make_batches(tokens, steps, device):
    """Whole batches of random windows of the text, the same on every rank."""
    windows = torch.tensor(tokens).unfold(0, SEQUENCE_LENGTH, 1)
    shape = (steps, SAMPLES_PER_RANK * dist.get_world_size())
    picks = torch.randint(len(windows), shape, generator=torch.Generator().manual_seed(0))
    return list(windows[picks].to(device))


def parallelize(model):
    return FSDP(model, auto_wrap_policy=ModuleWrapPolicy({GPT2Block}))


def loss_fn(model, batch):
    return model(input_ids=batch, labels=batch, use_cache=False).loss


def finetune(model, batches, optimizer):
    for step, batch in enumerate(batches, 1):
        loss = loss_fn(model, batch.chunk(dist.get_world_size())[dist.get_rank()])
        loss.backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        say(f"step {step}: loss {total.item() / dist.get_world_size():.4f}")


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def open_process_group():
    """Returns this rank's device: a GPU if there is one for each rank."""
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
        return device
    dist.init_process_group("gloo")
    return torch.device("cpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a directory")
    parser.add_argument("--tiny", action="store_true", help="a tiny random model: no download")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--save", metavar="DIRECTORY", help="write a checkpoint at the end")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error(f"start it with: torchrun --nproc-per-node 2 {__file__}")

    device = open_process_group()
    model, tokens = tiny_gpt2() if args.tiny else pretrained_gpt2(args.model)
    model.to(device)
    batches = make_batches(tokens, args.steps, device)
    adamw = functools.partial(torch.optim.AdamW, lr=3e-3 if args.tiny else 5e-5)

    assert_parity(model, parallelize, batches, loss_fn, optimizer=adamw, max_norm=1.0)
    say(f"parity holds for {args.steps} steps on {dist.get_world_size()} ranks")

    model = parallelize(model)
    optimizer = adamw(model.parameters())
    finetune(model, batches, optimizer)
    if args.save:
        save_checkpoint(args.save, model, optimizer)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
