import pytest
import torch

GPUS_ON_IMPORT = torch.cuda.device_count()


@pytest.fixture
def gpus_on_import():
    return GPUS_ON_IMPORT
