"""CSV, TSV and Parquet files as columns of text."""

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from flaxcnn.data import packed
from flaxcnn.data.listing import composed
from flaxcnn.data.walk import has_image_suffix
from flaxcnn.errors import UserError

SUFFIXES = (".csv", ".tsv", ".parquet")
LABEL_SEPARATOR = ";"
# The header is sought among this many rows, since a spreadsheet may have titles above it.
_TOP_ROWS = 50
# A last line for the reader, which otherwise takes an open quote to the end without a word.
_END = "\0"
_INVISIBLE = re.compile("[\ufeff\u200b\u00ad\x1a\0]")

_Numbered = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, list[str]]
    # Of each row, as a spreadsheet shows it.
    row_numbers: Sequence[int]
    # The classes that a column's metadata declares, in their order.
    declared: dict[str, list[str]] = field(default_factory=dict)
    # The column whose images are in the file itself, where they are, and their cache entry.
    embedded: tuple[str, dict[str, packed.Place], object] | None = None

    def row(self, index: int) -> str:
        return f"row {self.row_numbers[index]} of {self.name}"


def parse_text(name: str, content: bytes) -> Table:
    try:
        # This tells UTF-8, 16 and 32 apart, and drops a byte-order mark.
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"Line {line} of {name} is not in the UTF-8 encoding. Save the table as 'CSV UTF-8'."
        ) from None
    text = _INVISIBLE.sub("", composed(text)).replace("\xa0", " ")
    delimiter = max(",\t;|", key=lambda delimiter: _regularity(text, delimiter))
    rows = _rows(name, text, delimiter)
    top = list(itertools.islice(rows, _TOP_ROWS))
    if not top:
        raise UserError(f"{name} is empty. Give it a header, and a row for each image.")
    start = _first_row(top)
    _check_titles(name, top[:start], top[start + 1 :])
    header = top[start][1]
    has_header = not any(map(has_image_suffix, header))
    names = _distinct(header if has_header else [str(n + 1) for n in range(len(header))])
    columns: list[list[str]] = [[] for _ in names]
    numbers = []
    for number, cells in itertools.chain(top[start + has_header :], rows):
        if has_header and cells == header:  # Where tables were joined.
            continue
        if any(cells[len(names) :]):
            raise UserError(
                f"Row {number} of {name} has {len(cells)} cells, and its header {len(names)}. Name "
                f"every column, and put quotes around any value that contains {delimiter!r}."
            )
        numbers.append(number)
        for column, cell in zip(
            columns, itertools.chain(cells, itertools.repeat("")), strict=False
        ):
            column.append(cell)
    return Table(name, dict(zip(names, columns, strict=True)), numbers)


def _reader(text: str, delimiter: str) -> Iterator[list[str]]:
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _regularity(text: str, delimiter: str) -> tuple[int, bool]:
    """How many of the first rows it cuts into one number of cells, and whether the very first."""
    try:
        widths = [
            len(row) for row in itertools.islice(_reader(text[:50_000], delimiter), _TOP_ROWS)
        ]
    except csv.Error:
        return 0, False
    width, count = (Counter(width for width in widths if width > 1).most_common(1) or [(0, 0)])[0]
    return count, widths[:1] == [width]


def _rows(name: str, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank or comments."""
    number = 0
    try:
        for number, cells in enumerate(_reader(f"{text}\n{_END}", delimiter), 1):
            if cells == [_END]:
                return
            cells = [cell.strip() for cell in cells]
            if any(_holds_rows(c, delimiter, len(cells)) for c in cells if "\n" in c or "\r" in c):
                raise UserError(
                    f"A cell runs over several lines in row {number} of {name}, and takes in the "
                    "rows below. Close its quote."
                )
            if any(cells) and not (cells[0].startswith("#") and not any(cells[1:])):
                yield number, cells
    except csv.Error as error:
        raise UserError(
            f"Cannot read {name} near row {number + 1} ({error}). Check that its quotes are closed."
        ) from None


def _holds_rows(cell: str, delimiter: str, width: int) -> bool:
    """Whether a cell of several lines comes from a stray quote, and is no note."""
    lines = [line.split(delimiter) for line in cell.splitlines()[1:]]
    rows = [line for line in lines if len(line) == width]
    names_image = any(has_image_suffix(each.strip()) for row in rows for each in row)
    return cell.endswith(_END) or names_image or len(rows) > max(2, len(lines) / 2)


def _check_titles(name: str, titles: _Numbered, rows: _Numbered) -> None:
    """Rows of data share values with the rows below them, and titles do not."""
    below = {(index, cell) for _, cells in rows for index, cell in enumerate(cells) if cell}
    alike = [number for number, cells in titles if not below.isdisjoint(enumerate(cells))]
    if len(alike) > 2:
        raise UserError(
            f"Cannot tell which row of {name} is its header, since row {alike[0]} is narrower "
            "than later rows. Name every column."
        )


def _first_row(top: _Numbered) -> int:
    """The first that is as wide as most, which titles and notes are not."""
    filled = [sum(map(bool, cells)) for _, cells in top]
    ends = [max(index for index, cell in enumerate(cells) if cell) for _, cells in top]
    usual = Counter(ends[len(ends) // 2 :]).most_common(1)[0][0]
    # Where images are named with their extension, the header is the fullest row above them.
    naming = [row for row, (_, cells) in enumerate(top) if any(map(has_image_suffix, cells))]
    data = next((row for row in naming if filled[row] > 1), 0)
    usual = min(usual, ends[data]) if data in naming else usual
    wide = [row for row in range(len(top)) if ends[row] >= usual and filled[row] > 1]
    above = [row for row in wide if row < data]
    return max(reversed(above), key=filled.__getitem__) if above else wide[0] if wide else 0


def _distinct(names: list[str]) -> list[str]:
    return [name + " " * names[:index].count(name) for index, name in enumerate(names)]


def read_parquet(path: Path, name: str) -> Table:
    """Integers with Hugging Face's class names become those names."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def holds_images(kind: Any) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    def pour(target: IO[bytes]) -> Iterator[tuple[str, int, int]]:
        batches = file.iter_batches(64, columns=[image_column])
        for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
            if content := cell["bytes"] if isinstance(cell, dict) else cell:
                yield str(row + 1), target.tell(), target.write(content)

    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            schema, count = file.schema_arrow, file.metadata.num_rows
            images = [column.name for column in schema if holds_images(column.type)]
            image_column = "image" if "image" in images else next(iter(images), None)
            declared = _class_names(schema.metadata or {})
            columns = {
                key: [_text(value, declared.get(key)) for value in file.read([key])[0].to_pylist()]
                for key in schema.names
                if key not in images and not pa.types.is_struct(schema.field(key).type)
            }
            embedded = None
            if image_column:
                places, entry = packed.unpacked(path, pour)
                columns[image_column] = [f"{name}#{row + 1}" for row in range(count)]
                embedded = image_column, {f"{name}#{row}": places[row] for row in places}, entry
                if not places and pa.types.is_struct(schema.field(image_column).type):
                    cells = file.read([image_column])[0].to_pylist()
                    columns[image_column] = [_text((cell or {}).get("path")) for cell in cells]
                    embedded = None
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {name} as Parquet ({error}). Copy it again.") from None
    return Table(name, columns, range(1, count + 1), declared, embedded)


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    inner = {key: kind[0] if isinstance(kind, list) else kind for key, kind in features.items()}
    names = {key: kind.get("feature", kind).get("names") for key, kind in inner.items()}
    return {key: _as_classes(found) for key, found in names.items() if found}


def _as_classes(names: list[str]) -> list[str]:
    """Each is one label, and differs from the others: ImageNet has two classes called crane."""
    names = [composed(name).replace(LABEL_SEPARATOR, ",") for name in names]
    uses = Counter(names)
    return [f"{name} ({number})" if uses[name] > 1 else name for number, name in enumerate(names)]


def _text(value: Any, names: list[str] | None = None) -> str:
    if isinstance(value, list):
        return LABEL_SEPARATOR.join(_text(item, names) for item in value)
    if value is None or value != value:
        return ""
    if names and isinstance(value, int):
        return names[value] if 0 <= value < len(names) else ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return composed(str(value)).strip()
