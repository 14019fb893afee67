"""What every source gives: uint8 images and their labels, by index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

NO_DIGESTS = np.zeros(0, np.uint64)
# The version of the rules by which a source is read. Runs and models record it, and keep theirs.
# Version 2 added the checks of layouts and labels, near-duplicates, and one pixel range per set.
# It also takes random resized crops from the original pictures.
RULES = 2


class UnreadableImage(Exception):
    """The reason reads well after the file's name and a colon."""

    @property
    def reason(self) -> str:
        return str(self)


class Images(Protocol):
    """An array, or something that reads images on demand and can be sent to a worker process."""

    @property
    def shape(self) -> tuple[int, ...]:
        """(images, height, width, channels)."""

    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray:
        """The uint8 images at a vector of indices."""


@dataclass(frozen=True)
class Framing:
    """How a picture of any size becomes the model's input. Training and prediction share it."""

    size: tuple[int, int]
    channels: int = 3
    resize: Literal["stretch", "pad", "crop"] = "stretch"
    crop_fraction: float = 1.0
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    # The values that become black and white in images of more than 8 bits. None is their type's.
    pixel_range: tuple[float, float] | None = None
    rules: int = RULES

    @property
    def stored_size(self) -> tuple[int, int]:
        """The size that a source gives. The crop to `size` happens on the device."""
        height, width = self.size
        return round(height / self.crop_fraction), round(width / self.crop_fraction)


@dataclass(frozen=True)
class Split:
    images: Images
    # One class number per image, or with several labels one row of 0s and 1s.
    labels: np.ndarray
    # Of the content, labels and order: not of where the data lies, or of the image size.
    fingerprint: str
    # Of each image's content, to tell whether a model has trained on it.
    digests: np.ndarray
    # Paths relative to the source, where the images are files.
    names: Sequence[str] | None = None
    # Images with one number stay on one side of any split. None groups identical images only.
    groups: np.ndarray | None = None
    # From a row to its file's name, or to its number in the source.
    name_of: Callable[[int], str] = str
    # With several labels per image, the classes that the source has no column for.
    undeclared: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Skipped:
    """A file that was left out."""

    path: str
    reason: str


class Copies(NamedTuple):
    """Which images are copies of which, as pairs of rows of shape (2, pairs)."""

    # Identifies the images and labels that were searched.
    of: int
    near: np.ndarray
    same: np.ndarray


class Kept(NamedTuple):
    """What a run that has begun keeps, so that no later release reads its data another way."""

    rules: int
    image_size: tuple[int, int]
    copies: Copies | None


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    framing: Framing
    train: Split
    test: Split
    # Where `test` came from, in words: "test set", "val/ folder", "20% split, seed 0".
    held_out: str
    skipped: tuple[Skipped, ...] = ()
    # Whether `test` is the source's own test part, on which nothing may be chosen.
    is_test_set: bool = False
    validation: Split | None = None
    copies: Copies | None = None
    # Sentences about what was not used, and why.
    notes: tuple[str, ...] = ()
    # Whether training crops the original pictures. Then no images are cached until it starts.
    crops_originals: bool = False
    # Options that can do nothing to these images, each with the reason.
    unused_options: tuple[tuple[str, str], ...] = ()
