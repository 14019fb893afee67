"""The samplers, mixing, and the augmentations composed."""

import dataclasses
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from flaxcnn.config import AugmentConfig
from flaxcnn.data.augment import augment, color, erasing, geometry, is_random, mixing, trivial
from flaxcnn.data.augment.draws import PER_IMAGE, Draws
from flaxcnn.studies import hlo

OFF = AugmentConfig(flip=False, crop_padding=0, color_jitter=0, rotation=0)
EVERYTHING = AugmentConfig(resized_crop=0.3, trivial=True, erasing=0.5, mixup=0.2, cutmix=1.0)
compiled = jax.jit(augment, static_argnums=(3, 4))


def only(**options):
    return dataclasses.replace(OFF, **options)


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def run(images, config, size=None, seed=0):
    labels = np.arange(len(images))
    size = size or images.shape[1:3]
    return jax.device_get(compiled(jax.random.key(seed), images, labels, config, size))


def sample(sampler, *args):
    """8,192 draws, among them the two ends of the generator's range."""
    uniforms = np.random.default_rng(0).random((PER_IMAGE, 8192), np.float32)
    uniforms[:, :2] = 0, 1 - 2.0**-23
    return jax.device_get(jax.jit(lambda numbers: sampler(Draws(numbers), *args))(uniforms))


def assert_uniform(values, low, high):
    assert low - 1e-6 <= values.min() and values.max() <= high + 1e-6
    assert stats.kstest(values, stats.uniform(low, high - low).cdf).statistic < 0.025


def assert_evenly_covers(values, wanted):
    found, counts = np.unique(values, return_counts=True)
    assert list(found) == list(wanted)
    assert stats.chisquare(counts).pvalue > 1e-3


def assert_inside(box, size):
    assert box.top.min() == 0 and (box.top + box.height).max() == size[0]
    assert box.left.min() == 0 and (box.left + box.width).max() == size[1]


def test_views_are_uniform_and_independent():
    view = sample(geometry.sample_view, AugmentConfig(), (32, 35), (32, 32))
    assert_evenly_covers(view.corner[0], range(-4, 5))
    assert_evenly_covers(view.corner[1], range(-4, 8))
    assert_evenly_covers(view.flip, [False, True])
    assert_uniform(view.degrees, -15, 15)
    np.testing.assert_allclose(np.corrcoef(jax.tree.leaves(view)), np.eye(4), atol=0.04)


def test_jitter_factors_are_uniform():
    for factor in sample(color.sample_jitter, 0.3):
        assert_uniform(factor, 0.7, 1.3)


def test_resized_crops_follow_the_shape_of_the_frame():
    box = sample(geometry.sample_resized_crop, (400, 1300), 0.25)
    height, width = box.height / 400, box.width / 1300
    assert_inside(box, (400, 1300))
    assert_uniform(height * width, 0.248, 1)
    aspects = width / height
    np.testing.assert_allclose([aspects.min(), aspects.max()], [3 / 4, 4 / 3], atol=0.01)


def test_erasures_have_the_given_probability_and_area():
    box = sample(erasing.sample_erasure, (500, 500), 0.25)
    areas = box.height * box.width / 500**2
    assert_inside(box, (500, 500))
    assert np.mean(areas > 0) == pytest.approx(0.25, abs=0.02)
    assert_uniform(areas[areas > 0], 0.019, 0.332)


def test_trivial_augment_draws_operations_and_levels_evenly():
    choice = sample(trivial.sample_choice)
    assert_evenly_covers(choice.operation, range(14))
    assert_evenly_covers(abs(choice.level), range(31))
    assert_evenly_covers(np.sign(choice.level[choice.level != 0]), [-1, 1])


@pytest.mark.parametrize("alpha", [0.2, 1.0, 8.0])
def test_mixing_shares_are_beta_distributed(alpha):
    how = sample(mixing.sample_mix, only(mixup=alpha, cutmix=2 * alpha), (4000, 4000))
    areas = how.box.height * how.box.width / 4000**2
    assert not np.any((how.keep < 1) & (areas > 0))
    assert np.mean(areas > 0) == pytest.approx(0.5, abs=0.03)
    for shares, beta in ((how.keep[areas == 0], alpha), (areas[areas > 0], 2 * alpha)):
        points = np.linspace(0.05, 0.95, 10)
        below = np.mean(shares[:, None] < points, axis=0)
        np.testing.assert_allclose(below, stats.beta(beta, beta).cdf(points), atol=0.03)


def test_nothing_changes_when_everything_is_off():
    images = noise(4, 6, 5, 3)
    result = run(images, OFF)
    np.testing.assert_array_equal(result.images, images)
    assert list(result.labels) == list(result.other_labels) == [0, 1, 2, 3]
    assert list(result.weight) == [1] * 4
    assert not is_random(OFF)


@pytest.mark.parametrize("name", [name for name in vars(OFF) if name != "alternate_flip"])
def test_each_option_alone_treats_copies_of_an_image_differently(name):
    config = only(**{name: getattr(EVERYTHING, name)})
    images = np.tile(noise(2, 12, 12, 3), (16, 1, 1, 1))
    assert is_random(config)
    assert len(np.unique(run(images, config).images[::2], axis=0)) > 1


def test_flip_mirrors_left_to_right():
    images = noise(32, 12, 12, 3)
    result = run(images, only(flip=True)).images
    mirrored = (result == images[:, :, ::-1]).all((1, 2, 3))
    assert 8 < mirrored.sum() < 24
    np.testing.assert_array_equal(result[~mirrored], images[~mirrored])


def test_larger_images_are_cropped_at_every_position():
    image = np.arange(30, dtype=np.uint8).reshape(5, 6, 1)
    crops = run(np.tile(image, (64, 1, 1, 1)), OFF, (4, 4)).images
    expected = [image[top : top + 4, left : left + 4] for top in (0, 1) for left in (0, 1, 2)]
    np.testing.assert_array_equal(np.unique(crops, axis=0), expected)


@given(st.integers(0, 2**31 - 1), st.sampled_from(["mixup", "cutmix"]))
def test_the_weight_is_the_share_of_the_image_that_has_the_label(seed, name):
    # Each image is flat, at a grey that tells its label.
    images = np.broadcast_to(8 * np.arange(32, dtype=np.uint8).reshape(-1, 1, 1, 1), (32, 12, 9, 3))
    result = run(images, only(**{name: 1.0}), seed=seed)
    expected = 8 * (result.weight * result.labels + (1 - result.weight) * result.other_labels)
    np.testing.assert_allclose(result.images.mean((1, 2, 3)), expected, atol=2e-3)
    assert np.all(result.labels != result.other_labels)
    greys = max(len(np.unique(image)) for image in result.images)
    assert greys == {"mixup": 1, "cutmix": 2}[name]


@pytest.mark.parametrize(("shape", "size"), [((8, 14, 19, 3), (12, 16)), ((1, 2, 1, 1), (2, 1))])
@given(seed=st.integers(0, 2**31 - 1))
def test_everything_at_once_is_in_range_and_follows_the_key(shape, size, seed):
    result = run(noise(*shape), EVERYTHING, size, seed)
    assert result.images.shape == (shape[0], *size, shape[3])
    assert [part.dtype for part in result] == [np.float32, np.int32, np.int32, np.float32]
    assert result.images.min() >= 0 and result.images.max() <= 255.001
    assert result.weight.min() >= 0 and result.weight.max() <= 1
    np.testing.assert_array_equal(result.images, run(noise(*shape), EVERYTHING, size, seed).images)


def check_two_devices():
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P("batch"))
    images, key, size = noise(32, 20, 20, 3), jax.random.key(0), (16, 16)
    batch = jax.device_put((images, np.arange(32)), sharding)
    program = compiled.lower(key, *batch, EVERYTHING, size).compile()
    sent = {kind: each["bytes"] for kind, each in hlo.collectives(program.as_text()).items()}
    # Each device sends one image, as its neighbour's partner, and otherwise only labels.
    assert sent.pop("collective-permute") == 16 * 16 * 3 * 4
    assert sum(sent.values()) <= batch[1].nbytes, sent
    result = program(key, *batch)
    assert result.images.sharding.is_equivalent_to(sharding, 4)
    for sharded, whole in zip(result, run(images, EVERYTHING, size), strict=True):
        np.testing.assert_allclose(sharded, whole, atol=1e-3)


@pytest.mark.slow
def test_two_devices_give_the_same_result_without_gathering_the_images(pytestconfig):
    # The device count is fixed when JAX starts, so this takes a process of its own.
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "XLA_FLAGS": ""}
    code = f"import runpy; runpy.run_path({__file__!r})['check_two_devices']()"
    child = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | settings,
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr


def test_alternating_flips_show_both_sides_of_every_image_in_two_epochs():
    images, config = noise(400, 4, 6, 3) // 2 * 2, only(flip=True, alternate_flip=True)
    first, second = (
        compiled(jax.random.key(epoch), images, np.arange(400), config, (4, 6), epoch).images
        for epoch in (4, 5)
    )
    np.testing.assert_array_equal(first, second[:, :, ::-1])
    assert np.mean((first == images).all(axis=(1, 2, 3))) == pytest.approx(0.5, abs=0.1)
    assert not is_random(only(alternate_flip=True))


@pytest.mark.slow
def test_a_fourth_band_is_augmented_as_a_grey_image_beside_the_colours(optimized):
    # Unoptimised, the three programs round a pixel halfway between two levels differently.
    images = noise(32, 12, 12, 4)
    whole, colours, band = (run(x, EVERYTHING).images for x in (images, *np.split(images, [3], 3)))
    np.testing.assert_allclose(whole, np.concatenate([colours, band], axis=-1), atol=1e-3)


def test_trivial_augment_is_the_same_with_and_without_branches():
    operations = np.arange(len(trivial.OPERATIONS))
    images = np.random.default_rng(0).integers(20, 200, (len(operations), 9, 12, 3), np.uint8)
    choices = trivial.Choice(operations, 4 * operations - 27)
    on_a_cpu, on_a_gpu = (
        jax.jit(form)(images, choices)
        for form in (
            lambda *x: jax.lax.map(lambda y: trivial._chosen(*y), x),
            jax.vmap(trivial._all),
        )
    )
    np.testing.assert_allclose(on_a_cpu, on_a_gpu, atol=1e-3)
