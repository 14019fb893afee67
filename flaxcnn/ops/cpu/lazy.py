"""A feature map that is computed only when something needs its values."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from flaxcnn.ops.activations import Activation
from flaxcnn.ops.cpu import calls
from flaxcnn.ops.cpu.codegen.target import Target
from flaxcnn.ops.cpu.deferred import written
from flaxcnn.ops.cpu.join import Join
from flaxcnn.ops.cpu.maps import Pending


@dataclass(frozen=True, eq=False)
class LazyMap:
    """Stands for `activation(sum(terms))`, as an NHWC array of `dtype`."""

    target: Target
    dtype: Any
    terms: tuple[Pending, ...]
    activation: Activation = None
    # Of a sum: the least precise dtype that it has had.
    precision: Any = None
    # By dtype. A conversion shares this, so that a map with two readers is stored once.
    stored: dict[Any, Pending] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.terms[0].shape

    def array(self) -> jax.Array:
        term = self._term()
        return (term if term.is_raw else self._store(self.dtype)).raw.astype(self.dtype)

    def readable(self) -> Pending:
        """In a form that every kernel can read."""
        term = self._term()
        return term if term.gates is None and not term.write else self._store()

    def shared(self) -> "LazyMap":
        """For several readers, each of which would otherwise run a waiting convolution."""
        return self.of(self._store()) if self._waits else self

    @property
    def _waits(self) -> bool:
        return any(term.write for term in self.terms)

    def as_dtype(self, dtype: Any) -> "LazyMap":
        is_rounded = self.precision is not None and dtype == jnp.bfloat16
        precision = dtype if is_rounded else self.precision
        return dataclasses.replace(self, dtype=dtype, precision=precision)

    def activated(self, activation: Activation) -> "LazyMap":
        if len(self.terms) == 1 and self.terms[0].is_affine and not self.activation:
            return self.of(dataclasses.replace(self.terms[0], activation=activation))
        terms = (self._term(),) if self.activation else self.terms
        return LazyMap(self.target, self.dtype, terms, activation, self.precision)

    def plus(self, other: "LazyMap") -> "LazyMap":
        return LazyMap(self.target, self.dtype, (self._term(), other._term()), precision=self.dtype)

    def shifted(self, offset: jax.Array) -> "LazyMap":
        """Add a number per channel."""
        term = self._affine()
        total = offset if term.offset is None else term.offset + offset
        return self.of(dataclasses.replace(term, offset=total))

    def scaled(self, factor: jax.Array) -> "LazyMap":
        """Multiply by a number per channel, or per image and channel."""
        term = self._term()
        if factor.ndim == 1 and term.is_affine:
            gain = factor if term.gain is None else term.gain * factor
            offset = None if term.offset is None else term.offset * factor
            return self.of(dataclasses.replace(term, gain=gain, offset=offset))
        gates = jnp.broadcast_to(factor, (self.shape[0], self.shape[-1]))
        total = gates if term.gates is None else term.gates * gates
        return self.of(dataclasses.replace(term, gates=total))

    def channel_sum(self, squared: bool) -> jax.Array:
        """Over all images and pixels, from the sums that the map's kernel took."""
        term = self._affine(takes_sums=True)
        assert term.sums is not None
        count = term.raw.size // self.shape[-1]
        mean, variance = _moments(term.sums, count)
        if term.gain is not None:
            mean, variance = mean * term.gain, variance * term.gain**2
        if term.offset is not None:
            mean += term.offset
        return float(count) * (variance + mean**2 if squared else mean)

    def of(self, *terms: Pending) -> "LazyMap":
        return LazyMap(self.target, self.dtype, terms)

    def _term(self) -> Pending:
        return self.terms[0] if len(self.terms) == 1 and not self.activation else self._store()

    def _affine(self, takes_sums: bool = False) -> Pending:
        (term, *others) = self.terms
        is_ready = term.is_affine and not (takes_sums and term.sums is None)
        return (
            term if is_ready and not (others or self.activation) else self._store(None, takes_sums)
        )

    def _store(self, dtype: Any = None, takes_sums: bool = False) -> Pending:
        """Run the join, unless it has run."""
        choices = dtype, self.precision, self.dtype if self._waits else self.terms[0].raw.dtype
        dtype = jnp.dtype(next(each for each in choices if each is not None))
        if dtype not in self.stored or (takes_sums and self.stored[dtype].sums is None):
            self.stored[dtype] = self._join(dtype, takes_sums)
        return self.stored[dtype]

    def _join(self, dtype: Any, takes_sums: bool) -> Pending:
        """Within a waiting convolution if it can be, and else in a pass of its own."""
        first, *others = sorted(self.terms, key=lambda term: not term.write)
        if first.write and not takes_sums and all(term.gates is None for term in self.terms):
            return first.write(first, tuple(map(written, others)), self.activation, dtype)
        join = Join(self.target, dtype, self.activation, takes_sums)
        return calls.run(join, *map(written, self.terms))


def _moments(sums: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    mean, mean_square = sums.sum(axis=0) / float(count)
    return mean, jnp.maximum(mean_square - mean**2, 0)
