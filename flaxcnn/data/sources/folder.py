"""Photos whose folders or file names give their classes and the held-out part."""

import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from flaxcnn.data.dataset import Skipped
from flaxcnn.data.listing import HELD_OUT_NAMES, Listing, composed, some_of
from flaxcnn.data.sources import layout, roles
from flaxcnn.data.sources.layout import Entries, Folders, Layout, descend, has_classes
from flaxcnn.data.walk import Files
from flaxcnn.errors import UserError

_TRAIN_NAMES = ("train", "training")


def list_folders(
    files: Files, names: list[str], path: Path, known_classes: Collection[str], judge: Layout | None
) -> Listing:
    """`known_classes` tells a lone class with subfolders from a wrapper around classes.

    Without a `judge`, as under version 1 of the rules, any folder can be a class.
    """
    if not names:
        raise UserError(f"{path} holds no images. {layout.EXPECTED}")
    names = judge.without_masks(names) if judge else names
    folders, loose = descend([(name, name) for name in names])
    while len(folders := _tidied(folders, judge)) == 1:
        [(name, entries)] = folders.items()
        if name in known_classes or name.casefold() in _TRAIN_NAMES or not has_classes(entries):
            break
        folders, more = descend(entries)
        loose += more

    folders = {name: _unwrapped(name, entries) for name, entries in folders.items()}
    (train, held_out), notes = _parts(folders, judge), []
    if train and judge and not held_out and judge.is_class(train, folders):
        train = ""
    if train:
        if unused := [f"{name}/" for name in folders if name not in (train, held_out)]:
            notes.append(f"Not using {some_of(unused)} in {path}.")
        parts = [_classes(folders.get(name, []), judge) for name in (train, held_out)]
    elif held_out:
        others = {name: folders[name] for name in folders if name.casefold() not in HELD_OUT_NAMES}
        parts = [(others, []), _classes(folders[held_out], judge)]
    elif all(name.casefold() in _TRAIN_NAMES + HELD_OUT_NAMES for name in folders):
        raise UserError(
            f"{path} holds images ({some_of(names, 2)}) but no class folders. "
            f"{layout.advice(names)}"
        )
    else:
        parts = [(folders, [])]
    if judge:
        judge.refuse_false_classes(parts[0][0])

    rows = [
        (name, label, part)
        for part, (by_class, _) in enumerate(parts)
        for label in sorted(by_class)
        for name, _ in by_class[label]
    ]
    loose += [name for _, more in parts for name in more]
    skipped = [Skipped(name, "not in a class folder") for name in loose]
    notes = [*judge.notes, *notes] if judge else notes
    return _listing(files, rows, f"{held_out}/ folder", skipped, notes)


def list_by_pattern(files: Files, names: list[str], judge: Layout, pattern: str) -> Listing:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UserError(f"data.label_pattern is not a regular expression: {error}.") from None
    if not expression.groups:
        raise UserError(r"data.label_pattern needs a group around the label, as in '^(\w+)\.'.")
    names = judge.without_masks(names)
    matches = ((name, expression.search(posixpath.basename(name))) for name in names)
    labels = {name: composed(match[1]) for name, match in matches if match and match[1]}
    if not labels:
        raise UserError(
            f"data.label_pattern matches no file's name in {judge.path}, such as "
            f"{some_of(map(posixpath.basename, names), 2) or 'none'}. Change the pattern."
        )
    part_of = {name: roles.part_of_path(name) or "train" for name in names}
    sizes, matched = Counter(part_of.values()), Counter(part_of[name] for name in labels)
    trained = {label for name, label in labels.items() if part_of[name] == "train"}
    # A pattern may also match names that hold no label, as it does 17.jpg.
    known = Counter(
        part_of[name] for name, label in labels.items() if label in trained or not trained
    )
    held_out = next((part for part in ("val", "test") if 2 * known[part] > sizes[part]), "")
    used = ("train", held_out)
    rows = [
        (name, label, used.index(part_of[name]))
        for name, label in labels.items()
        if part_of[name] in used
    ]
    skipped = [
        Skipped(name, "data.label_pattern does not match its name")
        for name in names
        if part_of[name] in used and name not in labels
    ]
    notes = [f"Not using the {sizes[part]:,} {part} images." for part in sizes if part not in used]
    if 2 * matched["train"] < sizes["train"]:
        raise UserError(
            f"data.label_pattern misses most files in {judge.path}, such as "
            f"{some_of(file.path for file in skipped)}. Change the pattern, or name a subfolder."
        )
    rows.sort(key=lambda row: (row[2], row[1]))
    return _listing(files, rows, f"{held_out} folder", skipped, judge.notes + notes)


def _listing(
    files: Files,
    rows: Sequence[tuple[str, str, int]],
    held_out: str,
    skipped: Iterable[Skipped],
    notes: Iterable[str],
) -> Listing:
    """Each row has an image's name, its class, and 1 if it is held out."""
    classes = tuple(sorted({label for _, label, _ in rows}))
    numbers = {name: number for number, name in enumerate(classes)}
    return Listing(
        files,
        classes,
        np.array([name for name, _, _ in rows], object),
        np.array([numbers[label] for _, label, _ in rows], np.int32),
        np.array([part for _, _, part in rows], bool),
        held_out,
        skipped=tuple(skipped),
        notes=tuple(notes),
    )


def _tidied(folders: Folders, judge: Layout | None) -> Folders:
    return judge.parts_first(judge.sifted(folders)) if judge else folders


def _classes(entries: Entries, judge: Layout | None) -> tuple[Folders, list[str]]:
    """The class folders of one part, which may lie within a folder such as images/."""
    folders, loose = descend(entries)
    while judge and len(folders := judge.sifted(folders)) == 1:
        [(name, entries)] = folders.items()
        if not roles.has_role(name) or name in judge.insisted or not has_classes(entries):
            break
        folders, more = descend(entries)
        loose += more
    return folders, loose


def _unwrapped(name: str, entries: Entries) -> Entries:
    """Unzipping train.zip often gives train/train/."""
    if [inner.casefold() for inner in descend(entries)[0]] != [name.casefold()]:
        return entries
    return [(path, rest.split("/", 1)[-1]) for path, rest in entries]


def _parts(folders: Folders, judge: Layout | None) -> tuple[str, str]:
    """The training and held-out folders, each "" if absent. A train/ of photos is a class."""
    labelled = {name.casefold(): name for name, entries in folders.items() if has_classes(entries)}
    train, held_out = (
        next((labelled[name] for name in names if name in labelled), "")
        for names in (_TRAIN_NAMES, HELD_OUT_NAMES)
    )
    if not train:
        train, held_out = _paired(labelled, folders) or ("", held_out)
    if judge:
        by_part = {roles.part_named(name): name for name in labelled.values()}
        train = train or by_part.get("train", "")
        if train and not held_out:
            held_out = by_part.get("val") or by_part.get("test", "")
    return train, held_out


def _paired(labelled: dict[str, str], folders: Iterable[str]) -> tuple[str, str] | None:
    """Names that differ only by the part, like seg_train and seg_test. Alone, one is a class."""
    words = list(itertools.product((*HELD_OUT_NAMES, "eval"), _TRAIN_NAMES))
    present = {name.casefold() for name in folders}
    for key, name in labelled.items():
        twins = [key.replace(train, other) for other, train in words if train in key]
        if present.intersection(twins):
            return name, next((labelled[twin] for twin in twins if twin in labelled), "")
    return None
