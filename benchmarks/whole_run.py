"""Time `flaxcnn train` from outside, beside its bare step and a torchvision DataLoader script.

python -m benchmarks.whole_run resnet18:32:128 --images 2560
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks.contenders import Case, flaxcnn_workloads, options_for
from flaxcnn.runs import Run
from flaxcnn.studies.timing import median_rate

EPOCHS = 6


def _watch(options: dict[str, Any], workdir: Path, cache: Path) -> dict[str, Any]:
    """Run the command, and note the clock and its memory as each epoch ends."""
    command = [sys.executable, "-m", "flaxcnn.main", "train", "--config", "cifar100_resnet18"]
    command += [f"--config.{key}={value}" for key, value in options.items()]
    started, run = time.monotonic(), Run(workdir)
    environment = os.environ | {"FLAXCNN_CACHE": str(cache)}
    process = psutil.Popen([*command, "--workdir", workdir], env=environment, stdout=sys.stderr)
    seconds, memory = [], []
    while process.poll() is None:
        ended = len(run.history()) - len(seconds)
        seconds += [time.monotonic() - started] * ended
        memory += [process.memory_info().rss >> 20] * ended
        time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"flaxcnn train ended with status {process.returncode}.")
    history, batch_size = run.history(), options["train.batch_size"]
    images = history[0]["step"] * batch_size
    # The first epoch includes compilation, the second the first report, and the last evaluation.
    between = history[-2]["wall_seconds"] - history[1]["wall_seconds"]
    return {
        "seconds_to_first_step": seconds[0] - images / history[0]["images_per_second"],
        "images_per_second": images * (len(history) - 3) / between,
        "memory_mib_by_epoch": memory,
    }


def _bare_step(options: dict[str, Any], seconds: float) -> dict[str, float]:
    workloads = flaxcnn_workloads(options)
    work = workloads.training()
    return {
        "images_per_second": median_rate(work, seconds),
        "input_wait_share": workloads.input_wait_share(8),
    }


def _data_loader(case: Case, source: Path) -> float:
    from flaxcnn.runtime.memory import keep_freed_memory

    keep_freed_memory()
    from benchmarks import torch_epoch

    return torch_epoch.images_per_second(case, source)


def _alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def whole_run(text: str, images: int, seconds: float) -> dict[str, Any]:
    case = Case.parse(text)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source, cache = case.write_source(folder, images), folder / "cache"
        schedule = {"train.epochs": EPOCHS, "train.evaluate_every": EPOCHS}
        options = options_for(case, source) | schedule
        cold = _watch(options, folder / "cold", cache)
        warm = _watch(options, folder / "warm", cache)
        bare = _alone(_bare_step, options, seconds)
        loader = _alone(_data_loader, case, source)
    rate = (cold["images_per_second"] + warm["images_per_second"]) / 2
    return {
        "case": text,
        "share_of_bare_step": rate / bare["images_per_second"],
        "ratio_to_data_loader": rate / loader,
        "cold_cache": cold,
        "warm_cache": warm,
        "bare_step": bare,
        "data_loader_images_per_second": loader,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", help=Case.parse.__doc__)
    parser.add_argument("--images", type=int, default=50_000, help="per epoch")
    parser.add_argument("--seconds", type=float, default=8, help="for timing the bare step")
    options = parser.parse_args()
    print(json.dumps(whole_run(options.case, options.images, options.seconds)))


if __name__ == "__main__":
    main()
