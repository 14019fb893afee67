"""Sources that are arrays already: .npz files, their like in memory, and scikit-learn's digits."""

import importlib.util
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from flaxcnn.config import IN_MEMORY
from flaxcnn.data import cache
from flaxcnn.data.depth import as_uint8
from flaxcnn.data.in_memory import ArrayFile, Part, Pixels, Stack
from flaxcnn.data.listing import HELD_OUT_NAMES, Listing, composed, some_of
from flaxcnn.errors import UserError, suggest

# A larger array of images is unpacked into the cache and read from there as needed.
LARGEST_LOADED_BYTES = 2**28
_IMAGE_KEYS = ("x_{}", "{}_images", "{}_x", "images_{}", "{}_data", "{}_set_x")
_LABEL_KEYS = ("y_{}", "{}_labels", "{}_y", "labels_{}", "{}_targets", "{}_set_y")
# For a file that has no parts.
_BARE_KEYS = ("x", "images", "data"), ("y", "labels", "targets")
_CLASS_KEYS = ("classes", "class_names", "label_names")
_KNOWN_KEYS = (
    *(key.format(part) for part in ("train", *HELD_OUT_NAMES) for key in _IMAGE_KEYS + _LABEL_KEYS),
    *_BARE_KEYS[0],
    *_BARE_KEYS[1],
    *_CLASS_KEYS,
)


def list_arrays(
    location: str,
    parts: dict[str, tuple[np.ndarray, np.ndarray]],
    classes: Sequence[str],
) -> Listing:
    """A published set. `parts` maps "train" and perhaps "test" to images and their labels."""
    stack = Stack(location, tuple(Part(name, images) for name, (images, _) in parts.items()))
    labels = {name: labels for name, (_, labels) in parts.items()}
    pixels = Pixels(location, stack)
    return numbered_listing(pixels, labels, classes, stack.shape[1:], is_published=True)


def numbered_listing(
    originals: Any,
    labels: Mapping[str, np.ndarray],
    classes: Sequence[str],
    shape: Any,
    *,
    declares_classes: bool = True,
    is_published: bool = False,
) -> Listing:
    """For images that are numbered through "train" and then at most one other part."""
    joined = np.concatenate(list(labels.values()))
    held_out = next((name for name in labels if name != "train"), "test")
    return Listing(
        originals,
        tuple(map(composed, classes)),
        np.arange(len(joined)),
        joined.astype(np.int32 if joined.ndim == 1 else np.uint8),
        np.repeat([name != "train" for name in labels], [len(y) for y in labels.values()]),
        "test set" if held_out.startswith("test") else "validation set",
        shape=shape,
        declares_classes=declares_classes,
        is_published=is_published,
        first_held_out=len(labels.get("train", ())),
    )


def list_digits() -> Listing:
    # Importing scikit-learn to call load_digits would add a second to every start.
    spec = importlib.util.find_spec("sklearn")
    assert spec and spec.origin
    table = np.loadtxt(Path(spec.origin).parent / "datasets/data/digits.csv.gz", delimiter=",")
    images = as_uint8(table[:, :-1].reshape(-1, 8, 8, 1) / 16)
    return list_arrays("digits", {"train": (images, table[:, -1])}, list("0123456789"))


def list_npz(path: Path, multilabel: bool) -> Listing:
    try:
        arrays, keys = _read(path)
        listing = _list(str(path.resolve()), arrays, multilabel)
    except UserError as error:
        raise UserError(f"Cannot use {path}: {error}") from None
    unknown = some_of(_unknown(keys), 6)
    return listing.noting(f"Not using {unknown} in {path.name}.") if unknown else listing


def list_mapping(arrays: Mapping[str, Any], multilabel: bool) -> Listing:
    """Arrays under the keys of an .npz."""
    try:
        _keys(arrays)
        for key in _unknown(arrays):
            usual = [f"{axis}_{part}" for part in ("train", "val", "test") for axis in "xy"]
            raise UserError(f"the key {key!r} is unknown. {suggest(key, [*usual, 'classes'])}")
        return _list(IN_MEMORY, {key: _array(key, arrays[key]) for key in arrays}, multilabel)
    except UserError as error:
        raise UserError(f"Cannot use {IN_MEMORY}: {error}") from None


def number_labels(
    given: Mapping[str, np.ndarray], names: Any, multilabel: bool
) -> tuple[list[np.ndarray], list[str]]:
    """Each array of labels as class numbers or 0/1 rows, and the classes' names."""
    labels = [_labels(key, array, multilabel) for key, array in given.items()]
    widths = {key: y.shape[1] for key, y in given.items() if y.ndim == 2 and y.shape[1] > 1}
    if widths and names is not None:
        widths["classes"] = np.size(names)
    # Encoded apart, a part that lacks a class has its later columns shifted.
    if len(set(widths.values())) > 1 or len({array.ndim for array in labels}) > 1:
        counts = ", ".join(f"{width} in {key}" for key, width in widths.items())
        raise UserError(f"the number of classes differs: {counts}. Give each class one column.")
    classes = None if names is None else _text(np.asarray(names))
    if classes and len(set(classes)) < len(classes):
        raise UserError("classes repeats a name. Give each class its own.")
    if labels[0].ndim == 2:
        return labels, classes or _text(np.arange(labels[0].shape[1]))
    numbers, classes = _number(np.concatenate(labels), classes)
    return np.split(numbers, np.cumsum([len(array) for array in labels[:-1]], dtype=int)), classes


def _list(location: str, arrays: Mapping[str, Any], multilabel: bool) -> Listing:
    keys, classes_key = _keys(arrays)
    images = [_images(x, arrays[x]) for x, _ in keys.values()]
    for part, (_, y) in zip(images, keys.values(), strict=True):
        if arrays[y].shape[:1] != part.shape[:1] or arrays[y].ndim > 2:
            raise UserError(
                f"{y} has shape {arrays[y].shape}. Save one label per image: {part.shape[0]:,}."
            )
    if len({part.shape[1:] for part in images}) > 1:
        shapes = " and ".join(f"{part.key} is {part.shape[1:]}" for part in images)
        raise UserError(f"each image of {shapes}. Save them at one size.")
    names = arrays[classes_key] if classes_key else None
    labels, classes = number_labels({y: arrays[y] for _, y in keys.values()}, names, multilabel)
    stack = Stack(location, tuple(images))
    return numbered_listing(
        Pixels(location, stack),
        dict(zip(keys, labels, strict=True)),
        classes,
        stack.shape[1:],
        declares_classes=names is not None or labels[0].ndim == 2,
    )


def _unknown(keys: Collection[str]) -> list[str]:
    return [str(key) for key in keys if str(key).lower() not in _KNOWN_KEYS]


def _keys(given: Collection[str]) -> tuple[dict[str, tuple[str, str]], str | None]:
    """The keys of the images and labels of each part that is needed, and of the classes."""
    by_lower = {str(key).lower(): key for key in given}

    def first(names: Collection[str], part: str = "") -> Any:
        return next((by_lower[n.format(part)] for n in names if n.format(part) in by_lower), None)

    found = {
        part: (first(_IMAGE_KEYS, part), first(_LABEL_KEYS, part))
        for part in ("train", *HELD_OUT_NAMES)
    }
    if not any(found["train"]):
        found["train"] = first(_BARE_KEYS[0]), first(_BARE_KEYS[1])
    held_out = [part for part in HELD_OUT_NAMES if any(found[part])][:1]
    parts = (["train"] if found["train"][0] or not held_out else []) + held_out
    missing = [
        f"{axis}_{part}"
        for part in parts
        for axis, key in zip("xy", found[part], strict=True)
        if not key
    ]
    if missing:
        raise UserError(
            f"it has no {' or '.join(missing)}, only {some_of(given, 6) or 'nothing'}. "
            "Save x_train and y_train, and optionally x_test, y_test and classes."
        )
    return {part: found[part] for part in parts}, first(_CLASS_KEYS)


def _read(path: Path) -> tuple[dict[str, Any], list[str]]:
    """The arrays that are needed, and the keys of all."""
    try:
        with path.open("rb") as stream, NpzFile(stream, allow_pickle=False) as file:
            keys, classes_key = _keys(file.files)
            small = [*(y for _, y in keys.values()), *filter(None, [classes_key])]
            arrays = {key: np.asarray(file[key]) for key in small}
            arrays |= {x: _large_array(path, file, x) for x, _ in keys.values()}
            return arrays, file.files
    except (UserError, MemoryError):
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own.
        if "allow_pickle" in str(error) or "Python objects" in str(error):
            raise UserError(
                "it holds Python objects, which are unsafe to load. Save images as one uint8 "
                "array, and names with dtype=str."
            ) from None
        raise UserError(f"it is damaged or not an .npz ({error}). Make it again.") from None


def _large_array(path: Path, file: Any, key: str) -> Any:
    member = file.zip.getinfo(f"{key}.npy")
    if member.file_size <= LARGEST_LOADED_BYTES:
        return file[key]

    def unpack(folder: Path) -> None:
        with file.zip.open(member) as packed, (folder / "array.npy").open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked, 2**20)

    content = key, cache.file_state(path)
    location = str(path.resolve())
    entry = cache.entry(content, unpack, location=location, purpose=key, size=member.file_size)
    return ArrayFile(entry.folder / "array.npy", entry)


def _array(key: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise UserError(
            f"the items of {key} differ in shape. Give images of several sizes as a source of "
            "(image, label) pairs under the key 'train'."
        ) from None
    # Names from pandas come as objects.
    return np.array(array.tolist()) if array.dtype == object and array.ndim == 1 else array


def _images(key: str, stored: Any) -> Part:
    part = Part(key, stored)
    if len(part.shape) != 4 or part.shape[3] not in (1, 3, 4) or not all(part.shape):
        raise UserError(
            f"{key} has shape {stored.shape}. Save one or more images as (images, height, width), "
            "or with a last axis of 1, 3 or 4 channels."
        )
    return part


def _labels(key: str, labels: np.ndarray, multilabel: bool) -> np.ndarray:
    """One whole number or name per image, or with `multilabel` perhaps a row."""
    if labels.size == len(labels):
        labels = labels.reshape(-1)
    elif labels.dtype.kind in "biuf" and np.isin(labels, (0, 1)).all() and labels.size:
        if multilabel:
            return labels.astype(np.uint8)
        if (labels.sum(axis=1) != 1).any():
            raise UserError(
                f"{key} gives some images no class or several. Give each exactly one, or set "
                "task=multilabel."
            )
        labels = labels.argmax(axis=1)
    if labels.ndim == 1 and labels.dtype.kind in "SU":
        return np.array(_text(labels))
    is_number = labels.ndim == 1 and labels.dtype.kind in "biuf" and np.isfinite(labels).all()
    if not is_number or (labels != labels.astype(np.int64)).any():
        raise UserError(f"{key} does not hold classes. Save whole numbers, names or one-hot rows.")
    return labels.astype(np.int64)


def _number(labels: np.ndarray, classes: list[str] | None) -> tuple[np.ndarray, list[str]]:
    """Labels from 0 up, and the name of each. Beside named classes, -1 stays: it is no label."""
    values, numbers = np.unique(labels, return_inverse=True)
    if classes is None:
        return numbers, _text(values)
    known = classes if labels.dtype.kind == "U" else range(len(classes))
    table: dict[object, int] = {-1: -1} | {value: number for number, value in enumerate(known)}
    if unknown := [value for value in values.tolist() if value not in table]:
        raise UserError(
            f"label {unknown[0]!r} is not one of the {len(classes)} in classes. Number labels "
            "from 0, and name every class."
        )
    return np.array([table[value] for value in values.tolist()])[numbers], classes


def _text(values: np.ndarray) -> list[str]:
    return [
        composed(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
        for value in values.ravel().tolist()
    ]
