"""The columns of a table that say which images share a patient, a video or a day."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from flaxcnn.data import split
from flaxcnn.data.sources.columns import is_gap, key_of
from flaxcnn.data.sources.table_file import Table

_ENDING = re.compile(r"(?<=...)(instanceuid|uid|id|no|nr|num|number|code)$")
_TIME_OF_DAY = re.compile(r"(?<=\d)[ t]\d\d?:\d\d.*")
# Spreadsheets drop the zeros of 007, and pandas writes 7.0 in a column with a gap.
_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:\.0+)?")


# Each table, the training one first, with its group columns.
Chosen = Sequence[tuple[Table, Sequence[str]]]


def fault(chosen: Chosen) -> str:
    """Why these columns would only seem to keep images together, or ""."""
    first, first_names = chosen[0]
    for table, names in chosen:
        if names and first_names and set(_kinds(names)).isdisjoint(_kinds(first_names)):
            return (
                f"{first.name} groups its rows by {first_names[0]!r}, and {table.name} by "
                f"{names[0]!r}. Give the column one name in both, or set data.group_column=''."
            )
        columns = {name: _values(table, name) for name in names}
        if any(map(all, columns.values())):
            continue
        for name, cells in columns.items():
            if _was_merged(cells):
                return (
                    f"{name!r} is blank in {cells.count(''):,} rows, such as "
                    f"{table.row(cells.index(''))}, as when cells were merged. Give every row its "
                    "value, or set data.group_column to another column or to ''."
                )
    return ""


def gaps(chosen: Chosen) -> Iterator[str]:
    """Notes on the rows whose groups are unknown."""
    first_names = chosen[0][1]
    for name, kind in zip(first_names, _kinds(first_names), strict=True):
        count = 0
        for table, names in chosen:
            own = dict(zip(_kinds(names), names, strict=True)).get(kind)
            count += _values(table, own).count("") if own else len(table.row_numbers)
        if count:
            yield f"{count:,} rows give no {name!r}, so the split cannot group them by it."


def numbers(count: int, rows: Iterable[tuple[int, tuple[str, ...], Iterable[str]]]) -> np.ndarray:
    """Each image's group, from its position, and the names and cells of its group columns.

    Images are together if they share a value in any column. A blank is shared by none.
    """
    firsts: dict[tuple[str, str], int] = {}
    pairs = [(0, 0)] if count else []
    kinds = functools.cache(_kinds)
    for position, names, cells in rows:
        for kind, cell in zip(kinds(names), cells, strict=True):
            if value := _value(cell):
                pairs.append((position, firsts.setdefault((kind, value), position)))
    return split.linked(count, *np.array(pairs, int).reshape(-1, 2).T)


def _kinds(names: Sequence[str]) -> list[str]:
    """Patient ID in one table is patient in another. Within a table, they are two columns."""
    kinds = [_ENDING.sub("", key_of(name)) for name in names]
    return [
        kind if kinds.count(kind) == 1 else name for kind, name in zip(kinds, names, strict=True)
    ]


def _was_merged(cells: list[str]) -> bool:
    """Merged cells are saved as a value followed by blanks."""
    filled = list(filter(None, cells))
    if not cells[0] or 3 * len(filled) > 2 * len(cells) or 2 * len(set(filled)) <= len(filled):
        return False
    return not any(cell and cell == below for cell, below in itertools.pairwise(cells))


def _values(table: Table, name: str) -> list[str]:
    return list(map(_value, table.columns[name]))


@functools.lru_cache(4096)
def _value(cell: str) -> str:
    if is_gap(cell):
        return ""
    if number := _WHOLE_NUMBER.fullmatch(cell):
        return number[1]
    return _TIME_OF_DAY.sub("", cell.casefold()) if ":" in cell else cell.casefold()
