"""CUDA graphs."""

import copy

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.gpu


def test_capture_runs_nothing_and_replay_uses_its_memory():
    x, steps, graph = torch.ones(2, device=0), torch.zeros(1, device=0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        steps += 1
        y = (x * 2).max(0).values
    assert (steps.item(), torch.cuda.is_current_stream_capturing()) == (0, False)
    x.fill_(5)
    x.data = torch.zeros(2, device=0)  # which the graph does not follow
    for _ in range(2):
        graph.replay()
    assert (y.item(), steps.item()) == (10, 2)


@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="this torch lacks it")
def test_the_graph_of_any_accelerator():
    x, graph = torch.zeros(1, device=0), torch.accelerator.Graph()
    with torch.Stream(), graph:
        x += 1
    graph.replay()
    assert x.item() == 1


def test_each_replay_draws_anew():
    graph, draws = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        x = torch.rand(4, device=0)
    for _ in range(2):
        graph.replay()
        draws.append(x.tolist())
    assert draws[0] != draws[1]


def test_a_replay_draws_from_the_state_of_its_capture():
    generator, graph = torch.cuda.default_generators[0], torch.cuda.CUDAGraph()
    usual, other = generator.graphsafe_get_state(), generator.clone_state().manual_seed(5)
    graph.register_generator_state(other)
    with torch.cuda.graph(graph):
        generator.graphsafe_set_state(other)
        x = torch.rand(4, device=0)
        generator.graphsafe_set_state(usual)
    graph.replay()
    assert x.equal(torch.rand(4, device=0, generator=torch.Generator("cuda").manual_seed(5)))


def test_a_captured_training_step():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 1)).cuda()
    captured, x = copy.deepcopy(plain), torch.randn(8, 4, device=0)

    def step(model):
        model(x).square().mean().backward()
        with torch.no_grad():
            torch._foreach_add_(
                weights := [*model.parameters()], [p.grad for p in weights], alpha=-1
            )
        model.zero_grad()

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(captured)
    for _ in range(2):
        x.normal_()
        graph.replay()
        step(plain)
    torch.testing.assert_close(captured.state_dict(), plain.state_dict())


@pytest.mark.parametrize("joins", [True, False])
def test_a_forked_stream_must_be_joined(joins):
    x, side, graph = torch.zeros(1, device=0), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(main := torch.cuda.Stream()):
        graph.capture_begin()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            x += 1
        if not joins:
            with pytest.raises(RuntimeError, match="capturing stream has unjoined work"):
                graph.capture_end()
            return
        main.wait_stream(side)
        graph.capture_end()
    assert x.item() == 0
    graph.replay()
    assert x.item() == 1


FORBIDDEN = {
    "item": (lambda x: x.item(), "not permitted when stream is capturing"),
    "nonzero": (lambda x: x.nonzero(), "not permitted when stream is capturing"),
    "synchronize": (lambda x: torch.cuda.synchronize(), "not permitted when stream is capturing"),
    "download": (lambda x: x.cpu(), "unless the CPU tensor is pinned"),
}


@pytest.mark.parametrize("name", FORBIDDEN)
def test_what_capture_forbids(name):
    (action, words), x = FORBIDDEN[name], torch.ones(1, device=0)
    with (
        torch.cuda.stream(torch.cuda.Stream()),  # torch leaves its own current after an error
        pytest.raises(RuntimeError) as raised,
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        action(x)
    assert words in str(raised.value.__context__ or raised.value)
