"""Several labels in one cell, where a table does not write them as `a;b`."""

import re
from collections import Counter
from collections.abc import Collection

from flaxcnn.data.sources.table_file import LABEL_SEPARATOR

_LIST = re.compile(r"\[(.*)\]|\((.*)\)|\{(.*)\}")


def rewritten(cells: Collection[str], has_row_per_label: bool) -> dict[str, str]:
    """Each of a column's distinct cells as `a;b`, or nothing if they are no such lists."""
    cells = [cell for cell in cells if cell]
    lists = {
        cell: re.findall(r"""'([^']+)'|"([^"]+)"|([^\s,;'"]+)""", cell[1:-1])
        for cell in filter(_LIST.fullmatch, cells)
    }
    if 2 * len(lists) > len(cells):
        return {cell: LABEL_SEPARATOR.join(map("".join, found)) for cell, found in lists.items()}
    # Where labels are listed in another way already, commas and spaces are parts of names.
    is_listed = has_row_per_label or any(LABEL_SEPARATOR in cell for cell in cells)
    for separator in "|" if is_listed else "|, ":
        parts = {
            cell: set(map(str.strip, re.split(f"[{separator}{LABEL_SEPARATOR}]", cell))) - {""}
            for cell in cells
        }
        # Labels recur in different combinations. The words of a name seldom do.
        uses = Counter(part for found in parts.values() for part in found)
        recurring = sum(count > 1 for count in uses.values())
        if recurring >= max(2 if separator == " " else 1, len(uses) / 3):
            return {cell: LABEL_SEPARATOR.join(sorted(found)) for cell, found in parts.items()}
    return {}
