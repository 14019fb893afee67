"""Arrays as a kernel sees them. All address arithmetic is here."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

from flaxcnn.ops.cpu.codegen import bfloat16
from flaxcnn.ops.cpu.codegen.control import Index, Int, loop
from flaxcnn.ops.cpu.codegen.function import call, compute, current, statement
from flaxcnn.ops.cpu.codegen.vector import (
    Number,
    Span,
    Vector,
    lanes,
    shuffle,
    spans,
    splat,
    vector_of,
)

CACHE_LINE = 64
# The LLVM type and the bytes of an element.
ELEMENTS = {"float32": ("float", 4), "bfloat16": ("i16", 2), "uint8": ("i8", 1)}
Shape = tuple[int, ...]


@dataclass(frozen=True)
class View:
    """Indexing drops leading axes. Vectors are read and written along the one axis that is left."""

    pointer: str
    dtype: str
    shape: Shape
    # In bytes, as is the offset.
    strides: Shape
    offset: Index = 0

    @classmethod
    def dense(cls, pointer: str, dtype: str, shape: Shape) -> "View":
        size = ELEMENTS[dtype][1]
        strides = tuple(size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(pointer, dtype, shape, strides)

    @property
    def bytes(self) -> int:
        return self.shape[0] * self.strides[0]

    def __getitem__(self, indices: Index | tuple[Index, ...]) -> "View":
        indices = indices if isinstance(indices, tuple) else (indices,)
        offset, used = self.offset, len(indices)
        for index, length, stride in zip(
            indices, self.shape[:used], self.strides[:used], strict=True
        ):
            if isinstance(index, int) and not 0 <= index < length and current().is_reachable:
                raise IndexError(f"{indices} is outside a view of shape {self.shape}.")
            offset += index * stride
        return View(self.pointer, self.dtype, self.shape[used:], self.strides[used:], offset)

    def starting_at(self, index: Index) -> "View":
        return dataclasses.replace(self, offset=self.offset + index * self.strides[0])

    def flat_from(self, index: Index) -> "View":
        """A dense matrix's elements as one axis, from a row on."""
        return dataclasses.replace(self[index], shape=(math.prod(self.shape),))

    def transposed(self) -> "View":
        return dataclasses.replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def as_words(self) -> "View":
        """Each 32 bits of the last axis as one element."""
        words = math.ceil(self.shape[-1] * self.strides[-1] / 4)
        shape, strides = (*self.shape[:-1], words), (*self.strides[:-1], 4)
        return dataclasses.replace(self, dtype="float32", shape=shape, strides=strides)

    def load(self, span: Span) -> Vector:
        """Lanes past the span's width are zero."""
        element = ELEMENTS[self.dtype][0]
        loaded = compute(f"load <{span.width} x {element}>, ptr {self._at(span)}, align 1")
        full = _resize(loaded, element, span.width, lanes())
        if self.dtype == "uint8":
            return Vector(compute(f"uitofp {vector_of('i8')} {full} to {vector_of('float')}"))
        return bfloat16.widen(full) if self.dtype == "bfloat16" else Vector(full)

    def store(self, span: Span, value: Number) -> None:
        element, vector = ELEMENTS[self.dtype][0], splat(value)
        full = bfloat16.narrow(vector) if self.dtype == "bfloat16" else vector.name
        if self.dtype == "uint8":
            full = compute(f"fptoui {vector_of('float')} {full} to {vector_of('i8')}")
        part = _resize(full, element, lanes(), span.width)
        statement(f"store <{span.width} x {element}> {part}, ptr {self._at(span)}, align 1")

    def add(self, span: Span, value: Vector) -> None:
        self.store(span, self.load(span) + value)

    def broadcast(self, index: Index) -> Vector:
        """One float32 element in every lane."""
        kind = vector_of("float")
        element = compute(f"load float, ptr {self[index]._address()}, align 1")
        first = compute(f"insertelement {kind} poison, float {element}, i32 0")
        everywhere = f"{vector_of('i32')} zeroinitializer"
        return Vector(compute(f"shufflevector {kind} {first}, {kind} poison, {everywhere}"))

    def fill(self, value: float) -> None:
        if len(self.shape) > 1:
            for index in loop(0, self.shape[0]):
                self[index].fill(value)
            return
        for span in spans(self.shape[0]):
            self.store(span, value)

    def prefetch(self, byte: Index = 0, level: Literal[1, 2] = 2) -> None:
        """Ask for a cache line. This cannot fault, so the byte may lie outside the array."""
        address = dataclasses.replace(self, offset=self.offset + byte)._address()
        options = ("i32", "0"), ("i32", str(4 - level)), ("i32", "1")
        statement(call("void", "llvm.prefetch.p0", ("ptr", address), *options))

    def _at(self, span: Span) -> str:
        if self.strides != (ELEMENTS[self.dtype][1],):
            raise IndexError(f"A vector needs one dense axis, not a view of shape {self.shape}.")
        return self[span.start]._address()

    def _address(self) -> str:
        pointer, offset = self.pointer, self.offset
        if isinstance(offset, Int):
            pointer = compute(f"getelementptr i8, ptr {pointer}, i64 {offset.name}")
            offset = offset.constant
        return compute(f"getelementptr i8, ptr {pointer}, i64 {offset}") if offset else pointer


def _resize(vector: str, element: str, width: int, wanted: int) -> str:
    """Cut a vector short, or fill it up with zeros."""
    if width == wanted:
        return vector
    picks = [min(lane, width) for lane in range(wanted)]
    return shuffle(element, width, vector, "zeroinitializer", picks)
