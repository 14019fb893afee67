"""Images of more than 8 bits, and of more than three bands."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from flaxcnn.config import DataConfig
from flaxcnn.data.dataset import Framing, UnreadableImage
from flaxcnn.data.images import read_image
from flaxcnn.data.load import load_dataset, load_labelled
from flaxcnn.errors import UserError
from tests.data.pictures import encoded, write

# Each is dimmer than the last, which one white point per image would hide.
RANDOM = np.random.default_rng(0)
X = (
    RANDOM.integers(0, 256, (12, 12, 12, 3)) * np.linspace(1, 0.2, 12)[:, None, None, None]
).astype(np.uint8)
X[0, :2, :2], X[0, -2:, -2:] = 0, 255
Y = np.arange(12) % 2
FRAMING = Framing((12, 12))


def tiff(values, **options):
    buffer = io.BytesIO()
    is_rgb = 3 in values.shape or 4 in values.shape
    tifffile.imwrite(buffer, values, **{"photometric": "rgb" if is_rgb else "minisblack"} | options)
    return buffer.getvalue()


def png(values):
    return bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))


SCALES = {
    "8 of 16 bits": lambda x: x.astype(np.uint16),
    "12 bits": lambda x: np.rint(x * (4095 / 255)).astype(np.uint16),
    "16 bits": lambda x: x * np.uint16(257),
    "offset": lambda x: x * np.uint16(3) + np.uint16(30000),
    "signed": lambda x: x * np.int16(8) - np.int16(1000),
    "floats to 1": lambda x: x / np.float32(255),
    "floats to 255": lambda x: x.astype(np.float32),
    "floats about 0": lambda x: x / 127.5 - 1,
}


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("is_grey", [True, False])
def test_deep_files_give_the_pixels_of_8_bits(tmp_path, load, pixels_of, scale, is_grey):
    for number, image in enumerate(SCALES[scale](X[..., 0] if is_grey else X)):
        is_png = image.dtype == np.uint16 and number % 3
        content = png(image) if is_png else tiff(image, compression="lzw")
        write(tmp_path / f"{Y[number]}/{number}.{'png' if is_png else 'tif'}", content)
    data = load(tmp_path)
    for split in data.train, data.test:
        expected = X[[int(name[2:-4]) for name in split.names]]
        np.testing.assert_array_equal(
            pixels_of(split), expected[..., [0] * 3] if is_grey else expected
        )
    predicted = read_image(tmp_path / data.test.names[0], data.framing)
    np.testing.assert_array_equal(predicted, pixels_of(data.test)[0])


@pytest.mark.parametrize("scale", SCALES)
def test_deep_arrays_do_too(scale):
    x = SCALES[scale](X)
    given = {"x_train": x[:8], "y_train": Y[:8], "x_test": x[8:], "y_test": Y[8:]}
    data = load_dataset(DataConfig(), 0, data=given)
    np.testing.assert_array_equal(data.test.images, X[8:])
    np.testing.assert_array_equal(read_image(x[11], data.framing), X[11])
    alone, _ = load_labelled({"x": x[8:], "y": Y[8:]}, data.classes, data.framing)
    assert alone.fingerprint == data.test.fingerprint


@pytest.mark.parametrize("odd", [65535, 60000])
def test_one_file_does_not_set_the_range(tmp_path, load, odd):
    images = RANDOM.integers(0, 1000, (40, 12, 12), np.uint16)
    # Saturation may be in every file. Any other value far from the rest may be in a few.
    images[: 40 if odd == 65535 else 2, :2] = odd
    for number, image in enumerate(images):
        write(tmp_path / f"{number % 2}/{number}.png", image)
    data = load(tmp_path)
    assert (data.framing.pixel_range, data.skipped) == ((0, 1023), ())


@pytest.mark.parametrize(
    "save",
    [
        lambda x: b"P6\n# note\n12 12\n65535\n" + x.astype(">u2").tobytes(),
        lambda x: bytes(imagecodecs.jpeg2k_encode(x, codecformat="jp2", reversible=True)),
        lambda x: bytes(imagecodecs.jpeg2k_encode(x, codecformat="j2k", reversible=True)),
    ],
)
def test_deep_colour_in_other_formats(save):
    content = save(SCALES["12 bits"](X[0]))
    np.testing.assert_array_equal(
        read_image(content, Framing((12, 12), pixel_range=(0, 4095))), X[0]
    )


def test_a_tiff_whose_lowest_value_is_white():
    grey = X[0, ..., 0]
    deep, plain = (tiff(x, photometric="miniswhite") for x in (grey * np.uint16(257), grey))
    np.testing.assert_array_equal(read_image(deep, FRAMING), read_image(plain, FRAMING))


def test_deep_colour_that_pillow_has_opened_is_refused(tmp_path):
    path = write(tmp_path / "x.png", png(SCALES["12 bits"](X[0])))
    with Image.open(path) as image, pytest.raises(UnreadableImage, match="give the file's path"):
        read_image(image, Framing((12, 12), pixel_range=(0, 4095)))


def test_a_given_range_is_of_use_if_one_file_is_deep(tmp_path, load):
    for number, image in enumerate(X):
        write(tmp_path / f"{Y[number]}/{number}.png", image)
    assert "data.pixel_range" in dict(load(tmp_path, pixel_range=(0, 4095)).unused_options)
    write(tmp_path / "1/9.png", png(SCALES["12 bits"](X[9])))
    assert not load(tmp_path, pixel_range=(0, 4095)).unused_options


def test_a_hot_pixel_and_missing_values_do_not_set_the_range():
    x = X.astype(np.float32) * 16
    x[1, 0, 0, 0], x[2, :3], x[3, :3] = 1e7, np.nan, -9999
    assert load_dataset(DataConfig(), 0, data={"x": x, "y": Y}).framing.pixel_range == (0, 4095)
    chosen = DataConfig(pixel_range=(0, 2000))
    assert load_dataset(chosen, 0, data={"x": x, "y": Y}).framing.pixel_range == (0, 2000)


@pytest.mark.parametrize(
    ("scale", "pixel_range"),
    [
        ("16 bits", (0, 1)),
        ("floats to 1", (0, 4095)),
        ("8 of 16 bits", None),
        ("floats to 255", None),
    ],
)
def test_an_image_on_another_scale_than_the_models_is_refused(scale, pixel_range):
    with pytest.raises(UnreadableImage, match="its values run from"):
        read_image(tiff(SCALES[scale](X[0])), Framing((12, 12), pixel_range=pixel_range))


def test_stored_models_keep_their_preprocessing():
    first = Framing((12, 12), rules=1)
    assert read_image(png(X[0, ..., 0].astype(np.uint16)), first).max() == 1
    np.testing.assert_array_equal(read_image(png(X[0] * np.uint16(256)), first), X[0])
    assert read_image(np.dstack([X[0], X[0, ..., 0] // 64]), first).min() > 250


def test_planes_and_previews_of_a_tiff():
    planes = tiff(X[0].transpose(2, 0, 1) * np.uint16(257), planarconfig="separate")
    page = Image.fromarray(X[0])
    with_preview = encoded(page, "TIFF", save_all=True, append_images=[page.resize((4, 4))])
    for content in planes, with_preview:
        np.testing.assert_array_equal(read_image(content, FRAMING), X[0])


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (tiff(X[:5, ..., 0]), "5 pages"),
        (tiff(np.dstack(X[:2]), planarconfig="contig"), "6 bands"),
        (tiff(np.dstack([X[0], X[1, ..., 0]]), extrasamples=["unspecified"]), "4 bands"),
        (encoded(np.dstack([X[0], X[1, ..., 0] // 64])), "looks like a band"),
        (encoded(np.dstack([X[0], X[0, ..., 1].clip(50, 127) * 2])), "looks like a band"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bands_and_pages_are_not_dropped(content, reason):
    with pytest.raises(UnreadableImage, match=reason):
        read_image(content, FRAMING)


def test_a_fourth_band_of_an_array_is_a_channel(pixels_of):
    x = np.concatenate([X, RANDOM.integers(0, 4, (12, 12, 12, 1), np.uint8)], axis=-1)
    given = {"x_train": x[:8], "y_train": Y[:8], "x_test": x[8:], "y_test": Y[8:]}
    data = load_dataset(DataConfig(), 0, data=given)
    np.testing.assert_array_equal(data.test.images, x[8:])
    np.testing.assert_array_equal(read_image(encoded(x[0]), data.framing), x[0])
    resized = pixels_of(load_dataset(DataConfig(image_size=7), 0, data=given).test)[0]
    bands = [
        Image.fromarray(x[8, ..., c]).resize((7, 7), Image.Resampling.BILINEAR) for c in range(4)
    ]
    np.testing.assert_array_equal(resized, np.dstack(bands))
    with pytest.raises(UserError, match=r"4 channels, and the weights take 3.*x\[\.\.\., :3\]"):
        load_dataset(DataConfig(), 0, data=given, channels=3)
    with pytest.raises(UnreadableImage, match="lacks the fourth channel"):
        read_image(X[0], data.framing)
    x[..., 3] = 255
    np.testing.assert_array_equal(pixels_of(load_dataset(DataConfig(), 0, data=given).test), X[8:])


def test_a_deep_png_is_turned_upright_as_a_shallow_one_is():
    exif = Image.Exif()
    exif[274] = 6
    deep, shallow = (encoded(x, exif=exif) for x in (X[0, ..., 0] * np.uint16(257), X[0, ..., 0]))
    np.testing.assert_array_equal(read_image(deep, FRAMING), read_image(shallow, FRAMING))
    np.testing.assert_array_equal(read_image(deep, FRAMING)[..., 0], np.rot90(X[0, ..., 0], -1))


def test_a_raw_files_preview_is_not_taken_for_the_photo():
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        writer.write(X[0], subfiletype=1, subifds=1, metadata=None)
        writer.write(np.zeros((60, 80), np.uint16), metadata=None)
    with pytest.raises(UnreadableImage, match="camera RAW"):
        read_image(buffer.getvalue(), FRAMING)
