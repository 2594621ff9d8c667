"""Locates a wrong loss, by comparing the output of each module with the reference's.

A rank's output may be any cut of the whole: some samples, tokens or features, or one microbatch
after another. So the values of all ranks are pooled and compared in sorted order, which needs no
layout. They may also be terms of a sum that a later module completes. Values that are all there are
then checked for their place: on the ranks of their own slice, and in order where that can be told.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from . import batches, exchange, report
from .comparator import Comparator
from .compare import dense, difference, largest
from .data_parallel import DataSplit
from .layout import Layout
from .report import Match
from .wrappers import WrappedModel, tidy_name, whole_copy


@dataclass
class Outputs:
    """What one module returned in each of its calls."""

    values: list[torch.Tensor] = field(default_factory=list)
    nodes: list[Any] = field(default_factory=list)  # where they lie in autograd's graph


@contextlib.contextmanager
def recording(
    modules: Iterable[tuple[str, nn.Module]], *, skip_forwarded: bool = False
) -> Iterator[dict[str, Outputs]]:
    """Yields the modules' first floating-point outputs by path, in the order that they finish.

    `skip_forwarded` leaves out a module that only hands on the output of one inside it. The root of
    a pipeline stage does so, and its output is not that of the whole model.
    """
    recorded: dict[str, Outputs] = {}
    tracker = ModuleTracker()

    def record(path: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or tracker.is_bw:  # a checkpoint runs modules again
            return
        tensors = (leaf for leaf in batches.leaves(output) if isinstance(leaf, torch.Tensor))
        if (tensor := next(filter(torch.is_floating_point, tensors), None)) is None:
            return
        value = whole_copy(tensor).cpu().to_dense()
        if skip_forwarded and recorded and list(module.children()):
            latest = next(reversed(recorded.values())).values[-1]
            if torch.equal(latest.double(), value.double()):
                return
        outputs = recorded[path] = recorded.pop(path, Outputs())
        outputs.values.append(value)
        outputs.nodes.append(tensor.grad_fn)

    with contextlib.ExitStack() as hooks:
        for path, module in modules:
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(module.register_forward_hook(functools.partial(record, path)))
        yield recorded


def counterparts(
    wrapped: WrappedModel, layout: Layout, reference: nn.Module
) -> list[tuple[str, nn.Module]]:
    """Pairs the wrapped model's modules with the paths of those that they stand for.

    A module that `parallelize` made is known by the parameters that it holds, and by its name.
    """
    names = {parameter: name for name, parameter in reference.named_parameters()}
    modules = dict(reference.named_modules())
    original_paths = {module: path for path, module in wrapped.original_modules.items()}
    pairs: dict[nn.Module, str] = {}

    def owns(path: str, held: set[str], recurse: bool) -> bool:
        return bool(held) and held <= {names[p] for p in modules[path].parameters(recurse)}

    def visit(module: nn.Module, local_path: str, guess: str, outer: str | None) -> None:
        prefix = f"{tidy_name(local_path)}.".lstrip(".")
        held = {
            layout.first_names[place.name]
            for place in layout.placements
            if place.local_name.startswith(prefix)
        }
        path = original_paths.get(module)
        if path is None and guess in modules and owns(guess, held, recurse=True):
            path = guess
        if path is None:
            owners = [other for other in modules if owns(other, held, recurse=False)]
            path = owners[0] if len(owners) == 1 else None
        if path is not None and path != outer:  # of a wrapper and its content, the wrapper counts
            pairs[module] = path
        for name, child in module.named_children():
            base = guess if path is None else path
            visit(child, f"{local_path}.{name}".lstrip("."), f"{base}.{name}".lstrip("."), path)

    visit(wrapped.module, "", "", None)
    # A wrapper may run the original modules without having them as its children.
    taken = set(pairs.values())
    pairs.update({m: path for path, m in wrapped.original_modules.items() if path not in taken})
    return [(path, module) for module, path in pairs.items()]


def locate(
    actual: Mapping[str, Outputs],
    expected: Mapping[str, Outputs],
    of_own_slice: Mapping[str, Outputs],
    split: DataSplit,
    comparator: Comparator,
) -> report.OutputBorder | None:
    """Says between which modules the outputs start to differ, if any were seen. Collective.

    `expected` has the reference's outputs for the whole batch, and `of_own_slice` for this rank's.
    """
    found = _match_all(actual, expected, of_own_slice, split, comparator)
    matches = {path: found[path] for path in expected if path in found}
    if not matches:
        return None
    equal = {Match.EQUAL, Match.EQUAL_AS_CUT, Match.EQUAL_AS_SUM}
    # An expert rightly has other ranks' samples, so they count only if nothing else is wrong.
    last, first = _border(matches, expected, equal | {Match.MISPLACED})
    if first is None:
        last, first = _border(matches, expected, equal)
    last_match, first_match = (None if path is None else matches[path] for path in (last, first))
    return report.OutputBorder(last, first, last_match, first_match)


def _border(
    matches: Mapping[str, Match], expected: Mapping[str, Outputs], accepted: set[Match]
) -> tuple[str | None, str | None]:
    """Returns the last module whose match is accepted, and the next, whose match is not."""
    agreeing = [path for path, match in matches.items() if match in accepted]
    # A difference that a later output does not inherit is one of form, such as a deferred bias.
    harmless = _ancestors(node for path in agreeing for node in expected[path].nodes)
    last = None
    for path in matches:
        if path in agreeing:
            last = path
        elif not harmless.issuperset(expected[path].nodes):
            return last, path
    return last, None


def _match_all(
    actual: Mapping[str, Outputs],
    expected: Mapping[str, Outputs],
    of_own_slice: Mapping[str, Outputs],
    split: DataSplit,
    comparator: Comparator,
) -> dict[str, Match]:
    """Compares each module whose outputs have a size that fits the reference's. Collective."""
    sizes = exchange.gather({p: sum(v.numel() for v in o.values) for p, o in actual.items()})
    matches = {}
    for path in sorted({path for own in sizes for path, size in own.items() if size}):
        own, wanted, part = (
            side.get(path, Outputs()).values for side in (actual, expected, of_own_slice)
        )
        by_rank = exchange.gather_uneven(_joined(own), [size.get(path, 0) for size in sizes])
        whole = _joined(wanted)
        allowed = comparator.atol + comparator.rtol * largest(whole)
        peers = [by_rank[rank] for rank in split.ranks_of(split.own_slice)]
        places = exchange.gather(_place(own, peers, part, allowed).value)
        if not len(whole) or sum(map(len, by_rank)) % len(whole):
            continue
        if _same_values(by_rank, whole, allowed):
            matches[path] = Match(max(places))
        elif _same_values(_sums_by_slice(by_rank, split), whole, allowed):
            matches[path] = Match.EQUAL_AS_SUM
        else:
            matches[path] = Match.DIFFERENT
    return matches


def _joined(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    nothing = torch.empty(0, dtype=torch.float64, device="cpu")
    return torch.cat([nothing, *(dense(tensor).flatten() for tensor in tensors)])


def _same_values(parts: Iterable[torch.Tensor], whole: torch.Tensor, allowed: float) -> bool:
    """Together, the parts have each value of the whole, and each equally often."""
    pooled = _joined(parts)
    if not len(pooled) or not len(whole) or len(pooled) % len(whole):
        return False
    copies = pooled.sort().values.view(len(whole), -1)
    return not difference(copies, whole.sort().values[:, None].expand_as(copies), allowed)


def _sums_by_slice(by_rank: list[torch.Tensor], split: DataSplit) -> list[torch.Tensor]:
    groups = [
        [by_rank[rank] for rank in split.ranks_of(index) if len(by_rank[rank])]
        for index in range(split.slices)
    ]
    return [torch.stack(terms).sum(0) for terms in groups if len(set(map(len, terms))) == 1]


def _place(
    own: list[torch.Tensor], peers: list[torch.Tensor], wanted: list[torch.Tensor], allowed: float
) -> Match:
    """Says whether this rank has the right ones of the values, if the ranks together have all.

    `peers` are the outputs of the ranks with this slice, and `wanted` the reference's for it.
    """
    values, part = _joined(own), _joined(wanted)
    if not len(values) or not difference(values, part, allowed):
        return Match.EQUAL
    if len(own) == len(wanted) == 1 and own[0].shape == wanted[0].shape:
        return Match.REORDERED if _same_values(own, part, allowed) else Match.MISPLACED
    return Match.EQUAL_AS_CUT if _same_values(peers, part, allowed) else Match.MISPLACED


def _ancestors(nodes: Iterable[Any]) -> set[Any]:
    """Returns these nodes of autograd's graph, and all that they were computed from."""
    seen, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return seen
