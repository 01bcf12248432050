"""A preview image of a store, which reveals a wrong input directory or misaligned poses."""

import cv2
import numpy as np

from gaitcli.datasets.store import CONTACT_SHEET_FILE, Store
from gaitcli.files import write_atomically
from gaitcli.walk import SILHOUETTE_SIZE

ROW_COUNT, COLUMN_COUNT = 24, 10
FRAME_STRIDE = 3
CAPTION_HEIGHT = 16  # pixels


def write_contact_sheet(store: Store) -> None:
    """Write `CONTACT_SHEET_FILE` into `store`: one row of frames and keypoints per sampled sequence."""
    rows = []
    for index in np.unique(np.linspace(0, len(store.sequences) - 1, ROW_COUNT).astype(int)):
        sequence = store.sequences[index]
        row = np.zeros((CAPTION_HEIGHT + SILHOUETTE_SIZE, COLUMN_COUNT * SILHOUETTE_SIZE, 3), np.uint8)
        frames = range(sequence.first_frame, sequence.first_frame + sequence.length, FRAME_STRIDE)
        for column, frame in enumerate(frames[:COLUMN_COUNT]):
            cell = row[CAPTION_HEIGHT:, column * SILHOUETTE_SIZE : (column + 1) * SILHOUETTE_SIZE]
            cell[:] = store.silhouettes[frame][..., None]
            for x, y, _ in store.keypoints[frame].tolist() if sequence.has_keypoints else []:
                cv2.circle(cell, (round(np.clip(x, -9, 99)), round(np.clip(y, -9, 99))), 1, (0, 0, 255), -1)
        name = f"{sequence.person}/{sequence.condition}/{sequence.view}"
        caption = name.encode("ascii", "replace").decode()
        rows.append(cv2.putText(row, caption, (2, 12), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (0, 255, 255)))
    with write_atomically(store.directory / CONTACT_SHEET_FILE) as temporary_path:
        temporary_path.write_bytes(cv2.imencode(".png", np.vstack(rows))[1].tobytes())
