"""The `evaluate` command: score a saved model on labelled images."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from flaxcnn.config import validate
from flaxcnn.console import say
from flaxcnn.data import sources
from flaxcnn.data.dataset import Skipped, Split
from flaxcnn.errors import UserError
from flaxcnn.inference.predictor import load
from flaxcnn.inference.scoring import Evaluation, softmax
from flaxcnn.models.spec import ModelSpec
from flaxcnn.reports import screen
from flaxcnn.reports.progress import counting
from flaxcnn.runs import Run


def evaluate(
    run: str | Path, data: str | None = None, flip_tta: bool = False, precision: str | None = None
) -> dict[str, Any]:
    """Score on `data`, or on the run's own held-out images."""
    predictor = load(run, precision)
    spec = predictor.spec
    if data:
        split, skipped = sources.load_labelled(data, spec.classes, spec.framing)
    else:
        split, skipped = _held_out(Run(Path(run).expanduser()), spec)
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


def _held_out(run: Run, spec: ModelSpec) -> tuple[Split, tuple[Skipped, ...]]:
    if not run.exists():
        raise UserError(f"{run.path} is a model without its run. Name labelled images with --data.")
    trained_on, config = run.record()["data"], validate(run.config())
    options = dataclasses.replace(
        config.data, source=trained_on["source"], image_size=spec.framing.size
    )
    dataset = sources.load_dataset(
        options,
        config.seed,
        channels=spec.framing.channels,
        interpolation=spec.framing.interpolation,
    )
    if (
        dataset.test.fingerprint != trained_on["test_fingerprint"]
        or dataset.classes != spec.classes
    ):
        raise UserError(
            f"{options.source} has changed since training, so its split would no longer be held "
            "out. Restore it, or name other labelled images with --data."
        )
    return dataset.test, dataset.skipped
