"""What each kind of source reports about itself, before anything is decoded or split."""

import dataclasses
import hashlib
import unicodedata
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from flaxcnn.data.dataset import Skipped

# In order of preference: a validation set leaves the test set unseen.
HELD_OUT_NAMES = ("val", "valid", "validation", "test", "testing")


class Originals(Protocol):
    """Images as the source holds them, by key. Any thread may read."""

    @property
    def location(self) -> str:
        """Tells this source from others in the cache."""

    def read(self, key: Any, /) -> Any:
        """Something that `read_image` takes. Raises `UnreadableImage`."""

    def stamp(self, key: Any, /) -> object:
        """A cheap value that changes whenever the image does."""


@dataclass(frozen=True)
class Listing:
    originals: Originals
    classes: tuple[str, ...]
    # One entry per image. Keys are relative paths for files, and numbers otherwise.
    keys: np.ndarray
    labels: np.ndarray
    is_held_out: np.ndarray
    # The source's own held-out part, in words.
    held_out: str
    # (height, width, channels), where the source has only one.
    shape: tuple[int, int, int] | None = None
    # Whether the source states its classes, so that one may be without training images.
    declares_classes: bool = False
    skipped: tuple[Skipped, ...] = ()

    @property
    def has_names(self) -> bool:
        return self.keys.dtype == object

    def take(self, rows: np.ndarray) -> "Listing":
        return dataclasses.replace(
            self, keys=self.keys[rows], labels=self.labels[rows], is_held_out=self.is_held_out[rows]
        )

    def relabel(self, classes: tuple[str, ...]) -> "Listing":
        """Number the labels by `classes`, leaving out the images of any other class."""
        numbers = {composed(name): number for number, name in enumerate(classes)}
        table = np.array([numbers.get(composed(name), -1) for name in self.classes], np.int32)
        labels = table[self.labels]
        return dataclasses.replace(self, classes=classes, labels=labels).take(labels >= 0)

    def classes_of(self, rows: np.ndarray | slice = slice(None)) -> tuple[str, ...]:
        """The classes that have an image among `rows`."""
        return tuple(self.classes[label] for label in np.unique(self.labels[rows]))


def composed(name: str) -> str:
    """One spelling for an accented name: macOS stores the accent as a character of its own."""
    return unicodedata.normalize("NFC", name)


def digest(content: Any) -> int:
    """64 bits that identify some bytes or a contiguous array."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def name_for(value: object) -> str:
    """A file name that identifies a value built from numbers, text and bytes."""
    return f"{digest(ascii(value).encode()):016x}"


def some_of(names: Any, most: int = 3) -> str:
    """Names for a message."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more
