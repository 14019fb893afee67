"""From what a table calls an image to the file that it means."""

import bisect
import functools
import posixpath
from collections import Counter
from collections.abc import Iterable

from flaxcnn.data.listing import composed
from flaxcnn.data.sources import roles
from flaxcnn.data.walk import Files, has_image_suffix


class Locator:
    """`folder` is the table's, within `files`, and `part` is the one that its name gives."""

    def __init__(self, files: Files, folder: str = "", part: str | None = None) -> None:
        self._files, self._folder, self._part = files, folder, part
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
            lambda name: not any(map(roles.is_annotations, name.split("/")[:-1])),
            lambda name: _plain(name).endswith(wanted),
            lambda name: roles.part_of_path(name) == (part or self._part or "train"),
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
        allowed = None, self._part, "train" if self._part == "val" else None
        pairs = sorted(
            (_backwards(_plain(name)), name)
            for name in filter(has_image_suffix, self._files.all_names)
            if not self._part or roles.part_of_path(name) in allowed
        )
        return [key for key, _ in pairs], [name for _, name in pairs]


class Homes:
    """The folders in which a table's rows are usually found.

    A row whose own file is missing must not get the mask or the test image of the same name.
    """

    def __init__(self) -> None:
        self._votes: Counter[tuple[str, str, bool]] = Counter()

    def count(self, chosen: str, namesakes: Iterable[str], part: str, label: str) -> None:
        home = self._places([chosen], part, label)
        self._votes.update(home)
        self._votes.subtract(self._places(namesakes, part, label) - home)

    def is_home(self, name: str, part: str, label: str) -> bool:
        return all(self._votes[place] >= 0 for place in self._places([name], part, label))

    @staticmethod
    def _places(names: Iterable[str], part: str, label: str) -> set[tuple[str, str, bool]]:
        """A class's folder is home to the rows of that class only."""
        folders = (name.rpartition("/")[0] for name in names)
        return {(folder, part, label in folder.split("/")) for folder in folders}


def _plain(name: str) -> str:
    return composed(name).casefold()


def _as_path(cell: str) -> str:
    return _plain(cell.replace("\\", "/")).removeprefix("./").lstrip("/")


def _backwards(name: str) -> str:
    stem = posixpath.splitext(name)[0] if has_image_suffix(name) else name
    return f"/{stem}"[::-1]
