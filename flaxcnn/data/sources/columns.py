"""Which columns of a table hold the images, the labels, the groups and the parts."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from flaxcnn.config import DataConfig
from flaxcnn.data.listing import some_of
from flaxcnn.data.sources import roles
from flaxcnn.data.sources.locate import Locator
from flaxcnn.data.sources.table_file import Table
from flaxcnn.errors import UserError, suggest

# Names are matched in lower case, with only their letters and digits.
_IMAGES = re.compile(r"(image|img|photo|picture|file)?(file|path|name|filename|filepath|id)?")
_LABELS = (
    re.compile(r"labels?"),
    re.compile(
        r"(label|class|category)(name|id|idx|index)?s?|classes|categories|targets?|tags|y|"
        r"diagnosis|dx|species|breed"
    ),
)
_GROUPS = re.compile(
    r"(group|patient|subject|person|participant|case|lesion|specimen|slide|study|session|video)"
    r"(id|uid|instanceuid|no|nr|num|number|name|code)?|pid|"
    r"(capture|acquisition|study|photo|visit)?(day|date)(id)?"
)
_SPLITS = re.compile(r"(data)?(split|set|subset|part|partition|usage|phase)")
_FLAG = re.compile(r"is(train|training|val|valid|validation|test)(image|img|set)?")
# Common beside 0/1 columns, and seldom the labels.
_DETAILS = re.compile(r"k?fold|sex|gender|age|width|height")
_ROW_NUMBERS = re.compile(r"|unnamed\d+|index|indexlevel\d+")
# Empty, or a spreadsheet's error.
BLANK = re.compile(r"|#(N/A|[A-Z/0]+[!?])")
_NOT_A_NUMBER = re.compile(r"nan|n/a|null|<na>|-?inf", re.IGNORECASE)
_SAMPLE = 200


class Doubt(UserError):
    """The table is readable, but does not say what its columns are."""


class NoImages(Doubt):
    """It may be a table about something else."""


@dataclass(frozen=True)
class Columns:
    image: str
    # One column of labels, or several of 0s and 1s that are named after their classes.
    labels: tuple[str, ...]
    groups: tuple[str, ...]
    split: str | None
    # Whether the labels were taken only for lack of another column.
    is_guess: bool


def choose(
    table: Table, config: DataConfig, locator: Locator, known_classes: Collection[str] = ()
) -> Columns:
    """A column that holds only `known_classes` is the labels, whatever its name."""
    free = [
        n for n, cells in table.columns.items() if any(cells) or _LABELS[0].fullmatch(key_of(n))
    ]

    def take(option: str, find: Callable[[], list[str]]) -> list[str]:
        given = getattr(config, option)
        names = find() if given is None else _named(table, option, given)
        free[:] = [name for name in free if name not in names]
        return names

    # What the user has named is not available for anything else.
    for option in ("image_column", "label_column", "group_column", "split_column"):
        take(option, list)
    images = take("image_column", lambda: [_image_column(table, free, locator)])
    if len(images) != 1:
        raise UserError("data.image_column must name one column.")
    free[:] = [name for name in free if not _ROW_NUMBERS.fullmatch(key_of(name))]
    named = take("label_column", lambda: _label_column(table, free, known_classes))
    split = take("split_column", lambda: [name for name in free if _is_split(table, name)][:1])
    groups = take("group_column", lambda: _group_columns(table, free, bool(named)))
    labels = named or _remaining_labels(table, free)
    is_guess = not named and len(labels) == 1
    return Columns(images[0], tuple(labels), tuple(groups), next(iter(split), None), is_guess)


def is_gap(cell: str) -> bool:
    """A blank, or what programs write in place of one."""
    return bool(BLANK.fullmatch(cell) or _NOT_A_NUMBER.fullmatch(cell))


def truth(cell: str) -> bool | None:
    """None for anything but 0, 1, true and false, however they are written."""
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return {"false": False, "true": True}.get(cell.casefold())


def part_in(column: str, cell: str) -> str | None:
    """The part that a cell of the split column gives."""
    if (flag := _FLAG.fullmatch(key_of(column))) and truth(cell) is not None:
        part = roles.part_named(flag[1])
        return part if truth(cell) else "test" if part == "train" else "train"
    return roles.part_named(cell)


def key_of(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _sample(table: Table, name: str) -> list[str]:
    column = table.columns[name]
    return [cell for cell in column[:: 1 + len(column) // _SAMPLE] if cell]


def _named(table: Table, option: str, given: str) -> list[str]:
    by_key = {key_of(name): name for name in table.columns} | {name: name for name in table.columns}
    names = [given] if given in table.columns else [n.strip() for n in given.split(",") if n]
    for name in names:
        if name not in by_key and key_of(name) not in by_key:
            raise Doubt(
                f"data.{option} names {name!r}, which {table.name} lacks. "
                f"{suggest(name, table.columns)}"
            )
    return [by_key.get(name) or by_key[key_of(name)] for name in names]


def _image_column(table: Table, free: list[str], locator: Locator) -> str:
    """The one that names the most files."""
    if table.embedded:
        return table.embedded[0]
    free = [name for name in free if not re.search("mask|seg|annot", key_of(name))] or free
    samples = {
        name: set(_sample(table, name)) for name in free if not _ROW_NUMBERS.fullmatch(key_of(name))
    }
    most = max(map(len, samples.values()), default=0)
    # Searching the folder is slow, so paths that are right as they stand come first.
    for find in locator.exactly, lambda cell: next(iter(locator.find(cell)), None):
        files = {name: set(filter(None, map(find, cells))) for name, cells in samples.items()}
        best = [name for name in files if 2 * len(files[name]) > most]
        if len(best) > 1:
            best = [name for name in best if _IMAGES.fullmatch(key_of(name))] or best
            best = [name for name in best if key_of(name) != "id"] or best
        if len({frozenset(files[name]) for name in best}) > 1:
            raise Doubt(
                f"Several columns of {table.name} name images: {some_of(map(repr, best))}. Set "
                "data.image_column."
            )
        if best:
            return best[0]
    named = [name for name in samples if _IMAGES.fullmatch(key_of(name))]
    if len(named) == 1 and files[named[0]]:
        return named[0]
    first = some_of((repr(table.columns[name][0]) for name in named or free), 4)
    raise NoImages(
        f"No column of {table.name} names images in {locator.location}; its first row has "
        f"{first or 'nothing'}. Set data.image_folder to the folder of the images."
    )


def _label_column(table: Table, free: list[str], known_classes: Collection[str]) -> list[str]:
    """By its name. Several will do if they say the same, as a class's number and name do."""
    if known_classes:
        matching = [name for name in free if set(_sample(table, name)) <= set(known_classes)]
        if len(matching) == 1:
            return matching
    if "x" in map(key_of, free):  # Then y is a position.
        free = [name for name in free if key_of(name) != "y"]
    tiers = [[name for name in free if names.fullmatch(key_of(name))] for names in _LABELS]
    found = tiers[0] or tiers[1] or [name for name in free if name in table.declared]
    if len(found) < 2:
        return found
    columns = [table.columns[name] for name in found]
    if any(len(set(column)) < len(set(zip(*columns, strict=True))) for column in columns):
        raise _which_labels(table, found)
    return [min(found, key=lambda name: all(map(str.isdecimal, _sample(table, name))))]


def _group_columns(table: Table, free: list[str], has_labels: bool) -> list[str]:
    """Beside car and dog, a 0/1 column called person is one more label."""
    flags = [] if has_labels else _flags(table, free)
    labels = [
        name
        for name in (flags if len(flags) > 1 else ())
        if not any(cell.isdecimal() and int(cell) > 1 for cell in _sample(table, name))
    ]
    return [name for name in free if _GROUPS.fullmatch(key_of(name)) and name not in labels]


def _flags(table: Table, free: list[str]) -> list[str]:
    def is_flag(name: str) -> bool:
        # Not all of them, or one mistyped cell would drop its class without a word.
        cells = _sample(table, name)
        return sum(truth(cell) is not None for cell in cells) >= 0.75 * len(cells)

    return list(filter(is_flag, free))


def _remaining_labels(table: Table, free: list[str]) -> list[str]:
    flags = _flags(table, free)
    # A column whose values all differ is an id or a measurement.
    sizes = {name: len(set(table.columns[name])) for name in free}
    repeating = [name for name in free if sizes[name] < len(table.row_numbers)]
    if len(flags) > 1:
        rivals = [n for n in free if n not in flags and 1 < sizes[n] <= len(table.row_numbers) / 2]
        if rivals := [name for name in rivals if not _DETAILS.fullmatch(key_of(name))]:
            raise _which_labels(table, rivals + flags)
        return flags
    if len(repeating or free) != 1:
        raise _which_labels(table, free)
    return repeating or free


def _which_labels(table: Table, names: list[str]) -> Doubt:
    if not names:
        return Doubt(
            f"{table.name} has no column of labels, only {some_of(map(repr, table.columns), 6)}. "
            "Add one, or set data.label_column."
        )
    return Doubt(
        f"Any of {some_of(map(repr, names), 8)} in {table.name} could be the labels. Set "
        "data.label_column to one, or to several 0/1 columns as a,b,c."
    )


def _is_split(table: Table, name: str) -> bool:
    if key_of(name) in ("split", "partition") or _FLAG.fullmatch(key_of(name)):
        return True
    parts = {roles.part_named(cell) for cell in set(table.columns[name]) if cell}
    return None not in parts and (len(parts) > 1 or bool(_SPLITS.fullmatch(key_of(name))))
