import cv2
import numpy as np

from tests.miniatures import align_masks, create_miniature_dataset, render_walker


def test_contact_sheet_shows_frames_and_poses(run_gait, tmp_path):
    (record,) = run_gait(
        "prepare", "--dataset", "gait3d", "--root", create_miniature_dataset("gait3d", tmp_path), "--json"
    ).records
    first_cell = cv2.imread(record["sheet"])[16:80, :64]
    is_keypoint = first_cell[..., 2] != first_cell[..., 0]
    assert is_keypoint.any() and np.array_equal(
        first_cell[~is_keypoint, 0], align_masks(render_walker(0, 0)[0])[0][~is_keypoint]
    )
