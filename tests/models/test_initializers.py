import flax.linen as nn
import jax
import numpy as np
import pytest

from flaxcnn.config import validate
from flaxcnn.config_files import load_config
from flaxcnn.models.initializers import DENSE_INIT, HE_NORMAL, IDENTITY_INIT, Random, drawn_on_host
from flaxcnn.training.setup import Setup


@pytest.fixture
def key():
    return jax.random.key(7)


@pytest.mark.parametrize(
    ("ours", "stock", "shape"),
    [
        (HE_NORMAL, nn.initializers.variance_scaling(2.0, "fan_out", "normal"), (3, 3, 5, 7)),
        (DENSE_INIT, nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"), (257, 256)),
        (Random(1.0, "fan_in", "truncated_normal"), nn.initializers.lecun_normal(), (2, 2, 3, 24)),
        (Random(0.02**2, fan=None), nn.initializers.normal(0.02), (1, 1, 1, 1)),
    ],
)
def test_a_draw_is_jax_s_own_on_the_host_and_in_a_program(key, ours, stock, shape):
    for drawn in ours(key, shape), jax.jit(ours, static_argnums=1)(key, shape):
        assert drawn.dtype == np.float32
        np.testing.assert_allclose(drawn, stock(key, shape), rtol=1e-5)


def test_the_first_filters_copy_their_input_and_the_rest_are_random(key):
    kernel = IDENTITY_INIT(key, (3, 3, 4, 6))
    images = np.random.default_rng(0).normal(size=(1, 5, 5, 4)).astype(np.float32)
    maps = nn.Conv(6, (3, 3), use_bias=False).apply({"params": {"kernel": kernel}}, images)
    np.testing.assert_allclose(maps[..., :4], images, atol=1e-6)
    np.testing.assert_array_equal(kernel[..., 4:], DENSE_INIT(key, kernel.shape)[..., 4:])


def test_a_run_starts_from_the_weights_that_linen_would_give(key):
    options = {"model.name": "swift_v2", "model.width": 0.125, "model.identity_init": True}
    setup = Setup.prepare(validate(load_config("digits", options | {"seed": 7})))
    plain = jax.jit(setup.model.initialize)(key)["params"]
    ours = setup.initial_state().variables["params"]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), ours, plain)
    drawn = jax.tree.leaves(drawn_on_host(setup.model.initialize, key))
    assert [x.shape for x in drawn] == [x.shape for x in jax.tree.leaves(plain) if x.ndim > 1]
