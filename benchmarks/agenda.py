"""Run commands in order within a time budget, and carry on from their results the next time."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def work_through(commands: Mapping[str, list[str]], output: Path, seconds: float) -> list[str]:
    """Add each command's last line, a JSON object, to `output`. Returns the names still to do.

    A command that fails is recorded with an "error", and is tried again after the untried ones.
    """
    deadline = time.monotonic() + seconds
    lines = output.read_text().splitlines() if output.exists() else []
    latest = {result["name"]: result for result in map(json.loads, lines)}

    def remaining() -> list[str]:
        untried = [name for name in commands if name not in latest]
        return untried + [name for name in commands if "error" in latest.get(name, {})]

    for name in remaining():
        try:
            latest[name] = {"name": name, **_result(commands[name], deadline - time.monotonic())}
        except subprocess.TimeoutExpired:
            break
        with output.open("a") as file:
            for stream in (file, sys.stdout):
                print(json.dumps(latest[name]), file=stream, flush=True)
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
    return json.loads(printed.splitlines()[-1])
