"""A kernel: its buffers, its tasks, and its call from JAX."""

import functools
import mmap
import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from flaxcnn.ops.cpu.codegen import ffi
from flaxcnn.ops.cpu.codegen.control import Index, Int, when
from flaxcnn.ops.cpu.codegen.function import Function, call, compute, statement, writing
from flaxcnn.ops.cpu.codegen.target import Target
from flaxcnn.ops.cpu.codegen.view import CACHE_LINE, ELEMENTS, Shape, View

# Rows this many bytes apart, or a multiple, would compete for the same few places in the cache.
CONFLICTING_STRIDE = 512
HUGE_PAGE = 2**21


class Kernel:
    """The code written inside `with kernel(...)` runs once for each task, on any thread."""

    def __init__(self, target: Target, tasks: int) -> None:
        self.target, self.tasks = target, tasks
        self.task: Index = Int("%task") if tasks > 1 else 0
        self.workers = min(target.workers, tasks)
        self.inputs: dict[str, jax.Array] = {}
        self.outputs: dict[str, jax.ShapeDtypeStruct] = {}
        self.results: dict[str, jax.Array] = {}

    def input(self, array: jax.Array, shape: Shape | None = None) -> View:
        """`shape` gives the same elements other axes, as in `reshape`."""
        pointer = f"%input{len(self.inputs)}"
        self.inputs[pointer] = array
        return View.dense(pointer, array.dtype.name, _reshaped(array, shape))

    def output(self, whole: Shape, dtype: Any = "float32", shape: Shape | None = None) -> View:
        """The tasks must write all of it, each element once. `result` then gives the array."""
        pointer, array = f"%output{len(self.outputs)}", jax.ShapeDtypeStruct(whole, dtype)
        self.outputs[pointer] = array
        size = array.size * array.dtype.itemsize
        if sys.platform == "linux" and size >= HUGE_PAGE:
            with when(self.task < 1):
                _ask_for_huge_pages(pointer, size)
        return View.dense(pointer, array.dtype.name, _reshaped(array, shape))

    def scratch(self, *shape: int, dtype: str = "float32") -> View:
        """Memory that no other running task uses. It starts with any content."""
        strides = [ELEMENTS[dtype][1]]
        for length in reversed(shape):
            stride = strides[0] * length
            strides.insert(0, stride + CACHE_LINE * (stride % CONFLICTING_STRIDE == 0))
        strides[0] += -strides[0] % CACHE_LINE
        memory = self.output((self.workers * strides[0],), "uint8")
        return View(memory.pointer, dtype, (self.workers, *shape), tuple(strides))[Int("%worker")]

    def result(self, output: View) -> jax.Array:
        return self.results[output.pointer]

    def total(self, output: View) -> jax.Array:
        """The sum over a result's first axis. XLA fuses these additions, but not a reduction."""
        return functools.reduce(operator.add, self.result(output))


@contextmanager
def kernel(name: str, target: Target, tasks: int) -> Iterator[Kernel]:
    """Write a kernel, and on leaving the block add its call to the JAX program."""
    function, written = Function(target), Kernel(target, tasks)
    with writing(function):
        yield written
        for number, pointer in enumerate([*written.inputs, *written.outputs]):
            slot = compute(f"getelementptr ptr, ptr %buffers, i64 {number}", at_opening=True)
            function.opening.append(f"{pointer} = load ptr, ptr {slot}")
    buffers = list(written.inputs.values()), list(written.outputs.values())
    results = ffi.call(name, function, tasks, written.workers, *buffers)
    written.results = dict(zip(written.outputs, results, strict=True))


def _ask_for_huge_pages(pointer: str, size: int) -> None:
    """XLA allocates a program's memory anew for each run. Small pages cost a quarter of a step."""
    mask = "i64", str(-HUGE_PAGE)
    start = compute(call("ptr", "llvm.ptrmask.p0.i64", ("ptr", pointer), mask))
    length, advice = ("i64", str(size + 2 * HUGE_PAGE)), ("i32", str(mmap.MADV_HUGEPAGE))
    statement(call("i32", "madvise", ("ptr", start), length, advice))


def _reshaped(array: jax.Array | jax.ShapeDtypeStruct, shape: Shape | None) -> Shape:
    """NumPy fills in a -1 and refuses another size. No memory is taken."""
    return np.broadcast_to(0, array.shape).reshape(shape or array.shape).shape
