"""GPU code that needs one process. It runs in pytest's own, with 4 GPUs."""

import copy
import io
import pickle
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.gpu(4)
CUDA = [torch.device("cuda", index) for index in range(4)]


def test_seen_before_conftest(gpus_on_import):
    assert gpus_on_import == 4


def test_cuda_module():
    assert torch.cuda.is_available()
    assert torch.distributed.is_nccl_available()
    with torch.cuda.device(2):
        assert torch.cuda.current_device() == 2
        assert torch.ones(1, device="cuda").device == CUDA[2]
    assert torch.cuda.current_device() == 0


def test_accelerator():
    assert torch.accelerator.current_accelerator() == torch.device("cuda")
    assert torch.accelerator.device_count() == 4
    assert torch.get_device_module() is torch.cuda
    with torch.accelerator.device_index(3):
        assert torch.accelerator.current_stream().device == CUDA[3]


def test_properties():
    assert torch.cuda.get_device_name(1) == "Simulated GPU"
    assert torch.cuda.get_device_capability() == (9, 0)
    assert torch.cuda.get_device_properties(3).total_memory == 80 * 2**30
    assert torch.cuda.is_bf16_supported()


def test_spellings():
    made = [
        torch.ones(2, device="cuda:1"),
        torch.ones(2, device=1),
        torch.ones(2, device=torch.device(1)),
        torch.tensor([1.0, 1.0], device=1),
        torch.as_tensor(np.ones(2, "float32"), device="cuda:1"),
        torch.ones(2).cuda(1),
        torch.ones(2).to(1),
        torch.ones(2).to(device=np.int64(1)),
        torch.ones(2, dtype=torch.int8).to("cuda:1", torch.float32),
        torch.ones(2, device=2).to(torch.zeros(1, device=1)),
        torch.ones(2).type_as(torch.zeros(1, device=1)),
        torch.ones_like(torch.zeros(2), device=1),
        torch.zeros(1, device=1).new_ones(2),
        torch.zeros(1, device=1).new_tensor([1, 1]),
        torch.cuda.FloatTensor([1, 1], device=1),
    ]
    assert [(x.device, x.is_cuda, x.tolist()) for x in made] == [(CUDA[1], True, [1, 1])] * 15


def test_default_device():
    with torch.device("cuda:2"):
        assert nn.Linear(2, 2).weight.device == torch.tensor([1]).device == CUDA[2]
        assert torch.ones(1, device="cpu").is_cpu
    assert torch.ones(1).is_cpu


def test_results_and_views_follow():
    x = torch.ones(2, 3, device=1)
    results = [x + 1, x[0], x.T, x.half(), x.max(0).indices, torch.cat([x, x]), x * torch.tensor(2)]
    results += [F.one_hot(x.long()), x[torch.tensor([0])], x.to_sparse(), x.to_sparse().indices()]
    assert {each.device for each in results} == {CUDA[1]}
    assert torch.zeros_like(x, device="cpu").is_cpu
    assert x.to("meta").is_meta


@torch.inference_mode()
def test_inference_mode():
    x = torch.ones(2, 3).cuda(1)
    results = [x.half(), x.T.reshape(-1), x.T.contiguous(), F.linear(x, x), F.dropout(x)]
    assert {each.device for each in results} == {CUDA[1]}
    assert x.cpu().is_cpu


def test_torchscript():
    scripted = torch.jit.trace(nn.Linear(2, 2).cuda(1), x := torch.ones(2, device=1))
    assert scripted(x).device == CUDA[1]


def test_moves_copy():
    host = torch.zeros(2)
    moved = host.cuda()
    moved += 1
    back = moved.cpu()
    back += 1
    assert (host.tolist(), moved.tolist(), back.tolist()) == ([0, 0], [1, 1], [2, 2])
    assert moved.cuda() is moved
    assert host.cpu() is host


def test_printing():
    assert repr(torch.ones(1, device=1)) == "tensor([1.], device='cuda:1')"
    assert torch.ones(1, device=1).type() == "torch.cuda.FloatTensor"
    assert isinstance(torch.ones(1).type(torch.cuda.HalfTensor), torch.cuda.HalfTensor)


def test_gradients_go_home():
    host, first = torch.ones(2, requires_grad=True), torch.ones(2, device=0, requires_grad=True)
    (host.cuda(1) * first.to(1))[:1].sum().backward()
    assert (host.grad.device.type, first.grad.device) == ("cpu", CUDA[0])
    assert host.grad.tolist() == [1, 0]


def test_gradients_of_a_copy_and_of_a_number_go_home():
    source, scale = torch.ones(2, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    (torch.zeros(2, device=1).copy_(source) * scale).sum().backward()
    assert (source.grad + scale.grad).numpy().tolist() == [5, 5]


def test_ctc_loss_takes_lengths_from_the_cpu():
    inputs = [torch.zeros(3, 1, 2), torch.ones(1, 1).long(), torch.tensor([3]), torch.tensor([1])]
    assert F.ctc_loss(inputs[0].cuda(), *inputs[1:]).cpu() == F.ctc_loss(*inputs)


def test_unpacked_lengths_are_on_the_cpu():
    packed = nn.utils.rnn.pack_padded_sequence(torch.ones(2, 2, device=1), [2, 1])
    padded, lengths = nn.utils.rnn.pad_packed_sequence(packed)
    assert (padded.device, lengths.device.type, lengths.tolist()) == (CUDA[1], "cpu", [2, 1])


def test_activations_saved_in_pinned_memory():
    x = torch.full([2], 3.0, device=1, requires_grad=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        loss = (x * x).sum()
    loss.backward()
    assert (x.grad.device, x.grad.tolist()) == (CUDA[1], [6, 6])


def test_event_for_a_device_under_nvtx():
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    with torch.autograd.profiler.emit_nvtx():
        start.record()
        end.record()
    end.synchronize()
    assert start.elapsed_time(end) >= 0


def test_a_forked_loader_cannot_use_a_gpu():
    torch.cuda.init()
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(
        [1], collate_fn=lambda b: torch.tensor(b).cuda(), **options
    )
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
        list(loader)
    assert list(torch.utils.data.DataLoader([1], pin_memory=True, **options)) == [1]


def test_legacy_default_type():
    torch.set_default_tensor_type(torch.cuda.DoubleTensor)
    found = torch.ones(1).type()
    torch.set_default_tensor_type(torch.FloatTensor)
    assert (found, torch.ones(1).type()) == ("torch.cuda.DoubleTensor", "torch.FloatTensor")


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_training_matches_cpu(options):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0)
    host = nn.Sequential(nn.Embedding(5, 4), layer, nn.Linear(4, 3))
    models = [host, copy.deepcopy(host).to(1)]
    for model, device in zip(models, ["cpu", 1], strict=True):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, **options)
        for _ in range(2):
            optimizer.zero_grad()
            target = torch.tensor([[0, 2], [1, 1]], device=device)
            F.cross_entropy(model(target).mT, target, label_smoothing=0.1).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    for expected, found in zip(*(model.parameters() for model in models), strict=True):
        assert found.device == found.grad.device == CUDA[1]
        torch.testing.assert_close(found.cpu(), expected)


def test_backward_has_a_thread_for_each_gpu():
    x, seen = torch.ones(2, device=1, requires_grad=True), []
    x.register_hook(lambda _: seen.extend([threading.get_ident(), torch.cuda.current_device()]))
    x.square().sum().backward()
    assert (seen[0] != threading.get_ident(), seen[1]) == (True, 1)


def test_fused_adam_with_a_scaler_and_clipping_does_not_sync(syncs_raise):
    with torch.device("cuda"):
        model, x = nn.Linear(2, 1), torch.ones(2)
    optimizer, scaler = torch.optim.Adam(model.parameters(), fused=True), torch.amp.GradScaler()
    before = model.bias.clone()
    scaler.scale(model(x).sum()).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    torch.cuda.set_sync_debug_mode("default")
    assert (before - model.bias).item() == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_fused_recurrent_cells_match_the_cpu(kind):
    host, x = kind(2, 3), torch.randn(4, 2, 2)
    results = []
    for model, batch in (host, x), (copy.deepcopy(host).cuda(), x.cuda()):
        output = model(batch)[0]
        grads = torch.autograd.grad(output.square().sum(), list(model.parameters()))
        results.append([each.cpu() for each in (output, *grads)])
    torch.testing.assert_close(*results)


def test_dtypes_that_only_cuda_takes():
    x = torch.arange(4, device=0)
    assert x.histc(2, 0, 3).tolist() == [2, 2]
    half = x.half().view(2, 2).requires_grad_()
    (weights := half.softmax(1, dtype=torch.float32))[:, 0].sum().backward()
    assert (weights.dtype, half.grad.dtype) == (torch.float32, torch.float16)
    assert torch.mm(half.data, half.data, torch.float32).tolist() == [[2, 3], [6, 11]]
    assert half.trace().item() == 3
    assert (x > 0).scatter_reduce(0, x * 0, x > 0, "sum").all()


def test_a_gpu_number_fills_a_cpu_tensor():
    number, host = torch.ones(3, device=0).sum(), torch.zeros(3)
    host[:2] = number
    assert (host.tolist(), torch.zeros(1).fill_(number).item()) == ([3, 3, 0], 3)
    assert torch.linspace(number - 2, number, 3).tolist() == [1, 2, 3]


def test_one_optimizer_for_two_gpus():
    first, second = nn.Linear(2, 2).to(0), nn.Linear(2, 1).to(1)
    optimizer = torch.optim.AdamW([*first.parameters(), *second.parameters()])
    second(first(torch.ones(2, device=0)).to(1)).backward()
    optimizer.step()
    assert [state["exp_avg"].get_device() for state in optimizer.state.values()] == [0, 0, 1, 1]
    norms = torch._foreach_norm([first.weight, second.weight])
    assert [norm.device for norm in norms] == CUDA[:2]


def test_recurrent_and_sparse_layers():
    embedding, lstm = nn.Embedding(4, 2, sparse=True).cuda(), nn.LSTM(2, 3).cuda()
    words = embedding(torch.ones(3, 2, dtype=torch.long, device=0))
    packed = nn.utils.rnn.pack_padded_sequence(words, torch.tensor([3, 2]))
    nn.utils.rnn.pad_packed_sequence(lstm(packed)[0])[0].sum().backward()
    assert packed.batch_sizes.is_cpu
    assert embedding.weight.grad.is_cuda


def test_data_parallel():
    model = nn.Linear(2, 1).cuda()
    batch = torch.randn(8, 2, device=0)
    output = nn.DataParallel(model)(batch)
    output.sum().backward()
    torch.testing.assert_close(output, model(batch))
    torch.testing.assert_close(model.weight.grad, batch.sum(0, keepdim=True))


def test_copies_into_given_tensors():
    comm, x = torch.nn.parallel.comm, torch.arange(4.0, device=0)
    (copied,) = comm.broadcast(x, out=[torch.empty(4, device=1)])
    parts = comm.scatter(copied, out=[torch.empty(1, device=2), torch.empty(3, device=3)])
    assert comm.gather(parts, out=torch.empty(4)).tolist() == [0, 1, 2, 3]


def test_pinned_memory():
    assert not torch.ones(1).is_pinned()
    assert torch.ones(1).pin_memory().is_pinned()
    assert torch.empty(2, pin_memory=True)[1:].is_pinned()
    (batch,) = torch.utils.data.DataLoader([1, 2], batch_size=2, pin_memory=True)
    assert batch.is_pinned()
    assert batch.cuda(non_blocking=True).tolist() == [1, 2]


def test_each_gpu_has_a_generator():
    torch.manual_seed(1)
    host = torch.get_rng_state()
    first = torch.rand(3, device=0).tolist()
    assert torch.rand(3, device=0).tolist() != first
    assert torch.rand(3, device=1).tolist() == first
    assert torch.equal(torch.get_rng_state(), host)
    own = torch.Generator("cuda").manual_seed(1)
    assert torch.rand(3, device=0, generator=own).tolist() == first
    assert isinstance(torch.default_generator, torch.Generator)


def test_graph_safe_generator_state():
    torch.cuda.init()
    generator = torch.cuda.default_generators[0]
    saved = generator.graphsafe_get_state().clone_state()
    first = torch.rand(3, device=0).tolist()
    generator.graphsafe_set_state(saved)
    assert torch.rand(3, device=0).tolist() == first
    assert saved.get_offset() == generator.get_offset()


def test_registered_host_memory_is_pinned():
    host, runtime = torch.ones(4), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    assert host[1:].is_pinned()
    torch.cuda.check_error(runtime.cudaHostUnregister(host.data_ptr()))
    assert not host.is_pinned()
    with pytest.raises(RuntimeError, match="does not correspond to a registered memory region"):
        torch.cuda.check_error(runtime.cudaHostUnregister(host.data_ptr()))


def test_checkpoint_repeats_dropout():
    x = torch.ones(64, device=1, requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False)
    y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * y)


def test_autocast_follows_cuda_rules():
    x = torch.ones(2, 2, device=0)
    with torch.autocast("cuda"):
        product = x @ x
        found = [product, product.softmax(0), product.exp(), product.relu(), x.cpu() @ x.cpu()]
    half, full = torch.float16, torch.float32
    assert [each.dtype for each in found] == [half, full, full, half, full]
    assert (x @ x).dtype == full


def test_grad_scaler_skips_an_overflow():
    model = nn.Linear(2, 1).cuda()
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler()
    before = model.bias.item()
    for expected in (before, before - 1):  # 65536 is too large for float16, and half of it is not
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = model(torch.ones(2, device=0)).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert model.bias.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("location", "expected"),
    [(None, "cuda:1"), ("cpu", "cpu"), ("cuda:2", "cuda:2"), ({"cuda:1": "cuda:3"}, "cuda:3")],
    ids=["same", "cpu", "other", "dict"],
)
def test_save_and_load(location, expected):
    torch.save({"x": torch.arange(3, device=1)}, file := io.BytesIO())
    file.seek(0)
    x = torch.load(file, map_location=location)["x"]
    assert (str(x.device), x.tolist()) == (expected, [0, 1, 2])


def test_copies_keep_the_device():
    x = nn.Parameter(torch.ones(2, device=2))
    assert copy.deepcopy(x.data).device == pickle.loads(pickle.dumps(x)).device == CUDA[2]


def test_memory_is_counted():
    before = torch.cuda.memory_allocated(3)
    torch.cuda.reset_peak_memory_stats(3)
    x = torch.ones(1000, device=3)
    view = x[:10]
    assert torch.cuda.memory_allocated(3) == before + 4096
    del x
    view.untyped_storage().resize_(40)
    assert torch.accelerator.memory_allocated(3) == before + 512
    del view
    assert torch.cuda.memory_allocated(3) == before
    assert torch.cuda.max_memory_allocated(3) == before + 4096 + 512  # both, while it moved
    assert torch.cuda.mem_get_info(3)[0] == 80 * 2**30 - before
    assert "Allocated memory" in torch.cuda.memory_summary(3)


@pytest.mark.gpu(4, gpu_memory="1MiB")
def test_running_out_of_memory_can_be_survived():
    kept = torch.empty(600 << 10, dtype=torch.uint8, device=2)
    for too_much in (kept.neg, lambda: torch.empty(1 << 50, device=2)):
        with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory.* of 1\.00 MiB"):
            too_much()
    assert torch.cuda.get_device_properties(2).total_memory == 1 << 20
    kept.untyped_storage().resize_(0)
    assert torch.ones(600 << 10, dtype=torch.uint8, device=2).sum(dtype=torch.uint8).item() == 0


def test_a_memory_fraction_is_a_limit():
    torch.cuda.set_per_process_memory_fraction(0.001, 2)
    try:
        with pytest.raises(torch.OutOfMemoryError, match=r"81\.92 MiB allowed"):
            torch.empty(100 << 20, dtype=torch.uint8, device=2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, 2)


def test_other_threads():
    found = []
    thread = threading.Thread(target=lambda: found.append(torch.ones(1, device=1) + 1))
    thread.start()
    thread.join()
    assert found[0].device == CUDA[1]


def test_custom_operator_with_a_cpu_kernel():
    @torch.library.custom_op("suite::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x + torch.ones(2, device=x.device) * x

    assert twice(torch.ones(2, device=1)).device == CUDA[1]


def test_custom_operator_with_a_cuda_kernel_in_python():
    with torch.library._scoped_library("suite_python", "DEF") as library:
        library.define("negate(Tensor x) -> Tensor")
        library.impl("negate", torch.neg, "CUDA")
        assert torch.ops.suite_python.negate(torch.ones(1, device=1)).tolist() == [-1]


def test_streams_come_from_a_pool():
    assert len({torch.cuda.Stream(1) for _ in range(100)}) == 32
    assert torch.cuda.Stream(priority=-1).priority == -1


@pytest.mark.parametrize("fix", ["record_stream", "wait_stream"])
def test_memory_is_freed_safely(fix):
    x, main, side = torch.ones(4, device=0), torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    with side:
        y = x * 2
    x.record_stream(side) if fix == "record_stream" else main.wait_stream(side)
    del x
    zeros = torch.zeros(4, device=0)
    side.synchronize()
    assert (y + zeros).tolist() == [2] * 4


def test_a_sleep_alone_is_timed():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.cuda._sleep(198_000_000)
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) == 100


def test_ordered_streams():
    side, x = torch.cuda.Stream(), torch.ones(4, device=0)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        y = x * 2
        done = side.record_event()
    total = x.sum()  # two reads do not race
    done.wait()
    assert (y.sum() + total).item() == 12


def test_streams_on_separate_columns():
    x = torch.zeros(3, 2, device=0)
    torch.cuda.synchronize()
    for column in range(2):
        with torch.Stream():
            x[:, column] += column + 1
    torch.accelerator.synchronize()
    assert x.sum(0).tolist() == [3, 6]


def test_backward_of_a_side_stream():
    x = torch.ones(2, device=0, requires_grad=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        loss = x.exp().sum()
    loss.backward()
    assert x.grad.tolist() == pytest.approx([np.e, np.e])


def test_timed_events():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    host = torch.ones(2, device=0).to("cpu", non_blocking=True)
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) > 0
    assert host.tolist() == [1, 1]


SYNCS = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "bool": lambda x: bool(x[0]),
    "cpu": lambda x: x.cpu(),
    "upload": lambda x: torch.tensor([1], device=0),
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
}


@pytest.fixture
def syncs_raise():
    torch.cuda.set_sync_debug_mode("error")
    yield
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", SYNCS)
def test_sync_is_noticed(syncs_raise, name):
    with pytest.raises(RuntimeError, match="called a synchronizing CUDA operation"):
        SYNCS[name](torch.ones(2, device=0))


def test_no_sync_is_noticed(syncs_raise):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        x = torch.ones(2).pin_memory().cuda(non_blocking=True)
        x[x > 0] = 2
        x[x.long() - 1] *= x.sum()
        F.one_hot(x.long(), 9)
        x.repeat_interleave(x.long(), output_size=10)
    torch.cuda.set_sync_debug_mode("default")
    assert x.tolist() == [2, 8]


REFUSED = {
    "two_gpus": (lambda x: x + x.to(1), RuntimeError, "at least two devices, cuda:0 and cuda:1!"),
    "cpu_operand": (lambda x: x @ torch.ones(2), RuntimeError, "two devices, cuda:0 and cpu!"),
    "cpu_layer": (lambda x: nn.Linear(2, 2)(x), RuntimeError, "on the same device"),
    "cpu_total": (lambda x: torch.tensor(0.0).add_(x[0]), RuntimeError, "on the same device"),
    "cpu_list": (lambda x: torch.stack([x[0], torch.tensor(1.0)]), RuntimeError, "same device"),
    "gpu_index": (lambda x: torch.ones(2)[x.long()], RuntimeError, "indices should be either"),
    "numpy": (lambda x: x.numpy(), TypeError, "can't convert cuda:0 device type tensor to numpy"),
    "asarray": (np.asarray, TypeError, r"Use Tensor.cpu\(\)"),
    "ordinal": (lambda x: x.to(4), torch.AcceleratorError, "invalid device ordinal"),
    "set_device": (lambda x: torch.cuda.set_device(4), RuntimeError, "invalid device ordinal"),
    "pin": (lambda x: x.pin_memory(), RuntimeError, "cannot pin 'torch.cuda.FloatTensor'"),
    "size_on_gpu": (lambda x: torch.arange(x.sum()) < x, RuntimeError, "cpu and cuda:0"),
    "one_hot": (lambda x: F.one_hot(x.long()).numpy(), TypeError, "can't convert cuda:0"),
    "new": (lambda x: x.new(2) + torch.ones(2), RuntimeError, "cuda:0 and cpu"),
    "lengths": (
        lambda x: nn.utils.rnn.pack_padded_sequence(x[None], x.long()),
        RuntimeError,
        "should be a 1D CPU int64 tensor, but got 1D cuda:0 Long tensor",
    ),
    "cpu_gradient": (
        lambda x: (x.requires_grad_() * 2).backward(torch.ones(2)),
        RuntimeError,
        "expected device cuda:0 but got cpu",
    ),
    "freed": (
        lambda x: (x.untyped_storage().resize_(0), x + 1),
        RuntimeError,
        "illegal memory access",
    ),
    "cpu_grad": (lambda x: setattr(x, "grad", x.cpu()), RuntimeError, "with device type 'cpu' to"),
    "other_grad": (lambda x: setattr(x, "grad", x.to(1)), RuntimeError, "located on device with"),
    "generator": (
        lambda x: x.normal_(generator=torch.Generator()),
        RuntimeError,
        "Expected a 'cuda' device type for generator but found 'cpu'",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    action, kind, words = REFUSED[name]
    with pytest.raises(kind, match=words):
        action(torch.ones(2, device=0))


@pytest.mark.parametrize("source", ["cpu", "cuda:0", "cuda:1"])
@pytest.mark.parametrize("target", ["cpu", "cuda:0"])
def test_fill_takes_a_value_from_any_device(source, target):
    filled = torch.zeros(2, device=target).fill_(torch.tensor(3.0, device=source))
    assert (filled.device, filled.tolist()) == (torch.device(target), [3, 3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_products_of_halves_are_rounded_once(dtype):
    a, b, c = torch.randn(3, 2, 16, 16, device="cuda").to(dtype)
    wide = torch.baddbmm(c.float(), a.float(), b.float(), beta=0.5, alpha=2)
    assert torch.equal(torch.baddbmm(c, a, b, beta=0.5, alpha=2), wide.to(dtype))
    assert torch.equal(a[0] @ b[0], (a[0].float() @ b[0].float()).to(dtype))
    with pytest.raises(RuntimeError, match="same dtype"):
        a[0] @ b[0].float()


def test_softmax_with_and_without_autocast():
    x = torch.randn(4, 8, device=0, requires_grad=True)
    for enabled in (False, True, False):
        with torch.autocast("cuda", enabled=enabled):
            loss = (x @ x.T).softmax(-1)[:, 0].sum()
        assert torch.autograd.grad(loss, x)[0].dtype == torch.float32


HALF_LAYERS = {
    "layer_norm": lambda: nn.LayerNorm(4),
    "batch_norm": lambda: nn.BatchNorm2d(4),
    "avg_pool3d": lambda: nn.AvgPool3d(2),
}


@pytest.mark.parametrize("name", HALF_LAYERS)
def test_a_graph_of_a_layer_in_bfloat16(name):
    plain, x = HALF_LAYERS[name](), torch.randn(2, 4, 4, 4).bfloat16().float().requires_grad_()
    layer, graph = copy.deepcopy(plain).to(0, torch.bfloat16), torch.cuda.CUDAGraph()
    narrow = x.detach().to(0, torch.bfloat16).requires_grad_()
    with torch.cuda.graph(graph):
        (gradient,) = torch.autograd.grad(layer(narrow).sin().sum(), narrow)
    graph.replay()
    expected = [*torch.autograd.grad(plain(x).sin().sum(), x), *plain.buffers()]
    options = {"check_device": False, "check_dtype": False, "atol": 0.03, "rtol": 0.03}
    torch.testing.assert_close([gradient, *layer.buffers()], expected, **options)


def test_a_huge_result_is_out_of_memory():
    row = torch.ones(200_000, device=0)
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 149\.01 GiB"):
        row[:, None] * row


def test_an_emptied_cache_has_no_memory_to_race_on():
    x, side = torch.ones(4, device=0), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    del x
    torch.cuda.empty_cache()
    assert torch.zeros(4, device=0)._lazy_clone().tolist() == [0] * 4
