"""Where flaxcnn keeps reusable files, and how it writes files atomically."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from flaxcnn.errors import UserError

PARTIAL_SUFFIX = ".partial"


def cache_dir(kind: str) -> Path:
    """The folder for one kind of file that can be made again: downloads, images, programs."""
    return Path(os.environ.get("FLAXCNN_CACHE") or platformdirs.user_cache_dir("flaxcnn")) / kind


def local_path(path: str | Path) -> Path:
    """Refuses a URL, which `Path` would take for a folder named after its scheme."""
    # `Path` may have dropped a slash already. One letter is a Windows drive.
    if url := re.match(r"([A-Za-z][A-Za-z0-9+.-]+):[/\\]+(.*)", str(path)):
        raise UserError(
            f"{url[1]}://{url[2]} is a URL, and flaxcnn needs a folder. Mount the bucket, for "
            "example with gcsfuse or mount-s3, and give a path within it."
        )
    return Path(path).expanduser()


def check_output(flag: str, path: Path, suffix: str) -> None:
    """Check a name before the work starts, so that a typo wastes no time and replaces no file."""
    if path.suffix.lower() != suffix or not path.parent.is_dir():
        raise UserError(f"{flag} must end in {suffix} and be in a folder that exists, not {path}.")


def check_replaceable(flag: str, path: Path, kind: str, is_ours: Callable[[Path], bool]) -> None:
    """Results replace earlier ones, but not the labels or arrays that have the same suffix."""
    if path.is_dir() or (path.exists() and path.stat().st_size and not is_ours(path)):
        raise UserError(
            f"{path} exists and is not an earlier {kind}. Move it, or choose another {flag}."
        )


def starts_with(path: Path, *starts: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(max(map(len, starts))).startswith(starts)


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


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read a JSON record, refusing one that a later release wrote."""
    try:
        record = read_json(path)
        version = int(record["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    if version > newest:
        raise UserError(
            f"{path} has format version {version}, and this flaxcnn reads up to {newest}. "
            "Upgrade flaxcnn to open it."
        )
    return record


def parse_json(content: bytes, path: Path) -> Any:
    try:
        return json.loads(content)
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None
