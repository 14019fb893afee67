"""What each kind of source reports about itself, before anything is decoded or split."""

import dataclasses
import hashlib
import math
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
        """Where the source lies, for messages and for clearing the cache."""

    def read(self, key: Any, /) -> Any:
        """Something that `read_image` takes. Raises `UnreadableImage`."""

    def size(self, key: Any, /) -> int:
        """The bytes that `read` would load, or 0 where they are known to be few."""

    def stamp(self, key: Any, /) -> object:
        """A cheap value that identifies the image, and changes whenever it does."""


@dataclass(frozen=True)
class Listing:
    originals: Originals
    classes: tuple[str, ...]
    # One entry per image. Keys are relative paths for files, and numbers otherwise.
    keys: np.ndarray
    # Class numbers, or rows of 0s and 1s where the source gives several labels to an image.
    labels: np.ndarray
    is_held_out: np.ndarray
    # The source's own held-out part, in words.
    held_out: str
    # (height, width, channels), where the source has only one.
    shape: tuple[int, int, int] | None = None
    # Whether the source states its classes, so that one may be without training images.
    declares_classes: bool = False
    skipped: tuple[Skipped, ...] = ()
    # Sentences about what was not used.
    notes: tuple[str, ...] = ()
    # A number for each image's patient or day, and the name of what they stand for.
    groups: np.ndarray | None = None
    grouped_by: str = ""
    # Why these groups would not keep their images together. It matters only to training.
    group_fault: str = ""
    # A benchmark, whose images and parts stay as they are.
    is_published: bool = False
    # Where keys are numbers, the first of the held-out part.
    first_held_out: float = math.inf

    @property
    def has_names(self) -> bool:
        return self.keys.dtype == object

    def name_of(self, row: int) -> str:
        if self.has_names:
            return self.keys[row]
        if self.keys[row] < self.first_held_out:
            return f"image {self.keys[row]}"
        return f"image {int(self.keys[row] - self.first_held_out)} of the {self.held_out}"

    def take(self, rows: np.ndarray) -> "Listing":
        return dataclasses.replace(
            self,
            keys=self.keys[rows],
            labels=self.labels[rows],
            is_held_out=self.is_held_out[rows],
            groups=None if self.groups is None else self.groups[rows],
        )

    def noting(self, *notes: str) -> "Listing":
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def with_label_rows(self) -> "Listing":
        if self.labels.ndim == 2:
            return self
        rows = self.labels[:, None] == np.arange(len(self.classes))
        return dataclasses.replace(self, labels=rows.view(np.uint8))

    def relabel(self, classes: tuple[str, ...]) -> "Listing":
        """Number the labels by `classes`. An image with one label that is not among them goes."""
        numbers = {composed(name): number for number, name in enumerate(classes)}
        table = np.array([numbers.get(composed(name), -1) for name in self.classes], np.int32)
        if self.labels.ndim == 2:
            rows = np.zeros((len(self.labels), len(classes)), np.uint8)
            rows[:, table[table >= 0]] = self.labels[:, table >= 0]
            return dataclasses.replace(self, classes=classes, labels=rows)
        labels = table[self.labels]
        return dataclasses.replace(self, classes=classes, labels=labels).take(labels >= 0)

    def classes_of(self, rows: np.ndarray | slice = slice(None)) -> tuple[str, ...]:
        """The classes that have an image among `rows`."""
        labels = self.labels[rows]
        present = np.flatnonzero(labels.any(axis=0)) if labels.ndim == 2 else np.unique(labels)
        return tuple(self.classes[label] for label in present)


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
