"""The operations that models are written in, against PyTorch and their plain forms."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from flaxcnn.config import RuntimeConfig
from flaxcnn.ops.activations import FUNCTIONS, activate, lean_relu, pull_back
from flaxcnn.ops.conv import conv
from flaxcnn.ops.lowering import ACCELERATOR, CPU, PLAIN, run_lowered
from flaxcnn.ops.norm import batch_norm
from flaxcnn.ops.pool import halve, max_pool
from flaxcnn.runtime.devices import Devices
from tests.ops.checks import assert_close, normal, value_and_gradients


def after_convolution(operation, lowering):
    """As in a model. The convolution changes nothing, but the CPU kernels begin at one."""

    def function(images, *rest):
        identity = np.eye(images.shape[-1], dtype=np.float32)[None, None]
        return operation(conv(images, identity, lowering=lowering), *rest, lowering=lowering)

    return lambda *inputs: run_lowered(partial(function, *inputs), lowering, training=True)


def compiled(function, *inputs):
    """As in training: for the mesh, with the product's compiler options."""
    devices = Devices.choose("float32", RuntimeConfig())
    return devices.jit(partial(value_and_gradients, function))(*inputs)


@pytest.mark.parametrize("lowering", [CPU, ACCELERATOR])
@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, 0), (3, 2, 1)])
@pytest.mark.parametrize("image", [(8, 8), (7, 10)])
def test_max_pool_matches_pytorch_even_on_ties(lowering, size, stride, padding, image):
    torch = pytest.importorskip("torch")
    images = normal(2, *image, 3).round() - 3
    pool = partial(max_pool, size=size, stride=stride, padding=padding)
    function = after_convolution(pool, lowering)
    output, gradient = compiled(function, images)
    theirs = torch.tensor(images, requires_grad=True)
    pooled = torch.max_pool2d(theirs.permute(0, 3, 1, 2), size, stride, padding).permute(0, 2, 3, 1)
    pooled.backward(torch.tensor(normal(*output.shape, seed=1)))
    np.testing.assert_array_equal(output, pooled.detach())
    np.testing.assert_allclose(gradient, theirs.grad, atol=1e-6)
    np.testing.assert_array_equal(output, pool(images, lowering=PLAIN))
    program = jax.jit(partial(value_and_gradients, function)).lower(images).as_text()
    assert "scatter" not in program


@settings(max_examples=12)
@given(st.integers(1, 5), st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_a_gpu_s_windows_match_the_plain_ones_at_any_size(size, stride, height, width, is_padded):
    padding = size // 2 * is_padded
    assume(min(height, width) + 2 * padding >= size)
    inputs = normal(2, height, width, 2), normal(size, size, 2, 3)

    def both(images, kernel, lowering):
        options = {"stride": stride, "padding": padding, "lowering": lowering}
        return conv(images, kernel, **options), max_pool(images, size=size, **options)

    expected = compiled(partial(both, lowering=PLAIN), *inputs)
    assert_close(compiled(partial(both, lowering=ACCELERATOR), *inputs), expected, 1e-5)


@pytest.mark.parametrize("image", [(4, 6), (7, 1)])
def test_halving_matches_the_pool_of_timms_resnet_d(image):
    torch = pytest.importorskip("torch")
    images = normal(2, *image, 3)
    pool = torch.nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False)
    expected = pool(torch.tensor(images).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    np.testing.assert_allclose(halve(images), expected, atol=1e-6)


@pytest.mark.parametrize("lowering", [CPU, ACCELERATOR])
@pytest.mark.parametrize(
    ("activation", "groups"), [(None, 1), ("relu", 2), ("relu6", 1), ("silu", 1)]
)
def test_batch_norm(lowering, activation, groups):
    inputs = normal(4, 5, 6, 3) + 1, normal(3) * 4, normal(3, seed=2)

    def normalized(*inputs, lowering):
        return batch_norm(*inputs, activation=activation, groups=groups, lowering=lowering)[0]

    expected = compiled(partial(normalized, lowering=PLAIN), *inputs)
    assert_close(compiled(after_convolution(normalized, lowering), *inputs), expected, 1e-5)


@pytest.mark.parametrize("shape", [(4, 16, 8, 3), (3, 16, 8, 3)])
def test_fused_batch_norm_sums_in_parts_whether_or_not_devices_share_the_batch(shape):
    inputs = normal(*shape) + 1, normal(3) * 4, normal(3, seed=2)

    def normalized(*inputs, lowering):
        return batch_norm(*inputs, activation="relu", lowering=lowering)[0]

    expected = compiled(partial(normalized, lowering=PLAIN), *inputs)
    assert_close(compiled(partial(normalized, lowering=ACCELERATOR), *inputs), expected, 1e-5)


def test_lean_relu_is_relu_even_at_zero():
    x = normal(50).round()
    assert_close(value_and_gradients(lean_relu, x), value_and_gradients(jax.nn.relu, x), 0)


def test_hard_gelu_is_a_narrower_hardswish_and_near_gelu():
    torch = pytest.importorskip("torch")
    x = torch.linspace(-6, 6, 1001)
    ours = activate(x.numpy(), "hard_gelu")
    np.testing.assert_allclose(ours, torch.nn.functional.hardswish(2 * x) / 2, atol=1e-6)
    np.testing.assert_allclose(ours, torch.nn.functional.gelu(x), atol=0.101)


def test_grouped_batch_norm_normalises_each_part_alone():
    images = normal(4, 5, 6, 3) + np.float32([0, 0, 9, 9])[:, None, None, None]
    outputs = batch_norm(images, np.ones(3), np.zeros(3), groups=2, lowering=CPU)[0]
    np.testing.assert_allclose(np.reshape(outputs, (2, -1, 3)).mean(axis=1), 0, atol=1e-4)


@pytest.mark.parametrize("activation", [name for name in FUNCTIONS if name])
def test_activations_and_their_gradients_match_pytorch(activation):
    torch = pytest.importorskip("torch")
    functions = vars(torch.nn.functional) | {"hard_swish": torch.nn.functional.hardswish}
    functions["hard_gelu"] = lambda x: torch.nn.functional.hardswish(2 * x) / 2
    x = np.linspace(-7, 7, 1000, dtype=np.float32)
    theirs = torch.tensor(x, requires_grad=True)
    (values := functions[activation](theirs)).sum().backward()
    np.testing.assert_allclose(activate(x, activation), values.detach(), atol=2e-6)
    np.testing.assert_allclose(pull_back(np.ones_like(x), x, activation), theirs.grad, atol=2e-6)


def test_an_unknown_activation_has_no_gradient():
    with pytest.raises(KeyError):
        pull_back(np.ones(1), np.ones(1), "mish")
