"""The `cross-validate` command: train once for each fold, and give the mean and the deviation."""

import dataclasses
import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from flaxcnn import files
from flaxcnn.config import Config, validate
from flaxcnn.config_files import load_config
from flaxcnn.console import say
from flaxcnn.errors import UserError
from flaxcnn.reports.formatting import heading, measured
from flaxcnn.reports.terminal import print_line, print_table
from flaxcnn.runs import Run
from flaxcnn.runtime import cluster
from flaxcnn.tasks import task_of
from flaxcnn.training.train import train

DEFAULT_FOLDS = 5
RESULT = "cross_validation.json"


def cross_validate(
    config: ConfigDict | Mapping[str, Any] | Config | str | Path,
    workdir: str | Path,
    folds: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score a recipe on each fold of the training images. `options` are those of `train`.

    Each fold is an ordinary run in `workdir`, so the same call resumes.
    """
    config = validate(load_config(config) if isinstance(config, str | Path) else config)
    started, workdir = time.monotonic(), files.local_path(workdir)
    count = (config.data.folds or DEFAULT_FOLDS) if folds is None else folds
    if not isinstance(count, int) or count < 2:
        raise UserError(f"The number of folds must be 2 or more, not {count!r}.")
    if Run(workdir).exists():
        raise UserError(f"{workdir} holds a run. Give the folds another --workdir.")
    summaries = []
    for number in range(1, count + 1):
        # The limit is on the whole command.
        limit = config.train.time_limit
        limit = limit and max(limit - (time.monotonic() - started), 1e-6)
        fold = dataclasses.replace(
            config,
            data=dataclasses.replace(config.data, folds=count, fold=number),
            train=dataclasses.replace(config.train, time_limit=limit),
        )
        say(f"Fold {number} of {count}", "bold")
        summaries.append(train(fold, workdir / f"fold{number}", **options))
        if not summaries[-1]["finished"]:
            return {"finished": False}
        jax.clear_caches()  # Programs stay in the cache on disk, where later folds find them.
    task = task_of(summaries[0])
    scores: dict[str, list[Any]] = {
        name: [summary.get(name) for summary in summaries] for name in task.measures
    }
    known = {name: values for name, values in scores.items() if None not in values}
    result = {
        "finished": True,
        "task": task.name,
        "classes": summaries[0]["classes"],
        "chosen_on_scored_images": summaries[0]["chosen_on_scored_images"],
        "examples": [summary["examples"] for summary in summaries],
        "folds": known,
        "mean": {name: statistics.fmean(values) for name, values in known.items()},
        "deviation": {name: statistics.stdev(values) for name, values in known.items()},
    }
    if cluster.is_leader():
        files.write_json(workdir / RESULT, result)
    return result


def print_cross_validation(result: dict[str, Any]) -> None:
    measures = {name: task_of(result).measures[name] for name in result["folds"]}

    def cells(scores: dict[str, float]) -> list[str]:
        return [measured(scores[name], measure) for name, measure in measures.items()]

    rows = [
        [str(index + 1), f"{count:,}", *cells({k: v[index] for k, v in result["folds"].items()})]
        for index, count in enumerate(result["examples"])
    ]
    rows += [[name.title(), "", *cells(result[name])] for name in ("mean", "deviation")]
    print_table(["Fold", "Images", *(heading(m.title) for m in measures.values())], rows)
    print_line("The deviation is the sample standard deviation over the folds.")
    if result["chosen_on_scored_images"]:
        print_line(
            "Each fold is scored on images that chose its epoch, or an earlier run's.", "yellow"
        )
