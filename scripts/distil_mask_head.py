#!/usr/bin/env python3
"""Distil BlazePose's mask decoder into the small mask head, using only synthetic walkers.

It takes about two minutes on two cores, and replaces the shipped head.
"""

from collections import OrderedDict

import cv2
import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

from gaitcli.perception import boxes
from gaitcli.perception.backends.blazepose import MASK_HEAD_PATH, WINDOW_SIZE
from gaitcli.perception.backends.blazepose_network import find_half_size_features, read_blazepose
from gaitcli.runtime.cpu import get_openvino_core
from gaitcli.synthetic.footage import render_footage
from gaitcli.synthetic.population import sample_walkers
from gaitcli.video.frame import crop_window
from gaitcli.zoo import downloads

WALKER_COUNT, FRAME_COUNT, CROPS_PER_FRAME = 60, 8, 3
HIDDEN_CHANNELS, STEP_COUNT, BATCH_SIZE = 16, 40_000, 512
BOUNDARY_RATE, NON_BOUNDARY_RATE = 0.4, 0.008  # Fractions of positions that are sampled.


def degrade_image(window: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add blur and noise to `window`. The teacher is overconfident on clean renderings."""
    image, scale = window.astype(np.float32), rng.uniform(0.2, 1)
    if rng.random() < 0.4:
        image[:] = image.mean(axis=2, keepdims=True)
    image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    grid_shape = rng.integers(4, 60, 2)
    coarse_noise = cv2.resize(rng.normal(0, rng.uniform(0, 25), grid_shape), image.shape[1::-1])[..., None]
    noise = rng.normal(0, rng.uniform(0, 8), image.shape)
    image = (image - 128) * rng.uniform(0.25, 1.3) + rng.uniform(70, 190) + coarse_noise + noise
    return cv2.resize(image.clip(0, 255).astype(np.uint8), (WINDOW_SIZE, WINDOW_SIZE))


def create_training_set(rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return feature patches [n, 8, 5, 5] and the foreground probabilities [n, 4] of their 2x2 pixels."""
    core, model = get_openvino_core(), read_blazepose(downloads.fetch_weights("blazepose"))
    model.add_outputs(find_half_size_features(model))
    teacher = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    inputs, targets = [], []
    for walker in range(WALKER_COUNT):
        heading = rng.uniform(0, 2 * np.pi)
        footage = render_footage(
            sample_walkers([walker], rng), rng, seconds=FRAME_COUNT / 25, heading=heading, size=(320, 320)
        )
        for image, joints in footage:
            for _ in range(CROPS_PER_FRAME):
                box = np.concatenate([joints.min(axis=0), joints.max(axis=0)]) + rng.normal(0, 6, 4)
                window = crop_window(
                    image, boxes.create_square_box(box, 1.5), (WINDOW_SIZE, WINDOW_SIZE), repeat_edge=True
                )
                *_, logits, features = map(torch.tensor, teacher(degrade_image(window, rng)[None]).to_tuple())
                subpixels = functional.pixel_unshuffle(logits.view(1, WINDOW_SIZE, WINDOW_SIZE), 2)
                max_logit, negated_min = (
                    functional.max_pool2d(x, 3, 1, 1).amax(0) for x in (subpixels, -subpixels)
                )
                is_sampled = torch.rand(max_logit.shape) < torch.where(
                    (max_logit > 0) & (negated_min > 0), BOUNDARY_RATE, NON_BOUNDARY_RATE
                )
                patches = functional.pad(features[0], (2, 2, 2, 2)).unfold(1, 5, 1).unfold(2, 5, 1)
                inputs.append(patches[:, is_sampled].transpose(0, 1))
                targets.append(subpixels[:, is_sampled].T.sigmoid())
    return torch.cat(inputs), torch.cat(targets)


def main() -> None:
    torch.manual_seed(0)
    inputs, targets = create_training_set(np.random.default_rng(0))
    mean, std = inputs.mean((0, 2, 3))[:, None, None], inputs.std((0, 2, 3))[:, None, None]
    inputs.sub_(mean).div_(std)
    head = nn.Sequential(
        OrderedDict(
            hidden=nn.Conv2d(len(mean), HIDDEN_CHANNELS, 3),
            relu=nn.ReLU(),
            pixels=nn.Conv2d(HIDDEN_CHANNELS, 4, 3),
        )
    )
    optimizer = torch.optim.Adam(head.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEP_COUNT)
    for _ in range(STEP_COUNT):
        indices = torch.randint(len(inputs), (BATCH_SIZE,))
        loss = functional.binary_cross_entropy_with_logits(head(inputs[indices]).flatten(1), targets[indices])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    weights = head.state_dict()
    weights["hidden.weight"] /= std  # Fold the input normalization into the first layer.
    weights["hidden.bias"] -= (weights["hidden.weight"] * mean).sum((1, 2, 3))
    save_file(weights, MASK_HEAD_PATH)
    print(f"Wrote {MASK_HEAD_PATH}; the last loss was {loss:.3f}")


if __name__ == "__main__":
    main()
