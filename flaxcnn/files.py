"""Where flaxcnn keeps reusable files, and how it writes a file that a crash cannot tear."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from flaxcnn.errors import UserError

PARTIAL_SUFFIX = ".partial"


def cache_dir(kind: str) -> Path:
    """The folder for one kind of file that can be made again: downloads, images, programs."""
    return Path(os.environ.get("FLAXCNN_CACHE") or platformdirs.user_cache_dir("flaxcnn")) / kind


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It replaces `path` on success, and is removed on failure."""
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return parse_json(path.read_bytes(), path)


def parse_json(content: bytes, path: Path) -> Any:
    try:
        return json.loads(content)
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None
