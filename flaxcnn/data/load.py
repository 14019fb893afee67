"""From a source to a `Dataset`: list, check, decode, split."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from flaxcnn import console
from flaxcnn.config import IN_MEMORY, DataConfig
from flaxcnn.data import checks, duplicates, reading, sizing, sources, split
from flaxcnn.data.dataset import NO_DIGESTS, RULES, Dataset, Framing, Images, Kept, Skipped, Split
from flaxcnn.data.listing import Listing, composed
from flaxcnn.data.sources import roles
from flaxcnn.data.views import select
from flaxcnn.errors import UserError

DEFAULT_VALIDATION_FRACTION = 0.2


def load_dataset(
    config: DataConfig,
    seed: int,
    *,
    data: Mapping[str, Any] | None = None,
    multilabel: bool = False,
    channels: int | None = None,
    interpolation: Literal["bilinear", "bicubic"] = "bilinear",
    enlarge: bool = False,
    seen: np.ndarray = NO_DIGESTS,
    kept: Kept | None = None,
    resized_crop: bool = False,
) -> Dataset:
    """`data` has arrays or Grain sources, and takes the place of `config.source`.

    `channels` is the number that the starting weights take, and `seen` has the digests of images
    that they trained on. A split avoids those. `kept` comes from a run that has begun.
    `resized_crop` says that training takes random resized crops.
    """
    seed = seed if config.split_seed is None else config.split_seed
    rules = kept.rules if kept else config.rules or RULES
    source = config.source if data is None else IN_MEMORY
    sources.refuse_unused_options(config, data is not None)
    listing = _checked(_list(config, data, multilabel, rules), config, rules, source)

    size = kept.image_size if kept else sizing.image_size(config, listing, enlarge)
    framing = Framing(size, 3, config.resize, config.crop_fraction, interpolation, rules=rules)
    framing = reading.with_pixels(framing, listing, config.pixel_range, channels, source)
    if framing.pixel_range:
        low, high = framing.pixel_range
        listing = listing.noting(f"Pixel values from {low:g} to {high:g} become black to white.")
    finds_copies = rules > 1 and config.duplicates == "separate" and not listing.is_published
    chosen = config.classes and sorted(listing.classes)
    crops_originals = resized_crop and sizing.suits_cropping_originals(listing, framing)
    cache_gb = 0 if crops_originals else config.cache_gb
    read = reading.read(listing, framing, source, cache_gb, chosen, finds_copies)
    copies = None
    if finds_copies:
        insists, known = config.classes is not None, kept.copies if kept else None
        read, copies = duplicates.settle(read, framing, source, multilabel, insists, known)
    # Again, since a class may have lost all its images.
    listing = checks.settle_classes(read.listing, source)
    listing = listing.with_label_rows() if multilabel else listing
    read = dataclasses.replace(read, listing=listing)

    has_own_part = bool(listing.is_held_out.any())
    if has_own_part:
        is_test, held_out = listing.is_held_out, listing.held_out
    else:
        is_test, held_out = _hold_out(config, listing, read.digests, seed, seen, source)
    trained = len(listing.classes_of(~is_test))
    if config.train_examples is not None and config.train_examples < trained:
        raise UserError(
            f"data.train_examples is {config.train_examples}, too few for one image of each class. "
            f"Use {trained} or more."
        )
    for note in listing.notes:
        console.say(note)
    return Dataset(
        listing.classes,
        framing,
        _sample(read.take(~is_test), config.train_examples, seed),
        _sample(read.take(is_test), config.test_examples, seed),
        held_out,
        listing.skipped,
        is_test_set=has_own_part
        and any(word in held_out.casefold() for word in roles.PARTS["test"]),
        copies=copies,
        notes=listing.notes,
        crops_originals=crops_originals,
        unused_options=() if kept else tuple(_unused(config, listing, framing, enlarge)),
    )


def load_labelled(
    source: str | Mapping[str, Any],
    classes: Sequence[str],
    framing: Framing,
    *,
    multilabel: bool = False,
    trained_with: DataConfig | None = None,
) -> tuple[Split, tuple[Skipped, ...]]:
    """A source's held-out part, or all of it, labelled by a trained model's `classes`.

    A source that needs them gets the columns or the pattern that the model was `trained_with`.
    """
    known = [composed(name) for name in classes]
    name, data = (source, None) if isinstance(source, str) else (IN_MEMORY, source)

    def list_with(**options: Any) -> Listing:
        return _list(DataConfig(source=name, **options), data, multilabel, framing.rules, known)

    listing = _best_reading(list_with, known, name, trained_with or DataConfig())
    if listing.is_held_out.any():
        listing = listing.take(listing.is_held_out)
    if not len(listing.keys):
        raise UserError(f"{name} has no labelled images. Choose another source.")
    checks.require_known(listing, known, name)
    undeclared: tuple[str, ...] = ()
    if listing.declares_classes and listing.labels.ndim == 2:
        declared = set(map(composed, listing.classes))
        undeclared = tuple(label for label in classes if composed(label) not in declared)
    listing = listing.relabel(tuple(classes))
    reading.channels(listing, framing, framing.channels, name)
    read = reading.read(listing, framing, name, DataConfig.cache_gb)
    if multilabel:
        read = dataclasses.replace(read, listing=read.listing.with_label_rows())
    for note in read.listing.notes:
        console.say(note)
    return dataclasses.replace(_split_of(read), undeclared=undeclared), read.listing.skipped


def _best_reading(
    list_with: Callable[..., Listing], known: Sequence[str], source: str, trained_with: DataConfig
) -> Listing:
    """With the options that the model was trained with, where they fit this source."""
    options = "image_column", "label_column", "label_pattern"
    hints = {key: value for key in options if (value := getattr(trained_with, key))}
    try:
        hinted = list_with(**hints)
    except UserError:
        if not hints:
            raise
        return list_with()
    places = {Path(each).expanduser().resolve() for each in (source, trained_with.source)}
    if not trained_with.label_pattern or len(places) == 1:
        return hinted
    try:
        own = list_with()
    except UserError:
        return hinted
    if not set(own.classes_of()) <= set(known):
        return hinted
    # Sorting photos into folders corrects a few of their names. Batches agree only by chance.
    by_name, by_folder = (_labelled_keys(each.relabel(tuple(known))) for each in (hinted, own))
    if len(by_name & by_folder) < 0.75 * len(by_name):
        return hinted.noting("The labels come from data.label_pattern, and not from the folders.")
    return own.noting("The labels come from the source itself, and not from data.label_pattern.")


def _labelled_keys(listing: Listing) -> set[tuple[str, bytes]]:
    rows = zip(listing.keys, listing.with_label_rows().labels, strict=True)
    return {(key, np.flatnonzero(row).tobytes()) for key, row in rows}


def with_validation(
    dataset: Dataset, fraction: float, seed: int, seen: np.ndarray = NO_DIGESTS
) -> Dataset:
    """Move a share of the training images to `validation`, by the rules of any other split."""
    train = dataset.train
    marked = split.choose(train.labels, train.digests, train.groups, fraction, seed, seen)
    if not marked.any():
        raise UserError("The training images are too few to spare some for validation. Add more.")

    def part(rows: np.ndarray) -> Split:
        return _split(
            dataset.classes,
            select(train.images, rows),
            train.labels[rows],
            train.digests[rows],
            train.names and tuple(train.names[row] for row in rows),
            None if train.groups is None else train.groups[rows],
            lambda row: train.name_of(rows[row]),
        )

    kept, moved = part(np.flatnonzero(~marked)), part(np.flatnonzero(marked))
    return dataclasses.replace(dataset, train=kept, validation=moved)


def _list(
    config: DataConfig,
    data: Mapping[str, Any] | None,
    multilabel: bool,
    rules: int,
    known_classes: Sequence[str] = (),
) -> Listing:
    if data is None:
        listing = sources.list_source(config, multilabel, rules, known_classes)
    else:
        listing = sources.list_given(data, multilabel)
    if rules > 1 or listing.declares_classes:
        listing = checks.without_unlabelled(listing, config.classes or known_classes)
    return listing


def _checked(listing: Listing, config: DataConfig, rules: int, source: str) -> Listing:
    if config.fold > (config.folds or config.fold):
        raise UserError(f"data.fold must be from 1 to {config.folds}, not {config.fold}.")
    if config.classes is not None:
        listing = checks.keep_classes(listing, config.classes, source)
    elif rules > 1 and not listing.declares_classes:
        checks.check_spellings(listing, source)
        checks.check_discrete(listing, source)
    if config.folds is not None and listing.is_held_out.any():
        listing = listing.noting(f"The folds leave the {listing.held_out} unread.")
    if config.validation_fraction is not None or config.folds is not None:
        listing = listing.take(~listing.is_held_out)
    checks.check_groups(listing, source)
    return checks.settle_classes(listing, source)


def _unused(
    config: DataConfig, listing: Listing, framing: Framing, enlarge: bool
) -> Iterator[tuple[str, str]]:
    if config.pixel_range and not reading.has_deep_images(listing):
        yield "data.pixel_range", "no image has more than 8 bits"
    if listing.shape:
        if not enlarge:
            yield "data.auto_size", "arrays keep their size unless data.image_size is set"
        height, width = framing.stored_size
        if listing.shape[0] * width == listing.shape[1] * height:
            yield "data.resize", "the images have the shape of the model's input already"


def _hold_out(
    config: DataConfig,
    listing: Listing,
    digests: np.ndarray,
    seed: int,
    seen: np.ndarray,
    source: str,
) -> tuple[np.ndarray, str]:
    """The rows to hold out, and that choice in words."""
    labels, groups = listing.labels, listing.groups
    fraction = config.validation_fraction or DEFAULT_VALIDATION_FRACTION
    by = f" by {listing.grouped_by}" if listing.grouped_by else ""

    def choose(avoided: np.ndarray) -> np.ndarray:
        if config.folds is None:
            return split.choose(labels, digests, groups, fraction, seed, avoided)
        together = digests if groups is None else groups
        folds = split.folds(split.strata(labels), digests, together, config.folds, seed)
        is_empty = len(np.unique(folds)) < config.folds  # Refused at the first fold, not the last.
        return (
            (folds == config.fold - 1)
            & (not is_empty)
            & ~np.isin(together, together[np.isin(digests, avoided)])
        )

    if config.folds is None:
        words = f"{100 * fraction:g}% split{by}, seed {seed}"
        lack = "no class with two different images"
    else:
        words = f"fold {config.fold} of {config.folds}{by}, seed {seed}"
        lack = f"too few different images for {config.folds} folds"
    if by:
        scope = f"for {config.folds} folds" if config.folds else "in its classes"
        lack = f"too few values of {listing.grouped_by} {scope}"
    is_test = choose(seen)
    if len(seen) and is_test.sum() < choose(NO_DIGESTS).sum():
        words += ", less what model.pretrained trained on"
        lack = "too few images that the weights in model.pretrained have not trained on"
    fix = "" if groups is None else f", or if near-copies are not a leak here, {duplicates.KEEP}"
    fix = ", or set data.group_column to another column or to ''" if by else fix
    if config.folds is None and groups is not None and len(listing.classes_of(is_test)) == 1:
        ungrouped = split.choose(labels, digests, None, fraction, seed, seen)
        if len(listing.classes_of(ungrouped)) > 1:
            raise UserError(
                f"Split{by or ' by near-copies'}, {source} can hold out only the class "
                f"{listing.classes_of(is_test)[0]!r}, so a score would mean little. Add more "
                f"images{fix}."
            )
    if not is_test.any() or is_test.all():
        raise UserError(
            f"{source} has {lack}, so none can be held out for evaluation. Add more images{fix}."
        )
    return is_test, words


def _sample(read: reading.Read, count: int | None, seed: int) -> Split:
    if count is not None:
        read = read.take(split.sample(split.strata(read.listing.labels), read.digests, count, seed))
    return _split_of(read)


def _split_of(read: reading.Read) -> Split:
    part, images = read.listing, reading.loaded(read.images)
    names = tuple(part.keys) if part.has_names else None
    return _split(part.classes, images, part.labels, read.digests, names, part.groups, part.name_of)


def _split(
    classes: tuple[str, ...],
    images: Images,
    labels: np.ndarray,
    digests: np.ndarray,
    names: Sequence[str] | None,
    groups: np.ndarray | None,
    name_of: Callable[[int], str],
) -> Split:
    fingerprint = hashlib.sha256(ascii(classes).encode())
    fingerprint.update(digests.astype("<u8").tobytes() + labels.astype("<i4").tobytes())
    return Split(images, labels, fingerprint.hexdigest()[:16], digests, names, groups, name_of)
