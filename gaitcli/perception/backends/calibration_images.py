"""Synthetic images for measuring activations, so that no compiled model derives from anyone's footage."""

import cv2
import numpy as np

from gaitcli.perception import boxes
from gaitcli.perception.backends.base import SAMPLE_PERSON_BOX, load_sample_image
from gaitcli.video.frame import crop_window

IMAGE_SIZE = (256, 256)


def create_calibration_images(count: int) -> list[np.ndarray]:
    """Return `count` uint8 RGB [256, 256, 3] crops of the sample person, with varied colours and noise."""
    rng, sample_image, images = np.random.default_rng(0), load_sample_image(), []
    for index in range(count):
        box = SAMPLE_PERSON_BOX + np.tile(rng.normal(0, 3, 2), 2)
        window = boxes.create_square_box(box, rng.uniform(1.25, 1.4))
        crop = crop_window(sample_image, window, IMAGE_SIZE, repeat_edge=True)
        image: np.ndarray = (crop[:, ::-1] if index % 2 else crop).astype(np.float32)
        image = image[..., rng.permutation(3)] if index % 3 else image.mean(axis=2, keepdims=True)
        contrast = rng.uniform(0.5, 1.4) * rng.choice([1, 1, 1, -1])
        image = (image - 128) * contrast + rng.uniform(70, 160)
        for grid_shape in rng.integers(4, 128, (2, 2)):
            image = image + cv2.resize(rng.normal(0, rng.uniform(0, 20), (*grid_shape, 3)), IMAGE_SIZE)
        images.append(image.clip(0, 255).astype(np.uint8))
    return images
