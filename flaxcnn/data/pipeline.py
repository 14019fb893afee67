"""Batches in order, through Grain.

An element is a batch, a block of them or one device's share, and is a pure function of the seed and
the step. So the step is the resumable position, whatever the number of processes and workers.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from flaxcnn.config import IN_MEMORY
from flaxcnn.data import workers
from flaxcnn.data.crops import Crops
from flaxcnn.data.dataset import Images
from flaxcnn.data.transforms import Transforms
from flaxcnn.data.views import Decoded, decoded_in
from flaxcnn.host import core_count

# Threads are added, one per core, until their elements in progress take this many bytes.
MOST_THREADS, BYTES_AHEAD = 32, 2**30
SMALL_BYTES = 2**21


@dataclass(frozen=True)
class Order:
    """A new shuffle each epoch. The last batch is filled from the first, so none is dropped."""

    examples: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples / self.batch_size)

    def indices(self, steps: range) -> np.ndarray:
        """The [steps, batch] examples of consecutive steps within one epoch."""
        epoch, first = divmod(steps.start, self.steps_per_epoch)
        return _shuffled(self, epoch)[first : first + len(steps)]


@functools.lru_cache(maxsize=2)
def _shuffled(order: Order, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy versions, so an upgrade cannot reorder a run.
    permutation = np.random.RandomState([order.seed, epoch]).permutation(order.examples)
    return np.resize(permutation.astype(np.int32), (order.steps_per_epoch, order.batch_size))


@dataclass(frozen=True)
class Blocks:
    """The steps from `start` on, in runs of up to `size` that stay within an epoch."""

    steps_per_epoch: int
    start: int
    epochs: int
    size: int

    def __len__(self) -> int:
        return self._number(self.epochs * self.steps_per_epoch) - self._number(self.start)

    def __getitem__(self, index: int) -> range:
        epoch, block = divmod(self._number(self.start) + index, self._per_epoch)
        first = epoch * self.steps_per_epoch + block * self.size
        return range(
            max(first, self.start), min(first + self.size, (epoch + 1) * self.steps_per_epoch)
        )

    @property
    def _per_epoch(self) -> int:
        return math.ceil(self.steps_per_epoch / self.size)

    def _number(self, step: int) -> int:
        epoch, within = divmod(step, self.steps_per_epoch)
        return epoch * self._per_epoch + within // self.size


@dataclass(frozen=True)
class TrainingBatches:
    """This process's `rows` of each block. Without `images`, indices stand in for them."""

    order: Order
    blocks: Blocks
    rows: np.ndarray
    labels: np.ndarray
    images: Images | None
    transforms: Transforms | None = None
    # Takes the place of `images`.
    crops: Crops | None = None
    # A block comes as this many elements, each with an equal share of the rows.
    pieces: int = 1

    def __len__(self) -> int:
        return len(self.blocks) * self.pieces

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        block, piece = divmod(index, self.pieces)
        steps, rows = self.blocks[block], self.rows.reshape(self.pieces, -1)[piece]
        indices = self.order.indices(steps)[:, rows]
        labels = self.labels[indices]
        if self.images is None:
            return indices, labels
        if self.crops:
            images = np.empty((*indices.shape, *self.crops.image_shape), np.uint8)
        else:
            images = self.images[indices.ravel()].reshape(*indices.shape, *self.images.shape[1:])
        for place, step in enumerate(steps):
            if self.crops:
                self.crops.fill(images[place], indices[place], step, rows)
            if self.transforms:
                self.transforms.apply(images[place], labels[place], step, rows)
        return images, labels

    @property
    def decoded(self) -> Decoded | None:
        """The images, if reading them means decoding."""
        return None if self.crops and self.crops.pictures.is_cached else decoded_in(self.images)

    @property
    def stored_bytes(self) -> int:
        return 0 if self.images is None else math.prod(self.images.shape)

    @property
    def element_bytes(self) -> int:
        per_image = self.stored_bytes // self.order.examples
        return per_image * self.blocks.size * len(self.rows) // self.pieces


@dataclass(frozen=True)
class EvaluationBatches:
    """This process's `rows` of each batch, in order. Rows past the end are zeros."""

    images: Images
    batch_size: int
    rows: np.ndarray

    def __len__(self) -> int:
        return math.ceil(self.images.shape[0] / self.batch_size)

    def __getitem__(self, index: int) -> np.ndarray:
        indices = index * self.batch_size + self.rows
        indices = indices[indices < self.images.shape[0]]
        batch = np.zeros((len(self.rows), *self.images.shape[1:]), np.uint8)
        if len(indices):
            batch[: len(indices)] = self.images[indices]
        return batch

    @property
    def decoded(self) -> Decoded | None:
        return decoded_in(self.images)

    @property
    def element_bytes(self) -> int:
        return len(self.rows) * math.prod(self.images.shape[1:])


Batches = TrainingBatches | EvaluationBatches


def count_workers(batches: Batches, chosen: int | None, accelerators: int) -> int:
    """The processes that read `batches`. With none, threads do."""
    transforms = isinstance(batches, TrainingBatches) and batches.transforms
    if chosen is not None:
        is_mapped = not (batches.images is None or isinstance(batches.images, np.ndarray))
        has_work = is_mapped if isinstance(batches, TrainingBatches) else batches.decoded
        return chosen if has_work or transforms else 0
    # A caller's own objects may be large, or impossible to send to another process.
    decoded = None if transforms else batches.decoded
    if not decoded or decoded.originals.location == IN_MEMORY:
        return 0
    return workers.affordable(accelerators, batches.element_bytes)


@contextmanager
def read(batches: Batches, processes: int = 0) -> Iterator[Iterator[Any]]:
    """Iterate over `batches`, reading a bounded number ahead."""
    with closing(_start(batches, processes)) as elements:
        yield elements


class Passes:
    """Reads evaluation batches. Inside `lasting`, workers stay from one pass to the next."""

    def __init__(self, chosen_workers: int | None, accelerators: int) -> None:
        self._chosen, self._accelerators = chosen_workers, accelerators
        # Each reader holds its images, so that their id stays taken.
        self._readers: dict[tuple[int, int], Any] | None = None

    @contextmanager
    def lasting(self) -> Iterator[None]:
        self._readers = {}
        try:
            yield
        finally:
            readers, self._readers = self._readers, None
            for reader in readers.values():
                reader.close()

    @contextmanager
    def read(self, batches: EvaluationBatches) -> Iterator[Iterator[Any]]:
        readers, key = self._readers, (id(batches.images), batches.batch_size)
        reader = readers.pop(key, None) if readers else None
        if not reader:
            count = count_workers(batches, self._chosen, self._accelerators)
            readers = readers if count else None
            reader = _start(batches, count, repeat=readers is not None)
        with ExitStack() as unfinished:
            unfinished.callback(reader.close)
            yield itertools.islice(reader, len(batches))
            if readers is not None and readers is self._readers:
                readers[key] = reader
                unfinished.pop_all()


def _start(batches: Batches, processes: int, repeat: bool = False) -> Any:
    if len(batches) == 1 and not repeat:
        # There is nothing to read ahead, and importing Grain takes longer than one photo does.
        return (batches[number] for number in range(1))
    import grain

    dataset = grain.MapDataset.source(batches)
    if processes := min(processes, len(batches)):
        dataset = dataset.repeat() if repeat else dataset
        return workers.read(dataset.to_iter_dataset(grain.ReadOptions(0, 0)), processes)
    is_array = batches.images is None or isinstance(batches.images, np.ndarray)
    is_array &= not (isinstance(batches, TrainingBatches) and batches.transforms)
    size = max(batches.element_bytes, 1)
    threads = min(core_count(), MOST_THREADS, 1 + BYTES_AHEAD // size)
    # Handing a small piece of an array to a thread takes longer than copying it.
    threads = 0 if is_array and size < SMALL_BYTES else threads
    return iter(dataset.to_iter_dataset(grain.ReadOptions(threads, 2 * threads)))
