from pathlib import Path

import numpy as np
import torch

from gaitcli.recognition.calibration import SearchConditions
from gaitcli.recognition.embed import GaitModel
from gaitcli.zoo import modelfile

FIXTURE_PATH = Path(__file__).parents[1] / "fixtures" / "model-format-1.safetensors"


def create_inputs():
    """Return network inputs that do not depend on a random number generator."""
    return (
        torch.arange(9 * 64 * 44).view(9, 64, 44) % 7 / 6,
        torch.arange(9 * 51).view(9, 17, 3) % 41 * 1.0,
        [9],
    )


@torch.no_grad()
def test_format_1_model_reproduces_its_stored_embedding():
    """The fixture is a narrow GaitRef with a HiH-M encoder. Its metadata contains the expected output."""
    embedding = modelfile.load_template(FIXTURE_PATH)(modelfile.load_network(FIXTURE_PATH)(*create_inputs()))[
        0
    ]
    np.testing.assert_allclose(embedding, modelfile.read_metadata(FIXTURE_PATH)["expected"], atol=1e-4)


def test_format_1_model_has_a_usable_calibration():
    assert GaitModel(FIXTURE_PATH).get_calibration("masks").compute_threshold(0.01, SearchConditions()) > 0.5
