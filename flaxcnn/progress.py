"""Progress of work that proves slow: a bar on a terminal, and plain lines elsewhere."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from flaxcnn import console

T = TypeVar("T")

SECONDS_BEFORE_BAR = 1
SECONDS_BETWEEN_LINES = 15


@contextmanager
def showing(total: int) -> Iterator[Callable[[int, str], None]]:
    """Yield a function that takes the amount done and a line about it."""
    last_line = time.monotonic()

    def update(done: int, text: str) -> None:
        nonlocal last_line
        bar.update(task, completed=done, description=text)
        quiet = time.monotonic() - last_line
        if not console.progress.is_terminal:
            if quiet >= SECONDS_BETWEEN_LINES:
                console.say(f"{done / total:4.0%}  {text}")
                last_line = time.monotonic()
        elif quiet >= SECONDS_BEFORE_BAR and not bar.live.is_started:
            stack.enter_context(bar)

    bar = Progress(
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TextColumn("{task.description}", markup=False),
        console=console.progress,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
    )
    task = bar.add_task("", total=total)
    with ExitStack() as stack:
        yield update


@contextmanager
def counting(activity: str, total: int) -> Iterator[Callable[[int], None]]:
    with showing(total) as update:
        yield lambda done: update(done, f"{activity}: {done:,} of {total:,}")


def track(items: Iterable[T], total: int, activity: str) -> Iterator[T]:
    with counting(activity, total) as update:
        for done, item in enumerate(items, 1):
            yield item
            update(done)
