"""Making a pair of kernels into a JAX function that has a gradient and can be sharded."""

import dataclasses
import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.sharding import PartitionSpec

from flaxcnn.ops.cpu.maps import Cotangent, Pending, Result
from flaxcnn.ops.mesh import BATCH_AXIS, devices_sharing

# An output, the same again, and its sums. See `Pending.unread`.
Outputs = tuple[jax.Array, jax.Array, jax.Array | None]


class Operation(Protocol):
    def forward(self, maps: Any, weights: Any, for_gradient: bool, /) -> tuple[Result, Any]:
        """The output and its sums, and anything more that `backward` will need."""

    def backward(
        self, maps: Any, weights: Any, saved: Any, cotangent: Cotangent, wanted: bool, /
    ) -> tuple[Any, Any]:
        """The gradients of the maps, which may be None unless `wanted`, and of the weights."""


def run(operation: Operation, *maps: Pending, weights: Any = None) -> Pending:
    inputs = tuple(
        dataclasses.replace(x, raw=x.unread.pop() if x.unread else x.raw, sums=None, unread=None)
        for x in maps
    )
    raw, again, sums = _on_each_device(operation, inputs, weights)
    return Pending(raw, sums=sums, unread=[again])


@functools.partial(jax.jit, static_argnums=0)
def _on_each_device(operation: Operation, maps: tuple[Pending, ...], weights: Any) -> Outputs:
    """XLA cannot split a kernel among devices, and would gather the whole batch for it."""
    function = functools.partial(_differentiable, operation)
    if devices_sharing(maps[0].shape[0]) > 1:
        by_image, whole = PartitionSpec(BATCH_AXIS), PartitionSpec()
        in_specs = jax.tree.map(lambda x: by_image if x.ndim > 1 else whole, maps), whole
        function = jax.shard_map(function, in_specs=in_specs, out_specs=by_image, check_vma=False)
    return function(maps, weights)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(operation: Operation, maps: tuple[Pending, ...], weights: Any) -> Outputs:
    return _forward(operation, maps, weights, False)[0]


@functools.partial(jax.jit, static_argnums=(0, 3), inline=True)
def _forward(operation: Operation, maps: Any, weights: Any, for_gradient: bool) -> Any:
    """Jitted so that a kernel is written once, however often JAX traces it."""
    (raw, sums), saved = operation.forward(maps, weights, for_gradient)
    return (raw, raw, sums), saved


def _forward_rule(operation: Operation, maps: Any, weights: Any) -> tuple[Outputs, Any]:
    # Whether the maps need a gradient, as the width of an empty array: a shape stays known while
    # tracing. A flag in the residuals' structure would not do, as JAX keeps only the last one.
    wanted = jnp.zeros((0, int(any(leaf.perturbed for leaf in jax.tree.leaves(maps)))))
    maps, weights = custom_vjp_primal_tree_values((maps, weights))
    result, saved = _forward(operation, maps, weights, True)
    return result, (maps, weights, saved, result[0], wanted)


def _backward_rule(operation: Operation, residuals: Any, cotangents: Any) -> tuple[Any, Any]:
    maps, weights, saved, raw, wanted = residuals
    *parts, of_sums = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    of_raw = tuple(x for x in parts if x is not None) or (jnp.zeros_like(raw),)
    cotangent = Cotangent(of_raw, of_sums, raw)
    return operation.backward(maps, weights, saved, cotangent, wanted.shape[1] > 0)


_differentiable.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
