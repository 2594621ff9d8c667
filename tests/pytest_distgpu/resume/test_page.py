"""Runs the manual's jobs that need only torch, on a few states. `ci/resume-proofs` runs all."""

import functools
import re
from pathlib import Path

import pytest

from pytest_distgpu import assert_resumes

PAGE = Path(__file__).parents[3] / "docs" / "plugin" / "resuming.md"


@pytest.mark.parametrize(
    ("name", "args"), [("test_plain", ()), ("test_dcp", (False,)), ("test_dcp", (True,))]
)
def test_a_block_passes(name, args):
    pattern = rf"^```python\n(# {name}\.py\n.*?)^```"
    (block,) = re.findall(pattern, PAGE.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    module = {"__name__": name}
    exec(compile(block, f"{name}.py", "exec"), module)
    module["assert_resumes"] = functools.partial(assert_resumes, max_states=3, device="cpu")
    module[name](*args)
