"""Tests a torchrun script as it stands: `pytest examples/test_gpt2.py`. Nothing is downloaded."""

import importlib.util
import re
from pathlib import Path

import pytest

from pytest_distgpu import run_script

SCRIPT = Path(__file__).with_name("finetune_gpt2.py")


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_gpt2_learns_under_fsdp_as_it_would_in_one_process():
    first, _ = run_script(SCRIPT, "--tiny", "--steps", "4", world_size=2)
    assert "parity holds for 4 steps on 2 ranks" in first.stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", first.stdout)]
    assert losses[-1] < losses[0]
