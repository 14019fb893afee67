"""The columns of a table that say which images share a patient, a video or a day."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from flaxcnn.data import split
from flaxcnn.data.checks import MAX_BAD_SHARE
from flaxcnn.data.sources.columns import key_of
from flaxcnn.data.sources.table_file import Table

_TIME_OF_DAY = re.compile(r"(?<=\d)[ t]\d\d?:\d\d.*")
# Spreadsheets drop the zeros of 007, and pandas writes 7.0 in a column with a gap.
_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:\.0+)?")


def fault(chosen: Sequence[tuple[Table, Sequence[str]]]) -> str:
    """Why these tables' group columns would only seem to keep images together, or ""."""
    chosen = [(table, names) for table, names in chosen if names]
    for table, names in chosen:
        first, first_names = chosen[0]
        if set(map(key_of, names)).isdisjoint(map(key_of, first_names)):
            return (
                f"{first.name} groups its rows by {first_names[0]!r}, and {table.name} by "
                f"{names[0]!r}. Give the column one name in both, or set data.group_column=''."
            )
        for name in names:
            cells = table.columns[name]
            filled = [_value(cell) for cell in cells if cell]
            has_gaps = len(filled) < (1 - MAX_BAD_SHARE) * len(cells)
            if has_gaps and len(set(filled)) > 0.9 * len(filled):
                return (
                    f"{name!r} is blank in {len(cells) - len(filled):,} rows, such as "
                    f"{table.row(cells.index(''))}, and its values hardly repeat, as when cells "
                    "were merged. Give every row its value, or set data.group_column to another "
                    "column or to ''."
                )
    return ""


def numbers(count: int, cells: Iterable[tuple[int, str, str]]) -> np.ndarray:
    """Each image's group, from its position, a column's name and its cell there.

    Images are together if they share a value in any column. A blank is shared by none.
    """
    firsts: dict[tuple[str, str], int] = {}
    pairs = [(0, 0)] if count else []
    for position, column, cell in cells:
        if cell:
            pairs.append((position, firsts.setdefault((key_of(column), _value(cell)), position)))
    return split.linked(count, *np.array(pairs, int).reshape(-1, 2).T)


def _value(cell: str) -> str:
    if number := _WHOLE_NUMBER.fullmatch(cell):
        return number[1]
    return _TIME_OF_DAY.sub("", cell.casefold()) if ":" in cell else cell.casefold()
