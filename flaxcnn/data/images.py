"""The one routine that turns a picture into pixels, for training and prediction alike."""

import functools
import io
import os
import re
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from flaxcnn.data import budget, deep_files, depth
from flaxcnn.data.budget import MAX_PIXELS
from flaxcnn.data.dataset import Framing, UnreadableImage
from flaxcnn.data.plain_jpeg import Box, PlainJpeg

HEAD_BYTES = 12
THUMBNAIL_SHAPE = (32, 32)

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
# Pillow resamples the four channels of CMYK each by itself, where it would weigh RGBA by the last.
_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
# A thumbnail comes from a JPEG as it is decoded for this size, whatever size the model takes.
_THUMBNAIL_SOURCE = (224, 224)
_STRIP_PIXELS = 2**22
_TOO_LARGE = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels"


Source = Path | bytes | Image.Image | np.ndarray


def read_image(source: Source, framing: Framing) -> np.ndarray:
    """The picture as a viewer shows it: uint8, `framing.stored_size` by `framing.channels`."""
    with _picture(source, framing, framing.stored_size) as (picture, _):
        return _frame(picture, framing)


def read_with_thumbnail(source: Source, framing: Framing) -> tuple[np.ndarray, np.ndarray]:
    """Also a small grey copy, which does not depend on the image size, and so nor does a split."""
    with _picture(source, framing, framing.stored_size) as (picture, suits_thumbnail):
        pixels = _frame(picture, framing)
        if suits_thumbnail:
            return pixels, _thumbnail(picture)
    return pixels, read_thumbnail(source, framing)


def read_thumbnail(source: Source, framing: Framing) -> np.ndarray:
    with _picture(source, framing, _THUMBNAIL_SOURCE) as (picture, _):
        return _thumbnail(picture)


def read_part(source: Source, framing: Framing, choose: Callable[[int, int], Box]) -> np.ndarray:
    """The box that `choose` gives for the picture's height and width, in the picture's own pixels.

    A large picture first shrinks by a whole factor, to no less than twice `framing.size`.
    """
    if isinstance(source, bytes) and (plain := _plain_jpeg(source, framing)):
        with suppress(RuntimeError):  # Pillow may be more forgiving.
            return plain.read(choose(plain.height, plain.width))
    with _picture(source, framing, framing.size) as (picture, _):
        factor, mode = _reduction(picture, framing), _MODES[framing.channels]
        picture = picture.reduce(factor) if factor > 1 else picture
        top, left, height, width = choose(picture.height, picture.width)
        part = picture.crop((left, top, left + width, top + height))
        pixels = np.asarray(part if part.mode == mode else part.convert(mode))
        return pixels.reshape(height, width, -1)


def _reduction(image: Image.Image, framing: Framing) -> int:
    return min(image.height // framing.size[0], image.width // framing.size[1]) // 2


def _plain_jpeg(content: bytes, framing: Framing) -> PlainJpeg | None:
    """None unless decoding is all that the picture needs."""
    if framing.channels != 3 or not content.startswith(b"\xff\xd8"):
        return None
    with _decoding(), io.BytesIO(content) as file, _open(file) as image:
        header_bytes = file.tell()
        if _orientation(image) in _UPRIGHT or _reduction(image, framing) > 1:
            return None
        return PlainJpeg.find(content, header_bytes, image.height, image.width)


def upright_shape(source: Path | bytes | np.ndarray) -> tuple[int, int]:
    """Height and width as shown, from the header alone."""
    if isinstance(source, np.ndarray):
        return source.shape[0], source.shape[1]
    with _decoding(), _file(source) as file:
        try:
            with _open(file) as image:
                return image.size if _lies_on_side(image) else (image.height, image.width)
        except UnidentifiedImageError:
            if not (header := deep_files.read_header(file, 3)):
                raise
            return header.height, header.width


def is_deep(source: bytes | np.ndarray) -> bool:
    """Whether its values have more than 8 bits, from the header alone."""
    if isinstance(source, np.ndarray):
        return source.dtype not in (np.uint8, np.bool_)
    with _decoding(), _file(source) as file:
        if header := deep_files.read_header(file, 3):
            return header.dtype != np.uint8
        with _open(file) as image:
            return _has_deep_mode(image)


def deep_extent(source: bytes | np.ndarray) -> tuple[depth.Range | None, bool]:
    """The values that a deep image uses, and whether they are floats."""

    def measure(values: np.ndarray) -> tuple[depth.Range | None, bool]:
        return depth.extent(values), values.dtype.kind == "f"

    if not is_deep(source):
        return None, False
    if isinstance(source, np.ndarray):
        return measure(source)
    with _decoding(), _file(source) as file:
        if header := deep_files.read_header(file, 3):
            with _values(file, header) as values:
                return measure(values[..., : 3 if header.bands > 2 else 1])
        with _open(file) as image, budget.pixels.holding(2 * image.width * image.height):
            return measure(np.asarray(image))


def has_image_signature(head: bytes) -> bool:
    """Whether a file's first `HEAD_BYTES` are those of an image."""
    return re.match(_SIGNATURES, head, re.DOTALL) is not None


@contextmanager
def _picture(
    source: Source, framing: Framing, wanted: tuple[int, int]
) -> Iterator[tuple[Image.Image, bool]]:
    """Upright, in grey or the model's channels; and whether it was decoded as for a thumbnail."""
    with _decoding():
        if isinstance(source, np.ndarray):
            yield _converted(_from_array(source, framing), framing), True
        elif isinstance(source, Image.Image):
            if framing.pixel_range and _was_cut_to_8_bits(source):
                raise UnreadableImage("Pillow has cut its values to 8 bits; give the file's path")
            source.load()
            yield _upright(_converted(source, framing), _orientation(source)), True
        else:
            with _file(source) as file, _decoded(file, framing, wanted) as found:
                yield found


@contextmanager
def _decoded(
    file: BinaryIO, framing: Framing, wanted: tuple[int, int]
) -> Iterator[tuple[Image.Image, bool]]:
    if framing.rules > 1 and (header := deep_files.read_header(file, framing.channels)):
        orientation = header.orientation
        if header.kind == "png":
            with _open(file) as image:
                orientation = _orientation(image) if "exif" in image.info else 1
        with _values(file, header) as values:
            picture = _converted(_from_values(values, framing), framing)
            yield _upright(picture, orientation), True
        return
    with _open(file) as image:
        suits_thumbnail = True
        if image.format in ("JPEG", "MPO"):
            suits_thumbnail = _shrinkage(image, wanted) == _shrinkage(image, _THUMBNAIL_SOURCE)
            image.draft(None, _draft_size(image, wanted))
        with budget.pixels.holding(image.width * image.height), closing(image):
            image.load()
            orientation, picture = _orientation(image), _converted(image, framing)
            if picture is not image:
                image.close()  # So that two copies at most exist at a time.
            with closing(picture), closing(_upright(picture, orientation)) as upright:
                yield upright, suits_thumbnail


def _was_cut_to_8_bits(image: Image.Image) -> bool:
    path = Path(os.fsdecode(getattr(image, "filename", "")))
    if _has_deep_mode(image) or not path.is_file():
        return False
    with _file(path) as file:
        header = deep_files.read_header(file, 4)
    return bool(header and header.dtype != np.uint8)


def _draft_size(image: Image.Image, wanted: tuple[int, int]) -> tuple[int, int]:
    # libjpeg can shrink while it decodes. Stopping at twice the final size leaves the last,
    # anti-aliased step to the same filter that other formats get.
    height, width = (2 * side for side in wanted)
    return (height, width) if _lies_on_side(image) else (width, height)


def _shrinkage(image: Image.Image, wanted: tuple[int, int]) -> int:
    width, height = _draft_size(image, wanted)
    most = min(image.width // width, image.height // height)
    return next((factor for factor in (8, 4, 2) if factor <= most), 1)


@contextmanager
def _values(file: BinaryIO, header: deep_files.Header) -> Iterator[np.ndarray]:
    count = header.height * header.width
    size = count * header.bands * header.dtype.itemsize
    if count > MAX_PIXELS:
        raise UnreadableImage(_TOO_LARGE)
    budget.check_file_size(size)
    with budget.pixels.holding(count + size // 4):
        yield deep_files.read_values(file, header)


def _from_array(pixels: np.ndarray, framing: Framing) -> Image.Image:
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    if pixels.ndim not in (2, 3) or channels not in (1, 3, 4) or not pixels.size:
        raise UnreadableImage(
            f"an array must be height x width, or height x width x 1, 3 or 4, not {pixels.shape}"
        )
    if not framing.pixel_range:
        pixels = depth.as_uint8(pixels)
    return _from_values(pixels.reshape(*pixels.shape[:2], channels), framing)


def _from_values(values: np.ndarray, framing: Framing) -> Image.Image:
    bands = values.shape[2]
    if bands in (2, 4) and bands != framing.channels:
        colours = depth.eight_bits(values[..., :-1], framing.pixel_range)
        opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
        return Image.fromarray(np.dstack([colours, depth.scaled(values[..., -1], (0, opaque))]))
    pixels = depth.eight_bits(values, framing.pixel_range)
    return Image.fromarray(pixels[..., 0] if bands == 1 else pixels)


@contextmanager
def _file(source: Path | bytes) -> Iterator[BinaryIO]:
    with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        budget.check_file_size(size := file.seek(0, io.SEEK_END))
        if not size:
            raise UnreadableImage("the file is empty")
        yield file


@contextmanager
def _open(file: BinaryIO) -> Iterator[Image.Image]:
    file.seek(0)
    is_heif = re.match(_HEIF_BRAND, file.read(HEAD_BYTES), re.DOTALL)
    with Image.open(file, formats=_with_heif() if is_heif else _FORMATS) as image:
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


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def _frame(picture: Image.Image, framing: Framing) -> np.ndarray:
    framed = _resize(picture, framing).convert(_MODES[framing.channels])
    return np.array(framed).reshape(*framing.stored_size, framing.channels)


def _thumbnail(picture: Image.Image) -> np.ndarray:
    if picture.mode == "CMYK":
        picture = Image.merge("RGB", picture.split()[:3])
    grey = picture.convert("L")
    return np.asarray(grey.resize(THUMBNAIL_SHAPE, Image.Resampling.BILINEAR, reducing_gap=2))


def _has_deep_mode(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _converted(image: Image.Image, framing: Framing) -> Image.Image:
    mode = _MODES[framing.channels]
    if framing.channels == 4:
        if image.mode not in ("RGBA", "RGBX"):
            raise UnreadableImage("it lacks the fourth channel that this model takes")
        return Image.merge(mode, image.split())
    if _has_deep_mode(image):
        image = _eight_bits(image, framing)
    elif image.has_transparency_data:
        if framing.rules > 1 and image.mode in ("RGBA", "LA"):
            _require_opacity(image.getchannel("A"))
        return _on_white(image, mode)
    # Grey stays grey until it is small.
    return image if image.mode in (mode, "L") else image.convert(mode)


def _require_opacity(alpha: Image.Image) -> None:
    """Real opacity is one value, or reaches opaque and is mostly that or clear. A band is not."""
    counts = np.array(alpha.histogram())
    opaque, clear, total = counts[250:].sum(), counts[:6].sum(), counts.sum()
    # A bright band reaches the top too, but never the bottom.
    least = 0.1 if clear else 0.75
    if counts.max() < total and (not opaque or opaque + clear < least * total):
        raise UnreadableImage(
            f"its last channel looks like a band and not like opacity; {deep_files.BANDS_ADVICE}"
        )


def _on_white(image: Image.Image, mode: str) -> Image.Image:
    """In strips, since compositing takes three more copies."""
    result, rows = Image.new(mode, image.size), max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height))).convert("RGBA")
        strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip)
        result.paste(strip.convert(mode), (0, top))
    return result


def _eight_bits(image: Image.Image, framing: Framing) -> Image.Image:
    """Pillow's own conversion clips deep grey at 255, which turns nearly all of it white."""
    values = np.asarray(image)
    # Pillow scales a PPM's values to 16 bits, and keeps them in 32.
    if (image.mode, image.format) == ("I", "PPM"):
        values = values.astype(np.uint16)
    if framing.rules > 1:
        return Image.fromarray(depth.eight_bits(values, framing.pixel_range))
    white = 65535 if values.itemsize == 2 else depth.own_white(values)
    return Image.fromarray(depth.scaled(values, (0, white)))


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
