import os

import pytest
import torch


@pytest.fixture
def device():
    """The device under test. `GAIT_TEST_DEVICE=cpu:0` runs the GPU's torch code on the CPU."""
    name = os.environ.get("GAIT_TEST_DEVICE", "cuda")
    if name.startswith("cuda") and not torch.cuda.is_available():
        pytest.skip("requires a CUDA device")
    return name
