"""The training loop, with checkpointing, validation and export of the model file."""

import json
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gaitcli.datasets.store import Store
from gaitcli.errors import GaitError, UsageError
from gaitcli.evaluation.evaluator import evaluate_store
from gaitcli.evaluation.subject_overlap import describe_directory_split, describe_training_subjects
from gaitcli.models.catalog import get_architecture_name
from gaitcli.models.template import Template, extend_template, fit_template
from gaitcli.recognition.sequence_embedding import SequenceEmbedder
from gaitcli.training import checkpoint
from gaitcli.training.batch_preprocessing import Clips, load_batches, preprocess_batch
from gaitcli.training.batches import Batch, BatchDataset
from gaitcli.training.learner import Learner
from gaitcli.training.metrics_logger import MetricsLogger
from gaitcli.training.optimizers import compute_learning_rate
from gaitcli.training.process_group import ProcessGroup
from gaitcli.training.run_config import RunConfig
from gaitcli.zoo import modelfile
from gaitcli.zoo.plugins import is_class_reference

logger = logging.getLogger(__name__)

MODEL_FILE = "model.safetensors"
MIN_COMPILE_STEPS, MIN_COMPILE_MINUTES = 2000, 4  # compilation takes one to three minutes
VALIDATION_FRAME_RATIO = 0.3  # validation frames per training frame; takes about a tenth of the time
MAX_TEMPLATE_WALKS = 16_384
MAX_INFERENCE_FRACTION = 0.05  # batches per training step, for fitting the template and for imprinting


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Time limits and intervals of one invocation. See `gaitcli.api.training.train_model`."""

    minutes: float | None
    fit_to_minutes: bool  # compress the schedule into `minutes`, instead of pausing after them
    resume: bool
    save_seconds: float
    validate_steps: int
    progress: Callable[[float, float, str], None]


@dataclass
class TrainingResult:
    """Summary of a run.

    Attributes:
        model_name: The architecture variant, such as "hih-m".
        model: Path of the model file.
        steps: Completed steps, including those before a resume.
        finished: False if the run paused at its time limit.
        seconds: Total duration of the training steps.
        departures: Differences from the paper's recipe and network.
        losses: The most recent training metrics.
        validation: The most recent validation metrics, if any.
        calibration: The result of `calibrate_model`, if the run ended with a calibration.
    """

    model_name: str
    model: Path
    steps: int = 0
    finished: bool = False
    seconds: float = 0
    departures: list[str] = field(default_factory=list)
    losses: dict[str, float] = field(default_factory=dict)
    validation: dict[str, float] = field(default_factory=dict)
    calibration: dict[str, Any] | None = None

    def as_json(self) -> dict[str, Any]:
        """Return the attributes, except `model_name`, as JSON values."""
        record = asdict(self) | {"model": str(self.model)}
        del record["model_name"]
        return record


class Trainer:
    """Runs or resumes one training run.

    Args:
        config: The network and recipe.
        store: The main dataset, whose test split is used for validation.
        batches: The training batches.
        output_directory: Receives the model file, the checkpoint and the metrics.
        options: Time limits and intervals.
        group: The processes that train together. Only rank 0 writes files.

    Raises:
        UsageError: The arguments are incompatible, or training would overwrite another run.
    """

    def __init__(
        self,
        config: RunConfig,
        store: Store,
        batches: BatchDataset,
        output_directory: Path,
        options: RunOptions,
        group: ProcessGroup,
    ) -> None:
        self.config, self.store, self.batches = config, store, batches
        self.output_directory, self.options, self.group = output_directory, options, group
        self.model_path = output_directory / MODEL_FILE
        self.checkpoint_path = output_directory / checkpoint.CHECKPOINT_FILE
        self.result = TrainingResult(config.model, self.model_path)
        recipe, lengths = config.recipe, batches.clip_lengths
        if len(lengths) < group.size:
            message = f"a batch of {len(lengths)} walks cannot be split among {group.size} processes"
            raise UsageError(message, parameters=("batch",))
        if not store.poses_aligned and config.network.requires_aligned_keypoints:
            message = f"{config.model} requires poses aligned with the silhouettes; these are not: omit poses"
            raise UsageError(message, parameters=("poses",))
        self.settings = self._describe_run()
        self._check_output_directory()

        on_gpu = group.device.type == "cuda"
        torch.backends.cuda.matmul.allow_tf32 = on_gpu
        is_long = recipe.steps >= MIN_COMPILE_STEPS and (options.minutes or math.inf) >= MIN_COMPILE_MINUTES
        self.learner = Learner(
            config.trainable_network, recipe, batches.class_count, lengths, group, compiled=on_gpu and is_long
        )
        self.state = checkpoint.TrainingState()
        if options.resume and self.checkpoint_path.exists():
            self.state = checkpoint.load_checkpoint(self.checkpoint_path, self.learner)
        elif config.init_path and not recipe.skeletons_only:
            self._initialize_classifier(config.init_path)

    def train(self) -> TrainingResult:
        """Train until the last step or the time limit, then save and validate the model.

        Raises:
            GaitError: The loss diverged, or the GPU is out of memory.
        """
        result, state = self.result, self.state
        logger.info("training %s from step %d of %d", self.config.model, state.step, self.config.recipe.steps)
        metrics_log = MetricsLogger(self.output_directory, state.step) if self.group.is_primary else None
        with closing(metrics_log) if metrics_log else nullcontext():
            try:
                self._run_steps(metrics_log)
            except torch.OutOfMemoryError:
                message = "the GPU is out of memory: use a smaller batch, the size compact, or more GPUs"
                raise GaitError(message, parameters=("batch", "size")) from None
            result.steps, result.seconds = state.step, round(state.seconds, 1)
            result.departures = self.config.list_departures(state.step)
            if metrics_log:
                self._save_checkpoint(metrics_log)
                if not self._has_calibrated_model():
                    self._save_model(self._fit_template())
                self._validate_model(metrics_log)
        return result

    def _describe_run(self) -> dict[str, Any]:
        """Return, as JSON values, the settings that a resumed run must share with its checkpoint."""
        recipe = {name: value for name, value in asdict(self.config.recipe).items() if name != "steps"}
        for entry in recipe["mix"]:
            del entry["partition"]  # older checkpoints lack it; the class count is compared instead
        data = {"dataset": self.store.dataset, "training set": self.store.count_by_split()["train"]}
        if is_class_reference(architecture := get_architecture_name(self.config.network)):
            recipe["architecture"] = architecture
        return json.loads(json.dumps(recipe | data | {"network": asdict(self.config.network.config)}))

    def _check_output_directory(self) -> None:
        directory = self.output_directory
        if self.checkpoint_path.exists() and self.options.resume:
            previous = checkpoint.read_header(self.checkpoint_path)["run"]
            if changed := checkpoint.find_changed_settings(previous, self.settings):
                raise UsageError(
                    f"the run in {directory} differs in: {', '.join(changed)}. Resume with its settings, or "
                    "start a new run with its model as init",
                    parameters=("init",),
                )
            class_count = checkpoint.read_class_count(self.checkpoint_path)
            if class_count != self.batches.class_count:
                raise UsageError(
                    f"the run in {directory} has {class_count} identities, but the data now has "
                    f"{self.batches.class_count}: set partition in each [[mix]] to its original split"
                )
        elif self.checkpoint_path.exists():
            message = f"{directory} already contains a run: resume it, or choose another output directory"
            raise UsageError(message, parameters=("resume", "output_directory"))
        elif self.model_path.exists():
            message = f"{directory} has a model but no checkpoint: pass it as init, with another directory"
            raise UsageError(message, parameters=("init", "output_directory"))

    def _has_calibrated_model(self) -> bool:
        """Return whether the model file has the current weights and a calibration that saving would drop."""
        metadata = modelfile.read_metadata(self.model_path) if self.model_path.exists() else {}
        return "calibration" in metadata and metadata["training"]["steps"] == self.state.step

    def _run_steps(self, metrics_log: MetricsLogger | None) -> None:
        recipe, options, state = self.config.recipe, self.options, self.state
        save_time = previous_time = time.monotonic()
        deadline = previous_time + 60 * options.minutes if options.minutes else None
        loader = load_batches(self.batches, range(state.step, recipe.steps), self.group.device)
        for iteration, batch in enumerate(loader):
            remaining = self.group.broadcast_value(deadline - time.monotonic()) if deadline else 1.0
            if remaining <= 0 and iteration:
                break
            fraction = state.step / recipe.steps
            if options.fit_to_minutes:
                elapsed = self.group.broadcast_value(state.seconds)
                fraction = max(fraction, elapsed / (elapsed + max(remaining, 1e-3)))

            rate = compute_learning_rate(recipe, fraction)
            silhouettes, keypoints, targets = self._preprocess_batch(batch, state.step)
            metrics = self.learner.train_step(
                silhouettes, keypoints, batch.labels, batch.order, rate, targets
            )
            state.step += 1
            now = time.monotonic()
            if iteration >= 3:  # the first iterations compile and autotune kernels
                state.seconds += now - previous_time
            previous_time = now
            if metrics_log is None:
                continue
            if metrics_log.log_step(state.step, rate, metrics):
                options.progress(fraction, 1, f"step {state.step:,}, loss {metrics_log.latest['loss']:.3f}")
            if now - save_time >= options.save_seconds:
                self._save_checkpoint(metrics_log)
                self._save_model(None)
                save_time = time.monotonic()
            interval = options.validate_steps
            if interval and state.step % interval == 0 and state.step < recipe.steps:
                self._validate_model(metrics_log)
        self.result.finished = state.step >= recipe.steps or options.fit_to_minutes

    def _preprocess_batch(self, batch: Batch, step: int) -> Clips:
        recipe, networks = self.config.recipe, [self.config.network, *self.learner.objective.teachers]
        uses_keypoints = any(network.uses_keypoints for network in networks)
        return preprocess_batch(batch, recipe, recipe.seed << 32 | step, self.group.device, uses_keypoints)

    def _save_checkpoint(self, metrics_log: MetricsLogger) -> None:
        metrics_log.flush()  # raises if the loss has diverged, before a valid checkpoint is replaced
        self.result.losses = metrics_log.latest
        checkpoint.save_checkpoint(self.checkpoint_path, self.learner, self.state, self.settings)
        logger.info("saved %s at step %d", self.checkpoint_path, self.state.step)

    def _validate_model(self, metrics_log: MetricsLogger) -> None:
        """Evaluate on as many test people as `VALIDATION_FRAME_RATIO` allows."""
        test_counts, device = self.store.count_by_split()["test"], str(self.group.device)
        step_count = min(self.options.validate_steps, self.state.step)
        if not step_count or not test_counts["people"]:
            return
        frame_budget = VALIDATION_FRAME_RATIO * step_count * sum(self.batches.clip_lengths)
        person_count = int(frame_budget * test_counts["people"] / test_counts["frames"])
        if person_count < 2 and step_count < self.options.validate_steps:
            return
        embedder = SequenceEmbedder(self.config.network, device)
        try:
            evaluation = evaluate_store(self.store, embedder, device=device, max_people=max(person_count, 2))
        except GaitError as error:  # a partial dataset may lack probes, and can still be trained on
            logger.info("skipped validation at step %d: %s", self.state.step, error)
            return
        self.result.validation = evaluation.metrics | {"people": evaluation.person_count}
        metrics_log.log_validation(self.state.step, self.result.validation)

    def _embed_batches(self, first_step: int, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the embeddings and labels of `count` batches from `first_step`, without training."""
        network, device = self.config.trainable_network.eval(), self.group.device
        precision, steps = self.learner.objective.precision, range(first_step, first_step + count)
        for step, batch in zip(steps, load_batches(self.batches, steps, device), strict=True):
            silhouettes, keypoints, _ = self._preprocess_batch(batch, step)
            chunks = zip(silhouettes.split(32), keypoints.split(32), strict=True)
            with torch.no_grad(), torch.autocast(device.type, precision, enabled=precision != torch.float32):
                embeddings = [
                    network(walks.flatten(0, 1), joints.flatten(0, 1), [walks.shape[1]] * len(walks)).float()
                    for walks, joints in chunks
                ]
            yield torch.cat(embeddings), batch.labels.to(device)

    def _initialize_classifier(self, init_path: Path) -> None:
        """Reuse the classifier of the run at `init_path`, or else imprint it with mean embeddings.

        Gradients from a random classifier would degrade the pretrained network.
        """
        recipe, source = self.config.recipe, init_path.with_name(checkpoint.CHECKPOINT_FILE)
        if init_path.name == MODEL_FILE and checkpoint.load_classifier(source, self.learner, self.settings):
            return
        count = min(2 * self.batches.class_count // recipe.people, int(MAX_INFERENCE_FRACTION * recipe.steps))
        if count:
            embeddings, labels = zip(*self._embed_batches(recipe.steps, count), strict=True)
            self.learner.objective.identity.imprint_weights(torch.cat(embeddings), torch.cat(labels))

    def _fit_template(self) -> Template:
        config, step = self.config, self.state.step
        pretrained = modelfile.load_template(config.init_path) if config.init_path else Template()
        if config.init_path and "fc" in config.recipe.frozen:  # the embedding axes are unchanged
            return pretrained
        count = min(MAX_TEMPLATE_WALKS // len(self.batches.clip_lengths), int(MAX_INFERENCE_FRACTION * step))
        embeddings = torch.cat([batch for batch, _ in self._embed_batches(step, max(1, count))])
        if config.recipe.skeletons_only:
            input_size = (config.network.parts - config.trainable_network.parts) * config.network.width
            return extend_template(pretrained, input_size, embeddings, config.recipe.skeleton_share)
        return fit_template(embeddings)

    def _save_model(self, template: Template | None) -> None:
        config, device, people = self.config, self.group.device, self.batches.people
        init_metadata = modelfile.read_metadata(config.init_path) if config.init_path else {}
        processor = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        teacher_paths = map(modelfile.locate_model, config.recipe.teachers)
        training = {
            "dataset": self.store.dataset,
            "people": len(people),
            **describe_training_subjects((person.store.dataset, person.name) for person in people),
            "recipe": asdict(config.recipe),
            "steps": self.state.step,
            "seconds": round(self.state.seconds),
            "hardware": f"{self.group.size} x {processor}",
            "departures": config.list_departures(self.state.step),
            "started_from": init_metadata.get("training"),
            "taught_by": [modelfile.read_metadata(path).get("training") for path in teacher_paths],
        }
        if self.store.dataset == "folder":
            subjects = {person.name for person in people if person.store is self.store}
            training |= describe_directory_split(self.store, subjects)
        datasets = [*dict.fromkeys(person.store.dataset for person in people)]
        datasets += ["KinectGait"] * bool(config.recipe.ancestors)
        terms = f"Those of the data it was trained on: {', '.join(datasets) or 'synthetic walkers'}."
        if init_metadata.get("terms") not in (None, terms):
            terms += f" It started from weights under these terms: {init_metadata['terms']}"
        metadata = {"model": config.model, "training": training, "terms": terms}
        modelfile.save_network(self.model_path, config.network, metadata, template)
