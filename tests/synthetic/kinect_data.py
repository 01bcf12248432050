"""A miniature dataset in the layout of KinectGait."""

import numpy as np

from tests.miniatures import write_file


def write_kinect_dataset(directory, person_count=3):
    """Write one walk per person and return `directory`. Leg amplitude and cadence rise with the index."""
    for person in range(person_count):
        swing = (0.3 + 0.1 * person) * np.sin(np.arange(200) * 2 * np.pi / (40 - 4 * person))
        joints = np.zeros((200, 20, 3)) + np.linspace(0.8, 0.05, 20)[:, None] * [0, 1, 0] + [0, 0, 2.5]
        for row in 14, 16, 18:
            angle = swing - 0.2 * (row > 14)
            bone = 0.4 * np.stack([np.sin(angle), -np.cos(angle), 0 * angle], axis=1)
            joints[:, row : row + 2] = joints[:, row - 2 : row] + bone[:, None]
        text = "".join("Joint;{};{};{}\r\n".format(*row) for row in joints.reshape(-1, 3))
        write_file(directory / f"Person{person}" / "1.txt", text)
    return directory
