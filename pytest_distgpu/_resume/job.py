"""Runs the user's job from a state, always in the same directory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .._api import echo_output, run
from . import states
from .in_rank import Leaves, call_job
from .states import State
from .watching import FileWatcher

DIRECTORY = "directory"  # the name of the job's own, under the root


@dataclass(frozen=True)
class Ending:
    """What a run came to."""

    results: list[Leaves]  # by rank
    graph_nodes: int  # how many autograd built, which measures the training that was done


@dataclass(frozen=True)
class ResumableJob:
    """The user's function, with the temporary folder of one `assert_resumes`."""

    train: Callable[..., object]
    args: tuple[object, ...]
    keywords: Mapping[str, Any]  # for run()
    folder: str

    @property
    def root(self) -> str:
        """The parent of the job's directory, since a job may replace that with a sibling."""
        return os.path.join(self.folder, "distgpu-job")

    @property
    def kept(self) -> str:
        """Where the state of a failure is kept, as a copy of the root."""
        return os.path.join(self.folder, "crash-state")

    def empty_state(self) -> State:
        states.remove(self.root)
        os.makedirs(os.path.join(self.root, DIRECTORY))
        return states.Scanner(self.root).scan()

    def run(
        self,
        size: int,
        watcher: FileWatcher | None = None,
        reseed: bool = False,
        quiet: bool = True,
    ) -> Ending:
        """Runs the job on what the root holds. Raises what `run()` does."""
        __tracebackhide__ = True
        with contextlib.ExitStack() as stack:
            subscription = stack.enter_context(watcher.watching(self.folder)) if watcher else None
            stack.callback(echo_output.reset, echo_output.set(not quiet))
            directory = os.path.join(self.root, DIRECTORY)
            args = self.train, self.args, directory, subscription, reseed
            ranks = run(call_job, world_size=size, args=args, **self.keywords)
        return Ending([leaves for leaves, _ in ranks], sum(nodes for _, nodes in ranks))
