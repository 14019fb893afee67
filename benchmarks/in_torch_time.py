"""Time a command by how many images PyTorch trains ResNet-18 on meanwhile, on the same CPU.

python -m benchmarks.in_torch_time train --config cifar100_fast
"""

import json
import os
import statistics
import sys
import tempfile

import psutil

from benchmarks.contenders import Case, torch_work
from benchmarks.turns import pauses
from flaxcnn.studies.timing import rate

TURN_SECONDS, LAP_SECONDS = 45, 2


def main(arguments: list[str]) -> None:
    work = torch_work(Case.parse("resnet18:32:128"), "training", compiled=False)
    rate(work, 2 * LAP_SECONDS)
    seconds, rates = 0.0, []
    with tempfile.TemporaryDirectory() as empty_cache:
        process = psutil.Popen(
            [sys.executable, "-m", "flaxcnn.main", *arguments],
            env=os.environ | {"FLAXCNN_CACHE": empty_cache},
            stdout=sys.stderr,
        )
        for turn in pauses(process, TURN_SECONDS):
            seconds += turn
            rates.append(rate(work, LAP_SECONDS))
    images = seconds * statistics.mean(rates)
    print(json.dumps({"seconds": seconds, "torch_images": images, "torch_rates": rates}))


if __name__ == "__main__":
    main(sys.argv[1:])
