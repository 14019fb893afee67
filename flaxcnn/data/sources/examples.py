"""Grain sources, or any sequences, of (image, label) pairs."""

import bisect
import itertools
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from flaxcnn.config import IN_MEMORY
from flaxcnn.data.listing import HELD_OUT_NAMES, Listing, digest
from flaxcnn.data.sources.arrays import number_labels, numbered_listing
from flaxcnn.errors import UserError, suggest
from flaxcnn.progress import track

PARTS = ("train", *HELD_OUT_NAMES)


@dataclass(frozen=True)
class Examples:
    """Images by number, counting through the sources in turn."""

    location: str
    sources: tuple[Any, ...]
    starts: tuple[int, ...]
    stamps: list[object]

    def example(self, row: int) -> tuple[bytes | np.ndarray, Any]:
        part = bisect.bisect_right(self.starts, row) - 1
        example = self.sources[part][int(row) - self.starts[part]]
        if isinstance(example, Mapping) and {"image", "label"} <= set(example):
            example = example["image"], example["label"]
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise UserError(
                f"A source gave a {type(example).__name__}. Each example must be a pair "
                "(image, label), or a dict with those two keys."
            )
        image, label = example
        if isinstance(image, Image.Image) and image.mode in ("P", "CMYK", "YCbCr", "1", "LA"):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        return image if isinstance(image, bytes) else np.ascontiguousarray(image), label

    def read(self, row: int) -> bytes | np.ndarray:
        return self.example(row)[0]

    def size(self, row: int) -> int:
        return 0

    def stamp(self, row: int) -> object:
        return self.stamps[row]


def list_examples(given: Mapping[str, Any], multilabel: bool) -> Listing:
    """Reads every example once, for its label and so that a change is noticed."""
    for key in given:
        if key not in (known := (*PARTS, "classes")):
            raise UserError(f"Beside sources, data has no key {key!r}. {suggest(str(key), known)}")
    parts = [part for part in PARTS if part in given][: 1 + ("train" in given)]
    for part in parts:
        if not (hasattr(given[part], "__len__") and hasattr(given[part], "__getitem__")):
            raise UserError(f"data[{part!r}] must have a length and take an index, as a list does.")
        if len(given[part]) == sys.maxsize:  # Grain's length for a data set that never ends.
            raise UserError(f"data[{part!r}] is endless. Remove .repeat(): training repeats it.")
        if not len(given[part]):
            raise UserError(f"data[{part!r}] is empty. Give it examples, or leave it out.")
    sources = tuple(given[part] for part in parts)
    starts = (0, *itertools.accumulate(map(len, sources)))
    examples = Examples(IN_MEMORY, sources, starts, [])
    labels, shapes = [], set()
    for row in track(range(starts[-1]), starts[-1], "Reading labels"):
        image, label = examples.example(row)
        form = None if isinstance(image, bytes) else (image.shape, image.dtype.str)
        shapes.add(form and (*form[0], 1)[:3])
        examples.stamps.append((form, digest(image)))
        labels.append(np.asarray(label))
    if len({label.shape for label in labels}) > 1 or labels[0].ndim > 1:
        raise UserError("The sources' labels differ in shape. Give a class, or a row of 0s and 1s.")
    by_part = {
        f"the labels of {part!r}": np.array(labels[start:end])
        for part, (start, end) in zip(parts, itertools.pairwise(starts), strict=True)
    }
    try:
        numbers, classes = number_labels(by_part, given.get("classes"), multilabel)
    except UserError as error:
        raise UserError(f"Cannot use {IN_MEMORY}: {error}") from None
    return numbered_listing(
        examples,
        dict(zip(parts, numbers, strict=True)),
        classes,
        shapes.pop() if len(shapes) == 1 else None,
        declares_classes="classes" in given or numbers[0].ndim == 2,
    )
