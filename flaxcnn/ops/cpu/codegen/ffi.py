"""Calling a kernel from a JAX program, through XLA's foreign function interface."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from flaxcnn.ops.cpu.codegen import compiler
from flaxcnn.ops.cpu.codegen.function import Function
from flaxcnn.ops.cpu.codegen.target import GENERIC, Target

HANDLER = """
declare ptr @flaxcnn_launch(ptr, ptr, i64, i64)
define ptr @SYMBOL(ptr %frame) nounwind {{
  %error = call ptr @flaxcnn_launch(ptr %frame, ptr @kernel, i64 {tasks}, i64 {workers})
  ret ptr %error
}}
"""
_registered: set[str] = set()
_registering = threading.Lock()


@dataclass(frozen=True)
class _Handler:
    symbol: str
    text: str = field(compare=False, repr=False)
    target: Target = field(compare=False, repr=False)

    def register[T](self, operand: T) -> T:
        """Compile it, if that is still to do. Gives the operand back."""
        with _registering:
            if self.symbol not in _registered:
                _load_launcher()
                text = self.text.replace("SYMBOL", self.symbol)
                address = compiler.load(text, self.target, self.symbol)
                capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(address))
                jax.ffi.register_ffi_target(self.symbol, capsule, platform="cpu")
                _registered.add(self.symbol)
        return operand


# The identity on a kernel's first input. Lowering it registers the kernel, so none is compiled for
# a program that is only traced, or for a result that nothing reads.
_with_handler = Primitive("with_handler")
_with_handler.def_abstract_eval(lambda operand, handler: operand)
_with_handler.def_impl(lambda operand, handler: handler.register(operand))
mlir.register_lowering(_with_handler, lambda _, operand, handler: [handler.register(operand)])
batching.defvectorized(_with_handler)
ad.defjvp(_with_handler, lambda tangent, operand, handler: tangent)


def call(
    name: str,
    function: Function,
    tasks: int,
    workers: int,
    inputs: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
) -> Sequence[jax.Array]:
    text = function.text() + HANDLER.format(tasks=tasks, workers=workers)
    # Named by its content, so that a program from JAX's cache can only find the same kernel.
    symbol = f"flaxcnn_{name}_{compiler.fingerprint(text, function.target)}"
    first = _with_handler.bind(inputs[0], handler=_Handler(symbol, text, function.target))
    return jax.ffi.ffi_call(symbol, outputs, vmap_method="sequential")(first, *inputs[1:])


@functools.cache
def _load_launcher() -> None:
    text = resources.files(__package__).joinpath("launcher.ll").read_text()
    compiler.load(text, GENERIC, "flaxcnn_launch")
