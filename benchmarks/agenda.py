"""Run commands in order within a time budget, and carry on from their results the next time."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flaxcnn import files


def work_through(commands: Mapping[str, list[str]], output: Path, seconds: float) -> list[str]:
    """Add each command's last line, a JSON object, to `output`. Returns the names still to do.

    One that fails, or outlasts a whole budget, is recorded with an "error" and goes to the back.
    """
    deadline = time.monotonic() + seconds
    lines = output.read_text().splitlines() if output.exists() else []
    results = [json.loads(line) for line in lines]

    def remaining() -> list[str]:
        turn = {result["name"]: number for number, result in enumerate(results)}
        left = [name for name in commands if name not in turn or "error" in results[turn[name]]]
        return sorted(left, key=lambda name: turn.get(name, -1))

    for earlier, name in enumerate(remaining()):
        try:
            result = _result(commands[name], deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            if earlier:
                break
            result = {"error": f"not done in {seconds:g} s"}
        results.append({"name": name, **result})
        print(json.dumps(results[-1]), flush=True)
        files.write_text(output, "".join(json.dumps(each) + "\n" for each in results))
    return remaining()


def _result(command: list[str], seconds: float) -> dict[str, Any]:
    # In a group of its own, so that no process that it started stays behind on the card.
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            printed = process.communicate(timeout=seconds)[0]
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        return {"error": f"exit status {process.returncode}"}
    try:
        return json.loads(printed.strip().rpartition(b"\n")[2])
    except ValueError:
        return {"error": "its last line is not a result"}
