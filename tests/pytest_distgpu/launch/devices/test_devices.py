import itertools

import pytest

from pytest_distgpu._core.errors import BadInput
from pytest_distgpu._core.settings import BACKENDS, DEVICES, Settings
from pytest_distgpu._launch.devices.choice import (
    Gpu,
    Inventory,
    Needs,
    Placement,
    Unavailable,
    choose,
)

BOTH = "cpu:gloo,cuda:nccl"
CPU = Placement("cpu", "gloo", 0)
GPU_NEEDS = [
    Needs(2, gpus=2),
    Needs(None, gpus=2),
    Needs(2, device="cuda"),
    Needs(2, backend="nccl"),
    Needs(2, backend=BOTH),
    Needs(2, required_backends=("nccl",)),
]


def machine(gpus, backends=None, asan=False):
    backends = backends or ({"gloo", "nccl"} if gpus else {"gloo"})
    devices = tuple(Gpu(str(index), f"GPU-{index}") for index in range(gpus))
    return Inventory(devices, frozenset(backends), asan)


@pytest.mark.parametrize(
    ("needs", "gpus", "option", "expected"),
    [
        (Needs(2), 0, "auto", CPU),
        (Needs(2), 1, "auto", CPU),
        (Needs(2), 2, "auto", Placement("cuda", BOTH, 2)),
        (Needs(2), 8, "auto", Placement("cuda", BOTH, 2)),
        (Needs(2), 8, "cpu", CPU),
        (Needs(2), 8, "cuda", Placement("cuda", BOTH, 2)),
        (Needs(2, device="auto"), 8, "auto", Placement("cuda", BOTH, 2)),
        (Needs(2, device="cpu"), 8, "cuda", CPU),
        (Needs(2, backend="gloo"), 8, "auto", CPU),
        (Needs(2, backend="gloo"), 8, "cuda", CPU),
        (Needs(2, backend="gloo", device="cuda"), 8, "auto", Placement("cuda", "gloo", 2)),
        (Needs(2, backend="nccl"), 8, "auto", Placement("cuda", "nccl", 2)),
        (Needs(2, gpus=4), 8, "auto", Placement("cuda", "nccl", 4)),
        (Needs(4, gpus=1, backend="gloo"), 1, "auto", Placement("cuda", "gloo", 1, shared=True)),
        (Needs(2, required_backends=(" NCCL ",)), 8, "auto", Placement("cuda", "nccl", 2)),
        (Needs(2, required_backends=("gloo",)), 0, "auto", CPU),
        (Needs(4, gpus=2), 8, "auto", Placement("cuda", "nccl", 2, shared=True)),
        (Needs(1, gpus=2), 8, "auto", Placement("cuda", "nccl", 2)),
        (Needs(None, gpus=2), 8, "auto", Placement("cuda", "nccl", 8)),
        (Needs(None, skip_if_asan=True), 8, "cuda", CPU),
    ],
)
def test_placement(needs, gpus, option, expected):
    assert choose(needs, machine(gpus), Settings(device=option)) == expected


@pytest.mark.parametrize("needs", GPU_NEEDS)
@pytest.mark.parametrize(
    ("gpus", "option", "reason"),
    [
        (0, "auto", "needs 2 GPUs, found 0"),
        (1, "cuda", "needs 2 GPUs, found 1"),
        (8, "cpu", "needs 2 GPUs, but --distgpu-device=cpu"),
    ],
)
def test_missing_gpus_obey_the_option(needs, gpus, option, reason):
    def under(missing):
        return choose(needs, machine(gpus), Settings(device=option, missing_gpu=missing))

    assert under("skip") == Unavailable(reason, False, True)
    assert under("fail") == Unavailable(f"{reason} (--distgpu-missing-gpu=fail)", True, True)
    assert under("cpu") == CPU


@pytest.mark.parametrize(
    ("needs", "gpus", "expected"),
    [
        (Needs(4), 1, Placement("cuda", BOTH, 1, shared=True)),
        (Needs(4, gpus=4, backend="nccl"), 2, Placement("cuda", "nccl", 2, shared=True)),
        (Needs(4, gpus=4), 8, Placement("cuda", "nccl", 4)),
        (Needs(4), 0, CPU),
        (Needs(4, gpus=4), 0, Unavailable("needs 4 GPUs, found 0", False, True)),
        (Needs(1, gpus=2), 1, Unavailable("needs 2 GPUs, found 1", False, True)),
        (Needs(None, gpus=2), 1, Unavailable("needs 2 GPUs, found 1", False, True)),
    ],
)
def test_ranks_share_the_gpus_that_there_are(needs, gpus, expected):
    assert choose(needs, machine(gpus), Settings(missing_gpu="share")) == expected


@pytest.mark.parametrize(
    ("needs", "option", "backend"),
    [
        (Needs(2), "nccl", "nccl"),
        (Needs(2), "gloo", "gloo"),
        (Needs(2, gpus=2, backend=BOTH), "nccl", BOTH),
        (Needs(2, required_backends=("nccl",)), "nccl", "nccl"),
        (Needs(2, required_backends=("nccl",)), "gloo", BOTH),
    ],
)
def test_the_backend_option_is_for_gpu_tests_that_name_none(needs, option, backend):
    assert choose(needs, machine(2), Settings(backend=option)) == Placement("cuda", backend, 2)


@pytest.mark.parametrize(
    ("needs", "options", "on_cpu", "on_gpus"),
    [
        (Needs(2), {}, True, True),
        (Needs(2), {"device": "cpu"}, True, True),
        (Needs(2, gpus=2), {}, True, True),
        (Needs(2, backend=BOTH), {}, True, False),
        (Needs(2, device="cpu"), {}, False, False),
        (Needs(2, backend="gloo"), {}, False, False),
        (Needs(2), {"backend": "gloo"}, False, False),
    ],
)
def test_whose_gloo_stands_for_nccl(needs, options, on_cpu, on_gpus):
    settings = Settings(missing_gpu="cpu", **options)
    found = [choose(needs, machine(gpus), settings).stands_for_nccl for gpus in (0, 2)]
    assert found == [on_cpu, on_gpus]


def test_the_backend_option_leaves_cpu_tests_on_gloo():
    assert choose(Needs(2), machine(0), Settings(backend="nccl")) == CPU


def test_the_cuda_option_makes_a_plain_test_need_gpus():
    answer = choose(Needs(1), machine(0), Settings(device="cuda"))
    assert answer == Unavailable("needs 1 GPU, found 0", False, True)


def test_a_plain_test_is_not_failed_for_lack_of_gpus():
    assert choose(Needs(2), machine(0), Settings(missing_gpu="fail")) == CPU


def test_gpus_without_nccl():
    inventory = machine(2, {"gloo"})
    assert choose(Needs(2), inventory, Settings()) == CPU
    assert choose(Needs(2, gpus=2), inventory, Settings()) == Placement("cuda", "gloo", 2)
    answer = choose(Needs(2, backend="nccl"), inventory, Settings(missing_gpu="fail"))
    assert (answer.fail, answer.for_lack_of_gpus) == (True, False)
    assert "nccl backend" in answer.reason


def test_other_skips_do_not_count_as_missing_gpus():
    settings = Settings(missing_gpu="fail")
    asan = choose(Needs(2, gpus=2, skip_if_asan=True), machine(0, asan=True), settings)
    mpi = choose(Needs(2, required_backends=("mpi",)), machine(0), settings)
    assert asan == Unavailable("does not run under AddressSanitizer", False, False)
    assert mpi == Unavailable(
        "needs the mpi backend, which this build of torch lacks", False, False
    )
    assert choose(Needs(2), machine(0, asan=True), settings) == CPU


def test_a_registered_backend_may_be_required():
    needs = Needs(2, required_backends=("mine",))
    assert choose(needs, machine(0, {"gloo", "mine"}), Settings()) == CPU


@pytest.mark.parametrize(
    ("needs", "message"),
    [
        (Needs(2, device="cpu", backend="nccl"), "NCCL cannot run"),
        (Needs(2, device="cpu", backend=BOTH), "NCCL cannot run"),
        (Needs(2, device="cpu", required_backends=("nccl",)), "NCCL cannot run"),
        (Needs(2, gpus=2, device="cpu"), "gpu mark contradicts"),
        (Needs(2, required_backends=("ncl",), skip_if_asan=True), "'ncl': use one of 'gloo'"),
        (Needs(2, required_backends=(None,)), "None: use one of 'gloo'"),
    ],
)
def test_contradictions_are_refused_on_every_machine(needs, message):
    for inventory in (machine(0), machine(8), machine(8, asan=True)):
        for missing in ("skip", "fail", "cpu"):
            with pytest.raises(BadInput, match=message):
                choose(needs, inventory, Settings(missing_gpu=missing))


def test_every_placement_can_work_and_none_drops_a_gpu_silently():
    placed = 0
    for *fields, found, option, missing in itertools.product(
        (None, 1, 4),
        (None, 1, 4),
        (None, *DEVICES),
        (None, *BACKENDS),
        ((), ("nccl",)),
        (0, 2, 8),
        DEVICES,
        ("skip", "fail", "cpu", "share"),
    ):
        needs = Needs(*fields)
        try:
            answer = choose(needs, machine(found), Settings(device=option, missing_gpu=missing))
        except BadInput:
            continue
        if isinstance(answer, Unavailable):
            assert missing != "cpu" and answer.fail == (missing == "fail")
        elif answer.device == "cpu":
            assert answer == CPU
            asked = needs.gpus or needs.device == "cuda" or needs.required_backends
            assert missing == "cpu" or not (asked or "nccl" in (needs.backend or ""))
        else:
            placed += 1
            assert option != "cpu" and needs.device != "cpu"
            assert (1 if missing == "share" else needs.gpus or 1) <= answer.gpus <= found
            assert answer.shared == (answer.gpus < (needs.world_size or 1))
            assert not answer.shared or needs.gpus or missing == "share"
    assert placed
