"""The one routine that turns a picture into pixels, for training and prediction alike."""

import functools
import io
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from flaxcnn.data.dataset import Framing

# Above the 200-megapixel sensors of phones and the 150 of medium-format cameras.
MAX_PIXELS = 250_000_000
HEAD_BYTES = 12

# Named, because Pillow would also hand some files (EPS) to an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_HEIF_BRAND = rb"....ftyp(hei[cxms]|hev[cx]|mif1|msf1)"
_SIGNATURES = (
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0{4}|....ftypavi[fs]|"
    rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51|P[1-6]\s+(#|\d+\s+\d)|" + _HEIF_BRAND
)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = (5, 6, 7, 8)
# As shares of white: how far resampling can overshoot, and below what a picture would look blank.
_OVERSHOOT, _DIMMEST = 0.1, 1 / 32
_TOO_LARGE = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels"


class UnreadableImage(Exception):
    """The reason reads well after the file's name and a colon."""

    @property
    def reason(self) -> str:
        return str(self)


def read_image(source: Path | bytes | Image.Image | np.ndarray, framing: Framing) -> np.ndarray:
    """The picture as a viewer shows it: uint8, `framing.stored_size` by `framing.channels`."""
    with _decoding():
        if isinstance(source, np.ndarray):
            return _frame(_from_array(source), framing)
        if isinstance(source, Image.Image):
            return _frame(source, framing)
        with _open(source) as image:
            if image.format in ("JPEG", "MPO"):
                # libjpeg can shrink while it decodes. Stopping at twice the final size leaves
                # the last, anti-aliased step to the same filter that other formats get.
                height, width = (2 * side for side in framing.stored_size)
                image.draft(None, (height, width) if _lies_on_side(image) else (width, height))
            return _frame(image, framing)


def upright_shape(source: Path | bytes) -> tuple[int, int]:
    """Height and width as shown, from the header alone."""
    with _decoding(), _open(source) as image:
        return image.size if _lies_on_side(image) else (image.height, image.width)


def has_image_signature(head: bytes) -> bool:
    """Whether a file's first `HEAD_BYTES` are those of an image."""
    return re.match(_SIGNATURES, head, re.DOTALL) is not None


def as_uint8(pixels: np.ndarray) -> np.ndarray:
    """Pixels of any shape, given as integers from 0 to 255 or floats from 0 to 1."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "biuf":
        raise UnreadableImage(f"pixels must be numbers, not {pixels.dtype}")
    top = 255 if pixels.dtype.kind in "iu" else 1
    low, high = pixels.min(), pixels.max()
    # The slack admits rounding error; the form of the test refuses NaN.
    if not (low >= -1e-3 and high <= top + 1e-3):
        raise UnreadableImage(
            f"{pixels.dtype} pixels run from {low:g} to {high:g}, but must be integers from 0 to "
            "255 or floats from 0 to 1"
        )
    return (pixels if top == 255 else np.rint(pixels * np.float32(255))).astype(np.uint8)


def _from_array(pixels: np.ndarray) -> Image.Image:
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    if pixels.ndim not in (2, 3) or channels not in (1, 3, 4) or not pixels.size:
        raise UnreadableImage(
            f"an array must be height x width, or height x width x 1, 3 or 4, not {pixels.shape}"
        )
    return Image.fromarray(as_uint8(pixels.reshape(pixels.shape[:2]) if channels == 1 else pixels))


@contextmanager
def _open(source: Path | bytes) -> Iterator[Image.Image]:
    file: BinaryIO
    with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        head = file.read(HEAD_BYTES)
        if not head:
            raise UnreadableImage("the file is empty")
        formats = _with_heif() if re.match(_HEIF_BRAND, head, re.DOTALL) else _FORMATS
        with Image.open(file, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImage(_TOO_LARGE)
            yield image


@functools.cache
def _with_heif() -> tuple[str, ...]:
    try:
        import pillow_heif
    except ImportError:
        raise UnreadableImage('HEIC needs an extra: pip install ".[heic]" in a clone') from None
    pillow_heif.register_heif_opener()
    return (*_FORMATS, "HEIF")


class _PixelLimit:
    """Pillow's limit is one global, below ours. It is raised only while some thread decodes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._decoders = 0
        self._saved: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._decoders:
                self._saved, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
            self._decoders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._decoders -= 1
            if not self._decoders:
                Image.MAX_IMAGE_PIXELS = self._saved


_pixel_limit = _PixelLimit()


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        with _pixel_limit:
            yield
    except (UnreadableImage, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UnreadableImage(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise UnreadableImage("not an image in a supported format") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged input.
        raise UnreadableImage(getattr(error, "strerror", None) or f"damaged ({error})") from error


def _orientation(image: Image.Image) -> int:
    # Viewers show a picture whose metadata is damaged; ImageOps.exif_transpose would raise.
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):
        return 1


def _lies_on_side(image: Image.Image) -> bool:
    # Without this test a PNG is decoded in search of EXIF. A TIFF's size is already upright.
    return "exif" in image.info and _orientation(image) in _QUARTER_TURNS


def _frame(image: Image.Image, framing: Framing) -> np.ndarray:
    image.load()
    turn = _UPRIGHT.get(_orientation(image))
    image = _opaque(image, "L" if framing.channels == 1 else "RGB")
    if turn is not None:
        image = image.transpose(turn)
    return np.array(_resize(image, framing)).reshape(*framing.stored_size, framing.channels)


def _opaque(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey at 255, which turns nearly all of it white."""
    shades = np.nan_to_num(np.asarray(image, np.float32))
    # Pillow scales a PPM's values to 16 bits, and keeps them in 32.
    is_16_bit = image.mode.startswith("I;") or (image.mode, image.format) == ("I", "PPM")
    white = 65535 if is_16_bit else _white(shades, image.mode == "F")
    return Image.fromarray(as_uint8((shades / white).clip(0, 1)))


def _white(shades: np.ndarray, is_float: bool) -> int:
    """32-bit values do not state their scale. A few hot pixels or a black ground decide nothing."""
    lit = shades[shades != 0]
    low, high = np.quantile(lit, (0.01, 0.99)) if lit.size else (0, 0)
    whites = (1, 255, 65535) if is_float else (255, 65535)
    for white in whites:
        is_visible = white == whites[0] or high >= _DIMMEST * white
        if is_visible and -_OVERSHOOT * white <= low and high <= (1 + _OVERSHOOT) * white:
            return white
    raise UnreadableImage(
        f"its values run from {low:g} to {high:g}, and not from 0 to about 1, 255 or 65,535"
    )


def _resize(image: Image.Image, framing: Framing) -> Image.Image:
    height, width = framing.stored_size
    method = Image.Resampling[framing.interpolation.upper()]
    scales = width / image.width, height / image.height
    if framing.resize == "stretch":
        return image.resize((width, height), method)
    if framing.resize == "crop":
        left = max(0, image.width - width / max(scales)) / 2
        top = max(0, image.height - height / max(scales)) / 2
        box = left, top, image.width - left, image.height - top
        return image.resize((width, height), method, box)
    # At least one pixel each way, however thin the picture.
    inner_width, inner_height = (max(1, round(side * min(scales))) for side in image.size)
    frame = Image.new(image.mode, (width, height))
    corner = (width - inner_width) // 2, (height - inner_height) // 2
    frame.paste(image.resize((inner_width, inner_height), method), corner)
    return frame
