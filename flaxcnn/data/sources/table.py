"""Label tables: a row for each image, with its labels and perhaps its group and its part."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flaxcnn.config import DataConfig
from flaxcnn.data.checks import MAX_BAD_SHARE
from flaxcnn.data.dataset import Skipped
from flaxcnn.data.listing import Listing, composed, some_of
from flaxcnn.data.packed import Packed
from flaxcnn.data.sources import columns, groups, label_lists
from flaxcnn.data.sources.locate import Homes, Locator
from flaxcnn.data.sources.table_file import LABEL_SEPARATOR, Table
from flaxcnn.data.walk import Files
from flaxcnn.errors import UserError

_FEWEST_PLACEHOLDERS = 5


@dataclass(frozen=True)
class Sheet:
    """A table whose columns are known. `part` is the one that its name gives."""

    table: Table
    columns: columns.Columns
    locator: Locator
    part: str | None

    @classmethod
    def of(
        cls, table: Table, locator: Locator, config: DataConfig, known_classes: Collection[str] = ()
    ) -> "Sheet":
        if not table.row_numbers:
            raise columns.NoImages(f"{table.name} has only a header. Add a row for each image.")
        chosen = columns.choose(table, config, locator, known_classes)
        return cls(table, chosen, locator, locator.part)

    @property
    def images(self) -> list[str]:
        return self.table.columns[self.columns.image]


class _Row(NamedTuple):
    sheet: Sheet
    number: int
    part: str
    # Empty where all of its 0/1 columns are 0, and None where it is blank.
    labels: tuple[str, ...] | None

    @property
    def place(self) -> str:
        return self.sheet.table.row(self.number)

    @property
    def label(self) -> str:
        return next(iter(self.labels or ()), "")

    @property
    def image(self) -> str:
        return self.cell(self.sheet.columns.image)

    def spells(self, name: str) -> bool:
        """Whether it gives this file's path exactly."""
        return name == self.image or name == self.sheet.locator.as_given(self.image)

    def cell(self, column: str) -> str:
        return self.sheet.table.columns[column][self.number]


def list_tables(sheets: Sequence[Sheet], files: Files, multilabel: bool) -> Listing:
    rows = [row for sheet in sheets for row in _rows(sheet, multilabel)]
    labelled = Counter(row.part for row in rows if row.labels is not None)
    if not labelled:
        column = some_of(map(repr, sheets[0].columns.labels))
        raise UserError(f"No row of {sheets[0].table.name} has a label in {column}. Fill them in.")
    tested = [row.labels for row in rows if row.part == "test" and row.labels is not None]
    if labelled["train"] and are_placeholders(tested):
        del labelled["test"]
    held_out = next((part for part in ("val", "test") if labelled[part]), "")
    unused = Counter(row.part for row in rows if row.part not in ("train", held_out))
    rows = [row for row in rows if row.part not in unused]
    skipped = [Skipped(row.place, "it has no label") for row in rows if row.labels is None]
    rows = [row for row in rows if row.labels is not None]
    used = list({id(row.sheet): row.sheet for row in rows}.values())
    if embedded := [sheet.table.embedded for sheet in sheets if sheet.table.embedded]:
        places = {name: place for _, found, _ in embedded for name, place in found.items()}
        files = Packed(files.location, places, [entry for *_, entry in embedded])

    by_image, missing = _by_image(rows, files)
    _limit(
        missing,
        len(rows),
        "name files that are missing",
        "Check data.image_folder, or remove them.",
    )
    if not multilabel:
        conflicts = _drop_conflicts(by_image)
        _limit(
            conflicts,
            len(rows),
            "give an image different labels",
            "Give each one label, or set task=multilabel.",
        )
        missing += conflicts

    classes, is_declared = _classes(used, rows)
    keys, labels = list(by_image), _labels(by_image, classes, multilabel)
    grouping = [(sheet.table, sheet.columns.groups) for sheet in used]
    grouped_by = used[0].columns.groups
    listing = Listing(
        files,
        classes,
        np.array([name for name, _ in keys], object),
        labels,
        np.array([part != "train" for _, part in keys], bool),
        f"{held_out} rows",
        declares_classes=is_declared,
        skipped=(*skipped, *missing),
        notes=(
            *_description(sheets),
            *groups.gaps(grouping),
            *(f"Not using the {count:,} {part} rows." for part, count in unused.items()),
        ),
        groups=_groups(by_image) if grouped_by else None,
        grouped_by=" and ".join(grouped_by),
        group_fault=groups.fault(grouping),
    )
    # The order of the rows must not matter. This is the order that folders give.
    order = np.argsort(np.array([composed(name) for name, _ in keys], object), kind="stable")
    if not multilabel:
        order = order[np.argsort(labels[order], kind="stable")]
    return listing.take(order[np.argsort(listing.is_held_out[order], kind="stable")])


def are_placeholders(test_labels: Collection[object]) -> bool:
    """A competition's test rows often all have one label, for the entrant to replace."""
    return len(set(test_labels)) == 1 and len(test_labels) >= _FEWEST_PLACEHOLDERS


def _rows(sheet: Sheet, multilabel: bool) -> Iterator[_Row]:
    table, names, split_column = sheet.table, sheet.columns.labels, sheet.columns.split

    first = table.columns[names[0]]
    meant = _as_meant(distinct := set(first))
    if multilabel and names[0] not in table.declared:
        has_row_per_label = len(set(zip(sheet.images, first, strict=True))) > len(set(sheet.images))
        meant |= label_lists.rewritten(distinct - meant.keys(), has_row_per_label)
    # Where no cell says 0, the labels were ticked and the rest left blank.
    has_ticks = all(columns.truth(c) is not False for n in names for c in set(table.columns[n]))

    @functools.cache
    def part_in(cell: str) -> str | None:
        return columns.part_in(split_column or "", cell)

    @functools.lru_cache(2**16)
    def labels_in(cells: tuple[str, ...]) -> tuple[str, ...] | None:
        if len(cells) == 1:
            found = filter(
                None, map(str.strip, meant.get(cells[0], cells[0]).split(LABEL_SEPARATOR))
            )
            return tuple(dict.fromkeys(found)) or (() if cells[0] == "[]" else None)
        if has_ticks and any(cells):
            cells = tuple(cell or "0" for cell in cells)
        if any(map(columns.is_gap, cells)):
            return None
        if wrong := [cell for cell in cells if columns.truth(cell) is None]:
            raise ValueError(wrong[0])
        return tuple(n for n, cell in zip(names, cells, strict=True) if columns.truth(cell))

    for number, cells in enumerate(zip(*(table.columns[name] for name in names), strict=True)):
        try:
            labels = labels_in(cells)
        except ValueError as error:
            raise UserError(
                f"There is {str(error)!r} in {table.row(number)}, where its label columns need 0 "
                "or 1. Correct it, or list the label columns in data.label_column."
            ) from None
        if any("\n" in cell for cell in cells):
            raise UserError(
                f"A label runs over several lines in {table.row(number)}. Close its quote."
            )
        if labels is not None and len(labels) != 1 and not multilabel:
            raise UserError(
                f"There are {len(labels)} labels in {table.row(number)} "
                f"({some_of(labels) or 'all 0'}). That needs a model trained with "
                "task=multilabel, or with one column named in data.label_column."
            )
        part = sheet.part or "train"
        if split_column and labels is not None:
            cell = table.columns[split_column][number]
            if not (part := part_in(cell) or ""):
                raise UserError(
                    f"The {split_column!r} in {table.row(number)} is {cell!r}. Write train, val or "
                    "test, or set data.split_column='' to ignore the column."
                )
        elif split_column:
            part = part_in(table.columns[split_column][number]) or part
        yield _Row(sheet, number, part, labels)


def _as_meant(labels: set[str]) -> dict[str, str]:
    """Undo what programs write for a gap in a column, and the 1.0 that a gap makes of 1."""
    meant = {label: "" for label in labels if columns.BLANK.fullmatch(label)}
    gaps = {label: "" for label in labels if columns.is_gap(label)}
    numbers = labels - meant.keys() - gaps.keys()
    if all(re.fullmatch(r"-?\d+(\.0+)?", label) for label in numbers):
        meant |= gaps | {label: label.partition(".")[0] for label in numbers}
    return meant


_ByImage = dict[tuple[str, str], list[_Row]]


def _by_image(rows: list[_Row], files: Files) -> tuple[_ByImage, list[Skipped]]:
    """The rows of each file and part, and those whose file is missing."""
    names = [_file_of(row, files) for row in rows]
    loose = {index for index, name in enumerate(names) if name and not rows[index].spells(name)}
    homes = Homes(files)
    for row, name in zip(rows, names, strict=True) if loose else ():
        if name:
            homes.count(name, row.sheet.locator.namesakes(row.image), row.part, row.label)
    by_image: _ByImage = {}
    missing = []
    for index, (row, name) in enumerate(zip(rows, names, strict=True)):
        if name and (index not in loose or homes.is_home(name, row.part, row.label)):
            by_image.setdefault((name, row.part), []).append(row)
        else:
            missing.append(Skipped(row.place, f"there is no file {row.image!r}"))
    return by_image, missing


def _file_of(row: _Row, files: Files) -> str | None:
    if row.sheet.table.embedded:
        return row.image if files.has(row.image) else None
    found = row.sheet.locator.find(row.image, row.part, row.label)
    if len(found) > 1:
        raise UserError(
            f"{row.image!r} in {row.place} could be {' or '.join(sorted(found)[:2])}. Give whole "
            "paths, or set data.image_folder."
        )
    return next(iter(found), None)


def _drop_conflicts(by_image: _ByImage) -> list[Skipped]:
    dropped = []
    for key in [key for key, rows in by_image.items() if len({row.labels for row in rows}) > 1]:
        rows = by_image.pop(key)
        for row in rows:
            other = next(other for other in rows if other.labels != row.labels)
            dropped.append(Skipped(row.place, f"{other.place} gives {key[0]} another label"))
    return dropped


def _limit(skipped: list[Skipped], total: int, problem: str, fix: str) -> None:
    if len(skipped) > MAX_BAD_SHARE * total:
        examples = some_of(f"{row.path} ({row.reason})" for row in skipped)
        raise UserError(
            f"{len(skipped):,} of the {total:,} rows {problem}, which is over "
            f"{MAX_BAD_SHARE:.0%}: {examples}. {fix}"
        )


def _classes(sheets: Sequence[Sheet], rows: list[_Row]) -> tuple[tuple[str, ...], bool]:
    """And whether the table declares them."""
    names = sheets[0].columns.labels
    for sheet in sheets if len(names) > 1 else ():
        lacking = [name for name in names if name not in sheet.columns.labels]
        if lacking and len(sheet.columns.labels) > 1:
            raise UserError(
                f"{sheet.table.name} lacks the label columns {some_of(map(repr, lacking))} of "
                f"{sheets[0].table.name}. Add them, or list those to use in data.label_column."
            )
    declared = list(names) if len(names) > 1 else sheets[0].table.declared.get(names[0], [])
    found = {label for labels in {row.labels for row in rows} for label in labels or ()}
    return (*declared, *sorted(found.difference(declared))), bool(declared)


def _labels(by_image: _ByImage, classes: Sequence[str], multilabel: bool) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    found = (
        [numbers[label] for row in rows for label in row.labels or ()] for rows in by_image.values()
    )
    if not multilabel:
        return np.array([labels[0] for labels in found], np.int32)
    matrix = np.zeros((len(by_image), len(classes)), np.uint8)
    for position, labels in enumerate(found):
        matrix[position, labels] = 1
    return matrix


def _groups(by_image: _ByImage) -> np.ndarray:
    cells = (
        (position, row.sheet.columns.groups, map(row.cell, row.sheet.columns.groups))
        for position, rows in enumerate(by_image.values())
        for row in rows
    )
    return groups.numbers(len(by_image), cells)


def _description(sheets: Sequence[Sheet]) -> Iterator[str]:
    chosen = sheets[0].columns
    uses = {
        "images": [chosen.image],
        "labels": chosen.labels,
        "groups": chosen.groups,
        "parts": [chosen.split] if chosen.split else [],
    }
    said = "; ".join(
        f"{use} from {some_of(map(repr, names))}" for use, names in uses.items() if names
    )
    yield f"Reading {some_of(sheet.table.name for sheet in sheets)}: {said}."
