"""Which of the tables in a folder or an archive label its images."""

import functools
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from flaxcnn.config import DataConfig
from flaxcnn.data.budget import fetched
from flaxcnn.data.dataset import UnreadableImage
from flaxcnn.data.listing import some_of
from flaxcnn.data.sources import roles, table_file
from flaxcnn.data.sources.columns import Doubt, NoImages
from flaxcnn.data.sources.locate import Locator
from flaxcnn.data.sources.table import Sheet
from flaxcnn.data.walk import Files, Folder
from flaxcnn.errors import UserError

# Tables whose labels are placeholders or a model's guesses.
_NOT_LABELS = re.compile(r"submission|predict|audit", re.IGNORECASE)
# What tells the shards of one table apart, and perhaps their number.
_SHARD = re.compile(
    r"[-_.]\d+-of-(\d+)(?:-[\da-f]+)?|(?:part|shard|chunk)[-_.]?\d+|(?<![^\W_])0\d{2,}"
)
_GUESS_COLUMNS = {"probability", "suggested"}
# With more, they describe one image each.
_MOST_TEXT_TABLES = 20


def read(files: Files, name: str) -> table_file.Table:
    if name.lower().endswith(".parquet"):
        if not isinstance(files, Folder):
            raise UserError(f"Unpack {files.location}, so that {name} can be read.")
        return table_file.read_parquet(Path(files.location) / name, name)
    try:
        with fetched(files, name) as content:
            return table_file.parse_text(name, content)
    except UnreadableImage as error:
        raise UserError(f"Cannot read {name} in {files.location}: {error}.") from None


def _part_of_table(name: str) -> str | None:
    return roles.part_mentioned(Path(name).stem) or roles.part_of_path(name)


def _tables(files: Files, suffixes: tuple[str, ...]) -> list[list[str]]:
    """The names of each table's shards."""
    by_table: dict[str, list[str]] = {}
    for name in sorted(name for name in files.all_names if name.lower().endswith(suffixes)):
        by_table.setdefault(_SHARD.sub("", name), []).append(name)
    parquet = [table for table in by_table if table.lower().endswith(".parquet")]
    text = [table for table in by_table if not table.lower().endswith(".parquet")]
    if len(text) > _MOST_TEXT_TABLES:
        top = min(table.count("/") for table in text)
        text = [table for table in text if table.count("/") == top]
        text.sort(key=lambda table: not _part_of_table(table))
    return [by_table[table] for table in text[: _MOST_TEXT_TABLES + 1] + parquet]


def _is_named_as_guesses(name: str) -> bool:
    return bool(_NOT_LABELS.search(posixpath.basename(name)))


def label_tables(
    files: Files, config: DataConfig
) -> tuple[list[Sheet], list[tuple[str, UserError]], list[str]]:
    """The tables that label these images, the faults of those that might, and those of guesses."""
    sheets: list[Sheet] = []
    doubts: list[tuple[str, UserError]] = []
    guesses: list[str] = []
    locator = functools.cache(functools.partial(Locator, files))

    def sheets_of(names: list[str]) -> Iterator[Sheet]:
        for name in names:
            part = _part_of_table(name)
            try:
                table = None if _is_named_as_guesses(name) else read(files, name)
                if table is None or _GUESS_COLUMNS.intersection(table.columns):
                    guesses.append(name)
                else:
                    yield Sheet.of(table, locator(posixpath.dirname(name), part), config)
            except NoImages:
                continue
            except UserError as error:
                # A test table without labels is usual.
                if not (isinstance(error, Doubt) and part in ("test", "unlabelled")):
                    doubts.append((name, error))

    for shards in _tables(files, table_file.SUFFIXES):
        first, rest = list(sheets_of(shards[:_MOST_TEXT_TABLES])), shards[_MOST_TEXT_TABLES:]
        # Many files that name one image each are notes on those images.
        if not rest or any(len(set(sheet.images)) > 1 for sheet in first):
            sheets += [*first, *sheets_of(rest)]
    # Leaving out one part or shard would train on less, or split anew, without a word.
    broken = [error for name, error in doubts if _part_of_table(name)]
    if broken and any(sheet.part and not sheet.columns.is_guess for sheet in sheets):
        raise broken[0]
    # The last column of a test table is its labels only if a training table's is too.
    trained = {sheet.columns.labels for sheet in sheets if sheet.part in (None, "train")}
    if trained or broken:
        sheets = [s for s in sheets if not s.columns.is_guess or s.columns.labels in trained]
    return sheets, doubts, guesses


def one_set(sheets: list[Sheet], path: Path) -> list[Sheet]:
    """The tables of each part must be all the shards of one table."""
    if any(sheet.part == "train" and not sheet.columns.is_guess for sheet in sheets):
        sheets = [sheet for sheet in sheets if sheet.part]
    for part in sorted({sheet.part or "train" for sheet in sheets}):
        names = [sheet.table.name for sheet in sheets if (sheet.part or "train") == part]
        if len({_SHARD.sub("", name) for name in names}) > 1:
            raise UserError(
                f"{path} has several label tables: {some_of(names, 5)}. Name one of them, or its "
                "folder, as data.source."
            )
        if (shard := _SHARD.search(names[0])) and int(shard[1] or 0) > len(names):
            raise UserError(
                f"{path} has only {len(names):,} of the {int(shard[1]):,} shards like {names[0]}. "
                "Copy the rest, or name one file as data.source."
            )
    # The first one's columns give the classes and the groups.
    return sorted(sheets, key=lambda s: (s.columns.is_guess, s.part not in (None, "train")))


def held_out_tables(files: Files) -> Iterator[tuple[str, list[str]]]:
    """The part and the shards of each text table that is named as held out, validation first."""
    tables = [t for t in _tables(files, (".csv", ".tsv", ".txt")) if not _is_named_as_guesses(t[0])]
    for part in "val", "test":
        yield from ((part, table) for table in tables if _part_of_table(table[0]) == part)
