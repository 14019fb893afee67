"""Which JAX operations the kernels take over. A rule that gives None leaves its case to XLA."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from jax import lax

from flaxcnn.ops.activations import FUNCTIONS, Activation
from flaxcnn.ops.cpu import calls
from flaxcnn.ops.cpu.codegen.target import Target
from flaxcnn.ops.cpu.convolution import Algorithm, Convolution, choose_algorithm
from flaxcnn.ops.cpu.deferred import defer
from flaxcnn.ops.cpu.depthwise import Depthwise
from flaxcnn.ops.cpu.direct import Direct
from flaxcnn.ops.cpu.geometry import Axes, Axis, output_shape
from flaxcnn.ops.cpu.lazy import LazyMap
from flaxcnn.ops.cpu.maps import Pending
from flaxcnn.ops.cpu.pooling import ImageSum, MaxPool

DTYPES = (jnp.dtype("float32"), jnp.dtype("bfloat16"))
NHWC_HWIO = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
# A depthwise or pooling kernel writes out its whole window, so a larger one would compile slowly.
LARGEST_WINDOW = 9
# With fewer weights, a dense layer is not worth the time that its kernels take to compile.
LARGE_DENSE_LAYER = 2**20
ACTIVATIONS = {function.__name__: name for name, function in FUNCTIONS.items() if name}


@dataclass(frozen=True)
class Square:
    """Of a map. BatchNorm needs only its sum."""

    of: LazyMap

    def array(self) -> jax.Array:
        return jnp.square(self.of.array())


def array(value: Any) -> Any:
    return value.array() if isinstance(value, LazyMap | Square) else value


class Rules:
    """A rule is a method named after a primitive, and takes its operands and parameters."""

    def __init__(
        self, target: Target, training: bool, packed: Callable[[Any, Algorithm], jax.Array | None]
    ) -> None:
        self.target, self.training, self._packed = target, training, packed
        # Each conversion's result and operand. The kernels round float32 weights themselves.
        self._unrounded: dict[int, tuple[Any, Any]] = {}

    def lazy(self, value: Any) -> LazyMap | None:
        """`value` as a feature map, if it could be one."""
        if isinstance(value, LazyMap):
            return value
        value = array(value)
        is_map = jnp.ndim(value) == 4 and value.dtype in DTYPES and value.size
        return LazyMap(self.target, value.dtype, (Pending(value),)) if is_map else None

    def conv_general_dilated(self, images: Any, weights: Any, **options: Any) -> LazyMap | None:
        x, weights = self.lazy(images), array(weights)
        if (
            not x
            or options["dimension_numbers"] != NHWC_HWIO
            or {*options["lhs_dilation"], *options["rhs_dilation"], options["batch_group_count"]}
            != {1}
            or options["preferred_element_type"] not in (None, x.dtype)
        ):
            return None
        axes = _axes(x, weights.shape[:2], options["window_strides"], options["padding"])
        groups, features = options["feature_group_count"], weights.shape[-1]
        is_depthwise = (
            groups == features == x.shape[-1] and max(weights.shape[:2]) <= LARGEST_WINDOW
        )
        if not axes or not features or not (groups == 1 or is_depthwise):
            return None
        algorithm = choose_algorithm(self.target, x.dtype, axes, x.shape, weights, self.training)
        return x.of(self._convolve(x.readable(), algorithm, axes, weights, self.training))

    def dot_general(self, rows: Any, weights: Any, **options: Any) -> jax.Array | None:
        """A large dense layer, as a convolution of images that have one pixel."""
        if (
            not len(_shape(rows)) == len(_shape(weights)) == 2
            or options["dimension_numbers"] != (((1,), (0,)), ((), ()))
            or weights.size < LARGE_DENSE_LAYER
            or {weights.dtype, options["preferred_element_type"] or rows.dtype} != {rows.dtype}
            or not (x := self.lazy(rows[:, None, None]))
        ):
            return None
        axes = (Axis(1, 1, 1, 0, 0),) * 2
        algorithm = Direct(self.target, x.dtype, axes)
        return x.of(self._convolve(x.readable(), algorithm, axes, weights, False)).array()[:, 0, 0]

    def _convolve(
        self, x: Pending, algorithm: Algorithm, axes: Axes, weights: Any, takes_sums: bool
    ) -> Pending:
        weights = self._unrounded.get(id(weights), (None, weights))[1]
        features = weights.shape[-1]
        if (packed := self._packed(weights, algorithm)) is not None:
            return defer(algorithm, x, packed, output_shape(axes, x.shape[0], features))
        given = jnp.array(weights, jnp.float32, copy=False, ndmin=4)
        return calls.run(Convolution(algorithm, features, takes_sums), x, weights=given)

    def reduce_window_max(self, x: Any, **options: Any) -> LazyMap | None:
        if not (axes := _window_axes(x, **options)):
            return None
        term, offset = x.readable(), None
        if term.is_affine and term.gain is None:
            # A bias commutes with the maximum, and has less to do after it.
            term, offset = dataclasses.replace(term, offset=None), term.offset
        pooled = calls.run(MaxPool(self.target, axes, self.training), term)
        return x.of(dataclasses.replace(pooled, offset=offset))

    def reduce_window_sum(self, x: Any, **options: Any) -> LazyMap | None:
        if not (axes := _window_axes(x, **options)):
            return None
        ones = jnp.ones((axes[0].size, axes[1].size, 1, x.shape[-1]), jnp.float32)
        operation = Convolution(Depthwise(self.target, x.dtype, axes), x.shape[-1], self.training)
        return x.of(calls.run(operation, x.readable(), weights=ones))

    def reduce_sum(self, x: Any, *, axes: tuple[int, ...], **_: Any) -> jax.Array | None:
        if isinstance(x, LazyMap) and axes == (1, 2):
            return calls.run(ImageSum(self.target), x.readable()).raw.astype(x.dtype)
        squared = isinstance(x, Square)
        x = x.of if squared else x
        if isinstance(x, LazyMap) and axes == (0, 1, 2):
            return x.channel_sum(squared).astype(x.dtype)
        return None

    def convert_element_type(self, x: Any, *, new_dtype: Any, **_: Any) -> Any:
        if new_dtype not in DTYPES:
            return None
        if isinstance(x, LazyMap):
            return x.as_dtype(new_dtype)
        if not isinstance(x, Square) and jnp.ndim(x) in (2, 4) and x.dtype == jnp.float32:
            rounded = jnp.asarray(x, new_dtype)
            self._unrounded[id(rounded)] = rounded, x
            return rounded
        return None

    def square(self, x: Any) -> Square | None:
        return Square(x) if isinstance(x, LazyMap) else None

    def add(self, first: Any, second: Any) -> LazyMap | None:
        x, other = _map_first(first, second)
        if x and _shape(other) == x.shape:
            return x.plus(self.lazy(other))  # type: ignore[arg-type]
        offset = _per_channel(x, other)
        return None if offset is None or offset.ndim > 1 else x.shifted(offset)

    def sub(self, first: Any, second: Any) -> LazyMap | None:
        offset = _per_channel(first, second)
        return None if offset is None or offset.ndim > 1 else first.shifted(-offset)

    def mul(self, first: Any, second: Any, out_dtype: Any = None) -> LazyMap | None:
        x, other = _map_first(first, second)
        factor = None if out_dtype else _per_channel(x, other)
        return None if factor is None else x.scaled(factor)

    def div(self, first: Any, second: Any) -> LazyMap | None:
        divisor = _per_channel(first, second)
        return None if divisor is None else first.scaled(1 / divisor)

    def jit(self, *operands: Any, **options: Any) -> list[LazyMap] | None:
        """A call of one of `FUNCTIONS` itself. A lookalike may have another gradient."""
        inner = _callee(options)
        activation = ACTIVATIONS.get(options.get("name") or inner.debug_info.func_name)
        if not activation or len(operands) != 1 or not isinstance(x := operands[0], LazyMap):
            return None
        is_same = _identity(options) == _definition(activation, x.shape, x.dtype)
        return [x.activated(activation)] if is_same else None

    custom_jvp_call = jit


def _callee(parameters: dict[str, Any]) -> Any:
    return next(iter(jax.extend.core.jaxprs_in_params(parameters)))


def _identity(parameters: dict[str, Any]) -> tuple[Any, ...]:
    """The kind of a call, where its function is written, and what that computes."""
    inner = _callee(parameters)
    return sorted(parameters), inner.debug_info.func_src_info, str(inner)


@functools.cache
def _definition(activation: Activation, shape: tuple[int, ...], dtype: Any) -> tuple[Any, ...]:
    (call,) = jax.make_jaxpr(FUNCTIONS[activation])(jax.ShapeDtypeStruct(shape, dtype)).eqns
    return _identity(call.params)


def _map_first(first: Any, second: Any) -> tuple[Any, Any]:
    """The operands of a commuting operation, the larger map first. None if neither is a map."""
    maps = [x for x in (first, second) if isinstance(x, LazyMap)]
    x = max(maps, key=lambda x: x.terms[0].raw.size, default=None)
    return x, second if x is first else first


def _shape(value: Any) -> tuple[int, ...]:
    return value.of.shape if isinstance(value, Square) else getattr(value, "shape", ())


def _per_channel(x: Any, value: Any) -> Any:
    """`value` as [channels] or [images, channels], if it is the same for all pixels of map `x`."""
    shape = _shape(value) or (1, 1, 1, 1)
    if not isinstance(x, LazyMap) or shape[1:3] != (1, 1):
        return None
    if shape[0] > x.shape[0] or shape[3] > x.shape[3]:
        return None
    rows = jnp.asarray(array(value), jnp.float32).reshape(shape[0], shape[3])
    return (
        jnp.broadcast_to(rows, (shape[0], x.shape[3]))
        if shape[0] > 1
        else jnp.broadcast_to(rows[0], x.shape[3:])
    )


def _axes(x: LazyMap, sizes: Any, strides: Any, padding: Any) -> Axes | None:
    down, across = (
        Axis(x.shape[1 + n], int(sizes[n]), int(strides[n]), *map(int, padding[n]))
        for n in range(2)
    )
    is_usual = all(min(axis.before, axis.after) >= 0 and axis.output > 0 for axis in (down, across))
    return (down, across) if is_usual else None


def _window_axes(
    x: Any, *, window_dimensions: Any, window_strides: Any, padding: Any, **dilations: Any
) -> Axes | None:
    """Of a pool that slides over the height and the width alone."""
    if not isinstance(x, LazyMap) or max(window_dimensions) > LARGEST_WINDOW:
        return None
    across_maps = [(window_dimensions[n], window_strides[n], *padding[n]) for n in (0, 3)]
    if set(across_maps) != {(1, 1, 0, 0)} or set(jax.tree.leaves(dilations)) != {1}:
        return None
    return _axes(x, window_dimensions[1:], window_strides[1:], padding[1:])
