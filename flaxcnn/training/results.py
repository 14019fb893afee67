"""What a run leaves behind: the model, pictures for the report, the summary and the report."""

from typing import Any

import jax
import numpy as np

from flaxcnn.data.augment import augment, center_crop
from flaxcnn.inference.gradcam import grad_cam
from flaxcnn.inference.scoring import Evaluation
from flaxcnn.models.storage import SavedModel, save_model
from flaxcnn.runs import Run
from flaxcnn.runtime import cluster
from flaxcnn.training.checkpoints import Progress
from flaxcnn.training.job import Job
from flaxcnn.training.state import TrainState
from flaxcnn.training.step import step_keys
from flaxcnn.training.trainer import Trainer

MISTAKES, HEAT_MAPS, AUGMENTED = 24, 8, 24


def refresh_report(run: Run, running: bool) -> None:
    from flaxcnn.reports.html import write_report  # Matplotlib is slow to import.

    write_report(run, running=running)


def complete_report(run: Run) -> None:
    """Draw the last report of a run that was killed just as it finished."""
    summary = run.path / "summary.json"
    if not run.report.exists() or run.report.stat().st_mtime_ns < summary.stat().st_mtime_ns:
        refresh_report(run, running=False)


def summarize(job: Job, progress: Progress, scores: dict[str, Any] | None) -> dict[str, Any]:
    """The content of summary.json. Weights that were stopped short have no scores."""
    return {
        "finished": scores is not None,
        "epochs": len(progress.history),
        "step": progress.step,
        "parameters": job.costs.parameters,
        "macs": job.costs.macs,
        "images_per_second": progress.images_per_second(job.order.batch_size),
        "wall_seconds": progress.wall_seconds,
        "skipped_files": len(job.dataset.skipped),
        **dict.fromkeys(("top1", "top5", "macro_f1")),
        "examples": 0,
        "classes": list(job.spec.classes),
        **(scores or {}),
    }


def publish(job: Job, run: Run, state: TrainState, summary: dict[str, Any]) -> None:
    """The summary follows the model, since it is what marks a run as finished."""
    if cluster.is_leader():
        variables = jax.device_get(state.evaluated)
        trained = summary["step"] / job.total_steps
        model = SavedModel(job.spec, variables, job.config.precision, trained, job.split_seed)
        save_model(run.model, model)
        run.write_json("summary", summary)
        refresh_report(run, running=False)


def final_scores(
    trainer: Trainer, run: Run, state: TrainState, evaluation: Evaluation
) -> dict[str, Any]:
    """Also writes what the report shows of the last evaluation."""
    scores = evaluation.scores()
    if trainer.job.config.train.score_training_set:
        clean = trainer.evaluate(state, trainer.job.dataset.train)
        scores["clean_train_top1"] = clean.scores()["top1"]
    pictures = samples(trainer, state, evaluation)
    if cluster.is_leader():
        run.write_arrays("predictions", evaluation.predictions())
        run.write_arrays("samples", pictures)
    return scores


def samples(trainer: Trainer, state: TrainState, evaluation: Evaluation) -> dict[str, Any]:
    """The pictures of the report. Every process takes part."""
    job, test = trainer.job, trainer.job.dataset.test
    predictions = evaluation.predictions()
    predicted, confidence = predictions["predicted"], predictions["confidence"]

    def group(name: str, chosen: np.ndarray) -> dict[str, Any]:
        return {
            f"{name}_images": center_crop(test.images[chosen], job.spec.framing.size),  # type: ignore[arg-type]
            f"{name}_labels": test.labels[chosen],
            f"{name}_predicted": predicted[chosen],
        }

    surest_first = np.argsort(-confidence, kind="stable")
    mistakes = surest_first[(predicted != test.labels)[surest_first]][:MISTAKES]
    pictures = _augmented(job) | group("mistake", mistakes)
    pictures["mistake_confidence"] = confidence[mistakes]
    pictures["mistake_names"] = np.array(
        [test.names[i] if test.names else "" for i in mistakes], str
    )
    if job.model.has_head:
        # The surest image of each of the largest classes.
        classes, surest = np.unique(test.labels[surest_first], return_index=True)
        largest = np.argsort(-job.class_counts(test.labels)[classes], kind="stable")[:HEAT_MAPS]
        chosen = surest_first[surest[largest]]
        compiled = trainer.forward.batch_size_for(len(test))
        images = test.images[chosen]
        maps = trainer.forward.collect("maps", state.evaluated, images, batch_size=compiled)
        if maps.ndim == 4:
            heat = jax.jit(grad_cam, static_argnums=0)(job.model, state.head_on_host(), maps)
            pictures |= group("cam", chosen) | {"cam_maps": heat}
    return pictures


def _augmented(job: Job) -> dict[str, Any]:
    """Images of the first batch, augmented as in training."""
    train, chosen = job.dataset.train, job.order.indices(range(1))[0, :AUGMENTED]

    @jax.jit
    def augmented(seed: jax.Array, images: jax.Array, labels: jax.Array) -> jax.Array:
        batch = augment(
            step_keys(seed, 0)[0], images, labels, job.config.augment, job.spec.framing.size
        )
        return batch.images.round().astype(np.uint8)

    labels = train.labels[chosen]
    images = augmented(np.uint32(job.config.seed), train.images[chosen], labels)
    return {"augmented_images": images, "augmented_labels": labels}
