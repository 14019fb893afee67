"""What a run leaves behind: the model, sample images for the report, and the summary."""

from typing import Any

import jax
import numpy as np

from flaxcnn.data.augment import center_crop
from flaxcnn.data.pipeline import Blocks, TrainingBatches
from flaxcnn.inference.gradcam import grad_cam
from flaxcnn.models.classifier import Variables
from flaxcnn.models.novelty import Novelty
from flaxcnn.models.storage import SavedModel, save_model, split_options
from flaxcnn.runs import Run
from flaxcnn.runtime import cluster
from flaxcnn.tasks import Task
from flaxcnn.training.callbacks import refresh_report
from flaxcnn.training.checkpoints import Progress
from flaxcnn.training.evaluation import Evaluation
from flaxcnn.training.programs import Programs, head_on_host
from flaxcnn.training.selection import chooses_an_epoch
from flaxcnn.training.setup import Setup

MISTAKES, HEAT_MAPS, AUGMENTED = 24, 8, 24


def complete_report(run: Run) -> None:
    """Draw the last report of a run that was killed just as it finished."""
    summary = run.path / "summary.json"
    if not run.report.exists() or run.report.stat().st_mtime_ns < summary.stat().st_mtime_ns:
        refresh_report(run, running=False)


def summarize(setup: Setup, progress: Progress, scores: dict[str, Any] | None) -> dict[str, Any]:
    """The content of summary.json. Weights that were stopped short have no scores."""
    return {
        "finished": scores is not None,
        "epochs": len(progress.history),
        "step": progress.step,
        "parameters": setup.costs.parameters,
        "macs": setup.costs.macs,
        "images_per_second": progress.images_per_second(setup.order.batch_size),
        "wall_seconds": progress.wall_seconds,
        "skipped_files": len(setup.dataset.skipped),
        "kept_epoch": setup.selection.kept_epoch(progress.history) or len(progress.history),
        "chosen_on_scored_images": setup.provenance.inherits_choice
        or (chooses_an_epoch(setup.config.train) and not setup.dataset.validation),
        "task": setup.task.name,
        **dict.fromkeys(setup.task.measures),
        "examples": 0,
        "classes": list(setup.task.classes),
        **(scores or {}),
    }


def publish(
    setup: Setup,
    run: Run,
    variables: Variables,
    task: Task,
    novelty: Novelty | None,
    summary: dict[str, Any],
) -> None:
    """Save the model, and then the summary, which is what marks a run as finished."""
    if cluster.is_leader():
        model = SavedModel(
            setup.spec,
            jax.device_get(variables),
            setup.config.precision,
            task,
            trained=1.0 if summary["finished"] else summary["step"] / setup.total_steps,
            split_seed=setup.provenance.split_seed,
            novelty=novelty,
            split=split_options(setup.config.data),
        )
        save_model(run.model, model)
        run.write_json("summary", summary)
        refresh_report(run, running=False)


def final_scores(
    setup: Setup, programs: Programs, run: Run, variables: Variables, evaluation: Evaluation
) -> dict[str, Any]:
    """Also writes what the report shows of the last evaluation."""
    task, scores = evaluation.task, dict(evaluation.scores)
    scores |= {"temperature": task.temperature, "calibrated_on": setup.calibrates_on}
    if setup.config.train.score_training_set:
        train = programs.dataset.train
        clean = task.scores(programs.logits(variables, train), train.labels)
        scores[f"clean_train_{task.main_measure}"] = clean[task.main_measure]
    arrays = samples(setup, programs, variables, evaluation)
    if cluster.is_leader():
        run.write_arrays("predictions", evaluation.predictions)
        run.write_arrays("samples", arrays)
    return scores


def samples(
    setup: Setup, programs: Programs, variables: Variables, evaluation: Evaluation
) -> dict[str, Any]:
    """The images of the report. Every process takes part."""
    task, test, predictions = setup.task, setup.dataset.test, evaluation.predictions

    def group(name: str, chosen: np.ndarray) -> dict[str, Any]:
        return {
            f"{name}_images": center_crop(test.images[chosen], setup.spec.framing.size),  # type: ignore[arg-type]
            f"{name}_labels": test.labels[chosen],
            f"{name}_predicted": predictions["predicted"][chosen],
        }

    surest_first = np.argsort(-predictions["confidence"], kind="stable")
    mistakes = surest_first[~task.is_right(predictions)[surest_first]][:MISTAKES]
    arrays = _augmented(setup) | group("mistake", mistakes)
    arrays["mistake_confidence"] = predictions["confidence"][mistakes]
    arrays["mistake_names"] = np.array([test.names[i] if test.names else "" for i in mistakes], str)
    counts = task.counts(test.labels)
    if setup.model.has_head and counts.any():
        # The surest image of each of the largest classes.
        largest = np.argsort(-counts, kind="stable")[: min(HEAT_MAPS, np.count_nonzero(counts))]
        chosen = surest_first[task.targets(test.labels[surest_first])[:, largest].argmax(axis=0)]
        compiled = programs.forward.batch_size_for(len(test))
        maps = programs.forward.collect("maps", variables, test.images[chosen], batch_size=compiled)
        if maps.ndim == 4:
            head = head_on_host(variables, setup.model.neck)
            heat = jax.jit(grad_cam, static_argnums=0)(setup.model, head, maps)
            arrays |= group("cam", chosen) | {"cam_maps": heat}
    return arrays


def _augmented(setup: Setup) -> dict[str, Any]:
    """Images of the first batch, augmented as in training."""
    train, order = setup.dataset.train, setup.order
    first, rows = Blocks(order.steps_per_epoch, 0, 1, 1), np.arange(order.batch_size)[:AUGMENTED]
    (images,), (labels,) = TrainingBatches(
        order, first, rows, train.labels, train.images, setup.transforms, setup.crops()
    )[0]

    @jax.jit
    def augmented(images: jax.Array, labels: jax.Array, seed: jax.Array) -> jax.Array:
        batch = setup.batches(images, labels, seed, jax.numpy.int32(0), setup.spec.framing.size)
        return batch.images.round().astype(np.uint8)

    shown = augmented(images, labels, np.uint32(setup.config.seed))
    return {"augmented_images": shown, "augmented_labels": labels}
