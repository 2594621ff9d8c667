"""Stands in for a torch whose harness has changed."""

import sys
import types

import torch  # noqa: F401


class MultiProcessTestCase:
    def _join_processes(self, fn, another):
        pass


module = types.ModuleType("torch.testing._internal.common_distributed")
module.MultiProcessTestCase = MultiProcessTestCase
sys.modules[module.__name__] = module


def test_it():
    pass
