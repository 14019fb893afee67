"""Telling the user and the run folder how training goes."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import jax

from flaxcnn.inference.scoring import Evaluation
from flaxcnn.progress import showing
from flaxcnn.reports import screen
from flaxcnn.reports.formatting import duration
from flaxcnn.reports.tensorboard import Events
from flaxcnn.runs import Run
from flaxcnn.runtime import cluster
from flaxcnn.training.checkpoints import Progress
from flaxcnn.training.job import Job
from flaxcnn.training.results import refresh_report
from flaxcnn.training.state import TrainState

# Drawing the report takes about half a second.
SECONDS_BETWEEN_REPORTS = 60
FIRST_PROFILED, PROFILED_DISPATCHES = 2, 5


class Journal:
    def __init__(self, job: Job, run: Run, progress: Progress, started: float) -> None:
        self.progress = progress
        self._job, self._run = job, run
        self._wall_origin = started - progress.wall_seconds
        self._last_report = -math.inf
        self._show: Callable[[int, str], None] = lambda done, text: None
        self._events: Events | None = None
        self._profile = ExitStack()
        self._dispatches = 0
        self._epoch_start = dataclasses.replace(progress)
        self._mark = time.monotonic()
        self._seconds_between_epochs = 0.0

    def progress_now(self) -> Progress:
        wall_seconds = round(time.monotonic() - self._wall_origin, 3)
        return dataclasses.replace(self.progress, wall_seconds=wall_seconds)

    @contextmanager
    def open(self) -> Iterator[None]:
        with ExitStack() as stack, self._profile:
            if cluster.is_leader():
                self._run.write_history(self.progress.history)
                if self._job.config.runtime.tensorboard:
                    self._events = stack.enter_context(closing(Events(self._run)))
                    self._events.catch_up(self.progress.history)
                self._show = stack.enter_context(showing(self._job.total_steps))
            self._mark = time.monotonic()
            yield

    def count_step_time(self, compile_seconds: float = 0.0) -> None:
        now = time.monotonic()
        self.progress.step_seconds += now - self._mark - compile_seconds
        self._mark = now

    def after_steps(self, steps: range, compile_seconds: float) -> None:
        progress = self.progress
        progress.step = steps.stop
        self.count_step_time(compile_seconds)
        self._dispatches += 1
        if self._job.config.runtime.profile and self._dispatches == FIRST_PROFILED:
            self._profile.enter_context(jax.profiler.trace(self._run.path / "profile"))
        if self._dispatches == FIRST_PROFILED + PROFILED_DISPATCHES:
            self._profile.close()
        epoch, epochs = len(progress.history) + 1, self._job.config.train.epochs
        rate = progress.images_per_second(self._job.order.batch_size)
        left = duration(self._seconds_left())
        self._show(steps.stop, f"epoch {epoch}/{epochs}  {rate:,.0f} images/s  {left} left")

    def end_epoch(self, state: TrainState, evaluation: Evaluation | None) -> None:
        progress = self.progress
        row: dict[str, Any] = {"epoch": len(progress.history) + 1, "step": progress.step}
        row["learning_rate"] = float(state.learning_rate)
        row |= {f"train_{name}": value for name, value in state.metrics.means().items()}
        if evaluation:
            scores = evaluation.scores()
            row |= {f"test_{name}": scores[name] for name in ("loss", "top1", "top5", "macro_f1")}
        row["images_per_second"] = progress.images_per_second(
            self._job.order.batch_size, since=self._epoch_start
        )
        row["wall_seconds"] = self.progress_now().wall_seconds
        progress.history.append(row)
        if cluster.is_leader():
            self._publish(evaluation)
            screen.show_epoch(row, self._job.config.train.epochs, self._seconds_left())
        self._epoch_start = dataclasses.replace(progress)
        self._seconds_between_epochs = time.monotonic() - self._mark
        self._mark = time.monotonic()

    def _publish(self, evaluation: Evaluation | None) -> None:
        self._run.write_history(self.progress.history)
        if evaluation:
            self._run.write_arrays("predictions", evaluation.predictions())
        if self._events:
            self._events.catch_up(self.progress.history)
        is_last = self.progress.step == self._job.total_steps
        if time.monotonic() - self._last_report > SECONDS_BETWEEN_REPORTS and not is_last:
            refresh_report(self._run, running=True)
            self._last_report = time.monotonic()

    def _seconds_left(self) -> float:
        """For the whole run, evaluations included."""
        progress = self.progress
        steps = self._job.total_steps - progress.step
        epochs = self._job.config.train.epochs - len(progress.history)
        return steps * progress.step_seconds / progress.step + epochs * self._seconds_between_epochs
