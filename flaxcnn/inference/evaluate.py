"""The `evaluate` command: score a saved model on labelled images."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np

from flaxcnn.config import IN_MEMORY, validate
from flaxcnn.console import say
from flaxcnn.data import sources
from flaxcnn.data.dataset import NO_DIGESTS, Skipped, Split
from flaxcnn.data.listing import some_of
from flaxcnn.data.load import load_dataset, load_labelled
from flaxcnn.errors import UserError, brief
from flaxcnn.inference.predictor import Predictor, load
from flaxcnn.progress import counting
from flaxcnn.reports import terminal
from flaxcnn.runs import Run
from flaxcnn.tasks.multilabel import Multilabel

Labelled = tuple[Split, tuple[Skipped, ...]]


def evaluate(
    run: str | Path,
    data: str | Path | Mapping[str, Any] | None = None,
    flip_tta: bool = False,
    precision: str | None = None,
) -> dict[str, Any]:
    """Score a saved model on `data`, or on its run's held-out images.

    `data` is a source's name or path, or arrays or Grain sources as `flaxcnn.train` takes them.
    """
    if not isinstance(data, str | Path | Mapping | None):
        raise UserError(
            f"data must be a path or a dict like {{'x_test': x, 'y_test': y}}, not {brief(data)}."
        )
    predictor = load(run, precision)
    task, folder = predictor.task, Run.around(predictor.folder)
    if data is None or data == "":
        split, skipped = _held_out(folder, predictor)
    else:
        split, skipped = _labelled(folder, predictor, str(data) if isinstance(data, Path) else data)
    for line in [
        *terminal.left_out([*map(dataclasses.asdict, skipped)]),
        *_cautions(folder, split),
    ]:
        say(line, "yellow")

    labels, scored = split.labels, ~np.isin(task.classes, split.undeclared)
    if split.undeclared:
        say(f"Not scoring {some_of(map(repr, split.undeclared))}: the labels have no such column.")
        task, labels = cast(Multilabel, task).keeping(scored), labels[:, scored]

    def logits(flip: bool) -> np.ndarray:
        with counting("Evaluating", len(split)) as on_batch:
            found = predictor.logits(split.images, flip=flip, on_batch=on_batch)
        return found.compress(scored, axis=1)

    single = logits(flip=False)
    scores = task.scores(single, labels) | {"skipped_files": len(skipped)}
    if flip_tta:
        averaged = (task.probabilities(single) + task.probabilities(logits(flip=True))) / 2
        both = task.scores(task.logits(averaged), labels)
        scores["flip_tta"] = {name: both[name] for name in task.measures}
    return scores


def _labelled(run: Run, model: Predictor, data: str | Mapping[str, Any]) -> Labelled:
    framing, multilabel = model.spec.framing, model.task.multilabel
    options = validate(run.config()).data if run.exists() and isinstance(data, str) else None
    split, skipped = load_labelled(
        data, model.classes, framing, multilabel=multilabel, trained_with=options
    )
    if isinstance(data, Mapping) and _count_seen(run, split):
        # These may be the run's own data, which it cannot find again by itself.
        with suppress(UserError):
            return _held_out(run, model, data)
    return split, skipped


def _held_out(run: Run, model: Predictor, data: Mapping[str, Any] | None = None) -> Labelled:
    if not run.exists():
        raise UserError("This is a copied model folder, which has no held-out images. Pass --data.")
    trained_on, config = run.record()["data"], validate(run.config())
    source, framing = trained_on["source"], model.spec.framing
    if data is None and source == IN_MEMORY:
        raise UserError(
            "This run trained on data in memory. Pass it to flaxcnn.evaluate as data=, or name "
            "other labelled images with --data."
        )
    if data is None and not sources.exists(source):
        raise UserError(
            f"{source} has gone. Run the train command again with the new data.source, which "
            "records it, or name other labelled images with --data."
        )
    options = dataclasses.replace(config.data, source=source, split_seed=trained_on["split_seed"])
    dataset = load_dataset(
        options,
        config.seed,
        data=data,
        multilabel=model.task.multilabel,
        channels=framing.channels,
        interpolation=framing.interpolation,
        seen=run.trained_on().digests if config.model.pretrained else NO_DIGESTS,
        kept=run.kept(),
        resized_crop=bool(config.augment.resized_crop),
    )
    if dataset.test.fingerprint != trained_on["test_fingerprint"]:
        raise UserError(
            f"{source} has changed since training, so its split would no longer be held out. "
            "Restore it, or name other labelled images with --data."
        )
    return dataset.test, dataset.skipped


def _count_seen(run: Run, split: Split) -> int:
    return int(np.isin(split.digests, run.trained_on().digests).sum())


def _cautions(run: Run, split: Split) -> Iterator[str]:
    """The reasons why the score on `split` may be too high."""
    if run.exists() and split.fingerprint == (data := run.record()["data"])["test_fingerprint"]:
        if repeats := data.get("repeats"):
            yield f"The model trained on {repeats:,} of these images, which flatters the score."
        if (run.summary() or {}).get("chosen_on_scored_images"):
            yield "These images chose this or an earlier run's epoch, which flatters the score."
    elif seen := _count_seen(run, split):
        yield (
            f"The model trained on {seen:,} of these {len(split):,} images, which flatters the "
            "score. Without --data, only the run's held-out images are scored."
        )
