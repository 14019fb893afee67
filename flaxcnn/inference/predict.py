"""The `predict` command: predictions as lines of text or as CSV, and embeddings."""

import itertools
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flaxcnn import console, files
from flaxcnn.data.find import find_images
from flaxcnn.errors import UserError
from flaxcnn.inference.predictor import Prediction, load
from flaxcnn.reports.csv_text import csv_file, safe_cell
from flaxcnn.reports.formatting import printable


def predict(
    run: str,
    paths: Sequence[str],
    output: Path | None,
    top_k: int | None,
    precision: str | None,
    embeddings: Path | None = None,
) -> None:
    """Write every result that can be had, then fail if a file could not be read."""
    for flag, path, suffix, is_ours in (
        ("--output", output, ".csv", _holds_predictions),
        ("--embeddings", embeddings, ".npz", _holds_embeddings),
    ):
        if path:
            files.check_output(flag, path, suffix)
            files.check_replaceable(flag, path, "result of predict", is_ours)
    predictor = load(run, precision)
    if predictor.task.multilabel and top_k is not None:
        raise UserError("A multilabel model gives all the labels that apply, so omit --top-k.")
    ranks = 1 if top_k is None else top_k
    layout = (_AllLabels if predictor.task.multilabel else _Ranked)(predictor.classes)
    embedded: list[tuple[str | None, np.ndarray | None]] = []
    failures: list[str] = []

    def fail(message: str) -> None:
        failures.append(message)
        console.say(printable(message), "yellow")

    def files_found() -> Iterator[Path]:
        for path in paths:
            try:
                yield from find_images([path])
            except UserError as error:
                fail(str(error))

    def readable() -> Iterator[Prediction]:
        for prediction in predictor.stream(files_found(), ranks, embed=bool(embeddings)):
            if prediction.error:
                fail(f"Skipped {prediction.path}: {prediction.error}")
                continue
            if embeddings:
                embedded.append((prediction.path, prediction.embedding))
            yield prediction

    predictions = readable()
    if (first := next(predictions, None)) is None:
        raise UserError("No image could be read.")
    predictions = itertools.chain([first], predictions)
    if output:
        _write_csv(output, predictions, layout.header(first), layout)
        console.say(f"Wrote {output}")
    else:
        for prediction in predictions:
            cells = [f"{printable(name)}\t{p:.4f}" for name, p in layout.shown(prediction)]
            cells += ["unsure"] if prediction.unsure else []
            print("\t".join([printable(str(prediction.path)), *cells]))
    if embeddings:
        names, rows = zip(*embedded, strict=True)
        with files.replacing(embeddings) as partial, partial.open("wb") as file:
            np.savez(file, paths=np.array(names), embeddings=np.stack(rows))
        console.say(f"Wrote {embeddings}")
    if failures:
        raise UserError(f"{len(failures)} of the inputs could not be read; the rest have results.")


def _holds_predictions(path: Path) -> bool:
    return files.starts_with(path, b"path,label,probability", b"path,labels,probability_")


def _holds_embeddings(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with np.load(path) as arrays:
        return set(arrays) == {"paths", "embeddings"}


@dataclass(frozen=True)
class _Ranked:
    """The most probable classes, each with its probability."""

    classes: Sequence[str]

    def shown(self, prediction: Prediction) -> Sequence[tuple[str, float]]:
        return prediction.top

    def header(self, first: Prediction) -> list[str]:
        suffixes = ["", *(f"_{rank}" for rank in range(2, len(first.top) + 1))]
        return [column + suffix for suffix in suffixes for column in ("label", "probability")]

    def cells(self, prediction: Prediction) -> list[str]:
        return [cell for name, p in prediction.top for cell in (safe_cell(name), f"{p:.6f}")]


class _AllLabels(_Ranked):
    """The labels that apply, as a table of labels gives them, then every label's probability."""

    def shown(self, prediction: Prediction) -> Sequence[tuple[str, float]]:
        by_name = self._by_name(prediction)
        return [(name, by_name[name]) for name in prediction.labels]

    def header(self, first: Prediction) -> list[str]:
        return ["labels", *(f"probability_{name}" for name in self.classes)]

    def cells(self, prediction: Prediction) -> list[str]:
        # Significant digits, or a rare label's column would lose its order among zeros.
        probabilities = (f"{p:.9g}" for p in self._by_name(prediction).values())
        return [safe_cell(";".join(prediction.labels)), *probabilities]

    def _by_name(self, prediction: Prediction) -> dict[str, float]:
        assert prediction.probabilities is not None
        return dict(zip(self.classes, prediction.probabilities, strict=True))


def _write_csv(
    output: Path, predictions: Iterable[Prediction], header: list[str], layout: _Ranked
) -> None:
    with csv_file(output) as writer:
        writer.writerow(["path", *header, "unsure"])
        for each in predictions:
            unsure = "true" if each.unsure else "false"
            writer.writerow([safe_cell(str(each.path)), *layout.cells(each), unsure])
