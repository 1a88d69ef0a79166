"""Decodes images as transformers does: see src/data/image_codec.h."""

import base64
import contextlib
import io
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageOps, UnidentifiedImageError

from onefold.errors import BadRowError

# Pillow's own limit, beyond which it suspects a decompression bomb.
MOST_PIXELS = 89_478_485
_MOST_FETCHED_BYTES = 32 * 2**20
_SECONDS_TO_FETCH = 30
_THUMBNAIL_SIDE = 192
# Not those that run another program, as EPS does.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_ORIENTATION = 0x0112
_ORIENTATIONS_ON_A_SIDE = (5, 6, 7, 8)


def fetch(url: str) -> bytes:
    deadline = time.monotonic() + _SECONDS_TO_FETCH
    fetched = bytearray()
    try:
        with urllib.request.urlopen(url, timeout=_SECONDS_TO_FETCH) as response:
            while part := response.read1(2**20):
                fetched += part
                if len(fetched) > _MOST_FETCHED_BYTES or time.monotonic() > deadline:
                    raise OSError(f"the limits are {_MOST_FETCHED_BYTES >> 20} MiB and {_SECONDS_TO_FETCH} s")
    except Exception as error:  # http.client's errors have no common kind with the others.
        raise BadRowError(f"cannot be read from its URL ({error})") from None
    return bytes(fetched)


def measure(encoded: bytes) -> tuple[int, int]:
    with _opened(encoded) as image:
        if image.format not in ("JPEG", "MPO"):
            return _upright_rgb(image).size
        width, height = image.size
        # At an eighth of its size, a JPEG still shows all damage, and takes far less time.
        image.draft(None, (1, 1))
        _upright_rgb(image)
        is_turned = image.getexif().get(_ORIENTATION) in _ORIENTATIONS_ON_A_SIDE
        return (height, width) if is_turned else (width, height)


def decode(encoded: bytes, width: int, height: int) -> bytes:
    with _opened(encoded) as image:
        return _upright_rgb(image).resize((width, height), Image.Resampling.BICUBIC).tobytes()


def thumbnail(encoded: bytes) -> str:
    size = (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
    with _opened(encoded) as image:
        image.draft(None, size)
        small = _upright_rgb(image)
        small.thumbnail(size)
        return _data_url(small, "jpeg")


def as_data_url(image: Any) -> str:
    """Without loss, for an image that was passed from Python."""
    try:
        return _data_url(_upright_rgb(image), "png")
    except OSError:  # Pillow reads lazily. With no bytes, the image makes its row a bad one.
        return "data:image/png;base64,"


def _data_url(image: Image.Image, kind: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


@contextlib.contextmanager
def _opened(encoded: bytes) -> Iterator[Image.Image]:
    too_large = BadRowError(f"has more than {MOST_PIXELS:,} pixels")
    try:
        with Image.open(io.BytesIO(encoded), formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            yield image
    except BadRowError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadRowError(f"is no image in any of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise BadRowError(f"is a broken image ({error})") from None


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if "A" in image.getbands() or image.info.get("transparency") is not None:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
