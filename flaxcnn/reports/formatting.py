"""Numbers and names as text, the same in the terminal and in HTML."""

import math
import re
from collections.abc import Mapping
from typing import Any

from flaxcnn.tasks.task import Measure

MISSING = "-"


def number(value: float | None, spec: str = ",.0f") -> str:
    return format(value, spec) if value is not None and math.isfinite(value) else MISSING


def percent(value: float | None) -> str:
    return number(value, ".2%")


def score(value: float | None) -> str:
    return number(value, ".3f")


def measured(value: float | None, measure: Measure) -> str:
    return percent(value) if measure.is_percent else score(value)


def heading(title: str) -> str:
    """With a capital, unless it is an abbreviation such as mAP."""
    return title if title[1:2].isupper() else title[:1].upper() + title[1:]


def magnitude(value: float | None) -> str:
    """A large count to three figures, such as 11.2 M."""
    if value is None:
        return MISSING
    value = float(f"{value:.3g}")  # Round first, so that 999,999 becomes 1 M.
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= size:
            return f"{value / size:g} {unit}"
    return f"{value:g}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def image_size(size: list[int]) -> str:
    return f"{size[0]}x{size[1]}"


def epoch_choice(scores: Mapping[str, Any]) -> str | None:
    """Which epoch a summary's scores are from, if the run chose it."""
    kept, epochs = scores.get("kept_epoch"), scores.get("epochs")
    if scores.get("chosen_on_scored_images"):
        return (
            f"The scores are from epoch {kept} of {epochs}. The same held-out images chose that "
            "epoch or an earlier run's, so expect slightly lower scores on new images."
        )
    if kept and kept != epochs:
        return (
            f"The scores are from epoch {kept} of {epochs}, the best on separate validation images."
        )
    return None


def printable(text: str) -> str:
    """Spell out control characters and undecodable bytes, which file names may hold."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)
