"""A convolution of inference, which waits for what follows it and applies that as it writes.

Training cannot: BatchNorm needs the whole output first, and the gradient needs it raw.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax

from flaxcnn.ops.activations import Activation
from flaxcnn.ops.cpu import calls
from flaxcnn.ops.cpu.codegen.kernel import Kernel
from flaxcnn.ops.cpu.codegen.view import Shape
from flaxcnn.ops.cpu.convolution import Algorithm
from flaxcnn.ops.cpu.maps import Pending
from flaxcnn.ops.cpu.sinks import Finished
from flaxcnn.ops.cpu.sources import Activated, Affine


def defer(algorithm: Algorithm, x: Pending, packed: jax.Array, shape: Shape) -> Pending:
    def write(own: Pending, others: tuple[Pending, ...], after: Activation, dtype: Any) -> Pending:
        operation = _Finishing(algorithm, shape[-1], dtype, own.activation, after)
        return calls.run(operation, x, *others, weights=(packed, own.gain, own.offset))

    stand_in: Any = jax.ShapeDtypeStruct(shape, algorithm.dtype)
    return Pending(stand_in, write=write)


def written(term: Pending) -> Pending:
    """With its convolution run, if it has one waiting. Only gates are then left pending."""
    if not term.write:
        return term
    return dataclasses.replace(term.write(term, (), None, term.raw.dtype), gates=term.gates)


@dataclass(frozen=True)
class _Finishing:
    algorithm: Algorithm
    features: int
    dtype: Any
    # Before and after the other maps are added.
    before: Activation
    after: Activation

    def forward(self, maps: tuple[Pending, ...], weights: Any, _: bool) -> tuple[Any, None]:
        (x, *others), (packed, gain, offset) = maps, weights

        def sink(k: Kernel, shape: Shape) -> Finished:
            addends = [Activated(k, other) for other in others]
            affine = Affine(k, gain, offset)
            return Finished(k, shape, self.dtype, affine, self.before, addends, self.after)

        return self.algorithm.forward(x, packed, self.features, sink), None

    def backward(self, *_: Any) -> Any:
        raise ValueError("Weights that are packed for inference cannot be differentiated.")
