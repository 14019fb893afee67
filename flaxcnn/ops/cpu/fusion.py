"""Running any JAX function on the kernels.

The function is traced, and its operations are replayed one by one. Those that `Rules` knows go to
a kernel, or stay pending for the next one. All others go to XLA unchanged.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend

from flaxcnn.ops.cpu.codegen.target import Target, host_target
from flaxcnn.ops.cpu.convolution import Algorithm
from flaxcnn.ops.cpu.lazy import LazyMap
from flaxcnn.ops.cpu.rules import Rules, array

Packed = dict[str, jax.Array]


def run_fused(
    function: Callable[[], Any],
    training: bool,
    weights: Any = None,
    packed: Packed | None = None,
    target: Target | None = None,
) -> Any:
    """`function()`, up to rounding.

    `packed` holds the convolutions' `weights` in the form that their kernels read, which inference
    need not make again for each batch. What it lacks is added to it. There is then no gradient.
    """
    paths = {id(leaf): path for path, leaf in jax.tree.leaves_with_path(weights)}

    def find_packed(kernel: Any, algorithm: Algorithm) -> jax.Array | None:
        if packed is None or id(kernel) not in paths:
            return None
        key = f"{jax.tree_util.keystr(paths[id(kernel)])} {algorithm}"
        if key not in packed:
            packed[key] = algorithm.pack(kernel.astype("float32"))
        return packed[key]

    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    rules = Rules(target or host_target(), training, find_packed)
    results = _replay(rules, traced, [])
    return jax.tree.unflatten(jax.tree.structure(shapes), [array(x) for x in results])


def _replay(rules: Rules, traced: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = traced.jaxpr
    atoms = [atom for equation in jaxpr.eqns for atom in equation.invars] + list(jaxpr.outvars)
    readers, values = Counter(map(id, atoms)), dict[Any, Any]()

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, jax.extend.core.Literal) else values[atom]

    def write(variables: Sequence[Any], results: Sequence[Any]) -> None:
        for variable, value in zip(variables, results, strict=True):
            is_shared = isinstance(value, LazyMap) and readers[id(variable)] > 1
            values[variable] = value.shared() if is_shared else value

    write([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments])
    for equation in jaxpr.eqns:
        write(equation.outvars, _apply(rules, equation, [read(atom) for atom in equation.invars]))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(rules: Rules, equation: Any, operands: list[Any]) -> Sequence[Any]:
    primitive, parameters = equation.primitive, equation.params
    rule = getattr(rules, primitive.name, None)
    results = rule(*operands, **parameters) if rule else None
    if results is not None:
        return results if primitive.multiple_results else [results]
    if primitive.name == "jit" and any(len(x.aval.shape) == 4 for x in equation.invars):
        return _replay(rules, parameters["jaxpr"], operands)
    with equation.ctx.manager:
        results = primitive.bind(*map(array, operands), **primitive.get_bind_params(parameters))
    results = results if primitive.multiple_results else [results]
    if any(isinstance(x, LazyMap) for x in operands):
        # Such as a concatenation: BatchNorm and activations after it can be fused again.
        return [rules.lazy(result) or result for result in results]
    return results
