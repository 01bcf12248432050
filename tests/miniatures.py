"""Tiny stick-figure versions of the data sets, in their distributed layouts and in OpenGait's."""

import json
import pickle
from itertools import product

import cv2
import numpy as np

from gaitcli.datasets.poses import COCO_FROM_OPENPOSE
from gaitcli.models.gaitref.graph import BONES
from gaitcli.perception.silhouettes.alignment import align_silhouette

DATASETS = ("casia-b", "casia-b-star", "gait3d", "grew", "oumvlp")
PEOPLE_PER_SPLIT = 3
FRAME_COUNT = 12
HEIGHT, WIDTH = 120, 160


def render_walker(person, seed=0, frames=FRAME_COUNT):
    """Return masks uint8 [frames, 120, 160] and keypoints [frames, 17, 3].

    The number `person` determines the build and stride. `seed` determines the phase and position.
    """
    rng = np.random.default_rng(seed)
    thickness, stride, lean = 4 + 3 * (person % 3), 8 + 3 * (person % 5), 3 * (person % 4)
    rows = np.array([19, 17, 17, 17, 17, 30, 30, 46, 46, 60, 60, 62, 62, 84, 84, 106, 106], float)
    sides = np.array([0, *[1, -1] * 8])
    swing = np.array([0] * 7 + [-0.4, -0.4, -0.7, -0.7, 0, 0, 0.5, 0.5, 1, 1]) * sides
    masks, keypoints = np.zeros((frames, HEIGHT, WIDTH), np.uint8), np.ones((frames, 17, 3), np.float32)
    phase, start = rng.uniform(0, 2 * np.pi), rng.uniform(50, 70)
    for frame, mask in enumerate(masks):
        columns = (
            start
            + frame % 30
            + 2 * sides
            + stride * swing * np.sin(phase + 2 * np.pi * frame / min(frames, 24))
        )
        points = np.column_stack([columns + lean * (rows < 50), rows]).round().astype(int)
        keypoints[frame, :, :2] = points
        cv2.circle(mask, points[0].tolist(), 8, 255, -1)
        for start_joint, end_joint in BONES["coco"]:
            cv2.line(mask, points[start_joint].tolist(), points[end_joint].tolist(), 255, thickness)
    return masks, keypoints


def align_masks(masks):
    """Return `masks` as aligned silhouettes, uint8 [frames, 64, 64]."""
    return np.stack([align_silhouette(mask)[0] for mask in masks])


def write_file(path, content):
    """Write `content` to `path` in the format that its suffix implies, creating parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        cv2.imwrite(str(path), content)
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(content))
    else:
        path.write_text(json.dumps(content) if path.suffix == ".json" else content, encoding="utf-8")


def format_pose_text(keypoints, dimensions=(HEIGHT, WIDTH)):
    return ",".join(str(number) for number in [*dimensions, *keypoints.flatten()]) + "\n"


def create_openpose_record(*people):
    joints = np.zeros((len(people), 18, 3))
    joints[:, COCO_FROM_OPENPOSE] = np.reshape(people, (-1, 17, 3))
    return {"people": [{"pose_keypoints_2d": person_joints.flatten().tolist()} for person_joints in joints]}


def list_sequences(dataset):
    """Return (person number, person label, condition, view) in OpenGait's naming, for both splits."""
    numbers = range(1, PEOPLE_PER_SPLIT + 1)
    if dataset == "gait3d":
        names = product(
            range(2 * PEOPLE_PER_SPLIT), ["camid0_videoid2", "camid11_videoid1"], ["seq0", "seq1"]
        )
        return [(person, f"{person:04}", camera, walk) for person, camera, walk in names]
    if dataset == "grew":
        train = [
            (number + PEOPLE_PER_SPLIT, f"{number:05}train", "00", f"T{number}x{take}")
            for number in numbers
            for take in range(4)
        ]
        gallery = [
            (number, f"{number:05}", f"{take:02}", f"G{number}x{take}")
            for number in numbers
            for take in (1, 2)
        ]
        return train + gallery + [(number, "probe", "03", f"P{number}x") for number in numbers]
    if dataset == "oumvlp":
        names = product(range(1, 2 * PEOPLE_PER_SPLIT + 1), ["00", "01"], ["000", "090"])
        return [(person, f"{person:05}", walk, view) for person, walk, view in names]
    names = product(
        [*numbers, *(74 + number for number in numbers)], ["nm-01", "nm-05", "bg-01", "cl-02"], ["000", "090"]
    )
    return [(person, f"{person:03}", condition, view) for person, condition, view in names]


def write_as_distributed(root, dataset, person, condition, view, masks, keypoints):
    if dataset == "grew":
        subdirectory = {"00": f"train/{person[:5]}", "03": "test/probe"}.get(
            condition, f"test/gallery/{person}"
        )
        masks = align_masks(masks)
        write_file(root / subdirectory / f"{view}_gei.png", masks.mean(0).astype(np.uint8))
    for number, (mask, pose) in enumerate(zip(masks, keypoints, strict=True), 1):
        if dataset == "gait3d":
            name = f"{person}/{condition}/{view}/human_crop_f{number + 994}"  # crosses from 999 to 1000
            write_file(root / f"2D_Silhouettes/{name}.png", mask)
            write_file(root / f"2D_Poses/{name}.txt", format_pose_text(pose))
        elif dataset == "grew":
            write_file(root / subdirectory / view / f"{number:05}.png", mask)
            write_file(root / subdirectory / view / f"{number:05}_2d_pose.txt", format_pose_text(pose))
            write_file(root / subdirectory / view / f"{number:05}_3d_pose.txt", "0,0,0")
        elif dataset == "oumvlp":
            write_file(root / f"Silhouette_{view}-{condition}/{person}/{number:04}.png", mask)
            bystander = pose - (45, 0, 0)
            write_file(
                root / f"alphapose/{person}/{view}_{condition}/{number:04}.json",
                create_openpose_record(bystander, pose),
            )
        else:
            image_root = root / "crop_seg" if dataset == "casia-b-star" else root
            write_file(
                image_root / person / condition / view / f"{person}-{condition}-{view}-{number:03}.png", mask
            )


def write_pickled(root, dataset, person, condition, view, masks, keypoints):
    directory = root / person / condition / view
    if dataset == "casia-b-star":
        write_file(directory / f"{view}-aligned-sils.pkl", align_masks(masks)[:, :, 10:54])
        write_file(directory / f"{view}-sils.pkl", np.stack([cv2.resize(mask, (128, 128)) for mask in masks]))
        write_file(directory / f"{view}-ratios.pkl", np.ones(len(masks)))
        write_file(directory / f"{view}-rgbs.pkl", np.zeros((1, 3, 128, 128), np.uint8))
    else:
        write_file(directory / f"{view}.pkl", align_masks(masks))
    if dataset == "gait3d":
        write_file(directory / f"pose-{view}.pkl", keypoints.astype(np.float64))


def create_miniature_dataset(dataset, root, pickled=False):
    """Write `dataset` under `root`, and return `root`. For "folder", it writes directories of masks."""
    if dataset == "folder":
        for person, recording in product(range(PEOPLE_PER_SPLIT), range(2)):
            for number, mask in enumerate(render_walker(person, recording, frames=50)[0]):
                write_file(root / f"person {person}" / f"day {recording}" / f"{number}.png", mask)
        return root
    for seed, (number, *names) in enumerate(list_sequences(dataset)):
        (write_pickled if pickled else write_as_distributed)(
            root, dataset, *names, *render_walker(number, seed)
        )
    if dataset == "gait3d":
        people = [f"{person:04}" for person in range(2 * PEOPLE_PER_SPLIT)]
        probes = [f"{person}-camid11_videoid1-seq0" for person in people[1::2]]
        write_file(
            root / "Gait3D.json", {"TRAIN_SET": people[::2], "TEST_SET": people[1::2], "PROBE_SET": probes}
        )
    return root
