"""A folder or an archive, whose labels may be in its folders, its file names or its tables."""

import dataclasses
import functools
import os
import posixpath
from collections.abc import Collection
from pathlib import Path

import numpy as np

from flaxcnn.config import DataConfig
from flaxcnn.data.listing import Listing, some_of
from flaxcnn.data.sources import folder, roles, table_search
from flaxcnn.data.sources.layout import Layout
from flaxcnn.data.sources.locate import Locator
from flaxcnn.data.sources.table import Sheet, are_placeholders, list_tables
from flaxcnn.data.walk import Files, Folder
from flaxcnn.errors import UserError

TABLE_OPTIONS = ("image_column", "label_column", "group_column", "split_column")


def list_table(path: Path, config: DataConfig, multilabel: bool) -> Listing:
    images = path.parent
    if config.image_folder:
        given = Path(config.image_folder).expanduser()
        images = images / given if (images / given).is_dir() else given
        if not images.is_dir():
            raise UserError(f"data.image_folder is {config.image_folder!r}, which is no folder.")
    files = Folder(images)
    table = table_search.read(Folder(path.parent), path.name)
    part = roles.part_mentioned(path.stem)
    sheet = dataclasses.replace(Sheet.of(table, Locator(files, part=part), config), part=None)
    return _with_parts_of_paths(list_tables([sheet], files, multilabel), config)


def list_tree(
    files: Files, path: Path, config: DataConfig, multilabel: bool, known_classes: Collection[str]
) -> Listing:
    """A table of labels wins over folders, unless it covers few of their images."""
    images, judge = files.image_names(), Layout(path, config.classes or known_classes)
    if config.label_pattern:
        return folder.list_by_pattern(files, images, judge, config.label_pattern)
    by_folder: Listing | UserError
    try:
        by_folder = folder.list_folders(files, images, path, known_classes, judge)
    except UserError as error:
        by_folder = error
    sheets, doubts, guesses = table_search.label_tables(files, config)

    def from_tables(chosen: list[Sheet]) -> Listing:
        listing = _with_parts_of_paths(
            list_tables(table_search.one_set(chosen, path), files, multilabel), config
        )
        if isinstance(by_folder, Listing) and config.split_column is None:
            listing = _with_held_out_folder(listing, by_folder)
        if (unlisted := len(images) - len(set(listing.keys))) > 0:
            return listing.noting(f"Not using {unlisted:,} of the {len(images):,} images.")
        return listing

    wants_table = any(getattr(config, option) for option in TABLE_OPTIONS)
    if isinstance(by_folder, UserError) or len(by_folder.classes) < 2 or wants_table:
        if sheets:
            return from_tables(sheets)
        if doubts:
            raise doubts[0][1]
        if guesses and (wants_table or isinstance(by_folder, UserError)):
            raise UserError(
                f"The tables in {path} look like a model's guesses or an audit: "
                f"{some_of(guesses)}. To use one as the labels, name it as data.source."
                + (f" Otherwise: {by_folder}" if isinstance(by_folder, UserError) else "")
            )
        if isinstance(by_folder, UserError):
            raise by_folder
        if wants_table:
            raise UserError(
                f"{path} has no table of labels, so the data.*_column options cannot apply."
            )
        return by_folder
    named = [sheet for sheet in sheets if not sheet.columns.is_guess]
    rows = sum(len(sheet.table.row_numbers) for sheet in named if sheet.part in (None, "train"))
    if 2 * rows > (~by_folder.is_held_out).sum():
        return from_tables(named)
    if not by_folder.is_held_out.any():
        by_folder = _with_held_out_table(by_folder, files, config)
    names = [sheet.table.name for sheet in sheets] + [name for name, _ in doubts]
    if names and not by_folder.held_out.startswith(tuple(names)):
        return by_folder.noting(
            f"The labels come from the folders. To use {some_of(names)} instead, name it as "
            "data.source."
        )
    return by_folder


def _with_parts_of_paths(listing: Listing, config: DataConfig) -> Listing:
    """A table that gives no parts keeps those of its images' folders."""
    if listing.is_held_out.any() or config.split_column is not None:
        return listing
    # The folders above all of the images, such as ~/dev, say nothing about any one of them.
    root = os.path.commonprefix(list(listing.keys)).rfind("/") + 1  # noqa: RUF071
    parts = np.array([roles.part_of_path(name[root:]) or "" for name in listing.keys])
    held_out = next((part for part in ("val", "test") if part in parts), None)
    if not held_out or "train" not in parts:
        return listing
    is_used = np.isin(parts, ("", "train", held_out))
    listing = dataclasses.replace(
        listing, is_held_out=parts == held_out, held_out=f"{held_out} folder"
    ).take(is_used)
    unused = f"Not using the {(~is_used).sum():,} rows of other parts."
    return listing if is_used.all() else listing.noting(unused)


def _with_held_out_folder(listing: Listing, by_folder: Listing) -> Listing:
    """A table may label only the training images, while the held-out ones are in class folders."""
    extra = by_folder.take(by_folder.is_held_out)
    is_apart = not listing.is_held_out.any() and set(extra.keys).isdisjoint(listing.keys)
    if not (len(extra.keys) and is_apart and set(extra.classes_of()) <= set(listing.classes)):
        return listing
    extra = extra.relabel(listing.classes)
    return _joined(listing, extra.with_label_rows() if listing.labels.ndim == 2 else extra)


def _joined(listing: Listing, held_out: Listing) -> Listing:
    groups = listing.groups
    if groups is not None:
        groups = np.concatenate([groups, groups.max() + 1 + np.arange(len(held_out.keys))])
    return dataclasses.replace(
        listing,
        keys=np.concatenate([listing.keys, held_out.keys]),
        labels=np.concatenate([listing.labels, held_out.labels]),
        is_held_out=np.concatenate([listing.is_held_out, held_out.is_held_out]),
        held_out=held_out.held_out,
        groups=groups,
    )


def _with_held_out_table(listing: Listing, files: Files, config: DataConfig) -> Listing:
    """Training images are often sorted into folders while a table labels the held-out ones."""
    locator = functools.cache(functools.partial(Locator, files))

    def sheet_of(name: str, part: str) -> Sheet:
        place = locator(posixpath.dirname(name), part)
        return Sheet.of(table_search.read(files, name), place, config, listing.classes)

    for part, (name, *shards) in table_search.held_out_tables(files):
        try:
            sheet = sheet_of(name, part)
        except UserError:  # It is some other text.
            continue
        given = sheet.columns.labels
        labels = given if len(given) > 1 else list(filter(None, sheet.table.columns[given[0]]))
        if 2 * sum(map(set(listing.classes).__contains__, labels)) <= len(labels):
            continue
        try:
            sheets = [sheet, *(sheet_of(shard, part) for shard in shards)]
            extra = list_tables(sheets, files, multilabel=False)
        except UserError as error:
            listing = listing.noting(f"Not using {name}: {error}")
            continue
        if extra.is_held_out.all() and not (part == "test" and are_placeholders(extra.labels)):
            # A class that only this table has is refused later, by its name.
            classes = tuple(dict.fromkeys(listing.classes + extra.classes))
            notes = [n for n in listing.notes if roles.part_mentioned(n.split("/")[0]) != part]
            return dataclasses.replace(
                _joined(listing.relabel(classes), extra.relabel(classes)),
                held_out=f"{name} table",
                skipped=listing.skipped + extra.skipped,
                notes=(*notes, *extra.notes),
            )
    return listing
