"""Checks and shrinks images. An image that a provider refuses would fail every later request."""

import io
import re
import zlib
from typing import NamedTuple

from qi_core._util import MB

MAX_RESULT_IMAGES = 8
"""The most images of one tool result that are sent to the model."""
_MAX_BYTES = 10 * MB
_MAX_PIXELS = 50_000_000
_MAX_UNCHANGED_BYTES = MB
_MAX_SIDE = 2000
_ACCEPTED_FORMATS = ("PNG", "JPEG", "WEBP")
"""The formats that are sent unchanged. Other formats are converted to JPEG."""


class Image(NamedTuple):
    """An image that is ready to send to a model."""

    media_type: str
    data: bytes


def is_image(data: bytes) -> bool:
    """Return whether a file's content starts as a PNG, JPEG, GIF or WebP does."""
    return bool(re.match(rb"(?s)\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP", data))


def is_image_path(path: str) -> bool:
    """Return whether a path has the suffix of an image that `prepare_image` can read."""
    return path.lower().endswith((".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp"))


def prepare_image(data: bytes) -> Image:
    """Return an image that providers accept, shrunk or converted if necessary.

    This decodes the whole image, so it blocks. Raises ValueError if the image cannot be used.
    """
    import PIL.Image

    if len(data) > _MAX_BYTES:
        raise ValueError(f"it is past the limit of {_MAX_BYTES:,} bytes")
    if data.startswith(b"\x89PNG"):
        data = _without_damaged_chunks(data)
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=[*_ACCEPTED_FORMATS, "GIF", "BMP"])
        if image.width * image.height <= _MAX_PIXELS:
            image.load()
    except Exception:  # each decoder has errors of its own
        raise ValueError("it is not a whole PNG, JPEG, WebP, GIF or BMP") from None
    if image.width * image.height > _MAX_PIXELS:
        raise ValueError(f"it is past the limit of {_MAX_PIXELS:,} pixels")
    is_small = len(data) <= _MAX_UNCHANGED_BYTES and max(image.size) <= _MAX_SIDE
    # Pillow accepts a PNG that lacks its end marker, but a provider's decoder may not.
    is_complete = image.format != "PNG" or data.endswith(b"IEND\xaeB`\x82")
    if is_small and is_complete and image.format in _ACCEPTED_FORMATS:
        return Image(PIL.Image.MIME[image.format], data)
    layer = image.convert("RGBA")
    layer.thumbnail((_MAX_SIDE, _MAX_SIDE))
    flattened = PIL.Image.new("RGB", layer.size, "white")
    flattened.paste(layer, mask=layer)
    jpeg = io.BytesIO()
    flattened.save(jpeg, "JPEG", quality=85)
    return Image("image/jpeg", jpeg.getvalue())


def _without_damaged_chunks(png: bytes) -> bytes:
    """Return a PNG without the optional chunks that have a wrong checksum.

    Viewers skip such a chunk, but Pillow refuses the whole file.
    """
    kept = [png[:8]]  # the signature
    start = 8
    # A chunk has a length, a type, data and a checksum. All but the data take four bytes each.
    while start + 12 <= len(png):
        data_length = int.from_bytes(png[start : start + 4])
        chunk = png[start : start + 12 + data_length]
        is_required = chunk[4:5].isupper()
        if is_required or zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
            kept.append(chunk)
        start += len(chunk)
    return b"".join(kept)
