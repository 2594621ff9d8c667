"""What the libraries of the recipes see on CPU when they are not given their flags."""

import lightning
import pytest
from accelerate import Accelerator
from transformers import TrainingArguments

pytestmark = pytest.mark.world_size(2, device="cpu")


def test_lightning_alone():
    assert lightning.Trainer(accelerator="cpu").world_size == 1


def test_accelerate_alone():
    assert Accelerator().num_processes == 1


def test_trainer_alone(tmp_path):
    assert TrainingArguments(output_dir=str(tmp_path)).world_size == 1
