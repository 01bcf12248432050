from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.api.datasets import prepare_dataset
from gaitcli.training.batch_preprocessing import preprocess_batch
from gaitcli.training.batches import BatchDataset
from gaitcli.training.recipe import apply_recipe_file, get_paper_recipe
from tests.miniatures import create_miniature_dataset


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("batches")
    return prepare_dataset(
        "gait3d", create_miniature_dataset("gait3d", directory / "set"), store_directory=directory / "store"
    )


@given(step=st.integers(0, 10**6), walks=st.integers(2, 6), max_length=st.integers(3, 30))
def test_clips_are_consecutive_training_frames_of_their_label(store, step, walks, max_length):
    batches = BatchDataset(
        store, replace(get_paper_recipe("hih-m", "gait3d"), people=2, walks=walks, frames=(3, max_length))
    )
    batch = batches[step]
    assert batch.labels.unique_consecutive(return_counts=True)[1].tolist() == [walks, walks]
    assert min(batches.clip_lengths) >= 3 and max(batches.clip_lengths) <= max_length
    training_starts = {sequence.first_frame for sequence in store.sequences if sequence.split == "train"}
    for joints, label in zip(batch.keypoints.numpy(), batch.labels, strict=True):
        assert any(
            first in training_starts
            and (store.keypoints[[first + (start + i) % length for i in range(max_length)]] == joints).all()
            for first, length in batches.people[label].spans
            for start in range(length)
        )


@pytest.mark.parametrize("setting", ["door_view_share", "segmenter_error_share"])
def test_optional_augmentation_changes_the_silhouettes(store, setting):
    def render_clips(recipe):
        batch = BatchDataset(store, recipe)[0]
        return preprocess_batch(batch, recipe, 0, torch.device("cpu"), estimate_keypoints=False).silhouettes

    wild = apply_recipe_file(get_paper_recipe("hih-s", "gait3d"), "wild")
    recipe = replace(wild, people=2, walks=2, frames=(3, 3))
    assert not torch.equal(render_clips(replace(recipe, **{setting: 1.0})), render_clips(recipe))
