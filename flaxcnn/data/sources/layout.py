"""Folders that are parts, roles or copies, and so must not become classes."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from flaxcnn.data.checks import INSIST
from flaxcnn.data.listing import composed, some_of
from flaxcnn.data.sources import roles
from flaxcnn.errors import UserError

# An image's name, and what remains of it below the folder being examined.
Entries = list[tuple[str, str]]
Folders = dict[str, Entries]

EXPECTED = "Put each class in a folder of its own, like cats/1.jpg or train/cats/1.jpg."
NAME_PATTERN = r"^(.+?)[ ._-]*\(?\d+\)?\.\w+$"
_MASK_ENDING = re.compile(r"(.+?)[ ._-](?:mask|seg|segmentation|gt|label|annotation)s?[ _-]?\d*")
_ALSO_CLASSES = ("train", "valid", "mask")
_DATE = re.compile(r"(19|20)\d\d([\W_]?\d\d){0,2}")


def descend(entries: Entries) -> tuple[Folders, list[str]]:
    """Entries by their next folder, and the names of those that have none."""
    folders, loose = defaultdict(list), []
    for name, rest in entries:
        folder, slash, below = rest.partition("/")
        if slash:
            folders[composed(folder)].append((name, below))
        else:
            loose.append(name)
    return dict(folders), loose


def has_classes(entries: Entries) -> bool:
    """Whether most images lie in subfolders, so that one stray picture decides nothing."""
    return 2 * sum("/" in rest for _, rest in entries) > len(entries)


def advice(names: Collection[str]) -> str:
    """How to label images that are not sorted into folders."""
    found = Counter(m[1] for n in names if (m := re.search(NAME_PATTERN, posixpath.basename(n))))
    labels = sorted(label for label in found if re.search(r"[^\W\d_]", label))
    if 2 <= len(labels) <= len(names) / 2:
        return (
            f"To take the labels from the file names ({some_of(labels)}), add "
            f"--config.data.label_pattern='{NAME_PATTERN}'."
        )
    return f"{EXPECTED} Or give a table of labels as data.source, or set data.label_pattern."


@dataclass
class Layout:
    """The judgements on one source's folders. Those named in `insisted` are always classes."""

    path: Path
    insisted: Collection[str]
    notes: list[str] = field(default_factory=list)

    def without_masks(self, names: list[str]) -> list[str]:
        """Masks are known by a picture of the same name, or a folder of images, beside them."""
        stems = {name: posixpath.splitext(name)[0].casefold() for name in names}
        present, in_folders = set(stems.values()), self._in_mask_folders(stems)

        def is_mask(name: str) -> bool:
            marked = _MASK_ENDING.fullmatch(stems[name])
            return name in in_folders or bool(marked and marked[1] in present)

        if not (masks := list(filter(is_mask, names))):
            return names
        self.notes.append(f"Not using {len(masks):,} masks or annotations: {some_of(masks, 2)}.")
        return [name for name in names if not is_mask(name)]

    def sifted(self, folders: Folders) -> Folders:
        """Without the nested copies of the set, and the parts that have no labels."""
        for name in [name for name in folders if self._is_copy(name, folders)]:
            if len(folders) > 2:
                folders = self._without(folders, name, "it repeats the class folders beside it")
        unsorted = [
            name
            for name, entries in folders.items()
            if self._is_role(name, folders)
            and roles.part_named(name) not in (None, "train")
            and is_unsorted(entries)
        ]
        rest = [entries for name, entries in folders.items() if name not in unsorted]
        has_flat_train = any(
            roles.part_named(name) == "train" and not has_classes(entries)
            for name, entries in folders.items()
        )
        # Beside expired/ and forged/, valid/ may be a class.
        if not any(roles.part_named(name) == "train" for name in folders):
            unsorted = [name for name in unsorted if name.casefold() not in _ALSO_CLASSES]
        if not has_flat_train and (len(rest) > 1 or (rest and has_classes(rest[0]))):
            for name in unsorted:
                folders = self._without(folders, name, "it is not sorted into classes")
        return folders

    def parts_first(self, folders: Folders) -> Folders:
        """cats/train/1.jpg is read as train/cats/1.jpg."""
        inner = {name: descend(entries) for name, entries in folders.items()}
        parts = {part for below, _ in inner.values() for part in below}
        kinds = {roles.part_named(part) for part in parts}
        if None in kinds or "train" not in kinds or min(len(kinds), len(folders)) < 2:
            return folders
        if any(
            loose or roles.part_named(name) in kinds - {"train"}
            for name, (_, loose) in inner.items()
        ):
            return folders
        turned: Folders = defaultdict(list)
        for name, (below, _) in inner.items():
            for part, entries in below.items():
                turned[str(roles.part_named(part))] += [
                    (n, f"{name}/{rest}") for n, rest in entries
                ]
        return dict(turned)

    def is_class(self, train: str, folders: Folders) -> bool:
        """Whether a training folder with no held-out one beside it is a class, as beside bus/."""
        others = [
            name
            for name in folders
            if name != train and not roles.has_role(name) and not roles.part_mentioned(name)
        ]
        if train in self.insisted and any(name in self.insisted for name in others):
            return True
        is_outnumbered = sum(len(folders[name]) for name in others) >= len(folders[train])
        if is_outnumbered and len(others) > 1 and not self.insisted:
            name, rest = folders[train][0]
            raise UserError(
                f"In {self.path}, {train}/ could be the training part, or a class like "
                f"{some_of(f'{other}/' for other in others)}. Name it alone, as in "
                f"--config.data.source={self.path / name.removesuffix(rest)}; or, if the folders "
                f"are the classes, {INSIST}."
            )
        return False

    def refuse_false_classes(self, classes: Folders) -> None:
        doubtful = {name: classes[name] for name in classes if name not in self.insisted}
        # Both are everyday classes too, and masks beside their pictures have gone by now.
        suspects = [
            name
            for name in doubtful
            if (self._is_role(name, classes) and name.casefold() not in ("train", "mask"))
            or _holds_parts(doubtful[name])
        ] or roles.differing_by_part(doubtful)
        versions = [name for name in doubtful if roles.is_version(name)]
        if trees := self._parallel(doubtful) or (versions if len(versions) > 1 else []):
            name, rest = classes[trees[0]][0]
            raise UserError(
                f"{self.path} has parallel folders, {some_of(f'{tree}/' for tree in trees)}, which "
                "look like versions or parts of one set and not like classes. Name one of them, as "
                f"in --config.data.source={self.path / name.removesuffix(rest)}; or, if they are "
                f"the classes, {INSIST}."
            )
        if suspects:
            names = [name for entries in classes.values() for name, _ in entries]
            raise UserError(
                f"{self.path} has no class folders, or not only those: "
                f"{some_of(f'{name}/' for name in suspects)} looks like a part of a data set. "
                f"{advice(names)} If the folders are the classes, {INSIST}."
            )

    def _is_role(self, name: str, siblings: Iterable[str]) -> bool:
        is_free = name not in self.insisted
        return is_free and roles.has_role(name) and not roles.has_opposite(name, siblings)

    def _is_copy(self, name: str, folders: Folders) -> bool:
        entries = folders[name]
        if name in self.insisted or roles.part_named(name) or not has_classes(entries):
            return False
        others = folders.keys() - {name}
        inside = sum(not others.isdisjoint(composed(rest).split("/")[:-1]) for _, rest in entries)
        return 2 * inside > len(entries)

    def _without(self, folders: Folders, name: str, reason: str) -> Folders:
        self.notes.append(f"Not using {name}/ ({len(folders[name]):,} images): {reason}.")
        return {other: entries for other, entries in folders.items() if other != name}

    def _parallel(self, folders: Folders) -> list[str]:
        """Those that have mostly the same subfolders. Dates under classes are no such case."""
        inner = {
            name: {below for below in descend(entries)[0] if not _DATE.fullmatch(below)}
            for name, entries in folders.items()
            if has_classes(entries)
        }
        counts = Counter(below for names in inner.values() for below in names)
        return [
            name
            for name, names in inner.items()
            if sum(counts[below] > 1 for below in names) >= max(2, len(names) / 2)
        ]

    def _in_mask_folders(self, stems: dict[str, str]) -> set[str]:
        by_folder, children = defaultdict(list), defaultdict(set)
        for name in stems:
            by_folder[posixpath.dirname(name)].append(name)
        marked: dict[tuple[str, str], list[str]] = defaultdict(list)
        for folder, names in by_folder.items():
            steps = folder.split("/")
            for depth, step in enumerate(steps):
                children["/".join(steps[:depth])].add(step)
            if depths := [d for d, step in enumerate(steps) if roles.is_annotations(step)]:
                marked["/".join(steps[: depths[0]]), steps[depths[0]]] += names
        masks: set[str] = set()
        inside = {name for names in marked.values() for name in names}
        pictures = (
            {posixpath.basename(stems[name]) for name in stems.keys() - inside} if inside else set()
        )
        for (parent, folder), names in marked.items():
            twins = sum(posixpath.basename(stems[name]) in pictures for name in names)
            is_paired = 2 * twins > len(names) or any(map(roles.is_storage, children[parent]))
            # "mask" alone is as likely a class, whose files are numbered like its neighbours'.
            is_class = folder.casefold() == "mask" and not any(
                map(roles.is_storage, children[parent])
            )
            if is_paired and not is_class and self._is_role(folder, children[parent]):
                masks.update(names)
        return masks


def _holds_parts(entries: Entries) -> bool:
    """Whether it is a whole data set, with a training part beside another, each with classes."""
    inner = descend(entries)[0]
    parts = {roles.part_named(name) for name, below in inner.items() if has_classes(below)}
    return "train" in parts and bool(parts & {"val", "test"})


def is_unsorted(entries: Entries) -> bool:
    """Loose images, or only folders such as images/ and unknown/, which some loaders need."""
    if not has_classes(entries):
        return True
    below = descend(entries)[0]
    return all(
        (len(below) == 1 and name.casefold() == "unknown")
        or (roles.has_role(name) and name.casefold() not in _ALSO_CLASSES and is_unsorted(inner))
        for name, inner in below.items()
    )
