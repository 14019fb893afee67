"""Each tuned operation against the plain one in float64, values and gradients."""

from functools import partial
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flaxcnn.config import RuntimeConfig
from flaxcnn.ops import channels, product
from flaxcnn.ops.activations import activate
from flaxcnn.ops.chunks import scan_chunks
from flaxcnn.ops.conv import arrange, conv, dense
from flaxcnn.ops.lowering import ACCELERATOR, CPU, PLAIN
from flaxcnn.ops.norm import batch_norm
from flaxcnn.ops.pool import halve, max_pool
from flaxcnn.ops.windows import Windows
from flaxcnn.ops.winograd import Winograd
from flaxcnn.runtime.devices import Devices
from tests.helpers import relative_error

BOUNDS = {("float32", True): 1e-5, ("bfloat16", True): 1.5e-2, ("bfloat16", False): 6e-3}


def normal(*shape, seed=0):
    """Values that bfloat16 holds exactly, so that the error is the operation's own."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return values.astype(jnp.bfloat16).astype(np.float32)


def value_and_gradients(function, *inputs):
    output, pullback = jax.vjp(function, *inputs)
    return output, *pullback(jnp.asarray(normal(*output.shape, seed=1), output.dtype))


def tuned(function, images, *rest, dtype="float32"):
    """Compiled as in training: for the mesh, with the product's compiler options."""
    devices = Devices.choose(dtype, RuntimeConfig())
    return devices.jit(partial(value_and_gradients, function))(images.astype(dtype), *rest)


def in_float64(function, *inputs):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        exact = [x.astype(np.float64) for x in inputs]
        return jax.device_get(jax.jit(partial(value_and_gradients, function))(*exact))


def assert_close(actual, expected, bound):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert relative_error(ours, theirs) < bound


def check_conv(shape, features, size, stride, depthwise=False, dtype="float32", training=True):
    images = normal(*shape)
    kernel = np.random.default_rng(0).standard_normal(
        (size, size, 1 if depthwise else shape[-1], features), np.float32
    )
    operation = partial(conv, stride=stride, padding=size // 2, training=training)
    lowering = Devices.choose(dtype, RuntimeConfig()).lowering
    actual = tuned(partial(operation, lowering=lowering), images, kernel, dtype=dtype)
    expected = in_float64(partial(operation, lowering=PLAIN), images, kernel)
    assert_close(actual, expected, BOUNDS[dtype, training])


@pytest.mark.parametrize(("dtype", "training"), BOUNDS)
@pytest.mark.parametrize(
    ("shape", "features", "size", "stride", "depthwise"),
    [
        ((38, 16, 16, 64), 64, 3, 1, False),  # Winograd, in chunks that 19 images do not fill.
        ((3, 13, 9, 48), 80, 3, 1, False),
        ((4, 9, 12, 8), 16, 3, 2, False),
        ((4, 9, 12, 16), 16, 3, 2, True),
    ],
)
def test_convolution_keeps_its_error_bound(
    shape, features, size, stride, depthwise, dtype, training
):
    check_conv(shape, features, size, stride, depthwise, dtype, training)


@pytest.mark.parametrize(
    ("shape", "features"), [((38, 16, 16, 64), 64), ((10, 33, 32, 3), 64), ((2, 2, 3, 8), 8)]
)
def test_convolution_pooled_in_chunks(shape, features):
    inputs = normal(*shape), normal(3, 3, shape[-1], features)
    expected = in_float64(partial(conv, padding=1, pooled=True, lowering=PLAIN), *inputs)
    assert_close(
        tuned(partial(conv, padding=1, pooled=True, lowering=CPU), *inputs), expected, 1e-5
    )


@pytest.mark.parametrize(("stride", "pooled"), [(1, True), (2, False)])
def test_an_arranged_kernel_gives_the_same_bits(stride, pooled):
    images, kernel = normal(8, 16, 16, 64).astype(jnp.bfloat16), normal(3, 3, 64, 64)
    placing = {"stride": stride, "padding": 1}
    convolve = partial(conv, images, **placing, pooled=pooled, lowering=CPU)
    arranged = arrange(images, kernel, **placing)
    np.testing.assert_array_equal(convolve(0 * kernel, arranged), convolve(kernel))


@pytest.mark.parametrize(
    ("shape", "features", "size", "stride", "pooled"),
    [
        ((1, 191, 187, 64), 64, 3, 1, True),
        ((2, 253, 290, 3), 128, 7, 2, False),
        ((1, 98, 97, 5), 256, 1, 1, False),
    ],
)
def test_large_images_go_through_in_bands(shape, features, size, stride, pooled, monkeypatch):
    map_bands = Mock(wraps=product.map_bands)
    monkeypatch.setattr(product, "map_bands", map_bands)
    inputs = normal(*shape), normal(size, size, shape[-1], features)
    operation = partial(conv, stride=stride, padding=size // 2, pooled=pooled)
    actual = tuned(partial(operation, lowering=CPU), *inputs)
    expected = tuned(partial(operation, lowering=PLAIN), *inputs)
    assert map_bands.called
    assert_close(actual[:1], expected[:1], 1e-5)
    # Among so many maxima, float32 picks another winner for a few near ties.
    assert_close(actual[1:], expected[1:], 1e-2 if pooled else 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dense(dtype):
    inputs = normal(6, 40), normal(40, 7)
    expected = in_float64(jnp.matmul, *inputs)
    actual = tuned(partial(dense, lowering=CPU), *inputs, dtype=dtype)
    assert_close(actual, expected, BOUNDS.get((dtype, False), 1e-5))


def test_seven_by_seven_stem():
    check_conv((2, 15, 18, 3), 8, 7, 2)


@settings(max_examples=10)
@given(
    st.tuples(st.integers(1, 5), st.integers(1, 11), st.integers(1, 11), st.integers(2, 6)),
    st.sampled_from((1, 3)),
    st.sampled_from((1, 2)),
    st.booleans(),
)
def test_convolution_of_any_shape(shape, size, stride, depthwise):
    check_conv(shape, shape[-1] if depthwise else 5, size, stride, depthwise)


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize("image", [(1, 1), (4, 4), (5, 11)])
def test_winograd_at_sizes_where_it_is_seldom_chosen(tile, image):
    images, kernel = normal(2, *image, 3), normal(3, 3, 3, 4)
    actual = tuned(
        partial(product.convolve, Winograd(Windows(image, 3, 1, 1), tile), None), images, kernel
    )
    assert_close(actual, in_float64(partial(conv, padding=1, lowering=PLAIN), images, kernel), 1e-5)


@given(st.integers(1, 40), st.floats(0.1, 50))
def test_chunks_visit_every_image_once(count, size):
    images = jnp.arange(1.0, count + 1)
    doubled, total = scan_chunks(lambda chunk: (2 * chunk, chunk.sum()), size, images)
    np.testing.assert_array_equal(doubled, 2 * np.arange(1, count + 1))
    assert total == count * (count + 1) / 2


@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, 0), (3, 2, 1)])
@pytest.mark.parametrize("image", [(8, 8), (7, 10)])
def test_max_pool_matches_pytorch_even_on_ties(size, stride, padding, image):
    torch = pytest.importorskip("torch")
    images = normal(2, *image, 3).round() - 3
    pool = partial(max_pool, size=size, stride=stride, padding=padding, lowering=CPU)
    output, gradient = tuned(pool, images)
    theirs = torch.tensor(images, requires_grad=True)
    pooled = torch.max_pool2d(theirs.permute(0, 3, 1, 2), size, stride, padding).permute(0, 2, 3, 1)
    pooled.backward(torch.tensor(normal(*output.shape, seed=1)))
    np.testing.assert_array_equal(output, pooled.detach())
    np.testing.assert_allclose(gradient, theirs.grad, atol=1e-6)
    np.testing.assert_array_equal(output, pool(images, lowering=PLAIN))
    program = jax.jit(partial(value_and_gradients, pool)).lower(images).as_text()
    assert "scatter" not in program


@pytest.mark.parametrize("image", [(4, 6), (7, 1)])
def test_halving_matches_the_pool_of_timms_resnet_d(image):
    torch = pytest.importorskip("torch")
    images = normal(2, *image, 3)
    pool = torch.nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False)
    expected = pool(torch.tensor(images).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    np.testing.assert_allclose(halve(images), expected, atol=1e-6)


@pytest.mark.parametrize("lowering", [CPU, ACCELERATOR])
@pytest.mark.parametrize(
    ("activation", "groups"), [(None, 1), ("relu", 2), ("relu6", 1), ("hard_gelu", 1)]
)
def test_batch_norm(lowering, activation, groups):
    inputs = normal(4, 5, 6, 3) + 1, normal(3) * 4, normal(3, seed=2)

    def normalized(*inputs, lowering):
        return batch_norm(*inputs, activation=activation, groups=groups, lowering=lowering)[0]

    expected = tuned(partial(normalized, lowering=PLAIN), *inputs)
    assert_close(tuned(partial(normalized, lowering=lowering), *inputs), expected, 1e-5)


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


@pytest.mark.parametrize(
    ("operation", "shapes"),
    [(channels.add_bias, [(3,)]), (channels.gate, [(4, 3)]), (channels.image_mean, [])],
)
def test_operations_whose_gradients_are_channel_sums(operation, shapes):
    inputs = [normal(4, 5, 6, 3), *(normal(*shape) for shape in shapes)]
    expected = tuned(partial(operation, lowering=PLAIN), *inputs)
    assert_close(tuned(partial(operation, lowering=CPU), *inputs), expected, 1e-5)
