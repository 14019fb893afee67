"""Scores and tables on standard output."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Column, Table

from flaxcnn.console import results
from flaxcnn.reports.formatting import counted, number, percent, printable, score

# With more classes than the first figure, a table shows only as many as the second.
ALL_CLASSES_UP_TO, SELECTED_CLASSES = 30, 10


def print_scores(scores: Mapping[str, Any]) -> None:
    """Print a run's summary or the result of `evaluate`."""
    print_line(
        f"{_headline(scores)}  balanced accuracy {percent(scores['balanced_accuracy'])}  "
        f"({counted(scores['examples'], 'example')})",
        style="bold",
    )
    if flipped := scores.get("flip_tta"):
        print_line(f"With flip TTA: {_headline(flipped)}")

    rows = [(name, row) for name, row in scores["per_class"].items() if row["support"]]
    title = "Class"
    if len(rows) > ALL_CLASSES_UP_TO:
        title = f"Weakest {SELECTED_CLASSES} of {len(rows):,} classes"
        rows = sorted(rows, key=lambda item: item[1]["f1"])[:SELECTED_CLASSES]
    print_table(
        [title, "Precision", "Recall", "F1", "Examples"],
        (
            [name, *(score(row[k]) for k in ("precision", "recall", "f1")), number(row["support"])]
            for name, row in rows
        ),
    )
    if absent := scores["not_evaluated"]:
        rest = len(absent) - ALL_CLASSES_UP_TO
        names = ", ".join(absent[:ALL_CLASSES_UP_TO]) + (f" and {rest:,} more" if rest > 0 else "")
        print_line(f"Not evaluated, for lack of examples: {names}")
    if skipped := scores.get("skipped_files"):
        print_line(f"Skipped {counted(skipped, 'file')} that could not be used.", style="yellow")


def print_line(text: str, style: str | None = None) -> None:
    results.print(printable(text), style=style, soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1) -> None:
    """The first `names` columns hold text, and the rest numbers. No cell is ever cut short."""
    columns = (
        Column(printable(title), justify="left" if i < names else "right", overflow="fold")
        for i, title in enumerate(header)
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    if not results.is_terminal:
        # A pipe has no width: keep each row on one line, so that it can be searched.
        unbounded = results.options.update_width(1_000_000)
        table.width = results.measure(table, options=unbounded).maximum
    results.print()
    results.print(table, crop=False)


def _headline(scores: Mapping[str, Any]) -> str:
    return (
        f"top-1 {percent(scores['top1'])}  top-5 {percent(scores['top5'])}  "
        f"macro-F1 {score(scores['macro_f1'])}"
    )
