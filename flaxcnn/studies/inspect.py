"""The `inspect` command: what a config would train, without training."""

import dataclasses
from typing import Any

from flaxcnn.config import Config
from flaxcnn.reports import screen
from flaxcnn.reports.terminal import print_line, print_table
from flaxcnn.training.job import Job


def inspect(config: Config) -> dict[str, Any]:
    job = Job.prepare(config)
    record = job.record("")
    return {
        "parameters": job.costs.parameters,
        "macs": job.costs.macs,
        "classes": list(job.spec.classes),
        "examples": len(job.dataset.test),
        **{key: record[key] for key in ("model", "data", "environment")},
        "layers": [dataclasses.asdict(layer) for layer in job.costs.layers],
    }


def print_inspection(result: dict[str, Any]) -> None:
    data = result["data"]
    print_line(screen.describe_model(result["model"]), "bold")
    print_table(
        ["Layer", "Output", "Parameters", "MACs"],
        (
            [
                layer["name"],
                "x".join(map(str, layer["output"] or ())),
                f"{layer['parameters']:,}",
                f"{layer['macs']:,}" if layer["macs"] else "",
            ]
            for layer in result["layers"]
        ),
    )
    print_line("")
    print_line(screen.describe_data(data), "bold")
    counts = zip(data["classes"], data["train_counts"], data["test_counts"], strict=True)
    print_table(
        ["Class", "Training", "Held out"],
        ([name, f"{train:,}", f"{test:,}"] for name, train, test in counts),
    )
    for problem in screen.problems(data):
        print_line(problem, "yellow")
