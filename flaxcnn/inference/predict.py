"""The `predict` command: predictions as lines of text or as CSV."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from flaxcnn import console, files
from flaxcnn.errors import UserError
from flaxcnn.inference.predictor import Prediction, load
from flaxcnn.reports.csv_text import safe_cell


def predict(
    run: str, paths: Sequence[str], output: Path | None, top_k: int, precision: str | None
) -> None:
    """Write every result that can be had, then fail if a file could not be read."""
    if output and (output.suffix.lower() != ".csv" or not output.parent.is_dir()):
        raise UserError(f"--output must be a .csv file in a folder that exists, not {output}.")
    predictor = load(run, precision)
    failures = 0

    def readable() -> Iterator[Prediction]:
        nonlocal failures
        for path in paths:
            try:
                for prediction in predictor.stream(path, top_k):
                    if prediction.error:
                        failures += 1
                        console.say(f"Skipped {prediction.path}: {prediction.error}", "yellow")
                    else:
                        yield prediction
            except UserError as error:
                failures += 1
                console.say(str(error), "yellow")

    predictions = readable()
    if (first := next(predictions, None)) is None:
        raise UserError("No image could be read.")
    predictions = itertools.chain([first], predictions)
    if output:
        _write_csv(output, predictions, ranks=len(first.top))
        console.say(f"Wrote {output}")
    else:
        for prediction in predictions:
            guesses = "\t".join(f"{label}\t{chance:.4f}" for label, chance in prediction.top)
            print(f"{prediction.path}\t{guesses}")
    if failures:
        raise UserError(f"{failures} of the inputs could not be read; the rest have results.")


def _write_csv(output: Path, predictions: Iterable[Prediction], ranks: int) -> None:
    later = [
        f"{column}_{rank}" for rank in range(2, ranks + 1) for column in ("label", "probability")
    ]
    with (
        files.replacing(output) as partial,
        partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(["path", "label", "probability", *later])
        for prediction in predictions:
            guesses = [
                cell for label, p in prediction.top for cell in (safe_cell(label), f"{p:.6f}")
            ]
            writer.writerow([safe_cell(str(prediction.path)), *guesses])
