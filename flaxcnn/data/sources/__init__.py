"""Each kind of source has a file here, and reports its images and labels as a `Listing`."""

import difflib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from flaxcnn.config import DataConfig
from flaxcnn.data import packed
from flaxcnn.data.listing import Listing
from flaxcnn.data.sources import arrays, cifar, examples, folder, table_file, tfds, tree
from flaxcnn.data.walk import Files, Folder, Zip
from flaxcnn.errors import UserError

_SOURCES = (
    "Use digits, cifar10, cifar100, tfds:NAME, a folder, a .zip or .tar, an .npz, or a table "
    "(.csv, .tsv, .parquet)."
)


def is_name(source: str) -> bool:
    """Whether `source` names a published set, and not a path."""
    return source in ("digits", *cifar.LAYOUTS) or source.startswith("tfds:")


def exists(source: str) -> bool:
    return is_name(source) or Path(source).expanduser().exists()


def list_given(data: Mapping[str, Any], multilabel: bool) -> Listing:
    """Arrays under the keys of an .npz, or sources of examples under the names of parts."""
    if not isinstance(data, Mapping):
        raise UserError(
            f"data must be a dict, not a {type(data).__name__}: "
            "{'x_train': images, 'y_train': labels} or {'train': source}."
        )
    if any(part in data for part in examples.PARTS):
        return examples.list_examples(data, multilabel)
    return arrays.list_mapping(data, multilabel)


def list_source(
    config: DataConfig, multilabel: bool, rules: int, known_classes: Collection[str] = ()
) -> Listing:
    source = config.source
    if source == "digits":
        return arrays.list_digits()
    if source in cifar.LAYOUTS:
        return cifar.list_cifar(cifar.download(source))
    if source.startswith("tfds:"):
        return tfds.list_tfds(source.removeprefix("tfds:"))
    path = _existing(source)
    suffix = path.suffix.lower()
    if path.is_dir() and (unpacked := cifar.find_unpacked(path)):
        return cifar.list_cifar(unpacked)
    if path.is_file() and suffix in table_file.SUFFIXES:
        return tree.list_table(path, config, multilabel)
    if path.is_file() and suffix == ".npz":
        return arrays.list_npz(path, multilabel)
    if path.is_file() and suffix in packed.TAR_SUFFIXES and cifar.is_archive(path):
        return cifar.list_cifar(path)
    files = _files(path)
    cifar.refuse_python_version(path, files.all_names)
    if rules == 1:
        return folder.list_folders(files, files.image_names(), path, known_classes, None)
    try:
        return tree.list_tree(files, path, config, multilabel, known_classes).noting(*files.notes())
    except UserError as error:
        raise UserError(" ".join([str(error), *files.notes()])) from None


def refuse_unused_options(config: DataConfig, is_given: bool) -> None:
    """Only tables have columns, and only files have names."""
    path = Path(config.source).expanduser()
    has_files = not (is_given or is_name(config.source) or path.suffix.lower() == ".npz")
    is_table = has_files and path.suffix.lower() in table_file.SUFFIXES
    applies = dict.fromkeys(tree.TABLE_OPTIONS, has_files and not config.label_pattern)
    applies |= {"image_folder": is_table, "label_pattern": has_files and not is_table}
    for option, can_apply in applies.items():
        if getattr(config, option) and not can_apply:
            needs = "a folder or an archive" if option == "label_pattern" else "a table"
            raise UserError(f"data.{option} needs {needs} as data.source. Remove that setting.")


def _files(path: Path) -> Files:
    if path.is_dir():
        return Folder(path)
    if path.suffix.lower() == ".zip":
        return Zip(path)
    if path.suffix.lower() in packed.TAR_SUFFIXES:
        return packed.open_tar(path)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UserError(f"{path} is a workbook. Save its sheet of labels as 'CSV UTF-8'.")
    raise UserError(f"{path} is not a kind of data that flaxcnn reads. {_SOURCES}")


def _existing(source: str) -> Path:
    if not source:
        raise UserError("This config needs your images. Add --config.data.source=FOLDER.")
    path = Path(source).expanduser()
    if not path.exists():
        siblings = [str(sibling) for sibling in sorted(path.parent.glob("*"))]
        near = difflib.get_close_matches(path.name, ["digits", *cifar.LAYOUTS], n=1)
        near = near or difflib.get_close_matches(str(path), siblings, n=1, cutoff=0.9)
        hint = f"Did you mean {near[0]!r}?" if near else _SOURCES
        raise UserError(f"The data source {source!r} does not exist. {hint}")
    return path
