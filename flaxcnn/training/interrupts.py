"""When to checkpoint and when to stop: signals, the time limit and the checkpoint interval."""

import signal
import threading
import time
from typing import Any

from flaxcnn.runtime import cluster
from flaxcnn.training.job import Job


class Stop(Exception):
    """Raised at the same point in every process."""


class Interrupts:
    def __init__(self, job: Job, started: float) -> None:
        self.signal: int | None = None
        self._earlier_handlers: dict[int, Any] = {}
        self._train = job.config.train
        self._ballot = cluster.Ballot(job.devices)
        self._started = started
        self._owes_save = False
        self._last_save = time.monotonic()

    def __enter__(self) -> "Interrupts":
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def catch_signals(self) -> None:
        """From now on there is work to lose, so SIGTERM and Ctrl-C only ask for a stop."""
        if not self._earlier_handlers and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._earlier_handlers[number] = signal.signal(number, self._request_stop)

    def _request_stop(self, number: int, _: Any) -> None:
        if self.signal == number == signal.SIGINT:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self.signal = number

    def after_steps(self, may_time_out: bool) -> bool:
        """Raise `Stop` if the run should stop; otherwise say whether a checkpoint is due."""
        now = time.monotonic()
        limit = self._train.time_limit
        out_of_time = may_time_out and limit is not None and now - self._started >= limit
        is_due = now - self._last_save >= self._train.checkpoint_seconds
        self._vote(self.signal is not None or out_of_time, is_due)
        save, self._owes_save = self._owes_save, False
        if save or is_due:
            self._last_save = now
        return save

    def during_pass(self) -> None:
        """Only a signal ends an evaluation: with a short time limit, none would ever finish."""
        self._vote(self.signal is not None, False)

    def _vote(self, stop: bool, save: bool) -> None:
        """In a cluster the answer is to the previous vote, so a save may be agreed mid-pass."""
        stop, save = self._ballot.vote(stop, save and cluster.is_leader())
        self._owes_save |= save
        if stop:
            raise Stop

    def pass_on_signal(self) -> None:
        """Once all is saved, let the signal have its usual effect on the caller."""
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal is not None:
            raise SystemExit(128 + self.signal)
