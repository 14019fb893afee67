"""Progress: a bar on a terminal, and plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from flaxcnn import console

SECONDS_BETWEEN_LINES = 20


@contextmanager
def showing(total: int) -> Iterator[Callable[[int, str], None]]:
    """Yield a function that takes the amount done and a line about it."""
    last_line = time.monotonic()

    def update(done: int, text: str) -> None:
        nonlocal last_line
        bar.update(task, completed=done, description=text)
        if bar.disable and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            console.say(f"{done / total:4.0%}  {text}")
            last_line = time.monotonic()

    bar = Progress(
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TextColumn("{task.description}", markup=False),
        console=console.progress,
        disable=not console.progress.is_terminal,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
    )
    task = bar.add_task("", total=total)
    # Not `with bar`: a disabled one would still print an empty line as it ends.
    with ExitStack() as stack:
        if not bar.disable:
            stack.enter_context(bar)
        yield update


@contextmanager
def counting(activity: str, total: int) -> Iterator[Callable[[int], None]]:
    with showing(total) as update:
        yield lambda done: update(done, f"{activity}: {done:,} of {total:,} images")
