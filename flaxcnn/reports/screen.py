"""What a user sees before the first step, and after each epoch."""

from collections.abc import Sequence
from typing import Any

from flaxcnn.console import say
from flaxcnn.reports.formatting import duration

# The ratio of the largest class to the smallest from which imbalance is pointed out.
UNEQUAL = 3
MOST_CLASSES_LISTED = 30


def describe_data(data: dict[str, Any]) -> str:
    height, width = data["image_size"]
    return (
        f"{data['source']}: {len(data['classes'])} classes, {sum(data['train_counts']):,} training "
        f"and {sum(data['test_counts']):,} held-out images ({data['held_out']}), "
        f"{height}x{width}x{data['channels']}"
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
    say(
        f"Recipe  {train['epochs']} epochs at batch {train['batch_size']}, {optimizer['name']} "
        f"at rate {optimizer['learning_rate']:g}, {optimizer['schedule']} schedule"
    )
    say(f"Run     {folder}")
    data = record["data"]
    for problem in problems(data):
        say(problem, "yellow")
    if _is_unequal(data):
        _show_counts(data)
        if train["imbalance"] == "none":
            say("To help the rare classes, set train.imbalance=logit_adjustment.")
        else:
            say(f"The loss makes up for it by {train['imbalance'].replace('_', ' ')}.")


def left_out(skipped: Sequence[dict[str, str]]) -> list[str]:
    return [f"Left out {file['path']}: {file['reason']}" for file in skipped]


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
    counts = sorted(zip(data["train_counts"], data["classes"], strict=True), reverse=True)
    half = MOST_CLASSES_LISTED // 2
    for count, name in counts if len(counts) <= 2 * half else counts[:half] + counts[-half:]:
        say(f"  {count:7,} {'#' * round(20 * count / counts[0][0]):20} {name}")


def show_epoch(row: dict[str, Any], epochs: int, seconds_left: float) -> None:
    parts = [
        f"epoch {row['epoch']:{len(str(epochs))}}/{epochs}",
        f"loss {row['train_loss']:.3f}",
        f"train {row['train_top1']:.1%}",
    ]
    if "test_top1" in row:
        parts.append(f"held-out {row['test_top1']:.1%}")
    if row["images_per_second"]:
        parts.append(f"{row['images_per_second']:,.0f} images/s")
    say("  ".join([*parts, f"{duration(seconds_left)} left"]))
