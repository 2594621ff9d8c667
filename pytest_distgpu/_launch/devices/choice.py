"""Where a test runs: a pure function of its needs, the machine and the options."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ..._core.errors import BadInput
from ..._core.settings import Keywords, Settings, choice

TORCH_BACKENDS = ("gloo", "nccl", "mpi", "ucc", "xccl")
_BOTH = "cpu:gloo,cuda:nccl"  # for a test that may have been written with CPU tensors


@dataclass(frozen=True)
class Gpu:
    token: str  # what goes in CUDA_VISIBLE_DEVICES
    key: str  # the same for one physical GPU in every process of the machine


@dataclass(frozen=True)
class Inventory:
    """What a machine offers."""

    gpus: tuple[Gpu, ...] = ()
    backends: frozenset[str] = frozenset({"gloo"})
    asan: bool = False
    gpu_problem: str = ""  # why a machine with a GPU driver has no GPU to offer
    simulated: bool = False  # each node that the machine plays then has all of its GPUs


@dataclass(frozen=True)
class Needs:
    """What a test asks of the machine."""

    world_size: int | None = None  # None: the test runs in the pytest process
    gpus: int | None = None
    device: str | None = None
    backend: str | None = None
    required_backends: tuple[str, ...] = ()
    skip_if_asan: bool = False
    nodes: tuple[int, ...] = ()  # the ranks of each node that this machine is to play

    @property
    def only_asan(self) -> bool:
        """Whether it can be placed without torch, which is slow to import."""
        return self == Needs(skip_if_asan=True)

    @classmethod
    def of(cls, world_size: int | None, keywords: Keywords) -> Needs:
        """What a size and its keywords ask for. Raises BadInput if they do not fit each other."""
        nodes: tuple[int, ...] = ()
        if world_size:
            keywords.crashing_ranks(world_size)  # refused before the test is skipped or set up
            nodes = keywords.ranks_per_node(world_size)
        return cls(world_size, device=keywords.device, backend=keywords.backend, nodes=nodes)


@dataclass(frozen=True)
class Placement:
    """Where a test runs."""

    device: str
    backend: str
    gpus: int  # how many to lease
    shared: bool = False  # there are more ranks than GPUs
    # We chose gloo for CPU tensors, for a test that is meant for NCCL. The ranks are the same.
    stands_for_nccl: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Unavailable:
    """A skip, or with `fail` a failure."""

    reason: str
    fail: bool
    for_lack_of_gpus: bool


_CPU = Placement("cpu", "gloo", 0)


def choose(needs: Needs, inventory: Inventory, settings: Settings) -> Placement | Unavailable:
    """Places a test, or says why it cannot run here. Raises BadInput if it could nowhere."""
    required = _required_backends(needs, inventory)
    _refuse_contradictions(needs, required)
    placement = _place(needs, required, inventory, settings)
    if isinstance(placement, Unavailable) or needs.device == "cpu":
        return placement
    meant = _backend_on_gpus(needs, required, settings)
    if meant == _BOTH and _BOTH in (needs.backend, settings.backend) and placement.gpus:
        return placement  # it has asked for that gloo
    return replace(placement, stands_for_nccl=meant != "gloo")


def _place(
    needs: Needs, required: set[str], inventory: Inventory, settings: Settings
) -> Placement | Unavailable:
    if inventory.simulated and needs.nodes:  # the largest node has to fit
        usable = len(inventory.gpus) * sum(needs.nodes) // max(needs.nodes)
        inventory = replace(inventory, gpus=(inventory.gpus * len(needs.nodes))[:usable])
    if needs.skip_if_asan and inventory.asan:
        return Unavailable("does not run under AddressSanitizer", False, False)
    # NCCL is judged with the GPUs: a CPU build of torch lacks both.
    if absent := sorted(required - {"nccl"} - inventory.backends):
        return Unavailable(_not_built(absent[0]), False, False)

    if _asks_for_gpus(needs, required):
        return _on_gpus(needs, required, inventory, settings)
    if needs.world_size is None or needs.device == "cpu" or needs.backend == "gloo":
        return _CPU
    enough = len(inventory.gpus) >= (1 if settings.missing_gpu == "share" else needs.world_size)
    fits = enough and (settings.backend == "gloo" or "nccl" in inventory.backends)
    if settings.device == "cuda" or (settings.device == "auto" and fits):
        return _on_gpus(needs, required, inventory, settings)
    return _CPU


def _asks_for_gpus(needs: Needs, required: set[str]) -> bool:
    return bool(needs.gpus) or needs.device == "cuda" or "nccl" in required


def _backend_on_gpus(needs: Needs, required: set[str], settings: Settings) -> str:
    """The backend that a test gets on a machine with GPUs and NCCL."""
    if needs.backend:
        return needs.backend
    if settings.backend == "gloo" and "nccl" in required:
        return _BOTH
    if settings.backend:
        return settings.backend
    if _asks_for_gpus(needs, required) and "gloo" not in required:
        return "nccl"  # as in production, a tensor that was left on the CPU raises
    return _BOTH


def _required_backends(needs: Needs, inventory: Inventory) -> set[str]:
    known = [*TORCH_BACKENDS, _BOTH, *sorted(inventory.backends.difference(TORCH_BACKENDS))]
    names = {choice("the required backend", name, known) for name in needs.required_backends}
    if needs.backend:
        names.add(needs.backend)
    return names - {_BOTH} | {"gloo", "nccl"} if _BOTH in names else names


def _refuse_contradictions(needs: Needs, required: set[str]) -> None:
    if needs.device == "cpu" and "nccl" in required:
        raise BadInput(
            'NCCL cannot run on device="cpu": use backend="gloo" and do not require NCCL, '
            "or drop the device"
        )
    if needs.device == "cpu" and needs.gpus:
        raise BadInput('the gpu mark contradicts device="cpu": drop one of them')


def _on_gpus(
    needs: Needs, required: set[str], inventory: Inventory, settings: Settings
) -> Placement | Unavailable:
    wanted, found = needs.gpus or needs.world_size or 1, len(inventory.gpus)
    if settings.device == "cpu":
        return _missing(f"needs {_gpus(wanted)}, but --distgpu-device=cpu", True, settings)
    # A test that wants more GPUs than it has ranks names them itself, so none can be shared.
    if settings.missing_gpu == "share" and 0 < found < wanted <= (needs.world_size or 0):
        wanted = found
    if found < wanted:
        why = f" ({inventory.gpu_problem})" if inventory.gpu_problem else ""
        return _missing(f"needs {_gpus(wanted)}, found {found}{why}", True, settings)
    backend = _backend_on_gpus(needs, required, settings)
    if "nccl" not in inventory.backends:
        if "nccl" in required or (needs.backend or settings.backend or "gloo") != "gloo":
            return _missing(_not_built("nccl"), False, settings)
        backend = "gloo"
    if needs.world_size is None:  # the pytest process cannot change which GPUs it sees
        return Placement("cuda", backend, found)
    return Placement("cuda", backend, wanted, shared=wanted < needs.world_size)


def _missing(reason: str, for_lack_of_gpus: bool, settings: Settings) -> Placement | Unavailable:
    if settings.missing_gpu == "cpu":
        return _CPU
    if settings.missing_gpu == "fail":
        return Unavailable(f"{reason} (--distgpu-missing-gpu=fail)", True, for_lack_of_gpus)
    return Unavailable(reason, False, for_lack_of_gpus)


def _not_built(backend: str) -> str:
    return f"needs the {backend} backend, which this build of torch lacks"


def _gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count} GPUs"
