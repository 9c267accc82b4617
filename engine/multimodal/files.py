"""Reads a picture's file as its viewer would show it: upright, in RGB, on white."""

import binascii
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from urllib.parse import unquote

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from lockstep.engine.errors import RequestError

MAX_IMAGE_BYTES = 32 * 2**20
MAX_PIXELS = 64 * 2**20

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_PIECE_CHARACTERS = 2**20  # decoding holds the GIL
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str) -> bytes:
    """Its file. Lines may be wrapped, and padding left out."""
    if not (header := _DATA_URL.match(url)):
        raise RequestError("its URL must begin as data:image/png;base64, does")
    content, left = bytearray(), ""
    try:
        for start in range(header.end(), len(url), _PIECE_CHARACTERS):
            text = unquote(left + url[start : start + _PIECE_CHARACTERS]).translate(_URL_SAFE)
            whole = max(0, len(text) - 8) // 4 * 4  # the padding, or a cut escape, stays behind
            content += binascii.a2b_base64(text[:whole], strict_mode=True)
            left = text[whole:]
            require_few_bytes(len(content))
        left = left.rstrip("=")
        content += binascii.a2b_base64(left + "=" * (-len(left) % 4), strict_mode=True)
    except ValueError as error:
        raise RequestError(f"it is not valid base64: {error}") from error
    return bytes(content)


def require_few_bytes(size_bytes: int) -> None:
    if size_bytes > MAX_IMAGE_BYTES:
        raise RequestError(f"its file is over the limit of {MAX_IMAGE_BYTES} bytes")


def count_pixels(content: bytes) -> int:
    """From the header alone."""
    with _opened(content) as picture:
        return picture.width * picture.height


def decode(content: bytes) -> Image.Image:
    """Of an animation, the first frame."""
    with _opened(content) as stored:
        picture = _upright(stored)
        if picture.mode.startswith("I"):  # 16 bits, which `convert` would clip and not scale
            levels = np.asarray(picture, np.uint32)
            levels = np.where(
                levels == picture.info.get("transparency", -1), 255, (levels + 128) // 257
            )
            picture = Image.fromarray(levels.astype(np.uint8))
        if not picture.has_transparency_data:
            return picture if picture.mode == "RGB" else picture.convert("RGB")
        white = Image.new("RGBA", picture.size, "white")
        return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


def _upright(stored: Image.Image) -> Image.Image:
    """Only the orientation is kept of the EXIF, which cameras and editors often spoil."""
    picture, orientation = stored.copy(), 1
    with suppress(Exception):
        orientation = stored.getexif().get(ExifTags.Base.Orientation, 1)
    picture.info = {key: it for key, it in picture.info.items() if key == "transparency"}
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(picture, in_place=True)
    return picture


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(BytesIO(content), formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield picture
    except Image.DecompressionBombError:
        raise RequestError(f"it is over the limit of {MAX_PIXELS} pixels") from None
    except UnidentifiedImageError:
        raise RequestError("it is not a PNG, JPEG, WebP, GIF or BMP file") from None
    except Exception as error:  # each decoder has errors of its own
        raise RequestError(f"its file is cut short or damaged: {error}") from error
