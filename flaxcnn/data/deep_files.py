"""Files that Pillow would cut down without a word: deep colour, bands and pages."""

import math
import re
import struct
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

from flaxcnn.data.dataset import UnreadableImage

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# A PNG's bands, by its colour type.
_PNG_BANDS = {0: 1, 2: 3, 4: 2, 6: 4}
# A TIFF's colour samples, by its photometric interpretation: grey, grey, RGB, palette and CMYK.
_TIFF_COLOURS = {0: 1, 1: 1, 2: 3, 3: 1, 5: 4}
_ALPHA = (1, 2)
_PPM_HEADER = re.compile(rb"P6" + rb"(?:\s|#.*\n)+(\d+)" * 3 + rb"\s")
_JPEG2000_BOX, _JPEG2000_SIZES = b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"
# Room for the comments or the colour profile before a header.
_HEAD_BYTES = 2**16
BANDS_ADVICE = "save the bands to use as 1, 3 or 4 channels of an .npz"


class Header(NamedTuple):
    kind: Literal["png", "tiff", "ppm", "jpeg2000"]
    height: int
    width: int
    bands: int
    dtype: np.dtype
    orientation: int = 1


def read_header(file: BinaryIO, channels: int) -> Header | None:
    """None for a file that Pillow reads whole. `channels` is the number that the model takes."""
    file.seek(0)
    head = file.read(26)
    file.seek(0)
    if head.startswith(b"\x89PNG") and head[24:25] == b"\x10" and head[-1] in _PNG_BANDS:
        width, height = int.from_bytes(head[16:20]), int.from_bytes(head[20:24])
        return Header("png", height, width, _PNG_BANDS[head[-1]], np.dtype(np.uint16))
    if head.startswith(b"P6") and (ppm := _PPM_HEADER.match(file.read(_HEAD_BYTES))):
        width, height, white = map(int, ppm.groups())
        return Header("ppm", height, width, 3, np.dtype(np.uint16)) if white > 255 else None
    if head.startswith((_JPEG2000_BOX, _JPEG2000_SIZES)):
        return _jpeg2000_header(file.read(_HEAD_BYTES))
    return _tiff_header(file, channels) if head.startswith(TIFF_STARTS) else None


def read_values(file: BinaryIO, header: Header) -> np.ndarray:
    """(height, width, bands), as stored."""
    file.seek(0)
    if header.kind == "ppm":
        content, count = file.read(), header.height * header.width * 3
        start = next(_PPM_HEADER.finditer(content)).end()
        values = np.frombuffer(content, ">u2", count, start).astype(np.uint16)
        return values.reshape(header.height, header.width, 3)
    if header.kind != "tiff":
        import imagecodecs

        decode: Any = imagecodecs.png_decode if header.kind == "png" else imagecodecs.jpeg2k_decode
        return np.asarray(decode(file.read())).reshape(header.height, header.width, -1)
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        planes = page.asarray(squeeze=False, maxworkers=1)
    if page.photometric == 0 and header.bands == 1:  # Its lowest value is white.
        planes = -planes if planes.dtype.kind == "f" else ~planes
    return np.moveaxis(planes, 0, -1).reshape(header.height, header.width, header.bands)


def _jpeg2000_header(head: bytes) -> Header | None:
    """Pillow keeps the depth of grey, but not of colour."""
    if (start := head.find(_JPEG2000_SIZES)) < 0:
        return None
    right, bottom, left, top, bands, depth = struct.unpack_from(">4I16xHB", head, start + 8)
    if bands < 3 or depth % 128 < 8:
        return None
    return Header("jpeg2000", bottom - top, right - left, bands, np.dtype(np.uint16))


def _tiff_header(file: BinaryIO, channels: int) -> Header | None:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        # Smaller pages are previews of the first.
        full = sum(math.prod(other.shape) >= math.prod(page.shape) for other in tiff.pages)
        orientation = int(page.tags.valueof("Orientation", 1))
    if page.is_reduced and page.subifds:
        raise UnreadableImage("it starts with a preview, as camera RAW files do; convert it")
    if full > 1 or page.imagedepth > 1:
        raise UnreadableImage(f"it has {max(full, page.imagedepth)} pages; {BANDS_ADVICE}")
    bands, colours = page.samplesperpixel, _TIFF_COLOURS.get(page.photometric, 3)
    has_alpha = bands == colours + 1 and any(kind in _ALPHA for kind in page.extrasamples)
    is_plain = bands == colours or has_alpha
    if not is_plain and bands not in (3, channels):
        raise UnreadableImage(f"it has {bands} bands; {BANDS_ADVICE}")
    is_shallow = page.dtype is None or page.dtype in (np.uint8, np.bool_)
    if page.dtype is None or (is_plain and (is_shallow or page.photometric > 2)):
        return None
    return Header("tiff", page.imagelength, page.imagewidth, bands, page.dtype, orientation)
