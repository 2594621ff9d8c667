"""A hand-written GPT with tensor, sequence, pipeline and data parallelism, and planted faults."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from pytest_distgpu import ParityError, assert_parity

pytestmark = pytest.mark.world_size(2, device="cpu")

WIDTH, HEAD, VOCABULARY = 8, 4, 11  # two ranks do not divide the vocabulary


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))


def loss_fn(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


class Paired(torch.autograd.Function):
    """Applies one function in the forward pass, and another to the gradient."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.on_gradient = backward
        return forward(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.on_gradient(gradient), None, None


class TensorGroup:
    """The communication around a pair of column and row layers."""

    def __init__(self, mesh, sequence, fault):
        self.mesh, self.sequence, self.fault = mesh, sequence, fault
        self.rank, self.size = mesh["tp"].get_local_rank(), mesh["tp"].size()

    def sum(self, x, dim="tp", op=dist.ReduceOp.SUM):
        x = x.detach().clone(memory_format=torch.contiguous_format)
        if (group := self.mesh.get_group(dim)).size() > 1:
            dist.all_reduce(x, op, group)
        return x

    def own(self, x, dim):
        return x.detach().chunk(self.size, dim)[self.rank].clone()

    def gather(self, x):
        parts = [torch.empty(x.shape) for _ in range(self.size)]
        dist.all_gather(parts, x.contiguous(), self.mesh.get_group("tp"))
        return torch.cat(parts, 1)

    def scatter(self, x):
        return self.own(self.sum(x), 1)

    def enter(self, x, fault=None):
        forward, backward = (
            (self.gather, self.scatter) if self.sequence else (torch.clone, self.sum)
        )
        backward = {
            "no_backward_reduction": torch.clone,
            "backward_averages": lambda gradient: self.sum(gradient) / self.size,
            "backward_in_wrong_group": functools.partial(self.sum, dim="dp"),
            "backward_splits_without_sum": lambda gradient: self.own(gradient, 1),
        }.get(fault, backward)
        return Paired.apply(x, forward, backward)

    def leave(self, x, fault=None):
        forward, backward = (
            (self.scatter, self.gather) if self.sequence else (self.sum, torch.clone)
        )
        forward = {
            "no_forward_reduction": torch.clone,
            "forward_in_wrong_group": functools.partial(self.sum, dim="dp"),
        }.get(fault, forward)
        return Paired.apply(x, forward, self.sum if fault == "doubled_reduction" else backward)


class Column(nn.Module):
    """Holds some output features of each of the `fused` matrices."""

    def __init__(self, linear, tp, fault=None, fused=1):
        super().__init__()
        self.tp, self.fault = tp, fault
        self.weight, self.bias = (
            nn.Parameter(tp.own(p.unflatten(0, (fused, -1)), 1).flatten(0, 1))
            for p in linear.parameters()
        )

    def forward(self, x):
        return F.linear(self.tp.enter(x, self.fault), self.weight, self.bias)


class Row(nn.Module):
    """Holds some input features, transposed and under another name."""

    def __init__(self, linear, tp, fault=None):
        super().__init__()
        self.tp, self.fault = tp, fault
        self.kernel, self.bias = nn.Parameter(tp.own(linear.weight, 1).T.contiguous()), linear.bias

    def forward(self, x):
        if self.fault == "bias_on_every_rank":
            return self.tp.leave(x @ self.kernel + self.bias)
        return self.tp.leave(x @ self.kernel, self.fault) + self.bias


class Vocabulary(nn.Module):
    """Holds some rows of the embedding, which is padded to a multiple of the group's size."""

    def __init__(self, embed, tp):
        super().__init__()
        self.tp = tp
        self.rows = nn.Parameter(tp.own(F.pad(embed.weight, (0, 0, 0, -VOCABULARY % tp.size)), 0))
        self.ids = torch.arange(len(self.rows)) + tp.rank * len(self.rows)

    def forward(self, tokens):
        return self.tp.leave((tokens[..., None] == self.ids).float() @ self.rows)

    def loss(self, x, targets):
        tp = self.tp
        logits = F.linear(tp.enter(x), self.rows)
        if tp.fault != "padding_in_softmax":
            logits = logits.masked_fill(self.ids >= VOCABULARY, -torch.inf)
        logits = logits - tp.sum(logits.amax(-1, keepdim=True), op=dist.ReduceOp.MAX)
        terms = [logits.exp().sum(-1), logits.where(targets[..., None] == self.ids, 0).sum(-1)]
        total, chosen = Paired.apply(torch.stack(terms), tp.sum, torch.clone)
        return (total.log() - chosen).mean()


class Stage(nn.Module):
    """This rank's part of the GPT. Faults of a layer are planted in the MLP of the second block."""

    def __init__(self, model, mesh, sequence, fault):
        super().__init__()
        self.mesh, self.fault, self.syncing = mesh, fault, True
        self.tp = tp = TensorGroup(mesh, sequence, fault)
        stage, stages = mesh["pp"].get_local_rank(), mesh["pp"].size()
        self.ends = mesh["pp"].mesh[[0, -1]].tolist()
        self.is_first, self.is_last = stage == 0, stage == stages - 1
        for block, planted in zip(model.blocks, [None, fault], strict=True):
            block.qkv = Column(block.qkv, tp, fused=1 if fault == "fused_cut_as_one" else 3)
            block.out = Row(block.out, tp)
            block.up, block.down = Column(block.up, tp, planted), Row(block.down, tp, planted)
        self.vocabulary = Vocabulary(model.embed, tp)
        self.layers = nn.Sequential(*list(model.blocks)[stage::stages])
        self.norm = model.norm if self.is_last else None

    def forward_backward(self, tokens):
        loss = sum(self.microbatch(part) for part in tokens.chunk(2))
        if self.syncing:
            self.sync_gradients()
        return loss if self.is_last else None

    def microbatch(self, tokens):
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        first, last = self.ends
        if self.is_first:
            x = self.vocabulary(inputs)
        else:
            x = torch.empty(len(inputs), 4 // self.tp.size if self.tp.sequence else 4, WIDTH)
            dist.recv(x, first)
            x.requires_grad_()
        y = self.layers(x)
        if not self.is_last:
            dist.send(y.detach().contiguous(), last)
            dist.recv(gradient := torch.empty(y.shape), last)
            y.backward(gradient)
            return 0
        loss = self.vocabulary.loss(self.norm(y), targets) / 2
        (loss * 2 if self.fault == "microbatches_not_averaged" else loss).backward()
        if not self.is_first:
            dist.send(x.grad.contiguous(), first)
        return loss.detach()

    def is_replicated(self, name):
        return "norm" in name or name.endswith(("out.bias", "down.bias"))

    def sync_gradients(self):
        divisor = (self.mesh if self.fault == "divided_by_world_size" else self.mesh["dp"]).size()
        for name, parameter in self.named_parameters():
            dims = [] if self.fault == "no_data_parallel_reduction" else ["dp"]
            forgotten = self.fault == "norms_not_summed" and "norm" in name
            if self.is_replicated(name) and self.tp.sequence and not forgotten:
                dims.append("tp")
            if name == "vocabulary.rows" and self.fault != "tied_weight_not_summed":
                dims.append("pp")
            for dim in dims:
                parameter.grad = self.tp.sum(parameter.grad, dim)
            parameter.grad /= divisor

    @contextlib.contextmanager
    def no_sync(self):
        self.syncing = self.fault == "synced_in_every_batch"
        yield
        self.syncing = True

    def clip_grad_norm_(self, max_norm):
        squares = torch.zeros(())
        for name, parameter in self.named_parameters():
            is_copy = self.is_replicated(name) and self.tp.rank > 0
            is_copy |= name == "vocabulary.rows" and not self.is_first
            if not is_copy or self.fault == "copies_counted_in_norm":
                squares += parameter.grad.square().sum()
        squares = self.tp.sum(squares)
        norm = (squares if self.fault == "norm_of_one_stage" else self.tp.sum(squares, "pp")).sqrt()
        for parameter in self.parameters():
            parameter.grad *= (max_norm / (norm + 1e-6)).clamp(max=1)
        return norm


def train(dp=1, pp=1, tp=1, sequence=False, fault=None, split_by="dp", accumulate=1):
    mesh = init_device_mesh("cpu", (dp, pp, tp), mesh_dim_names=("dp", "pp", "tp"))
    torch.manual_seed(0)
    assert_parity(
        GPT(),
        lambda model: Stage(model, mesh, sequence, fault),
        torch.randint(VOCABULARY, (2 * accumulate, 8, 5)),
        loss_fn,
        optimizer=functools.partial(torch.optim.AdamW, lr=0.01),
        accumulate=accumulate,
        max_norm=0.5,
        forward_backward=Stage.forward_backward,
        **({"data_parallel": mesh[split_by]} if split_by else {}),
    )


def test_column_and_row_layers_with_a_vocabulary_parallel_loss_pass(with_comms):
    train(tp=2, accumulate=2)


def test_sequence_parallelism_passes(with_comms):
    train(tp=2, sequence=True, accumulate=2)


def test_a_pipeline_with_tied_embeddings_passes(with_comms):
    train(pp=2, accumulate=2)


@pytest.mark.world_size(8, device="cpu")
def test_data_tensor_and_pipeline_parallelism_pass_together(with_comms):
    train(dp=2, pp=2, tp=2, sequence=True)


def gradient(name, more=""):
    return f"the gradient of '{name}' differs .*{more}"


def outputs(last, first):
    return f"the loss .*last that agrees: +{last}\n +first that differs: +{first}"


def fault(name, report, **sizes):
    ranks = sizes.get("dp", 1) * sizes.get("pp", 1) * sizes.get("tp", 1)
    return pytest.param(
        name, sizes, report, id=name, marks=pytest.mark.world_size(ranks, device="cpu")
    )


BORDER = "agree .*'blocks.1.up.weight'\n +differ +'blocks.1.norm2.weight'"
FAULTS = [
    fault("no_backward_reduction", gradient("blocks.1.norm2.weight", BORDER), tp=2),
    fault("backward_averages", gradient("blocks.1.norm2.weight", "is 0.5 times"), tp=2),
    fault("doubled_reduction", gradient("blocks.1.down.weight", "shard is 2 times"), tp=2),
    fault("backward_in_wrong_group", gradient("blocks.1.norm2.weight", BORDER), dp=2, tp=2),
    fault("backward_splits_without_sum", gradient("blocks.1.norm2.weight"), tp=2, sequence=True),
    fault("norms_not_summed", gradient("norm.weight"), tp=2, sequence=True),
    fault("synced_in_every_batch", gradient("norm.weight"), tp=2, sequence=True, accumulate=2),
    fault("divided_by_world_size", gradient("norm.weight", "is 0.5 times"), dp=2, tp=2),
    fault("no_data_parallel_reduction", gradient("norm.weight"), dp=2, accumulate=2),
    fault("tied_weight_not_summed", gradient("embed.weight", "differ +'embed.weight'$"), pp=2),
    fault("microbatches_not_averaged", gradient("norm.weight", "on rank 1\n.*is 2 times"), pp=2),
    fault("norm_of_one_stage", "the gradient norm differs", pp=2),
    fault("copies_counted_in_norm", "the gradient norm differs", tp=2),
    fault("bias_on_every_rank", outputs("'blocks.1.up'", "'blocks.1.down'"), pp=2, tp=2),
    fault("no_forward_reduction", outputs("'blocks.1.up'", "'blocks.1.down'"), tp=2, accumulate=2),
    fault("forward_in_wrong_group", outputs("'blocks.1.up'", "'blocks.1.down'"), dp=2, tp=2),
    fault("fused_cut_as_one", outputs("'blocks.0.qkv'", "'blocks.0.out'"), tp=2),
    fault("padding_in_softmax", outputs("'norm'", "none, so look at how the loss"), tp=2),
]


@pytest.mark.parametrize(("fault", "sizes", "report"), FAULTS)
def test_a_planted_fault_is_located_alike_on_every_rank(with_comms, fault, sizes, report):
    with pytest.raises(ParityError, match=f"(?s)^step 1: {report}") as caught:
        train(fault=fault, **sizes)
    for wrong_advice in ("rtol", "data_parallel=False", "The bug is in the loss"):
        assert wrong_advice not in str(caught.value)
    messages = [None] * with_comms.world_size
    dist.all_gather_object(messages, str(caught.value))
    assert len(set(messages)) == 1


@pytest.mark.parametrize("kind", ["tp", "pp"])
def test_a_call_that_lacks_data_parallel_is_told_so(with_comms, kind):
    with pytest.raises(ParityError, match=r"model parallelism.*data_parallel=False") as caught:
        train(**{kind: 2}, split_by=None)
    assert "rtol" not in str(caught.value)


@pytest.mark.world_size(4, device="cpu")
def test_the_tensor_parallel_group_as_data_parallel_is_pointed_out(with_comms):
    with pytest.raises(ParityError, match="Check data_parallel="):
        train(dp=2, tp=2, split_by="tp")
