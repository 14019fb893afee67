"""The `evaluate` command: score a saved model on labelled images."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from flaxcnn.config import validate
from flaxcnn.console import say
from flaxcnn.data import sources
from flaxcnn.data.dataset import NO_DIGESTS, Skipped, Split
from flaxcnn.errors import UserError
from flaxcnn.inference.predictor import load
from flaxcnn.inference.scoring import Evaluation, softmax
from flaxcnn.models import storage
from flaxcnn.models.spec import ModelSpec
from flaxcnn.progress import counting
from flaxcnn.reports import screen
from flaxcnn.runs import Run


def evaluate(
    run: str | Path, data: str | None = None, flip_tta: bool = False, precision: str | None = None
) -> dict[str, Any]:
    """Score on `data`, or on the run's own held-out images."""
    predictor = load(run, precision)
    spec = predictor.spec
    folder = Run(storage.find_model(run).resolve().parent)
    split, skipped = _labelled(folder, spec, data) if data else _held_out(folder, spec)
    for line in screen.left_out([dataclasses.asdict(file) for file in skipped]):
        say(line, "yellow")

    def logits(flip: bool) -> np.ndarray:
        with counting("Evaluating", len(split)) as on_batch:
            return predictor.forward.collect(
                "logits", predictor.variables, split.images, flip=flip, on_batch=on_batch
            )

    single = logits(flip=False)
    scores = Evaluation(single, split.labels, spec.classes).scores() | {
        "skipped_files": len(skipped)
    }
    if flip_tta:
        averaged = (softmax(single) + softmax(logits(flip=True))) / 2
        both = Evaluation(np.log(averaged + 1e-30), split.labels, spec.classes).scores()
        scores["flip_tta"] = {name: both[name] for name in ("top1", "top5", "macro_f1")}
    return scores


def _labelled(run: Run, spec: ModelSpec, source: str) -> tuple[Split, tuple[Skipped, ...]]:
    split, skipped = sources.load_labelled(source, spec.classes, spec.framing)
    if seen := np.isin(split.digests, run.trained_on().digests).sum():
        say(
            f"The model trained on {seen:,} of these {len(split):,} images, which flatters the "
            "score. Without --data, only the run's held-out images are scored.",
            "yellow",
        )
    return split, skipped


def _held_out(run: Run, spec: ModelSpec) -> tuple[Split, tuple[Skipped, ...]]:
    if not run.exists():
        raise UserError("This model is without its run. Name labelled images with --data.")
    trained_on, config = run.record()["data"], validate(run.config())
    source, framing = trained_on["source"], spec.framing
    if not sources.exists(source):
        raise UserError(
            f"{source} has gone. Run the train command again with the new data.source, which "
            "records it, or name other labelled images with --data."
        )
    options = dataclasses.replace(
        config.data, source=source, image_size=framing.size, split_seed=trained_on["split_seed"]
    )
    dataset = sources.load_dataset(
        options,
        config.seed,
        channels=framing.channels,
        interpolation=framing.interpolation,
        seen=run.trained_on().digests if config.model.pretrained else NO_DIGESTS,
    )
    if dataset.test.fingerprint != trained_on["test_fingerprint"]:
        raise UserError(
            f"{source} has changed since training, so its split would no longer be held out. "
            "Restore it, or name other labelled images with --data."
        )
    if repeats := trained_on.get("repeats"):
        say(
            f"The model trained on {repeats:,} of these images, which flatters the score.", "yellow"
        )
    return dataset.test, dataset.skipped
