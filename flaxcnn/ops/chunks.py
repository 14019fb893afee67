"""Working through a batch in pieces that stay in a CPU's cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

BATCH_AXIS = "batch"


def largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if number % divisor == 0)


def devices_sharing(batch_size: int) -> int:
    """How many devices of the current mesh each hold a part of such a batch."""
    mesh = jax.sharding.get_abstract_mesh()
    if BATCH_AXIS not in mesh.auto_axes or batch_size % mesh.shape[BATCH_AXIS]:
        return 1
    return mesh.shape[BATCH_AXIS]


def on_each_device(function: Callable[..., Any], batch: jax.Array, *shared: Any) -> Any:
    """Give `function` each device's part of `batch`; a loop over the whole would gather it."""
    if devices_sharing(len(batch)) == 1:
        return function(batch, *shared)
    by_image = PartitionSpec(BATCH_AXIS)
    in_specs = (by_image, *[PartitionSpec()] * len(shared))
    return jax.shard_map(function, in_specs=in_specs, out_specs=by_image, check_vma=False)(
        batch, *shared
    )


def map_chunks(function: Callable[..., Any], size: float, *batches: jax.Array) -> Any:
    """Apply a per-image `function` to about `size` images at a time."""
    return scan_chunks(lambda *chunks: (function(*chunks), ()), size, *batches)[0]


def map_bands(function: Callable[..., Any], images: jax.Array, span: int, step: int) -> Any:
    """Apply `function` to `span` lines of one image, every `step` lines, and join the results."""
    count, bits = (images.shape[1] - span) // step + 1, as_bits(images)

    def visit(numbers: jax.Array) -> Any:
        image, band = lax.div(numbers[0], count), lax.rem(numbers[0], count)
        shape = (1, span, *images.shape[2:])
        lines = lax.dynamic_slice(bits, (image, band * step, 0, 0), shape)
        return function(lax.optimization_barrier(lines.view(images.dtype)))

    bands = map_chunks(visit, 1, jnp.arange(len(images) * count))
    return jax.tree.map(lambda x: x.reshape(len(images), -1, *x.shape[2:]), bands)


def scan_chunks(
    function: Callable[..., tuple[Any, Any]], size: float, *batches: jax.Array
) -> tuple[Any, Any]:
    """Like `map_chunks`, for a function that also returns terms to add up over the chunks.

    The last chunk may be filled with images of zeros, whose terms must be zero.
    """
    images = len(batches[0])
    size = _chunk_size(images, size)
    if size == images:
        return function(*batches)
    count = math.ceil(images / size)

    def split(batch: jax.Array) -> jax.Array:
        padding = [(0, count * size - images)] + [(0, 0)] * (batch.ndim - 1)
        return jnp.pad(batch, padding).reshape(count, size, *batch.shape[1:])

    def visit(totals: Any, chunks: list[jax.Array]) -> tuple[Any, Any]:
        results, terms = function(*(x.view(b.dtype) for x, b in zip(chunks, batches, strict=True)))
        return jax.tree.map(jnp.add, totals, terms), jax.tree.map(as_bits, results)

    def join(stacked: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
        return lax.collapse(stacked, 0, 2)[:images].view(like.dtype)

    # Jitted, so that finding the shapes does not trace the function a second time.
    function = jax.jit(function, inline=True)
    result_shapes, term_shapes = jax.eval_shape(function, *(batch[:size] for batch in batches))
    zeros = jax.tree.map(jnp.zeros_like, term_shapes)
    totals, results = lax.scan(visit, zeros, [split(as_bits(batch)) for batch in batches])
    return jax.tree.map(join, results, result_shapes), totals


def as_bits(array: jax.Array) -> jax.Array:
    """Before JAX 0.12, XLA converts a whole bfloat16 array to float32 just to move a slice."""
    is_slow = array.dtype == jnp.bfloat16 and jax.__version_info__ < (0, 12)
    return array.view(jnp.uint16) if is_slow else array


def _chunk_size(images: int, wanted: float) -> int:
    """A divisor of the batch near `wanted` if there is one, as padding costs two copies."""
    wanted = min(max(wanted, 1), images)
    divisors = [size for size in range(1, images + 1) if images % size == 0]
    nearest = min(divisors, key=lambda size: abs(math.log(size / wanted)))
    if wanted / 2 <= nearest <= wanted * 2:
        return nearest
    return math.ceil(images / round(images / wanted))
