"""Checks of a source's classes, before any image is decoded."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from flaxcnn.data.listing import Listing, composed, some_of
from flaxcnn.errors import UserError, suggest

# The share of a source that may be unreadable, missing or labelled twice.
MAX_BAD_SHARE = 0.05
# Half stars, or grades in steps of a half, give fewer.
_MOST_FRACTIONS = 10
INSIST = "list them in data.classes"
# What copying leaves around a name: terminal colours, HTML and Markdown.
_MARKUP = re.compile(r"\x1b\[[\d;]*m|</?[a-z]+>|&nbsp;?|\*\*")


def without_unlabelled(listing: Listing, insisted: Sequence[str]) -> Listing:
    """Beside classes that are whole numbers, -1 marks an image that has no label."""
    if listing.labels.ndim == 2:
        return listing
    count, others = len(listing.keys), tuple(name for name in listing.classes if name != "-1")
    listing = listing.take(listing.labels >= 0)
    if "-1" not in insisted and len(others) > 1 and all(map(str.isdecimal, others)):
        listing = listing.relabel(others)
    if count == len(listing.keys):
        return listing
    return listing.noting(f"Left out {count - len(listing.keys):,} images with the label -1.")


def check_spellings(listing: Listing, source: str) -> None:
    alike = defaultdict(list)
    for name in listing.classes:
        bare = _MARKUP.sub("", unicodedata.normalize("NFKC", name)).strip().casefold()
        plain = re.sub(r"(?<=\w)[\s_-]+(?=[^\W\d])|\s+", "_", bare)
        alike[re.sub(r"^(-?\d+)\.0+$", r"\1", plain)].append(name)
    if slips := [" and ".join(map(repr, names)) for names in alike.values() if len(names) > 1]:
        raise UserError(
            f"{source} has classes that differ only in spelling: {some_of(slips)}. Give each class "
            f"one spelling or, if they really are different classes, {INSIST}."
        )


def check_discrete(listing: Listing, source: str) -> None:
    fractions = [name for name in listing.classes if re.fullmatch(r"-?\d*\.\d*[1-9]\d*", name)]
    if len(fractions) > _MOST_FRACTIONS and 2 * len(fractions) > len(listing.classes):
        raise UserError(
            f"The labels of {source} look like measurements: {some_of(fractions)}. Sort them into "
            f"classes, set data.label_column or, if each value is a class, {INSIST}."
        )


def check_groups(listing: Listing, source: str) -> None:
    if listing.group_fault:
        raise UserError(listing.group_fault)
    if listing.groups is None:
        return
    is_held_out = listing.is_held_out
    rows = np.flatnonzero(is_held_out & np.isin(listing.groups, listing.groups[~is_held_out]))
    if names := [listing.name_of(row) for row in rows.tolist()]:
        raise UserError(
            f"{len(rows):,} images in the {listing.held_out} of {source} share their "
            f"{listing.grouped_by} with training images: {some_of(names)}. "
            "Set data.validation_fraction=0.2 to split the training images by group, or "
            "data.group_column='' to use the parts as they are."
        )


def keep_classes(listing: Listing, names: Sequence[str], source: str) -> Listing:
    wanted = {composed(name) for name in names}
    if unknown := sorted(wanted.difference(listing.classes)):
        raise UserError(
            f"data.classes names {some_of(map(repr, unknown))}, which {source} lacks. "
            f"{_nearest(unknown[0], listing.classes)}"
        )
    return listing.relabel(tuple(name for name in listing.classes if name in wanted))


def require_known(listing: Listing, known: Sequence[str], source: str) -> None:
    if unknown := [name for name in listing.classes_of() if name not in known]:
        hint = _nearest(unknown[0], known)
        if not listing.has_names and all(map(str.isdecimal, unknown)):
            hint = "To say what these numbers mean, add the names under the key 'classes'."
        raise UserError(
            f"{source} has classes that the model does not know: {some_of(map(repr, unknown))}. "
            f"{hint}"
        )


def settle_classes(listing: Listing, source: str) -> Listing:
    """Check that the classes can be learned, and drop those without images. Keeps every row."""
    trained = listing.classes_of(~listing.is_held_out)
    if not trained and listing.is_held_out.any():
        raise UserError(
            f"{source} has no images to train on, only its {listing.held_out}. Add a training "
            "part, or name that table or folder itself as data.source."
        )
    if len(trained) < 2:
        found = f"only the class {trained[0]!r}" if trained else "no images"
        raise UserError(
            f"{source} has {found} to train on. Training needs at least two classes, such as "
            "folders cats/ and dogs/."
        )
    if listing.declares_classes:
        return listing
    if absent := [name for name in listing.classes_of(listing.is_held_out) if name not in trained]:
        raise UserError(
            f"The {listing.held_out} of {source} has classes with no training images: "
            f"{some_of(map(repr, absent))}. Rename or remove them; the training classes are "
            f"{some_of(map(repr, trained), 10)}."
        )
    return listing.relabel(trained)


def _nearest(name: str, classes: Sequence[str]) -> str:
    """Like `suggest`, without listing a thousand classes."""
    hint = suggest(name, classes)
    return hint if hint.endswith("?") else f"Choose from: {some_of(classes, 10)}."
