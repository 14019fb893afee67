"""From what a table calls an image to the file that it means."""

import bisect
import functools
import posixpath
from collections import Counter
from collections.abc import Iterable

from flaxcnn.data.dataset import UnreadableImage
from flaxcnn.data.listing import composed
from flaxcnn.data.sources import roles
from flaxcnn.data.walk import Files, has_image_suffix

# A folder in which a fifth of the names belong to other pictures is numbered like their folder.
_WEIGHT_OF_A_LOSS = 4
_Place = tuple[str, str, bool]


class Locator:
    """`folder` is the table's, within `files`, and `part` is the one that its name gives."""

    def __init__(self, files: Files, folder: str = "", part: str | None = None) -> None:
        self._files, self._folder, self.part = files, folder, part
        self.location = files.location

    def as_given(self, cell: str) -> str:
        return posixpath.normpath(posixpath.join(self._folder, cell.replace("\\", "/")))

    def exactly(self, cell: str) -> str | None:
        name = self.as_given(cell)
        return name if cell and self._files.has(name) else None

    def find(self, cell: str, part: str | None = None, label: str = "") -> list[str]:
        """The files that could be meant: the cell may lack an extension, or some of its folders.

        The row's `part` and `label` decide among files of one name.
        """
        if name := self.exactly(cell):
            return [name]
        found = self.namesakes(cell)
        wanted = posixpath.basename(_as_path(cell))
        preferences = (
            lambda name: name.startswith(self._folder),
            lambda name: not _is_annotation(name),
            lambda name: _plain(name).endswith(wanted),
            lambda name: roles.part_of_path(name) == (part or self.part or "train"),
            lambda name: label in name.split("/")[:-1],
        )
        for is_preferred in preferences if len(found) > 1 else ():
            found = list(filter(is_preferred, found)) or found
        # Some archives hold each folder twice, in upper and in lower case.
        if len(found) > 1 and len({(_plain(name), self._files.size(name)) for name in found}) == 1:
            return [min(found)]
        return found

    def namesakes(self, cell: str) -> list[str]:
        """One path ends with the other. A table may have been written on another machine."""
        (keys, names), key = self._index, _backwards(_as_path(cell))
        found = names[bisect.bisect_left(keys, key) : bisect.bisect_left(keys, f"{key}\U0010ffff")]
        for ending in (key[: end + 1] for end, letter in enumerate(key[:-1]) if letter == "/"):
            found += names[bisect.bisect_left(keys, ending) : bisect.bisect_right(keys, ending)]
        return found

    @functools.cached_property
    def _index(self) -> tuple[list[str], list[str]]:
        """Sorted by their paths read backwards, so that those with one ending are neighbours."""
        # Rows of val.csv often lie among the training images, but never among the test ones.
        allowed = None, self.part, "train" if self.part == "val" else None
        pairs = sorted(
            (_backwards(_plain(name)), name)
            for name in filter(has_image_suffix, self._files.all_names)
            if not self.part or roles.part_of_path(name) in allowed
        )
        return [key for key, _ in pairs], [name for _, name in pairs]


class Homes:
    """The folders in which a table's rows are usually found.

    A row whose own file is missing must not get the mask or the test image of the same name.
    """

    def __init__(self, files: Files) -> None:
        self._files = files
        self._votes: Counter[_Place] = Counter()
        # For each place, a file that was passed over there and the one chosen instead.
        self._examples: dict[_Place, tuple[str, str]] = {}
        self._has_pictures = False
        self._are_copies = functools.cache(self._start_alike)

    def count(self, chosen: str, namesakes: Iterable[str], part: str, label: str) -> None:
        self._votes[home := _place(chosen, part, label)] += 1
        self._has_pictures |= not _is_annotation(chosen)
        for name in namesakes:
            if (place := _place(name, part, label)) != home:
                self._votes[place] -= _WEIGHT_OF_A_LOSS
                self._examples.setdefault(place, (name, chosen))

    def is_home(self, name: str, part: str, label: str) -> bool:
        place = _place(name, part, label)
        if self._has_pictures and _is_annotation(name) and not place[2]:
            return False
        return self._votes[place] >= 0 or self._are_copies(*self._examples[place])

    def _start_alike(self, one: str, other: str) -> bool:
        try:
            return self._files.read(one, 2**16) == self._files.read(other, 2**16)
        except UnreadableImage:
            return False


def _place(name: str, part: str, label: str) -> _Place:
    """A class's folder is home to the rows of that class only."""
    folder = name.rpartition("/")[0]
    return folder, part, label in folder.split("/")


def _is_annotation(name: str) -> bool:
    return any(map(roles.is_annotations, name.split("/")[:-1]))


def _plain(name: str) -> str:
    return composed(name).casefold()


def _as_path(cell: str) -> str:
    return _plain(cell.replace("\\", "/")).removeprefix("./").lstrip("/")


def _backwards(name: str) -> str:
    stem = posixpath.splitext(name)[0] if has_image_suffix(name) else name
    return f"/{stem}"[::-1]
