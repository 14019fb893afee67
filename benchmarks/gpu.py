"""Check and time every candidate GPU setting, then race PyTorch, within a time budget.

    python -m benchmarks.gpu results.jsonl

Each result is written as soon as it is known. Run it again with the same file to do what is left.
On a CPU, `--rehearse` goes through the same motions at a tiny size.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.contenders import Case, flaxcnn_work
from benchmarks.forms import check_forms
from benchmarks.race import race
from benchmarks.versus import PHOTOS, STUDY, versus
from benchmarks.whole_run import whole_run
from flaxcnn.ops.lowering import ACCELERATOR

TINY = "baseline:8:8"


def _toggled(form: str) -> dict[str, Any]:
    return {"runtime.forms": sorted(ACCELERATOR ^ {form})}


# Each is timed beside the defaults, on a model where it could matter.
CANDIDATES: dict[str, dict[str, dict[str, Any]]] = {
    "resnet18:32:128": {
        "cuda_graphs": {"runtime.cuda_graphs": True},
        "one_step_per_dispatch": {"runtime.steps_per_dispatch": 1},
        "padded_channels": _toggled("padded_channels"),
        "fused_norm": _toggled("fused_norm"),
    },
    "baseline:32:128": {"shifted_pool": _toggled("shifted_pool")},
    "mobilenet_v2:224:32": {"shifted_depthwise": _toggled("shifted_depthwise")},
}


def _candidates(case: str, settings: dict[str, dict[str, Any]], seconds: float) -> dict[str, Any]:
    settings = {"defaults": {}} | settings
    contenders = {
        name: partial(flaxcnn_work, Case.parse(case), "training", overrides)
        for name, overrides in settings.items()
    }
    results = race(contenders, rounds=3, seconds=seconds, hurry=True)
    return {name: result | {"settings": settings[name]} for name, result in results.items()}


def _tasks(rehearse: bool) -> dict[str, Callable[[], dict[str, Any]]]:
    """Most valuable first."""
    seconds = 0.05 if rehearse else 0.4
    tasks: dict[str, Callable[[], dict[str, Any]]] = {"forms": check_forms}
    for case, settings in CANDIDATES.items():
        tasks[f"settings {case}"] = partial(
            _candidates, TINY if rehearse else case, settings, seconds
        )
    cases = [TINY] if rehearse else [*STUDY, *PHOTOS]
    peers = ["torch_eager", "torch_compiled"]
    tasks["versus"] = lambda: {"cases": list(versus(cases, "training", peers, 3, seconds, True))}
    whole = (TINY, 128) if rehearse else ("resnet18:32:128", 50_000)
    return tasks | {"whole run": partial(whole_run, *whole)}


def _in_own_process(task: str, rehearse: bool, seconds: float) -> dict[str, Any] | None:
    """None if time ran out. A crash in one task must not end the others."""
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu",
        "-",
        "--task",
        task,
        *["--rehearse"] * rehearse,
    ]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    try:
        output = process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        return {"error": f"exit status {process.returncode}"}
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--task", help="do only this one, and print its result")
    options = parser.parse_args()
    tasks = _tasks(options.rehearse)
    if options.task:
        print(json.dumps(tasks[options.task]()))
        return
    deadline = time.monotonic() + 60 * options.minutes
    lines = options.output.read_text().splitlines() if options.output.exists() else []
    done = {json.loads(line)["name"] for line in lines}
    for name in (name for name in tasks if name not in done):
        result = _in_own_process(name, options.rehearse, deadline - time.monotonic())
        if result is None:
            print(f"Out of time at {name!r}. Run the same command to carry on.", file=sys.stderr)
            return
        line = json.dumps({"name": name, **result})
        print(line, flush=True)
        with options.output.open("a") as file:
            print(line, file=file)


if __name__ == "__main__":
    main()
