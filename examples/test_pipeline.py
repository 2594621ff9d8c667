"""Proves a pipeline of two stages with tied embeddings, and finds two bugs in it.

`pytest examples/test_pipeline.py --runxfail` prints the reports.
"""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from pytest_distgpu import ParityError, assert_parity

pytestmark = pytest.mark.world_size(2)


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Trainer(nn.Module):
    """One rank's stage. The first has the embedding, and the last a copy of it as its head."""

    def __init__(self, model):
        super().__init__()
        self.is_last = dist.get_rank() == 1
        self.layers = model[3:] if self.is_last else model[:3]
        self.tied = model[0].weight
        stage = PipelineStage(self.layers, dist.get_rank(), 2, self.tied.device)
        self.schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=cross_entropy)

    def forward_backward(self, tokens):
        losses = []
        if self.is_last:
            self.schedule.step(target=tokens[:, 1:], losses=losses)
        else:
            self.schedule.step(tokens[:, :-1].contiguous())  # torch 2.11 checks the strides
        self.sync_tied_weight()
        return torch.stack(losses).mean() if self.is_last else None

    def sync_tied_weight(self):
        dist.all_reduce(self.tied.grad)

    def gradient_norm(self):
        once = [p for p in self.parameters() if not (self.is_last and p is self.tied)]
        squares = sum(p.grad.square().sum() for p in once)
        dist.all_reduce(squares)
        return squares.sqrt()

    def clip_grad_norm_(self, max_norm):
        norm = self.gradient_norm()
        for parameter in self.parameters():
            parameter.grad *= (max_norm / (norm + 1e-6)).clamp(max=1)
        return norm


def check(device, trainer):
    torch.manual_seed(0)  # each rank starts with a seed of its own
    embed, head = nn.Embedding(20, 8), nn.Linear(8, 20, bias=False)
    head.weight = embed.weight
    assert_parity(
        nn.Sequential(embed, nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), head).to(device),
        trainer,
        torch.randint(20, (3, 4, 6), device=device),
        lambda model, tokens: cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]),
        optimizer=torch.optim.AdamW,
        max_norm=1.0,
        data_parallel=False,  # both stages work on the same samples
        forward_backward=Trainer.forward_backward,
    )


def test_the_pipeline_trains_as_one_process_would(with_comms):
    check(with_comms.device, Trainer)


@pytest.mark.xfail(
    raises=ParityError, strict=True, reason="only the gradient of '0.weight' differs"
)
def test_a_tied_weight_that_is_not_summed_across_stages(with_comms):
    class Forgetful(Trainer):
        def sync_tied_weight(self):
            pass

    check(with_comms.device, Forgetful)


@pytest.mark.xfail(raises=ParityError, strict=True, reason="the gradient norm differs")
def test_a_clip_norm_over_one_stage(with_comms):
    class Local(Trainer):
        def gradient_norm(self):
            return sum(p.grad.square().sum() for p in self.parameters()).sqrt()

    check(with_comms.device, Local)
