"""Stock Linen models on the CPU kernels, against the same models on XLA."""

import re
import subprocess
import sys
from functools import partial

import flax.linen as nn
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from flaxcnn.config import RuntimeConfig
from flaxcnn.ops import lowering
from flaxcnn.ops.cpu import support
from flaxcnn.ops.cpu.codegen import compiler
from flaxcnn.ops.cpu.fusion import run_fused
from flaxcnn.runtime.devices import Devices
from tests.ops.checks import assert_close, normal, value_and_gradients


@pytest.fixture(autouse=True)
def on_a_cpu():
    if jax.default_backend() != "cpu":
        pytest.skip("needs a CPU backend")


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x):
        norm = partial(nn.BatchNorm, use_running_average=False)
        x = nn.relu(norm()(nn.Conv(12, (3, 3), use_bias=False)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        y = nn.silu(norm(use_fast_variance=False)(nn.Conv(12, (3, 3), feature_group_count=12)(x)))
        y = norm(use_scale=False)(nn.Conv(12, (1, 1), use_bias=False)(y))
        y *= nn.sigmoid(nn.Conv(12, (1, 1))(y.mean((1, 2), keepdims=True)))
        x = nn.relu(norm()(nn.relu(x + y)))
        return nn.Dense(5)(x.mean((1, 2)))


def relu(x):
    """Not the activation that its name suggests."""
    return jnp.maximum(x, 0.3)


class Unusual(nn.Module):
    """Layers that the kernels leave to XLA, between layers that they take."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (3, 2), (2, 1), "VALID")(x)
        x = jnp.concatenate([jax.jit(relu)(x), nn.Conv(8, (3, 3), kernel_dilation=2)(x)], axis=-1)
        x = nn.gelu(nn.BatchNorm(use_running_average=False)(x))
        x = nn.GroupNorm(2)(nn.Conv(8, (3, 3), feature_group_count=2, padding="CIRCULAR")(x))
        x = nn.Dropout(0.5, deterministic=False)(nn.ConvTranspose(4, (2, 2), (2, 2))(1 - x / 3))
        x = nn.remat(nn.Conv)(4, (1, 1))(x * x) + x.mean((1, 2), keepdims=True) - x[:1]
        return nn.avg_pool(2 * nn.relu(x) + 1, (2, 2)).var((0, 1, 2)) + x.max()


class Probed(nn.Module):
    """Layers of one shape, of which only some need the gradient of their input."""

    @nn.compact
    def __call__(self, x):
        conv = partial(nn.Conv, 8, (1, 1), use_bias=False)
        x = conv()(conv()(conv()(x)))
        probe = conv()(jax.lax.stop_gradient(x))
        return conv()(x) + probe


def both_ways(module):
    images = normal(4, 9, 8, 3)
    variables = jax.jit(module.init)(jax.random.key(0), images)

    def plain(params, images):
        rngs = {"dropout": jax.random.key(1)}
        given = variables | {"params": params}
        return module.apply(given, images, mutable=["batch_stats"], rngs=rngs)

    def fused(*inputs):
        return run_fused(partial(plain, *inputs), training=True)

    return plain, fused, (variables["params"], images)


@pytest.mark.parametrize("module", [Residual(), Unusual(), Probed()])
@pytest.mark.parametrize("devices", [1, 2])
def test_outputs_statistics_and_gradients_are_the_plain_ones(module, devices):
    plain, fused, inputs = both_ways(module)
    jit = Devices.choose("float32", RuntimeConfig(devices=devices)).jit
    actual, expected = (jit(partial(value_and_gradients, f))(*inputs) for f in (fused, plain))
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=3e-5 * max(1, np.abs(theirs).max()))


def test_an_activation_keeps_its_own_gradient():
    @jax.custom_jvp
    @jax.jit
    def relu(x):
        return jnp.maximum(x, 0)

    relu.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))
    plain, fused, inputs = both_ways(nn.Sequential([nn.Conv(8, (1, 1)), relu]))
    actual, expected = (jax.jit(partial(value_and_gradients, f))(*inputs) for f in (fused, plain))
    assert_close(actual, expected, bound=1e-5)


def test_a_float32_sum_of_bfloat16_maps_stays_float32():
    images, conv = normal(2, 4, 4, 8), nn.Conv(8, (1, 1), use_bias=False, dtype="bfloat16")
    variables = conv.init(jax.random.key(0), images)

    def small_steps():
        step = conv.apply(variables, images).astype("float32")
        return step + step * 1e-3 + step * 1e-3 - step

    assert_close([run_fused(small_steps, True)], [small_steps()], bound=1e-2)


def test_no_operation_on_a_whole_map_is_left_to_xla():
    _, fused, inputs = both_ways(Residual())
    program = jax.jit(partial(value_and_gradients, fused)).lower(*inputs).as_text()
    on_maps = [line for line in program.splitlines() if "x5x4x12x" in line or "x9x8x12x" in line]
    # Only a map with three readers has gradients left to add.
    allowed = ("custom_call", "call @", "func.func", "return", "stablehlo.add")
    assert on_maps and all(any(word in line for word in allowed) for line in on_maps)


def test_a_large_dense_layer_runs_on_the_kernels(monkeypatch):
    monkeypatch.setattr("flaxcnn.ops.cpu.rules.LARGE_DENSE_LAYER", 1)
    plain, fused, inputs = both_ways(nn.Sequential([lambda x: x.reshape(4, -1), nn.Dense(21)]))
    program = jax.jit(partial(value_and_gradients, fused))
    assert "dot_general" not in program.lower(*inputs).as_text()
    assert_close(program(*inputs), value_and_gradients(plain, *inputs), bound=1e-5)


def test_packed_weights_give_the_same_bits():
    layer, images = nn.Conv(40, (3, 3)), normal(2, 8, 8, 40)
    variables, packed = layer.init(jax.random.key(0), images), {}

    def infer(variables, packed):
        return run_fused(partial(layer.apply, variables, images), False, variables, packed)

    expected = infer(variables, None)
    np.testing.assert_array_equal(infer(variables, packed), expected)
    assert len(packed) == 1
    np.testing.assert_array_equal(infer(jax.tree.map(jnp.zeros_like, variables), packed), expected)


def test_a_kernel_is_compiled_only_for_a_program_that_runs_it(monkeypatch):
    layer, images = nn.Conv(13, (1, 3)), normal(2, 3, 5, 11, 7)
    variables, loaded, load = layer.init(jax.random.key(0), images[0]), [], compiler.load
    monkeypatch.setattr(compiler, "load", lambda *given: loaded.append(given[-1]) or load(*given))

    def fused(images):
        return run_fused(partial(layer.apply, variables, images), training=False)

    assert jax.jit(lambda images: fused(images).ndim)(images[0]) == 4
    assert not loaded
    with jax.disable_jit():
        assert_close([fused(images[0, :1])], [layer.apply(variables, images[0, :1])], bound=1e-5)
    assert_close([jax.vmap(fused)(images)], [layer.apply(variables, images)], bound=1e-5)
    assert sum("direct" in symbol for symbol in loaded) == 2


class Branching(nn.Module):
    """Each convolution's output has several readers, gates, or both."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (1, 1))(x)
        y = nn.Conv(8, (3, 3))(nn.relu(2 * x)) + nn.Conv(8, (1, 1))(x)
        gates = nn.sigmoid(y.mean((1, 2), keepdims=True))
        z = nn.relu(nn.Conv(8, (1, 1))(y + y)) * gates + nn.Conv(8, (1, 1))(x)
        return z, nn.max_pool(nn.Conv(8, (1, 1))(z), (2, 2))


@pytest.mark.parametrize("module", [Residual(), Unusual(), Branching()])
def test_inference_is_the_plain_one_and_runs_each_convolution_once(module):
    plain, _, (params, images) = both_ways(module)

    def fused(packed, params):
        return run_fused(partial(plain, params, images), False, params, packed)

    def convolutions(packed):
        jaxpr = jax.make_jaxpr(partial(fused, packed))(params).jaxpr
        return len(re.findall("flaxcnn_(direct|winograd|depthwise)", str(calls_in(jaxpr))))

    actual, expected = jax.jit(partial(fused, {}))(params), jax.jit(plain)(params, images)
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=3e-5 * max(1, np.abs(theirs).max()))
    assert convolutions({}) == convolutions(None) > 0


def calls_in(jaxpr):
    """The name of each kernel that it calls, as often as it does."""
    own = [equation.params.get("target_name") for equation in jaxpr.eqns]
    return own + [name for inner in jax.extend.core.subjaxprs(jaxpr) for name in calls_in(inner)]


def test_inference_joins_a_residual_block_within_its_convolution():
    conv, images = nn.Conv(8, (1, 1)), normal(2, 4, 4, 8)
    variables = conv.init(jax.random.key(0), images)

    def block():
        return nn.relu(conv.apply(variables, images) + images)

    jaxpr = jax.make_jaxpr(lambda: run_fused(block, False, variables, {}))().jaxpr
    assert len([name for name in calls_in(jaxpr) if name]) == 1


def test_threads_never_change_a_result():
    layer, images = nn.Conv(64, (3, 3)), normal(32, 16, 16, 64)
    variables = layer.init(jax.random.key(0), images)

    def fused(variables):
        return run_fused(lambda: layer.apply(variables, images).var((0, 1, 2)), True)

    program = jax.jit(partial(value_and_gradients, fused))
    first, *others = [program(variables) for _ in range(20)]
    for other in others:
        assert_close(other, first, bound=0)


def test_an_unknown_ffi_gets_the_plain_operations(monkeypatch, capsys):
    assert support.ffi_version() in support.KNOWN_VERSIONS
    monkeypatch.setattr(support, "ffi_version", lambda: (1, 0))
    monkeypatch.setattr(lowering, "has_kernels", support.has_kernels.__wrapped__)
    assert lowering.tuned_lowering("cpu") == lowering.PLAIN
    assert "slower operations" in capsys.readouterr().err


def test_other_lowerings_do_not_import_the_compiler():
    script = """
import sys, jax, flaxcnn
from flaxcnn.ops.lowering import ACCELERATOR, run_lowered
flaxcnn.train, flaxcnn.load
run_lowered(lambda: 1, ACCELERATOR)
sys.exit("llvmlite" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
