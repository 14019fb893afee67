"""What a comparison of runs finds, as plain data."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flaxcnn.reports import significance
from flaxcnn.reports.formatting import counted, image_size
from flaxcnn.reports.snapshot import Snapshot

Runs = Mapping[str, Snapshot]


def describe(name: str, run: Snapshot) -> dict[str, Any]:
    model = run.record["model"]
    return {
        "name": name,
        "model": model["name"],
        "task": run.task.name,
        "state": run.state,
        "epochs": run.epochs,
        "image_size": run.data["image_size"],
        "examples": run.count("test"),
        "parameters": model["parameters"],
        "macs": model["macs"],
    } | {key: run.scores[key] for key in (*run.task.measures, "wall_seconds", "images_per_second")}


def per_class_f1(runs: Runs) -> dict[str, list[float | None]]:
    """By class name, one score per run: None where a run lacks the class or did not evaluate it."""
    classes = dict.fromkeys(name for run in runs.values() for name in run.data["classes"])
    return {
        name: [run.scores["per_class"].get(name, {}).get("f1") for run in runs.values()]
        for name in classes
    }


def differing_options(runs: Runs) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for run in runs.values() for key in run.options)
    table = {key: [run.options.get(key) for run in runs.values()] for key in keys}
    return {key: row for key, row in table.items() if any(value != row[0] for value in row)}


def warnings(runs: Runs) -> list[str]:
    """Each reason why the figures may not be like for like."""
    found = []

    def check(
        problem: str, tell: Callable[[Snapshot], str], key: Callable[[Snapshot], Any] | None = None
    ) -> None:
        groups: dict[Any, list[str]] = {}
        for name, run in runs.items():
            groups.setdefault((key or tell)(run), []).append(name)
        sides = [(tell(runs[names[0]]), ", ".join(names)) for names in groups.values()]
        if len(sides) > 1:
            listing = "; ".join(f"{text} for {names}" for text, names in sides)
            alike = len({text for text, _ in sides}) < len(sides)
            found.append(
                f"{problem}: {listing}." + (" The contents are not the same." if alike else "")
            )

    # Fingerprints rather than sources: a folder can move, or change under the same name.
    check(
        "The training data differ",
        lambda run: f"{counted(run.count('train'), 'image')} of {run.data['source']}",
        key=lambda run: run.data["train_fingerprint"],
    )
    check(
        "The held-out examples differ, so no paired test is made across them",
        lambda run: f"{counted(run.count('test'), 'image')} ({run.data['held_out']})",
        key=lambda run: run.data["test_fingerprint"],
    )
    check(
        "The classes differ",
        lambda run: counted(len(run.data["classes"]), "class", "classes"),
        key=lambda run: frozenset(run.data["classes"]),
    )
    check("The tasks differ", lambda run: run.task.name)
    check("The image sizes differ", lambda run: image_size(run.data["image_size"]))
    check(
        "The devices differ, so training times are not like for like",
        lambda run: run.record["environment"]["device"],
    )
    for name, run in runs.items():
        if repeats := run.data.get("repeats"):
            found.append(
                f"{name} also trained on {repeats:,} of its held-out images, which flatters it."
            )
        if run.scores.get("chosen_on_scored_images"):
            found.append(
                f"{name} is scored on images that chose its epoch or an earlier run's, which "
                "flatters it."
            )
        if run.state != "finished":
            found.append(
                f"{name} is unfinished: {run.state}, with {run.epochs} of "
                f"{counted(run.planned_epochs, 'epoch')} done."
            )
        if not run.predictions:
            found.append(f"{name} has no predictions yet, so it is in no paired test.")
    return found


def paired_tests(runs: Runs) -> list[dict[str, Any]]:
    """McNemar's test for each pair that saw the same examples, the better run first."""
    correct = {
        name: run.task.is_right(run.predictions) for name, run in runs.items() if run.predictions
    }
    ranked = sorted(correct, key=lambda name: -correct[name].mean())
    tests: list[dict[str, Any]] = []
    for first, second in itertools.combinations(ranked, 2):
        pair = runs[first], runs[second]
        if len({(run.data["test_fingerprint"], run.task.name) for run in pair}) > 1:
            continue
        only_first = int(np.sum(correct[first] & ~correct[second]))
        only_second = int(np.sum(correct[second] & ~correct[first]))
        tests.append(
            {
                "first": first,
                "second": second,
                "difference": (only_first - only_second) / len(correct[first]),
                "only_first": only_first,
                "only_second": only_second,
                "p_value": significance.mcnemar(only_first, only_second),
            }
        )
    adjusted = significance.holm([test["p_value"] for test in tests])
    return [
        test | {"adjusted_p_value": p, "significant": p < significance.LEVEL}
        for test, p in zip(tests, adjusted, strict=True)
    ]
