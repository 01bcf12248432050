import numpy as np
import pytest
import torch

from gaitcli.models.encoder import WindowEncoder
from gaitcli.recognition.embed import GaitModel
from gaitcli.recognition.sequence_embedding import SequenceEmbedder
from gaitcli.recognition.windows import WINDOW_FRAMES, stack_windows
from gaitcli.synthetic.silhouettes import generate_synthetic_walks
from gaitcli.training.learner import Learner
from gaitcli.training.process_group import ProcessGroup
from gaitcli.training.run_config import MODELS, create_run_config
from gaitcli.zoo import modelfile


@pytest.mark.parametrize("model", modelfile.SHIPPED_MODELS)
def test_gpu_half_precision_matches_cpu_embeddings(model, device):
    walks = [
        generate_synthetic_walks([person], frames)[0] for person, frames in enumerate((WINDOW_FRAMES, 41, 64))
    ]
    network, template = (
        load(modelfile.locate_model(model)) for load in (modelfile.load_network, modelfile.load_template)
    )
    embedders = (SequenceEmbedder(network, name) for name in ("cpu", device.removesuffix(":0")))
    on_cpu, on_gpu = (template(torch.from_numpy(embed(walks))) for embed in embedders)
    assert (on_cpu * on_gpu).sum(1).min() > 0.995
    embeddings = GaitModel(model, device).embed_walks(walks)
    assert (embeddings @ on_cpu.numpy().T).argmax(1).tolist() == [0, 1, 2]

    with torch.no_grad():
        inputs = map(torch.from_numpy, stack_windows(walks[:1] * 2))
        is_mirrored = torch.tensor([False, True]).view(2, 1, 1, 1)
        expected = WindowEncoder(network, template)(*inputs, is_mirrored).mean(0).numpy()
    assert embeddings[0] @ expected / np.linalg.norm(expected) > 0.995


@pytest.mark.parametrize("model", MODELS)
def test_each_model_overfits_a_batch_in_mixed_precision(model, device):
    config = create_run_config("casia-b", model, "compact", recipe_file="wild", people=4, walks=2)
    walks = generate_synthetic_walks([1, 1, 2, 2, 3, 3, 4, 4], frames=12)
    silhouettes = (
        torch.from_numpy(np.stack([walk.silhouettes[..., 10:54] for walk in walks])).to(device) / 255
    )
    keypoints = torch.from_numpy(np.stack([walk.keypoints for walk in walks])).to(device)
    learner = Learner(
        config.network, config.recipe, 4, range(5, 13), ProcessGroup(0, 1, torch.device(device))
    )
    losses = [
        learner.train_step(silhouettes, keypoints, torch.arange(8) // 2, torch.arange(8), 0.003)[0]
        for _ in range(20)
    ]
    assert losses[-1] < losses[0] / 2
