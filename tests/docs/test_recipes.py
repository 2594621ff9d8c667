"""Runs every block of the recipes."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "plugin" / "recipes.md"
LIBRARIES = ["lightning", "accelerate", "trainer"]


@pytest.fixture(scope="module")
def run(make_suite):
    blocks = re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.DOTALL | re.M)
    files = {block.partition("\n")[0].removeprefix("# "): block for block in blocks}
    assert list(files) == [f"test_{name}.py" for name in LIBRARIES]
    without_flags = Path(__file__).parent / "suites" / "without_flags.py"
    suite = make_suite({**files, "test_without_flags.py": without_flags})
    # Lightning is imported once for each rank. What is preloaded is not imported again with it.
    return suite.run("-o", "distgpu_preload=transformers.trainer", dynamo=True)


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_recipe_passes(run, library):
    assert run[f"test_{library}"].status == "passed", run.output


@pytest.mark.parametrize("library", LIBRARIES)
def test_without_its_flag_the_world_is_one(run, library):
    assert run[f"test_{library}_alone"].status == "passed", run.output
