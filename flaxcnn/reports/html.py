"""report.html: what one run has learned so far, in one self-contained file."""

import dataclasses
from typing import Any

from flaxcnn import files
from flaxcnn.reports import confusion, figures, pages, pictures
from flaxcnn.reports.figures import Chart, Line, line_chart, points
from flaxcnn.reports.snapshot import Snapshot
from flaxcnn.runs import Run

# Line styles, so that a colour means the same in every chart.
_HELD_OUT, _TRAIN, _F1, _GAP, _NEUTRAL = 0, 1, 2, 4, 9


def write_report(run: Run, *, running: bool | None = None) -> None:
    """`running` tells what the folder cannot: that training has just resumed, or has failed."""
    snapshot = Snapshot.read(run)
    if running is not None and snapshot.state != "finished":
        snapshot = dataclasses.replace(snapshot, state="in progress" if running else "stopped")
    predictions, samples = snapshot.predictions, run.arrays("samples")
    cells = confusion.cells(predictions["labels"], predictions["predicted"]) if predictions else []
    errors = confusion.errors(cells)
    page = pages.render(
        "report.html",
        run=snapshot,
        charts=_charts(snapshot),
        balance=figures.balance_chart(snapshot.data["train_counts"]),
        class_rows=_class_rows(snapshot, errors),
        errors=errors,
        matrix=confusion.matrix(cells, len(snapshot.data["classes"])),
        galleries={group: pictures.gallery(samples, group) for group in pictures.MOST_IMAGES},
        tiny=max(snapshot.data["image_size"]) <= pictures.TINY_SIDE,
    )
    files.write_text(run.report, page)


def _charts(snapshot: Snapshot) -> list[Chart]:
    history = [
        row | {"gap": row["train_top1"] - row["test_top1"]} if "test_top1" in row else row
        for row in snapshot.history
    ]

    def chart(title: str, *columns: tuple[str, str, int], **look: Any) -> Chart | None:
        lines = [Line(label, points(history, key), style) for label, key, style in columns]
        return line_chart(title, lines, x_end=snapshot.planned_epochs, **look)

    def both(key: str) -> list[tuple[str, str, int]]:
        return [("training", f"train_{key}", _TRAIN), ("held out", f"test_{key}", _HELD_OUT)]

    charts = [
        chart("Top-1 accuracy", *both("top1"), percent=True),
        chart("Loss", *both("loss"), from_zero=True),
        chart(
            "Gap: training minus held-out top-1", ("", "gap", _GAP), percent=True, from_zero=True
        ),
        chart(
            "Held out",
            ("top-5", "test_top5", _HELD_OUT),
            ("macro-F1", "test_macro_f1", _F1),
            percent=True,
        ),
        chart("Learning rate", ("", "learning_rate", _NEUTRAL), from_zero=True),
        chart("Training images per second", ("", "images_per_second", _NEUTRAL), from_zero=True),
    ]
    return [drawn for drawn in charts if drawn]


def _class_rows(snapshot: Snapshot, errors: list[confusion.Cell]) -> list[dict[str, Any]]:
    """Weakest first, then the classes without a score."""
    data, per_class = snapshot.data, snapshot.scores["per_class"]
    commonest = {cell.label: cell for cell in reversed(errors)}
    rows = [
        {"name": name, "train": train, "test": test, "error": commonest.get(index)}
        | per_class.get(name, dict.fromkeys(("precision", "recall", "f1")))
        for index, (name, train, test) in enumerate(
            zip(data["classes"], data["train_counts"], data["test_counts"], strict=True)
        )
    ]
    return sorted(rows, key=lambda row: (row["f1"] is None, row["f1"] or 0, -row["train"]))
