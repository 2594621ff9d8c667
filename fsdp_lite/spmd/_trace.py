"""From a function and the specs of its inputs to a Program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._sharding.layout import make_layout
from .._sharding.placements import REPLICATE, ProcessMesh
from ._program import Program
from ._spec import TensorSpec


def trace(fn: Callable[..., Any], mesh: ProcessMesh, /, **specs: TensorSpec) -> Program:
    """Capture `fn(**inputs)` and its backward, and infer every layout. Needs no process group."""
    # These are slow to import, and a rank that only runs a program does not need them.
    from ._capture import capture
    from ._planner import plan_graph

    if not callable(fn):
        raise TypeError(f"trace takes a function first, not {fn!r}")
    if not isinstance(mesh, ProcessMesh):
        raise TypeError(f"trace takes a mesh second, such as ProcessMesh([0, 1]), not {mesh!r}")
    layouts = {}
    for name, spec in specs.items():
        if not isinstance(spec, TensorSpec):
            raise TypeError(
                f"input {name!r} must be a TensorSpec, not {type(spec).__name__}: tensors go to "
                "program.run(), and other arguments can be bound with functools.partial"
            )
        placements = [REPLICATE] * mesh.ndim if spec.placements is None else spec.placements
        try:
            layouts[name] = make_layout(mesh, placements, spec.shape)
        except ValueError as error:
            raise ValueError(f"input {name!r}: {error}") from None
    return Program(plan_graph(capture(fn, specs), mesh, layouts), mesh)
