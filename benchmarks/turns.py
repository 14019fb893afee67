"""A shared machine's speed drifts, so a long command is paused at intervals to time its peer."""

import time
from collections.abc import Iterator
from contextlib import suppress

import psutil


def pauses(process: psutil.Popen, turn_seconds: float | None) -> Iterator[float]:
    """Yield the seconds of each turn, with `process` paused or, the last time, ended."""
    status = None
    while status is None:
        started = time.monotonic()
        process.resume()
        with suppress(psutil.TimeoutExpired):
            status = process.wait(turn_seconds)
        if status is None:
            process.suspend()
        elif status:
            raise RuntimeError(f"flaxcnn ended with status {status}.")
        yield time.monotonic() - started
