"""What the commands print: a run's progress on standard error, and results on standard output."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Column, Table

from flaxcnn.console import results, say
from flaxcnn.reports.formatting import (
    counted,
    duration,
    epoch_choice,
    measured,
    number,
    printable,
    score,
)
from flaxcnn.runs import count_images
from flaxcnn.tasks import Task, task_of
from flaxcnn.tasks.task import Measure

# With more classes than the first figure, a table shows only as many as the second.
ALL_CLASSES_UP_TO, SELECTED_CLASSES = 30, 10
# The ratio of the largest class to the smallest from which imbalance is pointed out.
UNEQUAL = 3
MOST_LEFT_OUT = 10


def print_scores(scores: Mapping[str, Any]) -> None:
    """Print a run's summary or the result of `evaluate`."""
    task = task_of(scores)
    headline = _headline(scores, dict([*task.telling_measures.items(), task.side_measure]))
    print_line(f"{headline}  ({counted(scores['examples'], 'example')})", style="bold")
    if choice := epoch_choice(scores):
        print_line(choice, style="yellow")
    if flipped := scores.get("flip_tta"):
        print_line(f"With flip TTA: {_headline(flipped, task.telling_measures)}")

    rows = [(name, row) for name, row in scores["per_class"].items() if row["support"]]
    title = "Class"
    if len(rows) > ALL_CLASSES_UP_TO:
        title = f"Weakest {SELECTED_CLASSES} of {len(rows):,} classes"
        rows = sorted(rows, key=lambda item: item[1]["f1"])[:SELECTED_CLASSES]
    print_table(
        [title, *task.class_measures.values(), "Examples"],
        (
            [name, *(score(row[k]) for k in task.class_measures), number(row["support"])]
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


def _headline(scores: Mapping[str, Any], measures: Mapping[str, Measure]) -> str:
    return "  ".join(
        f"{each.title} {measured(scores[key], each)}" for key, each in measures.items()
    )


def describe_data(data: dict[str, Any]) -> str:
    height, width = data["image_size"]
    validation = f", {count:,} validation" if (count := data.get("validation_images")) else ""
    return (
        f"{data['source']}: {len(data['classes'])} classes, {count_images(data, 'train'):,} "
        f"training{validation} and {count_images(data, 'test'):,} held-out images "
        f"({data['held_out']}), {height}x{width}x{data['channels']}"
    )


def describe_model(model: dict[str, Any]) -> str:
    trainable = model["trainable_parameters"]
    frozen = f" ({trainable:,} trained)" if trainable < model["parameters"] else ""
    return (
        f"{model['name']}: {model['parameters']:,} parameters{frozen}, "
        f"{model['macs'] / 1e9:.3g} GMAC per image"
    )


def show_start(record: dict[str, Any], config: dict[str, Any], folder: str) -> None:
    environment, train, optimizer = record["environment"], config["train"], config["optimizer"]
    say(f"Device  {environment['device']}, {environment['precision']}")
    say(f"Data    {describe_data(record['data'])}")
    say(f"Model   {describe_model(record['model'])}")
    parts = [f"your {part}" for part in record["custom"]]
    if "optimizer" not in record["custom"]:
        rate, schedule = optimizer["learning_rate"], optimizer["schedule"]
        parts.insert(0, f"{optimizer['name']} at rate {rate:g}, {schedule} schedule")
    say(f"Recipe  {train['epochs']} epochs at batch {train['batch_size']}, {', '.join(parts)}")
    if teacher := train.get("teacher"):
        say(f"Teacher {printable(teacher)}, with {train['teacher_weight']:.0%} of the loss")
    say(f"Run     {folder}")
    data = record["data"]
    for problem in problems(data):
        say(problem, "yellow")
    _show_counts(data)
    if _is_unequal(data):
        if train["imbalance"] == "none":
            say("To help the rare classes, set train.imbalance=logit_adjustment.")
        else:
            say(f"The loss makes up for it by {train['imbalance'].replace('_', ' ')}.")


def left_out(skipped: Sequence[dict[str, str]]) -> list[str]:
    lines = [f"Left out {file['path']}: {file['reason']}" for file in skipped[:MOST_LEFT_OUT]]
    more = len(skipped) - len(lines)
    return lines + ([f"Left out {counted(more, 'more file')}."] if more else [])


def problems(data: dict[str, Any]) -> list[str]:
    found = left_out(data["skipped"])
    held_out = zip(data["classes"], data["test_counts"], strict=True)
    if absent := [name for name, count in held_out if not count]:
        found.append(f"Not evaluated, for lack of held-out images: {', '.join(absent)}")
    if _is_unequal(data):
        most, fewest = max(data["train_counts"]), min(data["train_counts"])
        found.append(f"The classes are imbalanced, from {most:,} training images to {fewest:,}.")
    return found


def _is_unequal(data: dict[str, Any]) -> bool:
    return max(data["train_counts"]) >= UNEQUAL * min(data["train_counts"])


def _show_counts(data: dict[str, Any]) -> None:
    counts = sorted(zip(data["train_counts"], data["classes"], strict=True), key=lambda x: -x[0])
    if len(counts) > ALL_CLASSES_UP_TO:
        say(f"The largest and smallest of {len(counts):,} classes:")
    half = ALL_CLASSES_UP_TO // 2
    for count, name in counts if len(counts) <= 2 * half else counts[:half] + counts[-half:]:
        say(f"  {count:7,} {'#' * round(20 * count / counts[0][0]):20} {printable(name)}")


def show_epoch(row: dict[str, Any], task: Task, epochs: int, seconds_left: float) -> None:
    parts = [f"epoch {row['epoch']:{len(str(epochs))}}/{epochs}", f"loss {row['train_loss']:.3f}"]
    spec = ".1%" if task.measures[task.main_measure].is_percent else ".3f"
    # A bare percentage reads as accuracy.
    name = "" if task.main_measure == "top1" else f" {task.main_title}"
    for part, title in {"train": "train", "val": "validation", "test": "held-out"}.items():
        if (key := f"{part}_{task.main_measure}") in row:
            parts.append(f"{title}{name} {row[key]:{spec}}")
    if row["images_per_second"]:
        parts.append(f"{row['images_per_second']:,.0f} images/s")
    say("  ".join([*parts, f"{duration(seconds_left)} left"]))
