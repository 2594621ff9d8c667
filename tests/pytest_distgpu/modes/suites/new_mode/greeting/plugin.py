"""A mode with a job of its own, which prints a line before each test."""

import dataclasses

from pytest_distgpu._plugin import requirements
from pytest_distgpu._plugin.hookspecs import hookimpl


@dataclasses.dataclass(frozen=True)
class GreetingJob:
    test: object

    def run(self, rank):
        print(f"hello from rank {rank.start.rank}")
        return self.test.run(rank)


@hookimpl
def distgpu_requirements(item, settings):
    wanted = requirements.read(item, settings, default_size=2)
    return dataclasses.replace(wanted, wrap_job=GreetingJob)
