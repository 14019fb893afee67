"""Time flaxcnn beside PyTorch and stock Flax, on this machine's GPU or CPU.

python -m benchmarks.versus resnet18:32:128 mobilenet_v2:224:32
"""

import argparse
import importlib.metadata
import json
from functools import partial
from typing import Any

from benchmarks.contenders import Case, flaxcnn_work, torch_work
from benchmarks.race import race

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
    case: str, task: str, peers: list[str], rounds: int, seconds: float, hurry: bool = False
) -> dict[str, Any]:
    contenders = {
        name: partial(CONTENDERS[name], Case.parse(case), task) for name in ("flaxcnn", *peers)
    }
    results = race(contenders, rounds, seconds, hurry)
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
    parser.add_argument("--hurry", action="store_true", help="on a CPU: start all at once")
    options = parser.parse_args()
    timing = options.rounds, options.seconds, options.hurry
    for task in options.tasks:
        for case in options.cases:
            print(json.dumps(versus(case, task, options.peers, *timing)), flush=True)


if __name__ == "__main__":
    main()
