"""Each CPU kernel against the plain operation, for every kind of processor, between guard bytes."""

import ctypes
import dataclasses
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from jax import lax

from flaxcnn.ops.activations import FUNCTIONS, activate
from flaxcnn.ops.cpu import rules
from flaxcnn.ops.cpu.codegen import compiler, ffi
from flaxcnn.ops.cpu.codegen.target import AVX2, AVX512, GENERIC, NEON, host_target
from flaxcnn.ops.cpu.convolution import choose_algorithm
from flaxcnn.ops.cpu.fusion import run_fused
from flaxcnn.ops.cpu.winograd import Winograd
from tests.ops.checks import BOUNDS, assert_close, in_float64, normal, value_and_gradients

HOST = host_target()
# LLVM runs any processor's lanes and tiles on this one. An odd count of workers cuts work unevenly.
TARGETS = {
    name: dataclasses.replace(target, cpu=HOST.cpu, features=HOST.features, workers=3)
    for name, target in {
        "host": HOST,
        "avx2": AVX2,
        "avx512_bf16": dataclasses.replace(AVX512, pairs="emulated"),
        "neon": NEON,
    }.items()
} | {"generic": dataclasses.replace(GENERIC, workers=3)}
GUARD = 4096
ENTRY = """
define void @SYMBOL(ptr %buffers, i64 %task, i64 %worker) {
  call void @kernel(ptr %buffers, i64 %task, i64 %worker)
  ret void
}"""


def guarded_call(name, function, tasks, workers, inputs, outputs):
    """Stands in for `ffi.call`. Guards and unwritten bytes read as NaN, which spoils a result."""
    symbol = f"guarded_{compiler.fingerprint(function.text(), function.target)}"
    text = function.text() + ENTRY.replace("SYMBOL", symbol)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    kernel = signature(compiler.load(text, function.target, symbol))

    def run(*arrays):
        sizes = [x.size * x.dtype.itemsize for x in (*arrays, *outputs)]
        memory = [np.full(size + 2 * GUARD, 255, np.uint8) for size in sizes]
        for block, array in zip(memory, arrays, strict=False):
            block[GUARD:-GUARD] = np.frombuffer(np.asarray(array).tobytes(), np.uint8)
        given = [block.copy() for block in memory[: len(arrays)]]
        addresses = np.array([block.ctypes.data + GUARD for block in memory], np.uintp)
        for task in reversed(range(tasks)):
            kernel(addresses.ctypes.data, task, task % workers)
        assert all(map(np.array_equal, given, memory)), f"{name} changed an input"
        assert all(np.r_[x[:GUARD], x[-GUARD:]].min() == 255 for x in memory), f"{name} overran"
        written = zip(memory[len(arrays) :], outputs, strict=True)
        return [block[GUARD:-GUARD].view(x.dtype).reshape(x.shape) for block, x in written]

    return jax.pure_callback(run, outputs, *inputs)


@pytest.fixture(autouse=True)
def guards(monkeypatch):
    monkeypatch.setattr(ffi, "call", guarded_call)
    # Small shapes are then cut into tasks as large ones are.
    monkeypatch.setattr("flaxcnn.ops.cpu.schedule.TASK_COST", 100)


def convolve(images, weights, strides=(1, 1), padding="SAME"):
    if images.dtype == np.float64:
        return by_definition(images, weights, strides, padding)
    groups = images.shape[-1] // weights.shape[2]
    layout = "NHWC", "HWIO", "NHWC"
    weights = weights.astype(images.dtype)
    return lax.conv_general_dilated(images, weights, strides, padding, None, None, layout, groups)


def by_definition(images, weights, strides, padding):
    """The reference. XLA's own convolution aborts on a few odd shapes."""
    sizes = weights.shape[:2]
    if padding == "SAME":
        padding = lax.padtype_to_pads(images.shape[1:3], sizes, strides, padding)
    padded = jnp.pad(images, [(0, 0), *padding, (0, 0)])
    rows, columns = (
        np.arange(0, length - size + 1, stride)[:, None] + np.arange(size)
        for length, size, stride in zip(padded.shape[1:3], sizes, strides, strict=True)
    )
    patches = padded[:, rows][:, :, :, columns]
    if weights.shape[2] < images.shape[3]:
        return jnp.einsum("nyixjc,ijc->nyxc", patches, weights[:, :, 0])
    return jnp.einsum("nyixjc,ijcf->nyxf", patches, weights)


def as_map(images):
    """The kernels follow a map from its first convolution or pool on. This one changes nothing."""
    return convolve(images, jnp.ones((1, 1, 1, images.shape[-1]), jnp.float32))


def widened(x):
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def layer(operation, activation):
    """`operation` between a pending BatchNorm and the sums for the next one."""

    def function(images, gain, offset, *weights):
        x = activate(widened(as_map(images)) * gain + offset, activation).astype(images.dtype)
        y = operation(x, *weights)
        return y, jnp.square(widened(y) + 1).mean((0, 1, 2))

    return function


def check(target, function, images, *rest, dtype="float32", training=True, bound=None):
    def fused(*inputs):
        return run_fused(partial(function, *inputs), training, target=TARGETS[target])

    with jax.default_device(jax.devices("cpu")[0]):
        program = jax.jit(partial(value_and_gradients, fused)).lower(images.astype(dtype), *rest)
        assert "convolution" not in program.as_text() and "reduce_window" not in program.as_text()
        actual = program.compile()(images.astype(dtype), *rest)
    assert_close(actual, in_float64(function, images, *rest), bound or BOUNDS[dtype, training])


def check_layer(target, operation, shape, *weights, activation="relu", **options):
    affine = normal(shape[-1], seed=2) / 4 + 1, normal(shape[-1], seed=3) / 4 + 0.51
    check(target, layer(operation, activation), normal(*shape), *affine, *weights, **options)


def few(count):
    """Each example compiles kernels, so a failure is not shrunk."""
    allowed = [HealthCheck.function_scoped_fixture]
    return settings(max_examples=count, phases=[Phase.generate], suppress_health_check=allowed)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


SHAPES = st.tuples(st.integers(1, 4), st.integers(1, 13), st.integers(1, 13), st.integers(2, 41))
DTYPES = st.sampled_from(("float32", "bfloat16"))
each_target = pytest.mark.parametrize(
    "target",
    [
        name if name in ("avx2", "avx512_bf16") else pytest.param(name, marks=pytest.mark.slow)
        for name in TARGETS
    ],
)


def padding_for(shape, sizes, amounts):
    """At least enough for one window."""
    return [
        (min(before, size - 1), max(min(after, size - 1), size - length - min(before, size - 1)))
        for length, size, (before, after) in zip(shape[1:3], sizes, amounts, strict=True)
    ]


def loose(dtype):
    """A few random values, such as one channel's sum, may nearly cancel."""
    return 4 * BOUNDS[dtype, True]


@each_target
@few(5)
@given(
    SHAPES,
    st.integers(1, 53),
    pairs(1, 4),
    pairs(1, 2),
    st.tuples(pairs(0, 2), pairs(0, 2)),
    DTYPES,
)
def test_dense_convolution_of_any_shape(target, shape, features, sizes, strides, amounts, dtype):
    operation = partial(convolve, strides=strides, padding=padding_for(shape, sizes, amounts))
    weights = normal(*sizes, shape[-1], features) / 4
    check_layer(target, operation, shape, weights, dtype=dtype, bound=loose(dtype))


@each_target
@few(5)
@given(SHAPES, st.integers(1, 53), st.sampled_from((2, 4)), DTYPES)
def test_winograd_of_any_shape(target, monkeypatch, shape, features, tile, dtype):
    choose = rules.choose_algorithm

    def winograd(target, dtype, axes, *rest):
        return (
            Winograd(target, dtype, tile)
            if axes[0].size == 3
            else choose(target, dtype, axes, *rest)
        )

    with monkeypatch.context() as patch:
        patch.setattr(rules, "choose_algorithm", winograd)
        weights = normal(3, 3, shape[-1], features) / 4
        check_layer(target, convolve, shape, weights, dtype=dtype, bound=loose(dtype))


@each_target
@few(4)
@given(SHAPES, st.sampled_from((3, 5, 7)), pairs(1, 2), DTYPES)
def test_depthwise_convolution_of_any_shape(target, shape, size, strides, dtype):
    weights = normal(size, size, 1, shape[-1])
    operation = partial(convolve, strides=strides)
    check_layer(target, operation, shape, weights, dtype=dtype, bound=loose(dtype))


@each_target
@few(4)
@given(
    SHAPES,
    st.sampled_from((nn.max_pool, nn.avg_pool)),
    pairs(1, 3),
    pairs(1, 3),
    st.tuples(pairs(0, 1), pairs(0, 1)),
)
def test_pooling_of_any_shape(target, shape, pool, sizes, strides, amounts):
    padding = padding_for(shape, sizes, amounts)
    operation = partial(pool, window_shape=sizes, strides=strides, padding=padding)
    check_layer(target, operation, shape, bound=loose("float32"))


@each_target
@few(3)
@given(SHAPES, DTYPES)
def test_gated_residual_join_of_any_shape(target, shape, dtype):
    def block(x, shortcut):
        gates = jax.nn.sigmoid(widened(x).mean((1, 2)))
        return jax.nn.relu6((x * gates[:, None, None]).astype(x.dtype) + shortcut.astype(x.dtype))

    # Whole numbers apart from the kinks, where rounding could flip a gradient.
    shortcut = np.float32([-30, 1, 30])[np.random.default_rng(0).integers(3, size=shape)]
    check_layer(target, block, shape, shortcut, dtype=dtype, bound=loose(dtype))


@each_target
@few(4)
@given(SHAPES, st.sampled_from((1, 3)), st.sampled_from([*FUNCTIONS]), DTYPES)
def test_inference_finishes_a_block_of_any_shape_as_it_writes(
    target, monkeypatch, shape, size, activation, dtype
):
    def block(images, gain, offset, *weights):
        def normalized(x, activation):
            return activate(widened(x) * gain + offset, activation).astype(images.dtype)

        x = normalized(convolve(images, weights[0]), activation)
        x = normalized(convolve(x, weights[1]), "relu") + convolve(x, weights[2])
        return jax.nn.relu6(x)

    def fused(*inputs):
        return run_fused(partial(block, *inputs), False, inputs[3:], {}, TARGETS[target])

    def choose(target, dtype, axes, shape, weights, training):
        is_dense_3x3 = weights.shape[0] == 3 and weights.shape[2] > 1
        usual = choose_algorithm(target, dtype, axes, shape, weights, training)
        return Winograd(target, dtype, 2) if is_dense_3x3 else usual

    channels = shape[-1]
    inputs = [normal(channels, seed=2) / 4 + 1, normal(channels, seed=3), normal(3, 3, 1, channels)]
    inputs += [normal(side, side, channels, channels, seed=side) / 16 for side in (size, 4 - size)]
    images = normal(*shape)
    with monkeypatch.context() as patch, jax.default_device(jax.devices("cpu")[0]):
        patch.setattr(rules, "choose_algorithm", choose)
        actual = jax.jit(fused)(images.astype(dtype), *inputs)
    assert_close([actual], in_float64(block, images, *inputs)[:1], loose(dtype))


@pytest.mark.parametrize("activation", FUNCTIONS)
def test_every_activation_has_its_own_gradient(activation):
    images = normal(2, 5, 6, 11) * 8
    check("host", layer(lambda x: x, activation), images, normal(11) + 0.01, normal(11, seed=2))


def test_gelu_has_the_gradient_of_jax_s_own():
    x, theirs = np.linspace(-6, 6, 49, dtype="f"), partial(jax.nn.gelu, approximate=False)
    ours, expected = (jax.vmap(jax.grad(f))(x) for f in (FUNCTIONS["gelu"], theirs))
    np.testing.assert_allclose(ours, expected, atol=1e-6)


@pytest.mark.parametrize(("dtype", "training"), BOUNDS)
@pytest.mark.parametrize(
    ("shape", "features", "size", "stride", "inputs"),
    [
        ((19, 16, 16, 64), 64, 3, 1, 64),  # Winograd, in several chunks.
        ((3, 13, 9, 48), 80, 3, 1, 48),
        ((5, 29, 30, 3), 16, 7, 2, 3),
        ((4, 9, 12, 16), 16, 3, 2, 1),
    ],
)
def test_convolution_keeps_its_error_bound(shape, features, size, stride, inputs, dtype, training):
    weights = np.random.default_rng(0).standard_normal((size, size, inputs, features), np.float32)
    target = "host" if dtype == "float32" or HOST.pairs else "avx512_bf16"
    operation = partial(convolve, strides=(stride, stride))
    check(target, operation, normal(*shape), weights, dtype=dtype, training=training)


@pytest.mark.parametrize("size", [1, 3])
def test_weights_too_many_for_the_cache(size):
    check("host", convolve, normal(70, 8, 8, 272), normal(size, size, 272, 264))


@pytest.mark.parametrize("target", ["avx2", "avx512_bf16"])
@pytest.mark.parametrize("sizes", [(3, 3), (1, 3), (7, 7)])
def test_one_image_of_one_pixel(sizes, target):
    check(target, convolve, normal(1, 1, 1, 1), normal(*sizes, 1, 4))


def test_a_nan_survives_relu_and_pooling():
    images = normal(1, 4, 4, 8)
    images[0, 1, 0, 3] = np.nan

    def function():
        return nn.max_pool(nn.relu6(nn.relu(as_map(images))), (2, 2), (2, 2))

    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_array_equal(run_fused(function, True, target=TARGETS["host"]), function())


@pytest.mark.parametrize(
    ("target", "triple"),
    [
        (dataclasses.replace(AVX512, pairs="native", cpu="znver4"), "x86_64-unknown-linux-gnu"),
        (dataclasses.replace(NEON, cpu="apple-m1"), "arm64-apple-darwin"),
    ],
)
def test_kernels_compile_for_other_processors(target, triple, monkeypatch):
    objects = []

    def only_compile(name, function, tasks, workers, inputs, outputs):
        objects.append(compiler.compile_object(function.text() + ENTRY, target, triple))
        return [jnp.zeros(x.shape, x.dtype) for x in outputs]

    def fused(images, weights):
        return run_fused(lambda: convolve(images, weights), True, target=target)

    monkeypatch.setattr(ffi, "call", only_compile)
    images = jnp.zeros((2, 8, 8, 70), jnp.bfloat16)
    for size in (1, 3):
        jax.eval_shape(partial(value_and_gradients, fused), images, normal(size, size, 70, 70))
    assert len(objects) >= 5
    # An instruction that the processor lacks would become a call to a library that is not there.
    assert not any(b"sfbf2" in code for code in objects)
