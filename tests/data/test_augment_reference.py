"""Each augmentation, with explicit parameters, against torchvision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flaxcnn.data.augment import center_crop, color, erasing, geometry, trivial
from flaxcnn.data.augment.boxes import Box

torch = pytest.importorskip("torch")
transforms = pytest.importorskip("torchvision.transforms")
F = transforms.functional

take_view = jax.jit(geometry.take_view, static_argnums=2)
resized_crop = jax.jit(geometry.resized_crop, static_argnums=2)
trivial_augment = jax.jit(trivial.trivial_augment)
jitter = jax.jit(color.jitter)
equalize = jax.jit(color.equalize)


def picture(*shape):
    """Not the full range, and skewed, so that autocontrast and equalize have work to do."""
    return (20 + 200 * np.random.default_rng(0).random(shape) ** 2).astype(np.uint8)


def tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1)


def array(image):
    return image.permute(1, 2, 0).numpy()


def share_differing(ours, theirs):
    return np.mean(np.asarray(ours) != array(theirs))


@given(st.integers(-4, 7), st.integers(-4, 9), st.booleans(), st.none() | st.integers(-180, 180))
def test_one_gather_equals_pad_crop_flip_and_rotate(top, left, flip, degrees):
    image, size = picture(27, 37, 3), (24, 32)
    expected = F.crop(F.pad(tensor(image), 4), top + 4, left + 4, *size)
    expected = F.hflip(expected) if flip else expected
    expected = F.rotate(expected, degrees) if degrees else expected
    ours = take_view(image, geometry.View((top, left), flip, degrees), size)
    # A source exactly between two pixels may round either way.
    assert share_differing(ours, expected) <= (0.03 if degrees else 0)


@pytest.mark.parametrize("shape", [(32, 32, 3), (9, 21, 1)])
@pytest.mark.parametrize("degrees", [-14.2, 3.7, 180.0])
def test_rotation_is_exact_away_from_ties(shape, degrees):
    image = picture(*shape)
    ours = take_view(image, geometry.View(degrees=degrees), shape[:2])
    np.testing.assert_array_equal(ours, array(F.rotate(tensor(image), degrees)))


@given(st.integers(0, 10), st.integers(0, 10), st.integers(1, 20), st.integers(1, 30))
def test_resized_crop(top, left, height, width):
    image, size, box = picture(30, 40, 3), (16, 24), Box(top, left, height, width)
    expected = F.resized_crop(tensor(image).float(), *box, size, antialias=False)
    np.testing.assert_allclose(resized_crop(image, box, size), array(expected), atol=0.501)


@given(st.integers(1, 9), st.integers(1, 12))
def test_center_crop(height, width):
    image = picture(9, 12, 3)
    expected = array(F.center_crop(tensor(image), [height, width]))
    np.testing.assert_array_equal(center_crop(image[None], (height, width))[0], expected)


@given(st.sampled_from([1, 3]), st.tuples(*[st.floats(0, 2)] * 3))
def test_jitter(channels, factors):
    image = picture(12, 10, channels).astype(np.float32)
    expected = F.adjust_brightness(tensor(image) / 255, factors[0])
    expected = F.adjust_saturation(F.adjust_contrast(expected, factors[1]), factors[2])
    ours = jitter(image, color.Jitter(*factors))
    np.testing.assert_allclose(ours, 255 * array(expected), atol=2e-3)


def test_erase():
    image, box = picture(12, 10, 3).astype(np.float32), Box(2, 5, 7, 3)
    expected = F.erase(tensor(image), *box, torch.tensor(erasing.FILL))
    np.testing.assert_array_equal(erasing.erase(image, box), array(expected))


@given(st.integers(0, 255), st.integers(0, 255), st.sampled_from([(33, 31, 3), (8, 8, 1)]))
def test_equalize_over_any_range_of_values(one, other, shape):
    low, high = sorted((one, other))
    image = np.random.default_rng(one).integers(low, high + 1, shape).astype(np.uint8)
    np.testing.assert_array_equal(equalize(image), array(F.equalize(tensor(image))))


TORCHVISION_NAMES = {
    "identity": "Identity",
    "degrees": "Rotate",
    "shear_x": "ShearX",
    "shear_y": "ShearY",
    "shift_x": "TranslateX",
    "shift_y": "TranslateY",
    "brightness": "Brightness",
    "saturation": "Color",
    "contrast": "Contrast",
    "sharpness": "Sharpness",
    "posterize": "Posterize",
    "solarize": "Solarize",
    "autocontrast": "AutoContrast",
    "equalize": "Equalize",
}
SPACE = transforms.TrivialAugmentWide()._augmentation_space(trivial.LEVELS + 1)


def test_trivial_augment_has_every_operation():
    assert sorted(TORCHVISION_NAMES[name] for name in trivial.OPERATIONS) == sorted(SPACE)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("operation", trivial.OPERATIONS)
def test_trivial_augment_at_every_level(operation, channels):
    image, name = picture(32, 40, channels), TORCHVISION_NAMES[operation]
    magnitudes, signed = SPACE[name]
    for level in range(-trivial.LEVELS, trivial.LEVELS + 1):
        # Rounded, or torchvision truncates its middle shift of 15.999999 pixels to 15.
        magnitude = round(float(magnitudes[abs(level)]), 5) if magnitudes.ndim else 0.0
        magnitude *= -1 if signed and level < 0 else 1
        expected = transforms.autoaugment._apply_op(
            tensor(image), name, magnitude, transforms.InterpolationMode.NEAREST, None
        )
        ours = trivial_augment(image, trivial.Choice(trivial.OPERATIONS.index(operation), level))
        if operation in ("degrees", "shear_x", "shear_y"):
            assert share_differing(ours, expected) < 0.03, level
        else:
            # torchvision truncates to whole numbers, twice where it blends two images.
            blends = operation in ("saturation", "contrast", "sharpness")
            tolerance = 2 if blends else 1.001 * (operation in ("brightness", "autocontrast"))
            np.testing.assert_allclose(ours, array(expected), atol=tolerance, err_msg=str(level))


def test_autocontrast_leaves_a_flat_channel_alone():
    image = picture(6, 6, 3)
    image[..., 1] = 90
    ours = color.autocontrast(jnp.asarray(image, jnp.float32))
    np.testing.assert_allclose(ours, array(F.autocontrast(tensor(image))), atol=1.001)
