"""Time flaxcnn beside PyTorch and stock Flax, on this machine's GPU or CPU.

python -m benchmarks.versus resnet18:32:128 mobilenet_v2:224:32
"""

import argparse
import importlib.metadata
import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.contenders import Case, flaxcnn_work, torch_work
from benchmarks.race import race
from flaxcnn.host import core_count

STUDY = [
    f"{model}:32:128" for model in ("baseline", "vgg", "resnet18", "resnet34", "resnet50", "hybrid")
]
PHOTOS = [f"{model}:224:32" for model in ("small_cnn", "resnet18", "resnet50", "mobilenet_v2")]
CONTENDERS = {
    "flaxcnn": partial(flaxcnn_work, overrides={}),
    "torch_eager": partial(torch_work, compiled=False),
    "torch_compiled": partial(torch_work, compiled=True),
    "stock_flax": partial(flaxcnn_work, overrides={"runtime.lowering": "plain"}),
}
PEERS = tuple(CONTENDERS)[1:]


def versus(
    cases: list[str], task: str, peers: list[str], rounds: int, seconds: float, hurry: bool = False
) -> Iterator[dict[str, Any]]:
    """In a `hurry`, as many cases start together as there are cores to compile them on."""
    names = ("flaxcnn", *peers)
    together = max(1, core_count() // len(names)) if hurry else 1
    for first in range(0, len(cases), together):
        group = cases[first : first + together]
        contenders = {
            (case, name): partial(CONTENDERS[name], Case.parse(case), task)
            for case in group
            for name in names
        }
        results = race(contenders, rounds, seconds, hurry)
        for case in group:
            yield _summary(case, task, {name: results[case, name] for name in names})


def _summary(case: str, task: str, results: dict[str, dict[str, Any]]) -> dict[str, Any]:
    rates = {name: result.get("images_per_second", 0) for name, result in results.items()}
    best = max((rate for name, rate in rates.items() if name.startswith("torch")), default=0)
    versions = {package: importlib.metadata.version(package) for package in ("jax", "torch")}
    ratio = rates["flaxcnn"] / best if best else None
    return {"case": case, "task": task, "ratio_to_torch": ratio, **results, "versions": versions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=STUDY + PHOTOS, help=Case.parse.__doc__)
    tasks = ("training", "inference", "latency")
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks[:2])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="per contender and round")
    parser.add_argument("--hurry", action="store_true", help="start at once; no start times")
    options = parser.parse_args()
    timing = options.rounds, options.seconds, options.hurry
    for task in options.tasks:
        for result in versus(options.cases, task, options.peers, *timing):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
