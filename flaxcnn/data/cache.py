"""Decode a source once, in parallel, and keep the result until its files change.

Each source, selection and framing has one folder. It holds an index (every file's digest, and the
unreadable ones' reasons) and, within the size budget, the pixels. Both are named after the state
of the files, and appear only when complete.
"""

import dataclasses
import errno
import importlib.util
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import filelock
import numpy as np

from flaxcnn import files
from flaxcnn.data.dataset import Framing, Images
from flaxcnn.data.images import UnreadableImage, read_image
from flaxcnn.data.listing import Originals, digest, name_for
from flaxcnn.data.views import Decoded, Mapped
from flaxcnn.errors import UserError
from flaxcnn.host import core_count
from flaxcnn.progress import track

T = TypeVar("T")

# Raise this when read_image gives other pixels, or the files here change form.
_VERSION = 2
_NOT_WRITABLE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOTDIR


@dataclass(frozen=True)
class Scanned:
    """One row per key, including the unreadable ones."""

    images: Images
    digests: np.ndarray
    unreadable: dict[int, str]


def fits(count: int, framing: Framing, cache_gb: float) -> bool:
    return count * math.prod(framing.stored_size) * framing.channels <= cache_gb * 1e9


def scan(
    originals: Originals, keys: np.ndarray, framing: Framing, selection: object, keep_pixels: bool
) -> Scanned:
    """`selection` tells apart the subsets of one source, so that they do not evict each other."""
    slot = originals.location, selection, dataclasses.astuple(framing)
    folder = files.cache_dir("images") / name_for(slot)
    # Installing the HEIC extra makes more files readable.
    decoder = _VERSION, importlib.util.find_spec("pillow_heif") is not None
    state = name_for((decoder, [(key, originals.stamp(key)) for key in keys.tolist()]))
    index, pixels = folder / f"{state}.json", folder / f"{state}.pixels"
    decoded = Decoded(originals, keys, framing)
    with locked(folder):
        has_pixels = pixels.exists() and pixels.stat().st_size == math.prod(decoded.shape)
        found = _read_index(index) if has_pixels or not keep_pixels else None
        if found is None:
            for stale in folder.iterdir():
                stale.unlink()
            found = _build(decoded, pixels if keep_pixels else None)
            files.write_json(index, found)
        images = Mapped(pixels, decoded.shape) if keep_pixels else decoded
    return Scanned(images, np.array(found["digests"], np.uint64), dict(found["unreadable"]))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Sole use of a folder in the cache. The system frees the lock if the process is killed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_name(f"{folder.name}.lock")):
            yield
    except OSError as error:
        if error.errno not in _NOT_WRITABLE:
            raise
        raise UserError(
            f"Cannot write the cache in {folder.parent}: {error.strerror}. Set FLAXCNN_CACHE to a "
            "folder with room, or lower data.cache_gb."
        ) from error


def _read_index(path: Path) -> dict[str, list] | None:
    try:
        return files.read_json(path)
    except (FileNotFoundError, UserError):
        return None


def _build(source: Decoded, pixels: Path | None) -> dict[str, list]:
    def decode(key: Any) -> tuple[int, np.ndarray | str]:
        try:
            original = source.originals.read(key)
            return digest(original), read_image(original, source.framing)
        except UnreadableImage as error:
            return 0, error.reason

    digests, unreadable = [], []
    with ExitStack() as stack:
        # Plain writes report a full disk as an error, where a memory map would raise SIGBUS.
        target = stack.enter_context(files.replacing(pixels)) if pixels else Path(os.devnull)
        file = stack.enter_context(target.open("wb"))
        results = track(_in_threads(decode, source.keys), len(source.keys), "Reading images")
        for row, (content, image) in enumerate(results):
            if isinstance(image, str):
                unreadable.append((row, image))
                image = np.zeros(source.shape[1:], np.uint8)
            digests.append(content)
            file.write(image.data)
    return {"digests": digests, "unreadable": unreadable}


def _in_threads(function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """Like Executor.map, which would queue every item at once and so let results pile up."""
    threads = min(core_count(), 16)
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 8 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
