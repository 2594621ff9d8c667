"""The one table of calls that go wrong on NCCL whatever the other ranks do.

Where gloo stands in for NCCL, a call that breaks a rule is reported. Simulated GPUs raise the
rule's error, as real ones do. A rule with no error is one for which NCCL gives wrong data, and is
reported everywhere. `replay.py` has the rules that need several calls, and `in_flight.py` those on
waiting.

A source is a function of torch's ProcessGroupNCCL.cpp, unless it names another file.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from . import layouts
from .operators import Arguments, Strides, dtype_name

if TYPE_CHECKING:
    from torch import Tensor

# The keys of `ncclDataType` in NCCLUtils.hpp.
_DTYPES = (
    *("bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"),
    *("float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz"),
)
_NOT_REDUCED = {"float8_e5m2fnuz", "float8_e4m3fnuz", "float8_e8m0fnu"}
_VIEWED_AS_REAL = ("all_reduce", "broadcast", "reduce")
_BY_NCCL_CPP = ("gather", "scatter", "all_to_all", "all_to_all_single")  # with its own dtype check
_MESSAGES = ("send", "recv")
_MAKE_CONTIGUOUS = "Pass `tensor.contiguous()`, and copy the result back."
_SEE_THE_DOCS = "torch's documentation of this call gives the sizes that its arguments must have."


class Given(NamedTuple):
    """A call, as the rules see it."""

    arguments: Arguments
    batched: bool

    @property
    def op(self) -> str:
        return self.arguments.operator.name

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.arguments.first, *self.arguments.second]

    def with_strides(self, *kinds: Strides) -> list[Tensor]:
        """The tensors whose strides NCCL treats in one of these ways."""
        arguments, found = self.arguments, []
        if arguments.operator.first in kinds:
            found += arguments.first
        if arguments.operator.second in kinds:
            found += arguments.second
        return found


@dataclass(frozen=True)
class Rule:
    """One way in which a call goes wrong on NCCL.

    Attributes:
        find: Yields a detail for each place in a call that breaks the rule. It may count on the
            rules above it being kept.
        what: Follows "all_reduce with" in a report. `{}` stands for the detail.
        fix: What to do instead.
        source: Where the rule was read.
        error: The name of the exception that NCCL raises, or "" if it gives wrong data.
        message: That exception's message, or its telling part.
        of_layout: torch's own libraries lay out tensors in other ways on GPUs, so their calls on
            the CPU are not held to this rule.
    """

    find: Callable[[Given], Iterable[object]]
    what: str
    fix: str
    source: str
    error: str = ""
    message: str = ""
    of_layout: bool = False


class Breach(NamedTuple):
    """A rule that a call breaks, and the detail that its texts are filled with."""

    rule: Rule
    detail: object

    @property
    def what(self) -> str:
        return self.rule.what.format(self.detail)

    def exception(self) -> Exception:
        """What ProcessGroupNCCL raises."""
        import builtins

        import torch.distributed as dist

        kind = getattr(builtins, self.rule.error, None) or getattr(dist, self.rule.error)
        error: Exception = kind(self.rule.message.format(self.detail))
        return error


def _when(is_broken: Callable[[Given], bool]) -> Callable[[Given], Iterable[object]]:
    """The `find` of a rule that has no detail."""
    return lambda call: [""] if is_broken(call) else []


def _off_the_gpu(call: Given) -> bool:
    return len({tensor.is_cpu for tensor in call.tensors}) > 1


def _off_the_bound_device(call: Given) -> Iterator[object]:
    bound = getattr(call.arguments.group, "bound_device_id", None)
    for tensor in call.arguments.data:
        if bound is not None and not tensor.is_cpu and tensor.device != bound:
            yield tensor.device


def _is_sparse(call: Given) -> bool:
    return any(tensor.is_sparse for tensor in call.tensors)


def _bad_root(call: Given) -> Iterator[object]:
    root = call.arguments.root
    if root is not None and not 0 <= root < call.arguments.group.size():
        yield root


def _bad_peer(call: Given) -> Iterator[object]:
    peer = call.arguments.peer
    if peer is not None and not 0 <= peer < call.arguments.group.size():
        yield peer


def _to_oneself(call: Given) -> Iterator[object]:
    if call.arguments.peer == call.arguments.group.rank() and not call.batched:
        yield "send" if call.op == "send" else "recv"


def _lists(call: Given) -> list[list[Tensor]]:
    """The arguments that must have a tensor for each member."""
    arguments = call.arguments
    at_root = arguments.root == arguments.group.rank()
    if call.op == "all_gather" or (call.op == "gather" and at_root):
        return [arguments.first]
    if call.op == "reduce_scatter" or (call.op == "scatter" and at_root):
        return [arguments.second]
    if call.op == "all_to_all":
        return [arguments.first, arguments.second]
    return []


def _bad_list_length(call: Given) -> Iterator[object]:
    return (len(each) for each in _lists(call) if len(each) != call.arguments.group.size())


def _unlike_shapes(call: Given) -> Iterator[object]:
    if call.op in ("gather", "scatter"):
        expected = call.arguments.data[0].shape
        for tensors in _lists(call):
            yield from (index for index, each in enumerate(tensors) if each.shape != expected)


def _wholes_and_parts(call: Given) -> list[tuple[Tensor, Tensor]]:
    """The tensors that hold a part for each member, each with this rank's part."""
    arguments = call.arguments
    if call.op == "reduce_scatter_tensor":
        return list(zip(arguments.second, arguments.first, strict=False))
    at_root = arguments.root == arguments.group.rank()
    if call.op == "all_gather_into_tensor" or (call.op == "gather_into_tensor" and at_root):
        return list(zip(arguments.first, arguments.second, strict=False))
    return []


def _unlike_dtypes(call: Given) -> bool:
    return any(whole.dtype != part.dtype for whole, part in _wholes_and_parts(call))


def _bad_whole_size(call: Given) -> bool:
    members = call.arguments.group.size()
    return any(whole.numel() != part.numel() * members for whole, part in _wholes_and_parts(call))


def _bad_splits(call: Given) -> Iterator[object]:
    if call.op != "all_to_all_single":
        return
    arguments, members = call.arguments, call.arguments.group.size()
    for (tensor,), name in ((arguments.second, "input"), (arguments.first, "output")):
        rows = arguments.get(f"{name}_split_sizes")
        if not rows and len(tensor) % members:
            yield "Tensor's dim 0 does not divide equally across group size"
        elif rows and len(rows) != members:
            yield "Number of tensor splits not equal to group size"
        elif rows and sum(rows) != len(tensor):
            yield "Split sizes doesn't match total dim 0 size"


def _not_contiguous(call: Given) -> Iterator[object]:
    for tensor in call.with_strides(Strides.CONTIGUOUS):
        if not layouts.is_contiguous_in_some_format(tensor):
            yield layouts.describe(tensor)


def _with_gaps(tensors: Iterable[Tensor]) -> Iterator[object]:
    return (layouts.describe(tensor) for tensor in tensors if not layouts.is_dense(tensor))


class _Dtype(NamedTuple):
    name: str
    in_cpp: str


def _missing_dtypes(call: Given) -> Iterator[_Dtype]:
    for tensor in call.tensors:
        as_real = tensor.is_complex() and call.op in _VIEWED_AS_REAL
        if dtype_name(tensor) not in _DTYPES and not as_real:
            yield _Dtype(
                dtype_name(tensor), tensor.type().rpartition(".")[2].removesuffix("Tensor")
            )


def _reduced_dtype(call: Given, *reduce_ops: str) -> str:
    """The dtype of a call that has one of these reduce ops, or else ""."""
    if call.arguments.reduce_op in reduce_ops:
        return dtype_name(call.arguments.any_tensor)
    return ""


def _unreduced_dtype(call: Given) -> Iterator[object]:
    if call.op.startswith(("all_reduce", "reduce_scatter")):
        yield from {dtype_name(call.arguments.any_tensor)} & _NOT_REDUCED


def _own_part_differs(call: Given, *, uneven: bool) -> bool:
    """Whether this rank's entry in an even or an uneven list has another size than its tensor."""
    if call.op not in ("all_gather", "reduce_scatter"):
        return False
    arguments, (parts,) = call.arguments, _lists(call)
    (own,) = arguments.second if call.op == "all_gather" else arguments.first
    is_uneven = len({part.shape for part in parts}) > 1
    return is_uneven == uneven and parts[arguments.group.rank()].numel() != own.numel()


def _unchecked_gaps(call: Given) -> Iterator[object]:
    tensors, arguments = call.with_strides(Strides.UNCHECKED), call.arguments
    if call.op in ("gather", "scatter") and arguments.root == arguments.group.rank():
        # The root's own part goes by copy_().
        tensors = [each for at, each in enumerate(_lists(call)[0]) if at != arguments.root]
    return _with_gaps(tensors)


def _permuted(call: Given) -> Iterator[object]:
    pairs = [pair for pair in _wholes_and_parts(call) if not layouts.is_made_of(*pair)]
    if call.op == "all_to_all_single" and not layouts.have_like_rows(*call.tensors):
        pairs.append((call.tensors[0], call.tensors[1]))
    return (" against ".join(map(layouts.describe, pair)) for pair in pairs)


RULES = (
    Rule(
        _when(lambda call: call.op == "recv" and call.arguments.peer is None),
        "no source",
        "NCCL cannot receive from any source. Name the sender with `src=`.",
        "recvAnysource",
        "NotImplementedError",
        "ProcessGroupNCCL does not support recvAnysource",
    ),
    Rule(
        _when(lambda call: call.op == "all_gather_coalesced"),
        "any arguments",
        "NCCL lacks this collective. Use all_gather_into_tensor() for each tensor.",
        "allgather_coalesced",
        "NotImplementedError",
        "ProcessGroupNCCL does not support allgather_coalesced",
    ),
    Rule(
        _when(lambda call: call.op == "all_reduce" and _is_sparse(call)),
        "a sparse tensor",
        "Send `tensor.to_dense()`, or gather the indices and values.",
        "allreduce_sparse",
        "RuntimeError",
        "NCCL does not support all_reduce with sparse tensors. Please use dense tensors instead.",
    ),
    Rule(
        _when(lambda call: _is_sparse(call) or _off_the_gpu(call)),
        "a tensor that is sparse, or not on the GPU",
        "Pass dense tensors on this rank's GPU.",
        "check_gpu_single_tensor",
        "ValueError",
        "Tensors must be CUDA and dense",
    ),
    Rule(
        _when(lambda call: len({tensor.device for tensor in call.tensors}) > 1),
        "tensors on two GPUs",
        "Pass tensors on this rank's GPU.",
        "check_gpu_tensors_same_device",
        "ValueError",
        "Expected list of tensors on the same device",
    ),
    Rule(
        _off_the_bound_device,
        "a tensor on {}, which is not the group's device_id",
        "Pass tensors on the GPU that init_process_group() was given.",
        "initNCCLComm",
        "DistBackendError",
        "Attempt to perform collective on tensor not on device passed to init_process_group",
    ),
    Rule(
        _bad_root,
        "the root {}",
        "Name a member of the group.",
        "assertRootRank in Utils.hpp",
        "ValueError",
        "invalid root rank: {}",
    ),
    Rule(
        _bad_peer,
        "the peer {}",
        "Name a member of the group.",
        "ArgsCheck in NCCL's argcheck.cc",
        "DistBackendError",
        "NCCL error: invalid argument: invalid root {}",
    ),
    Rule(
        _to_oneself,
        "this rank as its peer",
        "Copy the tensor, or give the send and its receive to one batch_isend_irecv().",
        "scheduleP2pTasksToPlan in NCCL's enqueue.cc",
        "DistBackendError",
        "NCCL error: invalid usage. Trying to {} to self without a matching call",
    ),
    Rule(
        _bad_list_length,
        "a list of {} tensors",
        "Pass a tensor for each member of the group.",
        "gather, scatter",
        "ValueError",
        "Incorrect list size {}. It should be same as size of the process group.",
    ),
    Rule(
        _unlike_shapes,
        "a tensor of another shape at index {} of its list",
        _SEE_THE_DOCS,
        "assertTypeAndSizesMatch in Utils.hpp",
        "ValueError",
        "invalid tensor size at index {}",
    ),
    Rule(
        _when(lambda call: _own_part_differs(call, uneven=True)),
        "a tensor that differs in size from this rank's entry in its list",
        _SEE_THE_DOCS,
        "_broadcast_oop, _reduce_oop",
        "ValueError",
        "Tensor input and output must have the same number of elements",
    ),
    Rule(
        _when(_unlike_dtypes),
        "an input and an output of two dtypes",
        "Convert one of them.",
        "_allgather_base, _reduce_scatter_base",
        "TypeError",
        "output tensor must have the same type as input tensor",
    ),
    Rule(
        _when(lambda call: call.op == "reduce_scatter_tensor" and _bad_whole_size(call)),
        "an input that is not the size of the output times that of the group",
        _SEE_THE_DOCS,
        "_reduce_scatter_base",
        "ValueError",
        "input tensor must be the same size as output size times world size",
    ),
    Rule(
        _when(_bad_whole_size),
        "an output that is not the size of the input times that of the group",
        _SEE_THE_DOCS,
        "_allgather_base",
        "ValueError",
        "output tensor size must be equal to world_size times input tensor size",
    ),
    Rule(
        _bad_splits,
        "split sizes that do not fit",
        _SEE_THE_DOCS,
        "checkSplitSizes in Utils.hpp",
        "RuntimeError",
        "{}",
    ),
    Rule(
        _not_contiguous,
        "a tensor that is not contiguous, with {}",
        _MAKE_CONTIGUOUS,
        "check_gpu_single_tensor",
        "ValueError",
        "Tensors must be contiguous",
        of_layout=True,
    ),
    Rule(
        lambda call: _with_gaps(call.tensors if call.op in _MESSAGES else ()),
        "a tensor that has gaps, with {}",
        _MAKE_CONTIGUOUS,
        "check_gpu_single_tensor",
        "ValueError",
        "Tensors for P2P must be non-overlapping and dense",
        of_layout=True,
    ),
    Rule(
        lambda call: _with_gaps(call.with_strides(Strides.DENSE)),
        "a tensor that has gaps, with {}",
        _MAKE_CONTIGUOUS,
        "check_gpu_tensors_same_device",
        "ValueError",
        "Tensors must be non-overlapping and dense",
        of_layout=True,
    ),
    Rule(
        _unreduced_dtype,
        "the dtype {}",
        "Convert it to a wider type.",
        "isUnsupportedFloat8",
        "RuntimeError",
        "Unsupported Float8 type for NCCL reduction",
    ),
    Rule(
        lambda call: _missing_dtypes(call) if call.op in _BY_NCCL_CPP else (),
        "the dtype {0.name}",
        "Send a view of it: `torch.view_as_real(tensor)`, or `tensor.view(torch.uint8)`.",
        "to_nccl_data_type in torch/csrc/cuda/nccl.cpp",
        "RuntimeError",
        "Unconvertible NCCL type {0.in_cpp}",
    ),
    Rule(
        _missing_dtypes,
        "the dtype {0.name}",
        "Convert it, or use a view: `torch.view_as_real(tensor)` for complex numbers, and\n"
        "`tensor.view(torch.uint8)` where nothing is reduced.",
        "getNcclDataType in NCCLUtils.cpp",
        "TypeError",
        "Input tensor data type is not supported for NCCL process group: {0.in_cpp}",
    ),
    Rule(
        lambda call: {call.arguments.reduce_op} & {"BAND", "BOR", "BXOR"},
        "the reduce op {}",
        "For flags, use MIN or MAX. For bit fields, gather them and combine them.",
        "getNcclReduceOp",
        "ValueError",
        "Cannot use ReduceOp.{} with NCCL",
    ),
    Rule(
        _when(lambda call: _reduced_dtype(call, "AVG") == "bool"),
        "the average of booleans",
        "Convert them to numbers.",
        "getNcclReduceOp",
        "TypeError",
        "Cannot use ReduceOp.AVG with boolean inputs",
    ),
    Rule(
        _when(lambda call: _reduced_dtype(call, "PREMUL_SUM").startswith(("bool", "int", "uint"))),
        "PREMUL_SUM of integers",
        "Convert them to floating point.",
        "getNcclReduceOp",
        "TypeError",
        "PreMulSum Data type must be half, float, bfloat16 or double",
    ),
    Rule(
        _when(lambda call: _own_part_differs(call, uneven=False)),
        "a tensor that differs in size from the entries of its list",
        _SEE_THE_DOCS,
        "allgather, reduce_scatter",
    ),
    Rule(
        _unchecked_gaps,
        "a tensor that has gaps, with {}",
        f"NCCL ignores the strides, and uses the first elements in memory.\n{_MAKE_CONTIGUOUS}",
        "gather and scatter in torch/csrc/cuda/nccl.cpp; _reduce_scatter_base",
        of_layout=True,
    ),
    Rule(
        _permuted,
        "an input and an output that lie in different orders: {}",
        "NCCL copies memory as it lies, so the elements change places. Make both contiguous.",
        "_allgather_base, _reduce_scatter_base, alltoall_base",
        of_layout=True,
    ),
)


def first_breach(arguments: Arguments, *, batched: bool, of_layout: bool = True) -> Breach | None:
    """The first rule that a call breaks. Without `of_layout`, the rules on layouts are left out."""
    call = Given(arguments, batched)
    for rule in RULES:
        if of_layout or not rule.of_layout:
            for detail in rule.find(call):
                return Breach(rule, detail)
    return None
