"""Public API for training gait models."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gaitcli.api.datasets import Store, prepare_dataset
from gaitcli.api.evaluation import calibrate_model, open_gait_model
from gaitcli.errors import GaitError
from gaitcli.runtime import resolve_device
from gaitcli.synthetic.motion_capture import load_capture_prior
from gaitcli.training import checkpoint
from gaitcli.training.batches import BatchDataset
from gaitcli.training.holdout import select_holdout_people
from gaitcli.training.memory import disable_heap_trimming
from gaitcli.training.process_group import join_process_group
from gaitcli.training.recipe import PAPER_DATASETS
from gaitcli.training.run_config import RunConfig, create_run_config
from gaitcli.training.trainer import RunOptions, Trainer, TrainingResult
from gaitcli.zoo import modelfile

__all__ = ["PAPER_DATASETS", "TrainingResult", "train_model"]

logger = logging.getLogger(__name__)


def train_model(
    dataset: str,
    root: Path,
    *,
    model: str | None = None,
    output_directory: Path | None = None,
    size: str | None = None,
    init: str | None = None,
    recipe: str | None = None,
    recipe_overrides: dict[str, Any] | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    batch: tuple[int, int] | None = None,
    seed: int | None = None,
    resume: bool = False,
    save_every: float = 120,
    validate_every: int = 5000,
    calibrate: bool = True,
    store_directory: Path | None = None,
    partition: Path | None = None,
    poses: Path | None = None,
    device: str | None = None,
    progress: Callable[[float, float, str], None] = lambda completed, total, label: None,
) -> TrainingResult | None:
    """Prepare a dataset if necessary, and train a gait model on it.

    The call seeds torch's global generator, and makes the process keep freed heap memory for reuse.
    Under `torchrun`, every process must make the same call.

    Args:
        dataset: Name of the dataset layout, such as "gait3d" or "folder".
        root: The dataset's directory, or a store prepared from it.
        model: "hih-m", "hih-s", "gaitref", "gaitmix", "gaitbase", "deepgaitv2", or a `GaitNetwork` subclass
            as "package.module:Class". Defaults to the model of `init`, or "hih-m".
        output_directory: Receives the model, checkpoint and metrics. Defaults to `runs/DATASET-MODEL`.
        size: "paper" (the default) or "compact".
        init: Name or path of a pretrained model, which also defines the architecture.
        recipe: Name of a bundled recipe, or path of a TOML file, that overrides the paper's settings.
        recipe_overrides: Recipe settings that override `recipe`. A "network" entry extends its table.
        steps: Overrides the recipe's step count. The learning rate schedule is scaled to it.
        minutes: Time limit. With `steps`, the run pauses there; without, the schedule is fitted into it.
        batch: Overrides the recipe's (people per batch, walks per person).
        seed: Overrides the recipe's random seed.
        resume: Whether to continue from the checkpoint in `output_directory`, if there is one.
        save_every: Seconds between checkpoints.
        validate_every: Steps between validations on the test split. 0 disables validation.
        calibrate: With `init` and the dataset "folder", whether to calibrate the finished model on the test
            split. Without a test split, people are held out of training if there are enough.
        store_directory: Location of the prepared store. See `prepare_dataset`.
        partition: JSON file that lists the training and test people.
        poses: Location of the dataset's keypoints.
        device: "cpu" or a CUDA device. By default, a GPU is used if one is available.
        progress: Called with (completed, total, label) during preparation and training.

    Returns:
        The summary of the run, or None in a process other than rank 0.

    Raises:
        UsageError: An argument is invalid, or training would overwrite another run.
        GaitError: The dataset is unreadable, the loss diverged, or the GPU is out of memory.
    """

    def prepare_store(name: str, path: Path, **options: Any) -> Store:
        def report_progress(completed: int, total: int) -> None:
            progress(completed, total, f"Preparing {name}")

        store = prepare_dataset(name, path, device=device, progress=report_progress, **options)
        for note in store.notes:
            logger.warning("%s", note)
        return store

    def resolve_path(recipe_path: str) -> Path:
        return root.expanduser().absolute().parent / Path(recipe_path).expanduser()

    disable_heap_trimming()
    resolved_device = resolve_device(device)
    people, walks = batch or (None, None)
    overrides = {"steps": steps, "people": people, "walks": walks, "seed": seed} | (recipe_overrides or {})
    config = create_run_config(dataset, model, size, init, recipe, **overrides)
    store = prepare_store(dataset, root, store_directory=store_directory, partition=partition, poses=poses)
    mixed_stores = [prepare_store(entry.dataset, resolve_path(entry.root)) for entry in config.recipe.mix]
    prior = load_capture_prior(resolve_path(config.recipe.ancestors)) if config.recipe.ancestors else None
    output_directory = output_directory or Path("runs", f"{dataset}-{config.model.rpartition(':')[2]}")
    calibrate = calibrate and dataset == "folder" and config.init_path is not None
    if calibrate and not store.count_by_split()["test"]["people"]:
        store = _create_holdout_split(store, config, output_directory / checkpoint.CHECKPOINT_FILE)
    batches = BatchDataset(store, config.recipe, mixed_stores, prior)
    options = RunOptions(
        minutes=minutes,
        fit_to_minutes=minutes is not None and steps is None,
        resume=resume,
        save_seconds=save_every,
        validate_steps=validate_every,
        progress=progress,
    )
    progress(0, 1, f"Training {config.model}")
    with join_process_group(resolved_device) as group:
        result = Trainer(config, store, batches, output_directory, options, group).train()
    if not group.is_primary:
        return None
    if calibrate and result.finished and store.count_by_split()["test"]["people"]:
        try:
            result.calibration = calibrate_model(
                open_gait_model(str(result.model), resolved_device),
                [store],
                progress=lambda completed, total: progress(completed, total, "Calibrating"),
            )
        except GaitError as error:  # the trained model is saved, and can be calibrated on other data
            logger.warning("the model was not calibrated: %s", error)
    return result


def _create_holdout_split(store: Store, config: RunConfig, checkpoint_path: Path) -> Store:
    """Return `store` with people held out for calibration, or unchanged if that is not possible."""
    previous = checkpoint.read_header(checkpoint_path)["run"] if checkpoint_path.exists() else {}
    if previous.get("training set") == store.count_by_split()["train"]:  # the run started with everybody
        return store
    recipe = config.recipe
    paths = filter(None, [config.init_path, *map(modelfile.locate_model, recipe.teachers)])
    source_models = [modelfile.read_metadata(path) for path in paths]
    try:
        people = select_holdout_people(store, source_models, recipe.people - recipe.synthetic_per_batch)
    except GaitError as error:
        logger.warning("nobody is held out, so the model will not be calibrated: %s", error)
        return store
    logger.warning("%d people are held out of training, to calibrate the model on", len(people))
    return store.hold_out_people(people)
