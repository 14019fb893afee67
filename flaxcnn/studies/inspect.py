"""The `inspect` command: what a config would train, without training."""

import dataclasses
from typing import Any

from flaxcnn.config import Config
from flaxcnn.reports.terminal import (
    describe_data,
    describe_model,
    print_line,
    print_table,
    problems,
)
from flaxcnn.studies.on_card import OnCard
from flaxcnn.training.setup import Setup


def inspect(config: Config, card: str | None = None) -> dict[str, Any]:
    on_card = None if card is None else OnCard(config, card)
    setup = on_card.setup if on_card else Setup.prepare(config)
    record = setup.record("")
    return {
        "parameters": setup.costs.parameters,
        "macs": setup.costs.macs,
        "classes": list(setup.spec.classes),
        "examples": len(setup.dataset.test),
        **{key: record[key] for key in ("model", "data", "environment")},
        "layers": [dataclasses.asdict(layer) for layer in setup.costs.layers],
        **({"card": on_card.estimate()} if on_card else {}),
    }


def print_inspection(result: dict[str, Any]) -> None:
    data = result["data"]
    print_line(describe_model(result["model"]), "bold")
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
    print_line(describe_data(data), "bold")
    counts = zip(data["classes"], data["train_counts"], data["test_counts"], strict=True)
    print_table(
        ["Class", "Training", "Held out"],
        ([name, f"{train:,}", f"{test:,}"] for name, train, test in counts),
    )
    for problem in problems(data):
        print_line(problem, "yellow")
    if "card" in result:
        print_line("")
        _print_estimate(result["card"])


def _print_estimate(card: dict[str, Any]) -> None:
    needed, available, total = (
        f"{card[f'{key}_bytes'] / 2**30:.3g} GiB" for key in ("estimated", "available", "memory")
    )
    print_line(
        f"Estimate: a batch of {card['batch_size']:,} {'fits' if card['fits'] else 'does not fit'} "
        f"on {card['count']} x {card['name']}, in {card['precision']}.",
        "bold",
    )
    print_line(
        f"Each card needs about {needed}, and JAX reserves {available} of its {total}. "
        "cuDNN's workspace is not counted."
    )
    if not card["fits"]:
        print_line("Raise train.accumulate, which keeps the batch size, or lower train.batch_size.")
